//! The published files behind each tag.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::Deserialize;

use super::Tag;
use crate::flux::models::Part;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Published {
    transformers: BTreeMap<String, Component>,
    sets: BTreeMap<String, BTreeMap<Part, Component>>,
    variants: BTreeMap<String, Vec<Variant>>,
}

static PUBLISHED: LazyLock<Published> =
    LazyLock::new(|| toml::from_str(include_str!("files.toml")).expect("the list of files is valid"));

/// One file, or the shards of one network in order.
#[derive(Debug, Deserialize)]
#[serde(from = "Listing")]
pub struct Component {
    pub files: Vec<File>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    /// The repository on the Hugging Face hub, as `owner/name`.
    pub repo: String,
    /// The path within the repository.
    pub name: String,
    /// The path within a models folder. Several tags may share it.
    pub path: PathBuf,
    /// The size and the hash, where they are known. A download takes both from the hub.
    pub bytes: Option<u64>,
    pub sha256: Option<String>,
    /// Whether the repository needs a token, and its licence accepted.
    pub gated: bool,
}

/// A quantised encoder.
#[derive(Debug, Deserialize)]
pub struct Variant {
    pub name: String,
    #[serde(flatten)]
    pub component: Component,
}

#[derive(Deserialize)]
struct Listing {
    repo: String,
    #[serde(default)]
    gated: bool,
    folder: PathBuf,
    files: Vec<Listed>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Listed {
    name: String,
    bytes: Option<u64>,
    sha256: Option<String>,
}

impl From<Listing> for Component {
    fn from(Listing { repo, gated, folder, files }: Listing) -> Self {
        let file = |Listed { name, bytes, sha256 }| {
            let path = folder.join(&name);
            File { repo: repo.clone(), name, path, bytes, sha256, gated }
        };
        Self { files: files.into_iter().map(file).collect() }
    }
}

impl Tag {
    /// Returns the transformer and then the other parts, with the unquantised encoder.
    pub fn components(self) -> impl Iterator<Item = (Part, &'static Component)> {
        let sets = [&self.tier.set].into_iter().chain(&self.tier.add_ons).flat_map(|name| &PUBLISHED.sets[name]);
        let transformer = &PUBLISHED.transformers[&self.tier.transformer.clone().unwrap_or_else(|| self.to_string())];
        [(Part::Transformer, transformer)].into_iter().chain(sets.map(|(&part, component)| (part, component)))
    }

    /// Returns the ControlNet or Redux that it stands for, if any.
    pub fn add_on(self) -> Option<Part> {
        self.components().map(|(part, _)| part).find(|part| part.is_add_on())
    }

    pub fn component(self, part: Part) -> Option<&'static Component> {
        self.components().find(|(own, _)| *own == part).map(|(_, component)| component)
    }

    /// Returns the quantised encoders that can stand in for its T5 or its Qwen3, best first.
    pub fn variants(self) -> &'static [Variant] {
        PUBLISHED.variants.get(&self.tier.set).map_or(&[], Vec::as_slice)
    }
}
