//! Turns operations into kernel launches: a name, a grid, and a struct that mirrors the kernel's parameter. A
//! native kernel has a second, which is an array of tensor maps.
//!
//! Nothing here calls the driver, so the kernels that a model needs can be listed without a GPU.

mod attention;
mod ceiling;
mod conv;
mod group_norm;
mod linear;
mod norm;
mod pointwise;

use std::any::Any;

use super::driver::{LaunchShape, TensorMap};
use super::{Family, Selection, Tiling};
use crate::tensor::op::Op;
use crate::tensor::view::ROW_ALIGNMENT;
use crate::tensor::{Address, Bindings, View};

impl Selection {
    /// The names of the kernels that run `op`, in order.
    pub fn kernels(&self, op: &Op) -> Vec<String> {
        self.unbound(op).map(|launch| launch.kernel).collect()
    }

    /// Launches that are only to be looked at.
    pub fn unbound(&self, op: &Op) -> impl Iterator<Item = Launch> + use<> {
        let buffers = op.views().iter().map(|view| view.buffer.0 + 1).max().unwrap_or(0);
        let anywhere = Bindings(vec![(0, usize::MAX); buffers]);
        self.launches(op, &anywhere).into_iter()
    }

    pub(super) fn launches(&self, op: &Op, at: &Bindings) -> Vec<Launch> {
        op.check();
        // A pair's tiles share the same waves, so one tiling is chosen for both.
        let rows = op.rows();
        if let Some(both) = self.native_layers(op.parts(), rows, at) {
            return vec![both];
        }
        let mut launches = Vec::from_iter(op.parts().iter().flat_map(|part| self.alone(part, rows, at)));
        if matches!(op, Op::Pair(_)) && matches!(&launches[..], [first, second] if first.can_join(second)) {
            let second = launches.remove(1);
            launches[0].join(second);
        }
        launches
    }

    fn alone(&self, op: &Op, rows: usize, at: &Bindings) -> Vec<Launch> {
        match op {
            Op::Pair(_) => unreachable!("pairs do not nest"),
            Op::Linear(layer) => vec![match Tiling::decoding(layer) {
                Some(tiling) => linear::decoding(layer, tiling, at),
                None => (self.native_layers(op.parts(), rows, at))
                    .unwrap_or_else(|| linear::dense(layer, self.tiling_for(layer, rows), at)),
            }],
            Op::Conv(op) => vec![self.conv(op, at)],
            Op::Attention(op) => vec![self.attention(op, at)],
            Op::Softmax(op) => vec![attention::softmax(op, at)],
            Op::RowNorm(op) => vec![norm::row_norm(op, at)],
            Op::GroupNorm(op) => group_norm::group_norm(op, at),
            Op::Convert(op) => vec![pointwise::convert(op, at)],
            Op::Expand(op) => vec![pointwise::expand(op, at)],
            Op::Quantise(op) => vec![norm::quantise(op, at)],
            Op::Repack(op) => vec![norm::repack(op, at)],
            Op::Patch(op) => vec![pointwise::patch(op, at)],
            Op::RopeTable(op) => vec![pointwise::rope_table(op, at)],
            Op::AddScaled(op) => vec![pointwise::add_scaled(op, at)],
            Op::Distance(op) => vec![pointwise::distance(op, at)],
            Op::EulerStep(op) => vec![pointwise::euler_step(op, at)],
            Op::Unpatchify(op) => vec![pointwise::unpatchify(op, at)],
        }
    }
}

pub struct Launch {
    pub module: &'static str,
    pub kernel: String,
    /// If it is a native kernel.
    pub family: Option<Family>,
    /// If it is a dense `mma.sync` product, for which another tiling would give the same bits.
    pub tiling: Option<Tiling>,
    pub shape: LaunchShape,
    /// One for each block, unless blocks stay for more.
    pub tiles: usize,
    /// The work of its MMAs, with the padding of its tiles. Convolutions do not count theirs.
    pub issued_flop: u64,
    /// A `#[repr(C)]` struct.
    pub arguments: Box<dyn Any>,
    pub(super) maps: Vec<Option<TensorMap>>,
    /// If the arguments are a [`Pair`] that may have a second problem: takes that from another launch's.
    join: Option<Join>,
}

