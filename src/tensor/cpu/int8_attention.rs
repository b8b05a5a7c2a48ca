//! Attention in 8 bits, with the arithmetic of the kernels. Codes and scales have their bytes, and the weights of the
//! softmax differ from theirs only where the last bits of an exponential decide a rounding.

use std::array;
use std::f32::consts::LN_2;

use rayon::prelude::*;

use super::math::{add, exp};
use super::memory::{Matrix, Operands};
use super::simd::{Simd, vectorised};
use crate::tensor::blocks::{bf16_to_f32, f32_to_bf16};
use crate::tensor::op::{HEAD_SIZE, Int8Attention, QuantiseHeads};
use crate::tensor::{DType, View};

const TILE: usize = QuantiseHeads::TILE;
/// The number of lanes that share a row of scores in a kernel. The keys of each have one scale.
const QUAD: usize = 4;

type Token = [f32; HEAD_SIZE];

fn lane_of(key: usize) -> usize {
    key / 2 % QUAD
}

fn key_in_column(column: usize) -> usize {
    column / 16 * 16 + column / 2 % 2 * 8 + column / 4 % 4 * 2 + column % 2
}

fn row_of_channel(channel: usize) -> usize {
    channel / 32 * 32 + channel / 2 % 4 * 8 + channel / 8 % 4 * 2 + channel % 2
}

/// Unlike `f32::max`, this keeps a NaN.
#[inline(always)]
fn max_nan(a: f32, b: f32) -> f32 {
    if b > a || b.is_nan() { b } else { a }
}

pub fn quantise_heads(simd: impl Simd, op: &QuantiseHeads, at: &Operands) {
    let tiles = op.tiles();
    (0..op.q.cols / HEAD_SIZE).into_par_iter().for_each(|head| {
        let [q, k, v] = [op.q, op.k, op.v].map(|view| Head::new(view, head, at));
        let (mean, ranges) = (k.mean(QuantiseHeads::band(op.k)), v.ranges());
        let [queries, keys, values] = tiles.of_head(head);
        (queries.start..values.end).into_par_iter().for_each(|number| {
            let out = |dtype| tiles.tile(number, dtype).map(|view| at.matrix(view));
            vectorised!(simd, {
                if queries.contains(&number) {
                    round_tokens(q.tile(number - queries.start), None, out(DType::F32));
                } else if keys.contains(&number) {
                    round_tokens(k.tile(number - keys.start), Some(&mean), out(DType::F32));
                } else {
                    round_values(&v.tile(number - values.start), &ranges, out(DType::BF16));
                }
            });
        });
    });
}

/// One head's queries, keys or values, in BF16.
struct Head {
    matrix: Matrix,
    tokens: usize,
}

impl Head {
    fn new(view: View, head: usize, at: &Operands) -> Self {
        Self { matrix: at.matrix(view.slice_cols(head * HEAD_SIZE..(head + 1) * HEAD_SIZE)), tokens: view.rows }
    }

    fn token(&self, index: usize) -> Token {
        let mut token = [0.0; HEAD_SIZE];
        self.matrix.read(index, 0, &mut token);
        token
    }

    fn tile(&self, index: usize) -> Vec<Token> {
        (index * TILE..(index + 1) * TILE).map(|token| self.token(token.min(self.tokens - 1))).collect()
    }

    /// Sums in the kernel's order, in which each of 16 lanes takes every 16th token of a band.
    fn mean(&self, band: usize) -> Token {
        const LANES: usize = 16;
        fn total(terms: impl Iterator<Item = Token>) -> Token {
            let mut sum = [0.0; HEAD_SIZE];
            terms.for_each(|term| add(&mut sum, &term));
            sum
        }
        let of_band = |first: usize| {
            let end = self.tokens.min(first + band);
            total((first..first + LANES).map(|lane| total((lane..end).step_by(LANES).map(|index| self.token(index)))))
        };
        let sum = total((0..self.tokens).step_by(band).map(of_band));
        sum.map(|sum| bf16_to_f32(f32_to_bf16(sum * (self.tokens as f32).recip())))
    }

