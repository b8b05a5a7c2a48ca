//! Says what a checkpoint or a model is, and whether it would load, from headers alone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::location::Location;
use super::networks::{Networks, load_transformer};
use super::{ModelCache, ModelFiles, Source};
use crate::flux::models::adapter::Adapter;
use crate::flux::models::identify::{self, Identity};
use crate::flux::models::lookalikes::likeliest_kind;
use crate::flux::models::{Kind, Part, load};
use crate::flux::nn::Pretrained;
use crate::flux::nn::encoder::{ReduxProjector, Siglip};
use crate::flux::nn::vae::Decoder;
use crate::io::{Checkpoint, Sources};
use crate::store::Store;
use crate::{Request, Result};

#[derive(Serialize)]
pub struct Inspection {
    /// The file, or the first shard.
    pub path: String,
    /// What it is, in words.
    pub identity: String,
    /// The role that it can play.
    pub part: Option<Part>,
    /// The other networks in the same file.
    pub bundled: Vec<Part>,
    pub tensors: usize,
    pub parameters: u64,
    /// How many parameters are in each format.
    pub formats: BTreeMap<String, u64>,
    /// Whether the loader finds every tensor that it needs, with the right shape and a format that it reads.
    pub loads: bool,
    /// Why it does not load.
    pub problem: Option<String>,
}

#[derive(Serialize)]
pub struct PartReport {
    pub part: Part,
    pub files: Vec<FileReport>,
    /// The inspection of a network whose files are all there.
    pub checkpoint: Option<Inspection>,
    /// Why its files cannot be opened.
    pub problem: Option<String>,
}

#[derive(Default, Serialize)]
pub struct FileReport {
    /// Where it is, or where it would be downloaded to.
    pub path: String,
    pub present: bool,
    pub repo: Option<&'static str>,
    /// The size of the published file, if it is known.
    pub bytes: Option<u64>,
    pub gated: bool,
}

pub fn file(store: Store, path: &Path, request: &Request) -> Result<Inspection> {
    let mut file = Checkpoint::open(path)?;
    let bundled = identify::bundled(&file);
    let (whole, identity) = (file.clone(), Identity::of(&mut file, Part::Transformer));
    if identity == Identity::Adapter {
        return Inspection::of_adapter(whole);
    }
    let part = identity.part().unwrap_or(Part::Transformer);
    // OpenAI's CLIP keeps only its layers under a transformer's wrapper.
    let file = if part == Part::Clip { whole } else { file };
    let model_files = || ModelFiles::new(Source::Transformer(path.into()), request, store);
    let load = |stored| match part {
        Part::Transformer => load_part(&model_files()?, part, stored),
        _ => load_alone(part, stored),
    };
    let inspection = Inspection::new(Pretrained::new(file, part)?, part, None, load);
    Ok(Inspection { bundled: bundled.into_iter().filter(|&other| other != part).collect(), ..inspection })
}

/// Checks that a model's networks belong together.
pub fn assembly(model_cache: &ModelCache, mut model_files: ModelFiles, request: &Request) -> Result<()> {
    model_files.use_shapes_for_missing();
    Networks::open(model_cache, &model_files, request, &[""]).map(drop)
}

pub fn parts(store: Store, model_files: &ModelFiles) -> Vec<PartReport> {
    let shown = |path: PathBuf| path.to_string_lossy().into_owned();
    let report = |(&part, location): (&Part, &Location)| {
        let files = match location {
            Location::Published(component, _) => Vec::from_iter(component.files.iter().map(|file| FileReport {
                path: shown(store.find(file).unwrap_or_else(|| store.target(file))),
                present: store.find(file).is_some(),
                repo: Some(&file.repo),
                bytes: store.size(file),
                gated: file.gated,
            })),
            Location::Path(path) => {
                vec![FileReport { path: shown(path.clone()), present: path.exists(), ..Default::default() }]
            }
            Location::Demo | Location::Synthetic(_) | Location::ShapesOnly(_) => vec![],
        };
        let kind = Some(model_files.model.kind);
        let opened =
            (part.is_network() && files.iter().all(|file| file.present)).then(|| model_files.network(part, location));
        let damage = || match location {
            Location::Published(component, _) if store.locate(component).is_none() => {
                component.files.iter().find_map(|file| store.damage(file))
            }
            _ => None,
        };
        let problem = opened.as_ref().and_then(|opened| opened.as_ref().err().cloned()).or_else(damage);
        let problem = problem.map(|error| error.to_string());
        let inspect = |stored| Inspection::new(stored, part, kind, |stored| load_part(model_files, part, stored));
        let checkpoint = opened.and_then(Result::ok).map(inspect);
        PartReport { part, files, checkpoint, problem }
    };
    model_files.locations.iter().map(report).collect()
}

impl Inspection {
    fn of_adapter(file: Checkpoint) -> Result<Self> {
        let adapter = Adapter::new(file.clone());
        let models = adapter.as_ref().ok().and_then(Adapter::trained_for).map(|models| format!(" for {models}"));
        // A tokenizer has no wrapper, so every tensor is counted.
        let inspection =
            Self::new(Pretrained::new(file, Part::Tokenizer)?, Part::Tokenizer, None, |_| adapter.map(drop));
        Ok(Self { identity: format!("{}{}", Identity::Adapter, models.unwrap_or_default()), ..inspection })
    }

    /// `kind` is what a transformer is run as, if that has been settled.
    fn new(
        mut stored: Pretrained,
        part: Part,
        kind: Option<Kind>,
        load: impl FnOnce(Pretrained) -> Result<()>,
    ) -> Self {
        let identity = match Identity::of(&mut stored.file, part) {
            Identity::Transformer(tensors) => {
                Identity::Transformer(kind.unwrap_or_else(|| likeliest_kind(tensors, &stored.file)))
            }
            identity => identity,
        };
        let formats = stored.file.parameters();
        let (path, tensors) = (stored.file.path().to_string_lossy().into_owned(), stored.file.listing().count());
        let problem = load(stored).err().map(|error| error.to_string());
        Self {
            path,
            identity: identity.to_string(),
            part: identity.part(),
            bundled: vec![],
            tensors,
            parameters: formats.values().fold(0, |sum, &count| sum.saturating_add(count)),
            formats,
            loads: problem.is_none(),
            problem,
        }
    }
}

fn load_part(model_files: &ModelFiles, part: Part, stored: Pretrained) -> Result<()> {
    match part {
        Part::Transformer => load_transformer(model_files, stored, &mut Sources::default()).map(drop),
        _ => load_alone(part, stored),
    }
}

/// Loads a network that needs nothing but its own file.
fn load_alone(part: Part, stored: Pretrained) -> Result<()> {
    match part {
        Part::TextEncoder | Part::T5 | Part::Clip => load::text_encoder(stored, part).map(drop),
        Part::ControlNet => load::controlnet(stored).map(drop),
        Part::Redux => ReduxProjector::load(stored).map(drop),
        Part::ReduxEncoder => Siglip::load(stored).map(drop),
        _ => load::vae(stored, Decoder::load).map(drop),
    }
}
