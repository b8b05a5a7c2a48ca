//! What a request may name: the models in the models folder, the operator's own, and the LoRAs of one folder. Never a path
//! or a URL.

use std::path::{Component, Path, PathBuf};

use axum::http::StatusCode;
use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::failure::Failure;
use crate::engine::resolve::Source;
use crate::flux::models::catalogue::{Model, Tag};
use crate::flux::models::{Part, demo};
use crate::json::{Defaults, Fields, ImageSpec, Resolver, Steering};
use crate::store::{Content, Entry, Found, LoraFolder, Variants};
use crate::{Engine, Error, Kind, Picture, Request, Result};

/// The limit is above a 50-megapixel phone's photo.
const MAX_PICTURE_PIXELS: u64 = 64_000_000;

/// The longest file name, with each byte escaped.
const MAX_NAME_BYTES: usize = 3 * 255;

pub struct ModelRegistry {
    pub engine: Engine,
    defaults: Defaults,
    default_name: String,
    loras: Option<LoraFolder>,
}

/// A model that requests can name, or could once it was pulled.
pub struct ServedModel {
    pub name: String,
    pub model: &'static Model,
    /// The ControlNet or Redux that its tag stands for.
    pub add_on: Option<Part>,
    pub is_installed: bool,
    /// The parts that it would have to download.
    missing: Vec<Part>,
    /// The model's tag and its row in a list, if it has a tag.
    pub tag: Option<(Tag, Entry)>,
}

/// A LoRA that requests can name.
pub struct ServedLora {
    /// The path within the LoRA folder.
    pub path: String,
    /// The families that it fits. One for a pruned model fits none.
    pub families: Vec<String>,
    pub bytes: u64,
    /// The time of its file, in seconds since 1970.
    pub modified: i64,
}

impl ModelRegistry {
    pub fn new(engine: Engine, mut defaults: Defaults) -> Result<Self> {
        let loras = LoraFolder::named(engine.options())?;
        let source = engine.model_files(&defaults.request)?.source;
        let default_name = source.name();
        // A file that is added later may make its name ambiguous.
        if let Source::Listed { path, .. } = source {
            defaults.request.model = path.display().to_string();
        }
        // A fault in the flags is reported to the operator now, and not to the first client.
        let mut trial = Request { prompt: demo::EXAMPLE.into(), ..defaults.request.clone() };
        Steering::default().or(&defaults.steering).add_to(&mut trial)?;
        let trial = engine.with_stand_ins(&trial)?;
        if defaults.names_model { engine.prepare(&trial).map(drop) } else { engine.missing(&trial).map(drop) }?;
        if !engine.model_files(&defaults.request)?.is_installed() {
            let fix = format!("Run `fluxcore pull {default_name}`, or name another with --model");
            log::warn!("the default model, {default_name}, is not installed. {fix}");
        }
        Ok(Self { engine, defaults, default_name, loras })
    }

    /// Returns the default model's name, whether all its files are there, and whether the operator chose it.
    pub fn default_model(&self) -> (&str, bool, bool) {
        let is_installed = self.engine.model_files(&self.defaults.request).is_ok_and(|files| files.is_installed());
        (&self.default_name, is_installed, self.defaults.names_model)
    }

    /// Returns whether the operator named a ControlNet for the requests that bring a control picture.
    pub fn has_controlnet(&self) -> bool {
        !self.defaults.steering.models.is_empty()
    }

    pub fn has_loras(&self) -> bool {
        self.loras.is_some()
    }

    /// Returns the adapters in the operator's folder, less those for other models than FLUX.
    pub fn loras(&self) -> Result<Vec<ServedLora>> {
        let Some(scan) = self.loras.as_ref().map(LoraFolder::scan).transpose()? else { return Ok(vec![]) };
        let served = |found: &Found| {
            let (Content::Adapter(families), file) = (found.content(), &found.file) else { return None };
            let (path, families) = (file.relative.clone(), families.clone());
            Some(ServedLora { path, families, bytes: file.bytes, modified: file.modified })
        };
        Ok(scan.usable().filter_map(served).collect())
    }

    pub(super) fn resolve(&self, fields: &Fields) -> Result<ImageSpec, Failure> {
        self.find(fields.model.as_deref())?;
        self.resolve_with(fields, fields.steering(self)?)
    }

