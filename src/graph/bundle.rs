//! Weights are allocated, loaded, kept and streamed in bundles: runs of matrices that are needed one after another.
//!
//! Bundles follow from the order of the operations, so no model has to mark its blocks. One is about a block of a large
//! transformer, and a layer's MLP in an encoder.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::layout::ALIGNMENT;
use super::{Buffer, Graph, Segment};
use crate::tensor::op::{Op, Quantise, Repack};
use crate::tensor::{BufferId, DType, HostTensor};

/// A bundle is at most this share of its segment's weights, unless one operation needs more. Smaller ones would mean
/// smaller slots, but more allocations to round up and more graphs to launch.
const SHARES: usize = 64;

/// What a device holds of a tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    Stored,
    /// The factors that go with stored FP8.
    Scales,
    /// Made BF16 by the device, at load.
    Widened,
    /// Made the rows of an 8-bit product by the device, at load.
    Quantised(DType),
    /// Converted by the host.
    Cast(DType),
}

#[derive(Clone)]
pub struct Member {
    pub source: HostTensor,
    pub form: Form,
}

impl Member {
    /// Members that live at the same time have the same key only if they have the same bytes.
    pub fn key(&self) -> (usize, Form) {
        (self.source.identity(), self.form)
    }

    pub fn tensor(&self) -> HostTensor {
        match self.form {
            Form::Stored => self.source.clone(),
            Form::Scales => self.source.scales().expect("it was added for its scales"),
            Form::Widened => self.source.cast(DType::BF16),
            Form::Quantised(dtype) => {
                let (rows, cols) = (self.source.rows, self.source.cols + Quantise::TRAILER);
                HostTensor::from_rows(dtype, rows, cols, |_, _| unreachable!("only its shape is asked for"))
            }
            Form::Cast(dtype) => self.source.cast(dtype),
        }
    }

    pub fn bytes(&self) -> usize {
        self.tensor().byte_len()
    }

    /// The room that it takes in a bundle.
    fn room(&self) -> usize {
        self.bytes().next_multiple_of(ALIGNMENT)
    }

    /// The same if it were as it is stored. Bundles go by this, so converting some weights leaves the others' as they are.
    fn stored_room(&self) -> usize {
        let stored = self.before_widening().map(|bundle| bundle.members).unwrap_or_default();
        let rooms = stored.iter().filter(|(.., member)| !member.is_made_on_device()).map(|(.., member)| member.room());
        if stored.is_empty() { self.room() } else { rooms.sum() }
    }

    pub fn is_made_on_device(&self) -> bool {
        matches!(self.form, Form::Widened | Form::Quantised(_))
    }

    /// Whether it is quantised with the values and scales that it has.
    pub fn is_repacked(&self) -> bool {
        let runs = self.source.scales().map_or(0, |scales| scales.rows);
        matches!(self.form, Form::Quantised(to) if Repack::takes(self.source.dtype, runs, to))
    }

    /// If the device is to make it: the stored weight, and room for that in BF16 if it is a step on the way.
    pub fn before_widening(&self) -> Option<Bundle> {
        self.is_made_on_device().then(|| {
            let mut bundle = Bundle::new(Segment(0));
            let is_rounded = matches!(self.form, Form::Quantised(_)) && !self.is_repacked();
            let between = (is_rounded && self.source.dtype != DType::BF16).then_some(Form::Widened);
            for form in [Form::Stored].into_iter().chain(self.source.scales().map(|_| Form::Scales)).chain(between) {
                bundle.add(BufferId(bundle.members.len()), Self { form, ..self.clone() });
            }
            bundle
        })
    }
}

pub struct Bundle {
    pub segment: Segment,
    /// Each with its buffer in the graph, and its offset.
    pub members: Vec<(BufferId, usize, Member)>,
    pub bytes: usize,
    /// Of the operations that a copy can hide behind while this bundle is in use.
    pub flop: u64,
}

impl Bundle {
    fn new(segment: Segment) -> Self {
        Self { segment, members: vec![], bytes: 0, flop: 0 }
    }

    fn add(&mut self, buffer: BufferId, member: Member) {
        let offset = self.bytes;
        self.bytes += member.room();
        self.members.push((buffer, offset, member));
    }

    pub fn can_stream(&self) -> bool {
        self.members.iter().all(|(.., member)| matches!(member.form, Form::Stored | Form::Scales))
    }

