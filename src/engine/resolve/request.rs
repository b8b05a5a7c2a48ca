//! A request with its defaults filled in, its networks open and its pictures decoded.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use super::adapters::LoadedAdapters;
use super::calibration::{calibrated_format, check_calibration};
use super::conditions::Decoded;
use super::image_inputs::ImageInputs;
use super::networks::Networks;
use super::settings::{Settings, step_cache_warning};
use super::{ModelCache, ModelFiles, Source, controls, sigmas};
use crate::base::lock;
use crate::base::message::{Message, message};
use crate::expand::{self, Question};
use crate::flux::models::adapter::Adapter;
use crate::flux::models::catalogue::File;
use crate::flux::models::inpaint::MaskedEdit;
use crate::flux::models::{Canvas, Condition, Conditioning, Part, Sampling, demo, schedule};
use crate::{AttentionPath, Branches, ErrorKind, Parameters, Request, Result, boxes};

/// A request that has passed every check that needs no device. Any executor can run it.
pub struct ResolvedRequest {
    pub model: Networks,
    pub adapters: LoadedAdapters,
    pub conditioning: Conditioning,
    pub canvas: Canvas,
    /// What the canvas is pasted into, unless it is the result itself.
    pub paste_back: Option<Arc<MaskedEdit>>,
    pub sampling: Sampling,
    pub batch: u32,
    /// The parameters of the first image, without the devices.
    pub parameters: Parameters,
    /// The size that was asked for, or that the pictures imply. A masked edit may render and return other sizes.
    pub nominal_size: [u32; 2],
    pub warnings: Vec<Message>,
    /// What a user should know about the model before seeing its picture.
    pub notes: Vec<String>,
    /// Advice about the prompt.
    pub hint: Option<&'static str>,
    /// What to ask before it can run. Its request is then resolved again, with the answer as its prompt.
    pub question: Option<Question>,
}

impl ResolvedRequest {
    pub fn new(
        model_cache: &ModelCache,
        request: &Request,
        model_files: &ModelFiles,
        attention: AttentionPath,
    ) -> Result<Self> {
        let settings @ Settings { steps, guidance, batch, is_guided, .. } = Settings::new(request, model_files)?;
        let negative = is_guided.then(|| request.negative());
        let images = ImageInputs::new(request, model_files)?;
        let prompt = boxes::prompt_of(request, !images.references.is_empty());
        let prompts = Vec::from_iter(negative.into_iter().chain([&*prompt]));
        let mut model = Networks::open(model_cache, model_files, request, &prompts)?;
        let (kind, steps) = (model_files.model.kind, steps as usize);
        let question = Question::new(request, kind.profile(), images.references)?;
        let mut parameters = Parameters::new(request, model_files, settings, images);
        parameters.attention = (attention == AttentionPath::Int8).then_some(attention);
        let format = calibrated_format(&model.transformer, request.precision);
        check_calibration(request.precision, &parameters.model, format)?;
        let adapters =
            LoadedAdapters::get(model_cache, &model_files.loras, request.partial_lora, &mut model, &parameters.model)?;
        let Decoded { canvas, mut conditions, controls, paste_back } =
            images.decode(settings.canvas, settings.usual_side, model.transformer.latent_channels())?;
        let nominal_size = settings.canvas.size;
        [parameters.width, parameters.height] = paste_back.as_ref().map_or(nominal_size, |edit| edit.size());
        parameters.dev_padding = model.dev_padding;
        let levels = sigmas::levels(request, model_files, steps, canvas.grid.tokens())?;
        let levels = schedule::from_strength(&levels, images.source.map_or(1.0, |(_, strength)| strength));

        let mut warnings =
            [model_files.warnings.clone(), settings.warnings(request, model_files), adapters.warnings.clone()].concat();
        let read = model.text.sequence.prompts.iter().rev().zip(["prompt", "negative prompt"]);
        // The model never reads a prompt that is to be expanded.
        for (tokens, name) in read.skip(question.is_some().into()) {
            let (kept, dropped, unknown) = (tokens.real.len(), tokens.dropped, tokens.unknown.join(" "));
            let cut = || message!("the {name} is cut at {kept} tokens, so its last {dropped} tokens are not read");
            warnings.extend((dropped > 0).then(cut));
            if !tokens.unknown.is_empty() {
                warnings.push(format!("{} does not know these words: {unknown}", parameters.model).into());
            }
        }
        let is_demo = matches!(model_files.source, Source::Demo);
        let introduction = (*model.tokenizer).as_ref().filter(|_| is_demo).map(demo::introduction);
        let replaced = model_files.replaced.iter().map(|(part, path)| format!("{part}: {}", path.display()));
        let listed = match &model_files.source {
            Source::Listed { path, .. } => Some(format!("model: {}", path.display())),
            _ => None,
        };
        let notes = introduction.into_iter().chain(listed).chain(replaced).chain(adapters.notes.clone()).collect();

        for (index, pixels) in controls.into_iter().enumerate() {
            let applied = &mut parameters.controls[index];
            conditions.push(match model.controlnets[index].as_ref().zip(applied.model.as_ref()) {
                Some((network, name)) => {
                    let input =
                        controls::bind(&request.controls[index], network, name, levels.len() - 1, &mut warnings)?;
                    applied.mode = input.mode;
                    Condition::Control(pixels, input)
                }
                None => Condition::Channels(pixels),
            });
        }
        let conditioning = Conditioning(model.text.lengths().map(Condition::Text).chain(conditions).collect());
        let sampling = Sampling {
            window: model_files.model.steps as usize,
            precision: request.precision,
            has_int8_attention: attention == AttentionPath::Int8,
            step_cache: request.step_cache,
            branches: is_guided.then_some(Branches::Batched),
            keeps_reference_keys: kind.spec().transformer.isolates_references && !images.references.is_empty(),
            ..Sampling::new(kind.spec(), canvas.grid, &levels, guidance)
        };
        warnings.extend(request.step_cache.and_then(|threshold| step_cache_warning(threshold, sampling.steps)));
        Ok(Self {
            model,
            adapters,
            conditioning,
            canvas,
            paste_back,
            sampling,
            batch,
            parameters,
            nominal_size,
            warnings,
            notes,
            hint: expand::hint(request, kind.profile()),
            question,
        })
    }

