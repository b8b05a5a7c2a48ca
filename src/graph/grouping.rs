//! Divides a segment's weights into groups, by the order in which its operations need them.

use std::collections::{HashMap, HashSet};
use std::iter;
use std::ops::Range;
use std::sync::Arc;

use super::weights::{Form, GroupSpan, LayerUse, WeightEntry, WeightGroup};
use super::{Buffer, Graph, Segment};
use crate::tensor::BufferId;
use crate::tensor::op::Op;

/// A group is at most its segment's weights over this, unless one operation needs more. Smaller groups would mean
/// smaller slots, but more allocations to round up and more graphs to launch.
const GROUPS_PER_SEGMENT: usize = 64;

impl Graph {
    pub(super) fn entry_at(&self, buffer: BufferId) -> Option<&WeightEntry> {
        if let Buffer::Weight(entry) = &self.buffers[buffer.0] { Some(entry) } else { None }
    }

    pub(super) fn matrices_of(&self, op: &Op) -> Vec<BufferId> {
        let is_matrix = |&id: &BufferId| self.entry_at(id).is_some_and(|entry| !matches!(entry.form, Form::Cast(_)));
        op.views().into_iter().map(|view| view.buffer).filter(is_matrix).collect()
    }

    /// Groups the open segment's weights, but for those that an earlier segment has. Its vectors, which are small, get a
    /// group of their own that never streams.
    pub(super) fn group(&mut self, segment: Segment) -> Vec<GroupSpan> {
        let uses = std::mem::take(&mut self.uses);
        let entry = |id: &BufferId| self.entry_at(*id).expect("a use lists weights");
        let bytes = |ids: &[BufferId]| ids.iter().map(|id| entry(id).stored_bytes()).sum::<usize>();
        let matrices = Vec::from_iter(HashSet::<_>::from_iter(uses.iter().flat_map(|layer| layer.matrices.clone())));
        let largest = uses.iter().map(|layer| bytes(&layer.matrices)).max().unwrap_or(0);
        let capacity = largest.max(bytes(&matrices) / GROUPS_PER_SEGMENT);

        let (mut groups, mut spans) = (Vec::<WeightGroup>::new(), Vec::<GroupSpan>::new());
        let entries = self.groups.iter().enumerate().flat_map(|(index, group)| iter::repeat(index).zip(&group.entries));
        let mut owners = HashMap::<_, _>::from_iter(entries.map(|(index, (id, ..))| (*id, index)));
        let phases = self.phases(segment, self.open.len());
        let phase = |ops: &Range<usize>| phases.iter().position(|(_, span)| span.contains(&ops.start));
        // These are the phase of the operation that began the last group, and the bytes that the group holds.
        let (mut filling, mut held) = (None, 0);
        for LayerUse { matrices, ops } in uses {
            if !owners.contains_key(&matrices[0]) {
                let is_full = groups.is_empty() || held + bytes(&matrices) > capacity;
                if is_full || filling != phase(&ops) {
                    groups.push(WeightGroup::new(segment));
                    (filling, held) = (phase(&ops), 0);
                }
                let (last, index) = (groups.len() - 1, self.groups.len() + groups.len() - 1);
                for id in matrices.iter().filter(|&&id| *owners.entry(id).or_insert(index) == index) {
                    groups[last].add(*id, entry(id).clone());
                    held += entry(id).stored_bytes();
                }
            }
            let group = owners[&matrices[0]];
            let has_one_owner = matrices.iter().all(|id| owners.get(id) == Some(&group));
            assert!(has_one_owner, "layers share some matrices, but not all");
            let since = spans.last().map_or(0, |last| last.ops.end);
            if let Some(own) = group.checked_sub(self.groups.len()) {
                groups[own].flop += self.open[since..ops.end].iter().map(Op::flop).sum::<u64>();
            }
            match spans.last_mut() {
                Some(last) if last.group == group && phase(&last.ops) == phase(&ops) => last.ops.end = ops.end,
                _ => spans.push(GroupSpan { group, ops }),
            }
        }

        let mut rest = WeightGroup::new(segment);
        for id in (0..self.buffers.len()).map(BufferId).filter(|id| !owners.contains_key(id)) {
            self.entry_at(id).into_iter().for_each(|entry| rest.add(id, entry.clone()));
        }
        self.groups.extend(groups.into_iter().chain((rest.bytes > 0).then_some(rest)).map(Arc::new));
        spans
    }
}
