//! Checks each job against its model, and lists the images that they ask for.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::Jobs;
use super::jobs::{MAX_IMAGES, MAX_PROBLEMS_SHOWN};
use super::naming::{Identity, seed_of, slug, stem_of};
use crate::base::message::{Audience, Spell};
use crate::engine::resolve::ResolvedRequest;
use crate::flux::models::catalogue::File;
use crate::json::{Fields, ImageSpec};
use crate::{Engine, Error, Parameters, Request, Result};

/// One image to render.
pub struct Unit {
    pub line: usize,
    pub seed: u64,
    pub file: String,
    /// Whether the job chose the file's name. Otherwise the name holds the digest.
    pub is_named: bool,
    /// The digest of the request and the seed.
    pub digest: String,
    /// The digest of the content of the model's and the adapters' files.
    pub files_digest: Arc<str>,
    pub model: Arc<str>,
    /// The prompt, before any expansion.
    pub prompt: Arc<str>,
    pub(super) is_expanded: bool,
    /// Whether the image's file records its prompt. If not, neither does a contact sheet.
    pub(super) has_metadata: bool,
    /// The model and its adapters, spelt the same on every host.
    pub(super) weights: Arc<str>,
    pub(super) footprint: Arc<str>,
}

impl Unit {
    pub fn shares_weights(&self, other: &Self) -> bool {
        self.weights == other.weights
    }
}

#[derive(Default)]
pub struct WorkList {
    /// The units, in the order in which to render them.
    pub units: Vec<Unit>,
    /// The pictures that jobs read.
    pub inputs: BTreeSet<PathBuf>,
    /// How many images have been requested with the same settings, by the digest of those settings.
    repeats: HashMap<[u8; 32], u64>,
    /// The line that has each name, in lower case, since some shared folders do not tell capitals apart.
    files: HashMap<String, usize>,
    /// Interned strings, since most jobs have the same model and footprint.
    texts: HashSet<Arc<str>>,
}

impl WorkList {
    /// Counts `more` of a kind, and returns how many came before.
    fn count(&mut self, kind: &str, more: u64) -> u64 {
        let seen = self.repeats.entry(Sha256::digest(kind).into()).or_default();
        std::mem::replace(seen, *seen + more)
    }

    fn intern(&mut self, text: &str) -> Arc<str> {
        let shared = self.texts.get(text).cloned().unwrap_or_else(|| text.into());
        self.texts.insert(shared.clone());
        shared
    }

    fn add(
        &mut self,
        line: usize,
        fields: &Fields,
        spec: &ImageSpec,
        job: &ResolvedRequest,
        model: &str,
    ) -> Result<()> {
        let identity = Identity::new(model, fields, spec, job);
        let (request, Parameters { model, prompt, .. }) = (&spec.request, &job.parameters);
        if self.units.len() + request.batch as usize > MAX_IMAGES {
            return Err(Error::request(format_args!("the limit is {MAX_IMAGES} images. Split the file")));
        }
        self.inputs.extend(request.pictures().flat_map(|picture| picture.name().canonicalize()));

        // A line that is there twice asks for two pictures, but the same prompt in other settings keeps its seed.
        let first_seed = fields.seed.unwrap_or_else(|| {
            let name = fields.name.as_deref().unwrap_or_default();
            let repeats = self.count(&format!("{}{name}", identity.asked), request.batch.into());
            request.seed.unwrap_or_else(|| seed_of(prompt, name)).wrapping_add(repeats)
        });
        let shared =
            [model, prompt, &identity.weights, &job.footprint(), &job.files_digest()].map(|text| self.intern(text));
        for index in 0..u64::from(request.batch) {
            let seed = first_seed.wrapping_add(index);
            let digest = identity.digest(seed);
            let (stem, number) = match &fields.name {
                Some(name) => (stem_of(name)?.into(), (request.batch > 1).then_some(index)),
                None => {
                    (format!("{}-{digest}", slug(prompt)), Some(self.count(&digest, 1)).filter(|&before| before > 0))
                }
            };
            let number = number.map(|number| format!("-{number}")).unwrap_or_default();
            let file = format!("{stem}{number}.{}", spec.encoding.format.extension());
            let owner = *self.files.entry(file.to_lowercase()).or_insert(line);
            if owner != line {
                return Err(Error::request(format_args!("line {owner} has the name {file} too. Change one")));
            }
            let ([model, prompt, weights, footprint, files_digest], is_named) = (shared.clone(), fields.name.is_some());
            let is_expanded = job.question.is_some();
            let unit = Unit {
                line,
                seed,
                file,
                is_named,
                digest,
                files_digest,
                model,
                prompt,
                is_expanded,
                has_metadata: spec.encoding.has_metadata,
                weights,
                footprint,
            };
            self.units.push(unit);
        }
        Ok(())
    }
}

