//! The layer that T5, Qwen3 and Mistral share: attention and a gated MLP, each after an RMSNorm, with no biases.

use crate::Result;
use crate::flux::nn::lora::Target;
use crate::graph::Graph;
use crate::io::Checkpoint;
use crate::tensor::op::{Activation, Epilogue, MAX_NORM_COLS, NormKind, RowNorm};
use crate::tensor::{DType, HostTensor, View};

pub struct Layer {
    pub attention_norm: HostTensor,
    pub qkv: [HostTensor; 3],
    pub attention_out: HostTensor,
    mlp_norm: HostTensor,
    gate_value: [HostTensor; 2],
    mlp_out: HostTensor,
}

/// The names of the tensors within one layer.
pub struct LayerNames {
    pub attention_norm: &'static str,
    pub qkv: [&'static str; 3],
    pub attention_out: &'static str,
    pub mlp_norm: &'static str,
    pub gate_value: [&'static str; 2],
    pub mlp_out: &'static str,
}

impl LayerNames {
    pub const LLAMA_CPP: Self = Self {
        attention_norm: "attn_norm",
        qkv: ["attn_q", "attn_k", "attn_v"],
        attention_out: "attn_output",
        mlp_norm: "ffn_norm",
        gate_value: ["ffn_gate", "ffn_up"],
        mlp_out: "ffn_down",
    };
}

#[derive(Clone, Copy)]
pub struct Widths {
    pub stream: usize,
    /// The width of the queries of all heads together.
    pub queries: usize,
    /// The width of the keys of all heads together, which is that of the values too.
    pub keys: usize,
    pub mlp: usize,
}

impl Layer {
    pub fn read(file: &Checkpoint, layer: &str, names: &LayerNames, widths: Widths) -> Result<Self> {
        let Widths { stream, queries, keys, mlp } = widths;
        let weight = |name: &str, shape: &[usize]| file.weight(&format!("{layer}.{name}"), shape);
        let ([q, k, v], [gate, value]) = (names.qkv, names.gate_value);
        Ok(Self {
            attention_norm: weight(names.attention_norm, &[stream])?,
            qkv: [weight(q, &[queries, stream])?, weight(k, &[keys, stream])?, weight(v, &[keys, stream])?],
            attention_out: weight(names.attention_out, &[stream, queries])?,
            mlp_norm: weight(names.mlp_norm, &[stream])?,
            gate_value: [weight(gate, &[mlp, stream])?, weight(value, &[mlp, stream])?],
            mlp_out: weight(names.mlp_out, &[stream, mlp])?,
        })
    }

    pub fn add_mlp(&self, g: &mut Graph, stream: View, activation: Activation, epsilon: f32) {
        let x = rms_norm(g, stream, &self.mlp_norm, epsilon);
        let hidden = g.linear(x, &self.gate_value, Epilogue::Gated(activation));
        g.linear_into(hidden, [&self.mlp_out], Epilogue::added_to(stream), stream);
    }

    /// Returns its adapter targets, each with its name. The queries and the keys come first.
    pub fn targets(&self, names: &LayerNames) -> impl Iterator<Item = (&'static str, Target)> {
        let qkv = names.qkv.into_iter().zip(&self.qkv);
        let gate_value = names.gate_value.into_iter().zip(&self.gate_value);
        let outs = [(names.attention_out, &self.attention_out), (names.mlp_out, &self.mlp_out)];
        let norms = [(names.attention_norm, &self.attention_norm), (names.mlp_norm, &self.mlp_norm)];
        let matrices = qkv.chain(gate_value).chain(outs).map(|(name, matrix)| (name, Target::matrix(matrix)));
        matrices.chain(norms.map(|(name, gain)| (name, Target::norm(gain, None))))
    }
}

/// Starts a residual stream from `look_up(row, values)`. Tables stay on the host: a prompt needs 512 rows of 150,000.
pub fn embed<F>(g: &mut Graph, rows: usize, width: usize, look_up: F) -> View
where
    F: Fn(usize, &mut [f32]) + Send + Sync + 'static,
{
    let x = g.constant(HostTensor::from_rows(DType::BF16, rows, width, look_up));
    g.rounded_copy(x)
}

pub fn embed_tokens(g: &mut Graph, table: &HostTensor, ids: Vec<u32>) -> View {
    let table = g.adapted(table);
    embed(g, ids.len(), table.cols, move |row, out| table.read_row(ids[row] as usize, out))
}

pub fn rms_norm(g: &mut Graph, x: View, gain: &HostTensor, epsilon: f32) -> View {
    let (kind, out) = (NormKind::Rms { gain: g.vector(gain) }, g.activation(x.rows, x.cols));
    g.push(RowNorm::new(x, kind, epsilon, out))
}

/// Refuses sizes that the kernels cannot take.
pub fn check_sizes(file: &Checkpoint, width: usize, mlp: usize) -> Result<()> {
    if width.is_multiple_of(8) && width <= MAX_NORM_COLS && mlp.is_multiple_of(8) {
        return Ok(());
    }
    Err(file.error(format_args!(
        "has a width of {width} and an MLP of {mlp}; both must be multiples of 8, the first at most {MAX_NORM_COLS}"
    )))
}
