//! ComfyUI's JSON that describes a quantised layer. It is a tensor of the layer, or is listed in the file's metadata.

use serde::Deserialize;
use serde_json::Value;

use super::header::DESCRIPTION;
use super::{Checkpoint, OTHER_FILE};
use crate::Result;

/// The key in a file's metadata that describes all its layers.
const DESCRIPTIONS: &str = "_quantization_metadata";
const FORMATS: [&str; 6] = ["float8_e4m3fn", "float8_e5m2", "nvfp4", "mxfp8", "int8_tensorwise", "convrot_w4a4"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Description {
    pub format: Option<String>,
    pub convrot: bool,
    pub convrot_groupsize: Option<usize>,
    /// Whether the layer's input must not be quantised.
    pub full_precision_matrix_mult: bool,
}

impl Checkpoint {
    /// Returns the first format that the file names for a layer, and that we do not know.
    pub fn unsupported_format(&self) -> Option<String> {
        let layers = self.listing().filter_map(|(name, ..)| name.strip_suffix(".weight"));
        layers.filter_map(|layer| self.description(layer).ok()??.format).find(|format| !FORMATS.contains(&&**format))
    }

    pub(super) fn description(&self, layer: &str) -> Result<Option<Description>> {
        let name = format!("{layer}.{DESCRIPTION}");
        let damaged = |cause: &dyn std::fmt::Display| self.tensor_error(&name, cause).and(OTHER_FILE);
        let own = self
            .has(&name)
            .then(|| serde_json::from_slice(&self.entry(&name)?.bytes).map_err(|_| damaged(&"is not JSON")));
        // The list may name a layer with the wrapper of an all-in-one file, or with only a part of that.
        let whole = format!("{}{layer}", self.prefix);
        let starts = self.prefix.match_indices('.').map(|(dot, _)| dot + 1);
        let listed = || [0].into_iter().chain(starts).find_map(|start| self.listed().get(&whole[start..])).cloned();
        let json = match own.transpose()?.or_else(listed) {
            None => return Ok(None),
            Some(Value::String(format)) => {
                return Ok(Some(Description { format: Some(format), ..Description::default() }));
            }
            Some(Value::Object(mut fields)) => {
                // Some writers nest a format's settings.
                let nested = fields.remove("params").and_then(|params| params.as_object().cloned());
                nested.into_iter().flatten().for_each(|(key, value)| _ = fields.entry(key).or_insert(value));
                Value::Object(fields)
            }
            Some(other) => other,
        };
        serde_json::from_value(json).map_err(|error| damaged(&format_args!("does not describe a layer: {error}")))
    }

    /// Whether the file describes any layer, or tries to.
    pub(super) fn has_descriptions(&self) -> bool {
        self.metadata(DESCRIPTIONS).is_some() || self.listing().any(|(name, ..)| name.ends_with(DESCRIPTION))
    }

    fn listed(&self) -> &Value {
        let parse = || serde_json::from_str::<Value>(self.metadata(DESCRIPTIONS)?.as_str()?).ok();
        &self.listed.get_or_init(|| parse().unwrap_or_default())["layers"]
    }
}
