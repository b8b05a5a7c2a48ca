//! The diffusion transformer: double-stream blocks, then single-stream blocks, over one buffer of text and image rows.
//!
//! FLUX.1 has biases, a GELU MLP and a modulation for each block. FLUX.2 has none, SwiGLU, and one for each kind of block.

mod cache;
mod load;
mod modulation;
mod names;
mod targets;

use std::ops::Range;

pub use cache::StepCache;
pub use load::Outline;

use self::modulation::{Modulation, Modulator, Slot};
use super::Grid;
use super::catalogue::Family;
use super::dense::Dense;
use super::edit::REFERENCE_TIME_STEP;
use super::encoder::Conditioning;
use super::rope::Rope;
use crate::graph::Graph;
use crate::tensor::op::{
    Activation, Attention, Convert, Epilogue, HEAD_SIZE, Heads, NormKind, Pairing, Precision, RowNorm,
};
use crate::tensor::{DType, HostTensor, View};

const TEXT: usize = 0;
const IMAGE: usize = 1;

pub struct Transformer {
    family: Family,
    image_in: Dense,
    text_in: Dense,
    modulator: Modulator,
    /// Text, then image.
    double_blocks: Vec<[Stream; 2]>,
    single_blocks: Vec<SingleBlock>,
    /// A shift and a scale.
    last_modulation: Slot,
    image_out: Dense,
    rope: Rope,
    epsilon: f32,
}

/// The way into attention and the MLP.
struct Projections {
    qkv: Dense,
    /// Of queries, then of keys.
    gains: [HostTensor; 2],
    mlp: Dense,
}

/// Half of a double block.
struct Stream {
    /// For attention, then for the MLP.
    modulation: Slot,
    input: Projections,
    attention_out: Dense,
    mlp_out: Dense,
}

struct SingleBlock {
    modulation: Slot,
    input: Projections,
    /// Its columns take attention, then the MLP.
    out: Dense,
}

/// All that does not depend on the latent.
pub struct Context {
    text: View,
    text_tokens: usize,
    /// Those of the image itself, which come before its references.
    drawn_tokens: usize,
    rope: View,
    /// A row for each noise level.
    pub modulations: View,
}

/// The prompts that one forward pass follows. The negative prompt's rows mirror the positive one's, so the texts form
/// one matrix, and a prompt's rows have the same order, and give the same bits, alone or together:
///
/// ```text
/// image | negative text | positive text | image
/// ------ Negative ------|------ Positive ------
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prompts {
    Negative,
    Positive,
    Both,
}

/// One forward pass's buffer.
struct Pass {
    x: View,
    rope: View,
    modulations: View,
    /// Each run of rows, and the stream that it belongs to.
    runs: Vec<(usize, Range<usize>)>,
    /// The rows that attend to each other.
    sequence: usize,
    /// For each prompt, the rows of the image itself.
    drawn: Vec<View>,
}

impl Transformer {
    /// The columns of a latent token.
    pub fn channels(&self) -> usize {
        self.image_in.cols()
    }

    pub fn conditioning_width(&self) -> usize {
        self.text_in.cols()
    }

    pub fn pooled_width(&self) -> Option<usize> {
        self.modulator.pooled_width()
    }

    /// `conditioning` has one prompt of `text_tokens`, or a negative one and then a positive one. `grids` are
    /// the image's and then its references'. `times` embeds the noise levels at which [`Self::forward`] will run.
    pub fn prepare(
        &self,
        g: &mut Graph,
        conditioning: Conditioning,
        text_tokens: usize,
        grids: &[Grid],
        times: View,
        guidance: f32,
    ) -> Context {
        let text = self.text_in.apply(g, conditioning.sequence, Activation::Identity);

        // A position is (time, row, column), and in FLUX.2 also the place in the text.
        let of_text = (0..text.rows).map(|i| [0, 0, 0, i % text_tokens]);
        let planes = grids.iter().zip((0..).step_by(REFERENCE_TIME_STEP));
        let of_image =
            planes.flat_map(|(grid, time)| (0..grid.tokens()).map(move |i| [time, i / grid.width, i % grid.width, 0]));
        let positions = of_image.clone().filter(|_| text.rows > text_tokens).chain(of_text).chain(of_image);
        let axes = positions.flat_map(|position| position.into_iter().take(self.rope.axes.len()));
        let rope = self.rope.table(g, axes.map(|p| p as f32).collect());

        let modulations = self.modulator.table(g, times, guidance, conditioning.pooled);
        Context { text, text_tokens, drawn_tokens: grids[0].tokens(), rope, modulations }
    }

