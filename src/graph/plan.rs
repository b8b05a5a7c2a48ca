//! Where each group of weights lives, and all the memory that follows from that.

use std::sync::Arc;

use super::layout::Layout;
use super::weights::{GroupSpan, WeightGroup};
use super::{Graph, Segment};
use crate::tensor::Backend;

/// The driver rounds every allocation up to this.
pub(super) const GRANULE: usize = 2 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The group stays in device memory.
    Device,
    /// The group streams from pinned RAM, once it has been read.
    Host,
    /// The group streams from its file.
    Disk,
}

#[derive(Clone)]
pub struct Plan {
    pub(super) layout: Layout,
    pub(super) groups: Vec<Arc<WeightGroup>>,
    pub(super) placements: Vec<Placement>,
    /// The groups that each segment runs. Some may belong to an earlier segment, which decides their placement.
    used: Vec<Vec<usize>>,
    /// The most scratch that converting any group at load takes.
    scratch: usize,
    granule: usize,
}

impl Plan {
    /// Makes a plan in which every weight is resident.
    pub fn new(graph: &Graph) -> Self {
        let (groups, placements) = (graph.groups.clone(), vec![Placement::Device; graph.groups.len()]);
        let scratch = groups.iter().map(|group| group.scratch_bytes()).max().unwrap_or(0);
        let granule = if graph.backend == Backend::Cpu { 1 } else { GRANULE };
        let used = graph.spans.iter().map(|spans| spans.iter().map(|span| span.group).collect()).collect();
        Self { layout: Layout::new(graph), groups, placements, used, scratch, granule }
    }

    /// Returns the most that rounding can add to the allocations of all its weights.
    pub fn rounding(&self) -> usize {
        self.groups.len() * self.granule
    }

