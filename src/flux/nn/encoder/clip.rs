//! CLIP's text encoder, under the names of transformers or of OpenAI. FLUX.1 reads one row of it: that of the end
//! token, after the final norm, with no projection.

use super::layer::{check_sizes, embed};
use super::{TextEncoder, Tokens};
use crate::Result;
use crate::flux::nn::Pretrained;
use crate::flux::nn::linear::LinearLayer;
use crate::flux::nn::lora::{Target, Targets};
use crate::graph::Graph;
use crate::tensor::op::{Activation, Attention, NARROW_HEAD_SIZE, NormKind, RowNorm};
use crate::tensor::{DType, HostTensor, View};

pub const CLIP_TOKENS: usize = 77;

pub struct Clip {
    embedding: HostTensor,
    positions: HostTensor,
    layers: Vec<Layer>,
    final_norm: Norm,
    epsilon: f32,
}

struct Layer {
    attention_norm: Norm,
    qkv: LinearLayer,
    attention_out: LinearLayer,
    mlp_norm: Norm,
    mlp: [LinearLayer; 2],
}

/// A LayerNorm in the form of a modulation, whose scale is the gain less one.
struct Norm {
    shift: HostTensor,
    scale: HostTensor,
}

impl TextEncoder for Clip {
    fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    fn width(&self) -> usize {
        self.embedding.cols
    }

    /// Returns the number of positions. Long-CLIP has more than the usual 77.
    fn length(&self) -> Option<usize> {
        Some(self.positions.rows)
    }

    /// Attention is causal, so the padding after the end token is left out.
    fn forward(&self, g: &mut Graph, prompts: &[Tokens]) -> View {
        let tokens = &prompts[0];
        let (table, positions, ids) = (g.adapted(&self.embedding), g.adapted(&self.positions), tokens.ids.clone());
        let stream = embed(g, tokens.real.end, self.width(), move |row, out| {
            table.read_row(ids[row] as usize, out);
            out.iter_mut().zip(positions.slice_rows(row..row + 1).values()).for_each(|(x, position)| *x += position);
        });
        let [x, attended] = [(); 2].map(|()| g.activation(stream.rows, stream.cols));
        for layer in &self.layers {
            self.norm(g, &layer.attention_norm, stream, x);
            let qkv = layer.qkv.apply(g, x, Activation::Identity).chunks();
            g.push(Attention { causal: true, ..Attention::new(qkv, NARROW_HEAD_SIZE, attended) });
            layer.attention_out.add_to(g, attended, None, stream);

            self.norm(g, &layer.mlp_norm, stream, x);
            let hidden = layer.mlp[0].apply(g, x, Activation::QuickGelu);
            layer.mlp[1].add_to(g, hidden, None, stream);
        }
        let pooled = g.state(DType::BF16, 1, stream.cols);
        self.norm(g, &self.final_norm, stream.row(stream.rows - 1), pooled)
    }

    fn add_targets(&self, targets: &mut Targets) {
        let norm = |norm: &Norm| Target::norm(&norm.scale, Some(&norm.shift));
        for names in [&TRANSFORMERS, &OPENAI] {
            for (index, layer) in self.layers.iter().enumerate() {
                let mut add = |name: &str, target| targets.add(format!("{}.{index}.{name}", names.layers), target);
                for (part, name) in names.qkv.iter().enumerate() {
                    add(name, Target::layer(&layer.qkv).share(part, names.qkv.len()));
                }
                add(names.attention_out, Target::layer(&layer.attention_out));
                add(names.mlp[0], Target::layer(&layer.mlp[0]));
                add(names.mlp[1], Target::layer(&layer.mlp[1]));
                add(names.norms[0], norm(&layer.attention_norm));
                add(names.norms[1], norm(&layer.mlp_norm));
            }
            targets.add(names.embedding, Target::table(&self.embedding));
            targets.add(names.positions.trim_end_matches(".weight"), Target::table(&self.positions));
            targets.add(names.final_norm, norm(&self.final_norm));
        }
        targets.add_unused("text_projection");
    }
}

impl Clip {
    fn norm(&self, g: &mut Graph, norm: &Norm, x: View, out: View) -> View {
        let kind = NormKind::Modulated { shift: g.vector(&norm.shift), scale: g.vector(&norm.scale) };
        g.push(RowNorm::new(x, kind, self.epsilon, out))
    }