    /// Returns each channel's least and greatest value. Adding zero leaves only one of the two zeros.
    fn ranges(&self) -> [[f32; 2]; HEAD_SIZE] {
        let mut ranges = [[f32::INFINITY, f32::NEG_INFINITY]; HEAD_SIZE];
        for index in 0..self.tokens {
            for ([least, greatest], x) in ranges.iter_mut().zip(self.token(index)) {
                (*least, *greatest) = (-max_nan(-*least, -x), max_nan(*greatest, x));
            }
        }
        ranges.map(|range| range.map(|end| end + 0.0))
    }
}

/// Rounds queries, or keys if there is a `mean`.
#[inline(always)]
fn round_tokens(mut tokens: Vec<Token>, mean: Option<&Token>, [codes, trailer]: [Matrix; 2]) {
    let group = |row: usize| if mean.is_some() { lane_of(row) } else { row };
    let mut amax = [1e-12; TILE];
    for (row, token) in tokens.iter_mut().enumerate() {
        token.iter_mut().zip(mean.into_iter().flatten()).for_each(|(x, mean)| *x -= mean);
        for span in (0..HEAD_SIZE.ilog2()).map(|stage| 1 << stage) {
            for (low, high) in token.chunks_exact_mut(2 * span).map(|pairs| pairs.split_at_mut(span)) {
                low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
            }
        }
        amax[group(row)] = token.iter().fold(amax[group(row)], |amax, x| max_nan(amax, x.abs()));
    }
    for (row, token) in tokens.iter().enumerate() {
        let factor = amax[group(row)].recip() * 127.0;
        codes.write(row, 0, &token.map(|x| f32::from((x * factor).round_ties_even() as i8 as u8)));
    }
    trailer.write(0, 0, &array::from_fn::<_, TILE, _>(|row| amax[group(row)] * (1.0 / 127.0)));
}

#[inline(always)]
fn round_values(tokens: &[Token], ranges: &[[f32; 2]; HEAD_SIZE], [codes, trailer]: [Matrix; 2]) {
    for (channel, [least, greatest]) in ranges.iter().enumerate() {
        let factor = (greatest - least).max(1e-30).recip() * 255.0;
        let level = |column| ((tokens[key_in_column(column)][channel] - least) * factor).round_ties_even();
        codes.write(row_of_channel(channel), 0, &array::from_fn::<_, TILE, _>(level));
    }
    trailer.write(0, 0, ranges.as_flattened());
}

pub fn attention(simd: impl Simd, op: &Int8Attention, at: &Operands) {
    let tiles = op.tiles();
    let signed = |number| Tile::new(tiles.tile(number, DType::F32), at, |code| i16::from(code as i8));
    let unsigned = |number| Tile::new(tiles.tile(number, DType::BF16), at, i16::from);
    let out = at.matrix(op.out);
    (0..op.out.cols / HEAD_SIZE).into_par_iter().for_each(|head| {
        let [queries, keys, values] = tiles.of_head(head);
        let (keys, values) = (Vec::from_iter(keys.map(signed)), Vec::from_iter(values.map(unsigned)));
        queries.into_par_iter().enumerate().for_each(|(index, number)| {
            let (queries, first) = (signed(number), index * TILE);
            let mut rows = vec![ByteSoftmax::NEW; TILE.min(op.out.rows - first)];
            vectorised!(simd, {
                for (tile, (keys, values)) in keys.iter().zip(&values).enumerate().rev() {
                    let visible = TILE.min(op.keys - tile * TILE);
                    let key_scales: [_; QUAD] = array::from_fn(|lane| keys.trailer[2 * lane] * op.scale_log2e());
                    for ((row, query), scale) in rows.iter_mut().zip(&queries.codes).zip(&queries.trailer) {
                        row.absorb(&keys.times(query)[..visible], key_scales.map(|key| scale * key), values);
                    }
                }
            });
            for (row, softmax) in (first..).zip(&rows) {
                out.write(row, head * HEAD_SIZE, &softmax.output(&values[0].trailer));
            }
        });
    });
}

