//! The VAE: its layers, and its decoder from latent tokens to pixels. Feature maps are `[pixels][channels]` throughout.

mod encoder;
mod kernels;
mod load;
mod tiles;

pub use encoder::Encoder;
pub use load::{Normalisation, VaeSpec};
pub use tiles::decode_in_tiles;

use super::Grid;
use crate::graph::Graph;
use crate::tensor::op::{Activation, Conv, ConvKind, Epilogue, GroupNorm, Linear, Softmax, Tiles, Unpatchify};
use crate::tensor::{DType, HostTensor, View};

const NORM_EPSILON: f32 = 1e-6;
/// The most queries whose scores exist at a time: enough tiles for the second GEMM to fill a card.
const MAX_QUERY_TILE: usize = 4096;

pub struct Decoder {
    /// The scale and the shift that undo the normalisation of the latent's columns.
    latent_scale: HostTensor,
    latent_shift: HostTensor,
    post_quant: Option<Layer>,
    conv_in: Layer,
    middle: MidBlock,
    /// The levels, in the order in which they run.
    levels: Vec<Level>,
    norm_out: Norm,
    conv_out: Layer,
}

/// A convolution, laid out as [`Conv`] takes it, or a linear layer.
struct Layer {
    weight: HostTensor,
    bias: HostTensor,
}

struct Norm {
    gain: HostTensor,
    bias: HostTensor,
    groups: usize,
}

struct Residual {
    norms: [Norm; 2],
    convs: [Layer; 2],
    /// The projection of the skip connection, where the number of channels changes.
    shortcut: Option<Layer>,
}

struct SelfAttention {
    norm: Norm,
    q: Layer,
    k: Layer,
    v: Layer,
    out: Layer,
}

struct MidBlock {
    first: Residual,
    attention: SelfAttention,
    second: Residual,
}

struct Level {
    blocks: Vec<Residual>,
    /// The convolution that doubles the size in the decoder, or halves it in the encoder.
    resample: Option<Layer>,
}

impl Decoder {
    /// Returns the columns of a latent token.
    pub fn channels(&self) -> usize {
        self.latent_scale.cols
    }

    /// Returns the channels of its first feature map.
    pub fn width(&self) -> usize {
        self.conv_in.bias.cols
    }

    /// Returns four bytes for each pixel, as [`ConvKind::Pixels`] describes.
    pub fn forward(&self, g: &mut Graph, latent: View, grid: Grid) -> View {
        let mut width = 2 * grid.width;
        let (scale, shift) = (g.vector(&self.latent_scale), g.vector(&self.latent_shift));
        let out = g.activation(4 * latent.rows, latent.cols / 4);
        let mut x = g.push(Unpatchify { latent, scale, shift, width, out });

        x = self.post_quant.as_ref().map_or(x, |layer| layer.linear(g, x));
        x = self.conv_in.conv(g, x, width, ConvKind::Same { residual: None });
        x = self.middle.apply(g, x, width);
        for level in &self.levels {
            x = level.blocks.iter().fold(x, |x, block| block.apply(g, x, width));
            if let Some(upsample) = &level.resample {
                x = upsample.conv(g, x, width, ConvKind::Upsample);
                width *= 2;
            }
        }
        x = self.norm_out.apply(g, x, Activation::Silu);
        self.conv_out.conv(g, x, width, ConvKind::Pixels)
    }
}

impl MidBlock {
    fn apply(&self, g: &mut Graph, x: View, width: usize) -> View {
        let x = self.first.apply(g, x, width);
        self.attention.add_to(g, x);
        self.second.apply(g, x, width)
    }
}

impl Residual {
    fn apply(&self, g: &mut Graph, x: View, width: usize) -> View {
        let h = self.norms[0].apply(g, x, Activation::Silu);
        let h = self.convs[0].conv(g, h, width, ConvKind::Same { residual: None });
        let skip = self.shortcut.as_ref().map_or(x, |shortcut| shortcut.linear(g, x));
        let h = self.norms[1].apply(g, h, Activation::Silu);
        self.convs[1].conv(g, h, width, ConvKind::Same { residual: Some(skip) })
    }
}

impl SelfAttention {
    /// Adds attention with one head as wide as the feature map, too wide for the flash kernel. So it is GEMM, softmax
    /// and GEMM, on one tile of queries at a time.
    fn add_to(&self, g: &mut Graph, x: View) {
        let (tokens, channels) = x.shape();
        let normed = self.norm.apply(g, x, Activation::Identity);
        let (q, k) = (self.q.linear(g, normed), self.k.linear(g, normed));

        // The second GEMM needs V transposed, which swapping its projection's operands gives. V's bias is added to the
        // result instead: the same thing, since each row of weights sums to one.
        let (projection, v) = (g.rounded(&self.v.weight), g.activation(channels, tokens));
        g.push(Linear::new(projection, [normed], Epilogue::NONE, v));
        let add_bias = Epilogue::Plain { bias: Some(g.vector(&self.v.bias)), activation: Activation::Identity };

        let attended = g.activation(tokens, channels);
        let tile = tokens.div_ceil(4).next_multiple_of(128).min(MAX_QUERY_TILE);
        for first in (0..tokens).step_by(tile) {
            let [q, out] = [q, attended].map(|view| view.slice_rows(first..tokens.min(first + tile)));
            let (scores, probabilities) = (g.temporary(DType::F32, q.rows, tokens), g.activation(q.rows, tokens));
            g.push(Linear::new(q, [k], Epilogue::NONE, scores));
            g.push(Softmax::new(scores, (channels as f32).sqrt().recip(), probabilities));
            g.push(Linear::new(probabilities, [v], add_bias, out));
        }
        let add = Epilogue::Residual { bias: Some(g.vector(&self.out.bias)), gate: None, stream: x };
        g.linear_into(attended, [&self.out.weight], add, x);
    }
}

impl Norm {
    fn apply(&self, g: &mut Graph, x: View, activation: Activation) -> View {
        let (gain, bias) = (g.vector(&self.gain), g.vector(&self.bias));
        let (moments, workspace) = (g.moments(Tiles::bands(x.rows), x.cols), g.temporary(DType::F32, 2, x.cols));
        let (groups, epsilon, out) = (self.groups, NORM_EPSILON, g.activation(x.rows, x.cols));
        g.push(GroupNorm { x, groups, gain, bias, epsilon, activation, moments, is_measured: false, workspace, out })
    }
}

impl Layer {
    fn linear(&self, g: &mut Graph, x: View) -> View {
        let bias = Some(g.vector(&self.bias));
        g.linear(x, [&self.weight], Epilogue::Plain { bias, activation: Activation::Identity })
    }

    fn conv(&self, g: &mut Graph, x: View, width: usize, kind: ConvKind) -> View {
        let (weights, bias) = (g.rounded(&self.weight), g.vector(&self.bias));
        let out = match kind {
            ConvKind::Pixels => g.state(DType::U8, x.rows, 4),
            _ => g.activation(kind.parities() * kind.windows(x.rows), bias.cols),
        };
        g.push(Conv { x, width, kind, weights, bias, moments: None, out })
    }
}
