//! The diffusion transformer: a list of blocks over one buffer of text and image rows.

mod cache;
mod load;
mod modulation;
pub mod names;
mod pass;
mod spec;
mod targets;

use std::ops::Range;
use std::sync::Arc;
use std::{iter, ptr};

pub use self::cache::StepCache;
use self::modulation::{Modulation, Modulator, Slot};
use self::pass::Pass;
pub use self::pass::{Position, Positions, Prompts};
pub use self::spec::{BlockForm, BlockSpec, Mlp, Stream, TransformerSpec};
use super::encoder::TextEmbeddings;
use super::linear::LinearLayer;
use super::rope::Rope;
use crate::Precision;
use crate::graph::Graph;
use crate::graph::adapters::Adapters;
use crate::tensor::op::{Activation, Convert, Epilogue, Heads, NormKind, Pairing, RowNorm};
use crate::tensor::{DType, HostTensor, View};

pub struct Transformer {
    spec: &'static TransformerSpec,
    image_in: LinearLayer,
    text_in: LinearLayer,
    modulator: Modulator,
    blocks: Vec<Block>,
    /// The shift and the scale of the final norm.
    last_modulation: Slot,
    image_out: LinearLayer,
    rope: Rope,
    epsilon: f32,
    /// The adapters of a request that has none. They keep what graphs derive from low-bit weights for the next request.
    pub unadapted: Arc<Adapters>,
}

struct Block {
    /// Its kind's place in the spec, and its number among the blocks of that kind.
    kind: usize,
    number: usize,
    weight_sets: Vec<WeightSet>,
}

struct WeightSet {
    /// The streams that it serves, each with its modulation.
    streams: Vec<(Stream, Slot)>,
    qkv: LinearLayer,
    /// The gains of the queries' norm, and of the keys'.
    gains: [HostTensor; 2],
    mlp_in: LinearLayer,
    /// Attention's projection and the MLP's. A parallel block has one, whose columns take both, unless its file
    /// quantises them apart.
    outputs: Vec<LinearLayer>,
}

/// Neighbouring rows that have the same weights and the same modulation.
struct Run<'a> {
    weights: &'a WeightSet,
    modulation: View,
    rows: Range<usize>,
}

impl Run<'_> {
    fn of(&self, view: View) -> View {
        view.slice_rows(self.rows.clone())
    }

    /// Adds the gated output projection `index` of `y` to the residual stream `x`. A parallel block has only one gate.
    fn add_output(&self, g: &mut Graph, index: usize, y: View, x: View) {
        let gate = self.modulation(index.min(self.modulation.cols / (3 * x.cols) - 1)).gate;
        self.weights.outputs[index].add_to(g, self.of(y), Some(gate), self.of(x));
    }

    /// Returns the first or the second shift, scale and gate of its modulation.
    fn modulation(&self, index: usize) -> Modulation {
        let cols = 3 * self.weights.qkv.cols();
        let [shift, scale, gate] = self.modulation.slice_cols(index * cols..(index + 1) * cols).chunks();
        Modulation { shift, scale, gate }
    }
}

/// All that does not depend on the latent.
pub struct Context {
    text: View,
    positions: Positions,
    rope: View,
    /// A row for each noise level.
    pub modulations: View,
}

#[derive(Clone, Copy)]
pub struct StepInput<'a> {
    pub context: &'a Context,
    /// The step's row of the context's modulations.
    pub modulations: View,
    /// The FP32 tokens of the image and of its references.
    pub latent: View,
    /// The precision of the blocks.
    pub precision: Precision,
    pub has_int8_attention: bool,
}

impl Transformer {
    pub fn input_channels(&self) -> usize {
        self.image_in.cols()
    }

    /// Returns the columns of a latent token, which are those of the velocity.
    pub fn latent_channels(&self) -> usize {
        self.image_out.rows()
    }

