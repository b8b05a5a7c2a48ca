//! A request as JSON. A job file and the server share mold's names for its fields.

mod names;
pub mod parse;
mod steering;
mod values;

use std::path::PathBuf;
use std::sync::Arc;

use serde::Deserialize;

pub use self::names::{Field, FieldType};
pub use self::parse::{Pairs, pairs, typed};
pub use self::steering::{Steering, control_mode};
use self::values::{boxes, by_name, each_by_name, modes, normalised};
pub use self::values::{from_text, image_format};
use crate::api::Encoding;
use crate::config::MoldConfig;
use crate::engine::resolve::is_same_model;
use crate::{
    BoundingBox, Error, ImageFormat, Kind, Lora, Margins, MaskMarks, Padding, Picture, Precision, Preprocess,
    ReferenceSize, Request, Result,
};

/// No request has so many pictures, adapters or steps. A longer list is refused before any of it is opened.
pub const MAX_ITEMS: usize = 128;

/// The fields of a request. One that is absent or null keeps its default.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fields {
    pub prompt: Option<String>,
    pub negative_prompt: Option<String>,
    #[serde(deserialize_with = "boxes")]
    pub boxes: Option<Vec<BoundingBox>>,
    pub expand: Option<bool>,
    pub model: Option<String>,
    #[serde(deserialize_with = "by_name")]
    pub kind: Option<Kind>,
    pub width: Option<u32>,
    pub height: Option<u32>,
    /// A size such as `1024x768`, which [`Self::new`] moves into `width` and `height`.
    pub size: Option<String>,
    pub steps: Option<u32>,
    pub sigmas: Option<Vec<f64>>,
    pub shift: Option<f64>,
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
    pub outpaint: Option<[u32; 4]>,
    pub edit_images: Option<Vec<String>>,
    #[serde(deserialize_with = "by_name")]
    pub reference_size: Option<ReferenceSize>,
    pub control_image: Vec<String>,
    pub control_model: Vec<String>,
    #[serde(deserialize_with = "each_by_name")]
    pub control_preprocess: Vec<Preprocess>,
    pub control_scale: Vec<f32>,
    pub control_start: Vec<f64>,
    pub control_end: Vec<f64>,
    #[serde(deserialize_with = "modes")]
    pub control_mode: Vec<usize>,
    pub redux_image: Vec<String>,
    pub redux_scale: Vec<f32>,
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
    /// Whether a streaming route sends a preview after each step.
    pub preview: Option<bool>,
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
    fn controlnet(&self, name: &str) -> Result<String>;
    fn lora(&self, name: &str) -> Result<PathBuf>;
    /// Finds the LoRA that a tag in a prompt names. That is never a path.
    fn tagged_lora(&self, name: &str) -> Result<PathBuf>;
    fn picture(&self, field: &str, value: &str) -> Result<Picture>;
}

/// What the command line gave for every request.
#[derive(Clone)]
pub struct Defaults {
    /// The default request, which has no prompt.
    pub request: Request,
    /// The default controls and Redux pictures, or only their settings. They are not in `request`.
    pub steering: Steering,
    /// Whether the model was named. If so, the files that replace its parts are for it alone.
    pub names_model: bool,
    /// The settings that come below those of `request`, model by model.
    pub config: Arc<MoldConfig>,
    /// The format of each image's file.
    pub format: ImageFormat,
    /// Whether each image's file records its request.
    pub has_metadata: bool,
}

impl Defaults {
    /// Returns the default request, with no prompt, for a model that a [`Resolver`] has given.
    pub fn for_model(&self, model: String) -> Request {
        let mut request = self.with_files_for(model);
        self.config.prefer(&mut request);
        request
    }

    /// Returns these defaults without any setting of a picture, for a request that is complete in itself.
    pub fn files_only(&self) -> Self {
        let own = self.request.clone();
        let request = Request {
            kind: own.kind,
            transformer: own.transformer,
            vae: own.vae,
            text_encoder: own.text_encoder,
            tokenizer: own.tokenizer,
            t5: own.t5,
            clip: own.clip,
            t5_tokenizer: own.t5_tokenizer,
            clip_tokenizer: own.clip_tokenizer,
            t5_variant: own.t5_variant,
            qwen3_variant: own.qwen3_variant,
            redux_model: own.redux_model,
            redux_encoder: own.redux_encoder,
            embedders: own.embedders,
            ..Request::new(own.model, "")
        };
        Self { request, steering: Steering::default(), config: Arc::default(), ..*self }
    }

    fn with_files_for(&self, model: String) -> Request {
        let own = self.request.clone();
        if !self.names_model || is_same_model(&model, &own.model) {
            return Request { model, ..own };
        }
        let Request { kind, transformer, vae, text_encoder, tokenizer, t5, clip, t5_tokenizer, clip_tokenizer, .. } =
            Request::new("", "");
        Request {
            model,
            kind,
            transformer,
            vae,
            text_encoder,
            tokenizer,
            t5,
            clip,
            t5_tokenizer,
            clip_tokenizer,
            ..own
        }
    }
}

