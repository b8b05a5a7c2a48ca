//! Quantises the rows of 8- and 4-bit GEMMs, with exactly the arithmetic of the kernels.

use rayon::prelude::*;

use super::block_scaled::BlockScaled;
use super::memory::Operands;
use super::simd::Simd;
use crate::tensor::low_bit::regular_hadamard;
use crate::tensor::op::{Quantise, Repack};
use crate::tensor::{DType, View};

pub fn quantise(simd: impl Simd, op: &Quantise, at: &Operands) {
    let x = at.matrix(op.x);
    quantise_rows(
        simd,
        op,
        at,
        #[inline(always)]
        |row, values| x.read(row, 0, values),
    );
}

/// Quantises the BF16 values that `fill(row, values)` computes.
#[inline(always)]
pub fn quantise_rows(simd: impl Simd, op: &Quantise, at: &Operands, fill: impl Fn(usize, &mut [f32]) + Sync) {
    if let Some(scales) = op.scheme.blocks() {
        let (out, columns) = (BlockScaled::new(op.out, scales, at), op.columns.map(|columns| at.vector(columns)));
        return (0..op.x.rows).into_par_iter().for_each(|row| {
            let mut values = vec![0.0; op.x.cols];
            fill(row, &mut values);
            values.iter_mut().filter(|_| op.shift != 0.0).for_each(|x| *x += op.shift);
            values.iter_mut().zip(columns.iter().flatten()).for_each(|(x, factor)| *x *= factor);
            out.write(row, 0, &values);
        });
    }
    write_scaled(
        simd,
        op.out,
        at,
        #[inline(always)]
        |row, values| {
            fill(row, values);
            if op.out.dtype == DType::I8 { to_int8(op, values) } else { to_e4m3(values) }
        },
    );
}

pub fn repack(simd: impl Simd, op: &Repack, at: &Operands) {
    let (stored, scales) = (at.matrix(op.weight.values), op.weight.scales.map(|scales| at.vector(scales)));
    write_scaled(
        simd,
        op.out,
        at,
        #[inline(always)]
        |row, values| {
            stored.read(row, 0, values);
            scales.as_ref().map_or(1.0, |scales| scales[row])
        },
    );
}

/// Writes rows with their trailers. `fill(row, values)` computes a row and returns its scale.
#[inline(always)]
fn write_scaled(simd: impl Simd, out: View, at: &Operands, fill: impl Fn(usize, &mut [f32]) -> f32 + Sync) {
    let [values, trailers] = out.split_cols([out.depth(), Quantise::TRAILER]);
    let scales = at.matrix(View { dtype: DType::F32, cols: 1, ..trailers });
    at.matrix(values).write_rows(
        simd,
        #[inline(always)]
        |row, values| scales.write(row, 0, &[fill(row, values)]),
    );
}

#[inline(always)]
fn sylvester_hadamard(values: &mut [f32], block: usize) {
    for span in (0..block.ilog2()).map(|stage| 1 << stage) {
        for (low, high) in values.chunks_exact_mut(2 * span).map(|pairs| pairs.split_at_mut(span)) {
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}

#[inline(always)]
fn to_int8(op: &Quantise, values: &mut [f32]) -> f32 {
    match op.convrot_group() {
        Some(group) => regular_hadamard(values, group),
        None => sylvester_hadamard(values, op.block()),
    }
    let amax = values.iter().fold(0f32, |amax, x| amax.max(if x.is_nan() { f32::INFINITY } else { x.abs() }));
    let factor = if amax > 1e-30 { amax.recip() * 127.0 } else { 0.0 };
    values.iter_mut().for_each(|x| *x = (*x * factor).round_ties_even());
    amax * op.unit()
}

/// 448 is 1.75 * 2^8, so a fraction above 0.75 carries into the exponent. The values are rounded as they are stored.
#[inline(always)]
fn to_e4m3(values: &mut [f32]) -> f32 {
    let amax = values.iter().fold(1e-30f32, |amax, x| amax.max(x.abs()));
    let scale = f32::from_bits((amax.to_bits() + 0x1f_ffff) & 0x7f80_0000) / 256.0;
    values.iter_mut().for_each(|x| *x *= scale.recip());
    scale
}
