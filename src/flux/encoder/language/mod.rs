//! The decoder-style text encoder: Qwen3 or Mistral. The conditioning is its residual stream at three depths, side by
//! side.

mod load;

use std::ops::Range;

use super::layer::Layer;
use super::{embed_tokens, rms_norm};
use crate::flux::prompt::Tokens;
use crate::flux::rope::Rope;
use crate::graph::Graph;
use crate::tensor::op::{Activation, Attention, Convert, Epilogue, HEAD_SIZE, Heads, Pairing};
use crate::tensor::{DType, HostTensor, View};

/// The stream is read after each third of the layers that are kept, with no final norm.
const TAPS: usize = 3;

pub struct LanguageModel {
    embedding: HostTensor,
    /// Those up to the last tap. Later ones are never touched.
    blocks: Vec<Block>,
    rope: Rope,
    pairing: Pairing,
    epsilon: f32,
}

struct Block {
    layer: Layer,
    /// Only Qwen3 normalises its queries and keys.
    head_gains: Option<[HostTensor; 2]>,
}

/// The prompts share one stream, so that each weight is read once for all of them.
///
/// Padding on the left sees no key, so it skips attention and knows nothing of its position. All such rows are then
/// equal, and one at the top of the stream stands for them.
struct Batch {
    ids: Vec<u32>,
    /// Of each row after that one.
    positions: Vec<f32>,
    /// For each prompt, the rows of `positions` that ask and those that are asked. Padding is never asked.
    sequences: Vec<[Range<usize>; 2]>,
}

impl Batch {
    fn new(prompts: &[Tokens]) -> Self {
        let left_padding = prompts.iter().find(|tokens| tokens.real.start > 0).map(|tokens| tokens.ids[0]);
        let mut batch = Self { ids: Vec::from_iter(left_padding), positions: vec![], sequences: vec![] };
        for Tokens { ids, real, .. } in prompts {
            let first = batch.positions.len();
            batch.ids.extend(&ids[real.start..]);
            batch.positions.extend((real.start..ids.len()).map(|position| position as f32));
            batch.sequences.push([first..batch.positions.len(), first..first + real.len()]);
        }
        batch
    }

    fn attending(&self, stream: View) -> View {
        stream.slice_rows(stream.rows - self.positions.len()..stream.rows)
    }

    /// Copies the stream to a row for every token.
    fn spread(&self, g: &mut Graph, stream: View, out: View) {
        let length = out.rows / self.sequences.len();
        for (end, [rows, _]) in (length..).step_by(length).zip(&self.sequences) {
            let (padding, rest) = (end - length..end - rows.len(), end - rows.len()..end);
            if !padding.is_empty() {
                g.push(Convert { x: stream.row(0).repeated(padding.len()), out: out.slice_rows(padding) });
            }
            g.push(Convert { x: self.attending(stream).slice_rows(rows.clone()), out: out.slice_rows(rest) });
        }
    }
}

impl LanguageModel {
    pub fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    pub fn conditioning_width(&self) -> usize {
        TAPS * self.embedding.cols
    }

    /// Returns a row for every token of every prompt, padding included. The prompts have one length.
    pub fn forward(&self, g: &mut Graph, prompts: &[Tokens]) -> View {
        let batch = Batch::new(prompts);
        let stream = embed_tokens(g, &self.embedding, batch.ids.clone());
        let rope = self.rope.table(g, batch.positions.clone());

        let conditioning = g.state(DType::BF16, prompts.len() * prompts[0].ids.len(), self.conditioning_width());
        for (blocks, out) in self.blocks.chunks(self.blocks.len() / TAPS).zip(conditioning.chunks::<TAPS>()) {
            for block in blocks {
                self.attention(g, block, batch.attending(stream), rope, &batch.sequences);
                block.layer.add_mlp(g, stream, Activation::Silu, self.epsilon);
            }
            batch.spread(g, stream, out);
        }
        conditioning
    }

    fn attention(&self, g: &mut Graph, block: &Block, stream: View, rope: View, sequences: &[[Range<usize>; 2]]) {
        let Block { layer, head_gains } = block;
        let widths @ [q_width, k_width, _] = layer.qkv.each_ref().map(|weight| weight.rows);
        let x = rms_norm(g, stream, &layer.attention_norm, self.epsilon);
        let heads = Heads {
            bias: None,
            queries_end: q_width,
            keys_end: q_width + k_width,
            gains: head_gains.as_ref().map(|gains| gains.each_ref().map(|gain| g.vector(gain))),
            epsilon: self.epsilon,
            rope,
            pairing: self.pairing,
        };
        let [q, k, v] = g.linear(x, &layer.qkv, Epilogue::Heads(heads)).split_cols(widths);
        let attended = g.activation(q.rows, q.cols);
        for [asking, asked] in sequences {
            let [q, out] = [q, attended].map(|view| view.slice_rows(asking.clone()));
            let [k, v] = [k, v].map(|view| view.slice_rows(asked.clone()));
            g.push(Attention { causal: true, ..Attention::new([q, k, v], HEAD_SIZE, out) });
        }
        g.linear_into(attended, [&layer.attention_out], Epilogue::added_to(stream), stream);
    }
}