/// A tile whose codes are widened, since every instruction set multiplies 16-bit integers well.
struct Tile {
    codes: Vec<[i16; 128]>,
    trailer: Vec<f32>,
}

impl Tile {
    fn new([codes, trailer]: [View; 2], at: &Operands, widen: impl Fn(u8) -> i16) -> Self {
        let codes = at.matrix(codes);
        let widened = |bytes: &[u8]| array::from_fn(|col| widen(bytes[col]));
        Self {
            codes: (0..TILE).map(|row| widened(codes.bytes(row, 0..HEAD_SIZE))).collect(),
            trailer: at.vector(trailer),
        }
    }

    #[inline(always)]
    fn times(&self, vector: &[i16; 128]) -> [f32; 128] {
        let mut products = [0.0; 128];
        for (product, row) in products.iter_mut().zip(&self.codes) {
            let mut sum = 0i32;
            for (&a, &b) in row.iter().zip(vector) {
                sum = sum.wrapping_add(i32::from(a).wrapping_mul(i32::from(b)));
            }
            *product = sum as f32;
        }
        products
    }
}

/// One query's sums, in the unit of the last tile of keys. Mirrors `kernels/include/ops/int8_attention.cuh`.
#[derive(Clone)]
struct ByteSoftmax {
    /// The exponent whose weight is 255.
    top: f32,
    weights: f32,
    /// By the rows of a tile of values.
    products: [f32; HEAD_SIZE],
}

impl ByteSoftmax {
    const NEW: Self = Self { top: f32::NEG_INFINITY, weights: 0.0, products: [0.0; HEAD_SIZE] };
    /// The kernels add this to each score, which decides how the exponents are rounded.
    const SCORE_BIAS: f32 = 1.5 * (1 << 23) as f32;
    const LOG2_OF_255: f32 = 7.994_353_3;
    const LOG2_OF_LARGEST_SUM: f32 = 50.0;

    #[inline(always)]
    fn absorb(&mut self, scores: &[f32], scales: [f32; QUAD], values: &Tile) {
        let mut top = self.top + self.weights.log2() - Self::LOG2_OF_LARGEST_SUM;
        for (key, score) in scores.iter().enumerate() {
            top = max_nan(top, score * scales[lane_of(key)]);
        }
        let offsets = scales.map(|scale| (-Self::SCORE_BIAS).mul_add(scale, Self::LOG2_OF_255 - top));
        let mut exponents = [f32::NEG_INFINITY; TILE];
        for (key, (exponent, score)) in exponents.iter_mut().zip(scores).enumerate() {
            *exponent = (score + Self::SCORE_BIAS).mul_add(scales[lane_of(key)], offsets[lane_of(key)]);
        }
        let mut weights = [0; TILE];
        for (column, weight) in weights.iter_mut().enumerate() {
            *weight = i16::from(exp(exponents[key_in_column(column)] * LN_2).round_ties_even() as u8);
        }

        let rescaling = exp((self.top - top) * LN_2);
        self.top = top;
        self.weights = self.weights.mul_add(rescaling, f32::from(weights.iter().sum::<i16>()));
        for (sum, product) in self.products.iter_mut().zip(values.times(&weights)) {
            *sum = sum.mul_add(rescaling, product);
        }
    }

    fn output(&self, ranges: &[f32]) -> Token {
        array::from_fn(|channel| {
            let (least, greatest) = (ranges[2 * channel], ranges[2 * channel + 1]);
            (self.products[row_of_channel(channel)] / (255.0 * self.weights)).mul_add(greatest - least, least)
        })
    }
}
