//! How the block-scaled MMAs decode their scales and apply them.
//!
//! The products that share a pair of scales are summed first. That sum is scaled and added to the accumulator with one
//! rounding, in ascending k.

use super::fragments::{Fragment, RegsC, RegsD};
use super::nibbles::{self, NibbleType, RUNS, WordsA, WordsB};
use super::types::{Accumulators, Column, TILE_M, TILE_N};
use crate::exec::LANES;
use crate::minifloat::Format;

/// A UE8M0 is `2^(byte - 127)`, or a NaN if it is all ones.
#[inline(always)]
fn ue8m0(byte: u8) -> f64 {
    if byte == u8::MAX { f64::NAN } else { f64::from_bits((u64::from(byte) + 1023 - 127) << 52) }
}

/// A UE4M3 is an E4M3 without a sign. The ISA requires its top bit to be zero, so any other byte is a NaN here.
#[inline(always)]
fn ue4m3(byte: u8) -> f32 {
    f32::from_bits(u32::from(Format::E4M3.byte_as_bf16(byte.min(0x7f))) << 16)
}

/// The scales of one operand of a block-scaled `mma`, and the selectors that say which of them apply.
///
/// ```text
/// row g + 8h of A   lane 4g + 2 thread + h
/// column n of B     lane 4n + thread
/// ```
#[derive(Clone, Copy)]
pub struct Scales {
    pub data: Fragment,
    pub byte: usize,
    pub thread: usize,
}

impl Scales {
    /// Returns the scales of a row of A, with the first in the lowest byte.
    #[inline(always)]
    pub fn of_row(&self, row: usize) -> u32 {
        self.data[(row % 8 * 4 + 2 * self.thread + row / 8) % LANES] >> (8 * self.byte)
    }

    #[inline(always)]
    pub fn of_column(&self, column: usize) -> u32 {
        self.data[(4 * column + self.thread) % LANES] >> (8 * self.byte)
    }
}

/// Adds `A * B` to C for MXFP8, which has one scale for each row of A and one for each column of B.
#[inline(always)]
pub fn add_scaled(product: &RegsD, [a, b]: &[Scales; 2], c: RegsC) -> RegsD {
    let (mut rows, mut columns) = ([[0.0; LANES]; 2], [[0.0; LANES]; 2]);
    for which in 0..2 {
        let row: [f64; 4] = std::array::from_fn(|t| ue8m0(b.of_column(2 * t + which) as u8));
        for g in 0..8 {
            rows[which][4 * g..][..4].fill(ue8m0(a.of_row(g + 8 * which) as u8));
            columns[which][4 * g..][..4].copy_from_slice(&row);
        }
    }
    let mut d = [[0; LANES]; 4];
    for (i, d) in d.iter_mut().enumerate() {
        for lane in 0..LANES {
            // Two scales can leave the range of FP32 where the scaled product does not.
            let scaled = f64::from(f32::from_bits(product[i][lane])) * rows[i / 2][lane] * columns[i % 2][lane];
            d[lane] = ((scaled + f64::from(f32::from_bits(c[i][lane]))) as f32).to_bits();
        }
    }
    d
}

/// The way in which the 64 E2M1 values of a row are scaled.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fp4Scaling {
    /// Each 16 values share a UE4M3.
    Nvfp4,
    /// Each 32 values share a UE8M0.
    Mxfp4,
}

/// These are 16 rows of an FP4 A. Each has a word of scales, with the first in its lowest byte.
pub struct Fp4Rows {
    pub words: WordsA,
    pub scales: Column,
}

/// These are 8 columns of an FP4 B, with their scales in the same form.
pub struct Fp4Columns {
    pub words: WordsB,
    pub scales: [u32; TILE_N],
}

impl Fp4Scaling {
    /// Returns how many scales a row has in one instruction.
    #[inline(always)]
    pub fn count(self) -> usize {
        if self == Self::Nvfp4 { 4 } else { 2 }
    }

    /// Adds `A * B` to the FP32 in `acc`.
    #[inline(always)]
    pub fn multiply(self, a: &Fp4Rows, b: &Fp4Columns, acc: &mut Accumulators) {
        // These are four times the true sums.
        let sums = nibbles::run_sums(&a.words, &b.words, [NibbleType::E2M1; 2]);
        match self {
            Self::Nvfp4 => {
                let mut columns = [0.0; RUNS * TILE_N];
                for (scale, &byte) in columns.iter_mut().zip(bytemuck::cast_ref::<_, [u8; RUNS * TILE_N]>(&b.scales)) {
                    *scale = ue4m3(byte) / 4.0;
                }
                for (run, sums) in sums.iter().enumerate() {
                    let mut rows = [0.0; TILE_M];
                    for (scale, word) in rows.iter_mut().zip(a.scales) {
                        *scale = ue4m3((word >> (8 * run)) as u8);
                    }
                    for n in 0..TILE_N {
                        let mut column = acc[n];
                        for row in 0..TILE_M {
                            // A sum has 12 bits and a scale has 4, so the product is exact.
                            let scaled = sums[n][row] as i32 as f32 * rows[row];
                            column[row] =
                                scaled.mul_add(columns[RUNS * n + run], f32::from_bits(column[row])).to_bits();
                        }
                        acc[n] = column;
                    }
                }
            }
            Self::Mxfp4 => {
                for (block, [first, second]) in sums.as_chunks().0.iter().enumerate() {
                    let scale = |word: u32| ue8m0((word >> (8 * block)) as u8);
                    let (rows, columns) = (a.scales.map(scale), b.scales.map(|word| scale(word) / 4.0));
                    for n in 0..TILE_N {
                        for row in 0..TILE_M {
                            let sum = f64::from(first[n][row].wrapping_add(second[n][row]) as i32);
                            let before = f64::from(f32::from_bits(acc[n][row]));
                            acc[n][row] = ((sum * rows[row] * columns[n] + before) as f32).to_bits();
                        }
                    }
                }
            }
        }
    }
}