    /// The image's velocity for each of `prompts`, given one row of the context's modulations. `latent` is FP32, and has
    /// the tokens of every grid. `precision` is that of the blocks.
    pub fn forward(
        &self,
        g: &mut Graph,
        context: &Context,
        modulations: View,
        latent: View,
        prompts: Prompts,
        precision: Precision,
    ) -> Vec<View> {
        let pass = self.embed(g, context, modulations, latent, prompts);
        self.run_blocks(g, &pass, 0..self.depth(), precision);
        pass.drawn.iter().map(|&x| self.velocity(g, x, modulations)).collect()
    }

    fn depth(&self) -> usize {
        self.double_blocks.len() + self.single_blocks.len()
    }

    fn embed(&self, g: &mut Graph, context: &Context, modulations: View, latent: View, prompts: Prompts) -> Pass {
        let (text, image) = (context.text_tokens, latent.rows);
        let sequence = text + image;
        let runs = match prompts {
            Prompts::Negative => vec![(IMAGE, 0..image), (TEXT, image..sequence)],
            Prompts::Positive => vec![(TEXT, 0..text), (IMAGE, text..sequence)],
            Prompts::Both => {
                vec![(IMAGE, 0..image), (TEXT, image..sequence + text), (IMAGE, sequence + text..2 * sequence)]
            }
        };
        let share = |view: View, rows: usize| match prompts {
            Prompts::Negative => view.slice_rows(0..rows),
            Prompts::Positive => view.slice_rows(view.rows - rows..view.rows),
            Prompts::Both => view,
        };
        let rope = share(context.rope, sequence);
        let x = g.activation(rope.rows, self.image_in.rows());

        let rounded = g.activation(latent.rows, latent.cols);
        g.push(Convert { x: latent, out: rounded });
        for (stream, rows) in &runs {
            let out = x.slice_rows(rows.clone());
            match *stream {
                TEXT => g.push(Convert { x: share(context.text, text), out }),
                _ => self.image_in.apply_into(g, rounded, Activation::Identity, out),
            };
        }
        let images = runs.iter().filter(|(stream, _)| *stream == IMAGE);
        let drawn = images.map(|(_, rows)| x.slice_rows(rows.start..rows.start + context.drawn_tokens)).collect();
        Pass { x, rope, modulations, runs, sequence, drawn }
    }

    /// They are counted through the double blocks and on through the single ones.
    fn run_blocks(&self, g: &mut Graph, pass: &Pass, blocks: Range<usize>, precision: Precision) {
        g.set_precision(precision);
        for index in blocks {
            match self.double_blocks.get(index) {
                Some(block) => self.double_block(g, block, pass),
                None => self.single_block(g, &self.single_blocks[index - self.double_blocks.len()], pass),
            }
        }
        g.set_precision(Precision::Exact);
    }

    fn velocity(&self, g: &mut Graph, x: View, modulations: View) -> View {
        let ([shift, scale], normed) = (self.last_modulation.of(modulations).chunks(), g.activation(x.rows, x.cols));
        self.norm(g, x, shift, scale, normed);
        let velocity = g.temporary(DType::F32, x.rows, self.channels());
        self.image_out.apply_into(g, normed, Activation::Identity, velocity)
    }

