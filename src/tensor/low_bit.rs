//! The one layout that every 4- and 8-bit format with separate scales is read into, and how its rows are decoded.
//!
//! Codes lie in row order. Each run of 64 codes in a row (128 in MXFP8) has a 32-bit *scale word*:
//!
//! | Type | The word holds |
//! |---|---|
//! | NVFP4 | an E4M3 scale for each 16 codes |
//! | MXFP8 | a biased exponent for each 32 codes |
//! | INT4, UINT4 | a BF16 offset, and above it a BF16 scale |
//! | NF4 | an FP32 scale |
//!
//! The words are tiled as Blackwell's tensor cores read them, which is also how ComfyUI stores them. A *band* is 128
//! rows, and has a tile of 512 bytes for each run. Within a tile the words are in the order of these rows:
//!
//! ```text
//! 0 32 64 96 | 1 33 65 97 | ... | 31 63 95 127
//! ```
//!
//! So the scales are a matrix with a row for each band. Its type is nominally FP32.

use super::DType;
use super::blocks::e4m3_to_f32;

pub const BAND_ROWS: usize = 128;
/// Kernels take only matrices whose sides are multiples of this.
pub const ALIGNMENT: usize = 128;

/// Returns the number of codes that share a scale word.
pub fn run_length(dtype: DType) -> usize {
    if dtype == DType::MXFP8 { 128 } else { 64 }
}

/// Returns the shape, in words, of the scales of a matrix.
pub fn scales_shape(dtype: DType, rows: usize, cols: usize) -> (usize, usize) {
    (rows.div_ceil(BAND_ROWS), cols.div_ceil(run_length(dtype)) * BAND_ROWS)
}

/// Returns the offset in bytes, within its band, of the word of a row's run.
#[inline(always)]
pub fn word_offset(row: usize, run: usize) -> usize {
    run * 512 + row % 32 * 16 + row % BAND_ROWS / 32 * 4
}

/// Multiplies the decoded codes of a row by their block scales, which are in `band`.
#[inline(always)]
pub fn apply_block_scales(dtype: DType, band: &[u8], row: usize, values: &mut [f32]) {
    let scale_by = |values: &mut [f32], scale: f32| values.iter_mut().for_each(|x| *x *= scale);
    for (run, values) in values.chunks_mut(run_length(dtype)).enumerate() {
        let word: u32 = bytemuck::pod_read_unaligned(&band[word_offset(row, run)..][..4]);
        let quarters = values.chunks_mut(run_length(dtype) / 4).zip(word.to_le_bytes());
        match dtype {
            DType::NVFP4 => quarters.for_each(|(values, byte)| scale_by(values, e4m3_to_f32(byte))),
            DType::MXFP8 => quarters.for_each(|(values, byte)| scale_by(values, power_of_two(byte))),
            DType::NF4 => scale_by(values, f32::from_bits(word)),
            _ => {
                // The product is exact, so this rounds as a fused multiply-add does.
                let [offset, scale] = [word << 16, word & 0xffff_0000].map(f32::from_bits);
                values.iter_mut().for_each(|x| *x = *x * scale + offset);
            }
        }
    }
}

/// Decodes E8M0. Its least value is subnormal in FP32, and its NaN becomes infinity.
fn power_of_two(exponent: u8) -> f32 {
    f32::from_bits((u32::from(exponent) << 23).max(1 << 22))
}

/// Multiplies each run of `group` values by ConvRot's matrix, without its normalisation. That is a Kronecker power of
/// the 4x4 matrix with -1 on its antidiagonal and 1 elsewhere. The sums are grouped as the kernels group them.
#[inline(always)]
pub fn regular_hadamard(values: &mut [f32], group: usize) {
    for span in (0..group.ilog(4)).map(|stage| 1 << (2 * stage)) {
        for run in values.chunks_exact_mut(4 * span) {
            for i in 0..span {
                let [a, b, c, d] = [0, 1, 2, 3].map(|quarter| run[quarter * span + i]);
                let mixed = [(a + b) + (c - d), (a + b) + (d - c), (c + d) + (a - b), (c + d) + (b - a)];
                mixed.into_iter().enumerate().for_each(|(quarter, x)| run[quarter * span + i] = x);
            }
        }
    }
}

/// The small tensors of a low-bit [`Weight`](super::op::Weight), ready to decode any of its rows.
pub struct RowDecoder {
    pub dtype: DType,
    pub row_scales: Option<Vec<f32>>,
    pub column_scales: Option<Vec<f32>>,
    pub levels: Option<Vec<f32>>,
    pub rotation: Option<usize>,
}

impl RowDecoder {
    pub fn decode(&self, row: usize, codes: &[u8], band: Option<&[u8]>, out: &mut [f32]) {
        self.dtype.decode(codes, out);
        if let Some(levels) = &self.levels {
            out.iter_mut().for_each(|x| *x = levels[*x as usize]);
        }
        if let Some(band) = band {
            apply_block_scales(self.dtype, band, row, out);
        }
        let group = self.rotation.unwrap_or(1);
        regular_hadamard(out, group);
        let scale = self.row_scales.as_ref().map_or(1.0, |scales| scales[row]) / group.isqrt() as f32;
        out.iter_mut().for_each(|x| *x *= scale);
        if let Some(scales) = &self.column_scales {
            out.iter_mut().zip(scales).for_each(|(x, scale)| *x *= scale);
        }
    }
}
