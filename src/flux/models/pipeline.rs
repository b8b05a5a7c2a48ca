//! The graphs of a render. They run one after the other, so their arenas never need to fit together.

use std::sync::Arc;

use super::controls::Controls;
use super::{Branches, Condition, Conditioning, Pixels, Sampling};
use crate::flux::nn::encoder::{Text, TextEmbeddings};
use crate::flux::nn::transformer::{Positions, Prompts, StepCache, StepInput, Transformer};
use crate::flux::nn::vae::{Decoder, Encoder};
use crate::flux::nn::{Grid, timestep};
use crate::graph::adapters::Adapters;
use crate::graph::{AtLoad, Graph, Segment};
use crate::tensor::op::{EulerStep, Inpainting};
use crate::tensor::{Backend, DType, View};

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

/// The graph that turns conditioning and noise into pixels. Denoising and decoding reuse one arena.
pub struct ImageGraph {
    pub graph: Graph,
    /// The segment that runs before each window of steps, after `text`, `times` and `inputs` are written.
    pub prepare: Segment,
    /// The segment that computes the references' keys and values, once, after `prepare`, if they are kept.
    pub references: Option<Segment>,
    /// The segment that advances `latent`, after each of `schedule` has been given its row for the step.
    pub step: Segment,
    /// The step cache, if any, which gives the step an optional phase.
    pub cache: Option<StepCache>,
    /// The segment that turns `decoded` into `pixels`.
    pub decode: Segment,
    pub text: TextEmbeddings,
    pub times: View,
    pub schedule: Vec<PerStep>,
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

/// The state that the host writes a render's latent and its pictures to.
struct Inputs {
    /// The tokens of the image, and then of its references.
    tokens: View,
    channels: Option<View>,
    inpainting: Option<Inpainting>,
    by_condition: Vec<Option<View>>,
}

impl Inputs {
    fn new(g: &mut Graph, transformer: &Transformer, conditioning: &Conditioning, positions: &Positions) -> Self {
        let (rows, cols) = (positions.drawn_tokens, transformer.latent_channels());
        let (tokens, extra) = (g.state(DType::F32, positions.image.len(), cols), transformer.input_channels() - cols);
        let channels = (extra > 0).then(|| g.state(DType::F32, rows, extra));
        let inpainting = conditioning.0.iter().any(|condition| matches!(condition, Condition::Mask(_))).then(|| {
            let [mask, source, noise] = [(); 3].map(|()| g.state(DType::F32, rows, cols));
            Inpainting { mask, source, noise }
        });
        let mut end = rows;
        let by_condition = Vec::from_iter(conditioning.0.iter().map(|condition| match condition {
            Condition::Text(_) => None,
            Condition::Reference(Pixels { grid, .. }) => {
                end += grid.tokens();
                Some(tokens.slice_rows(end - grid.tokens()..end))
            }
            Condition::Source(_) => inpainting.map(|inpainting| inpainting.source),
            Condition::Mask(_) => inpainting.map(|inpainting| inpainting.mask),
            Condition::Channels(_) => channels.map(|channels| channels.slice_cols(0..cols)),
            Condition::Holes(_) => channels.map(|channels| channels.slice_cols(cols..extra)),
            Condition::Control(..) => Some(g.state(DType::F32, rows, cols)),
        }));
        Self { tokens, channels, inpainting, by_condition }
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
        let Sampling { spec, grid, steps, guidance, branches, precision, has_int8_attention, tile, .. } = sampling;
        let mut graph = Graph::new(backend);
        let g = &mut graph;
        g.set_adapters(adapters.clone());
        let positions = conditioning.positions(spec, grid);
        let text = TextEmbeddings {
            sequence: g.state(DType::BF16, positions.prompts.iter().map(Vec::len).sum(), transformer.text_width()),
            pooled: transformer.pooled_width().map(|width| g.state(DType::BF16, 1, width)),
        };
        let times = g.state(DType::BF16, sampling.times_per_window(), timestep::EMBEDDING_SIZE);
        let Inputs { tokens, channels, inpainting, by_condition: inputs } =
            Inputs::new(g, transformer, conditioning, &positions);
        let controls = Controls::prepare(g, conditioning, &inputs, text, &positions, times, guidance);
        let context = transformer.prepare(g, text, tokens, positions, times, guidance);
        let prepare = g.end_segment();

        let levels = sampling.sigmas[..=steps].windows(2).flat_map(|pair| [pair[1] - pair[0], pair[1]]);
        let tables = [context.modulations, g.table(2, levels.collect())].into_iter().chain(controls.modulations());
        let schedule =
            Vec::from_iter(tables.map(|table| PerStep { table, current: g.state(DType::F32, 1, table.cols) }));
        let current = Vec::from_iter(schedule.iter().map(|values| values.current));
        let latent = tokens.slice_rows(0..grid.tokens());
        let keys = sampling.keeps_reference_keys.then(|| transformer.new_reference_keys(g, tokens.rows - latent.rows));

        let passes: &[Prompts] = match branches {
            None => &[Prompts::Positive],
            Some(Branches::Batched) => &[Prompts::Both],
            Some(Branches::Sequential) => &[Prompts::Negative, Prompts::Positive],
        };
        g.convert_at_load(at_load.clone());
        let input = StepInput {
            context: &context,
            modulations: current[0],
            latent: tokens,
            channels,
            reference_keys: keys.as_deref(),
            residuals: &[],
            precision,
            has_int8_attention,
        };
        let input = StepInput { residuals: &controls.forward(g, transformer, input, &current[2..]), ..input };
        let (velocities, cache) = if sampling.step_cache.is_some() {
            let (velocities, cache) = transformer.forward_with_cache(g, input, passes);
            (velocities, Some(cache))
        } else {
            (transformer.forward(g, input, passes), None)
        };
        let (velocity, guidance) = (velocities[velocities.len() - 1], branches.map(|_| (velocities[0], guidance)));
        g.push(EulerStep { latent, velocity, guidance, inpainting, step: current[1] });
        let step = g.end_segment();

        // This comes after the step, whose order of weights decides their groups.
        let references = keys.as_ref().map(|keys| {
            transformer.record_references(g, input, keys);
            g.end_segment()
        });

        g.convert_at_load(AtLoad::default());
        let decoded = tile.map_or(latent, |tile| g.state(DType::F32, tile.tokens(), latent.cols));
        let pixels = decoder.forward(g, decoded, tile.unwrap_or(grid));
        let decode = g.end_segment();
        Self {
            graph,
            prepare,
            references,
            step,
            cache,
            decode,
            text,
            times,
            schedule,
            latent,
            inputs,
            inpainting,
            decoded,
            pixels,
        }
    }
}
