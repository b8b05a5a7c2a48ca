//! Picks the user's own files for the parts of a model that would otherwise be downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::header::{Content, Network, TextWidths, Transformer};
use super::originals::{self, Verdict, letters_and_digits, telling_name};
use super::scan::{Found, Scan};
use super::walk::Place;
use crate::base::message::{Message, message};
use crate::flux::models::catalogue::{Component, Tag};
use crate::flux::models::identify::Identity;
use crate::flux::models::{EncoderSpec, Part, gguf_tokenizer};
use crate::io::Checkpoint;
use crate::io::file_names::is_anonymous;
use crate::store::{Store, Variants};
use crate::tensor::DType;
use crate::{Options, Result};

/// FLUX.1's tokenizers in ComfyUI's and Forge's own source, which lies beside their models folders.
const SHIPPED: [(Part, &str); 4] = [
    (Part::ClipTokenizer, "comfy/sd1_tokenizer/vocab.json"),
    (Part::T5Tokenizer, "comfy/text_encoders/t5_tokenizer/tokenizer.json"),
    (Part::ClipTokenizer, "backend/huggingface/black-forest-labs/FLUX.1-dev/tokenizer/vocab.json"),
    (Part::T5Tokenizer, "backend/huggingface/black-forest-labs/FLUX.1-dev/tokenizer_2/tokenizer.json"),
];

/// A token is a square of four pixels of the latent.
const TOKEN_CELLS: usize = 4;
/// A few small tensors may be packed even in a file that counts as unquantised.
const UNQUANTISED_BITS: f32 = 15.0;

#[derive(Default)]
pub struct StandIns {
    pub paths: BTreeMap<Part, PathBuf>,
    /// The parts whose files fit, but may be fine-tunes. `pull` still fetches the published ones.
    pub guessed: Vec<Part>,
    pub warnings: Vec<Message>,
    /// For each part that has no stand-in though some file has its tensors, why that file is not used.
    pub passed_over: Vec<String>,
}

impl Store<'_> {
    /// Reads the models and their parts that the models folder holds as ComfyUI or Forge would.
    pub(crate) fn scan(&self) -> Result<std::sync::Arc<Scan>> {
        let Options { models_dir, cache_dir, .. } = self.options;
        Scan::of(&Place::Models(models_dir.clone()), cache_dir.as_deref())
    }

    /// Returns a spelling of a model's name that is the same for all spellings, if the name is that of such a file.
    pub(crate) fn listed_model(&self, name: &str) -> Result<Option<String>> {
        // A file in the working folder would be taken for the short name.
        let spelling = |found: &Found| match Path::new(&found.name).exists() {
            true => found.file.path.display().to_string(),
            false => found.name.clone(),
        };
        Ok(self.scan()?.model(name)?.map(spelling))
    }

    /// Finds a published transformer, ControlNet or Redux under its published name. Its header must agree.
    pub(crate) fn copy_of(&self, tag: Tag, part: Part, component: &Component) -> Option<PathBuf> {
        let (scan, published) = (self.scan().ok()?, component.files.first()?);
        let (name, repo) = (file_name(component), letters_and_digits(published.repo.rsplit('/').next()?));
        let is_it = |found: &&Found| {
            let is_unquantised = found.header.as_ref().is_ok_and(|header| header.bits > UNQUANTISED_BITS);
            let (fits, has_format) = match found.content() {
                Content::Transformer(own) => (
                    part == Part::Transformer && own.kind.by_tensors() == tag.model.kind.by_tensors(),
                    tag.tier.format == DType::BF16 && is_unquantised,
                ),
                Content::Part(own) => (own.part == part, true),
                _ => (false, false),
            };
            // What is published under no name of its own is kept under its repository's.
            fits && match is_anonymous(name) {
                true => has_format && letters_and_digits(&telling_name(&found.file)) == repo,
                false => found.file.file_name().eq_ignore_ascii_case(name),
            }
        };
        let copies = Vec::from_iter(scan.usable().filter(is_it).map(|found| &found.file));
        let pinned = copies.iter().find(|copy| Some(copy.bytes) == published.bytes);
        Some(pinned.or(copies.first().filter(|_| copies.len() == 1))?.path.clone())
    }

    /// Finds files for those of a tag's parts that are neither `given` nor installed.
    pub(crate) fn stand_ins(&self, tag: Tag, variants: &Variants, given: &BTreeMap<Part, PathBuf>) -> Result<StandIns> {
        let (components, mut found) = (BTreeMap::from_iter(self.components(tag, variants)?), StandIns::default());
        let lacks = |part: Part| !given.contains_key(&part) && self.locate(components[&part]).is_none();
        if !components.keys().any(|&part| lacks(part)) {
            return Ok(found);
        }
        let (scan, spec) = (self.scan()?, tag.model.kind.spec());
        for (&part, component) in components.iter().filter(|(part, _)| **part == Part::Transformer || part.is_add_on())
        {
            let Some(copy) = lacks(part).then(|| self.copy_of(tag, part, component)).flatten() else { continue };
            let pinned = component.files[0].bytes.filter(|_| !is_anonymous(file_name(component)));
            let sizes = scan.at(&copy).map(|own| own.file.bytes).zip(pinned).filter(|(own, pinned)| own != pinned);
            found.warnings.extend(sizes.map(|(own, pinned)| {
                message!("{} is taken for {tag} by its name, but has {own} bytes, and that has {pinned}", copy)
            }));
            found.paths.insert(part, copy);
        }
        let in_use = |found: &StandIns, part: Part| {
            let published = || self.locate(components[&part])?.into_iter().next();
            given.get(&part).or(found.paths.get(&part)).cloned().or_else(published)
        };

        let has_parts = scan.usable().any(|found| matches!(found.content(), Content::Part(_)));
        let transformer = has_parts.then(|| in_use(&found, Part::Transformer)).flatten().and_then(|path| {
            let listed = scan.at(&path).and_then(Found::transformer).cloned();
            listed.or_else(|| Checkpoint::open(&path).and_then(Transformer::of).ok())
        });
        let reads = transformer.map_or(TextWidths::published(tag.model), |transformer| transformer.reads);
        if lacks(Part::Vae) {
            let fitting = fitting(&scan, Identity::Vae(spec.vae), TOKEN_CELLS * spec.vae.channels);
            found.pick(Part::Vae, components[&Part::Vae], fitting);
        }
        for (EncoderSpec { network, template, .. }, width) in spec.encoders().zip([reads.sequence, reads.pooled]) {
            let (part, fitting) = (network.part(), fitting(&scan, Identity::Encoder(network), width));
            if lacks(part) {
                let is_unquantised = tag.component(part).is_some_and(|own| std::ptr::eq(own, components[&part]));
                let is_variant = |own: &Candidate| match is_unquantised {
                    true => own.bits > UNQUANTISED_BITS,
                    false => own.found.file.file_name().eq_ignore_ascii_case(file_name(components[&part])),
                };
                let is_open = !variants.chooses(part) || tag.variants().is_empty();
                found.pick(part, components[&part], fitting.iter().copied().filter(|own| is_open || is_variant(own)));
            }
            if lacks(template.part) {
                let holds_one = |path: &PathBuf| match scan.at(path).map(Found::content) {
                    Some(Content::Part(network)) => network.has_tokenizer,
                    _ => Checkpoint::open(path).is_ok_and(|file| gguf_tokenizer::is_in(&file)),
                };
                let mut others = fitting.iter().filter(|own| own.verdict == Verdict::Original);
                let other = || others.find(|own| own.network.has_tokenizer).map(|own| own.found.file.path.clone());
                let path =
                    in_use(&found, part).filter(holds_one).or_else(|| self.shipped(template.part)).or_else(other);
                found.paths.extend(path.map(|path| (template.part, path)));
            }
        }
        Ok(found)
    }

    fn shipped(&self, tokenizer: Part) -> Option<PathBuf> {
        let program = std::path::absolute(&self.options.models_dir).ok()?.parent()?.to_owned();
        let own = SHIPPED.iter().filter(|(part, _)| *part == tokenizer);
        own.map(|(_, path)| program.join(path)).find(|path| path.is_file())
    }
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    found: &'a Found,
    network: &'a Network,
    bits: f32,
    verdict: Verdict,
}

