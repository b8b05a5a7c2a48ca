//! The graphs of a render. They run one after the other, so their arenas never need to fit together.

use std::iter;
use std::sync::Arc;

use super::schedule::{self, Schedule};
use super::{Condition, Conditioning, ModelSpec, Pixels};
use crate::Precision;
use crate::flux::nn::encoder::{Text, TextEmbeddings};
use crate::flux::nn::transformer::{Prompts, StepCache, StepInput, Transformer};
use crate::flux::nn::vae::{Decoder, Encoder};
use crate::flux::nn::{Grid, timestep};
use crate::graph::adapters::Adapters;
use crate::graph::{AtLoad, Graph, Segment};
use crate::tensor::op::{EulerStep, Inpainting};
use crate::tensor::{Backend, DType, HostTensor, View};

/// The graph that turns a prompt's tokens into text embeddings.
pub struct TextGraph {
    pub graph: Graph,
    pub encode: Segment,
    pub text: TextEmbeddings,
}

impl TextGraph {
    pub fn new(backend: Backend, text: &Text, adapters: &Arc<Adapters>) -> Self {
        let mut graph = Graph::new(backend);
        graph.set_adapters(adapters.clone());
        let text = text.forward(&mut graph);
        Self { encode: graph.end_segment(), graph, text }
    }
}

/// The graph that turns a picture's pixels into a latent image.
pub struct PictureGraph {
    pub graph: Graph,
    pub encode: Segment,
    pub pixels: View,
    pub latent: View,
}

impl PictureGraph {
    pub fn new(backend: Backend, encoder: &Encoder, grid: Grid) -> Self {
        let mut graph = Graph::new(backend);
        let [pixels, latent] = encoder.forward(&mut graph, grid);
        Self { encode: graph.end_segment(), graph, pixels, latent }
    }
}

/// How a step follows a negative prompt as well as the prompt. Both ways give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Branches {
    /// One forward pass over both, which reads most weights once.
    Batched,
    /// Two forward passes, which need half the activations.
    Sequential,
}

impl std::fmt::Display for Branches {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Batched => "one batched forward per step",
            Self::Sequential => "two forwards per step",
        })
    }
}

/// What an [`ImageGraph`] is built for.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub spec: &'static ModelSpec,
    pub grid: Grid,
    pub steps: usize,
    pub schedule: Schedule,
    /// The share of the steps that run. A source picture stands in for the first of them.
    pub strength: f64,
    /// The most steps whose modulation is computed, and held, at a time.
    pub window: usize,
    pub guidance: f32,
    /// How the two prompts are run, if there is classifier-free guidance.
    pub branches: Option<Branches>,
    pub precision: Precision,
    pub has_int8_attention: bool,
    /// The threshold of the [`StepCache`], if there is to be one.
    pub step_cache: Option<f32>,
    /// The part of the image that is decoded at a time, if not all.
    pub tile: Option<Grid>,
}

impl Sampling {
    /// Returns the settings for plain text-to-image sampling.
    pub fn new(spec: &'static ModelSpec, grid: Grid, steps: usize, guidance: f32) -> Self {
        Self {
            spec,
            grid,
            steps,
            schedule: spec.schedule,
            strength: 1.0,
            window: steps,
            guidance,
            branches: None,
            precision: Precision::Exact,
            has_int8_attention: false,
            step_cache: None,
            tile: None,
        }
    }

    /// Returns the noise level before each step that runs, and after the last.
    pub fn sigmas(self) -> Vec<f32> {
        schedule::from_strength(&self.schedule.sigmas(self.steps, self.grid.tokens()), self.strength)
    }

    pub fn steps_run(self) -> usize {
        self.sigmas().len() - 1
    }

    pub fn windows(self) -> usize {
        self.steps_run().div_ceil(self.window)
    }

    /// Returns what [`ImageGraph::times`] holds for a window. The last may run on past the last step.
    pub fn times(self, window: usize) -> HostTensor {
        let sigmas = self.sigmas().into_iter().chain(iter::repeat(0.0));
        timestep::embed(sigmas.skip(window * self.window).take(self.window.min(self.steps_run())))
    }
}

/// The graph that turns conditioning and noise into pixels. Denoising and decoding reuse one arena.
pub struct ImageGraph {
    pub graph: Graph,
    /// The segment that runs before each window of steps, after `text` and `times` are written.
    pub prepare: Segment,
    /// The segment that advances `latent`, after each of `schedule` has been given its row for the step.
    pub step: Segment,
    /// The step cache, if any, which gives the step an optional phase.
    pub cache: Option<StepCache>,
    /// The segment that turns `decoded` into `pixels`.
    pub decode: Segment,
    pub text: TextEmbeddings,
    pub times: View,
    pub schedule: [PerStep; 2],
    pub latent: View,
    /// Where each condition's FP32 values go. Text has its own place, and a source needs one only under a mask.
    pub inputs: Vec<Option<View>>,
    pub inpainting: Option<Inpainting>,
    /// The latent itself, or one tile of it.
    pub decoded: View,
    pub pixels: View,
}

