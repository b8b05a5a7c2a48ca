//! Black Forest Labs' own layout of a FLUX 3 repository, which may lie beside diffusers' or stand alone.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::Part;
use super::flux3::{IMAGE_ROPE_SCALE, PAD_MULTIPLE, QWEN3_VL};
use crate::Result;
use crate::flux::nn::Config;

const VAE: &str = "ae.safetensors";
const TRANSFORMER: &str = "model.safetensors";

pub fn is_package(folder: &Path) -> bool {
    folder.join(Part::TextEncoder.folder()).is_dir() && [TRANSFORMER, VAE].iter().any(|name| folder.join(name).exists())
}

/// Returns where a model's folder keeps a part: as diffusers does, unless only the package has its content.
pub fn part_in(folder: &Path, part: Part) -> PathBuf {
    let (usual, packaged, wanted) = match part {
        Part::Transformer => (folder.join(part.folder()), TRANSFORMER, ".safetensors"),
        Part::Vae => (folder.join(part.folder()), VAE, ".safetensors"),
        Part::Tokenizer => (folder.join(part.folder()), "text_encoder/tokenizer.json", "tokenizer.json"),
        _ => return folder.join(part.folder()),
    };
    let mut entries = usual.read_dir().into_iter().flatten().flatten();
    let is_filled = entries.any(|entry| entry.file_name().to_string_lossy().ends_with(wanted));
    Some(folder.join(packaged)).filter(|path| !is_filled && path.exists()).unwrap_or(usual)
}

/// Restates a package's `config.json` under diffusers' keys. Its sampler and its limit on tokens are older than the code
/// that reads it, and are ignored there too.
pub(super) fn translate(config: &mut Config) -> Result<()> {
    const FIX: &str = "Use the published config.json";
    if !config.json["dit"].is_object() {
        return Ok(());
    }
    config.require("dit/image_rope_scale", &[IMAGE_ROPE_SCALE], FIX)?;
    config.require("text_encoder/pad_multiple", &[PAD_MULTIPLE], FIX)?;
    config.require("text_encoder/layers", &[QWEN3_VL.taps], FIX)?;
    let keys = [
        ("axes_dim", "axes_dims_rope"),
        ("theta", "rope_theta"),
        ("depth", "num_layers"),
        ("depth_single", "num_single_layers"),
        ("flow_map", "flow_map"),
    ];
    config.json = Value::from_iter(keys.map(|(own, diffusers)| (diffusers, json!(config.json["dit"][own]))));
    Ok(())
}