impl Jobs {
    /// Checks every line against its model. Files that are missing go to `download`, once all
    /// that can be checked without them has been.
    pub fn work_list(&self, engine: &Engine, download: impl FnOnce(&[&File]) -> Result<()>) -> Result<WorkList> {
        let mut missing = BTreeMap::new();
        let work_list = self.check(|request| match engine.prepare(request) {
            Ok(job) => Ok(Some(job.resolved)),
            Err(error) => match engine.missing(request)?.1 {
                files if files.is_empty() => Err(error),
                files => {
                    missing.extend(files.into_iter().map(|file| (&file.path, file)));
                    Ok(None)
                }
            },
        })?;
        if missing.is_empty() {
            return Ok(work_list);
        }
        download(&Vec::from_iter(missing.into_values()))?;
        self.check(|request| engine.prepare(request).map(|job| Some(job.resolved)))
    }

    /// Builds the list of units. `prepare` may skip a line, by returning `None`.
    fn check(&self, mut prepare: impl FnMut(&Request) -> Result<Option<ResolvedRequest>>) -> Result<WorkList> {
        let (mut work_list, mut warnings) = (WorkList::default(), BTreeMap::<String, Vec<usize>>::new());
        let mut first_hint = None;
        self.for_each(|line, fields, spec| {
            let Some(job) = prepare(&spec.request)? else { return Ok(()) };
            spec.encoding.check_size(job.parameters.width, job.parameters.height)?;
            for warning in &job.warnings {
                warnings.entry(warning.spell(Audience::JobFile)).or_default().push(line);
            }
            first_hint = first_hint.or(job.hint.map(|hint| (line, hint)));
            work_list.add(line, fields, spec, &job, self.model_of(fields))
        })?;
        for (warning, lines) in warnings.iter().take(MAX_PROBLEMS_SHOWN) {
            let more = if lines.len() > 1 { format!(" and {} more", lines.len() - 1) } else { String::new() };
            log::warn!("{}{more}: {warning}", self.place(lines[0]));
        }
        if let Some((line, hint)) = first_hint {
            log::info!("{}: {hint}", self.place(line));
        }
        work_list.units.sort_by(|a, b| (&a.weights, &a.prompt).cmp(&(&b.weights, &b.prompt)));
        Ok(work_list)
    }

    /// Resolves the request for a unit's one image, and checks that its files have not changed.
    pub(super) fn prepare(&self, unit: &Unit, engine: &Engine) -> Result<(ImageSpec, ResolvedRequest)> {
        let (fields, mut spec) = self.job(unit.line)?;
        (spec.request.seed, spec.request.batch) = (Some(unit.seed), 1);
        let job = engine.prepare(&spec.request)?.resolved;
        let digest = Identity::new(self.model_of(&fields), &fields, &spec, &job).digest(unit.seed);
        if digest != unit.digest || job.files_digest() != *unit.files_digest {
            return Err(changed());
        }
        Ok((spec, job))
    }
}

pub(super) fn changed() -> Error {
    Error::request("a file that it reads has changed since the batch began. Run the batch again")
}
