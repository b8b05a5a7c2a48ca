//! Gives a segment's operations their phases.

use super::phase::Marks;
use super::{Graph, Phase, Segment};

impl Graph {
    /// Gives what `describe` adds a phase of its own. The rest of the segment must be right without it.
    pub fn in_phase(&mut self, phase: Phase, describe: impl FnOnce(&mut Self)) {
        let first = self.open.len();
        describe(self);
        self.marks.entry(self.segments.len()).or_default().push((phase, first..self.open.len()));
    }

    /// Divides a segment's `count` operations into runs of one phase.
    pub(super) fn phases(&self, segment: Segment, count: usize) -> Marks {
        let (mut phases, mut unmarked, mut end) = (Marks::new(), Phase::Opening, 0);
        for (phase, ops) in self.marks.get(&segment.0).into_iter().flatten() {
            phases.extend([(unmarked, end..ops.start), (*phase, ops.clone())]);
            (unmarked, end) = (if *phase == Phase::Optional { Phase::Closing } else { unmarked }, ops.end);
        }
        phases.push((unmarked, end..count));
        phases
    }
}
