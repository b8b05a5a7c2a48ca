//! FP8 conversions and MMAs, plain and block-scaled, against the PTX ISA's tables and the matrix product in FP64.

use simgpu::Code::{InvalidPtx, LaunchFailed};
use simgpu::Result;

use crate::rig::*;

const SCALED: &str = "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0";

/// Numbers with their E4M3 and E5M2 codes. They are so short that every sum here is exact in FP32.
const NUMBERS: [(f64, [u8; 2]); 7] = [
    (0.0, [0x00, 0x00]),
    (0.5, [0x30, 0x38]),
    (1.0, [0x38, 0x3c]),
    (-1.5, [0xbc, 0xbe]),
    (2.0, [0x40, 0x40]),
    (3.0, [0x44, 0x42]),
    (-7.0, [0xce, 0xc7]),
];
const E4M3: usize = 0;
const E5M2: usize = 1;

pub fn noise(seed: usize, i: usize, j: usize) -> usize {
    let x = ((seed << 16 | i << 8 | j) as u32).wrapping_mul(0x9e37_79b9);
    ((x ^ x >> 15).wrapping_mul(0x85eb_ca6b) >> 16) as usize
}

/// Element `k` of a row of A (side 0) or a column of B (side 1).
fn element(side: usize, line: usize, k: usize) -> (f64, [u8; 2]) {
    NUMBERS[noise(side, line, k) % NUMBERS.len()]
}

/// The row and column of an accumulator.
pub fn place(lane: usize, register: usize) -> (usize, usize) {
    (lane / 4 + 8 * (register / 2), 2 * (lane % 4) + register % 2)
}

fn addend((row, column): (usize, usize)) -> f64 {
    (8 * row + column) as f64
}

/// Runs one `mma` on the test's matrices.
///
/// `tail` may name the scales `%r10` and `%r11`, and `%h0` to `%h2`: 1, the lane, 2.
fn mma(target: &str, form: &str, formats: [usize; 2], scales: [[[u8; 4]; 32]; 2], tail: &str) -> Result<Vec<f32>> {
    let four = |side: usize, line, k| std::array::from_fn(|i| element(side, line, k + i).1[formats[side]]);
    let register = |r: usize, lane: usize| match r {
        0..4 => four(0, lane / 4 + 8 * (r % 2), 4 * (lane % 4) + 16 * (r / 2)),
        4..6 => four(1, lane / 4, 4 * (lane % 4) + 16 * (r - 4)),
        6..10 => (addend(place(lane, r - 6)) as f32).to_le_bytes(),
        _ => scales[r - 10][lane],
    };
    let input = Vec::from_iter((0..12 * 32).map(|word| u32::from_le_bytes(register(word / 32, word % 32))));
    Ok(run_mma(target, form, &input, tail)?.into_iter().map(f32::from_bits).collect())
}

/// Runs one `mma`. The `input` is the registers of A, B, C and the two scales, each for the whole warp.
pub fn run_mma(target: &str, form: &str, input: &[u32], tail: &str) -> Result<Vec<u32>> {
    let loads = String::from_iter((0..12).map(|r| format!("ld.global.b32 %r{r}, [%in+{}];", 128 * r)));
    let stores = String::from_iter((0..4).map(|r| format!("st.global.b32 [%out+{}], %r{};", 128 * r, 12 + r)));
    let body = format!(
        "{loads} mov.u16 %h0, 1; cvt.u16.u32 %h1, %t; mov.u16 %h2, 2;
        mma.sync.aligned.{form} {{%r12, %r13, %r14, %r15}},
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}}{tail}; {stores}"
    );
    let mut gpu = card(target.trim_end_matches(['a', 'f']));
    let function = load(&mut gpu, &kernel(target, &body))?;
    let buffers = [buffer_of(&mut gpu, input), buffer_of(&mut gpu, &[0; 128])];
    launch(&mut gpu, function, shape(1, 32), buffers, NULL)?;
    read(&mut gpu, buffers[1], 128, NULL)
}

/// `scale(row, column) * (A * B) + C`, in the order that [`mma`] returns.
fn expected(scale: impl Fn(usize, usize) -> f64) -> Result<Vec<f32>> {
    let value = |(row, column)| {
        let product: f64 = (0..32).map(|k| element(0, row, k).0 * element(1, column, k).0).sum();
        (scale(row, column) * product + addend((row, column))) as f32
    };
    Ok((0..128).map(|word| value(place(word % 32, word / 32))).collect())
}

fn scaled_by(target: &str, form: &str, exponents: [u8; 2], selectors: [&str; 2]) -> Result<Vec<f32>> {
    let tail = format!(", %r10, {{{}}}, %r11, {{{}}}", selectors[0], selectors[1]);
    mma(target, form, [E4M3; 2], exponents.map(|exponent| [[exponent; 4]; 32]), &tail)
}

#[test]
fn an_unscaled_mma_runs_from_ada_on() {
    let plain = |target, types: &str, formats| {
        mma(target, &format!("m16n8k32.row.col.f32.{types}.f32"), formats, [[[0; 4]; 32]; 2], "")
    };
    for target in ["sm_89", "sm_90", "sm_100", "sm_120"] {
        assert_eq!(plain(target, "e4m3.e4m3", [E4M3, E4M3]), expected(|_, _| 1.0), "{target}");
        assert_eq!(plain(target, "e5m2.e4m3", [E5M2, E4M3]), expected(|_, _| 1.0), "{target}");
    }
    assert_fails(plain("sm_86", "e4m3.e4m3", [E4M3; 2]), InvalidPtx, "needs sm_89");
}

