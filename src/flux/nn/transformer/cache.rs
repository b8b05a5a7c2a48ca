//! First-block caching: while the first block adds to the image about what it last did, so will all the others.
//!
//! ```text
//! opening    the first block; how far its residual has moved; out = x + the others' kept residual
//! optional   the other blocks; keep both residuals;           out = x
//! closing    the last layer, from out
//! ```
//!
//! So a step that leaves out nothing has the bits of a plain one. Where streams have blocks of their own, those always
//! run, and the first block is the first that joins them.

use super::{Prompts, StepInput, Transformer};
use crate::graph::{Graph, Phase};
use crate::tensor::op::{AddScaled, Convert, Distance};
use crate::tensor::{DType, View};

/// What the host needs, to decide after a step's opening on the rest.
pub struct StepCache {
    /// A [`Distance`] for each prompt, in the same order however the prompts share passes. They are judged together,
    /// since a batched pass cannot skip for only one.
    pub distances: Vec<View>,
    /// The residuals of the last whole step. Each image must start with zeros here, to which no residual is near.
    pub kept: Vec<View>,
}

/// One prompt's image tokens.
struct Branch {
    x: View,
    /// What the first block has added in this step.
    residual: View,
    /// What the first block added in the last whole step, and what the others did.
    kept: [View; 2],
    distance: View,
    out: View,
}

impl Transformer {
    /// Runs [`Self::forward`] for each of `passes`, with all blocks but the first in the segment's optional phase.
    pub fn forward_with_cache(&self, g: &mut Graph, input: StepInput, passes: &[Prompts]) -> (Vec<View>, StepCache) {
        let (modulations, mut branches) = (input.modulations, Vec::new());
        let (streams, blocks) = (self.run_own_blocks(g, input), self.backbone.blocks_of(None));
        let passes = Vec::from_iter(passes.iter().map(|&prompts| {
            let pass = self.embed(g, input, streams, prompts);
            let own = Vec::from_iter(pass.drawn.iter().map(|&x| Branch::new(g, x)));
            self.run_blocks(g, &pass, blocks.start..blocks.start + 1, input);
            own.iter().for_each(|branch| branch.estimate(g));
            branches.extend(own);
            pass
        }));
        g.in_phase(Phase::Optional, |g| {
            branches.iter().for_each(|branch| branch.begin_rest(g));
            passes.iter().for_each(|pass| self.run_blocks(g, pass, blocks.start + 1..blocks.end, input));
            branches.iter().for_each(|branch| branch.end_rest(g));
        });
        let velocities = branches.iter().map(|branch| self.velocity(g, branch.out, modulations)).collect();
        let distances = branches.iter().map(|branch| branch.distance).collect();
        (velocities, StepCache { distances, kept: branches.iter().flat_map(|branch| branch.kept).collect() })
    }
}

/// Each residual starts as a copy of `x`, which is taken from `x` once the blocks have run.
impl Branch {
    fn new(g: &mut Graph, x: View) -> Self {
        let [residual, out] = [(); 2].map(|()| g.activation(x.rows, x.cols));
        let kept = [(); 2].map(|()| g.state(DType::BF16, x.rows, x.cols));
        g.push(Convert { x, out: residual });
        Self { x, residual, kept, distance: g.state(DType::F32, 2, x.rows), out }
    }

    fn estimate(&self, g: &mut Graph) {
        let Self { x, residual, kept: [first, rest], distance, out } = *self;
        g.push(AddScaled { x, y: residual, factor: -1.0, out: residual });
        g.push(Distance { x: residual, reference: first, out: distance });
        g.push(AddScaled { x, y: rest, factor: 1.0, out });
    }

    fn begin_rest(&self, g: &mut Graph) {
        let Self { x, residual, kept: [first, rest], .. } = *self;
        g.push(Convert { x: residual, out: first });
        g.push(Convert { x, out: rest });
    }

    fn end_rest(&self, g: &mut Graph) {
        let Self { x, kept: [_, rest], out, .. } = *self;
        g.push(AddScaled { x, y: rest, factor: -1.0, out: rest });
        g.push(Convert { x, out });
    }
}
