//! Seeded stand-ins for weights and activations, in any format.

use fastrand::Rng;

use super::DType;

/// Returns a value with mean 0 and variance 1, within 2.5 of zero.
pub fn noise(rng: &mut Rng) -> f32 {
    (rng.f32() - rng.f32()) * 6f32.sqrt()
}

/// Returns `count` encoded values of about `deviation`. Packed ones are random bits, with scales to suit.
pub fn weights(rng: &mut Rng, dtype: DType, count: usize, deviation: f32) -> Vec<u8> {
    let mut bytes = vec![0; dtype.bytes(count)];
    // Where a block's FP16 scales lie, and about how large its values are when each is 1.
    let scales: &[(usize, f32)] = match dtype {
        DType::Q4_0 => &[(0, 4.6)],
        DType::Q4_1 => &[(0, 4.6), (2, -0.6)],
        DType::Q5_0 => &[(0, 9.2)],
        DType::Q5_1 => &[(0, 9.2), (2, -0.6)],
        DType::Q8_0 => &[(0, 74.0)],
        DType::Q2_K => &[(80, 14.0), (82, 9.0)],
        DType::Q3_K => &[(108, 43.0)],
        DType::Q4_K => &[(0, 300.0), (2, 40.0)],
        DType::Q5_K => &[(0, 600.0), (2, 40.0)],
        DType::Q6_K => &[(208, 1400.0)],
        DType::IQ4_NL => &[(0, 68.0)],
        DType::IQ4_XS => &[(0, 1250.0)],
        // Every code is valid, and the scales are elsewhere.
        DType::NVFP4 | DType::INT4 | DType::UINT4 | DType::NF4 | DType::INT8 => &[],
        // Any sign and mantissa, with magnitudes up to twice the deviation.
        DType::F8_E4M3 | DType::F8_E5M2 | DType::MXFP8 => {
            let mut magnitudes = [0.0; 128];
            dtype.decode(&Vec::from_iter(0..128), &mut magnitudes);
            let above = magnitudes.iter().take_while(|&&x| x <= 2.0 * deviation).count() as u8;
            bytes.fill_with(|| rng.u8(above.saturating_sub(24)..above) | rng.u8(..) & 0x80);
            return bytes;
        }
        DType::F32 | DType::F16 | DType::BF16 | DType::U8 | DType::I8 | DType::F8 => {
            dtype.encode(&Vec::from_iter((0..count).map(|_| noise(rng) * deviation)), &mut bytes);
            return bytes;
        }
    };
    rng.fill(&mut bytes);
    for block in bytes.chunks_mut(dtype.block().1) {
        for &(at, size) in scales {
            DType::F16.encode(&[(0.5 + rng.f32()) * deviation / size], &mut block[at..at + 2]);
        }
    }
    bytes
}

/// Returns `count` [scale words](super::low_bit), whose scales lie between a half and two.
pub fn scale_words(rng: &mut Rng, dtype: DType, count: usize, are_powers_of_two: bool) -> Vec<u8> {
    let word = |_| {
        // The bits of BF16, and of E4M3, from a half up.
        let (bf16, e4m3) = if are_powers_of_two { (0x80, 8) } else { (1, 1) };
        let scale = (0x3f00 + rng.u32(..0x100) / bf16 * bf16) << 16;
        match dtype {
            DType::NVFP4 => [(); 4].map(|()| 0x30 + rng.u8(..16) / e4m3 * e4m3),
            DType::MXFP8 => [(); 4].map(|()| rng.u8(126..129)),
            DType::UINT4 => (scale | (-8.0 * f32::from_bits(scale)).to_bits() >> 16).to_le_bytes(),
            _ => scale.to_le_bytes(),
        }
    };
    (0..count).flat_map(word).collect()
}
