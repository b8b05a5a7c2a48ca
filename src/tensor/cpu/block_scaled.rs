//! Writes and reads matrices of 4-bit codes with block scales. It rounds with exactly the arithmetic of the kernels.

use super::memory::{Matrix, Operands};
use crate::tensor::blocks::{bf16_to_f32, e4m3_to_f32, f32_to_bf16, f32_to_e2m1, f32_to_e4m3};
use crate::tensor::low_bit::{BAND_ROWS, apply_block_scales, word_offset};
use crate::tensor::op::BlockScales;
use crate::tensor::{DType, View};

const RUN: usize = 64;

pub struct BlockScaled {
    codes: Matrix,
    blocks: Matrix,
    row_scales: Option<Matrix>,
    /// The outer scale of every row, if they have none of their own.
    scale: f32,
}

impl BlockScaled {
    pub fn new(codes: View, scales: BlockScales, at: &Operands) -> Self {
        let row_scales = scales.per_row().map(|view| at.matrix(view));
        Self { codes: at.matrix(codes), blocks: at.matrix(scales.blocks), row_scales, scale: scales.fixed() }
    }

    /// Reads a row with its block scales, which is exact, and returns its outer scale.
    pub fn read(&self, row: usize, values: &mut [f32]) -> f32 {
        self.codes.read(row, 0, values);
        apply_block_scales(self.codes.dtype(), self.blocks.row(row / BAND_ROWS), row, values);
        let mut scale = [self.scale];
        self.row_scales.iter().for_each(|scales| scales.read(0, row, &mut scale));
        scale[0]
    }

    /// Quantises whole runs of a row, from `first_col` on. If rows have scales of their own, it must be the whole row.
    pub fn write(&self, row: usize, first_col: usize, values: &[f32]) {
        let outer = self.row_scales.map_or(self.scale, |scales| {
            let largest = values.iter().fold(0f32, |largest, x| largest.max(x.abs()));
            let outer = (largest * (1.0 / 2688.0)).max(1e-30);
            scales.write(0, row, &[outer]);
            outer
        });
        for (run, values) in (first_col / RUN..).zip(values.chunks(RUN)) {
            let mut codes = [0; RUN / 2];
            let word = match self.codes.dtype() {
                DType::NVFP4 => to_nvfp4(values, outer.recip(), &mut codes),
                DType::INT4 => to_integers(values, [-8.0, 7.0], &mut codes),
                _ => to_integers(values, [0.0, 15.0], &mut codes),
            };
            self.codes.write_bytes(row, run * codes.len(), &codes);
            self.blocks.write_bytes(row / BAND_ROWS, word_offset(row, run), &word);
        }
    }
}

/// Returns the largest magnitude times `factor`, or NaN if any value is not finite.
fn scaled_largest(values: &[f32], factor: f32) -> f32 {
    let largest = f32::from_bits(values.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
    if largest.is_finite() { largest * factor } else { f32::NAN }
}

fn to_nvfp4(values: &[f32], inverse_outer: f32, codes: &mut [u8]) -> [u8; 4] {
    std::array::from_fn(|block| {
        let values = &values[16 * block..][..16];
        let scale = f32_to_e4m3(scaled_largest(values, inverse_outer * (1.0 / 6.0)));
        let factor = if scale == 0 { 0.0 } else { e4m3_to_f32(scale).recip() * inverse_outer };
        for (byte, pair) in codes[8 * block..].iter_mut().zip(values.chunks(2)) {
            *byte = f32_to_e2m1(pair[0] * factor) << 4 | f32_to_e2m1(pair[1] * factor);
        }
        scale
    })
}

fn to_integers(values: &[f32], [least, most]: [f32; 2], codes: &mut [u8]) -> [u8; 4] {
    let scale = bf16_to_f32(f32_to_bf16(scaled_largest(values, most.recip())));
    let factor = if scale > 1e-30 { scale.recip() } else { 0.0 };
    let code = |x: f32| (x * factor).round_ties_even().clamp(least, most) as i8 as u8 & 15;
    codes.iter_mut().zip(values.chunks(2)).for_each(|(byte, pair)| *byte = code(pair[0]) | code(pair[1]) << 4);
    scale.to_le_bytes()
}
