//! Sums as real tensor cores make them, which is slower to simulate than one rounding for each product.
//!
//! A core adds a group of products and the sum so far at once. It lines them up under the largest exponent among them,
//! drops the bits of each that fall past a fixed width, and then cuts the total towards zero. The widths and groups are
//! those that Xie and others measured for MMA-Sim (arXiv 2511.10909).

use super::Machine;
use super::columns::Column;
use super::operand::Form;
use super::product::{Accumulation, Element, Packed, Panel, SLAB_ROWS, Slab, Sums};
use super::tensor_core::Fragment;
use crate::minifloat::Format;

#[derive(Clone, Copy, PartialEq)]
pub struct Adder {
    /// The products that it adds at once.
    pub group: usize,
    /// The bits of a term that it keeps, below the largest exponent.
    width: i32,
    /// The smallest normal numbers of A and B. A subnormal has their exponent.
    least: [f32; 2],
}

impl Adder {
    fn new(sm: u32, formats: [Format; 2]) -> Self {
        let depth = 256 / formats[0].bits() as usize;
        let (group, width) = match (sm, formats[0].bits()) {
            (..90, 8) => (depth / 2, 13),
            (..90, _) => (depth / 2, 24),
            (90, 8) => (depth, 13),
            _ => (depth, 25),
        };
        Self { group, width, least: formats.map(|format| 2f32.powi(format.min_exponent())) }
    }

    /// Adds one group to a column of sums. `b(k)` is the factor for `a[k]`.
    #[inline(always)]
    pub fn add(self, a: &[[f32; SLAB_ROWS]], b: impl Fn(usize) -> f32, sums: &mut Column) {
        let before = sums.map(f32::from_bits);
        let mut top = before.map(|sum| power_of(sum, f32::MIN_POSITIVE).max(f32::MIN_POSITIVE.into()));
        for (k, a) in a.iter().enumerate() {
            let b = power_of(b(k), self.least[1]);
            for row in 0..SLAB_ROWS {
                top[row] = top[row].max(power_of(a[row], self.least[0]) * b);
            }
        }
        // A term that is not finite must stay so, and not be divided by itself.
        let per_unit = top.map(|top| 2f64.powi(self.width) / top.min(f64::MAX));
        let mut units: [f64; SLAB_ROWS] = std::array::from_fn(|row| (f64::from(before[row]) * per_unit[row]).trunc());
        for (k, a) in a.iter().enumerate() {
            let b = f64::from(b(k));
            for row in 0..SLAB_ROWS {
                units[row] += (f64::from(a[row]) * b * per_unit[row]).trunc();
            }
        }
        let kept = u64::MAX << (52 - self.width.min(23));
        for row in 0..SLAB_ROWS {
            sums[row] = (f64::from_bits((units[row] / per_unit[row]).to_bits() & kept) as f32).to_bits();
        }
    }

    /// `A * B + C` on the fragments of `mma.sync`.
    #[inline(always)]
    pub fn multiply(
        self,
        formats: [Format; 2],
        a: [&Fragment; 4],
        b: [&Fragment; 2],
        c: [&Fragment; 4],
    ) -> [Fragment; 4] {
        let forms = formats.map(|format| Form { element: Element::Float(format), mn_major: false, negated: false });
        let (mut slab, mut panel, mut packed) = (Slab::default(), Panel::default(), Packed::EMPTY);
        slab.take_fragment(forms[0], a);
        for (index, word) in packed.0.as_chunks_mut().0.iter_mut().enumerate() {
            *word = b[index % 8 / 4][index / 8 * 4 + index % 4].to_le_bytes();
        }
        panel.fill(&packed, forms[1]);
        let mut sums: Sums =
            std::array::from_fn(|n| std::array::from_fn(|row| c[row / 8 * 2 + n % 2][row % 8 * 4 + n / 2]));
        slab.multiply(&panel, Accumulation::Truncating(self), &mut sums);
        std::array::from_fn(|i| std::array::from_fn(|lane| sums[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8]))
    }
}

/// Two to the power of a number's exponent, or zero for zero.
#[inline(always)]
fn power_of(x: f32, least: f32) -> f64 {
    if x == 0.0 { 0.0 } else { f32::from_bits(x.to_bits() & 0x7f80_0000).max(least).into() }
}

impl Machine<'_> {
    /// That for operands in these formats, if this card truncates.
    #[inline(always)]
    pub fn adder(&self, formats: [Format; 2]) -> Option<Adder> {
        self.launch.truncates.then(|| Adder::new(self.launch.module.target.sm, formats))
    }

    /// What this card makes of the accumulation that an instruction asks for.
    #[inline(always)]
    pub(super) fn accumulation(&self, asked: Accumulation, forms: [Form; 2]) -> Accumulation {
        match forms.map(|form| form.element) {
            [Element::Float(a), Element::Float(b)] if a != Format::F16 => {
                self.adder([a, b]).map_or(asked, Accumulation::Truncating)
            }
            _ => asked,
        }
    }
}
