//! The one place that says which models exist and which files each is made of. The facts are in
//! `models.toml` and `files.toml`.

mod files;
mod tag;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::Kind;
use crate::tensor::DType;
pub use files::{Component, File};
pub use tag::Tag;

/// The model that runs when none is named.
pub const DEFAULT_MODEL: &str = "flux2-klein";
/// The model whose Redux and SigLIP are used when none are named.
pub const REDUX_MODEL: &str = "flux-redux";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Catalogue {
    models: Vec<Model>,
}

static CATALOGUE: LazyLock<Catalogue> =
    LazyLock::new(|| toml::from_str(include_str!("models.toml")).expect("the catalogue is valid"));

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
    /// Whether its files lack `img_in`, `time_in`, `vector_in` and `guidance_in`, and take them from another model.
    #[serde(default)]
    pub lacks_embedders: bool,
    /// The tiers. A bare model name means the first.
    pub tiers: Vec<Tier>,
}

/// The published sizes. A file's own shapes overrule them.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sizes {
    pub width: usize,
    /// How many blocks there are of each kind that the family has.
    pub blocks: Vec<usize>,
    pub encoder_width: usize,
    pub encoder_mlp: usize,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tier {
    pub name: String,
    /// The format of most matrices in the blocks.
    pub format: DType,
    /// The formats of the others, by how their layers' names end.
    #[serde(default)]
    except: BTreeMap<String, DType>,
    /// The name of the set of files that it has besides its transformer.
    set: String,
    /// The tag whose transformer it has, if it has none of its own.
    transformer: Option<String>,
    /// The name of a further set, which holds a ControlNet or Redux.
    add_ons: Option<String>,
    /// The sizes of that ControlNet.
    pub controlnet: Option<ControlNetSizes>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ControlNetSizes {
    pub format: DType,
    pub blocks: Vec<usize>,
    pub modes: usize,
}

impl Tier {
    /// Returns the format of a layer in a block, which is named as Black Forest Labs name it.
    pub fn format_of(&self, layer: &str) -> DType {
        self.except.iter().find(|(end, _)| layer.ends_with(*end)).map_or(self.format, |(_, &format)| format)
    }
}

impl Model {
    pub fn all() -> &'static [Self] {
        &CATALOGUE.models
    }

    /// Returns the model that a file of this kind and width most resembles, for its defaults and its other parts.
    pub fn like(kind: Kind, width: usize) -> &'static Self {
        let of_kind = Self::all().iter().filter(|model| model.kind == kind);
        of_kind.min_by_key(|model| model.sizes.width.abs_diff(width)).expect("every kind has a model")
    }
}
