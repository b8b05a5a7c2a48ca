//! Linear layers and what can be fused after them.

use std::ops::Range;

use super::{BlockScales, Precision, Weight};
use crate::tensor::View;

/// `out = epilogue(x W^T)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Linear {
    pub x: View,
    /// The scales of `x`, once it is in 4 bits.
    pub x_scales: Option<BlockScales>,
    /// One to three matrices that, stacked by rows, make `W`. They may differ in format.
    pub weights: Vec<Weight>,
    pub low_rank: Option<LowRank>,
    /// If this is given, a graph adds the operation that computes the low-rank input, `x down^T`.
    pub down: Option<View>,
    /// A graph puts a [`Quantise`](super::Quantise) in front of `x` and of each weight that is not yet in this
    /// precision. In 4 bits the weights always are.
    pub precision: Precision,
    pub epilogue: Epilogue,
    /// The output, which is BF16, or with [`Epilogue::Plain`] may be FP32.
    pub out: View,
    /// With these, a plain or gated NVFP4 layer writes what [`Quantise`](super::Quantise) would make of its output.
    pub out_scales: Option<BlockScales>,
}

/// LoRAs as an extension of K: `x up^T` is added to the GEMM's accumulators before the epilogue. All of it is BF16.
#[derive(Clone, Debug, PartialEq)]
pub struct LowRank {
    /// The layer's input, already multiplied by the adapters' `down`.
    pub x: View,
    /// A matrix for each of the epilogue's operands, with a row for each column of the output.
    pub up: Vec<View>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// `activation(y + bias)`.
    Plain { bias: Option<View>, activation: Activation },
    /// `activation(gate) * value`, from two weights in that order.
    Gated(Activation),
    /// `stream + gate * (y + bias)`. The stream may be the output itself.
    Residual { bias: Option<View>, gate: Option<View>, stream: View },
    /// Queries, keys and values, ready for attention.
    Heads(Heads),
}

impl Epilogue {
    pub const NONE: Self = Self::Plain { bias: None, activation: Activation::Identity };

    pub fn added_to(stream: View) -> Self {
        Self::Residual { bias: None, gate: None, stream }
    }

    /// Returns the epilogue of some columns of the output. They must not split a head.
    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        let narrow = |view: View| view.slice_cols(cols.clone());
        match self {
            Self::Plain { bias, activation } => Self::Plain { bias: bias.map(narrow), activation },
            Self::Gated(activation) => Self::Gated(activation),
            Self::Residual { bias, gate, stream } => {
                Self::Residual { bias: bias.map(narrow), gate: gate.map(narrow), stream: narrow(stream) }
            }
            Self::Heads(heads) => Self::Heads(Heads {
                bias: heads.bias.map(narrow),
                queries_end: heads.queries_end.clamp(cols.start, cols.end) - cols.start,
                keys_end: heads.keys_end.clamp(cols.start, cols.end) - cols.start,
                ..heads
            }),
        }
    }

    /// Returns how many rows of `W` each column of the output takes.
    pub fn operands(self) -> usize {
        if matches!(self, Self::Gated(_)) { 2 } else { 1 }
    }
}

/// In an output laid out as `[queries | keys | values]`, applies RMSNorm and RoPE to each head of the first two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub bias: Option<View>,
    pub queries_end: usize,
    pub keys_end: usize,
    /// The RMSNorm gains of queries, then of keys. Without them there is no norm.
    pub gains: Option<[View; 2]>,
    pub epsilon: f32,
    /// The output of a [`RopeTable`](super::RopeTable), with a row for each row of the output.
    pub rope: View,
    pub pairing: Pairing,
}

/// Which dimensions of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2i` and `2i + 1`, as in FLUX, and in Mistral as llama.cpp stores it.
    Adjacent,
    /// `i` and `i + 64`, as in the text encoders.
    Halves,
}

impl Linear {
    pub fn new(x: View, weights: impl IntoIterator<Item: Into<Weight>>, epilogue: Epilogue, out: View) -> Self {
        let weights = weights.into_iter().map(Into::into).collect();
        let precision = Precision::Exact;
        Self { x, x_scales: None, weights, low_rank: None, down: None, precision, epilogue, out, out_scales: None }
    }

    pub fn lora_rank(&self) -> usize {
        self.low_rank.as_ref().map_or(0, |low| low.x.cols)
    }

    /// Whether its kernel has an epilogue that writes NVFP4.
    pub fn can_quantise_output(&self) -> bool {
        self.precision == Precision::Fp4 && matches!(self.epilogue, Epilogue::Plain { .. } | Epilogue::Gated(_))
    }

    pub fn weight_rows(&self) -> usize {
        self.weights.iter().map(|weight| weight.rows()).sum()
    }

    /// Returns the same layer, computing only `cols` of the output. They must not split a head.
    pub fn slice_cols(&self, cols: Range<usize>) -> Self {
        let starts = (0..self.epilogue.operands()).map(|operand| operand * self.out.cols);
        let weights = starts.flat_map(|start| self.weight_slices(start + cols.start..start + cols.end)).collect();
        let rows = |up: &View| up.slice_rows(cols.clone());
        let low_rank = self.low_rank.as_ref().map(|low| LowRank { x: low.x, up: low.up.iter().map(rows).collect() });
        Self {
            weights,
            low_rank,
            epilogue: self.epilogue.slice_cols(cols.clone()),
            out: self.out.slice_cols(cols),
            ..*self
        }
    }

    /// Returns the parts of the weights that make up `rows` of `W`.
    fn weight_slices(&self, rows: Range<usize>) -> impl Iterator<Item = Weight> {
        let mut end = 0;
        self.weights.iter().filter_map(move |weight| {
            let start = end;
            end += weight.rows();
            let shared = rows.start.max(start)..rows.end.min(end);
            (!shared.is_empty()).then(|| weight.slice_rows(shared.start - start..shared.end - start))
        })
    }

    pub(super) fn inputs(&self) -> Vec<View> {
        let fused = match self.epilogue {
            Epilogue::Plain { bias, .. } => vec![bias],
            Epilogue::Gated(_) => vec![],
            Epilogue::Residual { bias, gate, stream } => vec![bias, gate, Some(stream)],
            Epilogue::Heads(h) => vec![h.bias, h.gains.map(|g| g[0]), h.gains.map(|g| g[1]), Some(h.rope)],
        };
        let weights = self.weights.iter().flat_map(|weight| weight.views());
        let low_rank = self.low_rank.iter().flat_map(|low| low.up.iter().copied().chain([low.x]).chain(self.down));
        let scales = [self.x_scales, self.out_scales].into_iter().flatten().flat_map(BlockScales::views);
        [self.x].into_iter().chain(scales).chain(weights).chain(low_rank).chain(fused.into_iter().flatten()).collect()
    }
}

/// Mirrors `kernels/include/epilogue/activation.cuh`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Activation {
    Identity,
    Silu,
    GeluTanh,
    /// `x * sigmoid(1.702 x)`, as in CLIP.
    QuickGelu,
}
