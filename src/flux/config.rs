//! Settings that tensor shapes cannot tell, from the `config.json` beside a checkpoint. A mold install has none, so
//! each has the published value as its default.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::catalogue::Part;
use crate::io::Checkpoint;
use crate::{Error, Result, files};

/// The longest prompt of any model.
const MAX_TEXT_TOKENS: usize = 512;

/// A network as a loader takes it.
pub struct Stored {
    pub file: Checkpoint,
    pub config: Config,
}

impl Stored {
    /// A folder's config describes a file only if the file is named as diffusers and transformers name theirs, and
    /// the config is for this kind of network.
    pub fn new(file: Checkpoint, part: Part) -> Result<Self> {
        let name = file.path().file_name().unwrap_or_default().to_string_lossy();
        let described = ["diffusion_pytorch_model", "model.", "model-0"].iter().any(|start| name.starts_with(start));
        let config = described.then(|| Config::open(file.path().with_file_name("config.json"))).transpose()?;
        let (key, kinds): (_, &[&str]) = match part {
            Part::Transformer => ("_class_name", &["FluxTransformer2DModel", "Flux2Transformer2DModel"]),
            Part::Vae => ("_class_name", &["AutoencoderKL", "AutoencoderKLFlux2"]),
            Part::T5 => ("model_type", &["t5"]),
            Part::Clip => ("model_type", &["clip", "clip_text_model"]),
            _ => ("model_type", &["qwen3", "mistral3", "mistral", "llama"]),
        };
        let mut config = config.filter(|config| kinds.iter().any(|kind| config.json[key] == *kind)).unwrap_or_default();
        // A model that also sees pictures describes its text part separately.
        if config.json["text_config"].is_object() {
            config.json = config.json["text_config"].take();
        }
        Ok(Self { file, config })
    }

    /// How many `layers` there must be. Without a config, only the `published` count shows that the last is lost.
    pub fn count(&self, layers: &str, key: &str, published: Option<usize>) -> Result<usize> {
        self.file.require_all_shards()?;
        let found = self.file.count(layers).max(1);
        self.config.confirm(key, found)?;
        Ok(if self.config.get::<usize>(key)?.is_some() { found } else { found.max(published.unwrap_or(0)) })
    }
}

/// What a diffusers folder says of its pipeline as a whole.
#[derive(Clone, Copy, Default)]
pub struct PipelineIndex {
    /// The length that prompts are cut and padded to. The key, `_text_tokens`, is ours, and diffusers ignores it.
    pub text_tokens: Option<usize>,
    /// For a Klein pipeline, whether it is Base. No tensor tells.
    pub is_base: Option<bool>,
}

impl PipelineIndex {
    pub const FILE: &str = "model_index.json";

    pub fn of(folder: &Path) -> Result<Self> {
        Self::new(&Config::open(folder.join(Self::FILE))?)
    }

    pub fn new(index: &Config) -> Result<Self> {
        let is_base = (index.json["_class_name"] == "Flux2KleinPipeline").then(|| index.json["is_distilled"] != true);
        match index.get("_text_tokens")? {
            text_tokens @ (None | Some(1..=MAX_TEXT_TOKENS)) => Ok(Self { text_tokens, is_base }),
            _ => Err(index.error("_text_tokens", format_args!("it must be from 1 to {MAX_TEXT_TOKENS}"))),
        }
    }
}

/// The default has no settings.
#[derive(Default)]
pub struct Config {
    path: PathBuf,
    json: Value,
}

impl Config {
    /// A file that is absent has no settings.
    fn open(path: PathBuf) -> Result<Self> {
        if path.exists() { Ok(Self { json: files::read_json(&path)?, path }) } else { Ok(Self::default()) }
    }

    pub fn parse(path: PathBuf, text: &str) -> Result<Self> {
        Ok(Self { json: files::parse_json(&path, text)?, path })
    }

    /// `key` may be nested, as `outer/inner`.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.json.pointer(&format!("/{key}")).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|error| self.error(key, error))
    }

    pub fn positive(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            Some(value) if !(value.is_normal() && value > 0.0) => Err(self.error(key, "it must be a positive number")),
            value => Ok(value),
        }
    }

    /// Refuses a config that contradicts the weights, which is how a missing last block shows.
    pub fn confirm(&self, key: &str, found: usize) -> Result<()> {
        match self.get::<usize>(key)? {
            Some(stated) if stated != found => {
                Err(self.error(key, format_args!("it is {stated}, but the weights beside it need {found}")))
            }
            _ => Ok(()),
        }
    }

    pub fn error(&self, key: &str, cause: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format_args!("cannot use {key}: {cause}"))
    }
}
