//! A request as JSON. A job file and the server share mold's names for its fields.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use super::{ImageFormat, Lora, Request};
use crate::{Error, Padding, Picture, Precision, Result};

/// What is absent or null keeps its default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    pub prompt: Option<String>,
    pub negative_prompt: Option<String>,
    pub model: Option<String>,
    pub width: Option<u32>,
    pub height: Option<u32>,
    pub steps: Option<u32>,
    pub guidance: Option<f32>,
    pub seed: Option<u64>,
    #[serde(alias = "batch")]
    pub batch_size: Option<u32>,
    #[serde(alias = "format")]
    pub output_format: Option<String>,
    pub embed_metadata: Option<bool>,
    #[serde(alias = "image")]
    pub source_image: Option<String>,
    pub strength: Option<f64>,
    #[serde(alias = "mask")]
    pub mask_image: Option<String>,
    pub edit_images: Option<Vec<String>>,
    pub lora: Option<NamedLora>,
    pub loras: Option<Vec<NamedLora>>,
    #[serde(deserialize_with = "by_name")]
    pub precision: Option<Precision>,
    pub step_cache: Option<f32>,
    #[serde(deserialize_with = "by_name")]
    pub dev_padding: Option<Padding>,
    /// In a job file, the image's file name.
    #[serde(alias = "output")]
    pub name: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(expecting = r#"an object such as {"path": "style.safetensors", "scale": 0.8}"#)]
pub struct NamedLora {
    pub path: String,
    pub scale: Option<f32>,
}

/// What the names in a request stand for, and which of them may be used.
pub trait Resolver {
    fn model(&self, name: &str) -> Result<String>;
    fn lora(&self, name: &str) -> Result<PathBuf>;
    fn picture(&self, field: &str, value: &str) -> Result<Picture>;
}

/// What the command line gave for every request.
#[derive(Clone)]
pub struct Defaults {
    /// With no prompt.
    pub request: Request,
    /// Whether the model was named. If so, the files that replace its parts are for it alone.
    pub names_model: bool,
    /// Of each image's file.
    pub format: ImageFormat,
    /// Whether that file records its request.
    pub has_metadata: bool,
}

impl Defaults {
    /// For a model that a [`Resolver`] has given, and with no prompt.
    pub fn for_model(&self, model: String) -> Request {
        let own = self.request.clone();
        if !self.names_model || super::source::is_same_model(&model, &own.model) {
            return Request { model, ..own };
        }
        let Request { transformer, vae, text_encoder, tokenizer, t5, clip, t5_tokenizer, clip_tokenizer, .. } =
            Request::new("", "");
        Request { model, transformer, vae, text_encoder, tokenizer, t5, clip, t5_tokenizer, clip_tokenizer, ..own }
    }
}

/// A request, and the file that is wanted of it.
#[derive(Clone)]
pub struct Order {
    pub request: Request,
    pub format: ImageFormat,
    pub has_metadata: bool,
}

impl Fields {
    pub fn order(&self, defaults: &Defaults, names: &impl Resolver) -> Result<Order> {
        let model = self.model.as_deref().map(|name| names.model(name)).transpose()?;
        let base = defaults.for_model(model.unwrap_or_else(|| defaults.request.model.clone()));
        let picture =
            |field, value: &Option<String>| value.as_deref().map(|value| names.picture(field, value)).transpose();
        let numbered = |(index, value): (usize, &String)| names.picture(&format!("edit_images[{index}]"), value);
        let references = self.edit_images.as_ref().map(|all| all.iter().enumerate().map(numbered).collect());
        let lora = |lora: &NamedLora| Ok(Lora::new(names.lora(&lora.path)?, lora.scale.unwrap_or(1.0)));
        let loras = self.named_loras().map(|all| all.iter().map(lora).collect::<Result<_>>());
        let request = Request {
            prompt: self.prompt.clone().ok_or_else(|| Error::request("there is no `prompt`. Say what to draw"))?,
            negative_prompt: self.negative_prompt.clone().or(base.negative_prompt),
            width: self.width.or(base.width),
            height: self.height.or(base.height),
            steps: self.steps.or(base.steps),
            guidance: self.guidance.or(base.guidance),
            seed: self.seed.or(base.seed),
            batch: self.batch_size.unwrap_or(base.batch),
            images: picture("source_image", &self.source_image)?.map_or(base.images, |source| vec![source]),
            strength: self.strength.or(base.strength),
            mask: picture("mask_image", &self.mask_image)?.or(base.mask),
            references: references.unwrap_or(Ok(base.references))?,
            loras: loras.unwrap_or(Ok(base.loras))?,
            precision: self.precision.unwrap_or(base.precision),
            step_cache: self.step_cache.or(base.step_cache),
            dev_padding: self.dev_padding.unwrap_or(base.dev_padding),
            ..base
        };
        let format = self.output_format.as_deref().map(image_format).transpose()?.unwrap_or(defaults.format);
        Ok(Order { request, format, has_metadata: self.embed_metadata.unwrap_or(defaults.has_metadata) })
    }

    /// mold's clients repeat the first of `loras` as `lora`, for the sake of older servers.
    pub fn named_loras(&self) -> Option<&[NamedLora]> {
        match (&self.loras, &self.lora) {
            (Some(all), None) => Some(all),
            (Some(all), _) if !all.is_empty() => Some(all),
            (_, one) => one.as_ref().map(std::slice::from_ref),
        }
    }
}

pub fn image_format(name: &str) -> Result<ImageFormat> {
    match &*name.to_ascii_lowercase() {
        "png" => Ok(ImageFormat::Png),
        "jpeg" | "jpg" => Ok(ImageFormat::Jpeg),
        _ => Err(Error::request(format_args!("the format {name:?} is not supported. Use png or jpeg"))),
    }
}

/// Reads one JSON object. An error names the field, and `unknown` hears of each that is passed over.
pub fn parse<T: DeserializeOwned>(json: &str, mut unknown: impl FnMut(&dyn std::fmt::Display)) -> Result<T> {
    if !json.trim_start().starts_with('{') {
        return Err(Error::request(r#"expected a JSON object, such as {"prompt": "a red fox"}"#));
    }
    let malformed = |error: &serde_json::Error| {
        let hint = match json.contains(['“', '”']) {
            _ if error.to_string().starts_with("invalid escape") => ". Double each backslash, or write a path with /",
            true => ". Use straight quotes, not curly ones",
            false => "",
        };
        Error::request(format_args!(
            "the JSON is not valid: {}{hint}",
            error.to_string().replace("line 1 column", "column")
        ))
    };
    let (mut text, mut note) = (serde_json::Deserializer::from_str(json), |path: serde_ignored::Path| unknown(&path));
    let value = serde_path_to_error::deserialize(serde_ignored::Deserializer::new(&mut text, &mut note));
    let value = value.map_err(|error| {
        if !error.inner().is_data() {
            return malformed(error.inner());
        }
        let cause = error.inner().to_string();
        let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
        let cause = cause.replace("u32", "a whole number from 0").replace("u64", "a whole number from 0");
        let cause = cause.replace("f32", "a number").replace("f64", "a number");
        match &*error.path().to_string() {
            "." => Error::request(cause),
            field => Error::request(format_args!("`{field}`: {cause}")),
        }
    })?;
    text.end().map(|()| value).map_err(|error| malformed(&error))
}

/// The engine's messages name flags. This gives them the names of the fields instead.
pub fn reworded(message: &str) -> String {
    const NAMES: [(&str, &str); 15] = [
        ("--negative-prompt", "negative_prompt"),
        ("--lora-scale", "a LoRA's scale"),
        ("--lora", "loras"),
        ("--step-cache", "step_cache"),
        ("--image", "source_image"),
        ("--mask", "mask_image"),
        ("--reference", "edit_images"),
        ("--batch", "batch_size"),
        ("--width", "width"),
        ("--height", "height"),
        ("--steps", "steps"),
        ("--guidance", "guidance"),
        ("--strength", "strength"),
        ("--precision", "precision"),
        ("--dev-padding", "dev_padding"),
    ];
    NAMES.iter().fold(message.to_owned(), |text, (flag, field)| text.replace(flag, field))
}

fn by_name<'de, D: Deserializer<'de>, T: ValueEnum>(from: D) -> Result<Option<T>, D::Error> {
    let unknown = |name: &str| {
        let known = T::value_variants().iter().flat_map(T::to_possible_value).map(|value| value.get_name().to_owned());
        D::Error::custom(format_args!("{name:?} is not one of {}", Vec::from_iter(known).join(", ")))
    };
    Option::<String>::deserialize(from)?.map(|name| T::from_str(&name, true).map_err(|_| unknown(&name))).transpose()
}