    pub fn text_width(&self) -> usize {
        self.text_in.cols()
    }

    pub fn pooled_width(&self) -> Option<usize> {
        self.modulator.pooled_width()
    }

    /// Returns the matrices of its blocks, without those of their modulation.
    pub fn block_matrices(&self) -> impl Iterator<Item = &HostTensor> {
        let sets = self.blocks.iter().flat_map(|block| &block.weight_sets);
        sets.flat_map(|set| [&set.qkv, &set.mlp_in].into_iter().chain(&set.outputs)).flat_map(|layer| &layer.weights)
    }

    /// Computes the context of a render. `times` embeds the noise levels at which [`Self::forward`] will run.
    pub fn prepare(
        &self,
        g: &mut Graph,
        text: TextEmbeddings,
        positions: Positions,
        times: View,
        guidance: f32,
    ) -> Context {
        let (pooled, text) = (text.pooled, self.text_in.apply(g, text.sequence, Activation::Identity));
        let axes = positions.in_order().flat_map(|position| &position[..self.rope.axes.len()]);
        let rope = self.rope.table(g, axes.copied().collect());
        Context { text, positions, rope, modulations: self.modulator.table(g, times, guidance, pooled) }
    }

    /// Returns the image's velocity for each of `prompts`.
    pub fn forward(&self, g: &mut Graph, input: StepInput, prompts: Prompts) -> Vec<View> {
        let pass = self.embed(g, input, prompts);
        self.run_blocks(g, &pass, &self.blocks, input.precision);
        pass.drawn.iter().map(|&x| self.velocity(g, x, input.modulations)).collect()
    }

    fn embed(
        &self,
        g: &mut Graph,
        StepInput { context, modulations, latent, has_int8_attention, .. }: StepInput,
        prompts: Prompts,
    ) -> Pass {
        let mut pass = Pass::new(g, &context.positions, prompts, context.rope, modulations, self.image_in.rows());
        pass.has_int8_attention = has_int8_attention;
        let rounded = g.activation(latent.rows, latent.cols);
        g.push(Convert { x: latent, out: rounded });
        for (stream, rows) in &pass.streams {
            let out = pass.x.slice_rows(rows.clone());
            match stream {
                Stream::Text => g.push(Convert { x: prompts.share(context.text, rows.len()), out }),
                Stream::Image => self.image_in.apply_into(g, rounded, Activation::Identity, out),
            };
        }
        pass
    }

    fn run_blocks(&self, g: &mut Graph, pass: &Pass, blocks: &[Block], precision: Precision) {
        g.set_precision(precision);
        for block in blocks {
            match self.spec.blocks[block.kind].form {
                BlockForm::Serial => self.serial_block(g, &block.runs(pass), pass),
                BlockForm::Parallel => self.parallel_block(g, &block.runs(pass), pass),
            }
        }
        g.set_precision(Precision::Exact);
    }

    fn serial_block(&self, g: &mut Graph, runs: &[Run], pass: &Pass) {
        let x = pass.x;
        let [normed, renormed] = [(); 2].map(|()| g.layer_input(x.rows, x.cols));
        let (attended, qkv) = (g.activation(x.rows, x.cols), g.activation(x.rows, 3 * x.cols));
        let hidden = g.layer_input(x.rows, runs[0].weights.outputs[1].cols());
        g.together(runs, |g, run| self.modulate(g, run, 0, x, normed));
        g.together(runs, |g, run| self.project_heads(g, run, normed, pass.rope, qkv));
        pass.attend(g, runs.iter().map(|run| &run.rows), qkv, attended);
        g.together(runs, |g, run| run.add_output(g, 0, attended, x));
        g.together(runs, |g, run| self.modulate(g, run, 1, x, renormed));
        g.together(runs, |g, run| self.mlp_in(g, run, renormed, hidden));
        g.together(runs, |g, run| run.add_output(g, 1, hidden, x));
    }

