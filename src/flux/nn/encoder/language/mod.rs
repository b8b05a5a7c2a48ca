//! The decoder-style text encoder: Qwen3, Qwen3-VL or Mistral. The conditioning is its residual stream at several depths, side by
//! side.

mod load;

use std::ops::Range;

use super::layer::{Layer, embed_tokens, rms_norm};
use super::{TextEncoder, Tokens};
use crate::flux::nn::lora::Targets;
use crate::flux::nn::rope::Rope;
use crate::graph::Graph;
use crate::tensor::op::{Activation, Attention, Convert, Epilogue, HEAD_SIZE, Heads, Pairing};
use crate::tensor::{DType, HostTensor, View};

/// The published settings of a language model. Its config or its GGUF metadata overrules the numbers.
#[derive(Debug, PartialEq)]
pub struct LanguageSpec {
    pub name: &'static str,
    /// The stream is read after each of these layers, counted from 1, with no final norm.
    pub taps: &'static [usize],
    pub theta: f32,
    pub epsilon: f32,
    pub has_qk_norms: bool,
    /// Whether a config's `sliding_window` applies even without `use_sliding_window`.
    pub obeys_window: bool,
    /// Its names in a config.
    pub model_types: &'static [&'static str],
    /// Its names in GGUF metadata.
    pub architectures: &'static [&'static str],
    /// The position of every token of padding on the right, if they do not count on from the prompt.
    pub padding_position: Option<f32>,
    /// The longest prompt that it is given.
    pub max_tokens: usize,
    /// llama.cpp reorders the queries and keys of some architectures, so that RoPE turns neighbours.
    pub llama_cpp_pairing: Pairing,
}

impl LanguageSpec {
    /// Returns how many layers are run.
    pub fn layers(&self) -> usize {
        self.taps[self.taps.len() - 1]
    }
}

pub struct LanguageModel {
    spec: &'static LanguageSpec,
    embedding: HostTensor,
    /// The blocks up to the last tap. Later ones are never touched.
    blocks: Vec<Block>,
    rope: Rope,
    pairing: Pairing,
    epsilon: f32,
}

struct Block {
    layer: Layer,
    /// The gains of the norms of queries and keys, which only Qwen3 has.
    head_gains: Option<[HostTensor; 2]>,
}

/// The prompts share one stream, so that each weight is read once for all of them.
///
/// Left-padding tokens attend to nothing, so they skip attention and do not depend on their position. All their rows
/// are then equal, and one row at the top of the stream stands for them. Right-padding tokens that have one position
/// see the same keys, so one row after the prompt stands for those.
struct Batch {
    ids: Vec<u32>,
    /// The position of each row after that padding row.
    positions: Vec<f32>,
    /// For each prompt, the rows of `positions` that are queries and those that are keys. Padding is never a key.
    sequences: Vec<[Range<usize>; 2]>,
}

impl Batch {
    fn new(prompts: &[Tokens], padding_position: Option<f32>) -> Self {
        let left_padding = prompts.iter().find(|tokens| tokens.real.start > 0).map(|tokens| tokens.ids[0]);
        let mut batch = Self { ids: Vec::from_iter(left_padding), positions: vec![], sequences: vec![] };
        for Tokens { ids, real, .. } in prompts {
            let first = batch.positions.len();
            let rows = real.start..if padding_position.is_some() { ids.len().min(real.end + 1) } else { ids.len() };
            let position = |index| padding_position.filter(|_| index >= real.end).unwrap_or(index as f32);
            batch.ids.extend(&ids[rows.clone()]);
            batch.positions.extend(rows.map(position));
            batch.sequences.push([first..batch.positions.len(), first..first + real.len()]);
        }
        batch
    }

    fn attending(&self, stream: View) -> View {
        stream.slice_rows(stream.rows - self.positions.len()..stream.rows)
    }

    /// Copies the stream to a row for every token.
    fn spread(&self, g: &mut Graph, prompts: &[Tokens], stream: View, out: View) {
        let mut end = 0;
        for (Tokens { ids, real, .. }, [rows, _]) in prompts.iter().zip(&self.sequences) {
            let (own, out) = (self.attending(stream).slice_rows(rows.clone()), out.slice_rows(end..end + ids.len()));
            let (computed, last) = (real.start..real.start + own.rows, own.row(own.rows - 1));
            end += ids.len();
            for (x, rows) in [(stream.row(0), 0..computed.start), (last, computed.end..ids.len())] {
                if !rows.is_empty() {
                    g.push(Convert { x: x.repeated(rows.len()), out: out.slice_rows(rows) });
                }
            }
            g.push(Convert { x: own, out: out.slice_rows(computed) });
        }
    }
}

impl TextEncoder for LanguageModel {
    fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    fn width(&self) -> usize {
        self.spec.taps.len() * self.embedding.cols
    }

    /// Returns a row for every token of every prompt, padding included.
    fn forward(&self, g: &mut Graph, prompts: &[Tokens]) -> View {
        let batch = Batch::new(prompts, self.spec.padding_position);
        let stream = embed_tokens(g, &self.embedding, batch.ids.clone());
        let rope = self.rope.table(g, batch.positions.clone());

        let embeddings = g.state(DType::BF16, prompts.iter().map(|tokens| tokens.ids.len()).sum(), self.width());
        for (depth, block) in (1..).zip(&self.blocks) {
            self.attention(g, block, batch.attending(stream), rope, &batch.sequences);
            block.layer.add_mlp(g, stream, Activation::Silu, self.epsilon);
            if let Some(tap) = self.spec.taps.iter().position(|&tap| tap == depth) {
                batch.spread(g, prompts, stream, embeddings.slice_cols(tap * stream.cols..(tap + 1) * stream.cols));
            }
        }
        embeddings
    }

    fn add_targets(&self, targets: &mut Targets) {
        self.name_layers(targets);
    }
}

impl LanguageModel {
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
        for [queries, keys] in sequences {
            let [q, out] = [q, attended].map(|view| view.slice_rows(queries.clone()));
            let [k, v] = [k, v].map(|view| view.slice_rows(keys.clone()));
            g.push(Attention { causal: true, ..Attention::new([q, k, v], HEAD_SIZE, out) });
        }
        g.linear_into(attended, [&layer.attention_out], Epilogue::added_to(stream), stream);
    }
}
