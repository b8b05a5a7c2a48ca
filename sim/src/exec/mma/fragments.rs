//! The arithmetic and fragment layouts of `mma.m16n8kK`, and the transpose of `ldmatrix.trans`.
//!
//! Lane `4g + t` holds these elements, where `P` is how many fit in a register and `K` is `8P`:
//!
//! ```text
//! A (16 x K)  register r: row g + 8 (r % 2), columns P (t + 4 (r / 2)) and the next P - 1
//! B (K x 8)   register r: column g,          rows    P (t + 4 r)       and the next P - 1
//! C (16 x 8)  element  i: row g + 8 (i / 2), column  2t + i % 2
//! ```
//!
//! Products are added to C in ascending k with one FP32 rounding each. Real tensor cores add several at once and
//! truncate, as [`super::truncation`] does.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use bytemuck::Pod;

use crate::exec::{LANES, simd};
use crate::minifloat::Format;

/// A fragment holds one register of an operand, for every lane of the warp.
pub type Fragment = [u32; LANES];
pub type RegsA<'a> = [&'a Fragment; 4];
pub type RegsB<'a> = [&'a Fragment; 2];
pub type RegsC<'a> = [&'a Fragment; 4];
pub type RegsD = [Fragment; 4];

/// An implementation computes `D = A * B + C` for one `mma`.
pub trait Multiply: Fn(RegsA, RegsB, RegsC) -> RegsD {}
impl<F: Fn(RegsA, RegsB, RegsC) -> RegsD> Multiply for F {}

/// Computes `A * B + C` for any element type. `element(side, register, i)` unpacks an element of A (side 0) or of B
/// (side 1), and `fma(a, b, sum)` accumulates.
#[inline(always)]
pub fn multiply<T: Pod + Default, const P: usize>(
    a: RegsA,
    b: RegsB,
    c: RegsC,
    element: impl Fn(usize, u32, usize) -> T,
    fma: impl Fn(T, T, T) -> T,
) -> RegsD {
    let mut d: [[T; LANES]; 4] = bytemuck::cast([*c[0], *c[1], *c[2], *c[3]]);
    for half in 0..2 {
        let mut unpacked = [[[T::default(); LANES]; P]; 3];
        for (values, (side, register)) in
            unpacked.iter_mut().zip([(0, a[2 * half]), (0, a[2 * half + 1]), (1, b[half])])
        {
            for (i, values) in values.iter_mut().enumerate() {
                for lane in 0..LANES {
                    values[lane] = element(side, register[lane], i);
                }
            }
        }
        let [upper, lower, b] = &unpacked;
        for t in 0..4 {
            for i in 0..P {
                // One k. Each quad of lanes shares two values of A, and every quad needs the same row of B.
                let row = |first: usize| [b[i][first], b[i][first + 8], b[i][first + 16], b[i][first + 24]];
                let columns = [row(t), row(t + 4)];
                for (index, acc) in d.iter_mut().enumerate() {
                    let (a, b) = (if index < 2 { &upper[i] } else { &lower[i] }, &columns[index % 2]);
                    for lane in 0..LANES {
                        acc[lane] = fma(a[lane & !3 | t], b[lane % 4], acc[lane]);
                    }
                }
            }
        }
    }
    bytemuck::cast(d)
}

fn multiply_bf16(a: RegsA, b: RegsB, c: RegsC) -> RegsD {
    let element = |_, pair: u32, i| f32::from_bits(if i == 0 { pair << 16 } else { pair & 0xffff_0000 });
    multiply::<f32, 2>(a, b, c, element, f32::mul_add)
}

