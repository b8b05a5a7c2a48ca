//! A linear map from the channels of a latent pixel to its colour, which stands in for the VAE in a preview.

use crate::flux::nn::Grid;
use crate::flux::nn::vae::Decoder;

/// Red, green and blue, each from -1 to 1.
pub type Colour = [f32; 3];

/// The factors of the two published VAEs are those that ComfyUI fitted, in `comfy/latent_formats.py`. They read a latent at
/// the transformer's scale.
#[rustfmt::skip]
const FLUX1: [Colour; 16] = [
    [-0.0346, 0.0244, 0.0681], [0.0034, 0.0210, 0.0687], [0.0275, -0.0668, -0.0433], [-0.0174, 0.0160, 0.0617],
    [0.0859, 0.0721, 0.0329], [0.0004, 0.0383, 0.0115], [0.0405, 0.0861, 0.0915], [-0.0236, -0.0185, -0.0259],
    [-0.0245, 0.0250, 0.1180], [0.1008, 0.0755, -0.0421], [-0.0515, 0.0201, 0.0011], [0.0428, -0.0012, -0.0036],
    [0.0817, 0.0765, 0.0749], [-0.1264, -0.0522, -0.1103], [-0.0280, -0.0881, -0.0499], [-0.1262, -0.0982, -0.0778],
];
#[rustfmt::skip]
const FLUX2: [Colour; 32] = [
    [0.0058, 0.0113, 0.0073], [0.0495, 0.0443, 0.0836], [-0.0099, 0.0096, 0.0644], [0.2144, 0.3009, 0.3652],
    [0.0166, -0.0039, -0.0054], [0.0157, 0.0103, -0.0160], [-0.0398, 0.0902, -0.0235], [-0.0052, 0.0095, 0.0109],
    [-0.3527, -0.2712, -0.1666], [-0.0301, -0.0356, -0.0180], [-0.0107, 0.0078, 0.0013], [0.0746, 0.0090, -0.0941],
    [0.0156, 0.0169, 0.0070], [-0.0034, -0.0040, -0.0114], [0.0032, 0.0181, 0.0080], [-0.0939, -0.0008, 0.0186],
    [0.0018, 0.0043, 0.0104], [0.0284, 0.0056, -0.0127], [-0.0024, -0.0022, -0.0030], [0.1207, -0.0026, 0.0065],
    [0.0128, 0.0101, 0.0142], [0.0137, -0.0072, -0.0007], [0.0095, 0.0092, -0.0059], [0.0000, -0.0077, -0.0049],
    [-0.0465, -0.0204, -0.0312], [0.0095, 0.0012, -0.0066], [0.0290, -0.0034, 0.0025], [0.0220, 0.0169, -0.0048],
    [-0.0332, -0.0457, -0.0468], [-0.0085, 0.0389, 0.0609], [-0.0076, 0.0003, -0.0043], [-0.0111, -0.0460, -0.0614],
];
const PUBLISHED_BIAS: Colour = [-0.0329, -0.0718, -0.0851];

/// The published decoders are 512 channels wide. One of half that is still taken to be made for their latents.
const MIN_PUBLISHED_WIDTH: usize = 256;

/// The latent pixels on a side of a token.
pub const PATCH: usize = 2;
const CELLS: usize = PATCH * PATCH;

/// The penalty on large factors, for each sample. It keeps a fit to few pixels, or to flat ones, from magnifying noise.
const RIDGE: f32 = 1e-3;
const SWEEPS: usize = 200;

pub struct ColourMap {
    factors: Vec<Colour>,
    bias: Colour,
}

impl ColourMap {
    /// Returns the known map for a decoder of a published VAE's channels and size.
    pub fn published(decoder: &Decoder) -> Option<Self> {
        let factors = [&FLUX1[..], &FLUX2].into_iter().find(|known| CELLS * known.len() == decoder.channels())?;
        (decoder.width() >= MIN_PUBLISHED_WIDTH).then(|| Self { factors: factors.into(), bias: PUBLISHED_BIAS })
    }

    /// Fits the map that takes `tokens` nearest to `colours`, which has one for each latent pixel, row by row. It is a ridge
    /// regression, solved by coordinate descent.
    pub fn fit(tokens: &[f32], grid: Grid, colours: &[Colour]) -> Self {
        let channels = tokens.len() / colours.len();
        // The last input is the constant that the bias multiplies.
        let mut inputs = vec![vec![1.0; colours.len()]; channels + 1];
        for_each_value(tokens, grid, |pixel, channel, value| inputs[channel][pixel] = value);
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let (mut factors, penalty) = (vec![[0.0; 3]; channels + 1], RIDGE * colours.len() as f32);
        for primary in 0..3 {
            let mut residuals = Vec::from_iter(colours.iter().map(|colour| colour[primary]));
            for _ in 0..SWEEPS {
                for (input, factor) in inputs.iter().zip(&mut factors) {
                    let change = (dot(input, &residuals) - penalty * factor[primary]) / (dot(input, input) + penalty);
                    factor[primary] += change;
                    residuals.iter_mut().zip(input).for_each(|(residual, value)| *residual -= change * value);
                }
            }
        }
        Self { bias: factors.remove(channels), factors }
    }

    /// Returns the colour of each latent pixel, row by row.
    pub fn apply(&self, tokens: &[f32], grid: Grid) -> Vec<Colour> {
        let mut colours = vec![self.bias; CELLS * grid.tokens()];
        for_each_value(tokens, grid, |pixel, channel, value| {
            colours[pixel].iter_mut().zip(self.factors[channel]).for_each(|(sum, factor)| *sum += factor * value);
        });
        colours
    }
}

/// Visits each value of the tokens with its latent pixel and its channel.
fn for_each_value(tokens: &[f32], grid: Grid, mut visit: impl FnMut(usize, usize, f32)) {
    for (token, values) in tokens.chunks(tokens.len() / grid.tokens()).enumerate() {
        let pixels: [usize; CELLS] = std::array::from_fn(|cell| grid.latent_pixel(PATCH, token, cell));
        values.iter().enumerate().for_each(|(column, &value)| visit(pixels[column % CELLS], column / CELLS, value));
    }
}
