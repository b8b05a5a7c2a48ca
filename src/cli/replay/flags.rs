//! Turns a record into the flags that the command line lacks, so that they are checked as typed ones are.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use clap::parser::ValueSource;

use super::search::Search;
use crate::cli::record::{self, Record};
use crate::engine::resolve::{ModelFiles, Source};
use crate::flux::models::catalogue::Tag;
use crate::flux::models::demo;
use crate::io::file_names::has_weights_extension;
use crate::store::Store;
use crate::{Request, Result};

/// The flags that an image decides, whether or not it records a value for them.
const RECORDED: &str = "model width height steps sigmas shift guidance negative_prompt no_negative fast precision \
    step_cache dev_padding seed image strength mask mask_marks paste_back outpaint reference reference_size lora \
    lora_scale partial_lora control control_preprocess control_model control_scale control_start control_end \
    control_mode redux redux_scale expand no_expand boxes attn conv kind transformer";

/// Each part's name in a record, the flag for its file, and any flag for its variant.
pub const PARTS: [(&str, &str, Option<&str>); 11] = [
    ("transformer", "transformer", None),
    ("text_encoder", "text_encoder", Some("qwen3_variant")),
    ("t5", "t5", Some("t5_variant")),
    ("clip", "clip", None),
    ("vae", "vae", None),
    ("tokenizer", "tokenizer", None),
    ("t5_tokenizer", "t5_tokenizer", None),
    ("clip_tokenizer", "clip_tokenizer", None),
    ("redux", "redux_model", None),
    ("redux_encoder", "redux_encoder", None),
    ("embedders", "embedders", None),
];

pub fn is_typed(matches: &ArgMatches, id: &str) -> bool {
    matches.value_source(id) == Some(ValueSource::CommandLine)
}

/// Returns the flags that neither a variable nor mold's config may set.
pub fn decided(keeps_model: bool) -> Vec<&'static str> {
    let parts = PARTS.into_iter().flat_map(|(_, flag, variant)| [flag].into_iter().chain(variant));
    RECORDED.split_whitespace().chain(parts.filter(|_| keeps_model)).collect()
}

pub fn long(id: &str) -> String {
    format!("--{}", id.replace('_', "-"))
}

pub struct Flags<'a> {
    pub record: &'a Record,
    pub search: Search<'a>,
    pub store: Store<'a>,
    /// The command line as it was typed.
    pub typed: &'a ArgMatches,
    pub is_remote: bool,
    pub words: Vec<OsString>,
}

