//! The one place that says which models exist, what each accepts and which files it is made of. The facts are in
//! `models.toml` and `files.toml`.

mod files;
mod tag;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

pub use files::{Component, File, Part};
pub use tag::Tag;

use crate::tensor::DType;

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "flux2-klein";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Catalogue {
    kinds: BTreeMap<Kind, Profile>,
    models: Vec<Model>,
}

static CATALOGUE: LazyLock<Catalogue> =
    LazyLock::new(|| toml::from_str(include_str!("models.toml")).expect("the catalogue is valid"));

/// Models of one kind are prompted, guided and scheduled alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Schnell,
    /// FLUX.1 dev and its fine-tunes.
    Dev1,
    Klein,
    KleinBase,
    Dev2,
}

impl Kind {
    pub fn profile(self) -> &'static Profile {
        &CATALOGUE.kinds[&self]
    }

    pub fn family(self) -> Family {
        self.profile().family
    }
}

impl std::fmt::Display for Kind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.profile().title)
    }
}

/// What a kind of model accepts.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub title: String,
    pub family: Family,
    pub guidance: Guidance,
    /// Every prompt is cut or padded to this length.
    pub text_tokens: usize,
    pub max_references: usize,
    /// The area that a reference is shrunk to: when it is alone, and when it is one of several.
    #[serde(default)]
    pub max_reference_pixels: [u64; 2],
    /// Whether it can start from a picture, with a strength and a mask.
    pub source_image: bool,
    pub max_pixels: u64,
    /// Width and height. The first is the default.
    pub recommended_sizes: Vec<[u32; 2]>,
}

/// A generation of the transformer and the VAE. The names are mold's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Family {
    #[serde(rename = "flux")]
    Flux1,
    #[serde(rename = "flux2")]
    Flux2,
}

/// What a model does with the guidance scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Guidance {
    Ignored,
    /// It is an input of the transformer.
    Embedded,
    /// It extrapolates from a second forward pass, on the negative prompt.
    ClassifierFree,
}

/// What the tiers of one model have in common.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    pub name: String,
    pub description: String,
    pub licence: String,
    pub kind: Kind,
    pub steps: u32,
    pub guidance: f32,
    pub sizes: Sizes,
    /// Its files have no `img_in`, `time_in`, `vector_in` or `guidance_in`, and borrow those of another of its kind.
    #[serde(default)]
    pub lacks_embedders: bool,
    /// A bare model name means the first.
    pub tiers: Vec<Tier>,
}

/// The published sizes. A file's own shapes overrule them.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sizes {
    pub width: usize,
    /// Double, then single.
    pub blocks: [usize; 2],
    pub encoder_width: usize,
    pub encoder_mlp: usize,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tier {
    pub name: String,
    /// Of most matrices in the blocks.
    pub format: DType,
    /// Names the files that it has besides its transformer.
    set: String,
}

impl Model {
    pub fn all() -> &'static [Self] {
        &CATALOGUE.models
    }

    /// The model that a file of this kind and width most resembles, for its defaults and its other parts.
    pub fn like(kind: Kind, width: usize) -> &'static Self {
        let of_kind = Self::all().iter().filter(|model| model.kind == kind);
        of_kind.min_by_key(|model| model.sizes.width.abs_diff(width)).expect("every kind has a model")
    }

    pub fn tags(&'static self) -> impl Iterator<Item = Tag> + Clone {
        self.tiers.iter().map(move |tier| Tag { model: self, tier })
    }
}
