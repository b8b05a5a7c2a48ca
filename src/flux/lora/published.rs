//! The layers of each published architecture, to tell what an adapter was trained for.

use std::sync::LazyLock;

use super::Targets;
use crate::flux::catalogue::{Family, Kind, Model, Part, Tag};
use crate::flux::encoder::{Clip, LanguageModel, T5};
use crate::flux::synthetic;
use crate::flux::transformer::Transformer;

pub struct Architecture {
    pub name: &'static str,
    pub transformer: Targets,
    /// The transformer's layers and the text encoders'.
    pub networks: Targets,
}

pub static PUBLISHED: LazyLock<[Architecture; 4]> = LazyLock::new(|| {
    let models = [
        ("FLUX.1 (flux-dev, flux-schnell and their fine-tunes)", Kind::Dev1, 3072),
        ("FLUX.2 Klein 4B (flux2-klein, flux2-klein-base)", Kind::Klein, 3072),
        ("FLUX.2 Klein 9B (flux2-klein-9b, flux2-klein-base-9b)", Kind::Klein, 4096),
        ("FLUX.2 Dev (flux2-dev)", Kind::Dev2, 6144),
    ];
    models.map(|(name, kind, width)| {
        let tag = Model::like(kind, width).tags().next().expect("it has a tier");
        Architecture { name, transformer: transformer_of(tag), networks: networks_of(tag) }
    })
});

fn transformer_of(tag: Tag) -> Targets {
    let outline = synthetic::outline(tag, Part::Transformer);
    Transformer::load(outline, || unreachable!("it has its embedders")).expect("an outline loads").targets()
}

fn networks_of(tag: Tag) -> Targets {
    let (mut targets, outline) = (transformer_of(tag), |part| synthetic::outline(tag, part));
    if tag.model.kind.family() == Family::Flux1 {
        Clip::load(outline(Part::Clip)).expect("an outline loads").add_targets(&mut targets);
        T5::load(outline(Part::T5)).expect("an outline loads").add_targets(&mut targets);
    } else {
        LanguageModel::load(outline(Part::TextEncoder)).expect("an outline loads").add_targets(&mut targets);
    }
    targets
}
