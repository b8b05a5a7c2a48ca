//! A tag's row in a list of models.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;

use super::comfy::Transformer;
use super::{Store, Variants};
use crate::Result;
use crate::flux::models::catalogue::{File, Model, Tag};
use crate::flux::models::{Guidance, InputChannels, Kind, Part, Profile};

/// A tag, and how much of it is here. Where mold's API has the same field, it has the same name.
#[derive(Clone, Serialize)]
pub struct Entry {
    pub name: String,
    pub family: &'static str,
    pub description: String,
    pub licence: &'static str,
    /// Whether any of the tag's files needs a token.
    pub gated: bool,
    pub downloaded: bool,
    /// The size of all the tag's files, shared ones included. It is `None` while that of any is unknown.
    pub size_bytes: Option<u64>,
    pub remaining_download_bytes: Option<u64>,
    /// The size and what is left to download, of only those files whose size is known.
    #[serde(skip)]
    pub known_bytes: [u64; 2],
    pub kind: Kind,
    pub lacks_embedders: bool,
    pub default_steps: u32,
    pub default_guidance: f32,
    pub default_width: u32,
    pub default_height: u32,
    pub recommended_dimensions: Vec<Dimensions>,
    pub capabilities: Capabilities,
}

#[derive(Clone, Serialize)]
pub struct Dimensions {
    pub width: u32,
    pub height: u32,
}

#[derive(Clone, Serialize)]
pub struct Capabilities {
    pub guidance: Guidance,
    pub negative_prompt: bool,
    pub text_tokens: usize,
    pub max_references: usize,
    pub source_image: bool,
    pub max_pixels: u64,
    pub max_side: u32,
    pub outpaint: bool,
    pub controlnet: bool,
    pub redux: bool,
    /// The fields of the pictures that it cannot run without. For Fill, `outpaint` may stand for the mask.
    pub needs: &'static [&'static str],
}

impl Capabilities {
    /// Describes a kind of model. `add_on` is the ControlNet or Redux that its tag stands for.
    pub fn new(kind: Kind, add_on: Option<Part>) -> Self {
        let Profile {
            guidance,
            text_tokens,
            max_references,
            source_image,
            max_pixels,
            max_side,
            input_channels,
            add_ons,
            ..
        } = *kind.profile();
        Self {
            guidance,
            negative_prompt: guidance == Guidance::ClassifierFree,
            text_tokens,
            max_references,
            source_image,
            max_pixels,
            max_side,
            outpaint: input_channels == Some(InputChannels::Fill),
            controlnet: add_ons,
            redux: add_ons,
            needs: match (input_channels, add_on) {
                (Some(InputChannels::Fill), _) => &["source_image", "mask_image"],
                (Some(InputChannels::Control), _) | (_, Some(Part::ControlNet)) => &["control_image"],
                (_, Some(_)) => &["redux_image"],
                (None, None) => &[],
            },
        }
    }
}

impl Entry {
    pub(crate) fn new(store: &Store, tag: Tag, variants: &Variants) -> Result<Self> {
        let files = store.components(tag, variants)?.into_iter().flat_map(|(_, component)| &component.files);
        Ok(Self::with_files(store, tag, &Vec::from_iter(files), store.files_to_pull(tag, variants)?))
    }

    /// Describes the tag that lends a transformer of the user's own its defaults, with only the files that it lends too.
    pub(crate) fn lending_to(store: &Store, path: &Path, transformer: &Transformer) -> Result<Self> {
        let (tag, variants) =
            (store.cheapest_tag(Model::like(transformer.kind, transformer.width)), Variants::default());
        let own = transformer.bundled.iter().chain(&[Part::Transformer]);
        let mut own = BTreeMap::from_iter(own.map(|&part| (part, path.to_owned())));
        own.extend(store.stand_ins(tag, &variants, &own)?.paths);
        let lent = store.components(tag, &variants)?.into_iter().filter(|(part, _)| !own.contains_key(part));
        let files = Vec::from_iter(lent.flat_map(|(_, component)| &component.files));
        Ok(Self::with_files(store, tag, &files, files.clone()))
    }

    fn with_files(store: &Store, tag: Tag, files: &[&File], mut missing: Vec<&File>) -> Self {
        let (model, profile, files) = (tag.model, tag.model.kind.profile(), files.iter());
        missing.retain(|file| store.find(file).is_none());
        let sizes = files.clone().map(|file| store.size(file));
        let remaining = missing.iter().map(|file| store.remaining_bytes(file));
        let [default_width, default_height] = profile.recommended_sizes[0];
        let dimensions = profile.recommended_sizes.iter().map(|&[width, height]| Dimensions { width, height });
        Self {
            name: tag.to_string(),
            family: profile.family,
            description: model.description.clone(),
            licence: &model.licence,
            gated: files.clone().any(|file| file.gated),
            downloaded: missing.is_empty(),
            size_bytes: sizes.clone().sum(),
            remaining_download_bytes: remaining.clone().sum(),
            known_bytes: [sizes.flatten().sum(), remaining.flatten().sum()],
            kind: model.kind,
            lacks_embedders: model.lacks_embedders,
            default_steps: model.steps,
            default_guidance: model.guidance,
            default_width,
            default_height,
            recommended_dimensions: dimensions.collect(),
            capabilities: Capabilities::new(model.kind, tag.add_on()),
        }
    }
}