impl Flags<'_> {
    fn is_typed(&self, id: &str) -> bool {
        is_typed(self.typed, id)
    }

    fn push(&mut self, id: &str, value: impl AsRef<OsStr>) {
        self.words.push(OsString::from_iter([long(id).as_ref(), "=".as_ref(), value.as_ref()]));
    }

    fn set(&mut self, id: &str, value: Option<impl ToString>) {
        if let Some(value) = value.filter(|_| !self.is_typed(id)) {
            self.push(id, value.to_string());
        }
    }

    fn switch(&mut self, id: &str, is_on: bool) {
        self.words.extend((is_on && !self.is_typed(id)).then(|| long(id).into()));
    }

    pub fn add_numbers(&mut self) {
        let record = self.record;
        self.set("seed", Some(record.seed));
        self.set("width", (!record.size_from_picture).then_some(record.width));
        self.set("height", (!record.size_from_picture).then_some(record.height));
        self.set("guidance", Some(record.guidance));
        self.set("steps", (!self.is_typed("sigmas")).then_some(record.steps));
        let keeps_steps = !self.is_typed("steps") || self.typed.get_one("steps") == Some(&record.steps);
        self.set("sigmas", (keeps_steps && !record.sigmas.is_empty()).then(|| comma_list(&record.sigmas)));
        self.set("shift", record.shift);
        self.set("step_cache", record.step_cache);
        self.set("dev_padding", record.dev_padding.as_ref());
        self.set("precision", record.precision.as_ref());
        self.set("conv", record.conv.as_ref());
        // `--fast` would overrule a typed `exact` or `flash`.
        let is_fast = record.fast && !self.is_typed("precision") && !self.is_typed("attn");
        self.switch("fast", is_fast);
        // A server must have been started with this value, unless it may choose one for the request.
        let is_chosen = self.is_remote && (is_fast || self.is_typed("fast"));
        self.set("attn", (!is_chosen).then(|| record.attention.as_deref().unwrap_or("flash")));
    }

    pub fn add_pictures(&mut self) -> Result<()> {
        let record = self.record;
        // Some models read `--image` as a reference, and none takes both.
        if !self.is_typed("image") {
            self.pictures("reference", &record.references)?;
        }
        self.set("reference_size", record.reference_size.as_ref());
        if !self.is_typed("reference") {
            self.pictures("image", &record.source_image)?;
            if let Some(name) = record.mask.as_ref().filter(|_| !self.is_typed("mask"))
                && record.mask == record.source_image
            {
                return Err(self.search.unusable(name, "--mask", "is the name of both its source and its mask"));
            }
            self.pictures("mask", &record.mask)?;
            self.set("strength", record.strength);
            self.set("mask_marks", record.mask_marks.as_ref());
            self.set("paste_back", record.paste_back.map(u8::from));
            self.set("outpaint", record.outpaint.map(|sides| comma_list(&sides)));
        }
        self.pictures("control", record.controls.iter().map(|control| &control.name))?;
        self.pictures("redux", record.redux.iter().map(|redux| &redux.name))
    }

    fn pictures<'n>(&mut self, id: &str, names: impl IntoIterator<Item = &'n String>) -> Result<()> {
        for name in self.wanted(id, names)? {
            let path = self.search.picture(name, &long(id))?;
            log::info!("{}: {}", long(id), path.display());
            self.push(id, path);
        }
        Ok(())
    }

    /// Returns the names to find for a flag. There are none if it is typed.
    fn wanted<'n>(&self, id: &str, names: impl IntoIterator<Item = &'n String>) -> Result<Vec<&'n String>> {
        let names = Vec::from_iter(names.into_iter().filter(|_| !self.is_typed(id)));
        match (1..names.len()).find(|&index| names[..index].contains(&names[index])) {
            Some(index) => Err(self.search.unusable(names[index], &long(id), "it names twice, perhaps for two files")),
            None => Ok(names),
        }
    }

    pub fn add_loras(&mut self) -> Result<()> {
        let record = self.record;
        for name in self.wanted("lora", record.loras.iter().map(|lora| &lora.name))? {
            let path = self.weights(name, "--lora")?;
            log::info!("--lora: {}", path.as_deref().unwrap_or(name.as_ref()).display());
            self.push("lora", path.unwrap_or(name.into()));
        }
        self.switch("partial_lora", record.partial_lora);
        Ok(())
    }

    /// Returns `None` for weights that are not here, and that the server may have.
    fn weights(&self, name: &str, flag: &str) -> Result<Option<PathBuf>> {
        match self.search.weights(name, flag)? {
            None if !self.is_remote => Err(self.search.missing_weights(name, flag)),
            found => Ok(found),
        }
    }

    /// Adds the recorded model, and returns it as `--model` has it.
    pub fn add_model(&mut self) -> Result<String> {
        let name = &self.record.model;
        let is_listed =
            || matches!(self.store.listed_model(name), Ok(Some(own)) if own == *name || !has_weights_extension(name));
        let model = match Tag::parse(name) {
            Err(_) if name != demo::NAME && is_listed() => self.store.listed_model(name)?.unwrap_or_default(),
            // A server may list its model with a folder. Such a name must not lead to a file here.
            Err(_) if self.is_remote && name.contains('/') && !Path::new(name).exists() => name.clone(),
            _ => self.model(name, "--model")?,
        };
        self.push("model", &model);
        Ok(model)
    }

    /// Returns a model or a ControlNet as `flag` would give it.
    pub fn model(&self, name: &str, flag: &str) -> Result<String> {
        // A tag is recorded with its tier, so its other spellings are the names of files.
        if name == demo::NAME || Tag::all().any(|tag| tag.to_string() == name) {
            return Ok(name.into());
        }
        let path = self.weights(name, flag)?.unwrap_or(Path::new(".").join(name));
        log::info!("{flag}: {}", path.display());
        Ok(path.to_string_lossy().into_owned())
    }

    /// Gives the model its recorded parts. Returns the name that each part must have, unless the user has chosen it.
    pub fn add_parts(&mut self, model: &str) -> Result<BTreeMap<String, Option<String>>> {
        let (record, mut expected) = (self.record, BTreeMap::new());
        if let Some(part) = record.replaced.keys().find(|part| PARTS.iter().all(|known| known.0 != *part)) {
            return Err(record::damaged(self.search.image, format_args!("no model has a part {part:?}")));
        }
        let picked = open(&Request::new(model, ""), self.store).map(|files| files.replaced).unwrap_or_default();
        for (part, id, variant_id) in PARTS {
            if self.is_typed(id) || variant_id.is_some_and(|id| self.is_typed(id)) {
                continue;
            }
            let name = record.replaced.get(part);
            expected.insert(part.into(), name.cloned());
            // Only its operator chooses a server's parts.
            let Some(name) = name.filter(|_| !self.is_remote) else { continue };
            // ComfyUI keeps its tokenizers outside the folders that are searched, and the engine finds them again.
            if part.ends_with("tokenizer") && picked.iter().any(|(own, path)| *own == part && path.ends_with(name)) {
                continue;
            }
            match (self.search.weights(name, &long(id)), variant_id.zip(variant_with(name))) {
                (Ok(Some(path)), _) => self.push(id, path),
                (_, Some((id, variant))) => self.push(id, variant),
                // The engine looks for an installed one.
                _ if part == "embedders" => {}
                (Ok(None), _) => return Err(self.search.missing_weights(name, &long(id))),
                (Err(error), _) => return Err(error),
            }
        }
        Ok(expected)
    }
}

/// Returns a request's files. Any fault in them is reported when they are opened for the render.
pub fn open<'a>(request: &Request, store: Store<'a>) -> Option<ModelFiles<'a>> {
    ModelFiles::new(Source::find(&request.model, &store).ok()?, request, store).ok()
}

/// Returns the published variant of an encoder whose file has this name.
fn variant_with(name: &str) -> Option<&'static str> {
    let has_name = |path: &Path| path.file_name().is_some_and(|own| own == name);
    let variant = Tag::all().flat_map(Tag::variants).find(|variant| has_name(&variant.component.files[0].path));
    variant.map(|variant| &*variant.name)
}

fn comma_list(values: &[impl ToString]) -> String {
    Vec::from_iter(values.iter().map(ToString::to_string)).join(",")
}
