//! A weight matrix, and the tensors that say what its values mean.

use std::ops::Range;

use crate::tensor::low_bit::{BAND_ROWS, RowDecoder};
use crate::tensor::{DType, View};

/// A matrix in any format. Each value is decoded and scaled in FP32, and rounded once to BF16.
///
/// An operation holds views of the parts, and a checkpoint holds them as host tensors. A GGUF block has its scales
/// within it, so such a weight has only values. Only a [low-bit](crate::tensor::low_bit) one has more than `scales`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Weight<T = View> {
    pub values: T,
    /// FP32 scales, as `[runs][rows]`. FP8 may cut a row into equal runs of a multiple of 8 values. Others have one run.
    pub scales: Option<T>,
    /// The tiles of scale words.
    pub blocks: Option<T>,
    /// An FP32 factor for each column. A 4-bit GEMM applies them to its input instead.
    pub columns: Option<T>,
    /// The sixteen FP32 levels of NF4.
    pub levels: Option<T>,
    /// The width of the ConvRot groups that the values are rotated in: 1, 4, 16, 64 or 256.
    pub rotation: Option<usize>,
    pub calibration: Option<Calibration>,
}

/// One of the tensors of a [`Weight`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightPart {
    Values,
    Scales,
    Blocks,
    Columns,
    Levels,
}

/// How a layer's input is quantised, if its file was made for a GEMM in the weight's own format.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Calibration {
    /// The scale outside NVFP4's block scales. Without one, each row's follows from its largest value.
    pub input_scale: Option<f32>,
    /// What is added to the input of the 4-bit part, so that it is not negative. The stored bias allows for it.
    pub shift: f32,
}

impl<T> From<T> for Weight<T> {
    fn from(values: T) -> Self {
        Self { values, scales: None, blocks: None, columns: None, levels: None, rotation: None, calibration: None }
    }
}

impl<T> Weight<T> {
    pub fn map<U>(&self, mut f: impl FnMut(WeightPart, &T) -> U) -> Weight<U> {
        Weight {
            values: f(WeightPart::Values, &self.values),
            scales: self.scales.as_ref().map(|it| f(WeightPart::Scales, it)),
            blocks: self.blocks.as_ref().map(|it| f(WeightPart::Blocks, it)),
            columns: self.columns.as_ref().map(|it| f(WeightPart::Columns, it)),
            levels: self.levels.as_ref().map(|it| f(WeightPart::Levels, it)),
            rotation: self.rotation,
            calibration: self.calibration,
        }
    }

    pub fn parts(self) -> impl Iterator<Item = (WeightPart, T)> {
        use WeightPart::*;
        let others = [(Scales, self.scales), (Blocks, self.blocks), (Columns, self.columns), (Levels, self.levels)];
        [(Values, self.values)].into_iter().chain(others.into_iter().filter_map(|(part, it)| Some((part, it?))))
    }

    /// Makes the decoder of a low-bit weight. `read` returns the values of one of its vectors.
    pub fn row_decoder(&self, dtype: DType, read: impl Fn(&T) -> Vec<f32>) -> RowDecoder {
        let [row_scales, column_scales, levels] =
            [&self.scales, &self.columns, &self.levels].map(|vector| vector.as_ref().map(&read));
        RowDecoder { dtype, row_scales, column_scales, levels, rotation: self.rotation }
    }
}

impl Weight {
    pub fn rows(self) -> usize {
        self.values.rows
    }

    /// Returns the number of scales in each row.
    pub fn runs(self) -> usize {
        self.scales.map_or(0, |scales| scales.rows)
    }

    pub(super) fn views(self) -> impl Iterator<Item = View> {
        self.parts().map(|(_, view)| view)
    }

    /// Returns some rows, which must be whole bands if it has block scales.
    pub(super) fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(self.blocks.is_none() || rows.start.is_multiple_of(BAND_ROWS));
        self.map(|part, view| match part {
            WeightPart::Values => view.slice_rows(rows.clone()),
            WeightPart::Scales => view.slice_cols(rows.clone()),
            WeightPart::Blocks => view.slice_rows(rows.start / BAND_ROWS..rows.end.div_ceil(BAND_ROWS)),
            WeightPart::Columns | WeightPart::Levels => *view,
        })
    }
}
