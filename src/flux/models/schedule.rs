//! The noise levels that the sampler steps through.

/// How times from 1 to 0 are shifted towards high noise.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    pub shift: Shift,
    /// Whether a shift that depends on the size is `mu` itself, and not its exponential.
    pub is_linear: bool,
    /// The level that the last step is stretched to start from.
    pub terminal: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shift {
    Fixed(f64),
    /// `mu` lies on the line through these two points.
    ByTokens {
        tokens: [f64; 2],
        mu: [f64; 2],
    },
    Flux2,
}

impl Schedule {
    pub const fn shifted(shift: Shift) -> Self {
        Self { shift, is_linear: false, terminal: None }
    }

    /// Returns `steps + 1` noise levels from 1 to 0, at evenly spaced times, for an image of `tokens`.
    pub fn sigmas(self, steps: usize, tokens: usize) -> Vec<f32> {
        self.sigmas_at(&Vec::from_iter((0..steps).map(|step| 1.0 - step as f64 / steps as f64)), tokens)
    }

    /// Returns the noise level at each of `times`, and then 0.
    pub fn sigmas_at(self, times: &[f64], tokens: usize) -> Vec<f32> {
        let steps = times.len();
        let of_mu = |mu: f64| if self.is_linear { mu } else { mu.exp() };
        let shift = match self.shift {
            Shift::Fixed(shift) => shift,
            Shift::ByTokens { tokens: [few, many], mu: [low, high] } => {
                of_mu(low + (high - low) * (tokens as f64 - few) / (many - few))
            }
            Shift::Flux2 => of_mu(flux2_log_shift(steps as f64, tokens as f64)),
        };
        let shifted = |step: usize| shift * times[step] / (shift * times[step] + 1.0 - times[step]);
        let level = |step| match self.terminal {
            Some(terminal) if times[step] < 1.0 => {
                1.0 - (1.0 - shifted(step)) * (1.0 - terminal) / (1.0 - shifted(steps - 1))
            }
            _ => shifted(step),
        };
        (0..steps).map(|step| level(step) as f32).chain([0.0]).collect()
    }
}

/// Returns the levels that are left when a picture stands in for the share `1 - strength` of the steps.
///
/// Between two steps, the start lies on the straight line between their levels. The shifted curve itself would put a
/// tenth of Klein's four steps at half noise. At strength 0, one step goes nowhere.
pub fn from_strength(sigmas: &[f32], strength: f64) -> Vec<f32> {
    let steps = sigmas.len() - 1;
    // 25 times 0.28 is a hair over 7.
    let left = (steps as f64 * strength * 1e9).round() / 1e9;
    let first = steps - (left.ceil() as usize).max(1);
    let mut levels = sigmas[first..].to_vec();
    let (share, [high, low]) = (left - (steps - first - 1) as f64, [levels[0], levels[1]].map(f64::from));
    levels[0] = (low + share * (high - low)) as f32;
    levels
}

/// Returns Black Forest Labs' fit: a line in the token count for 10 steps and another for 200, interpolated.
fn flux2_log_shift(steps: f64, tokens: f64) -> f64 {
    let (at_10, at_200) = (8.738_095_24e-5 * tokens + 1.898_333_33, 0.000_169_27 * tokens + 0.456_666_66);
    if tokens > 4300.0 { at_200 } else { at_200 + (at_200 - at_10) * (steps - 200.0) / 190.0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flux::models::Kind;

    #[test]
    fn sigmas_match_the_reference_implementation() {
        for (kind, steps, tokens, expected) in [
            (Kind::Schnell, 4, 4096, [0.75, 0.5, 0.25]),
            (Kind::Dev1, 4, 4096, [0.904531, 0.759511, 0.512844]),
            (Kind::Klein, 4, 4096, [0.967384, 0.908144, 0.767200]),
            (Kind::Dev2, 50, 4096, [0.997309, 0.994521, 0.991632]),
            (Kind::KleinBase, 4, 6889, [0.938277, 0.835176, 0.628119]),
        ] {
            let sigmas = kind.spec().schedule.sigmas(steps, tokens);
            assert_eq!((sigmas.len(), sigmas[0], sigmas[steps]), (steps + 1, 1.0, 0.0));
            assert!(sigmas[1..].iter().zip(expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-6), "{sigmas:?}");
        }
    }

    #[test]
    fn a_strength_starts_on_a_step_or_between_two() {
        let sigmas = [1.0, 0.9, 0.8, 0.6, 0.0];
        for (strength, expected) in [
            (1.0, &sigmas[..]),
            (0.875, &[0.95, 0.9, 0.8, 0.6, 0.0]),
            (0.75, &sigmas[1..]),
            (0.25, &sigmas[3..]),
            (0.025, &[0.06, 0.0]),
            (0.0, &[0.0, 0.0]),
        ] {
            let levels = from_strength(&sigmas, strength);
            assert!(levels.len() == expected.len() && (levels[0] - expected[0]).abs() < 1e-7, "{strength}: {levels:?}");
        }
        let long = Kind::Dev1.spec().schedule.sigmas(25, 4096);
        assert_eq!(from_strength(&long, 0.28), long[18..]);
    }
}
