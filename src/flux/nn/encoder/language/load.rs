//! Reads Qwen3, Qwen3-VL or Mistral under the names of transformers or of llama.cpp.

use super::{Block, LanguageModel, LanguageSpec};
use crate::Result;
use crate::flux::nn::encoder::layer::{Layer, LayerNames, Widths, check_sizes};
use crate::flux::nn::lora::{Target, Targets};
use crate::flux::nn::rope::Rope;
use crate::flux::nn::{Config, Pretrained};
use crate::io::Checkpoint;
use crate::tensor::op::{HEAD_SIZE, Pairing};

/// The most layers of any encoder, which Mistral Small has.
const MAX_LAYERS: usize = 40;
const FIX: &str = "Pass the model's own encoder with --text-encoder";

struct Names {
    embedding: &'static str,
    layers: &'static str,
    layer: LayerNames,
    qk_norms: [&'static str; 2],
}

const TRANSFORMERS: Names = Names {
    embedding: "embed_tokens",
    layers: "layers",
    layer: LayerNames {
        attention_norm: "input_layernorm",
        qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        attention_out: "self_attn.o_proj",
        mlp_norm: "post_attention_layernorm",
        gate_value: ["mlp.gate_proj", "mlp.up_proj"],
        mlp_out: "mlp.down_proj",
    },
    qk_norms: ["self_attn.q_norm", "self_attn.k_norm"],
};

const LLAMA_CPP: Names = Names {
    embedding: "token_embd",
    layers: "blk",
    layer: LayerNames::LLAMA_CPP,
    qk_norms: ["attn_q_norm", "attn_k_norm"],
};

impl LanguageModel {
    pub(super) fn name_layers(&self, targets: &mut Targets) {
        let names = &TRANSFORMERS;
        for (index, Block { layer, head_gains }) in self.blocks.iter().enumerate() {
            let mut add = |name: &str, target| targets.add(format!("{}.{index}.{name}", names.layers), target);
            // An adapter's queries and keys are not in the order that llama.cpp gives Mistral's.
            for (index, (name, target)) in layer.targets(&names.layer).enumerate() {
                add(name, Target { is_interleaved: index < 2 && self.pairing == Pairing::Adjacent, ..target });
            }
            for (name, gain) in names.qk_norms.into_iter().zip(head_gains.iter().flatten()) {
                add(name, Target::norm(gain, None));
            }
        }
        targets.add(names.embedding, Target::table(&self.embedding));
        let in_layer = self.blocks[0].layer.targets(&names.layer).map(|(name, _)| name).chain(names.qk_norms);
        for name in in_layer {
            let unused = (self.blocks.len()..MAX_LAYERS).map(|index| format!("{}.{index}.{name}", names.layers));
            unused.for_each(|layer| targets.add_unused(layer));
        }
        ["norm", "lm_head"].into_iter().for_each(|name| targets.add_unused(name));
    }

