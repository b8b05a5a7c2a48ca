//! Weights that are converted once, at load, and not at each use: to BF16, or to the rows of an 8-bit GEMM.
//!
//! The result is the same to the bit. But such a weight may take more memory, and cannot stream.

use std::collections::HashSet;

use super::weights::{Form, WeightEntry};
use super::{AtLoad, Graph, Segment};
use crate::Precision;
use crate::tensor::op::{Op, Repack};
use crate::tensor::{Backend, BufferId, DType, HostTensor, View};

/// A weight that could be converted at load.
#[derive(Clone, Copy)]
pub struct Conversion {
    pub identity: usize,
    /// The index of its weight group within the segment. A group holds whole layers, and both of a pair.
    pub group: usize,
    pub stored_bytes: usize,
    pub converted_bytes: usize,
    /// Whether it is in a block format and would become BF16.
    pub dequantises_blocks: bool,
    /// Whether its GEMM dequantises it in the main loop, so that no separate pass would be saved.
    pub is_fused: bool,
}

impl Graph {
    /// Names the weights to convert at load, among those that are added from now on.
    pub fn convert_at_load(&mut self, weights: AtLoad) {
        self.at_load = weights;
    }

    /// Returns what one matrix of a layer's `stack` would become at load, if anything. Low-bit files are chosen for their
    /// size, so they never become BF16.
    pub(super) fn converted_form(
        &self,
        matrix: &HostTensor,
        stack: &[&HostTensor],
        precision: Precision,
    ) -> Option<Form> {
        let can_repack = |matrix: &HostTensor, to| {
            let outline = matrix.parts().map(|_, part| View::dense(BufferId(0), part.dtype, part.rows, part.cols));
            Repack::takes(outline, to) && !self.is_patched(matrix)
        };
        let is_alike =
            |other: &&HostTensor| can_repack(other, DType::I8) && other.parts().rotation == matrix.parts().rotation;
        match precision.quantised() {
            _ if self.backend == Backend::Cpu || precision.is_four_bit() => None,
            Some(DType::F8) if can_repack(matrix, DType::F8) => Some(Form::Repacked(DType::F8)),
            Some(DType::I8) if stack.iter().all(is_alike) => Some(Form::Repacked(DType::I8)),
            Some(dtype) if !self.is_patched(matrix) => Some(Form::Quantised(dtype)),
            _ => (matrix.dtype != DType::BF16 && !matrix.dtype.is_low_bit()).then_some(Form::Upcast),
        }
    }

    /// Lists the possible conversions of a segment's weights, in the order of their first use.
    pub fn conversions(&self, segment: Segment) -> Vec<Conversion> {
        let layers = self.ops(segment).iter().flat_map(Op::parts).filter_map(Op::as_linear);
        let decoded = layers.flat_map(|layer| &layer.weights).map(|weight| weight.values.buffer);
        let (decoded, mut seen) = (HashSet::<_>::from_iter(decoded), HashSet::new());
        let used = self.spans[segment.0].iter().enumerate().flat_map(|(group, span)| {
            self.ops(segment)[span.ops.clone()].iter().flat_map(Op::views).map(move |view| (group, view.buffer))
        });
        let conversion = |(group, buffer)| {
            let (form, stored) = (*self.convertible.get(&buffer)?, self.entry_at(buffer)?);
            Some(Conversion {
                identity: stored.source.identity(),
                group,
                stored_bytes: stored.bytes(),
                converted_bytes: WeightEntry { form, ..stored.clone() }.bytes(),
                dequantises_blocks: form == Form::Upcast && stored.source.dtype.block().0 > 1,
                is_fused: decoded.contains(&buffer),
            })
        };
        used.filter(|&(_, buffer)| seen.insert(buffer)).filter_map(conversion).collect()
    }
}
