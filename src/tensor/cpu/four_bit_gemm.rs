//! The twin of the 4-bit GEMMs. An INT4 code times its scale does not fit BF16, so this multiplies in FP32.

use rayon::prelude::*;

use super::block_scaled::BlockScaled;
use super::gemm::{BAND, Sink};
use super::memory::Operands;
use super::simd::{Simd, vectorised};
use crate::tensor::op::{BlockScales, Linear, OuterScale};

/// A row of either operand: its scaled codes, its outer scale, and its part of the low-rank branch.
struct Row {
    values: Vec<f32>,
    scale: f32,
    low_rank: Vec<f32>,
}

impl Row {
    fn read(matrix: &BlockScaled, row: usize, depth: usize, low_rank: Option<Vec<f32>>) -> Self {
        let mut values = vec![0.0; depth];
        let scale = matrix.read(row, &mut values);
        Self { values, scale, low_rank: low_rank.unwrap_or_default() }
    }
}

pub fn four_bit_gemm(simd: impl Simd, op: &Linear, at: &Operands, sink: &impl Sink) {
    let (depth, cols, low_rank) = (op.x.cols, op.out.cols, op.low_rank.as_ref());
    let x = BlockScaled::new(op.x, op.x_scales.expect("the input is quantised"), at);
    let read_x = |row| Row::read(&x, row, depth, low_rank.map(|low| at.vector(low.x.row(row))));
    let inputs: Vec<_> = (0..op.x.rows).into_par_iter().map(read_x).collect();
    let matrices = Vec::from_iter(op.weights.iter().map(|weight| {
        let outer = weight.scales.map_or(OuterScale::Fixed(1.0), OuterScale::PerRow);
        let scales = BlockScales { blocks: weight.blocks.expect("the operation has been checked"), outer };
        (BlockScaled::new(weight.values, scales, at), weight.rows())
    }));
    let stack = Vec::from_iter(matrices.iter().flat_map(|(matrix, rows)| (0..*rows).map(move |row| (matrix, row))));
    // A gated band is half gates and half their values.
    let width = BAND / op.epilogue.operands();
    (0..cols / width).into_par_iter().for_each(|band| {
        let weights = Vec::from_iter((0..BAND).map(|i| (i / width, band * width + i % width)).map(|(operand, col)| {
            let (matrix, row) = stack[operand * cols + col];
            Row::read(matrix, row, depth, low_rank.map(|low| at.vector(low.up[operand].row(col))))
        }));
        vectorised!(simd, {
            for (row, x) in inputs.iter().enumerate() {
                let mut sums = [0.0; BAND];
                for (sum, w) in sums.iter_mut().zip(&weights) {
                    *sum = dot(&x.values, &w.values) * x.scale * w.scale + dot(&x.low_rank, &w.low_rank);
                }
                sink.write(row, band * BAND, &mut sums);
            }
        });
    });
}

/// Sums in sixteen lanes, so that it vectorises and gives the same bits with any instruction set.
#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (mut lanes, (a, a_rest), (b, b_rest)) = ([0.0; 16], a.as_chunks::<16>(), b.as_chunks::<16>());
    for (a, b) in a.iter().zip(b) {
        (0..16).for_each(|lane| lanes[lane] += a[lane] * b[lane]);
    }
    lanes.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
