//! The operations that models are made of: few, coarse and already fused.
//!
//! Activations are BF16. Vectors (biases, gains, modulation) are FP32 matrices of one row. Each operation works in FP32
//! and rounds once, on every back end.

mod attention;
mod check;
mod image;
mod int8_attention;
mod linear;
mod quantise;
mod weight;

pub use attention::{Attention, HEAD_SIZE, NARROW_HEAD_SIZE, Softmax};
pub use image::{Conv, ConvKind, GroupNorm, MAX_GROUP_NORM_COLS, Moments, Tiles};
pub use int8_attention::{Int8Attention, QuantiseHeads};
pub use linear::{Activation, Epilogue, Heads, Linear, LowRank, Pairing};
pub use quantise::{BlockScales, OuterScale, Precision, Projection, Quantise, Repack, Scheme};
pub use weight::{Calibration, Weight, WeightPart};

use super::View;

/// The longest row that [`RowNorm`] takes.
pub const MAX_NORM_COLS: usize = 8192;

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "the largest, a linear layer, is also the most common")]
pub enum Op {
    Linear(Linear),
    Conv(Conv),
    Attention(Attention),
    QuantiseHeads(QuantiseHeads),
    Int8Attention(Int8Attention),
    Softmax(Softmax),
    RowNorm(RowNorm),
    GroupNorm(GroupNorm),
    Convert(Convert),
    Dequantise(Dequantise),
    Patch(Patch),
    Quantise(Quantise),
    Repack(Repack),
    RopeTable(RopeTable),
    AddScaled(AddScaled),
    Distance(Distance),
    EulerStep(EulerStep),
    Unpatchify(Unpatchify),
    /// Two linear layers, row norms or quantisations, neither of which touches what the other writes. A GPU may run them as one.
    Pair(Box<[Op; 2]>),
}

macro_rules! into_op {
    ($($kind:ident)*) => {$(
        impl From<$kind> for Op {
            fn from(op: $kind) -> Self {
                Self::$kind(op)
            }
        }
    )*};
}
into_op!(Linear Conv Attention Softmax RowNorm GroupNorm Convert Dequantise Patch Quantise RopeTable EulerStep Unpatchify);
into_op!(Repack AddScaled Distance QuantiseHeads Int8Attention);

/// Normalises each row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowNorm {
    pub x: View,
    pub kind: NormKind,
    pub epsilon: f32,
    /// With this, a [`NormKind::Modulated`] norm writes what [`Quantise`] would make of its BF16 output.
    pub scheme: Option<Scheme>,
    pub out: View,
}

impl RowNorm {
    pub fn new(x: View, kind: NormKind, epsilon: f32, out: View) -> Self {
        Self { x, kind, epsilon, scheme: None, out }
    }

    /// Returns the quantisation that is fused after the norm, if any.
    pub fn quantisation(&self) -> Option<Quantise> {
        self.scheme.map(|scheme| Quantise::new(self.x, scheme, self.out))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    /// `(1 + scale) * layer_norm(x) + shift`.
    Modulated { shift: View, scale: View },
    /// `gain * x / rms(x)`.
    Rms { gain: View },
}

/// Converts FP32, FP16 or BF16 to BF16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Convert {
    pub x: View,
    pub out: View,
}

/// Converts a packed weight to dense BF16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dequantise {
    pub weight: Weight,
    pub out: View,
}

/// `x + strength * (gain * (x + kron(outer, inner)) - x)`: an adapter's change to a BF16 weight. It may work in place.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Patch {
    /// The weight, whose columns are a multiple of eight.
    pub x: View,
    /// The outer factor, in FP32.
    pub outer: View,
    /// The inner factor, in BF16.
    pub inner: View,
    /// The row of the Kronecker product that goes with the first row of `x`.
    pub first_row: usize,
    /// The FP32 gain: a column with a value for each row of `x`, or a row with one for each column. The default is one.
    pub gain: Option<View>,
    pub strength: f32,
    pub out: View,
}

/// The cosine and sine of `positions x frequencies`, interleaved: `[tokens][axes] x [axes][pairs]`, all FP32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeTable {
    pub positions: View,
    pub frequencies: View,
    pub out: View,
}

/// `x + factor * y`, in BF16, for the step cache. The output may be either input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddScaled {
    pub x: View,
    pub y: View,
    pub factor: f32,
    pub out: View,
}

/// The L1 norms of each row of `x - reference`, and of `reference`. Both inputs are BF16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distance {
    pub x: View,
    pub reference: View,
    /// The FP32 output, which has those two sets of norms as its rows.
    pub out: View,
}

/// `latent += size * velocity`, in FP32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EulerStep {
    pub latent: View,
    pub velocity: View,
    /// Classifier-free guidance: a negative prompt's velocity and a scale. The step then follows
    /// `negative + scale * (velocity - negative)`.
    pub guidance: Option<(View, f32)>,
    pub inpainting: Option<Inpainting>,
    /// The step's size, and the noise level after it. They are a tensor so that one graph serves every step.
    pub step: View,
}

/// After a step, the latent becomes `mask * latent + (1 - mask) * ((1 - level) * source + level * noise)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Inpainting {
    pub mask: View,
    pub source: View,
    pub noise: View,
}

impl Inpainting {
    pub fn views(self) -> [View; 3] {
        [self.mask, self.source, self.noise]
    }
}

/// Spreads FP32 tokens over a BF16 image: column `4c + 2dy + dx` of `latent * scale + shift` is channel `c` of pixel
/// `(dy, dx)` in the token's 2x2 patch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Unpatchify {
    pub latent: View,
    pub scale: View,
    pub shift: View,
    /// The width of the image.
    pub width: usize,
    pub out: View,
}

