//! One launch of a kernel, and the parts of a kernel's parameter that many kernels share.

use std::any::Any;

use crate::tensor::cuda::driver::{LaunchShape, TensorMap};
use crate::tensor::cuda::{KernelGroup, Tiling};
use crate::tensor::low_bit::BAND_ROWS;
use crate::tensor::view::ROW_ALIGNMENT;
use crate::tensor::{Address, Bindings, View};

pub struct Launch {
    pub module: &'static str,
    pub kernel: String,
    /// The kernel's group, if it is a native kernel.
    pub group: Option<KernelGroup>,
    /// The tiling, if the kernel is a dense `mma.sync` GEMM, for which another tiling would give the same bits.
    pub tiling: Option<Tiling>,
    pub shape: LaunchShape,
    /// The number of tiles, which is one for each block unless the kernel is persistent.
    pub tiles: usize,
    /// The FLOP of all MMAs issued, including the padding of tiles. Convolutions leave it at zero.
    pub issued_flop: u64,
    /// The kernel's first parameter, which is a `#[repr(C)]` struct.
    pub arguments: Box<dyn Any>,
    pub(in crate::tensor::cuda) maps: Vec<Option<TensorMap>>,
    /// Copies in another launch's problem, if the arguments are a [`Pair`] that may take a second one.
    pub(super) join: Option<Join>,
}

pub type Join = fn(&mut dyn Any, &dyn Any);

/// Mirrors `kernels/include/common/pair.cuh`.
#[repr(C)]
struct Pair<P> {
    problems: [P; 2],
    first_blocks: u32,
}

impl Launch {
    pub(super) fn new(module: &'static str, kernel: impl ToString, shape: LaunchShape, arguments: impl Any) -> Self {
        Self {
            module,
            kernel: kernel.to_string(),
            group: None,
            tiling: None,
            shape,
            tiles: (shape.grid[0] * shape.grid[1]) as usize,
            issued_flop: 0,
            arguments: Box::new(arguments),
            maps: vec![],
            join: None,
        }
    }

    pub(super) fn native(self, group: KernelGroup, tiles: usize, maps: Vec<Option<TensorMap>>) -> Self {
        Self { group: Some(group), tiles, maps, ..self }
    }

    pub(super) fn issuing(self, flop_per_tile: usize) -> Self {
        Self { issued_flop: (self.tiles * flop_per_tile) as u64, ..self }
    }

    pub fn blocks(&self) -> usize {
        self.shape.grid.iter().map(|&side| side as usize).product()
    }

    /// Launches a kernel that takes a [`Pair`], with one problem so far.
    pub(super) fn pair<P: Any + Copy>(module: &'static str, kernel: String, shape: LaunchShape, problem: P) -> Self {
        let join: Join = |ours, theirs| match (ours.downcast_mut::<Pair<P>>(), theirs.downcast_ref::<Pair<P>>()) {
            (Some(ours), Some(theirs)) => ours.problems[1] = theirs.problems[0],
            _ => unreachable!("one kernel has one type of argument"),
        };
        let arguments = Pair { problems: [problem; 2], first_blocks: shape.grid[0] };
        Self { join: Some(join), ..Self::new(module, kernel, shape, arguments) }
    }

    pub(super) fn can_join(&self, second: &Self) -> bool {
        self.join.is_some() && self.kernel == second.kernel
    }

    pub(super) fn join(&mut self, second: Self) {
        self.join.take().expect("it can join")(&mut *self.arguments, &*second.arguments);
        self.shape.grid[0] += second.shape.grid[0];
        self.tiles += second.tiles;
        self.issued_flop += second.issued_flop;
    }
}

impl LaunchShape {
    pub(super) fn blocks(blocks: usize, threads: u32) -> Self {
        Self { grid: [blocks as u32, 1], threads, shared_bytes: 0 }
    }

    /// Returns the grid that `for_own_vec8` expects, which it indexes in 32 bits.
    pub(super) fn per_vec8(view: View) -> Self {
        let vectors = view.rows * view.cols.div_ceil(8);
        assert!(vectors <= i32::MAX as usize, "{view:?} is too large");
        Self::blocks(vectors.div_ceil(256), 256)
    }
}

/// Mirrors `Matrix` in `kernels/include/common/types.cuh`. The default is a null matrix with no rows.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Matrix {
    data: Address,
    rows: u32,
    cols: u32,
    stride: u32,
}

impl Matrix {
    /// Makes a matrix that has only a shape.
    pub(super) fn null((rows, cols): (usize, usize)) -> Self {
        Self { rows: rows as u32, cols: cols as u32, ..Self::default() }
    }
}

impl Bindings {
    /// Low-bit codes are described as bytes.
    pub(super) fn matrix(&self, view: View) -> Matrix {
        let view = if view.dtype.is_low_bit() { view.as_bytes() } else { view };
        let stride = view.pitch / view.dtype.bytes(1);
        Matrix { data: self.address(view), rows: view.rows as u32, cols: view.cols as u32, stride: stride as u32 }
    }

    /// Returns the tensor map of a BF16 matrix, with boxes of `box_rows` rows.
    pub(super) fn map(&self, view: View, box_rows: usize) -> TensorMap {
        // A lone row may have any pitch, and a map may not.
        let (address, pitch) = (self.address(view), view.pitch.next_multiple_of(ROW_ALIGNMENT));
        TensorMap {
            address,
            cols: view.cols,
            rows: view.rows,
            layers: 1,
            pitch,
            box_shape: [box_rows, 1],
            band_pitch: None,
        }
    }

    /// Returns the tensor map of a matrix's block scales, with boxes of one band's tiles for `runs` runs.
    pub(super) fn scales_map(&self, blocks: View, runs: usize) -> TensorMap {
        const TILE_BYTES: usize = BAND_ROWS * size_of::<u32>();
        TensorMap {
            address: self.address(blocks),
            cols: TILE_BYTES / size_of::<u16>(),
            rows: blocks.cols / BAND_ROWS,
            layers: blocks.rows,
            pitch: TILE_BYTES,
            box_shape: [runs, 1],
            band_pitch: Some(blocks.pitch.next_multiple_of(ROW_ALIGNMENT)),
        }
    }

    pub(super) fn matrix_or_null(&self, view: Option<View>) -> Matrix {
        view.map(|view| self.matrix(view)).unwrap_or_default()
    }

    pub(super) fn address_or_null(&self, view: Option<View>) -> Address {
        view.map_or(0, |view| self.address(view))
    }
}
