//! The arithmetic of the 4-bit MMAs, in steps of 16 rows of A by 8 columns of B by 64 k.
//!
//! A row is eight words, each of which holds eight consecutive k from its lowest bits up. Twice an E2M1 is a whole
//! number, so every type is multiplied as bytes, and the sum of each run of 16 products is exact.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::types::{Accumulators, Column, K_BYTES, TILE_M, TILE_N};

pub const WORDS: usize = K_BYTES / 4;
/// One instruction covers this many runs of 16 k.
pub const RUNS: usize = 4;

/// A holds its rows word after word.
pub type WordsA = [Column; WORDS];
/// B holds its words column after column.
pub type WordsB = [[u32; WORDS]; TILE_N];
/// These are the sums of products of each run, as the bits of S32.
pub type RunSums = [Accumulators; RUNS];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NibbleType {
    S4,
    U4,
    E2M1,
}

impl NibbleType {
    /// Returns the number that each code stands for, or twice that for E2M1.
    #[inline(always)]
    fn values(self) -> [i8; 16] {
        match self {
            Self::S4 => [0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1],
            Self::U4 => [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15],
            Self::E2M1 => [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
        }
    }
}

#[inline(always)]
pub fn run_sums(a: &WordsA, b: &WordsB, types: [NibbleType; 2]) -> RunSums {
    #[cfg(target_arch = "x86_64")]
    if crate::exec::simd::has_avx2() {
        // SAFETY: the CPU has the features that the function enables.
        return unsafe { run_sums_avx2(a, b, types) };
    }
    run_sums_plain(a, b, types)
}

fn run_sums_plain(a: &WordsA, b: &WordsB, types: [NibbleType; 2]) -> RunSums {
    let values = types.map(NibbleType::values);
    let value = |side: usize, word: u32, k: usize| i32::from(values[side][(word >> (k % 8 * 4) & 15) as usize]);
    std::array::from_fn(|run| {
        b.map(|column| {
            std::array::from_fn(|row| {
                let product = |k: usize| value(0, a[k / 8][row], k) * value(1, column[k / 8], k);
                (16 * run..16 * (run + 1)).map(product).sum::<i32>() as u32
            })
        })
    })
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn run_sums_avx2(a: &WordsA, b: &WordsB, types: [NibbleType; 2]) -> RunSums {
    // Each word becomes two words of bytes, one of its even k and one of its odd k.
    let expand = |words: __m256i, side: usize| {
        let table = bytemuck::cast([types[side].values(); 2]);
        let lookup = |codes| _mm256_shuffle_epi8(table, _mm256_and_si256(codes, _mm256_set1_epi8(15)));
        [lookup(words), lookup(_mm256_srli_epi16::<4>(words))]
    };
    let mut columns = [[[0i32; WORDS]; 2]; TILE_N];
    for (bytes, &words) in columns.iter_mut().zip(b) {
        *bytes = bytemuck::cast(expand(bytemuck::cast(words), 1));
    }
    let a: [[[__m256i; TILE_M / 8]; 2]; RUNS] = bytemuck::cast(*a);
    let mut sums = [[[_mm256_setzero_si256(); TILE_M / 8]; TILE_N]; RUNS];
    for run in 0..RUNS {
        for half in 0..TILE_M / 8 {
            let rows = [expand(a[run][0][half], 0), expand(a[run][1][half], 0)];
            for (n, column) in columns.iter().enumerate() {
                let mut pairs = _mm256_setzero_si256();
                for (word, rows) in rows.iter().enumerate() {
                    for (&a, b) in rows.iter().zip(column) {
                        // The instruction takes one factor without a sign, so A gives its sign to B.
                        let b = _mm256_sign_epi8(_mm256_set1_epi32(b[2 * run + word]), a);
                        pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(_mm256_abs_epi8(a), b));
                    }
                }
                sums[run][n][half] = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
            }
        }
    }
    bytemuck::cast(sums)
}

/// Returns `A * B` for 4-bit integers.
#[inline(always)]
pub fn multiply_integers(a: &WordsA, b: &WordsB, types: [NibbleType; 2]) -> Accumulators {
    let mut totals = Accumulators::default();
    for sums in &run_sums(a, b, types) {
        for (total, &sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *total = total.wrapping_add(sum);
        }
    }
    totals
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::NibbleType::*;
    use super::*;

    /// The corpus checks whichever version is fastest on this host; this ties the other to it.
    #[test]
    fn the_vectorised_sums_equal_the_plain_ones() {
        let word = |i: usize, j: usize| ((i << 8 | j) as u32 + 1).wrapping_mul(0x9e37_79b9).swap_bytes();
        let a: WordsA = std::array::from_fn(|i| std::array::from_fn(|j| word(i, j)));
        let b: WordsB = std::array::from_fn(|i| std::array::from_fn(|j| word(i + WORDS, j)));
        for types in [[S4, S4], [U4, S4], [S4, U4], [U4, U4], [E2M1, E2M1]] {
            assert_eq!(run_sums(&a, &b, types), run_sums_plain(&a, &b, types));
        }
    }
}
