//! The quantised operands of 8- and 4-bit GEMMs.

use std::fmt;
use std::ops::Range;

use super::Weight;
use crate::tensor::low_bit::{BAND_ROWS, run_length};
use crate::tensor::{DType, View};

/// The arithmetic of the transformer's blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Precision {
    /// BF16 GEMMs on the weights as they are stored.
    #[default]
    #[cfg_attr(feature = "cli", value(alias = "bf16"))]
    Exact,
    /// Rotated INT8 GEMMs, which change the picture a little.
    Int8,
    /// E4M3 GEMMs, which change it more. A GPU needs sm_89 or later.
    Fp8,
    /// NVFP4 GEMMs, for a file that was calibrated for them. A GPU needs sm_100 or sm_120.
    Fp4,
    /// INT4 GEMMs, for a Nunchaku INT4 file. A GPU needs sm_80, sm_86 or sm_89.
    Int4,
}

impl Precision {
    /// Returns the type that a GEMM's weights have, unless it is BF16.
    pub(crate) fn quantised(self) -> Option<DType> {
        match self {
            Self::Exact => None,
            Self::Int8 => Some(DType::I8),
            Self::Fp8 => Some(DType::F8),
            Self::Fp4 => Some(DType::NVFP4),
            Self::Int4 => Some(DType::INT4),
        }
    }

    pub(crate) fn is_four_bit(self) -> bool {
        matches!(self, Self::Fp4 | Self::Int4)
    }
}

/// Prints a precision as `--precision` spells it.
impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// Rounds BF16 to the type of the output. If a row was not finite, neither is what a GEMM computes from it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantise {
    pub x: View,
    pub scheme: Scheme,
    /// In 4 bits, `(x + shift) * columns` is what is rounded.
    pub shift: f32,
    pub columns: Option<View>,
    pub projection: Option<Projection>,
    pub out: View,
}

/// Where the scales of quantised rows lie, and how they are chosen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    /// Each row has one FP32 scale, which starts the [`Quantise::TRAILER`] bytes after its values.
    ///
    /// - For [`DType::I8`] the row is first rotated, and its largest value becomes 127. The rotation is ConvRot's in
    ///   groups of this width, or by default Sylvester's Hadamard matrix.
    /// - For [`DType::F8`] the scale is the least power of two that brings every value within 448.
    Rows { rotation: Option<usize> },
    /// The largest value of each block becomes 6 in NVFP4, 7 in INT4 and 15 in UINT4, as nearly as its scale allows.
    Blocks(BlockScales),
}

/// The scales of 4-bit activations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BlockScales {
    /// The [tiles of scale words](crate::tensor::low_bit).
    pub blocks: View,
    pub outer: OuterScale,
}

/// The factor that brings NVFP4's block scales into the range of E4M3.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OuterScale {
    Fixed(f32),
    /// An FP32 vector with each row's largest magnitude over 6 * 448.
    PerRow(View),
}

/// `out = x down^T` in BF16: the first half of a low-rank branch, computed while `x` is being read anyway.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Projection {
    pub down: View,
    pub out: View,
}

impl Quantise {
    /// This size keeps every row on the boundary of a cache line, so that a k-block of 128 bytes touches only one.
    pub const TRAILER: usize = 128;
    pub const MAX_COLS: usize = 24_576;

    pub fn new(x: View, scheme: Scheme, out: View) -> Self {
        Self { x, scheme, shift: 0.0, columns: None, projection: None, out }
    }

    /// Whether rows of this length can be quantised.
    pub fn takes(cols: usize) -> bool {
        cols.is_multiple_of(32) && cols <= Self::MAX_COLS
    }

    /// Returns the width of ConvRot's groups, if that is the rotation.
    pub fn convrot_group(&self) -> Option<usize> {
        if let Scheme::Rows { rotation } = self.scheme { rotation } else { None }
    }

    /// Returns the width of the rotation's blocks. By default it is 256 in every published model.
    pub fn block(&self) -> usize {
        self.convrot_group().unwrap_or(1 << self.x.cols.trailing_zeros().min(8))
    }

    /// Returns an INT8 row's scale, divided by the largest magnitude in its unnormalised Hadamard transform.
    pub fn unit(&self) -> f32 {
        ((self.block() as f64).sqrt().recip() / 127.0) as f32
    }

    /// Returns every view but the output.
    pub(super) fn operands(&self) -> Vec<View> {
        let projection = self.projection.into_iter().flat_map(|Projection { down, out }| [down, out]);
        [self.x].into_iter().chain(self.scheme.views()).chain(self.columns).chain(projection).collect()
    }
}

impl Scheme {
    pub const ROWS: Self = Self::Rows { rotation: None };

    pub fn blocks(self) -> Option<BlockScales> {
        if let Self::Blocks(scales) = self { Some(scales) } else { None }
    }

    pub(super) fn views(self) -> impl Iterator<Item = View> {
        self.blocks().into_iter().flat_map(BlockScales::views)
    }
}

impl BlockScales {
    pub fn per_row(self) -> Option<View> {
        if let OuterScale::PerRow(scales) = self.outer { Some(scales) } else { None }
    }

    /// Returns the fixed outer scale, or one.
    pub fn fixed(self) -> f32 {
        if let OuterScale::Fixed(scale) = self.outer { scale } else { 1.0 }
    }

    /// Returns the scales of some columns of the codes, which must be whole runs.
    pub fn slice_cols(self, cols: Range<usize>) -> Self {
        let [start, end] = [cols.start, cols.end].map(|col| col / run_length(DType::NVFP4) * BAND_ROWS);
        Self { blocks: self.blocks.slice_cols(start..end), ..self }
    }

    pub(super) fn views(self) -> impl Iterator<Item = View> {
        [self.blocks].into_iter().chain(self.per_row())
    }
}

/// Lays out a weight as [`Quantise`] would in 8 bits, but with the values and scales that it has, so it loses nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Repack {
    pub weight: Weight,
    pub out: View,
}

impl Repack {
    /// Whether a weight can become rows of `to`.
    pub fn takes(weight: Weight, to: DType) -> bool {
        let formats = (weight.values.dtype, to);
        let has_one_scale = weight.runs() <= 1 && weight.blocks.is_none() && weight.columns.is_none();
        has_one_scale && matches!(formats, (DType::F8_E4M3, DType::F8) | (DType::INT8 | DType::INT4, DType::I8))
    }
}

impl View {
    /// Returns the number of values in a row, without the trailer of a quantised one.
    pub fn depth(self) -> usize {
        self.cols - if self.dtype.has_trailer() { Quantise::TRAILER } else { 0 }
    }
}