    pub(super) fn resolve_with(&self, fields: &Fields, steering: Steering) -> Result<ImageSpec, Failure> {
        self.with_add_ons(fields.resolve_with(steering, &self.defaults, self)?)
    }

    /// Resolves a request that takes none of its settings from the server's flags.
    pub(super) fn resolve_alone(&self, fields: &Fields) -> Result<ImageSpec, Failure> {
        self.find(fields.model.as_deref())?;
        self.with_add_ons(fields.resolve(&self.defaults.files_only(), self)?)
    }

    /// Passes on a request if the ControlNets and the Redux that it needs are installed.
    fn with_add_ons(&self, spec: ImageSpec) -> Result<ImageSpec, Failure> {
        let missing = self.engine.model_files(&spec.request)?.missing_add_on();
        missing.map_or(Ok(spec), |tag| Err(not_installed(&tag.to_string())))
    }

    /// Returns the kind that a request's model will run as.
    pub(super) fn kind_for(&self, fields: &Fields) -> Result<Kind, Failure> {
        Ok(fields.kind.unwrap_or(self.find(fields.model.as_deref())?.model.kind))
    }

    /// Returns the family of a model, installed or not, or else of the default.
    pub(super) fn family(&self, name: Option<&str>) -> Result<&'static str, Failure> {
        Ok(self.known(name)?.model.kind.profile().family)
    }

    fn known(&self, name: Option<&str>) -> Result<ServedModel, Failure> {
        let unknown = |error| Failure::new(StatusCode::BAD_REQUEST, "UNKNOWN_MODEL", error);
        Ok(self.served(self.model(name.unwrap_or(&self.default_name)).map_err(unknown)?)?)
    }

    /// Finds an installed model by any of its spellings, or else the default.
    pub fn find(&self, name: Option<&str>) -> Result<ServedModel, Failure> {
        let served = self.known(name)?;
        // A file of the operator's own that has gone is the server's fault, and is reported as one when it is opened.
        if !served.is_installed && served.tag.is_some() {
            return Err(not_installed(&served.name));
        }
        if let Some(part) = served.missing.first() {
            let fix = format!("Run it once on the server's host, or start the server with {}", part.flag());
            let message = format!("{} lacks its {}. {fix}", served.name, part.name());
            return Err(Failure::new(StatusCode::NOT_FOUND, "MODEL_NOT_FOUND", message));
        }
        Ok(served)
    }

    /// Returns every model, the default first.
    pub fn models(&self) -> Vec<ServedModel> {
        let all = Tag::all().map(|tag| tag.to_string()).chain([demo::NAME.into()]);
        let scan = self.engine.store().scan().ok().filter(|_| self.offers_files());
        let files = scan.iter().flat_map(|scan| scan.usable()).filter(|found| found.transformer().is_some());
        let files =
            files.filter(|found| found.name != self.default_name).map(|found| found.file.path.display().to_string());
        let others = all.filter(|name| *name != self.default_name).chain(files);
        let names = [self.defaults.request.model.clone()].into_iter().chain(others);
        // A tag may not go with the files that the operator gave for its parts.
        names.filter_map(|model| self.served(model).ok()).collect()
    }

    /// Returns false if the operator's `--transformer` is for every model, and so would replace the file that is named.
    fn offers_files(&self) -> bool {
        self.defaults.names_model || self.defaults.request.transformer.is_none()
    }

    /// Finds a FLUX model in ComfyUI's or Forge's folders.
    fn listed(&self, name: &str) -> Result<Option<String>> {
        let scan = self.engine.store().scan()?;
        let found = scan.model(name)?.filter(|found| found.transformer().is_some() && self.offers_files());
        Ok(found.map(|found| found.file.path.display().to_string()))
    }

    fn lora_folder(&self) -> Result<&LoraFolder> {
        let cause = "this server offers no LoRAs: it has no LoRA folder";
        self.loras.as_ref().ok_or_else(|| Error::request(cause).and("Its operator can name one with --lora-dir"))
    }

    fn served(&self, model: String) -> Result<ServedModel> {
        let request = self.defaults.for_model(model);
        let (files, store) = (self.engine.model_files(&request)?, self.engine.store());
        let (name, model) = (files.source.name(), files.model);
        let listed = |tag| Entry::new(&store, tag, &Variants::of(&request)).map(|entry| (tag, entry));
        let tag = Tag::parse(&request.model).ok().map(listed).transpose()?;
        let missing = if matches!(files.source, Source::Listed { .. }) { files.missing_parts() } else { vec![] };
        Ok(ServedModel { name, model, add_on: files.own_add_on(), is_installed: files.is_installed(), missing, tag })
    }
}

