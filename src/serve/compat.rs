//! The fields of mold's and OpenAI's requests that are not ours. Any other is refused by its name.

use serde_json::Value;

use super::ModelRegistry;
use super::failure::Failure;
use crate::json::{Fields, Pairs};

/// The most images that one request may ask for.
pub const MAX_IMAGES: u32 = 10;

/// How the names of OpenAI's image models start.
const OPENAI_MODELS: [&str; 3] = ["dall-e-", "gpt-image-", "chatgpt-image-"];

/// The fields that are ignored, since they cannot change a FLUX picture.
#[rustfmt::skip]
const IGNORED: &[&str] = &[
    // mold's labels and filing.
    "source_image_name", "source_fit", "id_image_name", "id_image_names", "original_prompt", "prompt_transform", "title",
    "tags", "collection", "batch_id", "batch_index", "batch_count", "placement",
    // mold's settings for other families, and for inputs that are refused below.
    "scheduler", "cfg_plus", "frames", "fps", "gif_preview", "enable_audio", "video_only", "hdr_exr_full_float",
    "extend_overlap_frames", "distill_strength_high", "distill_strength_low", "id_weight",
    "id_start_step", "cfg_start_step",
    // OpenAI's labels, and its hints to its own models.
    "user", "safety_identifier", "store", "moderation", "quality", "style", "complexity", "input_fidelity",
    "partial_images",
];

const BY_REFERENCE: &str = "Send the picture in edit_images, to a FLUX.2 model";

/// The fields that are refused unless they are null, false or empty, each with what to do instead.
#[rustfmt::skip]
const UNSUPPORTED: &[(&[&str], &str)] = &[
    (&["id_image", "id_images", "references", "markup"], BY_REFERENCE),
    (&["name", "output"], "The server stores no files, so leave it out"),
    (&["cfg_scale", "true_cfg", "true_cfg_scale"], "Send guidance, which is true guidance on Klein Base"),
    (
        &[
            "upscale_model", "mesh", "audio_file", "audio_file_path", "source_video", "source_video_path", "extend_video",
            "extend_video_path", "keyframes", "hdr_exr_dir", "pipeline", "ic_lora_control", "retake_range",
            "spatial_upscale", "temporal_upscale", "guidance_overrides", "sample_shift",
            "svg", "reasoning", "frame_count", "frame_duration_ms", "previous_request_id", "encrypted_edit_state",
        ],
        "Leave it out",
    ),
];

pub fn is_refused(field: &str) -> bool {
    UNSUPPORTED.iter().any(|(names, _)| names.contains(&field))
}

pub fn image_count(field: &str, count: u32) -> Result<u32, Failure> {
    let refusal = || Failure::invalid(format_args!("{field} {count} is out of range. Use 1 to {MAX_IMAGES}"));
    (1..=MAX_IMAGES).contains(&count).then_some(count).ok_or_else(refusal)
}

/// Takes an empty name, or that of one of OpenAI's models, to mean the default model. Many clients offer no other.
pub fn read_model_name(registry: &ModelRegistry, fields: &mut Fields) {
    let is_openais = |name: &str| OPENAI_MODELS.iter().any(|start| name.starts_with(start));
    fields.model.take_if(|name| name.is_empty() || is_openais(name) && registry.find(Some(name)).is_err());
}

pub fn fields(pairs: Pairs) -> Result<Fields, Failure> {
    let mut ours = Pairs::new();
    for (name, value) in pairs.into_iter().filter(|(name, _)| !IGNORED.contains(&&**name)) {
        let is_unset = matches!(value, Value::Null | Value::Bool(false)) || value.as_array().is_some_and(Vec::is_empty);
        match UNSUPPORTED.iter().find(|(names, _)| names.contains(&&*name)) {
            Some(_) if is_unset => {}
            Some((_, instead)) => return Err(Failure::invalid(format_args!("{name} is not supported. {instead}"))),
            // A missing seed would be the server's `--seed`, if it has one.
            None if name == "seed" && value.as_f64() == Some(-1.0) => ours.push((name, fastrand::u32(..).into())),
            None => ours.push((name, value)),
        }
    }
    Ok(Fields::new(ours)?)
}
