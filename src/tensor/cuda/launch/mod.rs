//! Turns operations into kernel launches: a name, a grid, and a struct that mirrors the kernel's parameter. A
//! native kernel has a second parameter, which is an array of tensor maps.
//!
//! Nothing here calls the driver, so the kernels that a model needs can be listed without a GPU.

mod arguments;
mod attention;
mod block_scaled;
mod conv;
mod int8_attention;
mod linear;
mod norm;
mod peak;
mod pointwise;
mod quantise;

pub use self::arguments::Launch;

use super::{Dispatcher, Tiling};
use crate::tensor::Bindings;
use crate::tensor::op::Op;

impl Dispatcher {
    /// Returns the names of the kernels that run `op`, in order.
    pub fn kernels(&self, op: &Op) -> Vec<String> {
        self.unbound(op).map(|launch| launch.kernel).collect()
    }

    /// Returns the launches of `op` with dummy addresses. They may be inspected but not run.
    pub fn unbound(&self, op: &Op) -> impl Iterator<Item = Launch> + use<> {
        let buffers = op.views().iter().map(|view| view.buffer.0 + 1).max().unwrap_or(0);
        let anywhere = Bindings(vec![(0, usize::MAX); buffers]);
        self.launches(op, &anywhere).into_iter()
    }

    pub(super) fn launches(&self, op: &Op, at: &Bindings) -> Vec<Launch> {
        op.check();
        op.parts().iter().filter_map(Op::as_linear).for_each(linear::check_stack);
        // A pair's tiles share the same waves, so one tiling is chosen for both.
        let rows = op.rows();
        if let Some(both) = self.native_layers(op.parts(), rows, at).or_else(|| self.native_fp4(op.parts(), rows, at)) {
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
            Op::Linear(layer) if layer.precision.is_four_bit() => vec![self.block_scaled(layer, rows, at)],
            Op::Linear(layer) => vec![match Tiling::decoding(layer) {
                Some(tiling) => linear::decoding(layer, tiling, at),
                None => (self.native_layers(op.parts(), rows, at))
                    .unwrap_or_else(|| linear::dense(layer, self.tiling_for(layer, rows), at)),
            }],
            Op::Conv(op) => vec![self.conv(op, at)],
            Op::Attention(op) => vec![self.attention(op, at)],
            Op::QuantiseHeads(op) => int8_attention::quantise_heads(op, at),
            Op::Int8Attention(op) => vec![self.int8_attention(op, at)],
            Op::Softmax(op) => vec![attention::softmax(op, at)],
            Op::RowNorm(op) => vec![norm::row_norm(op, at)],
            Op::GroupNorm(op) => norm::group_norm(op, at),
            Op::Convert(op) => vec![pointwise::convert(op, at)],
            Op::Dequantise(op) => vec![pointwise::dequantise(op, at)],
            Op::Quantise(op) => vec![quantise::quantise(op, at)],
            Op::Repack(op) => vec![quantise::repack(op, at)],
            Op::Patch(op) => vec![pointwise::patch(op, at)],
            Op::RopeTable(op) => vec![pointwise::rope_table(op, at)],
            Op::AddScaled(op) => vec![pointwise::add_scaled(op, at)],
            Op::Distance(op) => vec![pointwise::distance(op, at)],
            Op::EulerStep(op) => vec![pointwise::euler_step(op, at)],
            Op::Unpatchify(op) => vec![pointwise::unpatchify(op, at)],
        }
    }
}
