//! Turns the latent after each step into a preview. It works on the host, and leaves the render's graph as it is.

use super::load::load;
use crate::flux::models::Sampling;
use crate::flux::models::colour_map::{Colour, ColourMap, PATCH};
use crate::flux::nn::vae::Decoder;
use crate::flux::nn::{Grid, TOKEN_PIXELS};
use crate::graph::{Graph, Plan, Program, WeightCache};
use crate::io::thumbnail::Thumbnail;
use crate::tensor::cpu::Cpu;
use crate::tensor::{Backend, DType};
use crate::{Preview, Result};

/// The most tokens on a side of the sample that a map is fitted to.
const SAMPLE_SIDE: usize = 8;

/// The previews of one image.
pub struct Previewer<'a> {
    decoder: &'a Decoder,
    sampling: &'a Sampling,
    /// The latent before the step that is running.
    before: Vec<f32>,
    /// The last map that was fitted, for a VAE that has no published one.
    fitted: Option<ColourMap>,
}

impl<'a> Previewer<'a> {
    pub fn new(decoder: &'a Decoder, sampling: &'a Sampling, start: Vec<f32>) -> Self {
        Self { decoder, sampling, before: start, fitted: None }
    }

    /// Returns the preview for the latent after `done` steps. It must be given every step's, in order.
    pub fn after(&mut self, done: usize, latent: Vec<f32>) -> Result<Preview> {
        let Sampling { grid, steps, ref sigmas, .. } = *self.sampling;
        // An Euler step is a straight line, and the model's clean latent is where that line reaches a noise level of 0.
        let (left, taken) = (sigmas[done], sigmas[done - 1] - sigmas[done]);
        let reach = if taken > 0.0 { left / taken } else { 0.0 };
        let mut clean = std::mem::replace(&mut self.before, latent);
        clean.iter_mut().zip(&self.before).for_each(|(x, after)| *x = after + reach * (after - *x));

        let published = ColourMap::published(self.decoder);
        // The picture changes less and less, so the fits can come further and further apart.
        if published.is_none() && done.is_power_of_two() {
            self.fitted = Some(fit(self.decoder, &clean, grid)?);
        }
        let map = published.as_ref().or(self.fitted.as_ref()).expect("the first step has fitted one");
        let rgb = map.apply(&clean, grid).as_flattened().iter().map(|x| (127.5 * (x + 1.0)).round() as u8).collect();
        let size = [grid.width, grid.height].map(|tokens| (PATCH * tokens) as u32);
        let Thumbnail { size: [width, height], rgb } = Thumbnail { size, rgb }.within(Preview::MAX_SIDE);
        Ok(Preview { step: done as u32, steps: steps as u32, width, height, rgb })
    }
}

/// Fits a map to what the decoder makes of evenly spread tokens of this latent. Noise would be a poor sample, since the
/// decoder's norms make its colours depend on the statistics of its input.
fn fit(decoder: &Decoder, latent: &[f32], grid: Grid) -> Result<ColourMap> {
    let sample = Grid { width: grid.width.min(SAMPLE_SIDE), height: grid.height.min(SAMPLE_SIDE) };
    let spread = |count: usize, length: usize| (0..count).map(move |index| (2 * index + 1) * length / (2 * count));
    let chosen = spread(sample.height, grid.height)
        .flat_map(|y| spread(sample.width, grid.width).map(move |x| y * grid.width + x));
    let tokens =
        Vec::from_iter(chosen.map(|token| &latent[token * decoder.channels()..][..decoder.channels()])).concat();

    let (side, width) = (TOKEN_PIXELS / PATCH, sample.pixels()[0]);
    let mut colours: Vec<Colour> = vec![[-1.0; 3]; PATCH * PATCH * sample.tokens()];
    for (index, pixel) in decode_on_cpu(decoder, &tokens, sample)?.chunks(4).enumerate() {
        let mean = &mut colours[index / width / side * (width / side) + index % width / side];
        mean.iter_mut().zip(pixel).for_each(|(sum, &level)| *sum += f32::from(level) / 127.5 / (side * side) as f32);
    }
    Ok(ColourMap::fit(&tokens, sample, &colours))
}

/// Returns four bytes for each pixel. A GPU's memory is all planned for, so this keeps off it.
fn decode_on_cpu(decoder: &Decoder, tokens: &[f32], grid: Grid) -> Result<Vec<u8>> {
    let mut graph = Graph::new(Backend::Cpu);
    let latent = graph.state(DType::F32, grid.tokens(), decoder.channels());
    let pixels = decoder.forward(&mut graph, latent, grid);
    let decode = graph.end_segment();

    let (cpu, plan, mut weights) = (Cpu::detect(), Plan::new(&graph), WeightCache::default());
    load(&cpu, &plan, &mut weights, &mut |_| Ok(()))?;
    let mut program = Program::new(&cpu, &graph, &plan, &mut weights)?;
    program.write(latent, bytemuck::cast_slice(tokens))?;
    program.run(decode)?;
    program.read(pixels)
}