fn not_installed(tag: &str) -> Failure {
    let message = format!("{tag} is not installed. Run `fluxcore pull {tag}` on the server's host");
    Failure::new(StatusCode::NOT_FOUND, "MODEL_NOT_FOUND", message)
}

impl Resolver for ModelRegistry {
    fn model(&self, name: &str) -> Result<String> {
        let unknown =
            || Error::request(format_args!("the model {name:?} is not one of this server's. /api/models lists them"));
        match name {
            _ if name == self.default_name => Ok(self.defaults.request.model.clone()),
            demo::NAME => Ok(name.into()),
            _ if name.len() > MAX_NAME_BYTES => Err(unknown()),
            // No tag is long, and finding the nearest takes time.
            _ => match Some(name).filter(|name| name.len() <= 64).and_then(|name| Tag::parse(name).ok()) {
                Some(tag) => Ok(tag.to_string()),
                None => self.listed(name)?.ok_or_else(unknown),
            },
        }
    }

    /// Finds a ControlNet by its tag, or one of the operator's own by the name of its file.
    fn controlnet(&self, name: &str) -> Result<String> {
        let own =
            self.defaults.steering.models.iter().find(|own| Path::new(own).file_name().is_some_and(|it| it == name));
        let tag = || {
            self.model(name).ok().filter(|it| Tag::parse(it).is_ok_and(|tag| tag.component(Part::ControlNet).is_some()))
        };
        let unknown = || {
            Error::request(format_args!(
                "control_model {name:?} is not one of this server's. Use a tag of flux-controlnet"
            ))
        };
        own.cloned().or_else(tag).ok_or_else(unknown)
    }

    /// Finds a LoRA. Links inside the folder are the operator's, and are followed.
    fn lora(&self, name: &str) -> Result<PathBuf> {
        let folder = self.lora_folder()?.path();
        let folder = &folder.canonicalize().unwrap_or(folder.into());
        let within = Path::new(name).strip_prefix(folder).unwrap_or(name.as_ref());
        let is_plain = within.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let candidates = [folder.join(within), folder.join(format!("{}.safetensors", within.display()))];
        let found = candidates.into_iter().find(|path| is_plain && within.file_name().is_some() && path.exists());
        found.map_or_else(|| self.tagged_lora(name), Ok)
    }

    fn tagged_lora(&self, name: &str) -> Result<PathBuf> {
        let absent = || Error::request(format_args!("the LoRA {name:?} is not in the server's LoRA folder"));
        self.lora_folder()?.find(name)?.ok_or_else(|| absent().and("Give its name there, as /api/loras lists it"))
    }

    fn picture(&self, field: &str, value: &str) -> Result<Picture> {
        let config = GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent);
        let (media, text) =
            value.strip_prefix("data:").and_then(|url| url.split_once(";base64,")).unwrap_or(("", value));
        let name =
            media.split(';').find_map(|part| part.strip_prefix("name=")).filter(|name| name.len() <= MAX_NAME_BYTES);
        let name = name.map_or(field.into(), |name| percent_encoding::percent_decode_str(name).decode_utf8_lossy());
        // `base64` wraps its lines.
        let text = Vec::from_iter(text.bytes().filter(|byte| !byte.is_ascii_whitespace()));
        let bytes = GeneralPurpose::new(&base64::alphabet::STANDARD, config).decode(text);
        let fix = "Send the picture itself, not a path or a URL";
        picture(&name, &bytes.map_err(|_| Error::request(format_args!("{field} is not base64. {fix}")))?)
    }
}

pub fn picture(name: &str, bytes: &[u8]) -> Result<Picture> {
    let picture = Picture::read(name, bytes)?;
    let [width, height] = picture.size();
    if picture.pixel_count() > MAX_PICTURE_PIXELS {
        let cause = format!("is {width}x{height}, and the server's limit is 64 megapixels");
        return Err(picture.error(cause).and("Scale it down"));
    }
    Ok(picture)
}