    /// Attention and the MLP write side by side into the input of one projection.
    fn parallel_block(&self, g: &mut Graph, runs: &[Run], pass: &Pass) {
        let x = pass.x;
        let outputs = &runs[0].weights.outputs;
        let qkv = g.activation(x.rows, 3 * x.cols);
        let both = g.layer_input(x.rows, outputs.iter().map(LinearLayer::cols).sum());
        let [attended, hidden] = both.split_cols([x.cols, both.cols - x.cols]);
        let normed = g.layer_input(x.rows, x.cols);
        g.together(runs, |g, run| self.modulate(g, run, 0, x, normed));
        g.together(runs, |g, run| self.mlp_in(g, run, normed, hidden));
        g.together(runs, |g, run| self.project_heads(g, run, normed, pass.rope, qkv));
        pass.attend(g, runs.iter().map(|run| &run.rows), qkv, attended);
        for (index, y) in if outputs.len() == 1 { vec![both] } else { vec![attended, hidden] }.into_iter().enumerate() {
            g.together(runs, |g, run| run.add_output(g, index, y, x));
        }
    }

    fn modulate(&self, g: &mut Graph, run: &Run, index: usize, x: View, out: View) {
        let Modulation { shift, scale, .. } = run.modulation(index);
        self.norm(g, run.of(x), shift, scale, run.of(out));
    }

    fn project_heads(&self, g: &mut Graph, run: &Run, x: View, rope: View, out: View) {
        let WeightSet { qkv, gains, .. } = run.weights;
        let heads = Heads {
            bias: qkv.bias(g),
            queries_end: x.depth(),
            keys_end: 2 * x.depth(),
            gains: Some(gains.each_ref().map(|gain| g.vector(gain))),
            epsilon: self.epsilon,
            rope: run.of(rope),
            pairing: Pairing::Adjacent,
        };
        g.linear_into(run.of(x), &qkv.weights, Epilogue::Heads(heads), run.of(out));
    }

    fn mlp_in(&self, g: &mut Graph, run: &Run, x: View, out: View) {
        let (layer, x, out) = (&run.weights.mlp_in, run.of(x), run.of(out));
        match self.spec.mlp {
            Mlp::Gelu => layer.apply_into(g, x, Activation::GeluTanh, out),
            Mlp::SwiGlu => g.linear_into(x, &layer.weights, Epilogue::Gated(Activation::Silu), out),
        };
    }

    fn velocity(&self, g: &mut Graph, x: View, modulations: View) -> View {
        let ([shift, scale], normed) = (self.last_modulation.of(modulations).chunks(), g.activation(x.rows, x.cols));
        self.norm(g, x, shift, scale, normed);
        let velocity = g.temporary(DType::F32, x.rows, self.latent_channels());
        self.image_out.apply_into(g, normed, Activation::Identity, velocity)
    }

    fn norm(&self, g: &mut Graph, x: View, shift: View, scale: View, out: View) {
        g.push(RowNorm::new(x, NormKind::Modulated { shift, scale }, self.epsilon, out));
    }
}

impl Block {
    /// Returns the block's runs in the order of its weights, wherever the rows lie, so that all passes share one order.
    fn runs(&self, pass: &Pass) -> Vec<Run<'_>> {
        let mut runs = Vec::<Run>::new();
        for (weights, (stream, rows)) in self.weight_sets.iter().flat_map(|set| iter::repeat(set).zip(&pass.streams)) {
            let Some((_, slot)) = weights.streams.iter().find(|(own, _)| own == stream) else { continue };
            let modulation = slot.of(pass.modulations);
            match runs.last_mut().filter(|last| ptr::eq(last.weights, weights) && last.modulation == modulation) {
                Some(last) if last.rows.end == rows.start => last.rows.end = rows.end,
                _ => runs.push(Run { weights, modulation, rows: rows.clone() }),
            }
        }
        runs
    }
}
