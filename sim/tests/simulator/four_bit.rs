//! The 4-bit conversions and forms of `mma`, against the PTX ISA's tables and the matrix product in FP64.

use simgpu::Code::{InvalidPtx, LaunchFailed};
use simgpu::Result;

use crate::fp8::{noise, place, run_mma};
use crate::rig::*;

const NVFP4: &str = "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3";
const MXFP4: &str = "m16n8k64.row.col.kind::mxf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue8m0";

const E2M1: [f64; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// Scales with their codes. They are so short that every sum here is exact in FP32.
pub const UE4M3: [(f64, u8); 5] = [(0.0, 0x00), (0.5, 0x30), (1.0, 0x38), (1.75, 0x3e), (3.0, 0x44)];
pub const UE8M0: [(f64, u8); 4] = [(0.25, 125), (0.5, 126), (1.0, 127), (4.0, 129)];

/// The code of element `k` of a row of A (side 0) or a column of B (side 1).
fn code(side: usize, line: usize, k: usize) -> usize {
    noise(side, line, k) % 16
}

/// Word `index` of such a line holds eight consecutive k, from its lowest bits up.
pub fn word(side: usize, line: usize, index: usize) -> u32 {
    (0..8).map(|i| (code(side, line, 8 * index + i) as u32) << (4 * i)).sum()
}

pub fn scale(choices: &[(f64, u8)], side: usize, line: usize, block: usize) -> (f64, u8) {
    choices[noise(2 + side, line, block) % choices.len()]
}

/// An element of the FP4 product, with one of `choices` as the scale of each `block` k.
pub fn scaled_product(choices: &[(f64, u8)], block: usize, row: usize, column: usize) -> f64 {
    let value = |side, line, k| {
        let code = code(side, line, k);
        E2M1[code % 8] * if code < 8 { 1.0 } else { -1.0 } * scale(choices, side, line, k / block).0
    };
    (0..64).map(|k| value(0, row, k) * value(1, column, k)).sum()
}

/// Runs one `mma` with every accumulator at `c`. [`run_mma`] describes `tail`.
fn mma(target: &str, form: &str, c: u32, scales: [[[u8; 4]; 32]; 2], tail: &str) -> Result<Vec<u32>> {
    let register = |r: usize, lane: usize| match r {
        0..4 => word(0, lane / 4 + 8 * (r % 2), lane % 4 + 4 * (r / 2)),
        4..6 => word(1, lane / 4, lane % 4 + 4 * (r - 4)),
        6..10 => c,
        _ => u32::from_le_bytes(scales[r - 10][lane]),
    };
    run_mma(target, form, &Vec::from_iter((0..12 * 32).map(|index| register(index / 32, index % 32))), tail)
}

fn expected(value: impl Fn(usize, usize) -> u32) -> Result<Vec<u32>> {
    Ok((0..128).map(|index| place(index % 32, index / 32)).map(|(row, column)| value(row, column)).collect())
}

fn scaled_by(target: &str, form: &str, byte: u8, selectors: &str) -> Result<Vec<u32>> {
    mma(target, form, 0, [[[byte; 4]; 32]; 2], &format!(", %r10, {{{selectors}}}, %r11, {{0, 0}}"))
}

#[test]
fn integers_are_signed_or_not_on_each_side_and_their_sums_wrap_or_saturate() {
    for types in [["s4", "s4"], ["u4", "s4"], ["s4", "u4"], ["u4", "u4"]] {
        let value = |side: usize, line, k| match code(side, line, k) as i32 {
            code if code >= 8 && types[side] == "s4" => code - 16,
            code => code,
        };
        let product = |row, column| (0..64).map(|k| value(0, row, k) * value(1, column, k)).sum::<i32>();
        let run = |target, saturation: &str| {
            let form = format!("m16n8k64.row.col{saturation}.s32.{}.s32", types.join("."));
            mma(target, &form, i32::MAX as u32, [[[0; 4]; 32]; 2], "")
        };
        assert_eq!(run("sm_80", ""), expected(|m, n| product(m, n).wrapping_add(i32::MAX) as u32), "{types:?}");
        assert_eq!(run("sm_89", ".satfinite"), expected(|m, n| product(m, n).saturating_add(i32::MAX) as u32));
        assert_fails(run("sm_75", ""), InvalidPtx, "needs sm_80");
    }
}

#[test]
fn selectors_pick_the_bytes_and_the_lanes_that_supply_the_scales() {
    for (form, choices, count, bytes) in
        [(NVFP4, &UE4M3[..], 4, [0, 0]), (MXFP4, &UE8M0, 2, [0, 2]), (MXFP4, &UE8M0, 2, [2, 0])]
    {
        for (a_pair, b_thread) in (0..8).map(|choice| (choice % 2, choice / 2)) {
            // Every byte that should not be read is a NaN.
            let mut scales = [[[0xff; 4]; 32]; 2];
            for block in 0..count {
                for lane in (0..32).filter(|lane| lane % 4 / 2 == a_pair) {
                    scales[0][lane][bytes[0] + block] = scale(choices, 0, lane / 4 + lane % 2 * 8, block).1;
                }
                for lane in (b_thread..32).step_by(4) {
                    scales[1][lane][bytes[1] + block] = scale(choices, 1, lane / 4, block).1;
                }
            }
            let tail = format!(", %r10, {{{}, {a_pair}}}, %r11, {{{}, {b_thread}}}", bytes[0], bytes[1]);
            let want = expected(|m, n| (scaled_product(choices, 64 / count, m, n) as f32 + 5.0).to_bits());
            assert_eq!(mma("sm_120f", form, 5f32.to_bits(), scales, &tail), want, "{form}{tail}");
        }
    }
}

#[test]
fn a_ue4m3_spans_2_to_the_minus_9_to_448_and_is_otherwise_a_nan() {
    for (value, byte) in [(1.0 / 512.0, 0x01), (448.0, 0x7e)] {
        let want = expected(|m, n| (scaled_product(&[(value, byte)], 16, m, n) as f32).to_bits());
        assert_eq!(scaled_by("sm_120a", NVFP4, byte, "0, 0"), want);
    }
    for byte in [0x7f, 0x80, 0xb8] {
        assert!(scaled_by("sm_120a", NVFP4, byte, "0, 0").unwrap().into_iter().map(f32::from_bits).all(f32::is_nan));
    }
}

#[test]
fn fp4_is_refused_on_other_targets_in_other_forms_and_with_wrong_selectors() {
    for target in ["sm_89", "sm_90a", "sm_100a", "sm_120"] {
        assert_fails(scaled_by(target, NVFP4, 0, "0, 0"), InvalidPtx, "needs sm_120a or sm_120f");
    }
    for (from, to) in [("4X", "2X"), (".scale_vec::4X", ""), ("mxf4nvf4", "mxf4"), ("k64", "k32"), ("e2m1", "e4m3")] {
        assert_fails(scaled_by("sm_120a", &NVFP4.replace(from, to), 0, "0, 0"), InvalidPtx, "not implemented");
    }
    assert_fails(scaled_by("sm_120a", NVFP4, 0, "2, 0"), InvalidPtx, "a multiple of 4 below 4");
    assert_fails(scaled_by("sm_120a", NVFP4, 0, "0, 2"), InvalidPtx, "must be below 2");
    assert_fails(scaled_by("sm_120a", MXFP4, 0, "%h0, 0"), LaunchFailed, "a multiple of 2 below 4");
}

#[test]
fn conversions_to_e2m1_round_to_even_and_saturate_on_blackwell() {
    let convert = |target: &str, pairs: [(f32, f32); 4]| {
        let steps = String::from_iter(pairs.iter().enumerate().map(|(index, (high, low))| {
            format!("cvt.rn.satfinite.e2m1x2.f32 byte{index}, 0f{:08x}, 0f{:08x};", high.to_bits(), low.to_bits())
        }));
        let body = format!("{{ .reg .b8 byte<4>; {steps} mov.b32 %r0, {{byte0, byte1, byte2, byte3}}; }}");
        run_on(&mut card(target.trim_end_matches(['a', 'f'])), target, shape(1, 1), &body)
    };
    let ties = [(0.75, 0.25), (1.75, 1.25), (3.5, 2.5), (7.0, 5.0)];
    let edges = [(-0.1, 0.26), (-f32::NAN, f32::NEG_INFINITY), (-2.9, 1.4), (0.0, 5.01)];
    for target in ["sm_100a", "sm_100f", "sm_120a", "sm_120f"] {
        assert_eq!(convert(target, ties), Ok(vec![0x7664_4220]), "{target}");
        assert_eq!(convert(target, edges), Ok(vec![0x07d3_7f81]), "{target}");
    }
    for target in ["sm_89", "sm_90a", "sm_120"] {
        assert_fails(convert(target, ties), InvalidPtx, "needs sm_100a or sm_120a");
    }
}

#[test]
fn every_pair_of_e2m1_converts_to_fp16() {
    let body = "{ .reg .b8 pair; mov.b32 {pair, _, _, _}, %t; cvt.rn.f16x2.e2m1x2 %r0, pair; }";
    let half =
        |code: u32| (code / 8) << 15 | [0, 0x3800, 0x3c00, 0x3e00, 0x4000, 0x4200, 0x4400, 0x4600][code as usize % 8];
    let got = run_on(&mut card("sm_120"), "sm_120a", shape(1, 256), body);
    assert_eq!(got, each(256, |pair| half(pair / 16) << 16 | half(pair % 16)));
}
