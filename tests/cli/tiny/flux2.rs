//! The tiny FLUX.2 models and their files. Klein Base has the tensors of Klein, so it shares those of the 4B.

use serde_json::json;

use super::containers::in_parts;
use super::encoder::{Architecture, Encoder};
use super::files::Files;
use super::tensor::Format::*;
use super::tensor::{Checkpoint, cast, renamed};
use super::tokenizer;
use super::transformer::{self, Transformer};
use super::vae::FLUX2 as VAE;

/// A transformer and the text encoder that belongs to it.
pub struct Flux2 {
    pub transformer: Transformer,
    pub encoder: Encoder,
}

/// The cheaper model, with several blocks of each kind and several groups of query heads.
pub const KLEIN_4B: Flux2 = Flux2 {
    transformer: Transformer { heads: 1, double_blocks: 2, single_blocks: 2, text_width: 3 * 64, guided: false },
    encoder: Encoder { architecture: Architecture::Qwen3, width: 64, mlp: 96, heads: 4, kv_heads: 2, lm_head: false },
};

/// The model with several transformer heads, and rows long enough for the K formats' blocks of 256.
const KLEIN_9B: Flux2 = Flux2 {
    transformer: Transformer { heads: 2, double_blocks: 1, single_blocks: 1, text_width: 3 * 256, guided: false },
    encoder: Encoder { architecture: Architecture::Qwen3, width: 256, mlp: 32, heads: 2, kv_heads: 1, lm_head: true },
};

pub const DEV: Flux2 = Flux2 {
    transformer: Transformer { heads: 1, double_blocks: 1, single_blocks: 1, text_width: 3 * 64, guided: true },
    encoder: Encoder { architecture: Architecture::Mistral, width: 64, mlp: 32, heads: 2, kv_heads: 1, lm_head: true },
};

pub fn write(files: &mut Files) {
    let vae = VAE.diffusers();
    KLEIN_4B.folder(files, "klein-4b", 1, &in_parts(&KLEIN_4B.encoder.transformers(), 2), &vae);
    KLEIN_9B.folder(files, "klein-9b", 2, &in_parts(&KLEIN_9B.encoder.transformers(), 4), &vae);
    DEV.folder(files, "dev2", 7, &DEV.encoder.published_shards(), &vae);
    single_files(files);
    klein_tags(files);
    dev_tags(files);
}

impl Flux2 {
    fn folder(&self, files: &mut Files, folder: &str, shards: usize, encoder: &[Checkpoint], vae: &Checkpoint) {
        let (mut index, tokenizer) = match self.encoder.architecture {
            Architecture::Qwen3 | Architecture::Qwen3Vl => {
                let index = json!({
                    "_class_name": "Flux2KleinPipeline",
                    "is_distilled": true,
                    "text_encoder": ["transformers", "Qwen3ForCausalLM"],
                    "tokenizer": ["transformers", "Qwen2TokenizerFast"],
                });
                (index, tokenizer::QWEN3)
            }
            Architecture::Mistral => {
                let index = json!({
                    "_class_name": "Flux2Pipeline",
                    "text_encoder": ["transformers", "Mistral3ForConditionalGeneration"],
                    "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
                });
                (index, tokenizer::MISTRAL)
            }
        };
        index["scheduler"] = json!(["diffusers", "FlowMatchEulerDiscreteScheduler"]);
        index["transformer"] = json!(["diffusers", "Flux2Transformer2DModel"]);
        index["vae"] = json!(["diffusers", "AutoencoderKLFlux2"]);
        let scheduler = json!({"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": true});
        let configs = [
            ("model_index.json", index),
            ("scheduler/scheduler_config.json", scheduler),
            ("transformer/config.json", self.transformer.config()),
            ("text_encoder/config.json", self.encoder.config()),
            ("vae/config.json", VAE.config()),
            ("tokenizer/tokenizer.json", tokenizer.definition()),
            ("tokenizer/tokenizer_config.json", tokenizer.config()),
        ];
        files.configs(folder, configs);
        let transformer = in_parts(&self.transformer.diffusers(), shards);
        files.sharded(&format!("{folder}/transformer/diffusion_pytorch_model"), &transformer);
        files.sharded(&format!("{folder}/text_encoder/model"), encoder);
        files.network(&format!("{folder}/vae/diffusion_pytorch_model"), vae);
    }
}

