//! Decides what kind of model a request names, and where each of its parts comes from. It reads no more than the
//! transformer's header, so it can run before anything is downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Source;
use super::lookalikes::{editing_model, is_named_like_base, is_named_like_dev};
use super::model_cache::Fingerprint;
use crate::base::message::{Message, message};
use crate::flux::models::catalogue::{Component, File, Model, Tag};
use crate::flux::models::identify::{self, Identity};
use crate::flux::models::index::PipelineIndex;
use crate::flux::models::load::TransformerInfo;
use crate::flux::models::schedule::Schedule;
use crate::flux::models::tokenizer::{Template, Tokenizer};
use crate::flux::models::{Kind, Part, demo, synthetic};
use crate::flux::nn::{Config, Pretrained};
use crate::io::{Checkpoint, Stamp};
use crate::store::{Store, Variants};
use crate::{Error, ErrorKind, Request, Result};

pub struct ModelFiles<'a> {
    store: Store<'a>,
    pub source: Source,
    /// The tag that the source names, or the one that supplies the parts that the source lacks.
    tag: Tag,
    /// The model of the catalogue whose kind and defaults apply.
    pub model: &'static Model,
    pub text_tokens: usize,
    pub schedule: Schedule,
    pub index: PipelineIndex,
    pub locations: BTreeMap<Part, Location>,
    /// If the transformer has no embedders: the checkpoint that supplies them, or why there is none.
    pub embedders: Option<Result<PathBuf>>,
    /// The files that are not those that the model's name implies, by the name of their part.
    pub replaced: Vec<(&'static str, PathBuf)>,
    pub warnings: Vec<Message>,
}

pub enum Location {
    /// A file or folder that the user named, or that is part of what they named.
    Path(PathBuf),
    Published(&'static Component),
    Demo,
    Synthetic(Tag),
    /// Only the tag's shapes, for a plan.
    ShapesOnly(Tag),
}

/// What is known of the transformer.
struct Recognised {
    model: &'static Model,
    lacks_embedders: bool,
    index: PipelineIndex,
    /// The other networks in its file.
    bundled: Vec<(Part, PathBuf)>,
}

impl<'a> ModelFiles<'a> {
    pub fn new(source: Source, request: &Request, store: Store<'a>) -> Result<Self> {
        let mut given = BTreeMap::new();
        for (part, path) in request.replacements() {
            given.insert(part, existing(path, &part.flag())?);
        }
        let mut warnings = Vec::new();
        let transformer = given.get(&Part::Transformer).cloned().or(match &source {
            Source::Folder(folder) => Some(folder.join(Part::Transformer.folder())),
            Source::Transformer(path) => Some(path.clone()),
            _ => None,
        });
        let of_catalogue = |model: &'static Model, index| Recognised {
            model,
            lacks_embedders: model.lacks_embedders && matches!(source, Source::Tag(_)),
            index,
            bundled: vec![],
        };
        let Recognised { model, lacks_embedders, index, bundled } = match (&transformer, &source) {
            (Some(path), _) => recognise(path, &source, request, &mut warnings)?,
            (None, Source::Tag(tag) | Source::Synthetic(tag)) => of_catalogue(tag.model, PipelineIndex::default()),
            (None, _) => of_catalogue(Model::like(Kind::Klein, 0), demo::index()?),
        };

        let tag = match source {
            Source::Tag(tag) | Source::Synthetic(tag) => tag,
            _ => cheapest_tag(model, &store),
        };
        let (mut locations, mut replaced) = (BTreeMap::new(), Vec::new());
        for (part, published) in store.components(tag, &Variants::of(request))? {
            let is_chosen = Variants::of(request).chooses(part) && !tag.variants().is_empty();
            let inside = bundled.iter().find(|(inside, _)| *inside == part && !is_chosen).map(|(_, path)| path.clone());
            let own = transformer.clone().filter(|_| part == Part::Transformer);
            replaced.extend(given.get(&part).map(|path| (part.name(), path.clone())));
            let location = match (given.remove(&part).or(own).or(inside), &source) {
                (Some(path), _) => Location::Path(path),
                (None, Source::Demo) => Location::Demo,
                (None, Source::Synthetic(tag)) => Location::Synthetic(*tag),
                (None, Source::Folder(folder)) if !is_chosen => Location::Path(folder.join(part.folder())),
                (None, _) => Location::Published(published),
            };
            let is_variant = tag.variants().iter().any(|variant| std::ptr::eq(&variant.component, published));
            if is_variant && matches!(location, Location::Published(_)) {
                replaced.push((part.name(), published.files[0].path.clone()));
            }
            locations.insert(part, location);
        }
        warnings.extend(given.keys().map(|part| format!("{} has no effect on {}", part.flag(), model.kind).into()));