    pub fn load(mut stored: Pretrained) -> Result<Self> {
        stored.file.descend(&["text_model."]);
        let Pretrained { file, config } = &stored;
        let names = if file.has_prefix(OPENAI.layers) { &OPENAI } else { &TRANSFORMERS };
        let (vocabulary, width) = file.dimensions(&format!("{}.weight", names.embedding))?;
        let length = file.dimensions(names.positions)?.0.max(CLIP_TOKENS);
        let mlp = file.dimensions(&format!("{}.0.{}.weight", names.layers, names.mlp[0]))?.0;
        check_sizes(file, width, mlp)?;
        if !width.is_multiple_of(NARROW_HEAD_SIZE) {
            let cause = format!("has a width of {width}, which is not whole heads of {NARROW_HEAD_SIZE}");
            return Err(file.error(cause));
        }
        config.confirm("num_attention_heads", width / NARROW_HEAD_SIZE)?;
        config.require("hidden_act", &["quick_gelu"], "Pass CLIP-L with --clip")?;

        let norm = |name: &str| {
            let less_one = |[gain]: [Vec<f32>; 1]| gain.iter().map(|gain| gain - 1.0).collect();
            let scale = HostTensor::derive(width, [file.tensor(&format!("{name}.weight"), &[width])?], less_one);
            Ok::<_, crate::Error>(Norm { shift: file.tensor(&format!("{name}.bias"), &[width])?, scale })
        };
        let layer = |index: usize| {
            let name = |part: &str| format!("{}.{index}.{part}", names.layers);
            let dense = |part: &str, shape| LinearLayer::read(file, &name(part), shape, true);
            let qkv = match names.qkv {
                [fused] => LinearLayer {
                    weights: vec![file.tensor(&name(&format!("{fused}_weight")), &[3 * width, width])?],
                    bias: Some(file.tensor(&name(&format!("{fused}_bias")), &[3 * width])?),
                },
                each => LinearLayer::stack(each.iter().map(|part| dense(part, [width; 2])))?,
            };
            Ok(Layer {
                attention_norm: norm(&name(names.norms[0]))?,
                qkv,
                attention_out: dense(names.attention_out, [width; 2])?,
                mlp_norm: norm(&name(names.norms[1]))?,
                mlp: [dense(names.mlp[0], [mlp, width])?, dense(names.mlp[1], [width, mlp])?],
            })
        };
        let count = stored.count(names.layers, "num_hidden_layers", (width == 768).then_some(12))?;
        let positions = match names.positions.strip_suffix(".weight") {
            Some(table) => file.weight(table, &[length, width]),
            None => file.tensor(names.positions, &[length, width]),
        };
        Ok(Self {
            embedding: file.weight(names.embedding, &[vocabulary, width])?,
            positions: positions?,
            layers: (0..count).map(layer).collect::<Result<_>>()?,
            final_norm: norm(names.final_norm)?,
            epsilon: config.positive("layer_norm_eps")?.unwrap_or(1e-5),
        })
    }
}

struct Names {
    embedding: &'static str,
    /// The whole name of the tensor of position embeddings.
    positions: &'static str,
    layers: &'static str,
    /// The names of Q, K and V: one layer for each, or the stem of one weight and one bias for all three.
    qkv: &'static [&'static str],
    attention_out: &'static str,
    norms: [&'static str; 2],
    mlp: [&'static str; 2],
    final_norm: &'static str,
}

const TRANSFORMERS: Names = Names {
    embedding: "embeddings.token_embedding",
    positions: "embeddings.position_embedding.weight",
    layers: "encoder.layers",
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    attention_out: "self_attn.out_proj",
    norms: ["layer_norm1", "layer_norm2"],
    mlp: ["mlp.fc1", "mlp.fc2"],
    final_norm: "final_layer_norm",
};

const OPENAI: Names = Names {
    embedding: "token_embedding",
    positions: "positional_embedding",
    layers: "transformer.resblocks",
    qkv: &["attn.in_proj"],
    attention_out: "attn.out_proj",
    norms: ["ln_1", "ln_2"],
    mlp: ["mlp.c_fc", "mlp.c_proj"],
    final_norm: "ln_final",
};
