//! `run --from`: the request that an image records comes after typed flags, and before variables and mold's config.

mod flags;
mod released;
mod search;

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::builder::Resettable;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, FromArgMatches, ValueEnum};

use self::flags::{Flags, PARTS, is_typed};
use self::search::Search;
use super::args::RunArgs;
use super::commands::command;
use super::original::Original;
use super::record::{self, Record, RecordedControl};
use super::{config, model_word, picture_arg, variables};
use crate::api::lora_tags::first_tag;
use crate::engine::resolve::settings::check_prompt;
use crate::engine::resolve::{ModelFiles, Source};
use crate::remote::Client;
use crate::store::Store;
use crate::{Error, Kind, Options, Picture, Preprocess, Request, Result};

pub struct Replay {
    /// The command line, with the image's settings added to it.
    pub matches: ArgMatches,
    /// The command line as it was typed.
    typed: ArgMatches,
    original: Original,
    has_prompt: bool,
    has_model: bool,
    keeps_model: bool,
    is_remote: bool,
    /// The ControlNet of each recorded control, as it was found.
    controlnets: Vec<Option<String>>,
    parts: BTreeMap<String, Option<String>>,
}

impl Replay {
    /// Reads the image at `path`, and adds its settings to `args`.
    pub fn new(path: &Path, args: &mut RunArgs, typed: &ArgMatches, server: Option<&Client>) -> Result<Self> {
        let is_remote = server.is_some();
        if picture_arg::is_stdin(path) && args.render.edit.piped() > 0 {
            return Err(Error::request("only one picture can be read from stdin. Name a file for the others"));
        }
        let image = picture_arg::read(path, "--from")?;
        let (mut record, _) = Record::read(&image)?;
        released::translate(&mut record);
        let original = Original { image, record };
        released::check_mask(&original, typed)?;
        let Original { image, record } = &original;

        let (model, prompt) = model_word::split(
            &args.words,
            args.model.as_deref().filter(|_| is_typed(typed, "model")),
            &args.render,
            server,
        )?;
        let (has_model, has_prompt) = (model.is_some(), !prompt.is_empty());
        let folders = args.render.folders();
        let store = Store::new(&folders);
        let is_recorded = |source: Source| source.name() == record.model;
        let keeps_model = model.is_none_or(|model| {
            Source::find(model, &store).is_ok_and(is_recorded) || Source::new(model).is_ok_and(is_recorded)
        });
        if !has_prompt {
            // A tag in it must not be taken for an adapter.
            check_prompt("its prompt".into(), &record.prompt)
                .map_err(|error| image.error(error.to_string()).and("Type the new prompt beside --from"))?;
        }

        let libraries = [folders.models_dir.clone()].into_iter().chain(folders.lora_dir.clone()).collect();
        let search = Search { image, configured: configured_files(typed), libraries };
        let mut flags = Flags { record, search, store, typed, is_remote, words: vec![] };
        let model = model.map_or_else(|| flags.add_model(), |model| Ok(model.into()))?;
        let parts = if keeps_model { flags.add_parts(&model)? } else { BTreeMap::new() };
        if !keeps_model && !record.replaced.is_empty() {
            let parts = Vec::from_iter(record.replaced.values().cloned()).join(", ");
            log::warn!("another model brings its own parts, so these are not used: {parts}");
        }
        flags.add_numbers();
        flags.add_pictures()?;
        // A typed prompt's tags replace the adapters, as `--lora` does. One would otherwise be applied twice.
        if first_tag(&prompt.join(" ")).is_none() {
            flags.add_loras()?;
        }
        let controlnet = |control: &RecordedControl| {
            let name = control.model.as_ref().filter(|_| !is_typed(typed, "control_model"));
            name.map(|name| flags.model(name, "--control-model")).transpose()
        };
        let controlnets = record.controls.iter().map(controlnet).collect::<Result<_>>()?;

        let matches = parse_with(flags.words, &flags::decided(keeps_model), image)?;
        *args = RunArgs::from_arg_matches(&matches).map_err(|error| record::damaged(image, error.kind()))?;
        let typed = typed.clone();
        Ok(Self { matches, typed, original, has_prompt, has_model, keeps_model, is_remote, controlnets, parts })
    }

    /// Gives the request of those flags what flags cannot say, and returns the image to compare its own with.
    pub fn complete(&self, request: &mut Request, options: &Options) -> Result<Original> {
        let mut original = self.original.clone();
        self.add_prompts(request);
        self.add_scales(request)?;
        if !self.keeps_model {
            return Ok(original);
        }
        // mold's config may have brought files that the image was not made with.
        for (id, path) in [
            ("transformer", &mut request.transformer),
            ("text_encoder", &mut request.text_encoder),
            ("t5", &mut request.t5),
            ("clip", &mut request.clip),
            ("vae", &mut request.vae),
            ("tokenizer", &mut request.tokenizer),
            ("t5_tokenizer", &mut request.t5_tokenizer),
            ("clip_tokenizer", &mut request.clip_tokenizer),
        ] {
            path.take_if(|_| !self.matches.contains_id(id));
        }
        request.expected_parts = self.parts.clone();

        let record = &mut original.record;
        let is_same = |path: &PathBuf| record.replaced.get("transformer").is_some_and(|name| path.ends_with(name));
        let keeps_kind = !is_typed(&self.typed, "kind") && request.transformer.as_ref().is_none_or(is_same);
        request.kind = request.kind.or(record.kind.filter(|_| keeps_kind));
        let files = flags::open(request, Store::new(options));
        if keeps_kind && request.kind.is_none() {
            record.kind = unrecorded_kind(record, files.as_ref());
            request.kind = record.kind;
        }
        // `auto` takes a quantised encoder if only that is installed.
        let is_unrecorded = |part: &str| {
            let is_quantised = files.iter().flat_map(|files| &files.replaced).any(|(name, _)| *name == part);
            is_quantised && !self.is_remote && self.parts.get(part) == Some(&None)
        };
        request.t5_variant = request.t5_variant.take().or(is_unrecorded("t5").then(|| "fp16".into()));
        request.qwen3_variant = request.qwen3_variant.take().or(is_unrecorded("text_encoder").then(|| "bf16".into()));
        released::check_files(&original, request, files.as_ref().filter(|_| !self.has_model), &self.typed)?;
        Ok(original)
    }

