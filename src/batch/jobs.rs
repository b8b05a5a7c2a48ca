//! A job file, read and checked, as the images that it asks for.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::lines;
use crate::engine::Checked;
use crate::engine::fields::{self, Defaults, Fields, Order, Resolver, reworded};
use crate::flux::catalogue::{File, Tag};
use crate::flux::demo;
use crate::{Engine, Error, ErrorKind, Parameters, Picture, Request, Result};

const MAX_BYTES: u64 = 256_000_000;
const MAX_IMAGES: usize = 1_000_000;
const MOST_PROBLEMS_SHOWN: usize = 50;
const FIELDS: &str = "prompt negative_prompt model width height steps guidance seed batch_size output_format \
    embed_metadata source_image strength mask_image edit_images lora loras precision step_cache dev_padding name";

pub struct Jobs {
    /// As messages name the file.
    label: String,
    /// What its paths are relative to.
    folder: PathBuf,
    is_json: bool,
    /// With their numbers, in order.
    lines: Vec<(usize, String)>,
    defaults: Defaults,
}

/// One image.
pub struct Unit {
    pub line: usize,
    pub seed: u64,
    pub file: String,
    /// Whether the job chose that name. Otherwise it holds the digest.
    pub is_named: bool,
    /// Of all that was asked of it.
    pub digest: String,
    pub model: Arc<str>,
    pub prompt: Arc<str>,
    /// The model and its adapters, spelt the same on every host.
    pub(super) weights: Arc<str>,
    pub(super) footprint: Arc<str>,
}

impl Unit {
    pub fn shares_weights(&self, other: &Self) -> bool {
        self.weights == other.weights
    }
}