        let embedders = lacks_embedders.then(|| find_embedder_source(&source, request, &store));
        replaced.extend(embedders.iter().flatten().map(|path| ("embedders", path.clone())));
        let text_tokens = index.text_tokens.unwrap_or(model.kind.profile().text_tokens);
        // A folder's usual schedule does not follow its encoders to a transformer of another kind.
        let is_usual =
            |schedule: &Schedule| [Kind::Schnell, Kind::Dev1].map(|kind| kind.spec().schedule).contains(schedule);
        let is_borrowed = request.transformer.is_some() && matches!(source, Source::Folder(_));
        let stated =
            index.schedule(model.kind.spec().schedule.shift)?.filter(|schedule| !(is_borrowed && is_usual(schedule)));
        let schedule = stated.unwrap_or(model.kind.spec().schedule);
        Ok(Self { store, source, tag, model, text_tokens, schedule, index, locations, embedders, replaced, warnings })
    }

    /// Returns the published files that it needs and that are nowhere on this machine.
    pub fn missing(&self) -> Vec<&'static File> {
        let files = self.locations.values().flat_map(|location| match location {
            Location::Published(component) => &component.files[..],
            _ => &[],
        });
        files.filter(|file| self.store.find(file).is_none()).collect()
    }

    /// Whether a part is the one that the catalogue lists.
    pub fn is_published(&self, part: Part) -> bool {
        matches!(self.locations.get(&part), Some(Location::Published(_)))
    }

    /// Lets shapes stand in for networks that are not downloaded, and the longest prompt for any. Returns whether a
    /// network was missing.
    pub fn use_shapes_for_missing(&mut self) -> bool {
        let mut was_missing = false;
        for (part, location) in &mut self.locations {
            let is_missing = matches!(location, Location::Published(files) if self.store.locate(files).is_none());
            was_missing |= is_missing && part.is_network();
            if is_missing || !part.is_network() {
                *location = Location::ShapesOnly(self.tag);
            }
        }
        was_missing
    }

    /// Returns a fingerprint that is equal for two requests only if their `part` has the same content.
    pub fn fingerprint(&self, part: Part) -> Result<Fingerprint> {
        let (name, mut paths) = match &self.locations[&part] {
            Location::Path(path) => ("files".into(), vec![path.clone()]),
            Location::Published(component) => ("files".into(), self.locate(part, component)?),
            Location::Demo => (demo::NAME.into(), vec![]),
            Location::Synthetic(tag) => (format!("synthetic {tag}"), vec![]),
            Location::ShapesOnly(tag) => (format!("shapes of {tag}"), vec![]),
        };
        paths.extend(self.embedders.iter().flatten().filter(|_| part == Part::Transformer).cloned());
        let files = paths.iter().flat_map(|path| Stamp::all_behind(path)).collect();
        Ok(Fingerprint { part: Some(part), name, files })
    }

    pub fn network(&self, part: Part) -> Result<Pretrained> {
        match &self.locations[&part] {
            Location::Path(path) => Pretrained::new(Checkpoint::open(path)?, part),
            Location::Published(files) => Pretrained::new(Checkpoint::open_shards(&self.locate(part, files)?)?, part),
            Location::Demo => demo::network(part),
            Location::Synthetic(tag) => Ok(synthetic::network(*tag, part)),
            Location::ShapesOnly(tag) => Ok(synthetic::shapes_only(*tag, part)),
        }
    }

    /// Returns the config of a pipeline's own tokenizer. One beside any other was written for a chat, and not for FLUX.
    pub fn tokenizer_config(&self, part: Part) -> Option<PathBuf> {
        match (&self.source, &self.locations[&part]) {
            (Source::Folder(folder), Location::Path(path)) if *path == folder.join(part.folder()) => {
                Some(path.join("tokenizer_config.json"))
            }
            _ => None,
        }
    }

    pub fn is_installed(&self) -> bool {
        self.missing().is_empty()
            && self.locations.values().all(|location| !matches!(location, Location::Path(path) if !path.exists()))
    }

    /// Opens a tokenizer of at most `ids` tokens. A synthetic model has none, since its tokens do not affect its time.
    pub fn tokenizer(&self, template: &'static Template, ids: usize, config: &Config) -> Result<Option<Tokenizer>> {
        let open = |path: &Path| Tokenizer::open(path, template, ids, config).map(Some);
        match &self.locations[&template.part] {
            Location::Path(path) => open(path),
            Location::Published(component) => open(&self.locate(template.part, component)?[0]),
            Location::Demo => demo::tokenizer(ids).map(Some),
            Location::Synthetic(_) | Location::ShapesOnly(_) => Ok(None),
        }
    }

    fn locate(&self, part: Part, component: &Component) -> Result<Vec<PathBuf>> {
        let absent = |file: &File| {
            let (name, tag, flag) = (self.source.name(), self.tag, part.flag());
            let variant = tag.variants().iter().find(|variant| std::ptr::eq(&variant.component, component));
            let encoder = if part == Part::T5 { "t5" } else { "qwen3" };
            let variant = variant.map(|variant| format!(" --{encoder}-variant {}", variant.name)).unwrap_or_default();
            let pull = format!("fluxcore pull {tag}{variant}");
            let fix = format!("{name} needs it: run `{pull}`, or name another with {flag} or --models-dir");
            self.store.damage(file).unwrap_or_else(|| Error::file(&self.store.target(file), "no such file").and(fix))
        };
        component.files.iter().map(|file| self.store.find(file).ok_or_else(|| absent(file))).collect()
    }
}

