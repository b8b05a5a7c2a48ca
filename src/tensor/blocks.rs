//! Conversion between stored bytes and FP32 on the host. `kernels/include/formats/blocks.cuh` describes the layouts.
//!
//! An inlined function takes on the vector width of the CPU kernel that calls it.

use half::f16;

use super::DType;

impl DType {
    /// Decodes `bytes`, which may have any alignment, into exactly `out`. Only the types of activations are inlined.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        #[inline(never)]
        fn out_of_line(dtype: DType, bytes: &[u8], out: &mut [f32]) {
            dtype.decode_inline(bytes, out);
        }
        assert_eq!(bytes.len(), self.bytes(out.len()));
        match self {
            Self::F32 => each(bytes, out, |b, [x]| *x = f32::from_le_bytes(*b)),
            Self::BF16 => each(bytes, out, |b, [x]| *x = bf16_to_f32(u16::from_le_bytes(*b))),
            _ => out_of_line(self, bytes, out),
        }
    }

    /// Decodes as [`Self::decode`] does with every format inlined, which is tens of kilobytes of code for each caller.
    #[inline(always)]
    pub(super) fn decode_inline(self, bytes: &[u8], out: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(out.len()));
        // Passed to `each`, a decoder would be called through a shim that is not inlined.
        macro_rules! each_block {
            ($decode:ident) => {
                for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
                    $decode(block, out);
                }
            };
        }
        match self {
            Self::F32 => each(bytes, out, |b, [x]| *x = f32::from_le_bytes(*b)),
            Self::F16 => each(bytes, out, |b: &[u8; 2], [x]| *x = half_at(b, 0)),
            Self::BF16 => each(bytes, out, |b, [x]| *x = bf16_to_f32(u16::from_le_bytes(*b))),
            Self::U8 => each(bytes, out, |[b], [x]| *x = f32::from(*b)),
            Self::I8 | Self::INT8 => each(bytes, out, |&[b], [x]| *x = f32::from(b as i8)),
            Self::F8 | Self::F8_E4M3 | Self::MXFP8 => each(bytes, out, |&[b], [x]| *x = e4m3_to_f32(b)),
            Self::F8_E5M2 => each(bytes, out, |&[b], [x]| *x = half_at(&[0, b], 0)),
            Self::NVFP4 => each(bytes, out, |&[b], x| *x = [b >> 4, b & 15].map(|code| E2M1[usize::from(code)])),
            Self::INT4 => each(bytes, out, |&[b], x| *x = [b << 4, b].map(|top| f32::from(top as i8 >> 4))),
            Self::UINT4 => each(bytes, out, |&[b], x| *x = [b & 15, b >> 4].map(f32::from)),
            Self::NF4 => each(bytes, out, |&[b], x| *x = [b >> 4, b & 15].map(f32::from)),
            Self::Q4_0 => each_block!(q4_0),
            Self::Q4_1 => each_block!(q4_1),
            Self::Q5_0 => each_block!(q5_0),
            Self::Q5_1 => each_block!(q5_1),
            Self::Q8_0 => each_block!(q8_0),
            Self::Q2_K => each_block!(q2_k),
            Self::Q3_K => each_block!(q3_k),
            Self::Q4_K => each_block!(q4_k),
            Self::Q5_K => each_block!(q5_k),
            Self::Q6_K => each_block!(q6_k),
            Self::IQ4_NL => each_block!(iq4_nl),
            Self::IQ4_XS => each_block!(iq4_xs),
        }
    }

    /// Rounds `values` to nearest, into exactly `bytes`. Nothing is ever written in a packed format.
    #[inline(always)]
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => each(values, bytes, |[x], b| *b = f16::from_f32(*x).to_le_bytes()),
            Self::BF16 => each(values, bytes, |[x], b| *b = f32_to_bf16(*x).to_le_bytes()),
            Self::U8 => each(values, bytes, |[x], [b]| *b = *x as u8),
            Self::I8 => each(values, bytes, |[x], [b]| *b = *x as i8 as u8),
            Self::F8 => each(values, bytes, |[x], [b]| *b = f32_to_e4m3(*x)),
            _ => unreachable!("{self} is read-only"),
        }
    }
}

const E2M1: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// Rounds to nearest, with ties to the even code, and saturates. NaN becomes 6, as it does on a GPU.
#[inline(always)]
pub(super) fn f32_to_e2m1(x: f32) -> u8 {
    let is_past = |code: &usize| {
        let middle = E2M1[*code].midpoint(E2M1[code + 1]);
        x.abs() > middle || x.abs() == middle && code % 2 == 1
    };
    if x.is_nan() { 7 } else { (0..7).filter(is_past).count() as u8 | u8::from(x.is_sign_negative()) << 3 }
}

#[inline(always)]
pub(super) fn bf16_to_f32(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest even without a branch, so that loops over it vectorise.
#[inline(always)]
pub(super) fn f32_to_bf16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if x.is_nan() { 0x7fff_0000 } else { rounded } >> 16) as u16
}

