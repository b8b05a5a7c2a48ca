//! Decides where each part of a request's model comes from. It reads only headers, so it can run before any download.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::location::{Location, existing};
use super::model_cache::Fingerprint;
use super::recognise::Recognised;
use super::{Source, add_ons};
use crate::base::message::Message;
use crate::flux::models::catalogue::{Component, File, Model, Tag};
use crate::flux::models::index::PipelineIndex;
use crate::flux::models::schedule::Schedule;
use crate::flux::models::tokenizer::{Template, Tokenizer};
use crate::flux::models::{Kind, Part, demo, package, synthetic};
use crate::flux::nn::{Config, Pretrained};
use crate::io::{Checkpoint, Stamp};
use crate::store::{StandIns, Store, Variants};
use crate::{Error, ErrorKind, Lora, Request, Result};

pub struct ModelFiles<'a> {
    store: Store<'a>,
    pub source: Source,
    /// The tag that the source names, or the one that supplies the parts that the source lacks.
    tag: Tag,
    /// The model of the catalogue whose kind and defaults apply.
    pub model: &'static Model,
    /// The kind that the transformer's tensors identify it as.
    pub tensors: Kind,
    /// The request's adapters, with their scales settled.
    pub loras: Vec<Lora>,
    pub text_tokens: usize,
    pub schedule: Schedule,
    pub index: PipelineIndex,
    pub locations: BTreeMap<Part, Location>,
    /// For each of the request's controls that a ControlNet reads, that ControlNet's name and where it is.
    pub controlnets: Vec<Option<(String, Location)>>,
    /// If the transformer has no embedders: the checkpoint that supplies them, or why there is none.
    pub embedders: Option<Result<PathBuf>>,
    /// The files that are not those that the model's name implies, by the name of their part.
    pub replaced: Vec<(&'static str, PathBuf)>,
    pub warnings: Vec<Message>,
    /// Why files of the user's own, which have the tensors of a missing part, are not used for it.
    pub passed_over: Vec<String>,
}

impl<'a> ModelFiles<'a> {
    pub fn new(source: Source, request: &Request, store: Store<'a>) -> Result<Self> {
        let mut given = BTreeMap::new();
        for (part, path) in request.replacements() {
            given.insert(part, existing(path, &part.flag())?);
        }
        let transformer = given.get(&Part::Transformer).cloned().or(match &source {
            Source::Folder(folder) => Some(package::part_in(folder, Part::Transformer)),
            Source::Transformer(path) | Source::Listed { path, .. } => Some(path.clone()),
            _ => None,
        });
        let Recognised { model, tensors, lacks_embedders, index, bundled, loras, mut warnings } =
            Recognised::new(transformer.as_deref(), &source, request)?;

        let tag = match source {
            Source::Tag(tag) | Source::Synthetic(tag) => tag,
            _ => store.cheapest_tag(model),
        };
        let (mut locations, mut replaced) = (BTreeMap::new(), Vec::new());
        for (part, published) in
            store.components(tag, &Variants::of(request))?.into_iter().filter(|it| !it.0.is_add_on())
        {
            let is_chosen = Variants::of(request).chooses(part) && !tag.variants().is_empty();
            let inside = bundled.iter().find(|(inside, _)| *inside == part && !is_chosen).map(|(_, path)| path.clone());
            let own = transformer.clone().filter(|_| part == Part::Transformer);
            replaced.extend(given.get(&part).map(|path| (part.name(), path.clone())));
            let location = match (given.remove(&part).or(own).or(inside), &source) {
                (Some(path), _) => Location::Path(path),
                (None, Source::Demo) => Location::Demo,
                (None, Source::Synthetic(tag)) => Location::Synthetic(*tag),
                (None, Source::Folder(folder)) if !is_chosen => Location::Path(package::part_in(folder, part)),
                (None, _) => Location::Published(published, tag),
            };
            let is_variant = tag.variants().iter().any(|variant| std::ptr::eq(&variant.component, published));
            if is_variant && matches!(location, Location::Published(..)) {
                replaced.push((part.name(), published.files[0].path.clone()));
            }
            locations.insert(part, location);
        }
        let stand_ins = find_stand_ins(&locations, tag, request, &store)?;
        for (part, path) in stand_ins.paths.into_iter().filter(|(part, _)| !part.is_add_on()) {
            replaced.retain(|(name, _)| *name != part.name());
            replaced.push((part.name(), path.clone()));
            locations.insert(part, Location::Path(path));
        }
        warnings.extend(stand_ins.warnings);
        let controlnets = request.controls.iter().map(|control| add_ons::controlnet(control, tag, &source));
        let mut controlnets = controlnets.collect::<Result<Vec<_>>>()?;
        let unused_controlnet = add_ons::of_tag(tag, Part::ControlNet, &source).filter(|_| controlnets.is_empty());
        locations.extend(unused_controlnet.map(|location| (Part::ControlNet, location)));
        let parts = [Part::Redux, Part::ReduxEncoder];
        let [projector, encoder] = parts.map(|part| given.remove(&part));
        if !request.redux.is_empty() || tag.component(Part::Redux).is_some() {
            replaced.extend(
                parts.iter().zip([&projector, &encoder]).filter_map(|(part, path)| Some((part.name(), path.clone()?))),
            );
            locations.extend(add_ons::redux(projector, encoder, &source));
        }
        let of_controls = controlnets.iter_mut().flatten().map(|(_, location)| (&Part::ControlNet, location));
        for (&part, location) in locations.iter_mut().filter(|(part, _)| part.is_add_on()).chain(of_controls) {
            if let Location::Published(files, tag) = *location
                && let Some(copy) = store.locate(files).is_none().then(|| store.copy_of(tag, part, files)).flatten()
            {
                // An image names each control's ControlNet already.
                replaced.extend((part != Part::ControlNet).then(|| (part.name(), copy.clone())));
                *location = Location::Path(copy);
            }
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
        Ok(Self {
            store,
            source,
            tag,
            model,
            tensors,
            loras,
            text_tokens,
            schedule,
            index,
            locations,
            controlnets,
            embedders,
            replaced,
            warnings,
            passed_over: stand_ins.passed_over,
        })
    }

    /// Returns the add-on that the model's tag stands for, and that a request must therefore have a picture for.
    pub fn own_add_on(&self) -> Option<Part> {
        self.tag.add_on()
    }

    /// Returns the tag to pull for a ControlNet or Redux that is needed and is not installed.
    pub fn missing_add_on(&self) -> Option<Tag> {
        self.all_locations().find_map(|location| match *location {
            Location::Published(files, tag) if tag != self.tag && self.store.locate(files).is_none() => Some(tag),
            _ => None,
        })
    }

    fn all_locations(&self) -> impl Iterator<Item = &Location> {
        self.locations.values().chain(self.controlnets.iter().flatten().map(|(_, location)| location))
    }

    /// Returns the published files that it needs and that are nowhere on this machine.
    pub fn missing(&self) -> Vec<&'static File> {
        let files = self.all_locations().flat_map(|location| match location {
            Location::Published(component, _) => &component.files[..],
            _ => &[],
        });
        let mut missing = Vec::from_iter(files.filter(|file| self.store.find(file).is_none()));
        missing.dedup();
        missing
    }