impl Jobs {
    /// `-` is stdin.
    pub fn read(path: &Path, defaults: Defaults) -> Result<Self> {
        let (is_piped, mut bytes) = (path == Path::new("-"), Vec::new());
        let path = if is_piped { Path::new("stdin") } else { path };
        let read = match is_piped {
            true => std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes),
            false => std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)),
        };
        if read.map_err(|error| Error::file(path, format_args!("cannot be read: {error}")))? as u64 > MAX_BYTES {
            return Err(Error::file(path, "is over the limit of 256 MB. Split it"));
        }
        let unreadable =
            |line| Error::file(path, format_args!("line {line} is not readable text. Save the file as UTF-8"));
        let decoded = lines::decode(&bytes).map_err(unreadable)?;
        if decoded.is_guessed {
            log::warn!(
                "{} is not UTF-8, and is read as Windows-1252. If it is not that, save it as UTF-8",
                path.display()
            );
        }
        let lines = lines::lines(&decoded.text);
        // A prompt may itself be JSON, but then it has no field of that name.
        let is_job = |(_, line): (usize, &str)| line.starts_with(['{', '[', '"']) && line.contains("\"prompt\"");
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        let is_json = ["jsonl", "ndjson", "json"].iter().any(|known| extension == *known) || lines.clone().any(is_job);
        match lines.clone().next() {
            None => return Err(Error::file(path, "has no jobs. Write a prompt or a JSON object on each line")),
            Some((_, first)) if is_json && (first.starts_with('[') || first == "{") => {
                return Err(Error::file(
                    path,
                    "is one JSON document. Write each job as an object on a line of its own",
                ));
            }
            Some(_) => {}
        }
        let (label, folder) = (path.display().to_string(), path.parent().unwrap_or(path).to_owned());
        Ok(Self {
            label,
            folder,
            is_json,
            lines: lines.map(|(number, line)| (number, line.into())).collect(),
            defaults,
        })
    }

    /// Checks every line against its model, and gives the images in the order in which to render them. Files that are
    /// missing go to `download`, once all that can be checked without them has been.
    pub fn units(&self, engine: &Engine, download: impl FnOnce(&[&File]) -> Result<()>) -> Result<Vec<Unit>> {
        let mut missing = BTreeMap::new();
        let units = self.check(|request| match engine.prepare(request) {
            Ok(job) => Ok(Some(job.checked)),
            Err(error) => match engine.missing(request)?.1 {
                files if files.is_empty() => Err(error),
                files => {
                    missing.extend(files.into_iter().map(|file| (&file.path, file)));
                    Ok(None)
                }
            },
        })?;
        if missing.is_empty() {
            return Ok(units);
        }
        download(&Vec::from_iter(missing.into_values()))?;
        self.check(|request| engine.prepare(request).map(|job| Some(job.checked)))
    }

    /// `prepare` may pass over a line.
    fn check(&self, mut prepare: impl FnMut(&Request) -> Result<Option<Checked>>) -> Result<Vec<Unit>> {
        let (mut units, mut warnings) = (Vec::new(), BTreeMap::<String, Vec<usize>>::new());
        let (mut repeats, mut files) = (HashMap::<String, u64>::new(), HashMap::new());
        let mut count = |key: String, more: u64| {
            let seen = repeats.entry(key).or_default();
            std::mem::replace(seen, *seen + more)
        };
        self.for_each(|line, fields, order| {
            let (Some(job), batch) = (prepare(&order.request)?, order.request.batch) else { return Ok(()) };
            if units.len() + batch as usize > MAX_IMAGES {
                return Err(Error::request(format_args!("the limit is {MAX_IMAGES} images. Split the file")));
            }
            job.warnings.iter().for_each(|warning| warnings.entry(reworded(warning)).or_default().push(line));
            let Parameters { model, prompt, .. } = &job.parameters;
            let (weights, asked) = self.identity(fields, order, &job.parameters);
            // A line that is there twice asks for two pictures, but the same prompt in other settings keeps its seed.
            let first_seed = fields.seed.unwrap_or_else(|| {
                let first = order.request.seed.unwrap_or_else(|| seed_of(prompt));
                first.wrapping_add(count(format!("{:x}", Sha256::digest(&asked)), batch.into()))
            });
            let (model, prompt, weights, footprint): (Arc<str>, Arc<str>, Arc<str>, Arc<str>) =
                (model.as_str().into(), prompt.as_str().into(), weights.into(), job.footprint().into());
            for index in 0..batch {
                let seed = first_seed.wrapping_add(index.into());
                let digest = format!("{:x}", Sha256::digest(format!("{asked}{seed}")))[..16].to_owned();
                let (stem, number) = match &fields.name {
                    Some(name) => (stem_of(name)?.into(), (batch > 1).then_some(index.into())),
                    None => (format!("{}-{digest}", slug(&prompt)), Some(count(digest.clone(), 1)).filter(|&n| n > 0)),
                };
                let number = number.map(|number: u64| format!("-{number}")).unwrap_or_default();
                let file = format!("{stem}{number}.{}", order.format.extension());
                // Some shared folders do not tell capitals apart.
                match files.entry(file.to_lowercase()) {
                    Entry::Vacant(free) => free.insert(line),
                    Entry::Occupied(taken) => {
                        return Err(Error::request(format_args!(
                            "line {} has the name {file} too. Change one",
                            taken.get()
                        )));
                    }
                };
                let [model, prompt, weights, footprint] = [&model, &prompt, &weights, &footprint].map(Arc::clone);
                units.push(Unit {
                    line,
                    seed,
                    file,
                    is_named: fields.name.is_some(),
                    digest,
                    model,
                    prompt,
                    weights,
                    footprint,
                });
            }
            Ok(())
        })?;
        for (warning, lines) in warnings.iter().take(MOST_PROBLEMS_SHOWN) {
            let more = if lines.len() > 1 { format!(" and {} more", lines.len() - 1) } else { String::new() };
            log::warn!("{}, line {}{more}: {warning}", self.label, lines[0]);
        }
        units.sort_by(|a, b| (&a.weights, &a.prompt).cmp(&(&b.weights, &b.prompt)));
        Ok(units)
    }

    /// For one image. It reads the line's pictures again, so that a long file need not keep them.
    pub fn order(&self, unit: &Unit) -> Result<Order> {
        let text = &self.lines[self.lines.partition_point(|(number, _)| *number < unit.line)].1;
        let order = self.fields(text)?.order(&self.defaults, self)?;
        Ok(Order { request: Request { seed: Some(unit.seed), batch: 1, ..order.request }, ..order })
    }

    pub fn place(&self, line: usize) -> String {
        format!("{}, line {line}", self.label)
    }

    /// One error for all of these, by their lines, unless there are none.
    pub fn refuse(&self, problems: BTreeMap<usize, Error>) -> Result<()> {
        if problems.is_empty() {
            return Ok(());
        }
        let shown = problems.iter().take(MOST_PROBLEMS_SHOWN);
        let shown = shown.map(|(line, error)| format!("\n  line {line}: {}", reworded(&error.to_string())));
        let rest = problems.len().checked_sub(MOST_PROBLEMS_SHOWN + 1).map(|rest| format!("\n  and {} more", rest + 1));
        let (label, list) = (&self.label, String::from_iter(shown.chain(rest)));
        Err(Error::new(ErrorKind::InvalidRequest, format_args!("{label} has errors, so nothing was rendered:{list}")))
    }

    fn for_each(&self, mut check: impl FnMut(usize, &Fields, &Order) -> Result<()>) -> Result<()> {
        let mut check = |line, text| {
            let fields = self.fields(text)?;
            check(line, &fields, &fields.order(&self.defaults, self)?)
        };
        self.refuse(self.lines.iter().filter_map(|(line, text)| Some((*line, check(*line, text).err()?))).collect())
    }

    fn fields(&self, text: &str) -> Result<Fields> {
        if !self.is_json {
            return Ok(Fields { prompt: Some(text.replace("\\n", "\n")), ..Fields::default() });
        }
        let mut unknown = None;
        let mut fields: Fields = fields::parse(text, |path| _ = unknown.get_or_insert_with(|| path.to_string()))?;
        if let Some(name) = unknown {
            let name = name.replace(".?", "");
            let nearest = FIELDS.split(' ').min_by_key(|known| strsim::osa_distance(known, &name));
            let fix = match nearest.filter(|known| strsim::osa_distance(known, &name) <= 2) {
                Some(known) => format!("Did you mean `{known}`?"),
                None => format!("The fields are {}", FIELDS.replace(' ', ", ")),
            };
            return Err(Error::request(format_args!("there is no field `{name}`. {fix}")));
        }
        if fields.lora.is_some() && fields.loras.is_some() {
            return Err(Error::request("it has both `lora` and `loras`. List them all in `loras`"));
        }
        if let Some((_, extension)) = fields.name.as_deref().and_then(split_extension) {
            let format = fields.output_format.get_or_insert_with(|| extension.into());
            if fields::image_format(format)? != fields::image_format(extension)? {
                return Err(Error::request("the extension of `name` contradicts `output_format`. Change one of them"));
            }
        }
        Ok(fields)
    }

    /// What decides its weights, and what decides its file apart from the seed. Names of files rest on this, so a new
    /// setting may only add to it, and only where it is used. Paths are as they were written, so that a folder can move.
    fn identity(
        &self,
        fields: &Fields,
        Order { request, format, has_metadata }: &Order,
        set: &Parameters,
    ) -> (String, String) {
        let written = fields.model.as_ref().unwrap_or(&self.defaults.request.model);
        let model = if Tag::parse(written).is_ok() { &set.model } else { written };
        let paths: Vec<String> = match fields.named_loras() {
            Some(named) => named.iter().map(|lora| lora.path.clone()).collect(),
            None => request.loras.iter().map(|lora| lora.path.display().to_string()).collect(),
        };
        let scales = Vec::from_iter(request.loras.iter().map(|lora| lora.scale));
        let weights = json!([model, set.precision, paths, scales]);
        let digests = |pictures: &[Picture]| {
            Vec::from_iter(pictures.iter().map(|one| format!("{:x}", Sha256::digest(one.bytes()))))
        };
        let pictures = [&request.images, &request.references, request.mask.as_slice()].map(digests);
        let text = json!([set.prompt, set.negative_prompt, set.dev_padding]);
        let numbers = json!([set.width, set.height, set.steps, set.guidance, set.strength, set.step_cache]);
        let asked = json!([weights, set.replaced, text, numbers, pictures, format.name(), has_metadata]);
        (weights.to_string(), asked.to_string())
    }
}