fn single_files(files: &mut Files) {
    let bfl = KLEIN_4B.transformer.bfl();
    let comfy = renamed(&bfl, |name| format!("model.diffusion_model.{}", name.replace(".scale", ".weight")));
    let checkpoints = [
        ("transformer-f16-prefixed", cast(&renamed(&bfl, |name| format!("diffusion_model.{name}")), F16)),
        ("transformer-f32-comfy", cast(&comfy, F32)),
        ("transformer-bf16", bfl),
        ("vae-f32-bfl", cast(&VAE.bfl(), F32)),
        ("vae-f32-diffusers", cast(&VAE.diffusers(), F32)),
        ("qwen3-4b", KLEIN_4B.encoder.transformers()),
    ];
    for (name, checkpoint) in checkpoints {
        files.network(&format!("files/{name}"), &checkpoint);
    }
    files.put("files/mistral.gguf", DEV.encoder.gguf([Q4_0, Q5_0, Q5_1, Q8_0]));
}

fn klein_tags(files: &mut Files) {
    let places = [
        ("klein-4b/transformer", "models/flux2-klein-bf16/transformer"),
        ("klein-4b/transformer", "models/flux2-klein-base-bf16/transformer"),
        ("klein-9b/transformer", "models/flux2-klein-9b-bf16/transformer"),
        ("klein-4b/text_encoder", "models/shared/flux2/text_encoder"),
        ("klein-9b/text_encoder", "models/shared/flux2/text_encoder"),
        ("klein-4b/vae", "models/shared/flux2/vae"),
        ("klein-4b/tokenizer", "models/shared/flux2/tokenizer"),
    ];
    for (from, to) in places {
        files.as_mold_has(from, to);
    }
    let q8 = transformer::quantised(KLEIN_4B.transformer.bfl(), &[Q8_0]);
    let q4 = transformer::quantised(KLEIN_9B.transformer.bfl(), &[Q5_K, Q4_K, Q6_K]);
    files.put("models/flux2-klein-q8/flux-2-klein-4b-Q8_0.gguf", transformer::gguf(&q8));
    files.put("models/flux2-klein-9b-q4/flux-2-klein-9b-Q4_K_M.gguf", transformer::gguf(&q4));
    let qwen3 = KLEIN_9B.encoder.gguf([Q4_K, Q5_K, Q6_K, Q8_0]);
    files.put("models/shared/qwen3-8b-gguf/Qwen3-8B-Q6_K.gguf", qwen3.clone());
    files.put("files/qwen3-8b.gguf", qwen3);
}

/// The BF16 tag takes its parts from the gated repository, and the others take them from open ones.
fn dev_tags(files: &mut Files) {
    const SHARED: &str = "models/shared/flux2-dev";
    files.as_mold_has("dev2/transformer", "models/flux2-dev-bf16/transformer");
    for part in ["text_encoder", "vae", "tokenizer"] {
        files.as_mold_has(&format!("dev2/{part}"), &format!("{SHARED}/{part}"));
    }
    for shard in ["00009", "00010"] {
        files.remove(&format!("{SHARED}/text_encoder/model-{shard}-of-00010.safetensors"));
    }

    let q8 = transformer::quantised(DEV.transformer.bfl(), &[Q8_0]);
    files.put("models/flux2-dev-q8/flux2-dev-Q8_0.gguf", transformer::gguf(&q8));
    let encoder = DEV.encoder.published_single_file();
    files.network(&format!("{SHARED}/split_files/text_encoders/mistral_3_small_flux2_bf16"), &encoder);
    files.network(&format!("{SHARED}/split_files/vae/flux2-vae"), &VAE.bfl());
    files.as_mold_has("dev2/tokenizer", SHARED);
}
