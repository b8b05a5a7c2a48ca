//! mold's `config.toml`. A key that is not here is for another family or another of mold's features.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::base::files;
use crate::flux::models::catalogue::Tag;
use crate::{Error, Result};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ConfigFile {
    config_version: u32,
    pub default_model: Option<String>,
    pub models_dir: Option<String>,
    pub server_port: Option<u16>,
    pub queue_size: Option<u32>,
    pub gpus: Option<toml::Value>,
    pub default_width: Option<u32>,
    pub default_height: Option<u32>,
    pub default_steps: Option<u32>,
    pub default_negative_prompt: Option<String>,
    pub embed_metadata: Option<bool>,
    pub t5_variant: Option<String>,
    pub qwen3_variant: Option<String>,
    pub expand: ExpandTable,
    /// The entries, each under its [`canonical`] name.
    pub models: BTreeMap<String, ModelEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ExpandTable {
    pub enabled: bool,
    pub backend: Option<String>,
    pub api_model: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ModelEntry {
    family: Option<String>,
    description: Option<String>,
    transformer: Option<String>,
    transformer_shards: Vec<String>,
    pub vae: Option<String>,
    pub t5_encoder: Option<String>,
    pub clip_encoder: Option<String>,
    pub t5_tokenizer: Option<String>,
    pub clip_tokenizer: Option<String>,
    pub text_encoder_files: Vec<String>,
    pub text_tokenizer: Option<String>,
    pub default_width: Option<u32>,
    pub default_height: Option<u32>,
    pub default_steps: Option<u32>,
    pub default_guidance: Option<f32>,
    pub negative_prompt: Option<String>,
    pub lora: Option<String>,
    pub lora_scale: Option<f32>,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let text = files::read_text(path)?;
        let mut config: Self = toml::from_str(&text).map_err(|error| {
            // The parser's own message quotes the line, which may hold a credential.
            let line = text[..error.span().map_or(0, |span| span.start)].split('\n').count();
            Error::file(path, format_args!("line {line}: {}", error.message().trim())).and("Correct it")
        })?;
        let entries = std::mem::take(&mut config.models).into_iter().map(|(name, mut entry)| {
            // Before version 1, `mold pull` copied each tag's description and defaults here, and mold now drops them.
            if config.config_version == 0 && entry.description.is_some() && Tag::parse(&name).is_ok() {
                (entry.default_width, entry.default_height) = (None, None);
                (entry.default_steps, entry.default_guidance, entry.negative_prompt) = (None, None, None);
            }
            (canonical(&name), entry)
        });
        config.models = entries.collect();
        Ok(config)
    }
}

impl ModelEntry {
    pub fn is_flux(&self) -> bool {
        self.family.as_ref().is_none_or(|family| family.starts_with("flux"))
    }

    pub fn transformer(&self) -> Option<PathBuf> {
        self.transformer.as_ref().or(self.transformer_shards.first()).map(|own| path(own))
    }
}

/// Returns a tag with its tier, and any other name as it is.
pub fn canonical(name: &str) -> String {
    Tag::parse(name).map_or_else(|_| name.into(), |tag| tag.to_string())
}

/// Expands a `~` at the start.
pub fn path(text: &str) -> PathBuf {
    let in_home = Path::new(text).strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| text.into())
}

/// Spells a value, or a list of them, as a flag takes it.
pub fn comma_list(value: &toml::Value) -> String {
    match value {
        toml::Value::Array(items) => Vec::from_iter(items.iter().map(comma_list)).join(","),
        toml::Value::Integer(number) => number.to_string(),
        other => other.as_str().unwrap_or(other.type_str()).into(),
    }
}