/// Defines [`multiply_bf16`] with its shuffles spelled out: the same bits, and many times as fast.
///
/// A fragment is `$parts` vectors. `$pick(a, t)` gives each quad of lanes its lane `t`, and `$row(b, first)` gives
/// each quad the lanes `first`, `first + 8`, `first + 16` and `first + 24` of a whole fragment.
#[cfg(target_arch = "x86_64")]
macro_rules! vectorised_bf16 {
    ($name:ident, $features:literal, [$Vector:ty; $parts:literal], $pick:expr, $row:expr, $unpack:expr, $fma:expr) => {
        #[target_feature(enable = $features)]
        fn $name(a: RegsA, b: RegsB, c: RegsC) -> RegsD {
            let mut d: [[$Vector; $parts]; 4] = bytemuck::cast([*c[0], *c[1], *c[2], *c[3]]);
            for half in 0..2 {
                let a: [[$Vector; $parts]; 2] = bytemuck::cast([*a[2 * half], *a[2 * half + 1]]);
                for t in 0..4 {
                    let columns = [$unpack($row(b[half], t)), $unpack($row(b[half], t + 4))];
                    for rows in 0..2 {
                        for part in 0..$parts {
                            let a = $unpack($pick(a[rows][part], t));
                            for (odd, b) in columns.iter().enumerate() {
                                let sum = &mut d[2 * rows + odd][part];
                                *sum = $fma(a[1], b[1], $fma(a[0], b[0], *sum));
                            }
                        }
                    }
                }
            }
            bytemuck::cast(d)
        }
    };
}

#[cfg(target_arch = "x86_64")]
vectorised_bf16!(
    multiply_bf16_avx512,
    "avx512f",
    [__m512; 2],
    |a, t| _mm512_castps_si512(_mm512_permutevar_ps(a, _mm512_set1_epi32(t))),
    |b: &Fragment, first| {
        let [low, high] = bytemuck::cast::<_, [__m512i; 2]>(*b);
        _mm512_permutex2var_epi32(low, _mm512_set4_epi32(first + 24, first + 16, first + 8, first), high)
    },
    |pairs| [
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(pairs)),
        _mm512_castsi512_ps(_mm512_and_si512(pairs, _mm512_set1_epi32(!0xffff))),
    ],
    _mm512_fmadd_ps
);

#[cfg(target_arch = "x86_64")]
vectorised_bf16!(
    multiply_bf16_avx2,
    "avx2,fma",
    [__m256; 4],
    |a, t| _mm256_castps_si256(_mm256_permutevar_ps(a, _mm256_set1_epi32(t))),
    |b: &Fragment, first: i32| {
        let lane = |step: usize| b[first as usize + step] as i32;
        _mm256_broadcastsi128_si256(_mm_setr_epi32(lane(0), lane(8), lane(16), lane(24)))
    },
    |pairs| [
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(pairs)),
        _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(!0xffff))),
    ],
    _mm256_fmadd_ps
);

/// A version of the BF16 MMA is unsafe to call only on a CPU that lacks its features.
type MmaFn = unsafe fn(RegsA, RegsB, RegsC) -> RegsD;

/// Lists the versions of the BF16 MMA that this host can run, the fastest last.
fn bf16_mmas() -> Vec<MmaFn> {
    let mut mmas: Vec<MmaFn> = vec![multiply_bf16];
    #[cfg(target_arch = "x86_64")]
    {
        mmas.extend(simd::has_avx2().then_some(multiply_bf16_avx2 as MmaFn));
        mmas.extend(simd::has_avx512().then_some(multiply_bf16_avx512 as MmaFn));
    }
    mmas
}

/// Returns the fastest form of [`multiply`] for BF16, which is nearly all of the engine's work.
pub fn bf16_mma() -> impl Multiply + Copy {
    let mma = bf16_mmas().pop().unwrap_or(multiply_bf16);
    // SAFETY: the list holds only what the CPU has the features for.
    move |a, b, c| unsafe { mma(a, b, c) }
}

/// Computes an FP8 MMA as two calls of `bf16`, which gives the bits of [`multiply`] much faster.
#[inline(always)]
pub fn multiply_fp8(a: RegsA, b: RegsB, c: RegsC, formats: [Format; 2], bf16: impl Multiply) -> RegsD {
    multiply_bytes(
        a,
        b,
        c,
        #[inline(always)]
        |side, byte| formats[side].byte_as_bf16(byte),
        bf16,
    )
}