/// A table with a row for each step, or for each of a window, and the place where a step reads its own.
#[derive(Clone, Copy)]
pub struct PerStep {
    pub table: View,
    pub current: View,
}

impl PerStep {
    pub fn row(self, step: usize) -> View {
        self.table.row(step % self.table.rows)
    }
}

impl ImageGraph {
    /// Describes a render. `at_load` are the weights of a step that are converted once.
    pub fn new(
        backend: Backend,
        transformer: &Transformer,
        decoder: &Decoder,
        adapters: &Arc<Adapters>,
        conditioning: &Conditioning,
        sampling: Sampling,
        at_load: &AtLoad,
    ) -> Self {
        let Sampling { spec, grid, guidance, branches, precision, has_int8_attention, tile, .. } = sampling;
        let mut graph = Graph::new(backend);
        let g = &mut graph;
        g.set_adapters(adapters.clone());
        let (sigmas, positions) = (sampling.sigmas(), conditioning.positions(spec, grid));
        let (text_rows, image_rows) = (positions.prompts.iter().map(Vec::len).sum(), positions.image.len());
        let text = TextEmbeddings {
            sequence: g.state(DType::BF16, text_rows, transformer.text_width()),
            pooled: transformer.pooled_width().map(|width| g.state(DType::BF16, 1, width)),
        };
        let times = g.state(DType::BF16, sampling.window.min(sampling.steps_run()), timestep::EMBEDDING_SIZE);
        let context = transformer.prepare(g, text, positions, times, guidance);
        let prepare = g.end_segment();

        let steps = g.table(2, sigmas.windows(2).flat_map(|pair| [pair[1] - pair[0], pair[1]]).collect());
        let schedule @ [modulations, this_step] =
            [context.modulations, steps].map(|table| PerStep { table, current: g.state(DType::F32, 1, table.cols) });
        let tokens = g.state(DType::F32, image_rows, transformer.input_channels());
        let (latent, mut end) = (tokens.slice_rows(0..grid.tokens()), grid.tokens());
        let inpainting = conditioning.0.iter().any(|condition| matches!(condition, Condition::Mask(_))).then(|| {
            let [mask, source, noise] = [(); 3].map(|()| g.state(DType::F32, latent.rows, latent.cols));
            Inpainting { mask, source, noise }
        });
        let inputs = Vec::from_iter(conditioning.0.iter().map(|condition| match condition {
            Condition::Text(_) => None,
            Condition::Reference(Pixels { grid, .. }) => {
                end += grid.tokens();
                Some(tokens.slice_rows(end - grid.tokens()..end))
            }
            Condition::Source(_) => inpainting.map(|inpainting| inpainting.source),
            Condition::Mask(_) => inpainting.map(|inpainting| inpainting.mask),
        }));

        let passes: &[Prompts] = match branches {
            None => &[Prompts::Positive],
            Some(Branches::Batched) => &[Prompts::Both],
            Some(Branches::Sequential) => &[Prompts::Negative, Prompts::Positive],
        };
        g.convert_at_load(at_load.clone());
        let input = StepInput {
            context: &context,
            modulations: modulations.current,
            latent: tokens,
            precision,
            has_int8_attention,
        };
        let (velocities, cache) = if sampling.step_cache.is_some() {
            let (velocities, cache) = transformer.forward_with_cache(g, input, passes);
            (velocities, Some(cache))
        } else {
            (passes.iter().flat_map(|&prompts| transformer.forward(g, input, prompts)).collect(), None)
        };
        let (velocity, guidance) = (velocities[velocities.len() - 1], branches.map(|_| (velocities[0], guidance)));
        g.push(EulerStep { latent, velocity, guidance, inpainting, step: this_step.current });
        let step = g.end_segment();

        g.convert_at_load(AtLoad::default());
        let decoded = tile.map_or(latent, |tile| g.state(DType::F32, tile.tokens(), latent.cols));
        let pixels = decoder.forward(g, decoded, tile.unwrap_or(grid));
        let decode = g.end_segment();
        Self { graph, prepare, step, cache, decode, text, times, schedule, latent, inputs, inpainting, decoded, pixels }
    }
}
