//! Checkpoints with a tag's real shapes and formats but generated weights, for plans and timings with no download.
//!
//! They go through the same loaders as files do. All matrices of one format are windows on one pool of random values,
//! so they take little time and host memory to make. A GPU still gets its own copy of each.

mod comfy;
mod listing;
mod networks;
#[cfg(test)]
mod tests;

use self::listing::{DEVIATION, POOL_PERIOD, Pool};
use self::networks::listing;
use super::Part;
use super::catalogue::Tag;
use crate::flux::nn::Pretrained;
use crate::tensor::{DType, random};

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
