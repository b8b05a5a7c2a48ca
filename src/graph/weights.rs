//! Weights are allocated, loaded, kept and streamed in groups: runs of matrices that are needed one after another.
//!
//! Groups follow from the order of the operations, so no model has to mark its blocks. One is about a block of a large
//! transformer, and a layer's MLP in an encoder.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use crate::tensor::op::{Quantise, WeightPart};
use crate::tensor::{BufferId, DType, HostTensor};

/// What a device holds of a tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Form {
    /// One part of a weight, in the format of its file.
    Stored(WeightPart),
    /// The tensor in BF16, which the device converts it to at load.
    Upcast,
    /// The rows of an 8-bit GEMM, which the device quantises at load.
    Quantised(DType),
    /// Such rows, with the values and scales that the weight was stored with.
    Repacked(DType),
    /// The tensor in this type, which the host converts it to.
    Cast(DType),
}

#[derive(Clone)]
pub struct WeightEntry {
    pub source: HostTensor,
    pub form: Form,
}

impl WeightEntry {
    /// Entries that live at the same time have the same key only if they have the same bytes.
    pub fn key(&self) -> (usize, Form) {
        (self.source.identity(), self.form)
    }

    pub fn tensor(&self) -> HostTensor {
        match self.form {
            Form::Stored(wanted) => {
                self.source.parts().parts().find(|(part, _)| *part == wanted).expect("it was added for that part").1
            }
            Form::Upcast => self.source.cast(DType::BF16),
            Form::Quantised(dtype) | Form::Repacked(dtype) => {
                let (rows, cols) = (self.source.rows, self.source.cols + Quantise::TRAILER);
                HostTensor::from_rows(dtype, rows, cols, |_, _| unreachable!("only its shape is asked for"))
            }
            Form::Cast(dtype) => self.source.cast(dtype),
        }
    }

    pub fn bytes(&self) -> usize {
        self.tensor().byte_len()
    }

    /// Returns its size within a group, which is aligned.
    fn aligned_bytes(&self) -> usize {
        self.bytes().next_multiple_of(ALIGNMENT)
    }

    /// Returns that size as stored. Grouping goes by it, so converting some weights leaves the other groups unchanged.
    pub fn stored_bytes(&self) -> usize {
        let Some(stored) = self.before_conversion() else { return self.aligned_bytes() };
        let entries = stored.entries.iter().map(|(.., entry)| entry);
        entries.filter(|entry| !entry.is_made_on_device()).map(Self::aligned_bytes).sum()
    }

    pub fn is_made_on_device(&self) -> bool {
        matches!(self.form, Form::Upcast | Form::Quantised(_) | Form::Repacked(_))
    }

    /// For an entry that the device converts, returns the stored weight and any BF16 intermediate that it needs.
    pub fn before_conversion(&self) -> Option<WeightGroup> {
        self.is_made_on_device().then(|| {
            let mut group = WeightGroup::new(Segment(0));
            let is_rounded = matches!(self.form, Form::Quantised(_));
            let between = (is_rounded && self.source.dtype != DType::BF16).then_some(Form::Upcast);
            for form in self.source.parts().parts().map(|(part, _)| Form::Stored(part)).chain(between) {
                group.add(BufferId(group.entries.len()), Self { form, ..self.clone() });
            }
            group
        })
    }
}

pub struct WeightGroup {
    /// The first segment that uses it.
    pub segment: Segment,
    /// The entries, each with its buffer in the graph and its offset in the group.
    pub entries: Vec<(BufferId, usize, WeightEntry)>,
    pub bytes: usize,
    /// The FLOP of the operations that a copy can overlap while this group is in use.
    pub flop: u64,
}

impl WeightGroup {
    pub fn new(segment: Segment) -> Self {
        Self { segment, entries: vec![], bytes: 0, flop: 0 }
    }

    pub fn add(&mut self, buffer: BufferId, entry: WeightEntry) {
        let offset = self.bytes;
        self.bytes += entry.aligned_bytes();
        self.entries.push((buffer, offset, entry));
    }

    pub fn can_stream(&self) -> bool {
        self.entries.iter().all(|(.., entry)| matches!(entry.form, Form::Stored(_)))
    }

    /// Returns whether memory that holds one holds the other, though they may be of different graphs.
    pub fn is_like(&self, other: &Self) -> bool {
        self.entries.iter().map(|(.., entry)| entry.key()).eq(other.entries.iter().map(|(.., entry)| entry.key()))
    }

    /// Returns the scratch that loading it takes besides its own memory.
    pub fn scratch_bytes(&self) -> usize {
        self.entries.iter().filter_map(|(.., entry)| Some(entry.before_conversion()?.bytes)).max().unwrap_or(0)
    }
}

/// The matrices of one layer, and the operations that it became.
pub struct LayerUse {
    pub matrices: Vec<BufferId>,
    pub ops: Range<usize>,
}

/// Operations that need one group, and no other that can stream.
pub struct GroupSpan {
    pub group: usize,
    pub ops: Range<usize>,
}

/// A run of operations that executes as a unit, any number of times. On a GPU it is one CUDA graph, unless it streams
/// or has several [phases](super::Phase).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment(pub(super) usize);

/// The weights to convert at load, by their identities.
pub type AtLoad = Arc<HashSet<usize>>;

/// The alignment of buffers, which is a multiple of every cache line and sector.
pub const ALIGNMENT: usize = 256;
