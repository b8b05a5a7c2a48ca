//! Spends VRAM that nothing else needs on weights that are converted once, at load, and not at every step.

use std::collections::HashSet;

use super::Planner;
use super::planner::Candidate;
use crate::graph::{AtLoad, Conversion, Placement};
use crate::{Precision, Switch};

impl Planner<'_> {
    pub(super) fn may_convert(self) -> bool {
        self.budget.vram.is_some() && self.options.widen_fp8 != Switch::Off && self.options.offload != Switch::On
    }

    /// Returns the conversions that a candidate has not made, and that are worth their memory.
    ///
    /// Blocks that a GEMM dequantises stay packed. But if they are on the card in BF16 already, from a larger request,
    /// to pack them again would mean a reload.
    pub(super) fn conversions(self, candidate: &Candidate) -> Vec<Conversion> {
        let mut all = candidate.image.graph.conversions(candidate.image.step);
        all.retain(|it| !(it.dequantises_blocks && it.is_fused) || self.budget.upcast.contains(&it.identity));
        all
    }

    /// Returns a candidate with all the conversions that fit. The encoders need `encoding` bytes beside it.
    pub(super) fn with_conversions(self, limit: usize, encoding: usize) -> Candidate {
        let fit = |at_load: HashSet<usize>| self.fit(self.sampling, &AtLoad::new(at_load), limit);
        let mut least = fit(HashSet::new());
        let wanted = if self.may_convert() { self.conversions(&least) } else { vec![] };
        if wanted.is_empty() {
            return least;
        }
        let (forced, optional): (Vec<_>, Vec<_>) = wanted.iter().partition(|it| self.is_forced(it, &wanted, &least));
        let with = |some: &[&Conversion]| fit(forced.iter().chain(some).map(|it| it.identity).collect());
        if !forced.is_empty() {
            least = with(&[]);
        }

        // No conversion is worth losing anything else, or evicting weights or a kept workspace for each new prompt.
        let need = |Candidate { plan, .. }: &Candidate| match self.options.expects_more() {
            true => plan.peak() + encoding,
            false => plan.peak().max(plan.resident_allocation() + encoding),
        };
        let keeps_keys =
            |candidate: &Candidate| candidate.sampling.keeps_reference_keys == least.sampling.keeps_reference_keys;
        let is_free = |candidate: &Candidate| {
            need(candidate) <= limit
                && keeps_keys(candidate)
                && candidate.sampling.branches == least.sampling.branches
                && !candidate.plan.streams(candidate.image.prepare)
                && !candidate.plan.streams(candidate.image.step)
        };
        let all = with(&optional);
        // But quantising weights at each use would spend much of what 8 bits gain.
        if is_free(&all) || self.sampling.precision != Precision::Exact && all.plan.peak() <= limit && keeps_keys(&all)
        {
            return all;
        }
        if !is_free(&least) {
            return least;
        }
        let mut spare = (limit - need(&least)).saturating_sub(least.plan.rounding());
        let is_affordable = |it: &&&Conversion| {
            let left = spare.checked_sub(it.converted_bytes.saturating_sub(it.stored_bytes));
            left.map(|left| spare = left).is_some()
        };
        let affordable = optional.iter().take_while(is_affordable).count();
        // The two layers of a pair must be cut into the same panels, or they could not share their launches.
        let in_whole_groups = |count: usize| match optional.get(count) {
            Some(next) => optional.partition_point(|it| it.group < next.group),
            None => count,
        };
        let mut count = in_whole_groups(affordable);
        // Loading a weight takes scratch, which can be more than the arena of a very small picture.
        while count > 0 {
            match with(&optional[..count]) {
                some if is_free(&some) => return some,
                _ => count = in_whole_groups(count / 2),
            }
        }
        least
    }

    /// `--flux2-fp8-cache 1` is about FP8 files, so it must not keep a GGUF file from a small card, even for the sake
    /// of the few matrices there that are not in blocks.
    fn is_forced(self, conversion: &Conversion, all: &[Conversion], least: &Candidate) -> bool {
        let step_bytes = |placement| least.plan.bytes(least.image.step, placement);
        let unpacked = all.iter().filter(|it| !it.dequantises_blocks).map(|it| it.stored_bytes);
        let is_much = || unpacked.sum::<usize>() > (step_bytes(Placement::Device) + step_bytes(Placement::Disk)) / 20;
        self.options.widen_fp8 == Switch::On && !conversion.dequantises_blocks && is_much()
    }
}