#[test]
fn conversions_round_to_even_and_saturate_from_ada_on() {
    for (body, want) in [
        // 17 lies halfway between 16 and 18, and the largest E4M3 is 448.
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 17.0, -1000.0; cvt.u32.u16 %r0, %h0;", 0x58fe),
        // A NaN, and 2^-9, the smallest subnormal.
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7fc00000, 0f3b000000; cvt.u32.u16 %r0, %h0;", 0x7f01),
        ("mov.b16 %h0, 0xfe01; cvt.rn.f16x2.e4m3x2 %r0, %h0;", 0xdf00_1800),
    ] {
        for target in ["sm_89", "sm_90", "sm_100", "sm_120"] {
            assert_eq!(run_on(&mut card(target), target, shape(1, 1), body), Ok(vec![want]), "{target}: {body}");
        }
        assert_fails(run_on(&mut card("sm_86"), "sm_86", shape(1, 1), body), InvalidPtx, "needs sm_89");
    }
}

#[test]
fn selectors_pick_the_byte_and_the_lanes_that_supply_each_scale() {
    let exponent = |side: usize, line| noise(2 + side, line, 0) as i32 % 9 - 4;
    for choice in 0..128 {
        let (a_byte, a_pair, b_byte, b_thread) = (choice % 4, choice / 4 % 2, choice / 8 % 4, choice / 32);
        // Every byte that should not be read is a NaN.
        let mut scales = [[[0xff; 4]; 32]; 2];
        for lane in (0..32).filter(|lane| lane % 4 / 2 == a_pair) {
            scales[0][lane][a_byte] = (127 + exponent(0, lane / 4 + lane % 2 * 8)) as u8;
        }
        for lane in (b_thread..32).step_by(4) {
            scales[1][lane][b_byte] = (127 + exponent(1, lane / 4)) as u8;
        }
        let tail = format!(", %r10, {{{a_byte}, {a_pair}}}, %r11, {{{b_byte}, {b_thread}}}");
        let want = expected(|row, column| 2f64.powi(exponent(0, row) + exponent(1, column)));
        assert_eq!(mma("sm_120a", SCALED, [E4M3; 2], scales, &tail), want, "{tail}");
    }
}

#[test]
fn block_scaling_takes_either_format_and_its_modifiers_in_any_order() {
    for (form, formats) in [
        ("kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e5m2.e4m3.f32.ue8m0", [E5M2, E4M3]),
        ("m16n8k32.row.col.block_scale.kind::mxf8f6f4.f32.e4m3.e5m2.f32.ue8m0", [E4M3, E5M2]),
        ("m16n8k32.row.col.f32.e5m2.e5m2.f32.ue8m0.kind::mxf8f6f4.block_scale", [E5M2, E5M2]),
    ] {
        let got = mma("sm_120f", form, formats, [[[0, 128, 0, 0]; 32]; 2], ", %r10, {%h0, 0}, %r11, {1, %h2}");
        assert_eq!(got, expected(|_, _| 4.0), "{form}");
    }
}

#[test]
fn scales_span_2_to_the_minus_127_to_127_and_all_ones_is_a_nan() {
    let with = |exponents| scaled_by("sm_120a", SCALED, exponents, ["0, 0"; 2]);
    assert_eq!(with([0, 254]), expected(|_, _| 1.0));
    assert_eq!(with([254, 0]), expected(|_, _| 1.0));
    assert!([[255, 127], [127, 255]].into_iter().flat_map(|exponents| with(exponents).unwrap()).all(f32::is_nan));
}

#[test]
fn block_scaling_is_refused_on_other_targets_and_in_other_forms() {
    for target in ["sm_89", "sm_90a", "sm_100a", "sm_100f", "sm_120"] {
        assert_fails(scaled_by(target, SCALED, [127; 2], ["0, 0"; 2]), InvalidPtx, "needs sm_120a or sm_120f");
    }
    for (from, to) in [("1X", "2X"), ("ue8m0", "ue4m3"), ("e4m3", "e2m1"), ("mxf8f6f4", "mxf4"), (".block_scale", "")] {
        assert_fails(scaled_by("sm_120a", &SCALED.replace(from, to), [127; 2], ["0, 0"; 2]), InvalidPtx, "implemented");
    }
}

#[test]
fn a_selector_must_be_in_range_and_the_same_in_every_lane() {
    let with = |selectors| scaled_by("sm_120a", SCALED, [127; 2], selectors);
    for selectors in [["4, 0", "0, 0"], ["0, 2", "0, 0"], ["0, 0", "4, 0"], ["0, 0", "0, 4"]] {
        assert_fails(with(selectors), InvalidPtx, "selector must be below");
    }
    assert_fails(with(["0, %h2", "0, 0"]), LaunchFailed, "selector must be below 2");
    assert_fails(with(["0, 0", "%h1, 0"]), LaunchFailed, "the same in every lane");
}
