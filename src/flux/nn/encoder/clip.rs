//! CLIP's text encoder, under the names of transformers or of OpenAI. FLUX.1 reads one row of it: that of the end
//! token, after the final norm, with no projection.

use super::clip_layer::{ClipLayer, ClipLayerNames, LayerNorm};
use super::layer::{check_sizes, embed};
use super::{TextEncoder, Tokens};
use crate::Result;
use crate::flux::nn::Pretrained;
use crate::flux::nn::lora::{Target, Targets};
use crate::graph::Graph;
use crate::tensor::op::{Activation, Attention, NARROW_HEAD_SIZE};
use crate::tensor::{DType, HostTensor, View};

pub const CLIP_TOKENS: usize = 77;

pub struct Clip {
    embedding: HostTensor,
    positions: HostTensor,
    layers: Vec<ClipLayer>,
    final_norm: LayerNorm,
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
        for layer in &self.layers {
            layer.add_to(g, stream, Activation::QuickGelu, |g, qkv, out| {
                g.push(Attention { causal: true, ..Attention::new(qkv.chunks(), NARROW_HEAD_SIZE, out) });
            });
        }
        let pooled = g.state(DType::BF16, 1, stream.cols);
        self.final_norm.apply(g, stream.row(stream.rows - 1), pooled)
    }

    fn add_targets(&self, targets: &mut Targets) {
        for names in [&TRANSFORMERS, &OPENAI] {
            for (index, layer) in self.layers.iter().enumerate() {
                for (name, target) in layer.targets(&names.layer) {
                    targets.add(format!("{}.{index}.{name}", names.layers), target);
                }
            }
            targets.add(names.embedding, Target::table(&self.embedding));
            targets.add(names.positions.trim_end_matches(".weight"), Target::table(&self.positions));
            targets.add(names.final_norm, self.final_norm.target());
        }
        targets.add_unused("text_projection");
    }
}

impl Clip {
    pub fn load(mut stored: Pretrained) -> Result<Self> {
        stored.file.descend(&["text_model."]);
        let Pretrained { file, config } = &stored;
        let names = if file.has_prefix(OPENAI.layers) { &OPENAI } else { &TRANSFORMERS };
        let (vocabulary, width) = file.dimensions(&format!("{}.weight", names.embedding))?;
        let length = file.dimensions(names.positions)?.0.max(CLIP_TOKENS);
        let mlp = file.dimensions(&format!("{}.0.{}.weight", names.layers, names.layer.mlp[0]))?.0;
        check_sizes(file, width, mlp)?;
        if !width.is_multiple_of(NARROW_HEAD_SIZE) {
            let cause = format!("has a width of {width}, which is not whole heads of {NARROW_HEAD_SIZE}");
            return Err(file.error(cause));
        }
        config.confirm("num_attention_heads", width / NARROW_HEAD_SIZE)?;
        config.require("hidden_act", &["quick_gelu"], "Pass CLIP-L with --clip")?;

        let epsilon = config.positive("layer_norm_eps")?.unwrap_or(1e-5);
        let layer = |i| ClipLayer::read(file, &format!("{}.{i}", names.layers), &names.layer, [width, mlp], epsilon);
        let count = stored.count(names.layers, "num_hidden_layers", (width == 768).then_some(12))?;
        let positions = match names.positions.strip_suffix(".weight") {
            Some(table) => file.weight(table, &[length, width]),
            None => file.tensor(names.positions, &[length, width]),
        };
        Ok(Self {
            embedding: file.weight(names.embedding, &[vocabulary, width])?,
            positions: positions?,
            layers: (0..count).map(layer).collect::<Result<_>>()?,
            final_norm: LayerNorm::read(file, names.final_norm, width, epsilon)?,
        })
    }
}

struct Names {
    embedding: &'static str,
    /// The whole name of the tensor of position embeddings.
    positions: &'static str,
    layers: &'static str,
    layer: ClipLayerNames,
    final_norm: &'static str,
}

const TRANSFORMERS: Names = Names {
    embedding: "embeddings.token_embedding",
    positions: "embeddings.position_embedding.weight",
    layers: "encoder.layers",
    layer: ClipLayerNames::TRANSFORMERS,
    final_norm: "final_layer_norm",
};

const OPENAI: Names = Names {
    embedding: "token_embedding",
    positions: "positional_embedding",
    layers: "transformer.resblocks",
    layer: ClipLayerNames {
        qkv: &["attn.in_proj"],
        attention_out: "attn.out_proj",
        norms: ["ln_1", "ln_2"],
        mlp: ["mlp.c_fc", "mlp.c_proj"],
    },
    final_norm: "ln_final",
};
