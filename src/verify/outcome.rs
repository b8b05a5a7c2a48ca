//! An operation's output, and how far it may lie from another right answer.

use crate::tensor::DType;
use crate::tensor::op::Op;
use crate::{Error, Precision, Result};

pub struct Outcome {
    pub values: Vec<f32>,
    pub(super) cols: usize,
    pub(super) tolerance: Tolerance,
}

/// How far two right answers may lie apart.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    /// A share of the value. Sums in another order may round to the neighbouring value.
    relative: f32,
    /// A share of the row's root mean square, since a value near zero can be the difference of large terms.
    of_row: f32,
    absolute: f32,
}

impl Tolerance {
    pub(super) const EXACT: Self = Self { relative: 0.0, of_row: 0.0, absolute: 0.0 };

    pub(super) fn of(op: &Op) -> Self {
        const BF16_STEP: f32 = 1.0 / 128.0;
        let (relative, of_row, absolute) = match (op, op.output().dtype) {
            (Op::Convert(_) | Op::Dequantise(_) | Op::QuantiseHeads(_), _) => return Self::EXACT,
            // A value that is a step apart in BF16 may round to the next level. In rotated INT8 a row's largest value is
            // 127 levels, and under five deviations.
            (Op::RowNorm(_), DType::I8) => (0.0, 5.0 / 127.0, 0.0),
            (Op::RowNorm(_), DType::F8) => (1.0 / 8.0, 2e-4, 0.0),
            (_, DType::U8) => (0.0, 0.0, 1.0),
            // Tensor cores truncate as they accumulate, so a long sum drifts by more than rounding would.
            (Op::Linear(_), DType::F32) => (1e-4, 1e-4, 0.0),
            // The FP8 tensor cores of sm_89 are reported to keep 13 bits of a sum's fraction. Each product may then
            // lose 2^-13 of the sum so far, either way, so the error grows as the root of the depth. This is four times that.
            (Op::Linear(op), _) if op.precision == Precision::Fp8 => {
                (BF16_STEP, (op.x.cols as f32).sqrt() / 2048.0, 0.0)
            }
            (_, DType::F32) => (1e-6, 1e-6, 0.0),
            // A weight that lies near the middle of two levels may take either. A level is at most 1/255 of the largest
            // weight, so this allows two such weights in a row, on values that lie four deviations from the result.
            (Op::Attention(op), _) if op.is_int8 => (BF16_STEP, 2.0 * 4.0 / 255.0, 0.0),
            // Each device rounds the softmax to BF16 against its own running maximum.
            (Op::Attention(_), _) => (BF16_STEP, 1.5 * BF16_STEP, 0.0),
            _ => (BF16_STEP, 2e-4, 0.0),
        };
        Self { relative, of_row, absolute }
    }
}

impl Outcome {
    /// Returns the cosine of the angle between the output and another, which measures an approximation as a whole.
    pub fn cosine(&self, other: &[f32]) -> f64 {
        assert_eq!(self.values.len(), other.len());
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
        dot(&self.values, other) / (dot(&self.values, &self.values) * dot(other, other)).sqrt()
    }

    /// Returns the largest error as a share of the tolerance, or fails with the first value that exceeds it.
    pub fn compare(&self, expected: &[f32]) -> Result<f32> {
        assert_eq!(self.values.len(), expected.len());
        let (Tolerance { relative, of_row, absolute }, mut worst) = (self.tolerance, 0.0f32);
        for (row, (got, expected)) in self.values.chunks(self.cols).zip(expected.chunks(self.cols)).enumerate() {
            let rms = (expected.iter().map(|x| x * x).sum::<f32>() / self.cols as f32).sqrt();
            for (col, (&got, &expected)) in got.iter().zip(expected).enumerate() {
                let allowed = relative * expected.abs() + of_row * rms + absolute;
                let share = (got - expected).abs() / allowed.max(f32::MIN_POSITIVE);
                if share.is_nan() || share > 1.0 {
                    return Err(Error::device(format_args!("row {row}, column {col} is {got}, not {expected}")));
                }
                worst = worst.max(share);
            }
        }
        Ok(worst)
    }
}
