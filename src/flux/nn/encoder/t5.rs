//! The encoder of T5 v1.1, under the names of transformers or of llama.cpp. FLUX.1 reads all its rows, with no mask.

use super::layer::{Layer, LayerNames, Widths, check_sizes, embed_tokens, rms_norm};
use super::{TextEncoder, Tokens};
use crate::Result;
use crate::flux::nn::Pretrained;
use crate::flux::nn::lora::{Target, Targets};
use crate::graph::Graph;
use crate::tensor::op::{Activation, Attention, Epilogue, NARROW_HEAD_SIZE, NormKind, RowNorm};
use crate::tensor::{DType, HostTensor, View};

const BUCKETS: usize = 32;
const MAX_DISTANCE: usize = 128;

pub struct T5 {
    embedding: HostTensor,
    /// The bias, as `[buckets][heads]`. It is stored with the first layer, and serves them all.
    position_bias: HostTensor,
    layers: Vec<Layer>,
    final_norm: HostTensor,
    epsilon: f32,
}

impl TextEncoder for T5 {
    fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    fn width(&self) -> usize {
        self.embedding.cols
    }

    fn forward(&self, g: &mut Graph, prompts: &[Tokens]) -> View {
        let tokens = &prompts[0];
        let stream = embed_tokens(g, &self.embedding, tokens.ids.clone());
        let bias = Some(self.bias_by_distance(g, stream.rows));
        for layer in &self.layers {
            let x = rms_norm(g, stream, &layer.attention_norm, self.epsilon);
            let qkv = g.linear(x, &layer.qkv, Epilogue::NONE).chunks();
            let out = g.activation(x.rows, qkv[0].cols);
            let attended = g.push(Attention { scale: 1.0, bias, ..Attention::new(qkv, NARROW_HEAD_SIZE, out) });
            g.linear_into(attended, [&layer.attention_out], Epilogue::added_to(stream), stream);
            layer.add_mlp(g, stream, Activation::GeluTanh, self.epsilon);
        }
        let (gain, out) = (g.vector(&self.final_norm), g.state(DType::BF16, stream.rows, stream.cols));
        g.push(RowNorm::new(stream, NormKind::Rms { gain }, self.epsilon, out))
    }

    fn add_targets(&self, targets: &mut Targets) {
        let names = &TRANSFORMERS;
        for (index, layer) in self.layers.iter().enumerate() {
            for (name, target) in layer.targets(&names.layer) {
                targets.add(format!("{}.{index}.{name}", names.layers), target);
            }
        }
        ["shared", "encoder.embed_tokens"].iter().for_each(|name| targets.add(name, Target::table(&self.embedding)));
        targets.add(format!("{}.0.{}", names.layers, names.position_bias), Target::table(&self.position_bias));
        targets.add(names.final_norm, Target::norm(&self.final_norm, None));
    }
}

/// Half the buckets are for keys after the query. In each half, the first eight are exact and the rest logarithmic.
fn bucket(key_minus_query: isize) -> usize {
    const EXACT: usize = BUCKETS / 4;
    const _: () = assert!(MAX_DISTANCE == 16 * EXACT);
    let distance = key_minus_query.unsigned_abs();
    // Eight buckets span four doublings, so each doubles the square. Integers keep the edges where they belong.
    let within_half =
        if distance < EXACT { distance } else { EXACT + (distance.pow(2) / EXACT.pow(2)).ilog2() as usize };
    within_half.min(BUCKETS / 2 - 1) + if key_minus_query > 0 { BUCKETS / 2 } else { 0 }
}

struct Names {
    layers: &'static str,
    position_bias: &'static str,
    layer: LayerNames,
    final_norm: &'static str,
}

const TRANSFORMERS: Names = Names {
    layers: "encoder.block",
    position_bias: "layer.0.SelfAttention.relative_attention_bias",
    layer: LayerNames {
        attention_norm: "layer.0.layer_norm",
        qkv: ["layer.0.SelfAttention.q", "layer.0.SelfAttention.k", "layer.0.SelfAttention.v"],
        attention_out: "layer.0.SelfAttention.o",
        mlp_norm: "layer.1.layer_norm",
        gate_value: ["layer.1.DenseReluDense.wi_0", "layer.1.DenseReluDense.wi_1"],
        mlp_out: "layer.1.DenseReluDense.wo",
    },
    final_norm: "encoder.final_layer_norm",
};

