//! Writes a request for the server.

use std::collections::BTreeMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::ValueEnum;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::{Submission, file_digests};
use crate::api::Encoding;
use crate::engine::resolve::Source;
use crate::{Error, Picture, Request, Result};

impl Submission {
    /// Describes a request, with the digests of the `flags` that the server must have been started with.
    pub fn new(request: &Request, encoding: Encoding, flags: BTreeMap<String, String>) -> Result<Self> {
        // Every field is named, so that a new one cannot be left out of a remote render unnoticed.
        #[rustfmt::skip]
        let Request {
            model, kind, prompt, boxes, expand, original_prompt, negative_prompt, width, height, steps, sigmas, shift,
            guidance, seed, batch, images, strength, mask, mask_marks, paste_back, outpaint, references, reference_size,
            controls, redux, loras, partial_lora, precision, fast, step_cache, dev_padding, preferences, expected_parts,
            // These are the server's own, and are compared with the digests of files and flags.
            transformer: _, vae: _, text_encoder: _, tokenizer: _, t5: _, clip: _, t5_tokenizer: _, clip_tokenizer: _,
            redux_model: _, redux_encoder: _, embedders: _, t5_variant: _, qwen3_variant: _,
            // Only a plan has these.
            filler_tokens: _,
        } = request;
        if let Some((part, path)) = request.replacements().find(|(_, path)| !path.exists()) {
            return Err(Error::file(path, "no such file").and(format_args!("Check {}", part.flag())));
        }
        // A file that is here goes by its whole path, of which the server's LoRA folder may hold any ending.
        let whole = |path: &Path| std::path::absolute(path).ok().filter(|it| it.exists()).unwrap_or(path.into());
        let loras = loras.iter().map(|lora| {
            json!({"path": whole(&lora.path).to_string_lossy(), "scale": (!lora.has_default_scale).then_some(lora.scale)})
        });
        let fields = [
            ("prompt", json!(prompt)),
            ("negative_prompt", json!(negative_prompt)),
            ("boxes", boxes.iter().map(|one| json!({"bbox": one.edges, "desc": one.text})).collect()),
            ("expand", json!(expand)),
            ("model", json!(served_name(model))),
            ("kind", kind.as_ref().map_or(Value::Null, name)),
            ("width", json!(width)),
            ("height", json!(height)),
            ("steps", json!(steps)),
            ("sigmas", json!(Some(sigmas).filter(|all| !all.is_empty()))),
            ("shift", json!(shift)),
            ("guidance", json!(guidance)),
            ("seed", json!(seed)),
            ("batch_size", json!(batch)),
            ("output_format", json!(encoding.format.name())),
            ("embed_metadata", json!(encoding.has_metadata)),
            ("strength", json!(strength)),
            ("mask_image", json!(mask.as_ref().map(data_url))),
            ("mask_marks", name(mask_marks)),
            ("paste_back", json!(paste_back)),
            ("outpaint", json!(outpaint)),
            ("edit_images", references.iter().map(data_url).collect()),
            ("reference_size", name(reference_size)),
            ("control_image", controls.iter().map(|control| data_url(&control.picture)).collect()),
            ("control_model", controls.iter().filter_map(|it| it.model.as_deref().map(served_name)).collect()),
            ("control_preprocess", controls.iter().map(|control| name(&control.preprocess)).collect()),
            ("control_scale", controls.iter().map(|control| control.scale).collect()),
            ("control_start", controls.iter().map(|control| control.start).collect()),
            ("control_end", controls.iter().map(|control| control.end).collect()),
            ("control_mode", controls.iter().filter_map(|control| control.mode).collect()),
            ("redux_image", redux.iter().map(|redux| data_url(&redux.picture)).collect()),
            ("redux_scale", redux.iter().map(|redux| redux.scale).collect()),
            ("loras", loras.collect()),
            ("partial_lora", json!(partial_lora)),
            ("precision", name(precision)),
            ("fast", json!(fast)),
            ("step_cache", json!(step_cache)),
            ("dev_padding", name(dev_padding)),
        ];
        check_finite(request)?;
        Ok(Self {
            fields: fields.into_iter().map(|(name, value)| (name.into(), value)).collect(),
            images: images.iter().map(data_url).collect(),
            original_prompt: original_prompt.clone(),
            preferences: preferences.clone(),
            expected_parts: expected_parts.clone(),
            files: file_digests(request)?,
            flags,
        })
    }

    /// Asks for a preview after each step.
    pub fn ask_for_previews(&mut self) {
        self.fields.insert("preview".into(), true.into());
    }
}

/// JSON would write a number that is not finite as null, which asks for the default.
fn check_finite(request: &Request) -> Result<()> {
    let singles = [("--guidance", request.guidance), ("--step-cache", request.step_cache)];
    let scales = request.loras.iter().map(|lora| ("--lora-scale", Some(lora.scale)));
    let mut all = Vec::from_iter(singles.into_iter().chain(scales).map(|(flag, value)| (flag, value.map(f64::from))));
    all.extend([("--shift", request.shift), ("--strength", request.strength)]);
    match all.into_iter().find(|(_, value)| value.is_some_and(|value| !value.is_finite())) {
        Some((flag, _)) => Err(Error::request(format_args!("{flag} is not a finite number. Give one"))),
        None => Ok(()),
    }
}

/// A server offers a file or a folder under the last part of its path.
pub fn served_name(model: &str) -> String {
    // A name that is no path here may be one that the server lists, with its folder.
    let is_name = |source: &Source| matches!(source, Source::Transformer(path) if path.is_relative() && !path.exists());
    Source::new(model)
        .ok()
        .filter(|source| !is_name(source))
        .map_or_else(|| model.trim_start_matches("./").into(), |source| source.name())
}

fn name(value: &impl ValueEnum) -> Value {
    value.to_possible_value().map(|own| own.get_name().to_owned()).into()
}

/// The URL has the picture's file name, which the image records.
fn data_url(picture: &Picture) -> String {
    let name = picture.name().file_name().unwrap_or_default().to_string_lossy();
    format!(
        "data:;name={};base64,{}",
        utf8_percent_encode(&name, NON_ALPHANUMERIC),
        BASE64_STANDARD.encode(picture.bytes())
    )
}
