//! Linear layers and their epilogues.

use std::ops::Range;

use super::block_scaled::BlockScaled;
use super::four_bit_gemm::four_bit_gemm;
use super::gemm::{BAND, Rows, Sink, gemm};
use super::math::{activate, add, multiply, normalise_rms};
use super::memory::{Matrix, Operands};
use super::simd::{Simd, Word};
use super::weight::Decoder;
use crate::tensor::View;
use crate::tensor::blocks::{bf16_to_f32, f32_to_bf16};
use crate::tensor::op::{Activation, Epilogue, HEAD_SIZE, Heads, Linear, Pairing, Weight};

pub fn linear(simd: impl Simd, op: &Linear, at: &Operands) {
    let cols = op.out.cols;
    let filled = |view: Option<View>, absent: f32| view.map_or_else(|| vec![absent; cols], |view| at.vector(view));
    let epilogue = match op.epilogue {
        Epilogue::Plain { bias, activation } => Fused::Plain { bias: filled(bias, 0.0), activation },
        Epilogue::Gated(activation) => Fused::Gated { activation, cols },
        Epilogue::Residual { bias, gate, stream } => {
            Fused::Residual { bias: filled(bias, 0.0), gate: filled(gate, 1.0), stream: at.matrix(stream) }
        }
        Epilogue::Heads(ref heads) => {
            let gains = heads.gains.map(|gains| gains.map(|gain| at.vector(gain)));
            Fused::Heads { bias: filled(heads.bias, 0.0), heads, gains, rope: at.matrix(heads.rope) }
        }
    };
    let quantised = op.out_scales.map(|scales| BlockScaled::new(op.out, scales, at));
    let output = Output { epilogue, out: at.matrix(op.out), quantised };
    if op.x_scales.is_some() {
        return four_bit_gemm(simd, op, at, &output);
    }
    let gated = op.epilogue.operands() == 2;
    let stack = |weights: &mut dyn Iterator<Item = Weight>| Stack {
        parts: weights.map(|weight| (Decoder::new(weight, at), weight.rows())).collect(),
        gated,
    };
    let base = (op.x, stack(&mut op.weights.iter().copied()));
    let low_rank = op.low_rank.as_ref().map(|low| (low.x, stack(&mut low.up.iter().map(|&up| up.into()))));
    let factors =
        Vec::from_iter([base].into_iter().chain(low_rank).map(|(x, weights)| (at.matrix(x), weights, x.depth())));
    let terms = Vec::from_iter(factors.iter().map(|(x, weights, depth)| (x, weights, *depth)));
    let weight_rows = if gated { cols.div_ceil(BAND / 2) * BAND } else { cols };
    gemm(simd, [op.x.rows, weight_rows], &terms, &output);
}

/// The weights, as one list of rows. When gated, each band is half gates and half their values.
struct Stack {
    parts: Vec<(Decoder, usize)>,
    gated: bool,
}

impl Stack {
    #[inline(always)]
    fn locate(&self, mut row: usize) -> (&Decoder, usize) {
        if self.gated {
            let (half, rows) = (BAND / 2, self.parts[0].1);
            row = row / half % 2 * rows + (row / BAND * half + row % half).min(rows - 1);
        }
        let mut part = 0;
        while row >= self.parts[part].1 {
            row -= self.parts[part].1;
            part += 1;
        }
        (&self.parts[part].0, row)
    }
}

impl Rows for Stack {
    #[inline(always)]
    fn pack<S: Simd>(&self, simd: S, row: usize, cols: Range<usize>, words: &mut [Word]) {
        let (matrix, row) = self.locate(row);
        matrix.pack(simd, row, cols, words);
    }

    #[inline(always)]
    fn prefetch(&self, row: usize, cols: Range<usize>) {
        let (matrix, row) = self.locate(row);
        matrix.prefetch(row, cols);
    }

    fn scale(&self, row: usize) -> Option<f32> {
        let (matrix, row) = self.locate(row);
        matrix.scale(row)
    }
}

/// An [`Epilogue`] with its operands loaded.
enum Fused<'a> {
    Plain { bias: Vec<f32>, activation: Activation },
    Gated { activation: Activation, cols: usize },
    Residual { bias: Vec<f32>, gate: Vec<f32>, stream: Matrix },
    Heads { bias: Vec<f32>, heads: &'a Heads, gains: Option<[Vec<f32>; 2]>, rope: Matrix },
}

struct Output<'a> {
    epilogue: Fused<'a>,
    out: Matrix,
    quantised: Option<BlockScaled>,
}

impl Sink for Output<'_> {
    #[inline(always)]
    fn write(&self, row: usize, mut col: usize, mut sums: &mut [f32]) {
        let mut other = [0.0; BAND];
        match &self.epilogue {
            Fused::Plain { bias, activation } => {
                add(sums, &bias[col..]);
                activate(*activation, sums);
            }
            Fused::Gated { activation, cols } => {
                let (gates, values) = sums.split_at_mut(BAND / 2);
                activate(*activation, gates);
                multiply(gates, values);
                col /= 2;
                sums = &mut gates[..(cols - col).min(BAND / 2)];
            }
            Fused::Residual { bias, gate, stream } => {
                stream.read(row, col, &mut other[..sums.len()]);
                add(sums, &bias[col..]);
                multiply(sums, &gate[col..]);
                add(sums, &other);
            }
            Fused::Heads { bias, heads, gains, rope } => {
                add(sums, &bias[col..]);
                if col < heads.keys_end {
                    if let Some(gains) = gains {
                        normalise_rms(sums, heads.epsilon);
                        multiply(sums, &gains[usize::from(col >= heads.queries_end)]);
                    }
                    rope.read(row, 0, &mut other);
                    rotate(sums, &other, heads.pairing);
                }
            }
        }
        let Some(quantised) = &self.quantised else { return self.out.write(row, col, sums) };
        sums.iter_mut().for_each(|x| *x = bf16_to_f32(f32_to_bf16(*x)));
        quantised.write(row, col, sums);
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], angles: &[f32; HEAD_SIZE], pairing: Pairing) {
    let apply = |a: &mut f32, b: &mut f32, [cos, sin]: [f32; 2]| (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    let angles = angles.as_chunks::<2>().0;
    match pairing {
        Pairing::Adjacent => {
            for ([a, b], &angle) in head.as_chunks_mut::<2>().0.iter_mut().zip(angles) {
                apply(a, b, angle);
            }
        }
        Pairing::Halves => {
            let (low, high) = head.split_at_mut(HEAD_SIZE / 2);
            for ((a, b), &angle) in low.iter_mut().zip(high).zip(angles) {
                apply(a, b, angle);
            }
        }
    }
}
