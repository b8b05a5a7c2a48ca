//! The tiny FLUX 3 models, in a tree of their own. After any change here, run `scripts/make_flux3_goldens.py`.
//!
//! ```text
//! klein/  base/    diffusers' layout
//! package/         Black Forest Labs' layout, with the weights of klein/
//! ```

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde_json::json;

use super::encoder::{Architecture, Encoder};
use super::files::Files;
use super::tensor::{Checkpoint, Drawer, Tensor, renamed, replaced};
use super::transformer::{TIME_CHANNELS, smooth_in_time};
use super::vae::FLUX2 as VAE;
use super::{HEAD_SIZE as WIDTH, tokenizer};

pub const ENCODER: Encoder =
    Encoder { architecture: Architecture::Qwen3Vl, width: 64, mlp: 32, heads: 2, kv_heads: 1, lm_head: false };
const BLOCKS: usize = 2;

const DIFFUSERS_NAMES: &[(&str, &str)] = &[
    ("emb_in", "x_embedders"),
    ("txt_in", "context_embedder"),
    ("ref_time_in", "target_timestep_embedder"),
    ("time_in", "timestep_embedder"),
    ("in_layer", "linear_1"),
    ("out_layer", "linear_2"),
    (".lin.", ".linear."),
    ("final_layer.image.linear", "proj_out"),
    ("final_layer.image.adaLN_modulation.1", "norm_out.linear"),
    ("content_mode_blocks", "mode_blocks"),
    ("single_blocks", "single_transformer_blocks"),
    ("q_proj", "attn.to_q"),
    ("k_proj", "attn.to_k"),
    ("v_proj", "attn.to_v"),
    ("attn_out", "attn.to_out.0"),
    ("norm.query_norm.scale", "attn.norm_q.weight"),
    ("norm.key_norm.scale", "attn.norm_k.weight"),
    ("mlp_", "ff.linear_"),
];

/// Returns a transformer under Black Forest Labs' names. The gains make attention sharp, so that positions show.
pub fn bfl(is_distilled: bool) -> Checkpoint {
    let mut draw = Drawer::default();
    draw.weight("txt_in", &[WIDTH, 8 * ENCODER.width], 1.0);
    for embedder in ["time_in"].into_iter().chain(is_distilled.then_some("ref_time_in")) {
        draw.weight(&format!("{embedder}.in_layer"), &[WIDTH, TIME_CHANNELS], 2.0);
        draw.weight(&format!("{embedder}.out_layer"), &[WIDTH, WIDTH], 1.0);
        draw.0.entry(format!("{embedder}.in_layer.weight")).and_modify(smooth_in_time);
    }
    draw.weight("final_layer.image.adaLN_modulation.1", &[2 * WIDTH, WIDTH], 0.6);
    draw.weight("final_layer.image.linear", &[128, WIDTH], 2.0);
    for stream in ["image", "image_cond", "txt"] {
        draw.weight(&format!("early_stream_modulations.{stream}.lin"), &[3 * WIDTH, WIDTH], 0.8);
        draw.weight(&format!("single_stream_modulations.{stream}.lin"), &[3 * WIDTH, WIDTH], 0.8);
    }
    ["image", "image_cond"].iter().for_each(|stream| draw.weight(&format!("emb_in.{stream}"), &[WIDTH, 128], 0.75));
    for prefix in ["content_mode_blocks.image", "content_mode_blocks.image_cond", "txt_mode_blocks", "single_blocks"] {
        for block in (0..BLOCKS).map(|number| format!("{prefix}.{number}")) {
            ["q", "k", "v"].iter().for_each(|part| draw.weight(&format!("{block}.{part}_proj"), &[WIDTH; 2], 1.0));
            draw.gains(format!("{block}.norm.query_norm.scale"), WIDTH, 1.5);
            draw.gains(format!("{block}.norm.key_norm.scale"), WIDTH, 1.5);
            draw.weight(&format!("{block}.attn_out"), &[WIDTH; 2], 2.5);
            draw.weight(&format!("{block}.mlp_in"), &[6 * WIDTH, WIDTH], 1.0);
            draw.weight(&format!("{block}.mlp_out"), &[WIDTH, 3 * WIDTH], 0.5);
        }
    }
    draw.0
}

pub fn diffusers(is_distilled: bool) -> Checkpoint {
    let mut checkpoint = renamed(&bfl(is_distilled), |name| replaced(name, DIFFUSERS_NAMES));
    // Black Forest Labs have the shift before the scale, and diffusers has the reverse.
    let last = &mut checkpoint.get_mut("norm_out.linear.weight").unwrap().bytes;
    let half = last.len() / 2;
    last.rotate_left(half);
    checkpoint
}

/// Returns the distilled transformer as ComfyUI has it, with one matrix for the queries, keys and values.
pub fn fused() -> Checkpoint {
    let (separate, mut fused) = (bfl(true), bfl(true));
    fused.retain(|name, _| !name.contains("_proj."));
    for name in separate.keys().filter(|name| name.contains("q_proj")) {
        let values =
            ["q_proj", "k_proj", "v_proj"].iter().flat_map(|part| separate[&name.replace("q_proj", part)].values());
        fused.insert(name.replace("q_proj", "qkv"), Tensor::new(&[3 * WIDTH, WIDTH], values));
    }
    fused
}

static ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let mut files = Files::default();
    let mut encoder = renamed(&ENCODER.transformers(), |name| name.replacen("model.", "model.language_model.", 1));
    encoder.insert("model.visual.patch_embed.proj.bias".into(), Tensor::filled(&[16], 0.5));
    for folder in ["klein", "base", "package"] {
        let configs = [("config.json", ENCODER.config()), ("tokenizer.json", tokenizer::QWEN3.definition())];
        files.configs(&format!("{folder}/text_encoder"), configs);
        files.network(&format!("{folder}/text_encoder/model"), &encoder);
    }
    for (folder, is_distilled) in [("klein", true), ("base", false)] {
        let transformer = json!({
            "_class_name": "Flux3Transformer2DModel", "flow_map": is_distilled, "joint_attention_dim": 8 * ENCODER.width,
            "num_attention_heads": 1, "num_layers": BLOCKS, "num_single_layers": BLOCKS,
        });
        files.configs(folder, [("transformer/config.json", transformer), ("vae/config.json", VAE.config())]);
        files.network(&format!("{folder}/transformer/diffusion_pytorch_model"), &diffusers(is_distilled));
        files.network(&format!("{folder}/vae/diffusion_pytorch_model"), &VAE.diffusers());
    }
    // The sampler is out of date, as in the published file.
    let dit =
        json!({"depth": BLOCKS, "depth_single": BLOCKS, "flow_map": true, "image_rope_scale": 0.5, "theta": 10000});
    files.configs("package", [("config.json", json!({"dit": dit, "sampler": {"alpha": 6.93}}))]);
    files.network("package/model", &bfl(true));
    files.network("package/ae", &VAE.bfl());
    files.install(Path::new(env!("CARGO_TARGET_TMPDIR")))
});

pub fn path(relative: &str) -> PathBuf {
    ROOT.join(relative)
}
