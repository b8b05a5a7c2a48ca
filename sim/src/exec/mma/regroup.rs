//! Moves operands between the order in which they are held and the columns that the tile arithmetic works on.
//!
//! [`super::fragments`] gives the layouts of the registers.

use super::columns;
use super::fragments::{RegsA, RegsB, RegsC, RegsD};
use super::nibbles::{WORDS, WordsA, WordsB};
use super::types::{Accumulators, TILE_M};

/// Registers `odd` and `2 + odd` of a fragment, end to end, are 16 rows of the columns `2t + odd`.
#[inline(always)]
pub fn accumulators(c: RegsC) -> Accumulators {
    let mut acc = Accumulators::default();
    for odd in 0..2 {
        let halves = [*c[odd], *c[2 + odd]];
        [acc[odd], acc[2 + odd], acc[4 + odd], acc[6 + odd]] = columns::from_rows(bytemuck::cast_ref(&halves));
    }
    acc
}

/// Undoes [`accumulators`].
#[inline(always)]
pub fn fragment(acc: &Accumulators) -> RegsD {
    let mut d = RegsD::default();
    for odd in 0..2 {
        [d[odd], d[2 + odd]] = bytemuck::cast(columns::to_rows(&[acc[odd], acc[2 + odd], acc[4 + odd], acc[6 + odd]]));
    }
    d
}

/// Registers `2 half` and `2 half + 1` of A, end to end, are 16 rows of the words `4 half + t`.
#[inline(always)]
pub fn words_of_a(a: RegsA) -> WordsA {
    let (first, second) = ([*a[0], *a[1]], [*a[2], *a[3]]);
    bytemuck::cast([columns::from_rows(bytemuck::cast_ref(&first)), columns::from_rows(bytemuck::cast_ref(&second))])
}

/// Takes the words of A from 16 whole rows.
#[inline(always)]
pub fn words_of_rows(rows: &[[u32; WORDS]; TILE_M]) -> WordsA {
    std::array::from_fn(|word| std::array::from_fn(|row| rows[row][word]))
}

/// Quad `n` of register `half` of B holds the words `4 half + t` of column `n`.
#[inline(always)]
pub fn words_of_b(b: RegsB) -> WordsB {
    let mut words = [[[0u32; 4]; 2]; 8];
    for (n, halves) in words.iter_mut().enumerate() {
        *halves = [b[0].as_chunks().0[n], b[1].as_chunks().0[n]];
    }
    bytemuck::cast(words)
}