const LLAMA_CPP: Names = Names {
    layers: "enc.blk",
    position_bias: "attn_rel_b",
    layer: LayerNames { attention_out: "attn_o", ..LayerNames::LLAMA_CPP },
    final_norm: "enc.output_norm",
};

impl T5 {
    /// Returns the bias as [`Attention::bias`] takes it, in rows that are padded to a boundary.
    fn bias_by_distance(&self, g: &mut Graph, length: usize) -> View {
        let (table, heads, distances) = (g.adapted(&self.position_bias), self.position_bias.cols, 2 * length - 1);
        let fill = move |head: usize, out: &mut [f32]| {
            let table = table.values();
            for (distance, bias) in (1 - length as isize..).zip(out) {
                *bias = table[bucket(distance) * heads + head];
            }
        };
        g.constant(HostTensor::from_rows(DType::F32, heads, distances.next_multiple_of(4), fill))
            .slice_cols(0..distances)
    }

    pub fn load(stored: Pretrained) -> Result<Self> {
        let Pretrained { file, config } = &stored;
        let names = if file.has_prefix("enc.blk.") { &LLAMA_CPP } else { &TRANSFORMERS };
        let in_layer = |index: usize, name: &str| format!("{}.{index}.{name}", names.layers);
        let rows_of = |name| Ok::<_, crate::Error>(file.dimensions(&format!("{}.weight", in_layer(0, name)))?.0);
        const FIX: &str = "Pass T5 v1.1 XXL with --t5";
        if file.has_prefix(&in_layer(1, names.position_bias)) {
            return Err(file.error(format_args!("is UMT5, not T5. {FIX}")));
        }
        if file.has_prefix(&in_layer(0, "layer.1.DenseReluDense.wi.")) {
            return Err(file.error(format_args!("is the first T5, whose MLP has no gate. {FIX}")));
        }
        config.require("feed_forward_proj", &["gated-gelu", "gated-gelu_new"], FIX)?;
        config.require("dense_act_fn", &["gelu_new", "gelu_pytorch_tanh"], FIX)?;
        config.require("is_decoder", &[false], FIX)?;

        let tables = ["shared", "encoder.embed_tokens", "token_embd"];
        let table = tables.into_iter().find(|name| file.has(&format!("{name}.weight"))).unwrap_or(tables[0]);
        let (vocabulary, width) = file.dimensions(&format!("{table}.weight"))?;
        let (heads, mlp) =
            (rows_of(names.layer.qkv[0])?.div_ceil(NARROW_HEAD_SIZE), rows_of(names.layer.gate_value[0])?);
        check_sizes(file, width, mlp)?;
        config.confirm("relative_attention_max_distance", MAX_DISTANCE)?;
        config.confirm("num_heads", heads)?;

        let widths = Widths { stream: width, queries: heads * NARROW_HEAD_SIZE, keys: heads * NARROW_HEAD_SIZE, mlp };
        let layer = |index: usize| Layer::read(file, &format!("{}.{index}", names.layers), &names.layer, widths);
        let count = stored.count(names.layers, "num_layers", (width == 4096).then_some(24))?;
        Ok(Self {
            embedding: file.weight(table, &[vocabulary, width])?,
            position_bias: file.weight(&in_layer(0, names.position_bias), &[BUCKETS, heads])?,
            layers: (0..count).map(layer).collect::<Result<_>>()?,
            final_norm: file.weight(names.final_norm, &[width])?,
            epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-6),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_start_where_they_do_in_transformers() {
        let starts = [0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91];
        for distance in 1..600 {
            let expected = starts.iter().rposition(|&start| start <= distance).unwrap();
            assert_eq!((bucket(-distance), bucket(distance)), (expected, 16 + expected), "{distance}");
        }
        assert_eq!(bucket(0), 0);
    }
}
