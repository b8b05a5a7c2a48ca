//! A request as JSON. A job file and the server share mold's names for its fields.

mod names;
pub mod parse;

use std::path::PathBuf;

use clap::ValueEnum;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

pub use self::names::{Field, FieldType};
pub use self::parse::{Pairs, pairs, typed};
use crate::api::Encoding;
use crate::base::files;
use crate::engine::resolve::is_same_model;
use crate::{Error, ImageFormat, Lora, MaskMarks, Padding, Picture, Precision, Request, Result, Switch};

/// No model takes nearly this many references or adapters. A longer list is refused before any of it is opened.
const MAX_ITEMS: usize = 64;

/// The fields of a request. One that is absent or null keeps its default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fields {
    pub prompt: Option<String>,
    pub negative_prompt: Option<String>,
    pub model: Option<String>,
    pub width: Option<u32>,
    pub height: Option<u32>,
    /// A size such as `1024x768`, which [`Self::new`] moves into `width` and `height`.
    pub size: Option<String>,
    pub steps: Option<u32>,
    pub guidance: Option<f32>,
    pub seed: Option<u64>,
    pub batch_size: Option<u32>,
    pub output_format: Option<String>,
    pub embed_metadata: Option<bool>,
    pub source_image: Option<String>,
    pub strength: Option<f64>,
    pub mask_image: Option<String>,
    #[serde(deserialize_with = "by_name")]
    pub mask_marks: Option<MaskMarks>,
    pub paste_back: Option<bool>,
    pub edit_images: Option<Vec<String>>,
    /// A single adapter, which [`Self::new`] moves into `loras`.
    pub lora: Option<NamedLora>,
    pub loras: Option<Vec<NamedLora>>,
    /// The scale of each adapter that has no scale of its own.
    pub lora_scale: Option<f32>,
    pub partial_lora: Option<bool>,
    #[serde(deserialize_with = "by_name")]
    pub precision: Option<Precision>,
    pub fast: Option<bool>,
    pub step_cache: Option<f32>,
    #[serde(deserialize_with = "by_name")]
    pub dev_padding: Option<Padding>,
    /// In a job file, the image's file name.
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = r#"an object such as {"path": "style.safetensors", "scale": 0.8}"#)]
pub struct NamedLora {
    #[serde(alias = "name")]
    pub path: String,
    #[serde(alias = "weight", alias = "strength", alias = "multiplier")]
    pub scale: Option<f32>,
}

/// Resolves the names in a request, and refuses those that may not be used.
pub trait Resolver {
    fn model(&self, name: &str) -> Result<String>;
    fn lora(&self, name: &str) -> Result<PathBuf>;
    fn picture(&self, field: &str, value: &str) -> Result<Picture>;
}

/// What the command line gave for every request.
#[derive(Clone)]
pub struct Defaults {
    /// The default request, which has no prompt.
    pub request: Request,
    /// Whether the model was named. If so, the files that replace its parts are for it alone.
    pub names_model: bool,
    /// The format of each image's file.
    pub format: ImageFormat,
    /// Whether each image's file records its request.
    pub has_metadata: bool,
}

impl Defaults {
    /// Returns the default request, with no prompt, for a model that a [`Resolver`] has given.
    pub fn for_model(&self, model: String) -> Request {
        let own = self.request.clone();
        if !self.names_model || is_same_model(&model, &own.model) {
            return Request { model, ..own };
        }
        let Request { transformer, vae, text_encoder, tokenizer, t5, clip, t5_tokenizer, clip_tokenizer, .. } =
            Request::new("", "");
        Request { model, transformer, vae, text_encoder, tokenizer, t5, clip, t5_tokenizer, clip_tokenizer, ..own }
    }
}

/// A request, and how its images are to be encoded.
#[derive(Clone)]
pub(crate) struct ImageSpec {
    pub request: Request,
    pub encoding: Encoding,
}

impl Fields {
    /// Parses the fields. An unknown name is refused, since to ignore it would give another picture than was asked for.
    pub fn new(pairs: Pairs) -> Result<Self> {
        let known = pairs.into_iter().map(|(name, value)| {
            let field = Field::named(&name).ok_or_else(|| Field::unknown(&name))?;
            if value.as_array().is_some_and(|list| list.len() > MAX_ITEMS) {
                let cause = format!("`{name}` is far too long. A model takes 4 pictures and 16 adapters");
                return Err(Error::request(cause));
            }
            Ok((field.name.to_owned(), normalised(field, value)))
        });
        let mut fields: Self = typed(known.collect::<Result<_>>()?)?;

        if let Some(size) = fields.size.take().filter(|size| !size.eq_ignore_ascii_case("auto")) {
            let sides = size.split_once(['x', 'X', '×']);
            let sides = sides.and_then(|(width, height)| width.trim().parse().ok().zip(height.trim().parse().ok()));
            let (width, height) =
                sides.ok_or_else(|| Error::request(format_args!("size {size:?} is not like 1024x768, or auto")))?;
            if *fields.width.get_or_insert(width) != width || *fields.height.get_or_insert(height) != height {
                return Err(Error::request("`size` contradicts `width` or `height`. Give one or the other"));
            }
        }
        // mold's clients repeat the first of `loras` as `lora`, for the sake of older servers.
        match (fields.lora.take(), fields.loras.as_deref()) {
            (Some(one), None | Some([])) => fields.loras = Some(vec![one]),
            (Some(one), Some(all)) if !all.contains(&one) => {
                return Err(Error::request("it has both `lora` and `loras`. List them all in `loras`"));
            }
            _ => {}
        }
        if fields.lora_scale.is_some() && fields.loras.iter().flatten().any(|lora| lora.scale.is_some()) {
            return Err(Error::request("it has both `lora_scale` and a LoRA's own `scale`. Give one or the other"));
        }
        Ok(fields)
    }