/// Computes `A * B` for 8-bit integers, which BF16 holds exactly, as FP32 does the sum of 32 products.
#[inline(always)]
pub fn multiply_integers(a: RegsA, b: RegsB, signed: [bool; 2], bf16: impl Multiply) -> RegsD {
    let mut d = multiply_bytes(
        a,
        b,
        [&[0; LANES]; 4],
        #[inline(always)]
        |side, byte| {
            let value = if signed[side] { i32::from(byte as i8) } else { i32::from(byte) };
            ((value as f32).to_bits() >> 16) as u16
        },
        bf16,
    );
    for sum in d.as_flattened_mut() {
        *sum = f32_to_s32(*sum);
    }
    d
}

/// Converts an FP32 that is whole and below 2^22 to S32. Unlike a cast, this vectorises.
#[inline(always)]
pub fn f32_to_s32(bits: u32) -> u32 {
    // Adding this leaves the number in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    (f32::from_bits(bits) + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits())
}

/// `as_bf16(side, byte)` converts an element of A (side 0) or of B (side 1).
#[inline(always)]
fn multiply_bytes(
    a: RegsA,
    b: RegsB,
    c: RegsC,
    as_bf16: impl Fn(usize, u8) -> u16 + Copy,
    bf16: impl Multiply,
) -> RegsD {
    let mut d = [*c[0], *c[1], *c[2], *c[3]];
    for half in 0..2 {
        let (upper, lower) = (bytes_to_bf16(a[2 * half], 0, as_bf16), bytes_to_bf16(a[2 * half + 1], 0, as_bf16));
        d = bf16(
            [&upper[0], &lower[0], &upper[1], &lower[1]],
            bytes_to_bf16(b[half], 1, as_bf16).each_ref(),
            d.each_ref(),
        );
    }
    d
}

/// A quad of lanes holds 16 consecutive k in one register of bytes. In BF16 it holds 8 in each of two.
#[inline(always)]
fn bytes_to_bf16(register: &Fragment, side: usize, as_bf16: impl Fn(usize, u8) -> u16) -> [Fragment; 2] {
    let mut values = [0; 4 * LANES];
    for (value, &byte) in values.iter_mut().zip(bytemuck::cast_ref::<_, [u8; 4 * LANES]>(register)) {
        *value = as_bf16(side, byte);
    }
    let mut registers = [[[0u16; 8]; 8]; 2];
    for (quad, halves) in bytemuck::cast_ref::<_, [[[u16; 8]; 2]; 8]>(&values).iter().enumerate() {
        [registers[0][quad], registers[1][quad]] = *halves;
    }
    bytemuck::cast(registers)
}

/// Transposes an 8 x 8 matrix of 16-bit elements, held two to a lane in row-major order.
#[inline(always)]
pub fn transpose(matrix: &Fragment) -> Fragment {
    let rows: &[[u16; 8]; 8] = bytemuck::cast_ref(matrix);
    let mut columns = [[0; 8]; 8];
    for (column, values) in columns.iter_mut().enumerate() {
        for (row, value) in values.iter_mut().enumerate() {
            *value = rows[row][column];
        }
    }
    bytemuck::cast::<[[u16; 8]; 8], _>(columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The corpus checks whichever version is fastest on this host; this ties the others to it.
    #[test]
    fn every_vectorised_mma_has_the_bits_of_the_portable_one() {
        let fragments: [Fragment; 10] = std::array::from_fn(|register| {
            std::array::from_fn(|lane| {
                ((register * LANES + lane) as u32).wrapping_mul(0x9e37_79b9) & 0x81ff_81ff | 0x3e00_3e00
            })
        });
        let [a0, a1, a2, a3, b0, b1, c0, c1, c2, c3] = fragments.each_ref();
        let (a, b, c) = ([a0, a1, a2, a3], [b0, b1], [c0, c1, c2, c3]);
        for mma in bf16_mmas() {
            // SAFETY: the list holds only what the CPU has the features for.
            assert_eq!(unsafe { mma(a, b, c) }, multiply_bf16(a, b, c));
        }
    }
}