    /// Text and image have weights of their own, and meet only in attention.
    fn double_block(&self, g: &mut Graph, streams: &[Stream; 2], pass: &Pass) {
        let Pass { x, rope, modulations, .. } = *pass;
        // Text first, wherever its rows lie, so that every pass needs the weights in the same order.
        let in_order = [TEXT, IMAGE].into_iter().flat_map(|wanted| pass.runs.iter().filter(move |run| run.0 == wanted));
        let runs = in_order.map(|(index, rows)| {
            let stream = &streams[*index];
            (stream, stream.modulation.of(modulations).chunks::<2>().map(Modulation::new), |view: View| {
                view.slice_rows(rows.clone())
            })
        });
        let ([normed, renormed], attended) =
            ([(); 2].map(|()| g.layer_input(x.rows, x.cols)), g.activation(x.rows, x.cols));
        let (qkv, hidden) = (g.activation(x.rows, 3 * x.cols), g.activation(x.rows, streams[IMAGE].mlp_out.cols()));

        g.together(runs.clone(), |g, (_, [m, _], own)| self.norm(g, own(x), m.shift, m.scale, own(normed)));
        g.together(runs.clone(), |g, (s, _, own)| self.project_heads(g, &s.input, own(normed), own(rope), own(qkv)));
        pass.attend(g, qkv, attended);
        g.together(runs.clone(), |g, (s, [m, _], own)| s.attention_out.add_to(g, own(attended), Some(m.gate), own(x)));

        g.together(runs.clone(), |g, (_, [_, m], own)| self.norm(g, own(x), m.shift, m.scale, own(renormed)));
        g.together(runs.clone(), |g, (s, _, own)| self.widen(g, &s.input, own(renormed), own(hidden)));
        g.together(runs, |g, (s, [_, m], own)| s.mlp_out.add_to(g, own(hidden), Some(m.gate), own(x)));
    }

    /// Attention and the MLP run in parallel, and write side by side into the input of one projection.
    fn single_block(&self, g: &mut Graph, block: &SingleBlock, pass: &Pass) {
        let (x, m) = (pass.x, Modulation::new(block.modulation.of(pass.modulations)));
        let (qkv, both) = (g.activation(x.rows, 3 * x.cols), g.activation(x.rows, block.out.cols()));
        let [attended, hidden] = both.split_cols([x.cols, both.cols - x.cols]);

        let normed = g.layer_input(x.rows, x.cols);
        self.norm(g, x, m.shift, m.scale, normed);
        self.widen(g, &block.input, normed, hidden);
        self.project_heads(g, &block.input, normed, pass.rope, qkv);
        pass.attend(g, qkv, attended);
        block.out.add_to(g, both, Some(m.gate), x);
    }

    fn project_heads(&self, g: &mut Graph, weights: &Projections, x: View, rope: View, out: View) {
        let heads = Heads {
            bias: weights.qkv.bias(g),
            queries_end: x.depth(),
            keys_end: 2 * x.depth(),
            gains: Some(weights.gains.each_ref().map(|gain| g.vector(gain))),
            epsilon: self.epsilon,
            rope,
            pairing: Pairing::Adjacent,
        };
        g.linear_into(x, &weights.qkv.weights, Epilogue::Heads(heads), out);
    }

    /// The first half of an MLP.
    fn widen(&self, g: &mut Graph, weights: &Projections, x: View, out: View) {
        match self.family {
            Family::Flux1 => weights.mlp.apply_into(g, x, Activation::GeluTanh, out),
            Family::Flux2 => g.linear_into(x, &weights.mlp.weights, Epilogue::Gated(Activation::Silu), out),
        };
    }

    fn norm(&self, g: &mut Graph, x: View, shift: View, scale: View, out: View) {
        g.push(RowNorm { x, kind: NormKind::Modulated { shift, scale }, epsilon: self.epsilon, out });
    }
}

impl Pass {
    fn attend(&self, g: &mut Graph, qkv: View, out: View) {
        for first in (0..qkv.rows).step_by(self.sequence) {
            let [qkv, out] = [qkv, out].map(|view| view.slice_rows(first..first + self.sequence));
            g.push(Attention::new(qkv.chunks(), HEAD_SIZE, out));
        }
    }
}
