//! Weights that a GEMM cannot take as they are: other formats, on a GPU that has no fused dequantisation for them,
//! those that an adapter patches, and those for an 8-bit GEMM. Each is made just before its use, in a temporary.
//!
//! The scratch is thus planned like any activation, and the weights themselves stay as they were stored.

use std::ops::Range;

use super::Graph;
use super::adapters::{Difference, Inner, Padded, Placed};
use crate::Precision;
use crate::tensor::op::{Activation, Epilogue, HEAD_SIZE, Linear, Op, Patch, Quantise, Repack, Weight};
use crate::tensor::{Backend, DType, HostTensor, View};

/// Returns the most bytes to dequantise at a time: 128 MiB, or a QKV projection of the layer's width if that is more.
/// A pair shares the latter.
fn scratch_for(layer: &Linear, is_paired: bool) -> usize {
    let projection = DType::BF16.bytes(3 * layer.x.depth().min(layer.weight_rows()).pow(2));
    (projection / if is_paired { 2 } else { 1 }).max(128 << 20)
}

impl Graph {
    /// Splits the layer into equal panels of whole heads that fit the scratch. K is never split, so the result is the
    /// same to the bit.
    pub(super) fn push_linear(&mut self, mut layer: Linear, rows: usize) {
        self.prepare_input(&mut layer);
        let (precision, rotation) = (layer.precision, self.own_rotation(&layer));
        let decodes = matches!(&self.backend, Backend::Cuda(gpu) if gpu.decodes(&layer, rows))
            && layer.weights.iter().all(|&weight| self.patches(weight).is_empty());
        if decodes || layer.weights.iter().all(|&weight| self.is_ready(weight, precision)) {
            return self.open.push(layer.into());
        }
        let bytes_per_head = DType::BF16.bytes(HEAD_SIZE * layer.epilogue.operands() * layer.x.depth());
        let heads = layer.out.cols.div_ceil(HEAD_SIZE);
        let scratch = self.dequantisation_scratch.unwrap_or_else(|| scratch_for(&layer, rows > layer.x.rows));
        let panels = heads.div_ceil((scratch / bytes_per_head).max(1));
        let width = heads.div_ceil(panels) * HEAD_SIZE;
        for first in (0..layer.out.cols).step_by(width) {
            let mut panel = layer.slice_cols(first..layer.out.cols.min(first + width));
            for weight in &mut panel.weights {
                if !self.is_ready(*weight, precision) {
                    *weight = self.made_ready(*weight, precision, rotation).into();
                }
            }
            self.open.push(panel.into());
        }
    }

    fn is_ready(&self, weight: Weight, precision: Precision) -> bool {
        let format = weight.values.dtype;
        let is_taken = format == DType::BF16 || self.backend == Backend::Cpu && !format.is_low_bit();
        match precision.quantised() {
            None => is_taken && self.patches(weight).is_empty(),
            Some(dtype) => format == dtype,
        }
    }

    /// `rotation` is the one that an INT8 layer's weights were stored in, if they are to keep their values.
    fn made_ready(&mut self, weight: Weight, precision: Precision, rotation: Option<usize>) -> View {
        let Some(dtype) = precision.quantised() else { return self.dequantised(weight) };
        let keeps_values = dtype == DType::F8 || rotation.is_some();
        if keeps_values && Repack::takes(weight, dtype) && self.patches(weight).is_empty() {
            let out = self.temporary(dtype, weight.rows(), weight.values.cols + Quantise::TRAILER);
            self.open.push(Repack { weight, out }.into());
            return out;
        }
        let dequantised = self.dequantised(weight);
        self.quantised(dequantised, dtype, None)
    }

    /// Returns the patches that touch this slice of a matrix, counted from its first row.
    pub(super) fn patches(&self, Weight { values, .. }: Weight) -> Vec<Placed<Difference>> {
        let Some(entry) = self.entry_at(values.buffer) else { return vec![] };
        let first = values.offset / values.pitch;
        self.adapters.differences(&entry.source, first..first + values.rows)
    }

    /// Returns the weight in BF16, with its patches applied.
    fn dequantised(&mut self, weight: Weight) -> View {
        if weight.values.dtype == DType::BF16 && self.patches(weight).is_empty() {
            return weight.values;
        }
        let (patches, out) = (self.patches(weight), self.activation(weight.values.rows, weight.values.cols));
        // A patch that covers all of a BF16 weight copies it on the way.
        let copies = weight.values.dtype == DType::BF16 && patches[0].rows.len() == out.rows;
        if !copies {
            self.open.push(Op::upcast(weight, out));
        }
        for (index, Placed { rows, first_row, change }) in patches.into_iter().enumerate() {
            let source = if copies && index == 0 { weight.values } else { out };
            let [x, out] = [source, out].map(|view| view.slice_rows(rows.clone()));
            self.patch(&change, first_row..first_row + rows.len(), x, out);
        }
        out
    }

    fn patch(&mut self, difference: &Difference, rows: Range<usize>, x: View, out: View) {
        let Difference { outer, inner, gain, strength } = difference;
        // Of a difference that is as large as the weight, only this panel's rows are needed.
        let (Inner::Stored(Padded { tensor: whole, .. }) | Inner::Factored { left: whole, .. }) = inner;
        let (first_row, needed) = if outer.tensor.rows == 1 { (0, rows.clone()) } else { (rows.start, 0..whole.rows) };
        let inner = match inner {
            Inner::Stored(values) => self.rounded(&values.tensor).slice_cols(0..values.cols).slice_rows(needed),
            Inner::Factored { left, right } => {
                let (left, out) =
                    (self.rounded(left).slice_rows(needed.clone()), self.activation(needed.len(), right[0].rows));
                let epilogue = if right.len() == 1 { Epilogue::NONE } else { Epilogue::Gated(Activation::Identity) };
                let right = Vec::from_iter(right.iter().map(|right: &HostTensor| self.rounded(right)));
                self.open.push(Linear::new(left, right, epilogue, out).into());
                out
            }
        };
        let outer = self.vector(&outer.tensor).slice_cols(0..outer.cols);
        let gain = gain.as_ref().map(|gain| {
            let all = self.vector(&gain.tensor).slice_cols(0..gain.cols);
            if gain.cols == 1 { all.slice_rows(rows) } else { all }
        });
        self.open.push(Patch { x, outer, inner, first_row, gain, strength: *strength, out }.into());
    }
}
