//! The whole transformer: a backbone, and the last layer that reads a velocity from it.

use std::ops::Range;
use std::sync::Arc;

use super::Stream;
use super::backbone::Backbone;
use super::modulation::Slot;
use super::pass::{Pass, Positions, Prompts, References};
use crate::Precision;
use crate::flux::nn::encoder::TextEmbeddings;
use crate::flux::nn::linear::LinearLayer;
use crate::graph::Graph;
use crate::graph::adapters::Adapters;
use crate::tensor::op::{Activation, AddScaled, Convert};
use crate::tensor::{DType, HostTensor, View};

pub struct Transformer {
    pub(super) backbone: Backbone,
    /// The shift and the scale of the final norm.
    pub(super) last_modulation: Slot,
    pub(super) image_out: LinearLayer,
    /// The adapters of a request that has none. They keep what graphs derive from low-bit weights for the next request.
    pub unadapted: Arc<Adapters>,
}

/// All that does not depend on the latent.
pub struct Context {
    /// The projection of the text, and of references that have a layer of their own. Each has also been through its own
    /// blocks, if those are the same in every step.
    text: View,
    references: Option<View>,
    positions: Positions,
    rope: View,
    /// A row for each noise level.
    pub modulations: View,
}

impl Context {
    /// Returns how many tokens the image has, without its references.
    pub fn drawn_tokens(&self) -> usize {
        self.positions.drawn_tokens
    }
}

/// The rows of each stream after the blocks that it has to itself. All the passes of a step share them.
#[derive(Clone, Copy)]
pub(super) struct Streams {
    image: View,
    text: View,
    references: Option<View>,
}

#[derive(Clone, Copy)]
pub struct StepInput<'a> {
    pub context: &'a Context,
    /// The step's row of the context's modulations.
    pub modulations: View,
    /// The FP32 tokens of the image and of its references.
    pub latent: View,
    /// The FP32 conditioning that follows the latent's own channels in each token.
    pub channels: Option<View>,
    /// For each block, where the references' keys and values are kept, if they are.
    pub reference_keys: Option<&'a [View]>,
    /// What ControlNets add to the image's rows, each with the index of the block that it follows.
    pub residuals: &'a [(usize, View)],
    /// The precision of the blocks.
    pub precision: Precision,
    pub has_int8_attention: bool,
}

impl Transformer {
    pub fn width(&self) -> usize {
        self.backbone.width()
    }

    pub fn input_channels(&self) -> usize {
        self.backbone.image_in.cols()
    }

    /// Gives its input layer more columns, all zero, for a control adapter to fill.
    pub fn widen_input(&mut self, channels: usize) {
        let weight = &mut self.backbone.image_in.weights[0];
        *weight = weight.placed(DType::BF16, 0, channels);
    }

    /// Returns the columns of a latent token, which are those of the velocity.
    pub fn latent_channels(&self) -> usize {
        self.image_out.rows()
    }

    pub fn text_width(&self) -> usize {
        self.backbone.text_in.cols()
    }

    pub fn pooled_width(&self) -> Option<usize> {
        self.backbone.modulator.pooled_width()
    }

    /// Returns the matrices of its blocks, without those of their modulation.
    pub fn block_matrices(&self) -> impl Iterator<Item = &HostTensor> {
        let sets = self.backbone.blocks.iter().flat_map(|block| &block.weight_sets);
        sets.flat_map(|set| [&set.qkv, &set.mlp_in].into_iter().chain(&set.outputs)).flat_map(|layer| &layer.weights)
    }

    /// Computes the context of a render. `latent` is a step's, of which only the references are read. `times` embeds
    /// the noise levels at which [`Self::forward`] will run.
    pub fn prepare(
        &self,
        g: &mut Graph,
        text: TextEmbeddings,
        latent: View,
        positions: Positions,
        times: View,
        guidance: f32,
    ) -> Context {
        let Backbone { spec, text_in, reference_in, modulator, .. } = &self.backbone;
        let (pooled, text) = (text.pooled, text_in.apply(g, text.sequence, Activation::Identity));
        let tokens = Some(latent.slice_rows(positions.drawn_tokens..latent.rows)).filter(|tokens| tokens.rows > 0);
        let references = reference_in.as_ref().zip(tokens).map(|(layer, tokens)| {
            let rounded = g.rounded_copy(tokens);
            layer.apply(g, rounded, Activation::Identity)
        });
        let rope = self.backbone.rope_table(g, &positions);
        let modulations = modulator.table(g, times, guidance, pooled, tokens.is_some());
        for (stream, x) in [(Stream::Text, Some(text)), (Stream::Reference, references)] {
            if let Some(x) = x.filter(|_| spec.has_constant_streams()) {
                let pass = Pass::of_stream(stream, x, &positions, rope, modulations.row(0));
                self.backbone.run_own_blocks(g, &pass, Precision::Exact);
            }
        }
        Context { text, references, positions, rope, modulations }
    }

    /// Returns the image's velocity for each prompt of each of `passes`.
    pub fn forward(&self, g: &mut Graph, input: StepInput, passes: &[Prompts]) -> Vec<View> {
        let (streams, mut velocities) = (self.run_own_blocks(g, input), Vec::new());
        for &prompts in passes {
            let pass = self.embed(g, input, streams, prompts);
            self.run_blocks(g, &pass, self.backbone.blocks_of(None), input);
            velocities.extend(pass.drawn.iter().map(|&x| self.velocity(g, x, input.modulations)));
        }
        velocities
    }

