//! ComfyUI's formats, and ModelOpt's NVFP4.

use fastrand::Rng;
use serde_json::json;

use super::{
    Layer, Scheme, bf16, e2m1, e4m3, e4m3_scales, factors, high_first, json_tensor, low_first, matrix, nibbles, placed,
    signed, typed,
};
use crate::tiny::tensor::{Format, Tensor};

/// Pads scales to 128 rows and 4 columns, and tiles them.
fn tiled(format: Format, scales: &[u8], [rows, cols]: [usize; 2]) -> Tensor {
    let (tall, wide) = (rows.next_multiple_of(128), cols.next_multiple_of(4));
    let position = |n: usize, c: usize| (n / 128 * (wide / 4) + c / 4) * 512 + n % 32 * 16 + n % 128 / 32 * 4 + c % 4;
    typed(format, &[tall, wide], placed(scales, cols, tall * wide, position))
}

pub fn nvfp4(rng: &mut Rng, scheme: Scheme, shape @ [rows, cols]: [usize; 2], deviation: f32) -> Layer {
    let (codes, grid) = (nibbles(rng, shape), [rows, cols / 16]);
    let (scales, outer) = (e4m3_scales(rng, grid), factors(rng, 1, deviation / 450.0, 1.2));
    let columns = factors(rng, cols, 1.0, if scheme == Scheme::SmoothedNvfp4 { 2.0 } else { 1.0 });
    let blocks = e4m3(&scales);
    let weights = matrix(shape, |n, k| e2m1(codes[n * cols + k]) * blocks[(n * cols + k) / 16] * outer[0] * columns[k]);

    let (bytes, scales) = match scheme {
        Scheme::ModelOpt => (low_first(&codes), typed(Format::F8_E4M3, &grid, scales)),
        Scheme::DynamicNvfp4 => (high_first(&codes), tiled(Format::U8, &scales, grid)),
        _ => (high_first(&codes), tiled(Format::F8_E4M3, &scales, grid)),
    };
    let mut tensors = vec![
        ("weight", typed(Format::U8, &[rows, cols / 2], bytes)),
        ("weight_scale", scales),
        ("weight_scale_2", Tensor::f32(&[], outer)),
    ];
    // No activation of the tiny models passes 64.
    let input_scale = Tensor::f32(&[], factors(rng, 1, 128.0 / (6.0 * 448.0), 2.0));
    tensors.extend((scheme != Scheme::DynamicNvfp4).then_some(("input_scale", input_scale)));
    tensors.extend((scheme == Scheme::SmoothedNvfp4).then(|| ("pre_quant_scale", bf16(&[cols], &columns))));
    tensors.extend((scheme != Scheme::ModelOpt).then(|| ("comfy_quant", json_tensor(json!({"format": "nvfp4"})))));
    Layer { tensors, weights }
}

/// Draws E4M3 codes of either sign, with a deviation of about 100.
fn e4m3_codes(rng: &mut Rng, shape: [usize; 2]) -> Vec<u8> {
    matrix(shape, |_, _| rng.u8(0x50..0x78) | rng.u8(..2) << 7)
}

pub fn mxfp8(rng: &mut Rng, shape @ [rows, cols]: [usize; 2], deviation: f32) -> Layer {
    let (codes, grid, middle) = (e4m3_codes(rng, shape), [rows, cols / 32], 127.0 + (deviation / 100.0).log2());
    let (exponents, values) = (matrix(grid, |_, _| middle as u8 + rng.u8(..3) - 1), e4m3(&codes));
    let weights = (0..rows * cols).map(|at| values[at] * 2f32.powi(i32::from(exponents[at / 32]) - 127)).collect();
    let tensors = vec![
        ("weight", typed(Format::F8_E4M3, &shape, codes)),
        ("weight_scale", tiled(Format::U8, &exponents, grid)),
        ("comfy_quant", json_tensor(json!({"format": "mxfp8"}))),
    ];
    Layer { tensors, weights }
}

pub fn fp8(rng: &mut Rng, shape: [usize; 2], deviation: f32) -> Layer {
    let (codes, scale) = (e4m3_codes(rng, shape), deviation / 100.0);
    let weights = e4m3(&codes).into_iter().map(|value| value * scale).collect();
    let tensors = vec![
        ("weight", typed(Format::F8_E4M3, &shape, codes)),
        ("weight_scale", Tensor::f32(&[], vec![scale])),
        ("input_scale", Tensor::f32(&[], vec![0.1])),
        ("comfy_quant", json_tensor(json!({"format": "float8_e4m3fn"}))),
    ];
    Layer { tensors, weights }
}

pub fn integers(rng: &mut Rng, scheme: Scheme, shape @ [rows, cols]: [usize; 2], deviation: f32) -> Layer {
    let (values, bytes, group, mut description): (Vec<f32>, _, _, _) = if let Scheme::W4a4(group) = scheme {
        let codes = matrix(shape, |_, _| rng.i8(-7..=7) as u8 & 15);
        (codes.iter().copied().map(signed).collect(), low_first(&codes), group, json!({"format": "convrot_w4a4"}))
    } else {
        let group = if let Scheme::ConvRot(group) = scheme { group } else { 1 };
        let codes = matrix(shape, |_, _| rng.i8(-127..) as u8);
        let description = json!({"format": "int8_tensorwise", "convrot": group > 1});
        (codes.iter().map(|&code| f32::from(code as i8)).collect(), codes, group, description)
    };
    if ![1, 256].contains(&group) {
        description["convrot_groupsize"] = json!(group);
    }
    let (scale_shape, unit): (&[usize], _) = match scheme {
        Scheme::Int8 => (&[], 74.0),
        Scheme::ConvRot(_) => (&[rows, 1], 74.0),
        _ => (&[rows], 4.3),
    };
    let scales = factors(rng, scale_shape.iter().product(), deviation / unit, 1.5);
    let rotation = matrix([group; 2], |i, j| kronecker_power(i, j, group));
    let weights = matrix(shape, |n, k| {
        let (run, column) = (&values[n * cols + k / group * group..][..group], &rotation[k % group * group..]);
        scales[n % scales.len()] * run.iter().zip(column).map(|(x, factor)| x * factor).sum::<f32>()
    });
    let tensors = vec![
        ("weight", typed(Format::I8, &[rows, bytes.len() / rows], bytes)),
        ("weight_scale", Tensor::f32(scale_shape, scales)),
        ("comfy_quant", json_tensor(description)),
    ];
    Layer { tensors, weights }
}

/// Returns an element of the normalised Kronecker power of the 4x4 matrix with -1 on its antidiagonal and 1 elsewhere.
fn kronecker_power(i: usize, j: usize, size: usize) -> f32 {
    match size {
        1 => 1.0,
        _ => kronecker_power(i / 4, j / 4, size / 4) * if i % 4 + j % 4 == 3 { -0.5 } else { 0.5 },
    }
}