    pub fn load(Pretrained { mut file, config }: Pretrained, spec: &'static LanguageSpec) -> Result<Self> {
        file.descend(&["language_model.model.", "model.language_model.", "model."]);
        let (names, pairing) = match file.has_prefix("blk.") {
            true => (&LLAMA_CPP, spec.llama_cpp_pairing),
            false => (&TRANSFORMERS, Pairing::Halves),
        };
        let architecture = file.metadata("general.architecture").and_then(|name| name.as_str());
        if let Some(other) = architecture.filter(|name| file.has_prefix("blk.") && !spec.architectures.contains(name)) {
            return Err(file.error(format_args!("is a {other:?} model, not Qwen3 or Mistral. {FIX}")));
        }
        config.require("model_type", spec.model_types, FIX)?;
        let (found, needed) = (file.count(names.layers), spec.layers());
        if found < needed {
            file.require_all_shards()?;
            return Err(file.error(format_args!("has {found} layers, but the model reads {needed}. {FIX}")));
        }

        if config.get::<usize>("num_hidden_layers")?.is_some_and(|stated| stated < needed) {
            return Err(config.error("num_hidden_layers", format_args!("the model reads {needed} layers. {FIX}")));
        }
        check_attention(&file, &config, spec)?;

        let of_first_layer = |name: &str| file.dimensions(&format!("{}.0.{name}.weight", names.layers));
        let (vocabulary, width) = file.dimensions(&format!("{}.weight", names.embedding))?;
        let (queries, keys) = (of_first_layer(names.layer.qkv[0])?.0, of_first_layer(names.layer.qkv[1])?.0);
        let mlp = of_first_layer(names.layer.gate_value[0])?.0;
        check_sizes(&file, width, mlp)?;
        config.confirm("head_dim", HEAD_SIZE)?;
        config.confirm("num_attention_heads", queries / HEAD_SIZE)?;
        config.require("hidden_act", &["silu", "swish"], FIX)?;
        if !(keys.is_multiple_of(HEAD_SIZE) && queries.is_multiple_of(keys)) {
            let [q, k, _] = names.layer.qkv;
            return Err(file.error(format_args!(
                "has a shape of {queries} rows in {q} and {keys} in {k}, which are not groups of {HEAD_SIZE}-wide heads"
            )));
        }

        let block = |index: usize| {
            let name = format!("{}.{index}", names.layers);
            let layer = Layer::read(&file, &name, &names.layer, Widths { stream: width, queries, keys, mlp })?;
            let gain = |of: usize| file.weight(&format!("{name}.{}", names.qk_norms[of]), &[HEAD_SIZE]);
            let head_gains = if spec.has_qk_norms { Some([gain(0)?, gain(1)?]) } else { None };
            Ok(Block { layer, head_gains })
        };
        let stored = |key: &str| {
            let Some(value) = architecture.and_then(|name| file.metadata(&format!("{name}.{key}"))) else {
                return Ok(None);
            };
            let number =
                value.as_f64().map(|number| number as f32).filter(|number| number.is_normal() && *number > 0.0);
            number.map(Some).ok_or_else(|| file.error(format_args!("cannot be run: its {key} is {value}. {FIX}")))
        };
        let theta = config.positive("rope_theta")?.or(config.positive("rope_parameters/rope_theta")?);
        let epsilon = config.positive("rms_norm_eps")?;
        Ok(Self {
            spec,
            embedding: file.weight(names.embedding, &[vocabulary, width])?,
            blocks: (0..needed).map(block).collect::<Result<_>>()?,
            rope: Rope { axes: vec![HEAD_SIZE], theta: theta.or(stored("rope.freq_base")?).unwrap_or(spec.theta) },
            pairing,
            epsilon: epsilon.or(stored("attention.layer_norm_rms_epsilon")?).unwrap_or(spec.epsilon),
        })
    }
}

/// Refuses a scaled or partial RoPE, and a window that a prompt could outgrow.
fn check_attention(file: &Checkpoint, config: &Config, spec: &LanguageSpec) -> Result<()> {
    for key in ["rope_scaling/rope_type", "rope_scaling/type", "rope_parameters/rope_type", "rope_parameters/type"] {
        config.require(key, &["default", "mrope"], FIX)?;
    }
    for key in ["partial_rotary_factor", "rope_parameters/partial_rotary_factor"] {
        config.require(key, &[1], FIX)?;
    }
    let has_window = spec.obeys_window || config.get("use_sliding_window")? == Some(true);
    if config.get::<usize>("sliding_window")?.is_some_and(|window| has_window && window < spec.max_tokens) {
        return Err(config.error("sliding_window", format_args!("it is shorter than a prompt. {FIX}")));
    }
    let architecture = file.metadata("general.architecture").and_then(|name| name.as_str()).unwrap_or_default();
    let scaling = file.metadata(&format!("{architecture}.rope.scaling.type")).and_then(|kind| kind.as_str());
    match scaling.filter(|kind| *kind != "none").or(file.has("rope_freqs.weight").then_some("rope_freqs")) {
        Some(kind) => Err(file.error(format_args!("scales its RoPE by {kind:?}, which is not supported. {FIX}"))),
        None => Ok(()),
    }
}