#[inline(always)]
fn each<A, B, const FROM: usize, const TO: usize>(from: &[A], to: &mut [B], f: impl Fn(&[A; FROM], &mut [B; TO])) {
    for (from, to) in from.as_chunks().0.iter().zip(to.as_chunks_mut().0) {
        f(from, to);
    }
}

/// Reads an FP16 value. It shifts the bits and rebiases the exponent by a multiplication, which handles subnormals too.
#[inline(always)]
fn half_at(block: &[u8], at: usize) -> f32 {
    let bits = u32::from(u16::from_le_bytes([block[at], block[at + 1]]));
    let finite = f32::from_bits((bits & 0x7fff) << 13) * f32::from_bits(0x7780_0000);
    let special = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits(finite.to_bits() | special | (bits & 0x8000) << 16)
}

/// Subnormals are common among weights, and slow to multiply, so they are converted as the integers that they are. The
/// one pattern with every bit set is NaN.
#[inline(always)]
pub(super) fn e4m3_to_f32(byte: u8) -> f32 {
    let bits = u32::from(byte & 0x7f);
    let size = if bits < 8 { bits as i32 as f32 / 512.0 } else { f32::from_bits((bits << 20) + ((127 - 7) << 23)) };
    if bits == 0x7f { f32::NAN } else { f32::from_bits(size.to_bits() | u32::from(byte & 0x80) << 24) }
}

/// Rounds to nearest even, and to 448 at most. A subnormal is again an integer, and the last rounds up to a normal.
#[inline(always)]
pub(super) fn f32_to_e4m3(x: f32) -> u8 {
    let size = x.abs().min(448.0);
    let normal = (size.to_bits() + 0x7_ffff + (size.to_bits() >> 20 & 1)) >> 20;
    let bits = if size < 1.0 / 64.0 { (size * 512.0).round_ties_even() as u32 } else { normal - ((127 - 7) << 3) };
    if x.is_nan() { 0x7f } else { (bits | x.to_bits() >> 24 & 0x80) as u8 }
}

/// Fills a run with `value(nibble, index)`, from the low nibbles of the last 16 bytes and then the high ones.
#[inline(always)]
fn from_nibbles(bytes: &[u8], out: &mut [f32; 32], value: impl Fn(u8, usize) -> f32) {
    for (i, byte) in bytes[bytes.len() - 16..].iter().enumerate() {
        (out[i], out[i + 16]) = (value(byte & 15, i), value(byte >> 4, i + 16));
    }
}

/// Gives each nibble its fifth bit, from the four bytes before the nibbles.
#[inline(always)]
fn from_five_bits(block: &[u8], out: &mut [f32; 32], value: impl Fn(f32) -> f32) {
    let fifths = u32::from_le(bytemuck::pod_read_unaligned(&block[block.len() - 20..][..4]));
    from_nibbles(block, out, |nibble, i| value((u32::from(nibble) | (fifths >> i & 1) << 4) as i32 as f32));
}

#[inline(always)]
fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    from_nibbles(block, out, |quant, _| scale * (f32::from(quant) - 8.0));
}

#[inline(always)]
fn q4_1(block: &[u8; 20], out: &mut [f32; 32]) {
    let (scale, minimum) = (half_at(block, 0), half_at(block, 2));
    from_nibbles(block, out, |quant, _| scale * f32::from(quant) + minimum);
}

#[inline(always)]
fn q5_0(block: &[u8; 22], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    from_five_bits(block, out, |quant| scale * (quant - 16.0));
}

#[inline(always)]
fn q5_1(block: &[u8; 24], out: &mut [f32; 32]) {
    let (scale, minimum) = (half_at(block, 0), half_at(block, 2));
    from_five_bits(block, out, |quant| scale * quant + minimum);
}

#[inline(always)]
fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for i in 0..32 {
        out[i] = scale * f32::from(block[2 + i] as i8);
    }
}

/// Returns the two bits of value `i` in a group of 16, from the 64 bytes of a Q2_K or Q3_K block.
#[inline(always)]
fn two_bits(bytes: &[u8], group: usize, i: usize) -> u8 {
    bytes[group / 8 * 32 + group % 2 * 16 + i] >> (group / 2 % 4 * 2) & 3
}

#[inline(always)]
fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (scale, minimum) = (half_at(block, 80), half_at(block, 82));
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let (step, floor) = (scale * f32::from(block[group] & 15), minimum * f32::from(block[group] >> 4));
        for (i, x) in out.iter_mut().enumerate() {
            *x = step * f32::from(two_bits(&block[16..], group, i)) - floor;
        }
    }
}

#[inline(always)]
fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let scale = half_at(block, 108);
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let (low, high) = (block[96 + group % 8] >> (group / 8 * 4), block[104 + group % 4] >> (group / 4 * 2));
        let step = scale * f32::from((low & 15 | (high & 3) << 4) as i8 - 32);
        for (i, x) in out.iter_mut().enumerate() {
            let third = block[group % 2 * 16 + i] >> (group / 2) & 1;
            *x = step * f32::from((two_bits(&block[32..], group, i) | third << 2) as i8 - 4);
        }
    }
}