    /// Returns whether both give the same weights the same buffers and placements, and lay out their arenas alike.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let buffers = |plan: &Self| Vec::from_iter(plan.groups.iter().flat_map(|b| &b.entries).map(|entry| entry.0));
        (&self.placements, &self.layout, buffers(self)) == (&other.placements, &other.layout, buffers(other))
            && self.groups.iter().zip(&other.groups).all(|(ours, theirs)| ours.is_like(theirs))
    }

    pub(super) fn allocated_bytes(&self, bytes: usize) -> usize {
        bytes.next_multiple_of(self.granule)
    }

    /// Streams as little of `segment` as brings the peak within `limit`, or else makes the peak as low as it can be.
    pub fn stream_to_fit(&mut self, segment: Segment, limit: usize) {
        let (before, candidates) = (self.clone(), self.select(segment, Placement::Device));
        self.spread(&candidates, Placement::Disk, Placement::Device, |plan| plan.peak() <= limit);
        // Two slots can take more than the groups that they would replace.
        if self.peak() >= before.peak() {
            *self = before;
        }
    }

    pub fn stream_all(&mut self, segment: Segment) {
        self.select(segment, Placement::Device).into_iter().for_each(|index| self.placements[index] = Placement::Disk);
    }

    /// Streams as much of `segment` from pinned RAM as fits in `budget`, and returns what is left of the budget.
    pub fn pin(&mut self, segment: Segment, budget: usize) -> usize {
        let candidates = self.select(segment, Placement::Disk);
        let fits = |plan: &Self| plan.bytes(segment, Placement::Host) <= budget;
        self.spread(&candidates, Placement::Disk, Placement::Host, fits);
        budget - self.bytes(segment, Placement::Host)
    }

    /// Returns the groups of a segment that have this `placement` and can stream.
    fn select(&self, segment: Segment, placement: Placement) -> Vec<usize> {
        self.of(segment, placement).filter(|&index| self.groups[index].can_stream()).collect()
    }

    fn of(&self, segment: Segment, placement: Placement) -> impl Iterator<Item = usize> {
        (0..self.placements.len())
            .filter(move |&index| (self.groups[index].segment, self.placements[index]) == (segment, placement))
    }

    /// Gives `far` to the fewest of `candidates` that make the plan fit, or else to all, and `near` to the rest.
    ///
    /// They are picked as a line is drawn on a raster: each FLOP earns `rate` bytes of copying, and a group goes far
    /// when enough has been earned. So the copies are spread evenly over the time that hides them.
    fn spread(&mut self, candidates: &[usize], far: Placement, near: Placement, fits: impl Fn(&Self) -> bool) {
        let fits_at = |plan: &mut Self, rate: f64| {
            let mut earned = 0.0;
            for &index in candidates {
                let (bytes, flop) = (plan.groups[index].bytes as f64, plan.groups[index].flop as f64);
                earned += rate * flop;
                let goes_far = earned >= bytes;
                earned -= if goes_far { bytes } else { 0.0 };
                plan.placements[index] = if goes_far { far } else { near };
            }
            fits(plan)
        };
        // A GEMM does at least two FLOP with each weight, which has at most four bytes and a scale.
        let (mut too_low, mut enough) = (0.0, 1024.0);
        if fits_at(self, too_low) || !fits_at(self, enough) {
            return;
        }
        for _ in 0..48 {
            let middle = too_low.midpoint(enough);
            *(if fits_at(self, middle) { &mut enough } else { &mut too_low }) = middle;
        }
        fits_at(self, enough);
    }

    /// Returns the size of a segment's weights that are in `placement`.
    pub fn bytes(&self, segment: Segment, placement: Placement) -> usize {
        self.of(segment, placement).map(|index| self.groups[index].bytes).sum()
    }

    /// Returns the size of the weights of all segments that are in `placement`.
    pub fn total(&self, placement: Placement) -> usize {
        self.segments().map(|segment| self.bytes(segment, placement)).sum()
    }

    /// Returns the size of a segment's weights that stream, from RAM or from disk.
    pub fn streamed_bytes(&self, segment: Segment) -> usize {
        self.bytes(segment, Placement::Host) + self.bytes(segment, Placement::Disk)
    }

    pub fn streams(&self, segment: Segment) -> bool {
        self.slot_bytes(segment) > 0
    }

    /// Returns the size of each of a segment's two slots.
    pub fn slot_bytes(&self, segment: Segment) -> usize {
        let streamed = self.used[segment.0].iter().filter(|&&index| self.placements[index] != Placement::Device);
        streamed.map(|&index| self.groups[index].bytes).max().unwrap_or(0)
    }

    /// Returns the spans whose group streams. They alternate between the two slots.
    pub(super) fn streamed_spans<'a>(&self, graph: &'a Graph, segment: Segment) -> Vec<&'a GroupSpan> {
        graph.spans[segment.0].iter().filter(|span| self.placements[span.group] != Placement::Device).collect()
    }

    /// Returns the bytes copied from `placement` in each further run of a segment. A group still in its slot is not.
    pub fn copied_bytes(&self, graph: &Graph, segment: Segment, placement: Placement) -> usize {
        let (spans, mut slots, mut copied) = (self.streamed_spans(graph, segment), [None; 2], 0);
        for is_counted in [false, true] {
            for (index, &&GroupSpan { group, .. }) in spans.iter().enumerate() {
                let is_copied = slots[index % 2].replace(group) != Some(group);
                if is_counted && is_copied && self.placements[group] == placement {
                    copied += self.groups[group].bytes;
                }
            }
        }
        copied
    }

    /// Returns the size of a segment's activations, scratch and tables, without its slots.
    pub fn workspace_bytes(&self, segment: Segment) -> usize {
        self.layout.workspaces[segment.0]
    }

    /// Returns the device memory in use while a segment runs, were the arena no larger than that segment needs.
    pub fn peak_of(&self, segment: Segment) -> usize {
        self.resident_allocation() + self.allocated_bytes(self.layout.ends[segment.0] + 2 * self.slot_bytes(segment))
    }

    pub(super) fn arena_bytes(&self) -> usize {
        self.segments().map(|segment| self.layout.ends[segment.0] + 2 * self.slot_bytes(segment)).max().unwrap_or(0)
    }

    /// Returns what the resident weights take on the device.
    pub fn resident_allocation(&self) -> usize {
        self.resident().map(|index| self.allocated_bytes(self.groups[index].bytes)).sum()
    }

    /// Returns all the device memory that the program takes. The scratch for upcasting is gone before the arena comes.
    pub fn peak(&self) -> usize {
        self.resident_allocation() + self.allocated_bytes(self.arena_bytes().max(self.scratch))
    }

    pub fn resident(&self) -> impl Iterator<Item = usize> {
        (0..self.placements.len()).filter(|&index| self.placements[index] == Placement::Device)
    }

    /// Returns the resident groups that can be loaded within `budget`, and how much of it they take.
    pub fn resident_within(&self, budget: usize) -> (Vec<usize>, usize) {
        let (mut chosen, mut taken) = (Vec::new(), self.allocated_bytes(self.scratch));
        for index in self.resident() {
            if taken + self.allocated_bytes(self.groups[index].bytes) <= budget {
                taken += self.allocated_bytes(self.groups[index].bytes);
                chosen.push(index);
            }
        }
        let taken = if chosen.is_empty() { 0 } else { taken };
        (chosen, taken)
    }

    fn segments(&self) -> impl Iterator<Item = Segment> + use<> {
        (0..self.layout.ends.len()).map(Segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::DType;
    use crate::tensor::HostTensor;
    use crate::tensor::cuda::Dispatcher;
    use crate::tensor::cuda::GpuSpec;
    use crate::tensor::op::Epilogue;

    /// Each layer is a group of one granule.
    fn chain(layers: usize, passes: usize) -> (Graph, Segment) {
        let mut graph = Graph::new(Backend::Cuda(Dispatcher::new(GpuSpec::named("l40s"))));
        let weights = Vec::from_iter((0..layers).map(|_| HostTensor::from_rows(DType::BF16, 1024, 1024, |_, _| ())));
        let mut x = graph.state(DType::BF16, 8, 1024);
        for weight in weights.iter().cycle().take(passes * layers) {
            x = graph.linear(x, [weight], Epilogue::NONE);
        }
        let segment = graph.end_segment();
        (graph, segment)
    }

    fn gaps(plan: &Plan, placement: Placement) -> Vec<usize> {
        let places = Vec::from_iter(plan.of(Segment(0), placement));
        places.windows(2).map(|pair| pair[1] - pair[0]).collect()
    }

    #[test]
    fn the_fewest_groups_stream_and_they_are_evenly_spaced() {
        let (graph, segment) = chain(60, 1);
        for resident in 0..=57 {
            let mut plan = Plan::new(&graph);
            // Two slots, and one granule for the activations.
            plan.stream_to_fit(segment, (resident + 3) * GRANULE);
            assert_eq!((plan.resident().count(), plan.peak()), (resident, (resident + 3) * GRANULE));
            let gaps = gaps(&plan, Placement::Disk);
            assert!(gaps.iter().max().unwrap() - gaps.iter().min().unwrap() <= 1, "{resident}: {gaps:?}");
            assert_eq!(plan.placements[0] == Placement::Device, resident > 0, "a resident start hides the first copy");
        }
    }

    #[test]
    fn nothing_streams_if_it_fits_or_if_that_would_save_nothing() {
        for (layers, limit) in [(60, 61 * GRANULE), (2, 0)] {
            let (graph, segment) = chain(layers, 1);
            let mut plan = Plan::new(&graph);
            plan.stream_to_fit(segment, limit);
            assert!(!plan.streams(segment));
        }
    }

    #[test]
    fn what_does_not_fit_the_hosts_memory_is_spread_evenly_too() {
        let (graph, segment) = chain(60, 1);
        let mut plan = Plan::new(&graph);
        plan.stream_all(segment);
        assert_eq!(plan.pin(segment, 45 * GRANULE + 7), 7);
        assert_eq!(gaps(&plan, Placement::Disk), [4; 14]);
    }

    #[test]
    fn a_second_pass_copies_again_and_a_group_that_keeps_its_slot_does_not() {
        for (layers, passes, copies) in [(10, 1, 10), (10, 2, 20), (3, 1, 2), (2, 2, 0)] {
            let (graph, segment) = chain(layers, passes);
            let mut plan = Plan::new(&graph);
            plan.stream_all(segment);
            assert_eq!(plan.copied_bytes(&graph, segment, Placement::Disk), copies * GRANULE);
        }
    }
}