impl Resolver for Jobs {
    fn model(&self, name: &str) -> Result<String> {
        let path = self.folder.join(name);
        let is_path = name != demo::NAME && Tag::parse(name).is_err() && (path.exists() || name.contains('/'));
        Ok(if is_path && !name.is_empty() { path.display().to_string() } else { name.into() })
    }

    fn lora(&self, name: &str) -> Result<PathBuf> {
        Ok(self.folder.join(name))
    }

    fn picture(&self, _: &str, name: &str) -> Result<Picture> {
        Picture::open(self.folder.join(name))
    }
}

/// torch reads only 32 bits of a seed.
fn seed_of(prompt: &str) -> u64 {
    let digest = Sha256::digest(prompt);
    u32::from_le_bytes([digest[0], digest[1], digest[2], digest[3]]).into()
}

/// The first words of a prompt, in letters and digits that any file system takes.
fn slug(prompt: &str) -> String {
    let words = prompt.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).take(6);
    let slug = String::from_iter(Vec::from_iter(words).join("-").to_lowercase().chars().take(40));
    if slug.is_empty() { "image".into() } else { slug.trim_end_matches('-').into() }
}

fn split_extension(name: &str) -> Option<(&str, &str)> {
    name.rsplit_once('.').filter(|(_, extension)| fields::image_format(extension).is_ok())
}

fn stem_of(name: &str) -> Result<&str> {
    let stem = split_extension(name).map_or(name, |(stem, _)| stem);
    let is_odd = |c: char| c.is_control() || c == '/' || c == '\\';
    if stem.is_empty() || stem.len() > 200 || stem.starts_with('.') || stem.contains(is_odd) {
        let rule = "Use a file name of up to 200 bytes, with no folder and no leading dot";
        return Err(Error::request(format_args!("`name` cannot be {name:?}. {rule}")));
    }
    Ok(stem)
}
