//! Launches for the 4-bit GEMMs, and the mirror of `kernels/include/ops/block_scaled_linear.cuh`.

use super::Launch;
use super::arguments::Matrix;
use super::linear::{AnyLinear, layer_maps, tile_flop};
use super::quantise::BlockStore;
use crate::tensor::cuda::driver::TensorMap;
use crate::tensor::cuda::native::portable_module;
use crate::tensor::cuda::{Dispatcher, KernelGroup, Tiling};
use crate::tensor::low_bit::{BAND_ROWS, run_length};
use crate::tensor::op::{Linear, Op, Precision};
use crate::tensor::{Address, Bindings, DType};

/// The runs in a k-block of the native kernel.
const NATIVE_RUNS: usize = 4;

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
    pub(super) fn native_fp4(&self, parts: &[Op], rows: usize, at: &Bindings) -> Option<Launch> {
        /// Mirrors `kernels/include/ops/native_fp4_linear.cuh`.
        #[repr(C)]
        struct Fp4Layers {
            layers: [BlockScaledLinear; 2],
            ends: [u32; 2],
        }
        let layers = parts.iter().map(Op::as_linear).collect::<Option<Vec<_>>>()?;
        let (first, last) = (layers[0], layers[layers.len() - 1]);
        let is_taken = |layer: &&Linear| layer.precision == Precision::Fp4 && self.native_linear(layer, rows).is_some();
        let instruction = self.native_linear(first, rows).filter(|_| layers.iter().all(is_taken))?;

        let (group, tiling) = (KernelGroup::Fp4, Tiling::NATIVE_FP4);
        let clusters = |layer: &&Linear| tiling.clusters(layer.x.rows, layer.weight_rows()) as u32;
        let tiles = |layer: &&Linear| tiling.tiles(layer.x.rows, layer.weight_rows());
        let arguments = Fp4Layers {
            layers: [first, last].map(|layer| BlockScaledLinear::new(layer, at)),
            ends: [clusters(&first), layers.iter().map(clusters).sum()],
        };
        let kernel = format!("linear_{}_{group}_{tiling}", instruction.name());
        let all_tiles = layers.iter().map(tiles).sum();
        let shape = tiling.persistent_shape(all_tiles, self.spec);
        let launch = Launch::new(instruction.module(group), kernel, shape, arguments);
        let maps = [0, 1].map(|index| layers.get(index).map(|layer| native_maps(layer, at)).unwrap_or_default());
        let depth = |layer: &&Linear| {
            layer.x.depth().next_multiple_of(NATIVE_RUNS * run_length(DType::NVFP4))
                + layer.lora_rank().next_multiple_of(16)
        };
        let issued_flop =
            layers.iter().map(|layer| (2 * tiles(layer) * tiling.rows * tiling.cols * depth(layer)) as u64).sum();
        Some(Launch { issued_flop, ..launch.native(group, all_tiles, maps.into_iter().flatten().flatten().collect()) })
    }
}

/// Returns the tensor maps of a layer's codes, low-rank factors and block scales.
fn native_maps(layer: &Linear, at: &Bindings) -> [[Option<TensorMap>; 4]; 3] {
    let [codes, low_rank] = layer_maps(layer, BAND_ROWS, at);
    let of_weights = |part: usize| layer.weights.get(part).and_then(|weight| weight.blocks);
    let blocks = [layer.x_scales.map(|x| x.blocks), of_weights(0), of_weights(1), of_weights(2)];
    [codes, low_rank, blocks.map(|blocks| blocks.map(|blocks| at.scales_map(blocks, NATIVE_RUNS)))]
}