/// Applies the scale and minimum of each run of 32 in a Q4_K or Q5_K block to `quant(run, index)`.
#[inline(always)]
fn scale_runs(block: &[u8], out: &mut [f32; 256], quant: impl Fn(usize, usize) -> u8) {
    let (scale, minimum) = (half_at(block, 0), half_at(block, 2));
    for (run, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let [s, m, low] = [4, 8, 12].map(|at| block[at + run % 4]);
        let (s, m) = if run < 4 { (s & 63, m & 63) } else { (low & 15 | (s >> 6) << 4, low >> 4 | (m >> 6) << 4) };
        let (step, floor) = (scale * f32::from(s), minimum * f32::from(m));
        for (i, x) in out.iter_mut().enumerate() {
            *x = step * f32::from(quant(run, i)) - floor;
        }
    }
}

#[inline(always)]
fn q4_k(block: &[u8; 144], out: &mut [f32; 256]) {
    scale_runs(block, out, |run, i| block[16 + run / 2 * 32 + i] >> (run % 2 * 4) & 15);
}

#[inline(always)]
fn q5_k(block: &[u8; 176], out: &mut [f32; 256]) {
    scale_runs(block, out, |run, i| {
        block[48 + run / 2 * 32 + i] >> (run % 2 * 4) & 15 | (block[16 + i] >> run & 1) << 4
    });
}

#[inline(always)]
fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let scale = half_at(block, 208);
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let (half, run) = (group / 8, group / 2 % 4);
        let nibbles = &block[half * 64 + group % 4 * 16..][..16];
        let tops = &block[128 + half * 32 + group % 2 * 16..][..16];
        let step = scale * f32::from(block[192 + group] as i8);
        for i in 0..16 {
            let quant = nibbles[i] >> (run / 2 * 4) & 15 | (tops[i] >> (2 * run) & 3) << 4;
            out[i] = step * f32::from(quant as i8 - 32);
        }
    }
}

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[inline(always)]
fn iq4_nl(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    from_nibbles(block, out, |level, _| scale * f32::from(IQ4_LEVELS[usize::from(level)]));
}

#[inline(always)]
fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    let scale = half_at(block, 0);
    for (run, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (low, high) = (block[4 + run / 2] >> (run % 2 * 4), block[2 + run / 4] >> (run % 4 * 2));
        let step = scale * f32::from((low & 15 | (high & 3) << 4) as i8 - 32);
        from_nibbles(&block[8 + run * 16..][..16], out, |level, _| step * f32::from(IQ4_LEVELS[usize::from(level)]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_formats_decode_exactly_as_the_gguf_package_does() {
        let goldens: serde_json::Value = serde_json::from_str(include_str!("../../tests/goldens/blocks.json")).unwrap();
        for dtype in DType::BLOCKS {
            let golden = &goldens[dtype.to_string()];
            let hex = golden["bytes"].as_str().unwrap();
            let bytes: Vec<u8> =
                (0..hex.len()).step_by(2).map(|i| u8::from_str_radix(&hex[i..i + 2], 16).unwrap()).collect();
            let expected: Vec<f32> = serde_json::from_value(golden["values"].clone()).unwrap();
            let mut values = vec![0.0; expected.len()];
            dtype.decode(&bytes, &mut values);
            assert_eq!(values, expected, "{dtype}");
        }
    }

    #[test]
    fn every_fp8_value_upcasts_as_its_definition_says() {
        for (dtype, mantissa_bits, bias, largest) in [(DType::F8_E4M3, 3, 7, 448.0), (DType::F8_E5M2, 2, 15, 57344.0)] {
            let mut values = [0.0; 256];
            dtype.decode(&Vec::from_iter(0..=255), &mut values);
            for (byte, value) in (0i32..).zip(values) {
                let (exponent, mantissa) = ((byte & 0x7f) >> mantissa_bits, byte % (1 << mantissa_bits));
                let significand = mantissa + (exponent.min(1) << mantissa_bits);
                let size = significand as f32 * 2f32.powi(exponent.max(1) - bias - mantissa_bits);
                let expected = (size <= largest).then_some(if byte < 128 { size } else { -size });
                assert_eq!(value.is_finite().then_some(value), expected, "{dtype} {byte:#x}");
            }
        }
    }

    #[test]
    fn every_half_upcasts_as_the_half_crate_says() {
        for bits in 0..=u16::MAX {
            let (ours, theirs) = (half_at(&bits.to_le_bytes(), 0), f16::from_bits(bits).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{bits:#x}");
        }
    }

    #[test]
    fn bf16_rounds_as_the_half_crate_says_and_keeps_nans() {
        for (high, low) in (0..=u16::MAX).flat_map(|high| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| (high, low)))
        {
            let x = f32::from_bits(u32::from(high) << 16 | low);
            let (ours, theirs) = (bf16_to_f32(f32_to_bf16(x)), half::bf16::from_f32(x).to_f32());
            assert!(ours.to_bits() == theirs.to_bits() || ours.is_nan() && theirs.is_nan(), "{x:e}");
        }
    }
}
