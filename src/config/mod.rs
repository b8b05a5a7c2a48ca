//! The settings that a user has stored with mold, as far as they apply to FLUX. docs/reference/variables.md lists them.
//!
//! mold keeps paths in `config.toml`. It moves the other settings from there into `mold.db`, which then wins.

mod database;
mod file;

use std::path::{Path, PathBuf};

use self::file::{ConfigFile, ModelEntry};
use crate::api::Preferences;
use crate::flux::models::catalogue::Tag;
use crate::flux::models::{Part, demo};
use crate::store::{Store, Variants};
use crate::{Lora, Request, Result};

/// mold writes its own fallbacks into each config, where they are nobody's choice.
const MOLDS_SIDE: u32 = 768;
const MOLDS_STEPS: u32 = 4;
const MOLDS_MODELS_DIR: &str = "~/.mold/models";

#[derive(Default)]
pub struct MoldConfig(ConfigFile);

impl MoldConfig {
    /// Reads whichever of the two files exist. `profile` replaces the one that the database has as active.
    pub fn read(file: &Path, database: Option<&Path>, profile: Option<&str>) -> Result<Self> {
        let mut config = ConfigFile::read(file)?;
        database.filter(|path| path.exists()).map(|path| database::overlay(path, profile, &mut config)).transpose()?;
        Ok(Self(config))
    }

    /// Returns the default model, unless it is of another family.
    pub fn default_model(&self) -> Option<&str> {
        let is_ours = |name: &&str| Tag::parse(name).is_ok() || *name == demo::NAME || self.defines(name);
        self.0.default_model.as_deref().filter(is_ours)
    }

    /// Returns whether a name stands for a FLUX transformer of the user's own.
    pub fn defines(&self, name: &str) -> bool {
        self.0.models.get(name).is_some_and(|entry| entry.is_flux() && entry.transformer().is_some())
    }

    pub fn models_dir(&self) -> Option<PathBuf> {
        self.0.models_dir.as_deref().filter(|folder| *folder != MOLDS_MODELS_DIR).map(file::path)
    }

    /// Returns every file that it names for any model.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        self.0.models.values().flat_map(|entry| {
            let ModelEntry {
                vae, t5_encoder, clip_encoder, t5_tokenizer, clip_tokenizer, text_tokenizer, lora, ..
            } = entry;
            let parts = [vae, t5_encoder, clip_encoder, t5_tokenizer, clip_tokenizer, text_tokenizer, lora];
            let parts = parts.into_iter().flatten().chain(entry.text_encoder_files.first());
            parts.map(|path| file::path(path)).chain(entry.transformer())
        })
    }

    pub fn embeds_metadata(&self) -> bool {
        self.0.embed_metadata != Some(false)
    }

    /// Returns the value that the config gives a flag.
    pub fn flag(&self, flag: &str) -> Option<String> {
        let ConfigFile { server_port, queue_size, t5_variant, qwen3_variant, gpus, expand, .. } = &self.0;
        let endpoint = expand.backend.as_ref().filter(|backend| *backend != "local");
        let value = match flag {
            "port" => server_port.map(|port| port.to_string()),
            "queue-size" => queue_size.map(|size| size.to_string()),
            "t5-variant" => t5_variant.clone(),
            "qwen3-variant" => qwen3_variant.clone(),
            "gpus" => gpus.as_ref().map(file::comma_list),
            "expand-url" => endpoint.cloned(),
            "expand-model" => endpoint.and(expand.api_model.clone()),
            _ => None,
        };
        value.filter(|value| !value.is_empty())
    }

    /// Returns whether `run` is to expand its prompt.
    pub fn expands(&self) -> bool {
        self.0.expand.enabled
    }

    /// Gives a request the files that the config names for its model, and returns whether there are any.
    ///
    /// As in mold, a tag that is installed uses its own files.
    pub(crate) fn locate(&self, request: &mut Request, store: Store) -> bool {
        let Some(entry) = self.entry(&request.model) else { return false };
        let Some(transformer) = entry.transformer() else { return false };
        match Tag::parse(&request.model) {
            Ok(tag) => {
                let own = store.components(tag, &Variants::default()).unwrap_or_default();
                if !transformer.exists() || own.first().is_some_and(|(_, files)| store.locate(files).is_some()) {
                    return false;
                }
                request.transformer.get_or_insert(transformer);
            }
            Err(_) if self.defines(&request.model) => request.model = transformer.to_string_lossy().into_owned(),
            Err(_) => return false,
        }
        let variants = Variants::of(request);
        let encoder = entry.text_encoder_files.first().filter(|_| !variants.chooses(Part::TextEncoder));
        let t5 = entry.t5_encoder.as_ref().filter(|_| !variants.chooses(Part::T5));
        for (own, configured) in [
            (&mut request.vae, entry.vae.as_ref()),
            (&mut request.t5, t5),
            (&mut request.clip, entry.clip_encoder.as_ref()),
            (&mut request.t5_tokenizer, entry.t5_tokenizer.as_ref()),
            (&mut request.clip_tokenizer, entry.clip_tokenizer.as_ref()),
            (&mut request.text_encoder, encoder),
            (&mut request.tokenizer, entry.text_tokenizer.as_ref()),
        ] {
            *own = own.take().or(configured.map(|path| file::path(path)));
        }
        true
    }

    /// Gives a request the defaults that the config has for its model, and its LoRA if the request has none.
    pub fn prefer(&self, request: &mut Request) {
        let (all, none) = (&self.0, ModelEntry::default());
        let entry = self.entry(&request.model).unwrap_or(&none);
        let size = [all.default_width, all.default_height];
        let [width, height] = if size == [Some(MOLDS_SIDE); 2] { [None; 2] } else { size };
        // One count of steps cannot suit both schnell and dev, so mold keeps each tag's own.
        let steps = all.default_steps.filter(|&steps| steps != MOLDS_STEPS && Tag::parse(&request.model).is_err());
        request.preferences = Preferences {
            width: entry.default_width.or(width),
            height: entry.default_height.or(height),
            steps: entry.default_steps.or(steps),
            guidance: entry.default_guidance,
            negative_prompt: entry.negative_prompt.clone().or(all.default_negative_prompt.clone()),
        };
        if let Some(lora) = entry.lora.as_ref().filter(|lora| !lora.is_empty() && request.loras.is_empty()) {
            request.loras.push(Lora::with_scale_if_given(file::path(lora), entry.lora_scale));
        }
    }

    /// Finds a model's entry by any spelling of its tag, by its name, or by the transformer that its name stood for.
    fn entry(&self, model: &str) -> Option<&ModelEntry> {
        let is_located = |name: &str, entry: &ModelEntry| {
            Tag::parse(name).is_err() && entry.is_flux() && entry.transformer().is_some_and(|own| own == *model)
        };
        let located = || self.0.models.iter().find(|(name, entry)| is_located(name, entry)).map(|(_, entry)| entry);
        self.0.models.get(&file::canonical(model)).or_else(located)
    }
}