impl Op {
    /// Returns the operation that converts a weight of that format to BF16.
    pub fn upcast(weight: Weight, out: View) -> Self {
        let x = weight.values;
        if x.dtype.is_packed() { Dequantise { weight, out }.into() } else { Convert { x, out }.into() }
    }

    /// Returns the operation beside which the one at `index` may start, if their memory allows. A dequantisation is
    /// bound by memory bandwidth, and can fill the last waves of the layer before it.
    pub fn earliest_start(ops: &[Self], index: usize) -> usize {
        let layer_before = || ops[..index].iter().rposition(|op| op.as_linear().is_some());
        matches!(ops[index], Self::Dequantise(_)).then(layer_before).flatten().unwrap_or(index)
    }

    /// Returns both operations of a pair, or else this one alone.
    pub fn parts(&self) -> &[Self] {
        if let Self::Pair(pair) = self { &pair[..] } else { std::slice::from_ref(self) }
    }

    /// Returns the number of rows in the output, or in both outputs of a pair.
    pub fn rows(&self) -> usize {
        self.parts().iter().map(|part| part.output().rows).sum()
    }

    /// Returns this operation, or the first of a pair, if that is a linear layer.
    pub fn as_linear(&self) -> Option<&Linear> {
        if let Self::Linear(layer) = &self.parts()[0] { Some(layer) } else { None }
    }

    /// Returns the output. For a pair it is the second operation's.
    pub fn output(&self) -> View {
        match *self {
            Self::Linear(Linear { out, .. })
            | Self::Conv(Conv { out, .. })
            | Self::Attention(Attention { out, .. })
            | Self::QuantiseHeads(QuantiseHeads { out, .. })
            | Self::Int8Attention(Int8Attention { out, .. })
            | Self::Softmax(Softmax { out, .. })
            | Self::RowNorm(RowNorm { out, .. })
            | Self::GroupNorm(GroupNorm { out, .. })
            | Self::Convert(Convert { out, .. })
            | Self::Dequantise(Dequantise { out, .. })
            | Self::Patch(Patch { out, .. })
            | Self::Quantise(Quantise { out, .. })
            | Self::Repack(Repack { out, .. })
            | Self::RopeTable(RopeTable { out, .. })
            | Self::AddScaled(AddScaled { out, .. })
            | Self::Distance(Distance { out, .. })
            | Self::EulerStep(EulerStep { latent: out, .. })
            | Self::Unpatchify(Unpatchify { out, .. }) => out,
            Self::Pair(ref pair) => pair[1].output(),
        }
    }

    pub fn parts_mut(&mut self) -> &mut [Self] {
        if let Self::Pair(pair) = self { &mut pair[..] } else { std::slice::from_mut(self) }
    }

    /// Returns every view that the operation reads or writes.
    pub fn views(&self) -> Vec<View> {
        let mut views = match self {
            Self::Linear(op) => op.inputs(),
            Self::Conv(op) => op.operands(),
            Self::Attention(op) => [op.q, op.k, op.v].into_iter().chain(op.bias).collect(),
            Self::QuantiseHeads(op) => op.operands(),
            Self::Int8Attention(op) => op.operands(),
            Self::Softmax(op) => [op.scores].into_iter().chain(op.bias.map(|bias| bias.0)).chain(op.rest).collect(),
            Self::RowNorm(op) => match op.kind {
                NormKind::Modulated { shift, scale } => {
                    [op.x, shift, scale].into_iter().chain(op.scheme.into_iter().flat_map(Scheme::views)).collect()
                }
                NormKind::Rms { gain } => vec![op.x, gain],
            },
            Self::GroupNorm(op) => vec![op.x, op.gain, op.bias, op.moments.values, op.workspace],
            Self::Convert(op) => vec![op.x],
            Self::Quantise(op) => op.operands(),
            Self::Dequantise(op) => op.weight.views().collect(),
            Self::Repack(op) => op.weight.views().collect(),
            Self::Patch(op) => [op.x, op.outer, op.inner].into_iter().chain(op.gain).collect(),
            Self::RopeTable(op) => vec![op.positions, op.frequencies],
            Self::AddScaled(op) => vec![op.x, op.y],
            Self::Distance(op) => vec![op.x, op.reference],
            Self::EulerStep(op) => {
                let inpainting = op.inpainting.into_iter().flat_map(Inpainting::views);
                [op.velocity, op.step].into_iter().chain(op.guidance.map(|g| g.0)).chain(inpainting).collect()
            }
            Self::Unpatchify(op) => vec![op.latent, op.scale, op.shift],
            Self::Pair(pair) => return pair.iter().flat_map(Self::views).collect(),
        };
        views.push(self.output());
        views
    }

    /// Returns the total size of the operation's views.
    pub fn bytes(&self) -> usize {
        self.views().iter().map(|view| view.rows * view.row_bytes()).sum()
    }

    /// Counts the floating-point operations in GEMMs, with nothing taken off for a causal mask.
    pub fn flop(&self) -> u64 {
        let factors = match self {
            Self::Linear(op) => [op.x.rows, op.x.depth() + op.lora_rank(), op.weight_rows()],
            Self::Conv(op) => [op.kind.windows(op.x.rows), op.weights.rows, op.weights.cols],
            Self::Attention(op) => [op.q.rows, op.k.rows, 2 * op.q.cols],
            Self::Int8Attention(op) => [op.out.rows, op.keys, 2 * op.out.cols],
            Self::Pair(pair) => return pair.iter().map(Self::flop).sum(),
            _ => return 0,
        };
        factors.iter().fold(2, |product, &factor| product * factor as u64)
    }
}
