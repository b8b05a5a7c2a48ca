//! Binary floating-point formats of up to 32 bits, and rounding into them in each direction.
//!
//! Values travel as `f64`, which holds all of them exactly. Nothing here branches on more than a select, so that a
//! loop over lanes vectorises.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    NearestEven,
    Zero,
    Down,
    Up,
}

impl Rounding {
    /// Rounds to a whole number.
    #[inline(always)]
    pub fn apply(self, x: f64) -> f64 {
        match self {
            Self::NearestEven => x.round_ties_even(),
            Self::Zero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    exponent_bits: u32,
    fraction_bits: u32,
    /// Without infinities, only the all-ones pattern is not a finite number.
    has_infinity: bool,
}

impl Format {
    pub const F32: Self = Self { exponent_bits: 8, fraction_bits: 23, has_infinity: true };
    pub const TF32: Self = Self { exponent_bits: 8, fraction_bits: 10, has_infinity: true };
    pub const BF16: Self = Self { exponent_bits: 8, fraction_bits: 7, has_infinity: true };
    pub const F16: Self = Self { exponent_bits: 5, fraction_bits: 10, has_infinity: true };
    pub const E5M2: Self = Self { exponent_bits: 5, fraction_bits: 2, has_infinity: true };
    pub const E4M3: Self = Self { exponent_bits: 4, fraction_bits: 3, has_infinity: false };

    #[inline(always)]
    pub const fn bits(self) -> u32 {
        1 + self.exponent_bits + self.fraction_bits
    }

    #[inline(always)]
    const fn sign(self) -> u32 {
        1 << (self.bits() - 1)
    }

    /// The exponent of the smallest normal number.
    #[inline(always)]
    pub(crate) const fn min_exponent(self) -> i32 {
        2 - (1 << (self.exponent_bits - 1))
    }

    /// The bits of the largest finite number.
    #[inline(always)]
    const fn largest(self) -> u32 {
        self.sign() - 1 - if self.has_infinity { 1 << self.fraction_bits } else { 1 }
    }

    pub fn smallest_normal(self) -> f64 {
        pow2(self.min_exponent())
    }

    /// Returns the value of the low [`Self::bits`] bits.
    #[inline(always)]
    pub fn decode(self, bits: u32) -> f64 {
        let magnitude = bits & (self.sign() - 1);
        let binade = (magnitude >> self.fraction_bits).saturating_sub(1);
        let significand = magnitude - (binade << self.fraction_bits);
        let finite = significand as f64 * pow2(binade as i32 + self.min_exponent() - self.fraction_bits as i32);
        let special = if self.has_infinity && magnitude == self.largest() + 1 { f64::INFINITY } else { f64::NAN };
        let value = if magnitude > self.largest() { special } else { finite };
        if bits & self.sign() != 0 { -value } else { value }
    }

    /// Decodes an 8-bit format to the bits of a BF16, which holds all of its values.
    #[inline(always)]
    pub(crate) fn byte_as_bf16(self, byte: u8) -> u16 {
        let (sign, magnitude) = (u16::from(byte & 0x80) << 8, u16::from(byte & 0x7f));
        let normal = (magnitude << (7 - self.fraction_bits)) + ((126 + self.min_exponent() as i16) << 7) as u16;
        let subnormal = f32::from(magnitude) * pow2(self.min_exponent() - self.fraction_bits as i32) as f32;
        let finite = if magnitude >> self.fraction_bits == 0 { (subnormal.to_bits() >> 16) as u16 } else { normal };
        let special = if self.has_infinity && magnitude == self.largest() as u16 + 1 { 0x7f80 } else { 0x7fff };
        sign | if magnitude > self.largest() as u16 { special } else { finite }
    }

    /// Rounds once. A NaN becomes the GPU's canonical one, which is all ones but for the sign.
    #[inline(always)]
    pub fn encode(self, x: f64, rounding: Rounding) -> u32 {
        let exponent = ((x.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(self.min_exponent(), 2 - self.min_exponent());
        let significand = rounding.apply(x * pow2(self.fraction_bits as i32 - exponent)).abs();
        // A significand that rounds up to the next power of two carries into the exponent by itself.
        let magnitude = (((exponent - self.min_exponent()) as u32) << self.fraction_bits) as f64 + significand;
        let overflows = x.is_infinite() || rounding.apply(0.75f64.copysign(x)) != 0.0;
        let magnitude = magnitude.min((self.largest() + u32::from(overflows)) as f64) as u32;
        let sign = if x.is_sign_negative() { self.sign() } else { 0 };
        if x.is_nan() { self.sign() - 1 } else { sign | magnitude }
    }

    /// Rounds to nearest using only 32-bit arithmetic, for a format with a shorter exponent than `f32`'s.
    #[inline(always)]
    pub(crate) fn nearest(self, x: f32) -> u32 {
        let (bits, dropped) = (x.abs().to_bits(), 23 - self.fraction_bits);
        let rebiased = bits.wrapping_sub(((126 + self.min_exponent()) as u32) << 23);
        let normal = rebiased.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
        // The last place of this number is that of a subnormal, so adding it does the rounding.
        let rounder = pow2(self.min_exponent() + dropped as i32) as f32;
        let subnormal = (x.abs() + rounder).to_bits().wrapping_sub(rounder.to_bits());
        let magnitude = if x.abs() < pow2(self.min_exponent()) as f32 { subnormal } else { normal };
        let sign = if x.is_sign_negative() { self.sign() } else { 0 };
        if x.is_nan() { self.sign() - 1 } else { sign | magnitude.min(self.largest() + 1) }
    }

    /// Limits a value to the finite range, as `.satfinite` does.
    #[inline(always)]
    pub fn saturate(self, x: f64) -> f64 {
        let largest = self.decode(self.largest());
        if x.abs() > largest { largest.copysign(x) } else { x }
    }

    /// Computes `a * b + c` with one rounding, for operands in this format.
    #[inline(always)]
    pub fn fused_multiply_add(self, a: f64, b: f64, c: f64, rounding: Rounding) -> u32 {
        let product = a * b;
        let sum = product + c;
        let c_part = sum - product;
        let lost = (product - (sum - c_part)) + (c - c_part);
        // An exact zero from operands of opposite sign is negative only when rounding down.
        let sum = if sum == 0.0 && rounding == Rounding::Down { -(-product - c) } else { sum };
        self.encode(round_to_odd(sum, lost), rounding)
    }
}

/// Marks `rounded` as inexact in its last bit, so that rounding it again to a narrower format is still correct.
#[inline(always)]
pub fn round_to_odd(rounded: f64, lost: f64) -> f64 {
    let towards_zero = rounded.to_bits().wrapping_sub(u64::from((lost < 0.0) != (rounded < 0.0)));
    if lost != 0.0 && rounded.is_finite() { f64::from_bits(towards_zero | 1) } else { rounded }
}

/// Rounds to the nearest BF16. This is a fast path of [`Format::encode`] for the commonest conversion.
#[inline(always)]
pub fn nearest_bf16(x: f32) -> u32 {
    let bits = x.to_bits();
    if x.is_nan() { 0x7fff } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
}

/// Rounds to the nearest E2M1, with ties to even. The format has neither infinity nor NaN, so a NaN becomes +6.
#[inline(always)]
pub fn nearest_e2m1(x: f32) -> u32 {
    // The values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and the code is the number of midpoints below `x`.
    let size = x.abs();
    let passed = [size > 0.25, size >= 0.75, size > 1.25, size >= 1.75, size > 2.5, size >= 3.5, size > 5.0];
    if x.is_nan() { 7 } else { x.to_bits() >> 31 << 3 | passed.into_iter().map(u32::from).sum::<u32>() }
}

/// Decodes the E2M1 in the low four bits to the bits of an FP16.
#[inline(always)]
pub fn e2m1_as_f16(code: u32) -> u32 {
    let magnitude = code & 7;
    (code & 8) << 12 | if magnitude < 2 { magnitude * 0x3800 } else { 0x3800 + (magnitude << 9) }
}

/// Computes `2^x` to within a rounding of `f32`. Unlike libm's it vectorises, which attention needs for speed.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let x = f64::from(x).clamp(-160.0, 130.0);
    let whole = x + ROUNDER;
    let t = (x - (whole - ROUNDER)) * std::f64::consts::LN_2;
    let mut series = 0.0;
    for factorial in [362_880.0, 40_320.0, 5040.0, 720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = t.mul_add(series, 1.0 / factorial);
    }
    (series * pow2(whole.to_bits() as i32)) as f32
}

#[inline(always)]
fn pow2(exponent: i32) -> f64 {
    f64::from_bits((exponent.wrapping_add(1023) as u64) << 52)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Bit patterns spread over every exponent and both signs.
    fn floats() -> impl Iterator<Item = f32> {
        (0..200_000u32).map(|i| f32::from_bits(i.wrapping_mul(0x9e37_79b9))).filter(|x| !x.is_nan())
    }

    #[test]
    fn rounding_to_nearest_f32_agrees_with_the_host() {
        for x in floats().map(|x| f64::from(x) * 1.234_567_890_123) {
            assert_eq!(Format::F32.encode(x, Rounding::NearestEven), (x as f32).to_bits(), "{x:e}");
        }
    }

    #[test]
    fn directed_roundings_are_the_neighbours_of_an_inexact_value() {
        for x in floats().filter(|x| x.is_normal()).map(|x| f64::from(x) * (1.0 + 1e-9)) {
            let [down, up, zero] =
                [Rounding::Down, Rounding::Up, Rounding::Zero].map(|mode| f32::from_bits(Format::F32.encode(x, mode)));
            assert!(f64::from(down) < x && x < f64::from(up) && down.next_up() == up, "{x:e}");
            assert_eq!(zero, if x < 0.0 { up } else { down });
        }
    }

    #[test]
    fn fused_multiply_add_rounds_once() {
        for ((a, b), c) in floats().zip(floats().skip(7)).zip(floats().skip(1001)) {
            let got = Format::F32.fused_multiply_add(a.into(), b.into(), c.into(), Rounding::NearestEven);
            assert_eq!(got, a.mul_add(b, c).to_bits(), "{a:e} * {b:e} + {c:e}");
        }
    }

    #[test]
    fn each_format_has_its_published_range() {
        assert_eq!([0x7bff, 0x0001, 0xfc00].map(|x| Format::F16.decode(x)), [65504.0, pow2(-24), f64::NEG_INFINITY]);
        assert_eq!([0x7e, 0x01].map(|x| Format::E4M3.decode(x)), [448.0, pow2(-9)]);
        assert_eq!([0x7b, 0x01].map(|x| Format::E5M2.decode(x)), [57344.0, pow2(-16)]);
        assert!(Format::E4M3.decode(0x7f).is_nan());
    }

    #[test]
    fn the_bf16_shortcut_matches_the_general_rounding() {
        let ties = (0..0x7f80).map(|high| f32::from_bits(high << 16 | 0x8000));
        for x in floats().chain(ties).chain([f32::NAN, f32::INFINITY]) {
            assert_eq!(nearest_bf16(x), Format::BF16.encode(x.into(), Rounding::NearestEven), "{x:e}");
        }
    }

    #[test]
    fn the_shortcut_to_nearest_matches_the_general_rounding() {
        let ties = || (0..1 << 20).map(|high| f32::from_bits(high << 12));
        for format in [Format::F16, Format::E4M3, Format::E5M2] {
            for x in floats().chain(ties().flat_map(|x| [x.next_down(), x, x.next_up()])) {
                assert_eq!(format.nearest(x), format.encode(x.into(), Rounding::NearestEven), "{format:?} {x:e}");
            }
        }
    }

    #[test]
    fn the_fp8_shortcut_matches_the_general_decoding() {
        for format in [Format::E4M3, Format::E5M2] {
            for byte in 0..=u8::MAX {
                let (got, want) = (Format::BF16.decode(format.byte_as_bf16(byte).into()), format.decode(byte.into()));
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(), "{format:?} {byte:#x}");
            }
        }
    }

    #[test]
    fn exp2_is_within_one_ulp_of_libm() {
        for x in (-16000..14000).map(|i| i as f32 * 0.01003).chain([f32::INFINITY, f32::NEG_INFINITY]) {
            assert!(exp2(x).to_bits().abs_diff(x.exp2().to_bits()) <= 1, "{x}");
        }
        assert!(exp2(f32::NAN).is_nan());
    }
}