    /// Returns the parts that those files are for.
    pub fn missing_parts(&self) -> Vec<Part> {
        let is_missing = |location: &Location| matches!(location, Location::Published(files, _) if self.store.locate(files).is_none());
        self.locations.iter().filter(|(_, location)| is_missing(location)).map(|(&part, _)| part).collect()
    }

    /// Whether a part is the one that the catalogue lists.
    pub fn is_published(&self, part: Part) -> bool {
        matches!(self.locations.get(&part), Some(Location::Published(..)))
    }

    /// Lets shapes stand in for networks that are not downloaded, and the longest prompt for any. Returns whether a
    /// network was missing.
    pub fn use_shapes_for_missing(&mut self) -> bool {
        let mut was_missing = false;
        let controlnets = self.controlnets.iter_mut().flatten().map(|(_, location)| (&Part::ControlNet, location));
        for (part, location) in self.locations.iter_mut().chain(controlnets) {
            match *location {
                _ if !part.is_network() => *location = Location::ShapesOnly(self.tag),
                Location::Published(files, tag) if self.store.locate(files).is_none() => {
                    (*location, was_missing) = (Location::ShapesOnly(tag), true);
                }
                _ => {}
            }
        }
        was_missing
    }

    /// Returns a fingerprint that is equal for two requests only if their `part` has the same content.
    pub fn fingerprint(&self, part: Part, location: &Location) -> Result<Fingerprint> {
        let (name, mut paths) = match location {
            Location::Path(path) => ("files".into(), vec![path.clone()]),
            Location::Published(component, tag) => ("files".into(), self.locate(part, component, *tag)?),
            Location::Demo => (demo::NAME.into(), vec![]),
            Location::Synthetic(tag) => (format!("synthetic {tag}"), vec![]),
            Location::ShapesOnly(tag) => (format!("shapes of {tag}"), vec![]),
        };
        paths.extend(self.embedders.iter().flatten().filter(|_| part == Part::Transformer).cloned());
        let files = paths.iter().flat_map(|path| Stamp::all_behind(path)).collect();
        Ok(Fingerprint { part: Some(part), name, files })
    }

    pub fn network(&self, part: Part, location: &Location) -> Result<Pretrained> {
        match location {
            Location::Path(path) => Pretrained::new(Checkpoint::open(path)?, part),
            Location::Published(files, tag) => {
                Pretrained::new(Checkpoint::open_shards(&self.locate(part, files, *tag)?)?, part)
            }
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
            && self.all_locations().all(|location| !matches!(location, Location::Path(path) if !path.exists()))
    }

    /// Opens a tokenizer of at most `ids` tokens. A synthetic model has none, since its tokens do not affect its time.
    pub fn tokenizer(&self, template: &'static Template, ids: usize, config: &Config) -> Result<Option<Tokenizer>> {
        let open = |path: &Path| Tokenizer::open(path, template, ids, config).map(Some);
        match &self.locations[&template.part] {
            Location::Path(path) => open(path),
            Location::Published(component, tag) => open(&self.locate(template.part, component, *tag)?[0]),
            Location::Demo => demo::tokenizer(ids).map(Some),
            Location::Synthetic(_) | Location::ShapesOnly(_) => Ok(None),
        }
    }

    fn locate(&self, part: Part, component: &Component, tag: Tag) -> Result<Vec<PathBuf>> {
        let absent = |file: &File| {
            let (name, flag) = (self.source.name(), part.flag());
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

/// Looks among the user's own files for the parts that would come from the catalogue.
fn find_stand_ins(
    locations: &BTreeMap<Part, Location>,
    tag: Tag,
    request: &Request,
    store: &Store,
) -> Result<StandIns> {
    let mut given = BTreeMap::new();
    for (&part, location) in locations {
        match location {
            Location::Path(path) => _ = given.insert(part, path.clone()),
            Location::Published(..) => {}
            Location::Demo | Location::Synthetic(_) | Location::ShapesOnly(_) => return Ok(StandIns::default()),
        }
    }
    store.stand_ins(tag, &Variants::of(request), &given)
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
