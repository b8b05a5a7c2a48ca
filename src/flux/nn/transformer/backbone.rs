//! The input layers and the blocks, which run over one buffer of text and image rows. A ControlNet has them too.

use std::ops::Range;
use std::{iter, ptr};

use super::modulation::{Modulation, Modulator, Slot};
use super::pass::{Pass, Positions, RowLayout};
use super::{BlockForm, Mlp, Stream, TransformerSpec};
use crate::Precision;
use crate::flux::nn::linear::LinearLayer;
use crate::flux::nn::rope::Rope;
use crate::graph::Graph;
use crate::tensor::op::{Activation, Epilogue, Heads, NormKind, Pairing, RowNorm};
use crate::tensor::{HostTensor, View};

pub struct Backbone {
    pub spec: &'static TransformerSpec,
    pub image_in: LinearLayer,
    /// The references' input layer, unless they share the image's.
    pub reference_in: Option<LinearLayer>,
    pub text_in: LinearLayer,
    pub modulator: Modulator,
    pub blocks: Vec<Block>,
    pub rope: Rope,
    pub epsilon: f32,
}

pub struct Block {
    /// Its kind's place in the spec, and its number among the blocks of that kind.
    pub kind: usize,
    pub number: usize,
    pub weight_sets: Vec<WeightSet>,
}

pub struct WeightSet {
    /// The streams that it serves, each with its modulation.
    pub streams: Vec<(Stream, Slot)>,
    pub qkv: LinearLayer,
    /// The gains of the queries' norm, and of the keys'.
    pub gains: [HostTensor; 2],
    pub mlp_in: LinearLayer,
    /// Attention's projection and the MLP's. A parallel block has one, whose columns take both, unless its file
    /// quantises them apart.
    pub outputs: Vec<LinearLayer>,
}

/// Neighbouring rows that have the same weights and the same modulation.
#[derive(Clone)]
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

impl Backbone {
    pub fn width(&self) -> usize {
        self.image_in.rows()
    }

    pub fn layout(&self) -> RowLayout {
        RowLayout { width: self.width(), has_reference_stream: self.spec.has_reference_stream() }
    }

    /// Returns how many blocks there are of one kind.
    pub fn count(&self, kind: usize) -> usize {
        self.blocks.iter().filter(|block| block.kind == kind).count()
    }

    /// Lists the indices of the blocks that one stream has to itself, or with `None` those that join the streams.
    pub fn blocks_of(&self, stream: Option<Stream>) -> Range<usize> {
        let is_of = |block: &Block| self.spec.blocks[block.kind].only_stream() == stream;
        self.blocks
            .iter()
            .position(is_of)
            .map_or(0..0, |first| first..first + self.blocks.iter().filter(|it| is_of(it)).count())
    }

    /// Returns the table of rotations for the rows of a pass that follows every prompt.
    pub fn rope_table(&self, g: &mut Graph, positions: &Positions) -> View {
        let axes = positions.in_order().flat_map(|position| &position[..self.rope.axes.len()]);
        self.rope.table(g, axes.copied().collect())
    }

    /// Runs the block at `index`.
    pub fn run_block(&self, g: &mut Graph, pass: &Pass, index: usize, precision: Precision) {
        let block = &self.blocks[index];
        g.set_precision(precision);
        match self.spec.blocks[block.kind].form {
            BlockForm::Serial => self.serial_block(g, index, &block.runs(pass), pass),
            BlockForm::Parallel => self.parallel_blocks(g, &[index], pass, precision),
        }
        g.set_precision(Precision::Exact);
    }

    /// Runs the blocks that the streams of a pass have to themselves. Those at the same depth share their launches, so
    /// that a short text does not leave most of a GPU idle.
    pub fn run_own_blocks(&self, g: &mut Graph, pass: &Pass, precision: Precision) {
        let own = Vec::from_iter(pass.streams.iter().map(|(stream, _)| self.blocks_of(Some(*stream))));
        g.set_precision(precision);
        for depth in 0..own.iter().map(Range::len).max().unwrap_or(0) {
            let blocks = Vec::from_iter(own.iter().filter_map(|blocks| blocks.clone().nth(depth)));
            self.parallel_blocks(g, &blocks, pass, precision);
        }
        g.set_precision(Precision::Exact);
    }

    fn serial_block(&self, g: &mut Graph, block: usize, runs: &[Run], pass: &Pass) {
        let x = pass.x;
        let [normed, renormed] = [(); 2].map(|()| g.layer_input(x.rows, x.cols));
        let (attended, qkv) = (g.activation(x.rows, x.cols), pass.new_qkv(g));
        let hidden = g.layer_input(x.rows, runs[0].weights.outputs[1].cols());
        g.together(runs, |g, run| self.modulate(g, run, 0, x, normed));
        g.together(runs, |g, run| self.project_heads(g, run, normed, pass.rope, qkv));
        pass.attend(g, block, runs.iter().map(|run| &run.rows), qkv, attended);
        g.together(runs, |g, run| run.add_output(g, 0, attended, x));
        g.together(runs, |g, run| self.modulate(g, run, 1, x, renormed));
        g.together(runs, |g, run| self.mlp_in(g, run, renormed, hidden));
        g.together(runs, |g, run| run.add_output(g, 1, hidden, x));
    }

    /// Runs blocks that serve different rows. Attention and the MLP write side by side into the input of the projections.
    fn parallel_blocks<'a>(&'a self, g: &mut Graph, blocks: &[usize], pass: &Pass, precision: Precision) {
        let by_block = Vec::from_iter(blocks.iter().map(|&index| self.blocks[index].runs(pass)));
        let (x, runs) = (pass.x, &by_block.concat());
        let outputs = &runs[0].weights.outputs;
        let qkv = pass.new_qkv(g);
        let both = g.layer_input(x.rows, outputs.iter().map(LinearLayer::cols).sum());
        let [attended, hidden] = both.split_cols([x.cols, both.cols - x.cols]);
        let normed = g.layer_input(x.rows, x.cols);
        g.together(runs, |g, run| self.modulate(g, run, 0, x, normed));
        // These layers read no modulation, so one GEMM can take every run. But a norm can quantise only its own rows.
        let whole = |runs: &Vec<Run<'a>>| Run { rows: runs[0].rows.start..runs[runs.len() - 1].rows.end, ..runs[0] };
        let unmodulated = if precision == Precision::Exact { &by_block.iter().map(whole).collect() } else { runs };
        g.together(unmodulated, |g, run| self.mlp_in(g, run, normed, hidden));
        g.together(unmodulated, |g, run| self.project_heads(g, run, normed, pass.rope, qkv));
        for (&block, runs) in blocks.iter().zip(&by_block) {
            pass.attend(g, block, runs.iter().map(|run| &run.rows), qkv, attended);
        }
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

    pub fn norm(&self, g: &mut Graph, x: View, shift: View, scale: View, out: View) {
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
