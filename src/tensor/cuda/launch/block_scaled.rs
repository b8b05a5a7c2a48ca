//! Launches for the 4-bit GEMMs, and the mirror of `kernels/include/ops/block_scaled_linear.cuh`.

use super::Launch;
use super::arguments::Matrix;
use super::linear::{AnyLinear, tile_flop};
use super::quantise::BlockStore;
use crate::tensor::cuda::native::portable_module;
use crate::tensor::cuda::{Dispatcher, Tiling};
use crate::tensor::op::{Linear, Op};
use crate::tensor::{Address, Bindings, DType};

#[derive(Clone, Copy)]
#[repr(C)]
struct BlockScaledLinear {
    layer: AnyLinear,
    x_blocks: Matrix,
    weight_blocks: [Matrix; 3],
    weight_scales: [Address; 3],
    x_scales: Address,
    x_scale: f32,
    quantised: BlockStore,
}

impl BlockScaledLinear {
    fn new(op: &Linear, at: &Bindings) -> Self {
        let x = op.x_scales.expect("the input must be quantised first");
        let weights = [0, 1, 2].map(|part| op.weights.get(part));
        Self {
            layer: AnyLinear::new(op, at),
            x_blocks: at.matrix(x.blocks),
            weight_blocks: weights.map(|weight| at.matrix_or_null(weight.and_then(|weight| weight.blocks))),
            weight_scales: weights.map(|weight| at.address_or_null(weight.and_then(|weight| weight.scales))),
            x_scales: at.address_or_null(x.per_row()),
            x_scale: x.fixed(),
            quantised: op.out_scales.map(|scales| BlockStore::new(op.out, scales, at)).unwrap_or_default(),
        }
    }
}

impl Dispatcher {
    pub(super) fn block_scaled(&self, op: &Linear, rows: usize, at: &Bindings) -> Launch {
        self.native_fp4(&[op.clone().into()], rows, at).unwrap_or_else(|| {
            let (tiling, module) = (Tiling::BLOCK_SCALED, portable_module(op.precision));
            let sign = if op.x.dtype == DType::UINT4 { "_unsigned" } else { "" };
            let kernel = format!("linear_{}{sign}_{tiling}", op.precision);
            let shape = tiling.launch_shape(op.x.rows, op.weight_rows(), 1);
            Launch::pair(module, kernel, shape, BlockScaledLinear::new(op, at)).issuing(tile_flop(op, tiling))
        })
    }

    /// Returns one launch for a layer or a pair of layers in NVFP4, if a native kernel takes them.
    pub(super) fn native_fp4(&self, _parts: &[Op], _rows: usize, _at: &Bindings) -> Option<Launch> {
        None
    }
}
