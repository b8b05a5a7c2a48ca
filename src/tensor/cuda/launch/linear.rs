//! Launches for `kernels/gemm*.cu` and `kernels/qmatmul.cu`, and mirrors of `kernels/include/epilogue/stages.cuh`.

use super::Launch;
use super::arguments::Matrix;
use crate::tensor::cuda::driver::TensorMap;
use crate::tensor::cuda::{Dispatcher, KernelGroup, Tiling};
use crate::tensor::op::{Activation, Epilogue, HEAD_SIZE, Linear, Op, Pairing};
use crate::tensor::{Address, Bindings, DType, View};

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Factors {
    x: Matrix,
    weights: [Matrix; 3],
}

impl Factors {
    fn new(x: View, mut weights: impl Iterator<Item = View>, at: &Bindings) -> Self {
        let matrix = |view| at.matrix(in_pairs(view));
        Self { x: matrix(x), weights: std::array::from_fn(|_| weights.next().map(matrix).unwrap_or_default()) }
    }
}

/// Main loops count in units of two bytes, whatever they hold.
fn in_pairs(view: View) -> View {
    View { dtype: DType::BF16, cols: view.dtype.bytes(view.depth()) / 2, ..view }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Operands {
    base: Factors,
    low_rank: Factors,
    out: Matrix,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Residual {
    stream: Matrix,
    gates: Address,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct HeadNorm {
    gains: [Address; 2],
    queries_end: u32,
    epsilon: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct PlainLinear(Operands, Address, Activation);

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct GatedLinear(Operands, Activation);

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ResidualLinear(Operands, Address, Residual);

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct HeadsLinear {
    operands: Operands,
    bias: Address,
    norm: HeadNorm,
    rope: Matrix,
    keys_end: u32,
}

#[derive(Clone, Copy)]
#[repr(C, u32)]
pub(super) enum AnyLinear {
    Plain(PlainLinear),
    F32(PlainLinear),
    Gated(GatedLinear),
    Residual(ResidualLinear),
    HeadsAdjacent(HeadsLinear),
    HeadsHalves(HeadsLinear),
}

impl AnyLinear {
    pub(super) fn new(op: &Linear, at: &Bindings) -> Self {
        let low_rank = op.low_rank.as_ref().map(|low| Factors::new(low.x, low.up.iter().copied(), at));
        let operands = Operands {
            base: Factors::new(op.x, op.weights.iter().map(|weight| weight.values), at),
            low_rank: low_rank.unwrap_or_default(),
            out: if op.out_scales.is_some() { Matrix::null(op.out.shape()) } else { at.matrix(op.out) },
        };
        match op.epilogue {
            Epilogue::Plain { bias, activation } => {
                let kind = if op.out.dtype == DType::F32 { Self::F32 } else { Self::Plain };
                kind(PlainLinear(operands, at.address_or_null(bias), activation))
            }
            Epilogue::Gated(activation) => Self::Gated(GatedLinear(operands, activation)),
            Epilogue::Residual { bias, gate, stream } => {
                let residual = Residual { stream: at.matrix(stream), gates: at.address_or_null(gate) };
                Self::Residual(ResidualLinear(operands, at.address_or_null(bias), residual))
            }
            Epilogue::Heads(heads) => {
                let norm = HeadNorm {
                    gains: heads.gains.map_or([0; 2], |gains| gains.map(|gain| at.address(gain))),
                    queries_end: heads.queries_end as u32,
                    epsilon: heads.epsilon,
                };
                let (bias, rope) = (at.address_or_null(heads.bias), at.matrix(heads.rope));
                let kind = if heads.pairing == Pairing::Adjacent { Self::HeadsAdjacent } else { Self::HeadsHalves };
                kind(HeadsLinear { operands, bias, norm, rope, keys_end: heads.keys_end as u32 })
            }
        }
    }
}

/// Panics for a quantised layer that only an encoder has. The CPU runs those, to measure a precision's error.
pub(super) fn check_stack(op: &Linear) {
    let is_taken = match op.epilogue {
        Epilogue::Heads(heads) => {
            heads.pairing == Pairing::Adjacent && op.weights.iter().all(|part| part.rows().is_multiple_of(HEAD_SIZE))
        }
        other => op.weights.len() == other.operands(),
    };
    assert!(is_taken || op.x.dtype == DType::BF16, "no quantised kernel takes this stack");
}

/// Launches a layer whose weights are in the format of its input.
pub(super) fn dense(op: &Linear, tiling: Tiling, at: &Bindings) -> Launch {
    assert!(op.weights.iter().all(|weight| weight.values.dtype == op.x.dtype), "weights must be dequantised first");
    let shape = tiling.launch_shape(op.x.rows, op.weight_rows(), 1);
    let (module, prefix) = match op.x.dtype {
        DType::I8 => ("gemm_int8.cu", "linear_int8"),
        DType::F8 => ("gemm_fp8.cu", "linear_fp8"),
        _ => ("gemm.cu", "linear"),
    };
    let kernel = |name: &str| format!("{prefix}_{name}_{tiling}");
    let launch = match AnyLinear::new(op, at) {
        AnyLinear::Plain(layer) => Launch::pair(module, kernel("plain"), shape, layer),
        AnyLinear::F32(layer) => Launch::pair(module, kernel("f32"), shape, layer),
        AnyLinear::Gated(layer) => Launch::pair(module, kernel("gated"), shape, layer),
        AnyLinear::Residual(layer) => Launch::pair(module, kernel("residual"), shape, layer),
        AnyLinear::HeadsAdjacent(layer) => Launch::pair(module, kernel("heads_adjacent"), shape, layer),
        AnyLinear::HeadsHalves(layer) => {
            Launch { join: None, ..Launch::pair(module, kernel("heads_halves"), shape, layer) }
        }
    };
    Launch { tiling: Some(tiling), ..launch.issuing(tile_flop(op, tiling)) }
}

impl Dispatcher {
    /// Returns one launch for a layer or a pair of layers, if a native kernel takes them.
    pub(super) fn native_layers(&self, parts: &[Op], rows: usize, at: &Bindings) -> Option<Launch> {
        /// Mirrors `kernels/include/ops/native_linear.cuh`.
        #[repr(C)]
        struct NativeLayers {
            layers: [AnyLinear; 2],
            ends: [u32; 2],
        }
        let layers = parts.iter().map(Op::as_linear).collect::<Option<Vec<_>>>()?;
        let (first, last) = (layers[0], layers[layers.len() - 1]);
        let is_taken = |layer: &&Linear| {
            let has_format = |view: View| view.dtype == first.x.dtype;
            has_format(layer.x)
                && !layer.precision.is_four_bit()
                && layer.weights.iter().all(|weight| has_format(weight.values))
                && self.native_linear(layer, rows).is_some()
        };
        let instruction = self.native_linear(first, rows).filter(|_| layers.iter().all(is_taken))?;

        let (group, tiling) = (KernelGroup::of(first.precision)?, self.tiling_for(first, rows));
        let clusters = |layer: &&Linear| tiling.clusters(layer.x.rows, layer.weight_rows()) as u32;
        let tiles = |layer: &&Linear| tiling.tiles(layer.x.rows, layer.weight_rows());
        let arguments = NativeLayers {
            layers: [first, last].map(|layer| AnyLinear::new(layer, at)),
            ends: [clusters(&first), layers.iter().map(clusters).sum()],
        };
        let kernel = format!("linear_{}_{group}_{tiling}", instruction.name());
        let all_tiles = layers.iter().map(tiles).sum();
        let shape = tiling.persistent_shape(all_tiles, self.spec);
        let launch = Launch::new(instruction.module(group), kernel, shape, arguments);
        let maps = [0, 1].map(|index| layers.get(index).map(|layer| layer_maps(layer, 64, at)).unwrap_or_default());
        let issued_flop = layers.iter().map(|layer| (tiles(layer) * tile_flop(layer, tiling)) as u64).sum();
        Some(Launch { issued_flop, ..launch.native(group, all_tiles, maps.into_iter().flatten().flatten().collect()) })
    }
}

/// Returns the tensor maps of a layer's base and low-rank factors. Each has the input's map, then the weights'.
pub(super) fn layer_maps(layer: &Linear, weight_box_rows: usize, at: &Bindings) -> [[Option<TensorMap>; 4]; 2] {
    let maps = |x: View, weights: &[View]| {
        let weight = |part: usize| weights.get(part).map(|&view| at.map(in_pairs(view), weight_box_rows));
        [Some(at.map(in_pairs(x), 128)), weight(0), weight(1), weight(2)]
    };
    let base = maps(layer.x, &Vec::from_iter(layer.weights.iter().map(|weight| weight.values)));
    [base, layer.low_rank.as_ref().map(|low| maps(low.x, &low.up)).unwrap_or_default()]
}

/// Launches a layer with packed weights, on the tiling that [`Tiling::decoding`] gave for it.
pub(super) fn decoding(op: &Linear, tiling: Tiling, at: &Bindings) -> Launch {
    #[derive(Clone, Copy)]
    #[repr(C)]
    struct QuantisedLinear {
        layer: AnyLinear,
        scales: [Address; 3],
    }
    let scales = std::array::from_fn(|part| at.address_or_null(op.weights.get(part).and_then(|weight| weight.scales)));
    let kernel = format!("qmatmul_{}", op.weights[0].values.dtype).to_lowercase();
    let shape = tiling.launch_shape(op.x.rows, op.weight_rows(), 1);
    let arguments = QuantisedLinear { layer: AnyLinear::new(op, at), scales };
    Launch::pair("qmatmul.cu", kernel, shape, arguments).issuing(tile_flop(op, tiling))
}

/// Returns the FLOP of one tile. No tiling has k-blocks longer than 64 values of BF16.
pub(super) fn tile_flop(op: &Linear, tiling: Tiling) -> usize {
    2 * tiling.rows * tiling.cols * (op.x.depth().next_multiple_of(64) + op.lora_rank().next_multiple_of(64))
}