    /// A recorded prompt is what the model read, so it is neither unescaped nor expanded again.
    fn add_prompts(&self, request: &mut Request) {
        let Record { prompt, original_prompt, negative_prompt, .. } = self.original.record.clone();
        match (self.has_prompt, request.expand) {
            (true, _) => {}
            (false, true) => request.prompt = original_prompt.unwrap_or(prompt),
            (false, false) => (request.prompt, request.original_prompt) = (prompt, original_prompt),
        }
        request.negative_prompt = request.negative_prompt.take().or(negative_prompt);
    }

    /// An adapter keeps its scale by its name, and a picture its settings by its place, even if it is typed.
    fn add_scales(&self, request: &mut Request) -> Result<()> {
        let (Original { image, record }, keeps) = (&self.original, |id| !is_typed(&self.typed, id));
        let mut recorded = Vec::from_iter(&record.loras);
        for lora in request.loras.iter_mut().filter(|lora| lora.has_default_scale) {
            if let Some(index) = recorded.iter().position(|known| lora.path.ends_with(&known.name)) {
                (lora.scale, lora.has_default_scale) = (recorded.remove(index).scale, false);
            }
        }
        for (redux, known) in request.redux.iter_mut().zip(&record.redux).filter(|_| keeps("redux_scale")) {
            redux.scale = known.scale;
        }
        for (control, (known, model)) in request.controls.iter_mut().zip(record.controls.iter().zip(&self.controlnets))
        {
            if keeps("control_preprocess") {
                let how = Preprocess::from_str(&known.preprocess, false);
                control.preprocess =
                    how.map_err(|cause| record::damaged(image, format_args!("preprocess: {cause}")))?;
            }
            control.model = control.model.take().or(model.clone());
            control.mode = control.mode.or(known.mode);
            control.scale = if keeps("control_scale") { known.scale } else { control.scale };
            control.start = if keeps("control_start") { known.start } else { control.start };
            control.end = if keeps("control_end") { known.end } else { control.end };
        }
        Ok(())
    }
}

/// Returns the kind that an image with no `kind` must have had, if its file would now be taken for another.
///
/// Only names tell these kinds apart, and a file may have moved, or be only on a server.
fn unrecorded_kind(record: &Record, files: Option<&ModelFiles>) -> Option<Kind> {
    let name = record.replaced.get("transformer").unwrap_or(&record.model).to_lowercase();
    let by_name = match () {
        _ if name.contains("kontext") => Some(Kind::Kontext),
        _ => (name.contains("klein") && name.contains("kv")).then_some(Kind::KleinKv),
    };
    match (files.map(|files| files.model.kind).or(by_name)?, record.negative_prompt.is_some()) {
        (Kind::Kontext, _) => Some(Kind::Dev1),
        (Kind::Klein | Kind::KleinKv, true) => Some(Kind::KleinBase),
        (Kind::KleinKv, false) => Some(Kind::Klein),
        (Kind::KleinBase, false) if record.guidance > 1.0 => Some(Kind::Klein),
        _ => None,
    }
}

/// Returns the files that the user's variables and config name. One counts only if the image names it too.
fn configured_files(matches: &ArgMatches) -> Vec<PathBuf> {
    let ids = PARTS.map(|(_, id, _)| id).into_iter().chain(["model", "lora", "control_model"]);
    let set = ids.filter(|id| matches.value_source(id) == Some(ValueSource::EnvVariable));
    set.filter_map(|id| matches.get_raw(id)).flatten().map(PathBuf::from).chain(config::get().files()).collect()
}

/// Parses the command line again, with more `flags`, and with no variables or config for those that are `decided`.
fn parse_with(flags: Vec<OsString>, decided: &[&str], image: &Picture) -> Result<ArgMatches> {
    let is_decided = |arg: &Arg| decided.contains(&arg.get_id().as_str());
    let unconfigured = |arg: Arg| match arg.get_long().and_then(|flag| config::get().flag(flag)) {
        Some(_) => arg.default_value(Resettable::Reset),
        None => arg,
    };
    let alone = |arg: Arg| if is_decided(&arg) { unconfigured(arg).env(Resettable::Reset) } else { arg };
    let command = variables::with_variables(config::with_defaults(command()));
    let command = command.mut_subcommand("run", |run| run.mut_args(alone));

    let mut words = Vec::from_iter(env::args_os());
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    words.splice(end..end, flags);
    let mut matches = command.try_get_matches_from(words).map_err(|error| {
        record::damaged(image, error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: "))
    })?;
    Ok(matches.remove_subcommand().expect("it was parsed as `run` before").1)
}
