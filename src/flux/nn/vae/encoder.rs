//! The VAE's encoder, from pixels to the mean of their latent. It is loaded only for a request that has a picture.

use super::{Layer, Level, MidBlock, Norm};
use crate::flux::nn::{Grid, TOKEN_PIXELS};
use crate::graph::Graph;
use crate::tensor::op::{Activation, ConvKind, Convert};
use crate::tensor::{DType, HostTensor, View};

/// Red, green and blue are followed by zeros, since a convolution's input has a multiple of eight channels.
pub const PIXEL_CHANNELS: usize = 8;

pub struct Encoder {
    pub(super) conv_in: Layer,
    pub(super) levels: Vec<Level>,
    pub(super) middle: MidBlock,
    pub(super) norm_out: Norm,
    /// The last layer keeps only the rows that give the mean.
    pub(super) conv_out: Layer,
    pub(super) quant: Option<Layer>,
    /// The scale and the shift of the latent, as the decoder has them.
    pub(super) latent_scale: HostTensor,
    pub(super) latent_shift: HostTensor,
}

impl Encoder {
    /// Converts an RGB picture to the input of [`Self::forward`]. Each pixel that is a hole becomes exactly zero.
    pub fn input(rgb: &[u8], holes: &[bool]) -> Vec<u8> {
        let levels: [_; 256] = std::array::from_fn(|byte| half::bf16::from_f32(byte as f32 / 127.5 - 1.0));
        let mut input = vec![0; rgb.len() / 3 * DType::BF16.bytes(PIXEL_CHANNELS)];
        let pixels = input.chunks_mut(DType::BF16.bytes(PIXEL_CHANNELS)).zip(rgb.chunks(3)).enumerate();
        for (_, (to, pixel)) in pixels.filter(|(index, _)| holes.get(*index) != Some(&true)) {
            to.chunks_mut(2)
                .zip(pixel)
                .for_each(|(to, &byte)| to.copy_from_slice(&levels[usize::from(byte)].to_le_bytes()));
        }
        input
    }

    /// Returns where the pixels go, and their latent image, which is an eighth as wide.
    pub fn forward(&self, g: &mut Graph, grid: Grid) -> [View; 2] {
        let (pixels, mut width) =
            (g.state(DType::BF16, grid.tokens() * TOKEN_PIXELS.pow(2), PIXEL_CHANNELS), grid.pixels()[0]);
        let mut x = self.conv_in.conv(g, pixels, width, ConvKind::Same { residual: None });
        for level in &self.levels {
            x = level.blocks.iter().fold(x, |x, block| block.apply(g, x, width));
            if let Some(downsample) = &level.resample {
                x = downsample.conv(g, x, width, ConvKind::Downsample);
                width /= 2;
            }
        }
        x = self.middle.apply(g, x, width);
        x = self.norm_out.apply(g, x, Activation::Silu);
        x = self.conv_out.conv(g, x, width, ConvKind::Same { residual: None });
        x = self.quant.as_ref().map_or(x, |layer| layer.linear(g, x));
        let out = g.state(DType::BF16, x.rows, x.cols);
        [pixels, g.push(Convert { x, out })]
    }

    /// Packs a latent image into normalised tokens: the inverse of [`Unpatchify`](crate::tensor::op::Unpatchify).
    pub fn tokens(&self, image: &[f32], grid: Grid) -> Vec<f32> {
        let (scale, shift) = (self.latent_scale.values(), self.latent_shift.values());
        let value = |token: usize, column: usize| {
            (image[grid.latent_pixel(2, token, column) * (scale.len() / 4) + column / 4] - shift[column])
                / scale[column]
        };
        (0..image.len()).map(|index| value(index / scale.len(), index % scale.len())).collect()
    }
}
