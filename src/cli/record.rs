//! The parameters that an image records, read back. Anyone may have written them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::api::{A1111_KEY, METADATA_FORMAT, METADATA_KEY, METADATA_REVISION, MOLD_KEY};
use crate::base::files;
use crate::io::metadata::Metadata;
use crate::{Error, Kind, Picture, Result};

/// No model takes nearly so many pictures, adapters or parts.
const MAX_NAMES: usize = 64;
const COMFY_KEY: &str = "prompt";

/// The fields of [`Parameters`](crate::Parameters). One that is not known here could change the picture, so it is refused.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    format: u32,
    pub revision: Option<u32>,
    version: String,
    pub prompt: String,
    pub original_prompt: Option<String>,
    pub negative_prompt: Option<String>,
    pub model: String,
    pub kind: Option<Kind>,
    #[serde(default)]
    pub replaced: BTreeMap<String, String>,
    pub seed: u64,
    pub width: u32,
    pub height: u32,
    #[serde(default)]
    pub size_from_picture: bool,
    pub steps: u32,
    #[serde(default)]
    pub sigmas: Vec<f64>,
    pub shift: Option<f64>,
    pub guidance: f32,
    pub source_image: Option<String>,
    pub strength: Option<f64>,
    pub mask: Option<String>,
    pub mask_marks: Option<String>,
    pub paste_back: Option<bool>,
    pub outpaint: Option<[u32; 4]>,
    #[serde(default)]
    pub references: Vec<String>,
    pub reference_size: Option<String>,
    #[serde(default)]
    pub controls: Vec<RecordedControl>,
    #[serde(default)]
    pub redux: Vec<ScaledFile>,
    #[serde(default)]
    pub loras: Vec<ScaledFile>,
    #[serde(default)]
    pub partial_lora: bool,
    pub precision: Option<String>,
    #[serde(default)]
    pub fast: bool,
    pub step_cache: Option<f32>,
    pub dev_padding: Option<String>,
    pub vae_tile: Option<[u32; 2]>,
    pub attention: Option<String>,
    pub conv: Option<String>,
    #[serde(default)]
    tensor_cores: BTreeMap<String, String>,
    device: String,
    text_encoder_device: String,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RecordedControl {
    pub name: String,
    pub preprocess: String,
    pub model: Option<String>,
    pub scale: f32,
    pub start: f64,
    pub end: f64,
    pub mode: Option<usize>,
}

/// An adapter or a Redux picture.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ScaledFile {
    pub name: String,
    pub scale: f32,
}

impl Record {
    /// Returns an image's record, and the same as plain JSON.
    pub fn read(image: &Picture) -> Result<(Self, Map<String, Value>)> {
        let json = json_of(image)?;
        files::check_json_size(&json).map_err(|cause| image.error(cause))?;
        // Another program may have added a comment to a JPEG after ours.
        let fields = Map::deserialize(&mut serde_json::Deserializer::from_slice(&json));
        let fields = fields.map_err(|error| damaged(image, error))?;
        for (field, known) in [("format", METADATA_FORMAT), ("revision", METADATA_REVISION)] {
            if let Some(newer) = fields.get(field).and_then(Value::as_u64).filter(|&number| number > known.into()) {
                let cause = format!("records its settings in {field} {newer}, and this fluxcore reads up to {known}");
                return Err(image.error(cause).and("Use a newer fluxcore"));
            }
        }
        let record: Self = serde_path_to_error::deserialize(&fields).map_err(|error| {
            if !error.inner().to_string().starts_with("unknown field") {
                return damaged(image, error);
            }
            let cause = format!("records {}, a setting that this fluxcore does not know", error.path());
            image.error(cause).and("Use a newer fluxcore")
        })?;
        let Self { replaced, references, controls, redux, loras, .. } = &record;
        if replaced.len() + references.len() + controls.len() + redux.len() + loras.len() > MAX_NAMES {
            return Err(damaged(image, format_args!("they name more than {MAX_NAMES} files")));
        }
        Ok((record, fields))
    }

    /// Returns whether both ask for the same picture, wherever and by whichever version they were rendered.
    pub fn is_same_request(&self, other: &Self) -> bool {
        let request = |record: &Self| Self {
            revision: None,
            version: String::new(),
            width: if record.size_from_picture { 0 } else { record.width },
            height: if record.size_from_picture { 0 } else { record.height },
            vae_tile: None,
            conv: None,
            tensor_cores: BTreeMap::new(),
            device: String::new(),
            text_encoder_device: String::new(),
            ..record.clone()
        };
        request(self) == request(other)
    }

    /// Describes all that decides its rounding.
    pub fn hardware(&self) -> String {
        let mut text = self.device.clone();
        text.extend((self.text_encoder_device != text).then(|| format!(", with text on {}", self.text_encoder_device)));
        text.extend(self.tensor_cores.iter().map(|(work, instruction)| format!(", {work} by {instruction}")));
        text.extend(self.vae_tile.map(|[width, height]| format!(", in tiles of {width}x{height}")));
        text
    }
}

pub fn damaged(image: &Picture, cause: impl std::fmt::Display) -> Error {
    image.error(format_args!("its recorded settings are damaged: {cause}")).and("Use the file as fluxcore wrote it")
}

fn json_of(image: &Picture) -> Result<Vec<u8>> {
    let found = Metadata::read(image, &[METADATA_KEY, MOLD_KEY, A1111_KEY, COMFY_KEY]);
    let Metadata { mut texts, comments, user_comment } = found.map_err(|cause| damaged(image, cause))?;
    let first = comments.iter().position(|comment| comment.starts_with(br#"{"format":"#));
    if let Some(json) = texts.remove(METADATA_KEY).map(String::into_bytes).or(first.map(|at| comments[at..].concat())) {
        return Ok(json);
    }
    // That comment is often in UTF-16.
    let user_comment = String::from_utf8_lossy(&user_comment).replace('\0', "");
    let tool = match () {
        _ if texts.contains_key(MOLD_KEY) || comments.iter().any(|it| it.starts_with(MOLD_KEY.as_bytes())) => "mold",
        _ if texts.contains_key(A1111_KEY) || user_comment.contains("Steps: ") => "A1111",
        _ if texts.contains_key(COMFY_KEY) => "ComfyUI",
        _ => {
            let cause = "records no settings: fluxcore did not make it, its metadata was off, or an editor removed it";
            return Err(image.error(cause).and("Use the file as fluxcore wrote it, or give this one with --image"));
        }
    };
    Err(image
        .error(format_args!("has {tool}'s metadata, and not fluxcore's, which alone says all that a render needs"))
        .and("Give its prompt and settings to `fluxcore run` yourself"))
}
