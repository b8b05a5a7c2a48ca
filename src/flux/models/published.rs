//! The layers of each published architecture, to tell what an adapter was trained for.

use std::sync::LazyLock;

use super::catalogue::{Model, Tag};
use super::{Kind, Part, load, synthetic};
use crate::flux::nn::lora::Targets;

pub struct Architecture {
    pub name: &'static str,
    pub transformer: Targets,
    /// The transformer's layers and the text encoders'.
    pub networks: Targets,
}

pub static PUBLISHED: LazyLock<[Architecture; 5]> = LazyLock::new(|| {
    let models = [
        ("FLUX.1 (flux-dev, flux-schnell and their fine-tunes)", Kind::Dev1, 3072),
        ("FLUX.2 Klein 4B (flux2-klein, flux2-klein-base)", Kind::Klein, 3072),
        ("FLUX.2 Klein 9B (flux2-klein-9b, flux2-klein-base-9b)", Kind::Klein, 4096),
        ("FLUX.2 Dev (flux2-dev)", Kind::Dev2, 6144),
        ("FLUX 3 Klein (flux3-klein, flux3-klein-base)", Kind::Klein3, 3072),
    ];
    models.map(|(name, kind, width)| {
        let tag = Model::like(kind, width).tags().next().expect("it has a tier");
        Architecture { name, transformer: transformer_of(tag), networks: networks_of(tag) }
    })
});

fn transformer_of(tag: Tag) -> Targets {
    let shapes = synthetic::shapes_only(tag, Part::Transformer);
    load::transformer(shapes, tag.model.kind, || unreachable!("it has its embedders"))
        .expect("generated shapes load")
        .targets()
}

fn networks_of(tag: Tag) -> Targets {
    let mut targets = transformer_of(tag);
    for part in tag.model.kind.spec().encoders().map(|encoder| encoder.network.part()) {
        let encoder = load::text_encoder(synthetic::shapes_only(tag, part), part).expect("generated shapes load");
        encoder.add_targets(&mut targets);
    }
    targets
}
