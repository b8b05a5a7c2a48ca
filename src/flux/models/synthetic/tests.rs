//! The NVFP4 checkpoints, against what is reported of the published files.

use std::collections::BTreeMap;

use super::*;
use crate::Precision;
use crate::flux::models::catalogue::{Model, Sizes};
use crate::flux::models::pipeline::ImageGraph;
use crate::flux::models::{Condition, Conditioning, Sampling, load};
use crate::flux::nn::Grid;
use crate::flux::nn::vae::Decoder;
use crate::graph::Program;
use crate::tensor::Backend;
use crate::tensor::cpu::Cpu;

fn transformer(tag: &str) -> Pretrained {
    shapes_only(Tag::parse(tag).unwrap(), Part::Transformer)
}

/// The published file has its descriptions in its header, and its norms in BF16.
#[test]
fn flux_1_in_nvfp4_has_the_1464_tensors_of_the_published_file() {
    let (stored, mut counts) = (transformer("flux-dev:nvfp4"), BTreeMap::new());
    for (name, _, dtype) in stored.file.listing().filter(|(name, ..)| !name.ends_with("comfy_quant")) {
        let dtype = if name.contains("_norm") { DType::BF16 } else { dtype.unwrap() };
        *counts.entry(dtype.to_string()).or_insert(0) += 1;
    }
    let published = [("BF16", 514), ("F32", 532), ("F8_E4M3", 266), ("U8", 152)];
    assert_eq!(counts, published.map(|(dtype, count)| (dtype.to_owned(), count)).into());
}

#[test]
fn flux_2_dev_in_nvfp4_has_the_731_tensors_of_the_published_file() {
    let stored = transformer("flux2-dev:nvfp4");
    assert_eq!(stored.file.listing().filter(|(name, ..)| !name.ends_with("comfy_quant")).count(), 731);
}

#[test]
fn the_mix_of_formats_gives_the_sizes_that_are_reported_for_the_published_files() {
    for (tag, gb) in [("flux-dev:nvfp4", 9.19), ("flux2-klein:nvfp4", 2.46), ("flux2-dev:nvfp4", 21.04)] {
        let stored = transformer(tag);
        let sizes = stored.file.listing().map(|(_, shape, dtype)| dtype.unwrap().bytes(shape.iter().product()));
        let found = sizes.sum::<usize>() as f64 / 1e9;
        assert!((found - gb).abs() < 0.01, "{tag}: {found}");
    }
}

#[test]
fn random_nvfp4_weights_decode_to_about_the_deviation_of_the_others() {
    let stored = network(Tag::parse("flux2-klein:nvfp4").unwrap(), Part::Transformer);
    let values = stored.file.weight("double_blocks.0.img_attn.proj", &[3072, 3072]).unwrap().values();
    let deviation = (values.iter().map(|&x| f64::from(x * x)).sum::<f64>() / values.len() as f64).sqrt();
    assert!((0.9..1.1).contains(&(deviation / f64::from(DEVIATION))), "{deviation}");
}

/// Returns the tag with two narrow blocks of each kind, which a CPU runs at once.
fn narrow(name: &str) -> Tag {
    let Tag { model, tier } = Tag::parse(name).unwrap();
    let sizes = Sizes { width: 256, blocks: vec![2, 2], encoder_width: 128, encoder_mlp: 128 };
    let (name, description, licence, tiers) = Default::default();
    Tag { model: Box::leak(Box::new(Model { name, description, licence, sizes, tiers, ..*model })), tier }
}

#[test]
fn a_step_on_random_nvfp4_weights_moves_the_latent_and_keeps_it_finite() {
    for tag in ["flux-dev:nvfp4", "flux2-dev:nvfp4"].map(narrow) {
        let transformer =
            load::transformer(network(tag, Part::Transformer), tag.model.kind, || unreachable!()).unwrap();
        let decoder = load::vae(shapes_only(tag, Part::Vae), Decoder::load).unwrap();
        for precision in [Precision::Exact, Precision::Fp4] {
            let usual = Sampling::new(tag.model.kind.spec(), Grid { width: 2, height: 2 }, &[1.0, 0.0], 4.0);
            let (sampling, text) = (Sampling { precision, ..usual }, Conditioning(vec![Condition::Text(4)]));
            let (adapters, at_load) = Default::default();
            let image = ImageGraph::new(Backend::Cpu, &transformer, &decoder, &adapters, &text, sampling, &at_load);
            let mut program = Program::isolated(&Cpu::detect(), &image.graph).unwrap();
            let mut rng = fastrand::Rng::with_seed(1);
            for view in [image.text.sequence, image.times, image.latent].into_iter().chain(image.text.pooled) {
                program.write(view, &random::weights(&mut rng, view.dtype, view.rows * view.cols, 1.0)).unwrap();
            }
            let before = program.read_values(image.latent).unwrap();
            program.run(image.prepare).unwrap();
            image.schedule.iter().for_each(|values| program.copy(values.row(0), values.current).unwrap());
            program.run(image.step).unwrap();
            let after = program.read_values(image.latent).unwrap();
            assert!(after != before && after.iter().all(|x| x.abs() < 10.0), "{precision}: {after:?}");
        }
    }
}