    /// Checks all that can be checked before a download, and returns the files to download.
    pub fn missing_files(request: &Request, model_files: &ModelFiles) -> Result<Vec<&'static File>> {
        let settings = Settings::new(request, model_files)?;
        model_files.embedders.clone().transpose()?;
        request.loras.iter().try_for_each(|lora| Adapter::open(&lora.path).map(drop))?;
        let missing = model_files.missing();
        // Each job of a batch comes this way.
        static TOLD: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let news = model_files.passed_over.iter().filter(|&text| lock(&TOLD).insert(text.clone()));
        news.for_each(|text| log::warn!("{text}"));
        if let Source::Tag(tag) = model_files.source
            && model_files.is_published(Part::Transformer)
        {
            check_calibration(request.precision, &tag.to_string(), Some(tag.tier.format))?;
        }
        if !missing.is_empty() {
            // Damage and an empty mask show only in the pixels. Four channels cover each cell of a token.
            ImageInputs::new(request, model_files)?.decode(settings.canvas, settings.usual_side, 4)?;
            request.redux.iter().try_for_each(|redux| redux.picture.decode().map(drop))?;
        }
        Ok(missing)
    }

    /// Checks that no input file has changed, which would void even an error, and adds advice to a non-finite result.
    pub fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        self.model.inputs.check_unchanged()?;
        outcome.map_err(|mut error| {
            if error.kind() != ErrorKind::NonFinite {
                return error;
            }
            if let Some(cause) = self.model.inputs.find_non_finite() {
                return error.and(message!("{}", cause)).and("Use another file");
            }
            let adapters = Vec::from_iter(self.parameters.loras.iter().map(|lora| &*lora.name)).join(", ");
            if !adapters.is_empty() {
                error = error.and(format_args!("Try a lower scale for {adapters}, or none"));
            }
            let otherwise = "Otherwise the model's file holds such values: use another";
            error.and(format_args!("On a GPU, `fluxcore verify` checks the card. {otherwise}"))
        })
    }

    /// Returns a digest of the content of its model's and its adapters' files.
    pub fn files_digest(&self) -> String {
        self.model.inputs.digest()
    }

    /// Returns whether it keeps its request's picture files until its images are encoded.
    pub fn holds_pictures(&self) -> bool {
        self.paste_back.is_some()
    }

    /// Returns a key that is equal for jobs that run on the same weights.
    pub fn weights(&self) -> String {
        let Parameters { model, replaced, precision, fast, .. } = &self.parameters;
        format!("{model} {replaced:?} {precision:?} {fast}")
    }

    /// Returns a key that is equal for jobs that need the same memory.
    pub fn footprint(&self) -> String {
        let (Parameters { kind, steps, loras, step_cache, .. }, grid) = (&self.parameters, self.sampling.grid);
        let controlnets = Vec::from_iter(self.parameters.controls.iter().map(|control| &control.model));
        let (weights, has_cache, shape) = (self.weights(), step_cache.is_some(), self.conditioning.shape());
        format!("{weights} {kind:?} {controlnets:?} {grid:?} {steps} {has_cache} {loras:?} {shape}")
    }
}
