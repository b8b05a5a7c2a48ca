//! Checkpoints with a tag's real shapes and formats but generated weights, for plans and timings with no download.
//!
//! They go through the same loaders as files do. All matrices of one format are windows on one pool of random values,
//! so they take little time and host memory to make. A GPU still gets its own copy of each.

mod comfy;
mod listing;
mod networks;

use self::listing::{POOL_PERIOD, Pool};
use self::networks::listing;
use super::Part;
use super::catalogue::Tag;
use crate::flux::nn::Pretrained;
use crate::tensor::{DType, random};

/// The weights' standard deviation, which is about right for these widths. The norms between layers absorb the rest.
const DEVIATION: f32 = 0.015;

/// Returns a network of a tag, with random weights.
pub fn network(tag: Tag, part: Part) -> Pretrained {
    let mut rng = fastrand::Rng::with_seed(0);
    listing(tag, part).generate(part, |pool, values| {
        let period = match pool {
            Pool::Weights(DType::F32) => 1f32.to_le_bytes().repeat(POOL_PERIOD),
            Pool::Weights(dtype) => random::weights(&mut rng, dtype, POOL_PERIOD, DEVIATION),
            Pool::BlockScales => random::scale_words(&mut rng, DType::NVFP4, POOL_PERIOD / 4, false),
        };
        period.repeat(values / POOL_PERIOD)
    })
}

/// Returns a network of a tag with zeros for weights, which cost nothing until they are read. It is for plans.
pub fn shapes_only(tag: Tag, part: Part) -> Pretrained {
    listing(tag, part).generate(part, |pool, values| vec![0; pool.dtype().bytes(values)])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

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
}