type Join = fn(&mut dyn Any, &dyn Any);

/// Mirrors `kernels/include/pair.cuh`.
#[repr(C)]
struct Pair<P> {
    problems: [P; 2],
    first_blocks: u32,
}

impl Launch {
    fn new(module: &'static str, kernel: impl Into<String>, shape: LaunchShape, arguments: impl Any) -> Self {
        let (kernel, arguments, tiles) = (kernel.into(), Box::new(arguments), (shape.grid[0] * shape.grid[1]) as usize);
        let (family, tiling, maps, join) = Default::default();
        Self { module, kernel, family, tiling, shape, tiles, issued_flop: 0, arguments, maps, join }
    }

    fn native(self, family: Family, tiles: usize, maps: impl IntoIterator<Item = Option<TensorMap>>) -> Self {
        Self { family: Some(family), tiles, maps: maps.into_iter().collect(), ..self }
    }

    fn issuing(self, flop_per_tile: usize) -> Self {
        Self { issued_flop: (self.tiles * flop_per_tile) as u64, ..self }
    }

    pub fn blocks(&self) -> usize {
        self.shape.grid.iter().map(|&side| side as usize).product()
    }

    /// For a kernel that takes a pair, with one problem so far.
    fn pair<P: Copy + 'static>(module: &'static str, kernel: String, shape: LaunchShape, problem: P) -> Self {
        let join: Join = |ours, theirs| match (ours.downcast_mut::<Pair<P>>(), theirs.downcast_ref::<Pair<P>>()) {
            (Some(ours), Some(theirs)) => ours.problems[1] = theirs.problems[0],
            _ => unreachable!("one kernel has one type of argument"),
        };
        Self {
            join: Some(join),
            ..Self::new(module, kernel, shape, Pair { problems: [problem; 2], first_blocks: shape.grid[0] })
        }
    }

    fn can_join(&self, second: &Self) -> bool {
        self.join.is_some() && self.kernel == second.kernel
    }

    fn join(&mut self, second: Self) {
        self.join.take().expect("it can join")(&mut *self.arguments, &*second.arguments);
        self.shape.grid[0] += second.shape.grid[0];
        self.tiles += second.tiles;
        self.issued_flop += second.issued_flop;
    }
}

impl LaunchShape {
    fn blocks(blocks: usize, threads: u32) -> Self {
        Self { grid: [blocks as u32, 1], threads, shared_bytes: 0 }
    }

    /// The grid that `for_own_octet` expects, which it indexes in 32 bits.
    fn per_octet(view: View) -> Self {
        let octets = view.rows * view.cols.div_ceil(8);
        assert!(octets <= i32::MAX as usize, "{view:?} is too large");
        Self::blocks(octets.div_ceil(256), 256)
    }
}

/// Mirrors `Matrix` in `kernels/include/types.cuh`. The default is a null matrix with no rows.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Matrix {
    data: Address,
    rows: u32,
    cols: u32,
    stride: u32,
}

impl Bindings {
    fn matrix(&self, view: View) -> Matrix {
        let stride = view.pitch / view.dtype.bytes(1);
        Matrix { data: self.address(view), rows: view.rows as u32, cols: view.cols as u32, stride: stride as u32 }
    }

    /// Of a BF16 matrix, in boxes of so many rows.
    fn map(&self, view: View, box_rows: usize) -> TensorMap {
        // A lone row may have any pitch, and a map may not.
        let (address, pitch) = (self.address(view), view.pitch.next_multiple_of(ROW_ALIGNMENT));
        TensorMap { address, cols: view.cols, rows: view.rows, layers: 1, pitch, box_shape: [box_rows, 1] }
    }

    fn matrix_or_null(&self, view: Option<View>) -> Matrix {
        view.map(|view| self.matrix(view)).unwrap_or_default()
    }

    fn address_or_null(&self, view: Option<View>) -> Address {
        view.map_or(0, |view| self.address(view))
    }
}
