//! The noise levels that the sampler steps through, and their embedding.

use super::catalogue::Kind;
use crate::tensor::{DType, HostTensor};

/// The width of a noise level's embedding.
pub const EMBEDDING_SIZE: usize = 256;

/// `steps + 1` noise levels from 1 to 0, for an image of `tokens`.
pub fn sigmas(kind: Kind, steps: usize, tokens: usize) -> Vec<f32> {
    let shift = f64::exp(match kind {
        Kind::Schnell => 0.0,
        // 0.5 at 256x256 and 1.15 at 1024x1024.
        Kind::Dev1 => 0.5 + 0.65 * (tokens as f64 - 256.0) / 3840.0,
        Kind::Klein | Kind::KleinBase | Kind::Dev2 => flux2_log_shift(steps as f64, tokens as f64),
    });
    let shifted = |t: f64| shift * t / (shift * t + 1.0 - t);
    (0..=steps).map(|i| shifted(1.0 - i as f64 / steps as f64) as f32).collect()
}

/// Black Forest Labs' fit: a line in the token count for 10 steps and another for 200, interpolated.
fn flux2_log_shift(steps: f64, tokens: f64) -> f64 {
    let (at_10, at_200) = (8.738_095_24e-5 * tokens + 1.898_333_33, 0.000_169_27 * tokens + 0.456_666_66);
    if tokens > 4300.0 { at_200 } else { at_200 + (at_200 - at_10) * (steps - 200.0) / 190.0 }
}

/// A BF16 row for each noise level or guidance scale: cosines and then sines of 1000 times it, at frequencies from 1 down
/// to 1/10000.
pub fn embed(levels: impl IntoIterator<Item = f32>) -> HostTensor {
    const HALF: usize = EMBEDDING_SIZE / 2;
    let row = |level: f32| {
        let angles = (0..HALF).map(move |i| 1000.0 * f64::from(level) * 1e-4f64.powf(i as f64 / HALF as f64));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32)
    };
    HostTensor::from_values(DType::BF16, EMBEDDING_SIZE, levels.into_iter().flat_map(row).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sigmas_match_the_reference_implementation() {
        for (kind, steps, tokens, expected) in [
            (Kind::Schnell, 4, 4096, [0.75, 0.5, 0.25]),
            (Kind::Dev1, 4, 4096, [0.904531, 0.759511, 0.512844]),
            (Kind::Klein, 4, 4096, [0.967384, 0.908144, 0.767200]),
            (Kind::Dev2, 50, 4096, [0.997309, 0.994521, 0.991632]),
            (Kind::KleinBase, 4, 6889, [0.938277, 0.835176, 0.628119]),
        ] {
            let sigmas = sigmas(kind, steps, tokens);
            assert_eq!((sigmas.len(), sigmas[0], sigmas[steps]), (steps + 1, 1.0, 0.0));
            assert!(sigmas[1..].iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6), "{sigmas:?}");
        }
    }
}