/// A request, and how its images are to be encoded.
#[derive(Clone)]
pub(crate) struct ImageSpec {
    pub request: Request,
    pub encoding: Encoding,
    pub has_previews: bool,
}

impl Fields {
    /// Parses the fields. An unknown name is refused, since to ignore it would give another picture than was asked for.
    pub fn new(pairs: Pairs) -> Result<Self> {
        let known = pairs.into_iter().map(|(name, value)| {
            let field = Field::named(&name).ok_or_else(|| Field::unknown(&name))?;
            if value.as_array().is_some_and(|list| list.len() > MAX_ITEMS) {
                let cause = format!("`{name}` is far too long. No list has more than {MAX_ITEMS} items");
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
        self.resolve_with(self.steering(names)?, defaults, names)
    }

    /// Reads the control and Redux pictures, and their settings.
    pub(crate) fn steering(&self, names: &impl Resolver) -> Result<Steering> {
        let pictures =
            |field, values: &[String]| values.iter().map(|it| names.picture(field, it)).collect::<Result<_>>();
        Ok(Steering {
            controls: pictures("control_image", &self.control_image)?,
            models: self.control_model.iter().map(|name| names.controlnet(name)).collect::<Result<_>>()?,
            preprocess: self.control_preprocess.clone(),
            scales: self.control_scale.clone(),
            starts: self.control_start.clone(),
            ends: self.control_end.clone(),
            modes: self.control_mode.clone(),
            redux: pictures("redux_image", &self.redux_image)?,
            redux_scales: self.redux_scale.clone(),
        })
    }

    pub(crate) fn resolve_with(
        &self,
        steering: Steering,
        defaults: &Defaults,
        names: &impl Resolver,
    ) -> Result<ImageSpec> {
        let steering = steering.or(&defaults.steering);
        let model = self.model.as_deref().map(|name| names.model(name)).transpose()?;
        let base = defaults.for_model(model.unwrap_or_else(|| defaults.request.model.clone()));
        let picture =
            |field, value: &Option<String>| value.as_deref().map(|value| names.picture(field, value)).transpose();
        let numbered = |(index, value): (usize, &String)| names.picture(&format!("edit_images[{index}]"), value);
        let references = self.edit_images.as_ref().map(|all| all.iter().enumerate().map(numbered).collect());
        let lora = |lora: &NamedLora| Ok(Lora::with_scale_if_given(names.lora(&lora.path)?, lora.scale));
        let mut loras = self.loras.as_ref().map_or(Ok(base.loras), |all| all.iter().map(lora).collect())?;
        if let Some(scale) = self.lora_scale {
            loras.iter_mut().for_each(|lora| *lora = Lora::new(&lora.path, scale));
        }
        let prompt = self.prompt.clone().or((!steering.redux.is_empty()).then(String::new));
        // A request's own count of steps replaces the default times, and its own times replace the default count.
        let default_sigmas = if self.steps.is_some() { vec![] } else { base.sigmas };
        let mut request = Request {
            kind: self.kind.or(base.kind),
            prompt: prompt.ok_or_else(|| Error::request("there is no `prompt`. Say what to draw"))?,
            negative_prompt: self.negative_prompt.clone().or(base.negative_prompt),
            boxes: self.boxes.clone().unwrap_or(base.boxes),
            expand: self.expand.unwrap_or(base.expand),
            width: self.width.or(base.width),
            height: self.height.or(base.height),
            steps: self.steps.or(base.steps.filter(|_| self.sigmas.is_none())),
            sigmas: self.sigmas.clone().unwrap_or(default_sigmas),
            shift: self.shift.or(base.shift),
            guidance: self.guidance.or(base.guidance),
            seed: self.seed.or(base.seed),
            batch: self.batch_size.unwrap_or(base.batch),
            images: picture("source_image", &self.source_image)?.map_or(base.images, |source| vec![source]),
            strength: self.strength.or(base.strength),
            mask: picture("mask_image", &self.mask_image)?.or(base.mask),
            mask_marks: self.mask_marks.unwrap_or(base.mask_marks),
            paste_back: self.paste_back.unwrap_or(base.paste_back),
            outpaint: self.outpaint.map(Margins::from).or(base.outpaint),
            references: references.unwrap_or(Ok(base.references))?,
            reference_size: self.reference_size.unwrap_or(base.reference_size),
            loras,
            partial_lora: self.partial_lora.unwrap_or(base.partial_lora),
            precision: self.precision.unwrap_or(base.precision),
            fast: self.fast.unwrap_or(base.fast),
            step_cache: self.step_cache.or(base.step_cache),
            dev_padding: self.dev_padding.unwrap_or(base.dev_padding),
            ..base
        };
        steering.add_to(&mut request)?;
        request.apply_lora_tags(self.lora_scale, |name| names.tagged_lora(name))?;
        let format = self.output_format.as_deref().map(image_format).transpose()?.unwrap_or(defaults.format);
        let has_metadata = self.embed_metadata.unwrap_or(defaults.has_metadata);
        Ok(ImageSpec {
            request,
            encoding: Encoding::new(format, has_metadata),
            has_previews: self.preview == Some(true),
        })
    }
}
