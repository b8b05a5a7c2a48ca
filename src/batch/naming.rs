//! The seeds and the file names that jobs do not choose themselves. Resuming needs all of this to stay as it is.

use std::path::{Component, Path, PathBuf};

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::engine::resolve::ResolvedRequest;
use crate::flux::models::catalogue::Tag;
use crate::json::{self, Fields, ImageSpec};
use crate::{Error, Picture, Result};

/// An image's identity. Paths stay as written, so a folder can move. A new setting may count only where it is used.
pub struct Identity {
    /// The model and its adapters.
    pub weights: String,
    /// All that decides the file, apart from the seed.
    pub asked: String,
}

impl Identity {
    pub fn new(model: &str, fields: &Fields, spec: &ImageSpec, job: &ResolvedRequest) -> Self {
        let (request, set, [width, height]) = (&spec.request, &job.parameters, job.nominal_size);
        let plain = |path: &Path| {
            PathBuf::from_iter(path.components().filter(|part| *part != Component::CurDir)).display().to_string()
        };
        let model = if Tag::parse(model).is_ok() { set.model.clone() } else { plain(model.as_ref()) };
        let mut paths = Vec::from_iter(fields.loras.iter().flatten().map(|lora| plain(lora.path.as_ref())));
        paths.extend(request.loras.iter().skip(paths.len()).map(|lora| plain(&lora.path)));
        let weights = json!([model, set.precision, paths, Vec::from_iter(set.loras.iter().map(|lora| lora.scale))]);
        let digests =
            |all: &[Picture]| Vec::from_iter(all.iter().map(|one| format!("{:x}", Sha256::digest(one.bytes()))));
        let pictures = [&request.images, &request.references, request.mask.as_slice()].map(digests);
        let text = json!([set.prompt, set.negative_prompt, set.dev_padding]);
        let numbers = json!([width, height, set.steps, set.guidance, set.strength, set.step_cache]);
        let (format, has_metadata) = (spec.encoding.format.name(), spec.encoding.has_metadata);
        let mut asked = json!([weights, set.replaced, text, numbers, pictures, format, has_metadata]).to_string();
        if set.mask_marks.is_some() || set.paste_back.is_some() {
            asked += &json!([set.mask_marks, set.paste_back]).to_string();
        }
        if set.fast || set.attention.is_some() {
            asked += &json!([set.fast, set.attention]).to_string();
        }
        let steering = request.controls.iter().map(|it| &it.picture).chain(request.redux.iter().map(|it| &it.picture));
        let controls = Vec::from_iter(
            set.controls.iter().map(|it| (&it.model, it.preprocess, it.scale, it.start, it.end, it.mode)),
        );
        let further = json!({
            "kind": set.kind, "sigmas": set.sigmas, "shift": set.shift, "outpaint": set.outpaint,
            "reference_size": set.reference_size, "pictures": digests(&Vec::from_iter(steering.cloned())),
            "controls": controls, "redux": Vec::from_iter(set.redux.iter().map(|it| it.scale)),
        });
        for (name, value) in
            further.as_object().into_iter().flatten().filter(|(_, it)| !it.is_null() && **it != json!([]))
        {
            asked += &format!("{name}{value}");
        }
        // The answer does not count, nor who gives it, so that a batch resumes without asking again.
        if job.question.is_some() {
            asked += "expand";
        }
        Self { weights: weights.to_string(), asked }
    }

    pub fn digest(&self, seed: u64) -> String {
        short_digest(format!("{}{seed}", self.asked))
    }
}

pub fn short_digest(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))[..16].to_owned()
}

/// Derives a seed from a prompt and a name. It has 32 bits, since torch reads no more.
pub fn seed_of(prompt: &str, name: &str) -> u64 {
    let digest = Sha256::new_with_prefix(prompt).chain_update(name).finalize();
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]).into()
}

/// Returns the first words of a prompt, in letters and digits that any file system takes.
pub fn slug(prompt: &str) -> String {
    let words = prompt.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).take(6);
    let slug = String::from_iter(Vec::from_iter(words).join("-").to_lowercase().chars().take(40));
    if slug.is_empty() { "image".into() } else { slug.trim_end_matches('-').into() }
}

pub fn split_extension(name: &str) -> Option<(&str, &str)> {
    name.rsplit_once('.').filter(|(_, extension)| json::image_format(extension).is_ok())
}

pub fn stem_of(name: &str) -> Result<&str> {
    let stem = split_extension(name).map_or(name, |(stem, _)| stem);
    if [".gif", ".bmp", ".tif", ".tiff", ".avif"].iter().any(|end| stem.to_lowercase().ends_with(end)) {
        return Err(Error::request(format!(
            "`name` is {name:?}, but that format is not supported. Use .png, .jpg or .webp"
        )));
    }
    let is_odd = |c: char| c.is_control() || c == '/' || c == '\\';
    if stem.is_empty() || stem.len() > 200 || stem.starts_with('.') || stem.contains(is_odd) {
        let rule = "Use a file name of up to 200 bytes, with no folder and no leading dot";
        return Err(Error::request(format_args!("`name` cannot be {name:?}. {rule}")));
    }
    Ok(stem)
}