    /// Whether memory that holds one holds the other, though they may be of different graphs.
    pub fn is_like(&self, other: &Self) -> bool {
        self.members.iter().map(|(.., member)| member.key()).eq(other.members.iter().map(|(.., member)| member.key()))
    }

    /// What loading it takes besides its own memory.
    pub fn scratch_bytes(&self) -> usize {
        self.members.iter().filter_map(|(.., member)| Some(member.before_widening()?.bytes)).max().unwrap_or(0)
    }
}

/// The matrices of one layer, and the operations that it became.
pub struct Use {
    pub matrices: Vec<BufferId>,
    pub ops: Range<usize>,
}

/// Operations that need one bundle, and no other that can stream.
pub struct Visit {
    pub bundle: usize,
    pub ops: Range<usize>,
}

impl Graph {
    pub(super) fn member_at(&self, buffer: BufferId) -> Option<&Member> {
        if let Buffer::Weight(member) = &self.buffers[buffer.0] { Some(member) } else { None }
    }

    pub(super) fn matrices_of(&self, op: &Op) -> Vec<BufferId> {
        let is_matrix = |&id: &BufferId| self.member_at(id).is_some_and(|member| !matches!(member.form, Form::Cast(_)));
        op.views().into_iter().map(|view| view.buffer).filter(is_matrix).collect()
    }

    /// Bundles the weights of the open segment. Its vectors, which are small, get a bundle of their own that stays put.
    pub(super) fn bundle(&mut self, segment: Segment) -> Vec<Visit> {
        let uses = std::mem::take(&mut self.uses);
        let member = |id: &BufferId| self.member_at(*id).expect("a use lists weights");
        let room = |ids: &[BufferId]| ids.iter().map(|id| member(id).stored_room()).sum::<usize>();
        let matrices = Vec::from_iter(HashSet::<_>::from_iter(uses.iter().flat_map(|layer| layer.matrices.clone())));
        let capacity = uses.iter().map(|layer| room(&layer.matrices)).fold(room(&matrices) / SHARES, usize::max);

        let (mut bundles, mut visits, mut owners) = (Vec::<Bundle>::new(), Vec::<Visit>::new(), HashMap::new());
        let phases = self.phases(segment, self.open.len());
        let phase = |ops: &Range<usize>| phases.iter().position(|(_, span)| span.contains(&ops.start));
        // That of the operation which began the last bundle, and how much that bundle holds.
        let (mut filling, mut held) = (None, 0);
        for Use { matrices, ops } in uses {
            if !owners.contains_key(&matrices[0]) {
                let is_full = bundles.is_empty() || held + room(&matrices) > capacity;
                if is_full || filling != phase(&ops) {
                    bundles.push(Bundle::new(segment));
                    (filling, held) = (phase(&ops), 0);
                }
                let last = bundles.len() - 1;
                for id in matrices.iter().filter(|&&id| *owners.entry(id).or_insert(last) == last) {
                    bundles[last].add(*id, member(id).clone());
                    held += member(id).stored_room();
                }
            }
            let owner = owners[&matrices[0]];
            assert!(
                matrices.iter().all(|id| owners.get(id) == Some(&owner)),
                "layers share some matrices, but not all"
            );
            let since = visits.last().map_or(0, |last| last.ops.end);
            bundles[owner].flop += self.open[since..ops.end].iter().map(Op::flop).sum::<u64>();
            match visits.last_mut() {
                Some(last) if last.bundle == self.bundles.len() + owner && phase(&last.ops) == phase(&ops) => {
                    last.ops.end = ops.end
                }
                _ => visits.push(Visit { bundle: self.bundles.len() + owner, ops }),
            }
        }

        let earlier = HashSet::<_>::from_iter(self.bundles.iter().flat_map(|bundle| &bundle.members).map(|m| m.0));
        assert!(matrices.iter().all(|id| !earlier.contains(id)), "two segments share a matrix");
        let mut rest = Bundle::new(segment);
        for id in (0..self.buffers.len()).map(BufferId).filter(|id| !earlier.contains(id) && !owners.contains_key(id)) {
            self.member_at(id).into_iter().for_each(|member| rest.add(id, member.clone()));
        }
        self.bundles.extend(bundles.into_iter().chain((rest.bytes > 0).then_some(rest)).map(Arc::new));
        visits
    }
}