fn recognise(path: &Path, source: &Source, request: &Request, warnings: &mut Vec<Message>) -> Result<Recognised> {
    let mut file = Checkpoint::open(path)?;
    let bundled = Vec::from_iter(identify::bundled(&file).into_iter().map(|part| (part, path.to_owned())));
    let TransformerInfo { kind, width, lacks_embedders } = TransformerInfo::of(&mut file)?;

    // A transformer that is picked out of a pipeline's folder is still described by its index.
    let own_folder = file.path().parent().filter(|folder| folder.ends_with(Part::Transformer.folder()));
    let own_index = own_folder.map(|folder| PipelineIndex::of(&folder.with_file_name(""))).transpose()?;
    let own_base = own_index.as_ref().and_then(|own| own.is_base);
    let own_editing_model = editing_model(kind, &file, own_index.as_ref().unwrap_or(&PipelineIndex::default()));
    if let Some(name) = own_editing_model.filter(|_| request.pictures().next().is_some()) {
        let cause =
            format!("is {name} by its name or its description, and fluxcore cannot yet give that model pictures");
        let fix = "Edit with flux2-klein. If the file is another model, rename it";
        return Err(file.error(cause).and(fix).by_caller());
    }
    let index = match source {
        Source::Folder(folder) => PipelineIndex::of(folder)?,
        Source::Demo => demo::index()?,
        _ => own_index.unwrap_or_default(),
    };
    let seems_base = own_base.unwrap_or_else(|| is_named_like_base(file.path()));
    let told = match source {
        Source::Tag(tag) | Source::Synthetic(tag) => Some(tag.model),
        Source::Demo => Some(Model::like(Kind::Klein, width)),
        Source::Folder(_) | Source::Transformer(_) => None,
    };
    let settled = told.map(|model| model.kind == Kind::KleinBase).or(index.is_base);
    let kind = if kind == Kind::Klein && settled.unwrap_or(seems_base) { Kind::KleinBase } else { kind };

    let shown = file.path();
    let [klein, base] = [Kind::Klein, Kind::KleinBase].map(|kind| &Model::like(kind, width).name);
    match kind {
        Kind::Klein | Kind::KleinBase if settled.or(own_base).is_none() => warnings.push(message!(
            "{0} is taken for {kind}, since only its name can tell Klein from Klein Base. To settle it, give the model \
             as `{klein} --transformer {0}` or `{base} --transformer {0}`",
            shown
        )),
        Kind::Klein if seems_base => {
            warnings.push(message!("{} seems to be Klein Base, but runs as distilled Klein. Name {base}", shown));
        }
        Kind::Schnell if told.is_none() && is_named_like_dev(shown) => warnings.push(message!(
            "{} has no guidance embedder, so it runs as {kind}. A de-distilled dev needs true guidance, which FLUX.1 \
             does not have here",
            shown
        )),
        _ => {}
    }
    let model = match told {
        Some(model) if model.kind == kind => model,
        Some(model) if !matches!((model.kind, kind), (Kind::Schnell, Kind::Dev1) | (Kind::Dev1, Kind::Schnell)) => {
            let refusal =
                Identity::Transformer(kind).refusal(&file, Part::Transformer, Identity::Transformer(model.kind));
            return Err(refusal.and(format_args!("Or give it as the model, in place of {}", source.name())));
        }
        Some(model) => {
            let named = model.kind;
            warnings.push(message!("{} is {kind}, not {named}, and runs with the defaults of {kind}", shown));
            Model::like(kind, width)
        }
        None => Model::like(kind, width),
    };
    Ok(Recognised { model, lacks_embedders, index, bundled })
}

/// Returns the tier of `model` whose shared parts need the least download, and then the fewest tokens.
fn cheapest_tag(model: &'static Model, store: &Store) -> Tag {
    let cost = |tag: &Tag| {
        let files = tag.components().skip(1).flat_map(|(_, component)| &component.files);
        let absent = Vec::from_iter(files.filter(|file| store.find(file).is_none()));
        let bytes = absent.iter().map(|file| file.bytes).sum::<Option<u64>>();
        (absent.iter().any(|file| file.gated), bytes.unwrap_or(u64::MAX))
    };
    model.tags().min_by_key(cost).expect("every model has a tier")
}

fn find_embedder_source(source: &Source, request: &Request, store: &Store) -> Result<PathBuf> {
    if let Some(path) = &request.embedders {
        return existing(path, "--embedders");
    }
    let name = source.name();
    let message = format!(
        "{name} has no input layers or embedders, and takes them from FLUX.1 dev, but no flux-dev or flux-krea is \
         installed. Run `fluxcore pull flux-dev:q4`, or name a dev checkpoint with --embedders"
    );
    store.embedder_source().ok_or_else(|| Error::new(ErrorKind::InvalidFile, message))
}

fn existing(path: &Path, flag: &str) -> Result<PathBuf> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            Err(Error::file(path, "no such file").and(format_args!("Check {flag}, or its variable")))
        }
        _ => Ok(path.to_owned()),
    }
}
