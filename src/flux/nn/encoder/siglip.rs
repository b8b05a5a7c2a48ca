//! SigLIP's vision encoder, under the names of transformers. Redux reads every patch's row after the final norm.

use std::sync::Arc;

use super::clip_layer::{ClipLayer, ClipLayerNames, LayerNorm};
use super::layer::{check_sizes, embed};
use crate::Result;
use crate::flux::nn::Pretrained;
use crate::flux::nn::linear::LinearLayer;
use crate::graph::Graph;
use crate::tensor::op::{Activation, Attention, HEAD_SIZE};
use crate::tensor::{DType, HostTensor, View};

const PATCHES: &str = "embeddings.patch_embedding";
const POSITIONS: &str = "embeddings.position_embedding";
const LAYERS: &str = "encoder.layers";
const FIX: &str = "Pass siglip-so400m-patch14-384 with --redux-encoder";

pub struct Siglip {
    /// The patches' convolution as a linear layer. Its columns are channels, then rows, then columns, then padding.
    patches: LinearLayer,
    positions: HostTensor,
    /// The layers, with each head padded by zeros to a size that the kernels take.
    layers: Vec<ClipLayer>,
    final_norm: LayerNorm,
    head_size: usize,
    patch: usize,
    /// The side of the square that a picture is stretched to. Pixels past the last whole patch are not read.
    pub side: usize,
}

impl Siglip {
    pub fn width(&self) -> usize {
        self.positions.cols
    }

    /// Returns how many rows a picture gives.
    pub fn tokens(&self) -> usize {
        self.positions.rows
    }

    /// Returns the rows of each picture in turn. A picture is the RGB of a square of [`Self::side`].
    pub fn forward(&self, g: &mut Graph, pictures: Vec<Arc<[u8]>>) -> View {
        let (tokens, positions, patch, side) = (self.tokens(), self.positions.clone(), self.patch, self.side);
        let rows = pictures.len() * tokens;
        let stream = embed(g, rows, self.width(), move |row, out| positions.read_row(row % tokens, out));
        let pixels = g.constant(HostTensor::from_rows(DType::BF16, rows, self.patches.cols(), move |row, out| {
            let [top, left] = [row % tokens / (side / patch), row % (side / patch)].map(|index| index * patch);
            out.fill(0.0);
            for (index, value) in out[..3 * patch * patch].iter_mut().enumerate() {
                let (channel, y, x) = (index / (patch * patch), top + index / patch % patch, left + index % patch);
                *value = f32::from(pictures[row / tokens][3 * (y * side + x) + channel]) / 127.5 - 1.0;
            }
        }));
        self.patches.add_to(g, pixels, None, stream);
        let scale = (self.head_size as f32).sqrt().recip();
        for layer in &self.layers {
            layer.add_to(g, stream, Activation::GeluTanh, |g, qkv, out| {
                for first in (0..rows).step_by(tokens) {
                    let [qkv, out] = [qkv, out].map(|view| view.slice_rows(first..first + tokens));
                    g.push(Attention { scale, ..Attention::new(qkv.chunks(), HEAD_SIZE, out) });
                }
            });
        }
        let out = g.activation(rows, stream.cols);
        self.final_norm.apply(g, stream, out)
    }

    pub fn load(mut stored: Pretrained) -> Result<Self> {
        stored.file.descend(&["vision_model."]);
        let (Pretrained { file, config }, names) = (&stored, ClipLayerNames::TRANSFORMERS);
        let (tokens, width) = file.dimensions(&format!("{POSITIONS}.weight"))?;
        let mlp = file.dimensions(&format!("{LAYERS}.0.{}.weight", names.mlp[0]))?.0;
        check_sizes(file, width, mlp)?;
        config.require("hidden_act", &["gelu_pytorch_tanh"], FIX)?;

        let weight = format!("{PATCHES}.weight");
        let shape = file.listing().find(|(name, ..)| *name == weight).and_then(|(_, shape, _)| shape.last().copied());
        let (patch, heads) = (shape.unwrap_or(1).max(1), config.get("num_attention_heads")?.unwrap_or(16));
        // The published picture is six pixels wider than its 27 patches.
        let whole = tokens.isqrt().saturating_mul(patch);
        let side = config.get("image_size")?.unwrap_or(if whole == 378 { 384 } else { whole });
        if heads == 0
            || width % heads > 0
            || width / heads > HEAD_SIZE
            || side > 2048
            || (side / patch).pow(2) != tokens
        {
            let sizes =
                format!("{heads} heads in a width of {width}, and {tokens} patches of {patch} in a side of {side}");
            return Err(file.error(format_args!("has {sizes}, which cannot be run. {FIX}")));
        }
        let convolution = file.tensor(&weight, &[width, 3, patch, patch])?;
        let patches = LinearLayer {
            weights: vec![convolution.placed(DType::BF16, 0, convolution.cols.next_multiple_of(8))],
            bias: Some(file.tensor(&format!("{PATCHES}.bias"), &[width])?),
        };

        let (epsilon, head_size) = (config.positive("layer_norm_eps")?.unwrap_or(1e-6), width / heads);
        let layer = |index| {
            let layer = ClipLayer::read(file, &format!("{LAYERS}.{index}"), &names, [width, mlp], epsilon)?;
            Ok(with_wide_heads(layer, head_size))
        };
        // Only the published width and MLP together say how many layers there must be.
        let count = stored.count(LAYERS, "num_hidden_layers", ([width, mlp] == [1152, 4304]).then_some(27))?;
        Ok(Self {
            patches,
            positions: file.weight(POSITIONS, &[tokens, width])?,
            layers: (0..count).map(layer).collect::<Result<_>>()?,
            final_norm: LayerNorm::read(file, "post_layernorm", width, epsilon)?,
            head_size,
            patch,
            side,
        })
    }
}

/// Pads each head with zeros, which change neither its scores nor its output.
fn with_wide_heads(mut layer: ClipLayer, head_size: usize) -> ClipLayer {
    let padded = |size: usize| size / head_size * HEAD_SIZE;
    let source =
        move |index: usize| (index % HEAD_SIZE < head_size).then(|| index / HEAD_SIZE * head_size + index % HEAD_SIZE);
    let pad_cols = |dtype, matrix: HostTensor| {
        HostTensor::from_rows(dtype, matrix.rows, padded(matrix.cols), move |row, out| {
            let values = matrix.slice_rows(row..row + 1).values();
            out.iter_mut().enumerate().for_each(|(col, x)| *x = source(col).map_or(0.0, |col| values[col]));
        })
    };
    let pad_rows = |matrix: HostTensor| {
        HostTensor::from_rows(DType::BF16, padded(matrix.rows), matrix.cols, move |row, out| match source(row) {
            Some(row) => matrix.read_row(row, out),
            None => out.fill(0.0),
        })
    };
    let LinearLayer { weights, bias } = layer.qkv;
    let (weights, bias) = (weights.into_iter().map(pad_rows).collect(), bias.map(|bias| pad_cols(DType::F32, bias)));
    layer.qkv = LinearLayer { weights, bias };
    layer.attention_out.weights[0] = pad_cols(DType::BF16, layer.attention_out.weights[0].clone());
    layer
}
