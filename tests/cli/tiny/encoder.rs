//! A tiny Qwen3, Qwen3-VL or Mistral, under transformers' names and under llama.cpp's.

use serde_json::{Value, json};

use super::containers::{self, Field, in_parts};
use super::tensor::{Checkpoint, Drawer, Format, Tensor, renamed, replaced};
use super::{HEAD_SIZE, tokenizer};

/// As in the published model, there are more rows than tokens.
pub const EMBEDDING_ROWS: usize = 384;
const VISION_WIDTH: usize = 16;

pub const GGUF_NAMES: &[(&str, &str)] = &[
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("o_proj", "output"),
    ("self_attn.", "attn_"),
    ("mlp.", "ffn_"),
    ("_proj", ""),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Architecture {
    Qwen3,
    Qwen3Vl,
    Mistral,
}

struct Facts {
    gguf_name: &'static str,
    /// One more than FLUX reads, because transformers puts the last layer's output through the final norm.
    layers: usize,
    theta: f64,
    epsilon: f64,
}

impl Architecture {
    fn facts(self) -> Facts {
        match self {
            Self::Qwen3 => Facts { gguf_name: "qwen3", layers: 28, theta: 1e6, epsilon: 1e-6 },
            Self::Qwen3Vl => Facts { gguf_name: "qwen3vl", layers: 33, theta: 5e6, epsilon: 1e-6 },
            Self::Mistral => Facts { gguf_name: "llama", layers: 31, theta: 1e9, epsilon: 1e-5 },
        }
    }
}

pub struct Encoder {
    pub architecture: Architecture,
    pub width: usize,
    pub mlp: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// Qwen3-8B has an output matrix of its own; Qwen3-4B reuses its embedding table.
    pub lm_head: bool,
}

impl Encoder {
    /// Each branch is damped, so that 30 layers do not amplify rounding.
    pub fn transformers(&self) -> Checkpoint {
        let (width, queries, keys) = (self.width, self.heads * HEAD_SIZE, self.kv_heads * HEAD_SIZE);
        let mut draw = Drawer::default();
        draw.normal("model.embed_tokens.weight".into(), &[EMBEDDING_ROWS, width], 0.0, 1.0);
        draw.gains("model.norm.weight".into(), width, 1.0);
        if self.lm_head {
            draw.weight("lm_head", &[EMBEDDING_ROWS, width], 1.0);
        }
        for layer in (0..self.architecture.facts().layers).map(|layer| format!("model.layers.{layer}")) {
            draw.gains(format!("{layer}.input_layernorm.weight"), width, 1.0);
            draw.weight(&format!("{layer}.self_attn.q_proj"), &[queries, width], 1.0);
            draw.weight(&format!("{layer}.self_attn.k_proj"), &[keys, width], 1.0);
            draw.weight(&format!("{layer}.self_attn.v_proj"), &[keys, width], 1.0);
            if self.architecture != Architecture::Mistral {
                draw.gains(format!("{layer}.self_attn.q_norm.weight"), HEAD_SIZE, 1.2);
                draw.gains(format!("{layer}.self_attn.k_norm.weight"), HEAD_SIZE, 1.2);
            }
            draw.weight(&format!("{layer}.self_attn.o_proj"), &[width, queries], 0.6);
            draw.gains(format!("{layer}.post_attention_layernorm.weight"), width, 1.0);
            draw.weight(&format!("{layer}.mlp.gate_proj"), &[self.mlp, width], 1.0);
            draw.weight(&format!("{layer}.mlp.up_proj"), &[self.mlp, width], 1.0);
            draw.weight(&format!("{layer}.mlp.down_proj"), &[width, self.mlp], 0.5);
        }
        draw.0
    }

    /// Mistral's ten shards. The last two hold nothing that FLUX.2 reads.
    pub fn published_shards(&self) -> Vec<Checkpoint> {
        let whole = renamed(&self.transformers(), |name| format!("language_model.{name}"));
        let is_unread =
            |name: &str| [".layers.30.", ".model.norm.", ".lm_head."].iter().any(|part| name.contains(part));
        let (unread, read) = whole.into_iter().chain(vision_tower()).partition(|(name, _)| is_unread(name));
        [in_parts(&read, 8), in_parts(&unread, 2)].concat()
    }

    /// Mistral as ComfyUI ships it: only the layers that are read, a final norm that is not, and a tokenizer.
    pub fn published_single_file(&self) -> Checkpoint {
        let mut checkpoint = self.transformers();
        checkpoint.retain(|name, _| !name.contains(".layers.30.") && name != "lm_head.weight");
        checkpoint.extend(vision_tower());
        checkpoint.insert("tekken_model".into(), Tensor::u8("{\"config\": {}}"));
        checkpoint
    }

    /// The embedding table is quantised, and Q, K and V each have a format of their own.
    pub fn gguf(&self, [most, keys, values, down]: [Format; 4]) -> Vec<u8> {
        let mut checkpoint = renamed(&self.transformers(), |name| replaced(name, GGUF_NAMES));
        for (name, tensor) in &mut checkpoint {
            *tensor = match name.rsplit('.').nth(1).unwrap() {
                layer if layer.ends_with("norm") => tensor.cast(Format::F32),
                "token_embd" | "attn_v" => tensor.redrawn_as(values, name),
                "attn_k" => tensor.redrawn_as(keys, name),
                "ffn_down" => tensor.redrawn_as(down, name),
                _ => tensor.redrawn_as(most, name),
            };
        }
        let mut tokens = Vec::from_iter(tokenizer::ordinary_tokens());
        tokens.extend((tokens.len()..EMBEDDING_ROWS).map(|id| format!("[PAD{id}]")));
        let Facts { gguf_name, layers, theta, epsilon } = self.architecture.facts();
        let settings = [
            ("block_count", Field::Count(layers)),
            ("embedding_length", Field::Count(self.width)),
            ("feed_forward_length", Field::Count(self.mlp)),
            ("attention.head_count", Field::Count(self.heads)),
            ("attention.head_count_kv", Field::Count(self.kv_heads)),
            ("attention.key_length", Field::Count(HEAD_SIZE)),
            ("attention.value_length", Field::Count(HEAD_SIZE)),
            ("attention.layer_norm_rms_epsilon", Field::Float(epsilon as f32)),
            ("rope.freq_base", Field::Float(theta as f32)),
        ];
        let keys = settings.each_ref().map(|(key, _)| format!("{gguf_name}.{key}"));
        let mut metadata = vec![("general.architecture", Field::Text(gguf_name))];
        metadata.extend(keys.iter().map(String::as_str).zip(settings.map(|(_, field)| field)));
        metadata.push(("tokenizer.ggml.tokens", Field::Texts(tokens)));
        containers::gguf(&checkpoint, &metadata)
    }

    pub fn config(&self) -> Value {
        let Facts { layers, theta, epsilon, .. } = self.architecture.facts();
        let text = json!({
            "model_type": match self.architecture {
                Architecture::Qwen3 => "qwen3",
                Architecture::Qwen3Vl => "qwen3_vl_text",
                Architecture::Mistral => "mistral",
            },
            "head_dim": HEAD_SIZE,
            "hidden_size": self.width,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_hidden_layers": layers,
            "num_key_value_heads": self.kv_heads,
            "rms_norm_eps": epsilon,
            "rope_theta": theta,
            "sliding_window": null,
            "tie_word_embeddings": !self.lm_head,
            "vocab_size": EMBEDDING_ROWS,
        });
        let vision = json!({
            "model_type": "pixtral",
            "hidden_size": VISION_WIDTH,
            "image_size": 28,
            "intermediate_size": VISION_WIDTH,
            "num_attention_heads": 1,
            "num_hidden_layers": 1,
            "patch_size": 14,
        });
        match self.architecture {
            Architecture::Qwen3 => text,
            Architecture::Qwen3Vl => json!({"model_type": "qwen3_vl", "text_config": text}),
            Architecture::Mistral => json!({
                "model_type": "mistral3",
                "text_config": text,
                "tie_word_embeddings": false,
                "vision_config": vision,
            }),
        }
    }
}

/// A few tensors of Mistral's vision tower, which a loader must pass over.
fn vision_tower() -> Checkpoint {
    let mut draw = Drawer::default();
    draw.weight("vision_tower.patch_conv", &[VISION_WIDTH, 3, 14, 14], 1.0);
    draw.weight("vision_tower.transformer.layers.0.attention.q_proj", &[VISION_WIDTH; 2], 1.0);
    draw.gains("multi_modal_projector.norm.weight".into(), VISION_WIDTH, 1.0);
    draw.0
}