    /// Runs the blocks that each stream has to itself, if the model has any, but for those that the context has run.
    pub(super) fn run_own_blocks(&self, g: &mut Graph, input: StepInput) -> Option<Streams> {
        let (backbone, &Context { text, references, ref positions, rope, .. }) = (&self.backbone, input.context);
        if !backbone.spec.has_own_blocks() {
            return None;
        }
        let pass = if backbone.spec.has_constant_streams() {
            let x = g.activation(positions.drawn_tokens, self.width());
            Pass::of_stream(Stream::Image, x, positions, rope, input.modulations)
        } else {
            Pass::new(g, backbone.layout(), positions, Prompts::Positive, References::Joint, rope, input.modulations)
        };
        let rows_of = |wanted| {
            pass.streams.iter().find(|(stream, _)| *stream == wanted).map(|it| pass.x.slice_rows(it.1.clone()))
        };
        let image = rows_of(Stream::Image).expect("both passes have it");
        let latent = g.rounded_copy(input.latent.slice_rows(0..image.rows));
        backbone.image_in.apply_into(g, latent, Activation::Identity, image);
        let mut placed = |stream, x| rows_of(stream).map_or(x, |out| g.push(Convert { x, out }));
        let streams = Streams {
            image,
            text: placed(Stream::Text, text),
            references: references.map(|x| placed(Stream::Reference, x)),
        };
        backbone.run_own_blocks(g, &Pass { has_int8_attention: input.has_int8_attention, ..pass }, input.precision);
        Some(streams)
    }

    /// Adds a place in each block for the keys and values of so many reference tokens.
    pub fn new_reference_keys(&self, g: &mut Graph, tokens: usize) -> Vec<View> {
        self.backbone.blocks.iter().map(|_| g.state(DType::BF16, tokens, 2 * self.width())).collect()
    }

    /// Runs the references alone, and writes each block's keys and values to `keys`. They depend on neither the prompt
    /// nor the step, so any row of the modulations will do.
    pub fn record_references(&self, g: &mut Graph, input: StepInput, keys: &[View]) {
        let Context { positions, rope, modulations, .. } = input.context;
        let x = g.activation(keys[0].rows, self.width());
        let pass = Pass::of_stream(Stream::Reference, x, positions, *rope, modulations.row(0));
        let pass = Pass {
            references: References::Recorded(keys.into()),
            has_int8_attention: input.has_int8_attention,
            ..pass
        };
        self.embed_streams(g, &pass, input, Prompts::Positive);
        self.run_blocks(g, &pass, 0..self.backbone.blocks.len(), input);
    }

    /// Starts a pass of the blocks that join the streams.
    pub(super) fn embed(&self, g: &mut Graph, input: StepInput, streams: Option<Streams>, prompts: Prompts) -> Pass {
        let (Context { positions, rope, .. }, spec) = (input.context, self.backbone.spec);
        let references = match input.reference_keys {
            Some(keys) => References::Kept(keys.into()),
            None if spec.isolates_references => References::Isolated,
            None => References::Joint,
        };
        let pass = Pass::new(g, self.backbone.layout(), positions, prompts, references, *rope, input.modulations);
        let pass = Pass { has_int8_attention: input.has_int8_attention, ..pass };
        let Some(Streams { image, text, references }) = streams else {
            self.embed_streams(g, &pass, input, prompts);
            return pass;
        };
        for (stream, rows) in &pass.streams {
            let x = match stream {
                Stream::Text => prompts.share(text, rows.len()),
                Stream::Image => image,
                Stream::Reference => references.expect("the pass has their rows"),
            };
            g.push(Convert { x, out: pass.x.slice_rows(rows.clone()) });
        }
        pass
    }

    fn embed_streams(&self, g: &mut Graph, pass: &Pass, input: StepInput, prompts: Prompts) {
        let latent = input.latent.slice_rows(pass.tokens.clone());
        let rounded = g.activation(latent.rows, self.input_channels());
        g.push(Convert { x: latent, out: rounded.slice_cols(0..latent.cols) });
        if let Some(x) = input.channels {
            g.push(Convert { x, out: rounded.slice_cols(latent.cols..rounded.cols) });
        }
        for (stream, rows) in &pass.streams {
            let out = pass.x.slice_rows(rows.clone());
            let mut project =
                |tokens| self.backbone.image_in.apply_into(g, rounded.slice_rows(tokens), Activation::Identity, out);
            match stream {
                Stream::Image => project(0..rows.len()),
                Stream::Reference => project(rounded.rows - rows.len()..rounded.rows),
                Stream::Text => g.push(Convert { x: prompts.share(input.context.text, rows.len()), out }),
            };
        }
    }

    pub(super) fn run_blocks(&self, g: &mut Graph, pass: &Pass, blocks: Range<usize>, input: StepInput) {
        for index in blocks {
            self.backbone.run_block(g, pass, index, input.precision);
            for &(_, y) in input.residuals.iter().filter(|(block, _)| *block == index) {
                pass.drawn.iter().for_each(|&x| _ = g.push(AddScaled { x, y, factor: 1.0, out: x }));
            }
        }
    }

    pub(super) fn velocity(&self, g: &mut Graph, x: View, modulations: View) -> View {
        let ([shift, scale], normed) = (self.last_modulation.of(modulations).chunks(), g.activation(x.rows, x.cols));
        self.backbone.norm(g, x, shift, scale, normed);
        let velocity = g.temporary(DType::F32, x.rows, self.latent_channels());
        self.image_out.apply_into(g, normed, Activation::Identity, velocity)
    }
}
