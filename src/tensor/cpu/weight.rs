//! Decodes weights straight from their buffers, and applies adapters to them.

use std::ops::Range;

use super::gemm::Rows;
use super::memory::{Matrix, Operands};
use super::simd::{SLICE, Simd, Word, decode};
use crate::tensor::DType;
use crate::tensor::low_bit::BAND_ROWS;
use crate::tensor::op::{Dequantise, Patch, Weight};

pub struct Decoder {
    values: Matrix,
    /// The scales as `[run][row]`, or none.
    scales: Vec<Vec<f32>>,
    /// The number of columns that share a scale.
    run: usize,
}

impl Decoder {
    pub fn new(Weight { values, scales, .. }: Weight, at: &Operands) -> Self {
        let scales = Vec::from_iter(scales.iter().flat_map(|view| (0..view.rows).map(|run| at.vector(view.row(run)))));
        Self { values: at.matrix(values), run: values.cols / scales.len().max(1), scales }
    }

    #[inline(always)]
    fn read(&self, simd: impl Simd, row: usize, first_col: usize, values: &mut [f32]) {
        decode(simd, self.values.dtype(), self.values.bytes(row, first_col..first_col + values.len()), values);
        let mut done = 0;
        for (run, scales) in self.scales.iter().enumerate().skip(first_col / self.run) {
            let end = values.len().min((run + 1) * self.run - first_col);
            for x in &mut values[done..end] {
                *x *= scales[row];
            }
            done = end;
            if done == values.len() {
                break;
            }
        }
    }
}

impl Rows for Decoder {
    #[inline(always)]
    fn pack<S: Simd>(&self, simd: S, row: usize, cols: Range<usize>, words: &mut [Word]) {
        if self.scales.is_empty() {
            return self.values.pack(simd, row, cols, words);
        }
        let values = &mut [0.0; SLICE][..cols.len()];
        self.read(simd, row, cols.start, values);
        simd.pack(DType::F32, bytemuck::cast_slice(values), words);
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, cols: Range<usize>) {
        self.values.prefetch(row, cols);
    }

    fn scale(&self, row: usize) -> Option<f32> {
        self.values.scale(row)
    }
}

pub fn dequantise(simd: impl Simd, op: &Dequantise, at: &Operands) {
    if op.weight.values.dtype.is_low_bit() {
        let decoder = op.weight.row_decoder(op.weight.values.dtype, |&vector| at.vector(vector));
        let Weight { values: codes, blocks, .. } = op.weight.map(|_, &view| at.matrix(view));
        return at.matrix(op.out).write_rows(simd, |row, values| {
            decoder.decode(row, codes.row(row), blocks.as_ref().map(|blocks| blocks.row(row / BAND_ROWS)), values);
        });
    }
    let weight = Decoder::new(op.weight, at);
    at.matrix(op.out).write_rows(simd, |row, values| weight.read(simd, row, 0, values));
}

pub fn patch(simd: impl Simd, op: &Patch, at: &Operands) {
    let (x, outer, inner) = (at.matrix(op.x), op.outer, op.inner);
    let by_column = op.gain.filter(|gain| gain.cols > 1).map_or_else(|| vec![1.0; op.x.cols], |gain| at.vector(gain));
    at.matrix(op.out).write_rows(
        simd,
        #[inline(always)]
        |row, values| {
            let by_row = op.gain.filter(|gain| gain.cols == 1).map_or(1.0, |gain| at.vector(gain.row(row))[0]);
            let factors = at.vector(outer.row((op.first_row + row) / inner.rows));
            let differences = at.vector(inner.row((op.first_row + row) % inner.rows));
            x.read(row, 0, values);
            let blocks = values.chunks_mut(inner.cols).zip(by_column.chunks(inner.cols));
            for ((values, gains), factor) in blocks.zip(factors) {
                for ((x, gain), difference) in values.iter_mut().zip(gains).zip(&differences) {
                    let gain = gain * by_row;
                    *x += op.strength * ((gain - 1.0) * *x + gain * (factor * difference));
                }
            }
        },
    );
}