fn fitting(scan: &Scan, identity: Identity, width: usize) -> Vec<Candidate<'_>> {
    let description = identity.to_string();
    Vec::from_iter(scan.usable().filter_map(|found| {
        let header = found.header.as_ref().ok().filter(|header| header.description == description)?;
        let Content::Part(network) = &header.content else { return None };
        let verdict = || originals::judge(&found.file, identity, network.mentions_flux);
        (network.width == width).then(|| Candidate { found, network, bits: header.bits, verdict: verdict() })
    }))
}

impl StandIns {
    /// Takes the most precise of the originals. Without one, it takes a file of unknown origin if there is no other.
    fn pick<'a>(&mut self, part: Part, published: &Component, fitting: impl IntoIterator<Item = Candidate<'a>>) {
        let (fitting, flag) = (Vec::from_iter(fitting), part.flag());
        let with = |verdict| fitting.iter().filter(move |own| own.verdict == verdict);
        let rank = |own: &&Candidate| {
            let file = &own.found.file;
            let is_published = (Some(file.bytes) == published.files[0].bytes, file.file_name() == file_name(published));
            ((10.0 * own.bits).round() as u32, is_published, std::cmp::Reverse(file.relative.len()))
        };
        let path = match (with(Verdict::Original).max_by_key(rank), &Vec::from_iter(with(Verdict::Unknown))[..]) {
            (Some(best), _) => &best.found.file.path,
            (None, [only]) => {
                let path = &only.found.file.path;
                let doubt = "is the only file that fits, but its name does not say that it is the original";
                self.warnings.push(message!("{} {doubt}. To settle it, name it or another with {flag}", path));
                self.guessed.push(part);
                path
            }
            (None, _) => {
                let names = Vec::from_iter(fitting.iter().map(|own| &*own.found.file.relative)).join(", ");
                let cause = "the tensors fit, but other models have the same, and the name does not settle it";
                let text = format!("passed over {names}: {cause}. If one is right, name it with {flag}");
                return self.passed_over.extend((!fitting.is_empty()).then_some(text));
            }
        };
        self.paths.insert(part, path.clone());
    }
}

fn file_name(component: &Component) -> &str {
    component.files[0].name.rsplit('/').next().unwrap_or_default()
}
