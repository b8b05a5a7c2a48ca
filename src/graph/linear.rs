//! Describes a model's linear layer: which precision its weights allow, and the low-rank branches that extend it.

use super::Graph;
use super::weights::Form;
use crate::Precision;
use crate::tensor::op::{Epilogue, Linear, LowRank, Quantise, Weight};
use crate::tensor::{DType, HostTensor, View};

impl Graph {
    /// Appends a linear layer that writes to `out`, and adds its weights.
    pub fn linear_into<'a>(
        &mut self,
        x: View,
        weights: impl IntoIterator<Item = &'a HostTensor>,
        epilogue: Epilogue,
        out: View,
    ) -> View {
        let matrices = Vec::from_iter(weights);
        let mut precision = self.precision_for(&matrices);
        if precision.is_four_bit() && !can_share_input(&matrices) {
            if epilogue.operands() == 1 {
                return self.linear_for_each(x, &matrices, epilogue, out);
            }
            precision = Precision::Exact;
        }
        let (down, low_rank) = (self.adapters.stacked(&matrices))
            .map(|[down, up]| {
                let (down, up) = (self.rounded(&down), self.rounded(&up));
                let up = (0..up.rows).step_by(out.cols).map(|first| up.slice_rows(first..first + out.cols));
                (down, LowRank { x: self.activation(x.rows, down.rows), up: up.collect() })
            })
            .unzip();
        let weights = Vec::from_iter(matrices.iter().map(|matrix| self.weight(matrix, &matrices, precision)));
        self.push(Linear { low_rank, down, precision, ..Linear::new(x, weights, epilogue, out) })
    }

    /// Appends a linear layer that writes to a new activation.
    pub fn linear<'a>(
        &mut self,
        x: View,
        weights: impl IntoIterator<Item = &'a HostTensor> + Clone,
        epilogue: Epilogue,
    ) -> View {
        let rows: usize = weights.clone().into_iter().map(|weight| weight.rows).sum();
        let out = self.activation(x.rows, rows / epilogue.operands());
        self.linear_into(x, weights, epilogue, out)
    }

    /// Adds the bias of a layer with these weights. A file's bias allows for the shift that INT4 gives its input, so a
    /// layer that runs in another precision gets the effect of that shift in its bias instead.
    pub fn bias(&mut self, bias: &HostTensor, weights: &[HostTensor]) -> View {
        let shift = weights[0].calibration.map_or(0.0, |calibration| calibration.shift);
        if shift == 0.0 || self.precision_for(&[&weights[0]]) == Precision::Int4 {
            return self.vector(bias);
        }
        self.vector(&self.adapters.with_shift(bias, &weights[0], shift))
    }

    fn linear_for_each(&mut self, x: View, matrices: &[&HostTensor], epilogue: Epilogue, out: View) -> View {
        let mut end = 0;
        for &matrix in matrices {
            let cols = end..end + matrix.rows;
            end = cols.end;
            self.linear_into(x, [matrix], epilogue.slice_cols(cols.clone()), out.slice_cols(cols));
        }
        out
    }

    /// In 4 bits, each layer runs in the format that its file was calibrated for, which may be FP8 or none.
    fn precision_for(&self, matrices: &[&HostTensor]) -> Precision {
        let are_calibrated = |dtype: DType| {
            let is_calibrated = |matrix: &HostTensor| matrix.dtype == dtype && matrix.calibration.is_some();
            matrices.iter().all(|matrix| is_calibrated(matrix) && !self.is_patched(matrix))
        };
        match self.precision {
            _ if !Quantise::takes(matrices[0].cols) => Precision::Exact,
            Precision::Fp4 if are_calibrated(DType::NVFP4) => Precision::Fp4,
            Precision::Fp4 if are_calibrated(DType::F8_E4M3) => Precision::Fp8,
            Precision::Int4 if are_calibrated(DType::INT4) => Precision::Int4,
            Precision::Fp4 | Precision::Int4 => Precision::Exact,
            other => other,
        }
    }

    /// Whether an adapter patches a weight, which must then be BF16 first, at each use.
    pub(super) fn is_patched(&self, matrix: &HostTensor) -> bool {
        !self.adapters.differences(matrix, 0..matrix.rows).is_empty()
    }

    /// Adds one matrix of a layer's `stack`.
    fn weight(&mut self, matrix: &HostTensor, stack: &[&HostTensor], precision: Precision) -> Weight {
        let (parts, converted) = (matrix.parts(), self.converted_form(matrix, stack, precision));
        if let Some(form) = converted.filter(|_| self.at_load.contains(&matrix.identity())) {
            let rotation = parts.rotation.filter(|_| matches!(form, Form::Repacked(_)));
            return Weight { rotation, ..self.entry(matrix, form).into() };
        }
        let weight = parts.map(|part, _| self.entry(matrix, Form::Stored(part)));
        self.convertible.extend(converted.map(|form| (weight.values.buffer, form)));
        weight
    }
}

/// Whether all were calibrated for inputs that are smoothed and shifted alike.
fn can_share_input(matrices: &[&HostTensor]) -> bool {
    let preparation = |matrix: &HostTensor| {
        (matrix.calibration.map(|calibration| calibration.shift), matrix.parts().columns.map(|it| it.values()))
    };
    matrices[1..].iter().all(|matrix| preparation(matrix) == preparation(matrices[0]))
}