    pub(crate) fn resolve(&self, defaults: &Defaults, names: &impl Resolver) -> Result<ImageSpec> {
        let model = self.model.as_deref().map(|name| names.model(name)).transpose()?;
        let base = defaults.for_model(model.unwrap_or_else(|| defaults.request.model.clone()));
        let picture =
            |field, value: &Option<String>| value.as_deref().map(|value| names.picture(field, value)).transpose();
        let numbered = |(index, value): (usize, &String)| names.picture(&format!("edit_images[{index}]"), value);
        let references = self.edit_images.as_ref().map(|all| all.iter().enumerate().map(numbered).collect());
        let lora = |lora: &NamedLora| Ok(Lora::new(names.lora(&lora.path)?, lora.scale.unwrap_or(1.0)));
        let mut loras = self.loras.as_ref().map_or(Ok(base.loras), |all| all.iter().map(lora).collect())?;
        loras.iter_mut().for_each(|lora| lora.scale = self.lora_scale.unwrap_or(lora.scale));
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
            mask_marks: self.mask_marks.unwrap_or(base.mask_marks),
            paste_back: self.paste_back.unwrap_or(base.paste_back),
            references: references.unwrap_or(Ok(base.references))?,
            loras,
            partial_lora: self.partial_lora.unwrap_or(base.partial_lora),
            precision: self.precision.unwrap_or(base.precision),
            fast: self.fast.unwrap_or(base.fast),
            step_cache: self.step_cache.or(base.step_cache),
            dev_padding: self.dev_padding.unwrap_or(base.dev_padding),
            ..base
        };
        let format = self.output_format.as_deref().map(image_format).transpose()?.unwrap_or(defaults.format);
        let has_metadata = self.embed_metadata.unwrap_or(defaults.has_metadata);
        Ok(ImageSpec { request, encoding: Encoding::new(format, has_metadata) })
    }
}

/// Puts a value in the form that [`Fields`] takes: a list for one item, an object for a path, a boolean for 0 or 1.
fn normalised(field: &Field, value: Value) -> Value {
    let adapter = |value| if let Value::String(path) = value { json!({"path": path}) } else { value };
    match (field.name, value) {
        (_, Value::Null) => Value::Null,
        ("lora", one) => adapter(one),
        ("loras", Value::Array(all)) => all.into_iter().map(adapter).collect(),
        ("loras", one) => json!([adapter(one)]),
        ("edit_images", one @ Value::String(_)) => json!([one]),
        (_, value @ (Value::Number(_) | Value::String(_))) if field.kind == FieldType::Switch => {
            match value.as_str().map_or_else(|| value.to_string(), str::to_owned).parse() {
                Ok(switch @ (Switch::On | Switch::Off)) => (switch == Switch::On).into(),
                _ => value,
            }
        }
        // pandas writes a column of whole numbers as `7.0` if any is missing.
        (_, Value::Number(number)) if field.kind == FieldType::Integer && number.is_f64() => {
            let whole = number.as_f64().filter(|x| x.fract() == 0.0 && (0.0..9e15).contains(x));
            whole.map_or(number.into(), |whole| (whole as u64).into())
        }
        (_, value) => value,
    }
}

/// Parses the text of a form or a spreadsheet. Text that is not of the field's type stays text, and is refused later.
pub fn from_text(kind: FieldType, text: &str) -> Value {
    let is_json = kind != FieldType::Text && (kind != FieldType::Nested || text.trim_start().starts_with(['[', '{']));
    let parsed = (is_json && files::check_json_size(text.as_bytes()).is_ok()).then(|| serde_json::from_str(text).ok());
    parsed.flatten().unwrap_or_else(|| text.into())
}

pub fn image_format(name: &str) -> Result<ImageFormat> {
    match &*name.to_ascii_lowercase() {
        "png" => Ok(ImageFormat::Png),
        "jpeg" | "jpg" => Ok(ImageFormat::Jpeg),
        _ => Err(Error::request(format_args!("the format {name:?} is not supported. Use png or jpeg"))),
    }
}

fn by_name<'de, D: Deserializer<'de>, T: ValueEnum>(from: D) -> Result<Option<T>, D::Error> {
    let unknown = |name: &str| {
        let known = T::value_variants().iter().flat_map(T::to_possible_value).map(|value| value.get_name().to_owned());
        D::Error::custom(format_args!("{name:?} is not one of {}", Vec::from_iter(known).join(", ")))
    };
    Option::<String>::deserialize(from)?.map(|name| T::from_str(&name, true).map_err(|_| unknown(&name))).transpose()
}
