//! The launch report, against the textbook costs of known access patterns.

use serde_json::{Value, json};

use crate::rig::*;

const MMA: &str = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
    {%r4, %r5, %r6, %r7}, {%t, %t, %t, %t}, {%t, %t}, {%r4, %r5, %r6, %r7};";

fn report(blocks: u32, body: &str) -> Value {
    let (mut gpu, file) = (card("sm_90"), tempfile::NamedTempFile::new().unwrap());
    gpu.report_to(file.path()).unwrap();
    run_on(&mut gpu, "sm_90", shape(blocks, 32), &format!("{body} exit;")).unwrap();
    serde_json::from_reader(file).unwrap()
}

/// Extra wavefronts and the worst conflict of an access at `%r1`, which is `stride` bytes further in each lane.
fn conflicts(stride: u32, access: &str) -> [u64; 2] {
    let line = report(1, &format!("mad.lo.u32 %r1, %t, {stride}, %smem; {access}"));
    ["bank_conflicts", "worst_conflict"].map(|key| line[key].as_u64().unwrap())
}

#[test]
fn a_line_describes_the_launch_and_sums_over_its_blocks() {
    // The skeleton has seven instructions before the body, and the body ends with an exit.
    let expected = json!({
        "kernel": "k", "arch": "sm_90", "grid": [3, 1, 1], "block": [32, 1, 1], "shared_bytes": 4096, "graph": false,
        "instructions": 3 * 11, "mma": 3, "global_sectors": 3 * 4, "global_bytes": 3 * 128, "shared_accesses": 3,
        "bank_conflicts": 0, "main_loop_bank_conflicts": 0, "worst_conflict": 1, "vram_peak_bytes": 2 * (2 << 20),
        "global_fresh_sectors": 3 * 4, "global_fresh_bytes": 3 * 128, "cluster": [1, 1, 1], "wgmma": 0,
        "tcgen05_mma": 0, "tma_loads": 0, "tma_stores": 0, "mbarrier_phases": 0,
    });
    assert_eq!(report(3, &format!("ld.global.u32 %r0, [%in]; st.shared.u32 [%own], %r0; {MMA}")), expected);
}

#[test]
fn sectors_count_the_distinct_32_bytes_that_a_warp_touches() {
    let traffic = |body| ["global_sectors", "global_bytes"].map(|key| report(1, body)[key].as_u64().unwrap());
    assert_eq!(traffic("ld.global.u32 %r0, [%in+4];"), [5, 128]);
    assert_eq!(traffic("mad.wide.u32 %d0, %t, 60, %in; ld.global.u8 %r0, [%d0];"), [32, 32]);
    assert_eq!(traffic("and.b64 %d0, %in, -97; ld.global.u32 %r0, [%d0];"), [1, 128]);
    assert_eq!(
        traffic("setp.lt.u32 %p0, %t, 9; selp.b32 %r1, 4, 0, %p0; cp.async.ca.shared.global [%own], [%in], 4, %r1;"),
        [2, 36]
    );
}

/// Bytes, sectors, fresh bytes and fresh sectors of 16-byte accesses at `%d0`, which is a sector further in each lane.
fn traffic_by_halves(blocks: u32, accesses: &[String]) -> [u64; 4] {
    let line = report(blocks, &format!("mad.wide.u32 %d0, %t, 28, %in; {}", accesses.concat()));
    ["global_bytes", "global_sectors", "global_fresh_bytes", "global_fresh_sectors"]
        .map(|key| line[key].as_u64().unwrap())
}

fn load_half(offset: u32) -> String {
    format!("ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%d0+{offset}];")
}

fn store_half(offset: u32) -> String {
    format!("st.global.v4.u32 [%d0+{offset}], {{0, 0, 0, 0}};")
}

#[test]
fn two_halves_use_32_bytes_of_each_fresh_sector_and_a_stride_uses_16() {
    for access in [load_half, store_half] {
        assert_eq!(traffic_by_halves(1, &[0, 16, 1024, 1040].map(access)), [64 * 32, 128, 64 * 32, 64]);
        assert_eq!(traffic_by_halves(1, &[0, 1024, 2048, 3072].map(access)), [128 * 16, 128, 128 * 16, 128]);
        // The other half comes too late.
        assert_eq!(traffic_by_halves(1, &[0, 1024, 16, 1040].map(access)), [128 * 16, 128, 128 * 16, 128]);
    }
}

#[test]
fn repeating_an_access_cannot_pass_for_using_the_whole_sector() {
    assert_eq!(traffic_by_halves(1, &[0, 0, 1024, 1024].map(load_half)), [64 * 32, 128, 64 * 16, 64]);
    assert_eq!(traffic_by_halves(1, &[0, 16, 0, 16].map(load_half)), [64 * 32, 128, 32 * 32, 32]);
}

#[test]
fn loads_and_stores_are_fresh_apart_and_cp_async_is_a_load() {
    let fresh_sectors = |accesses: &[String]| traffic_by_halves(1, accesses)[3];
    assert_eq!(fresh_sectors(&[load_half(0), store_half(16)]), 64);
    assert_eq!(fresh_sectors(&[load_half(0), store_half(1024), load_half(16), store_half(1040)]), 64);
    let copy =
        |bytes| format!("mad.lo.u32 %r4, %t, 16, %smem; cp.async.cg.shared.global [%r4], [%d0+16], 16, {bytes};");
    assert_eq!(traffic_by_halves(1, &[load_half(0), copy(4)]), [32 * 20, 64, 32 * 20, 32]);
    assert_eq!(fresh_sectors(&[load_half(0), copy(0), load_half(16)]), 32);
}

#[test]
fn no_warp_inherits_the_sectors_of_another() {
    assert_eq!(traffic_by_halves(500, &[load_half(0)])[3], 500 * 32);
}

#[test]
fn words_conflict_by_their_stride_and_a_broadcast_is_free() {
    let store = "st.shared.u32 [%r1], 0;";
    assert_eq!([0, 4, 8, 12, 128].map(|stride| conflicts(stride, store)), [[0, 1], [0, 1], [1, 2], [0, 1], [31, 32]]);
    assert_eq!(conflicts(1, "st.shared.u8 [%r1], 0;"), [0, 1]);
}

#[test]
fn wide_accesses_conflict_only_within_a_half_or_quarter_of_the_warp() {
    assert_eq!([8, 16].map(|stride| conflicts(stride, "st.shared.v2.u32 [%r1], {0, 0};")), [[0, 1], [2, 2]]);
    for access in [
        "st.shared.v4.u32 [%r1], {0, 0, 0, 0};",
        "cp.async.cg.shared.global [%r1], [%in], 16, 0;",
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%r1], {%t, %t, %t, %t};",
    ] {
        assert_eq!([16, 80, 64, 128].map(|stride| conflicts(stride, access)), [[0, 1], [0, 1], [12, 4], [28, 8]]);
    }
}

#[test]
fn ldmatrix_conflicts_once_for_each_matrix_of_an_unswizzled_tile() {
    let both =
        "st.shared.v4.u32 [%r1], {0, 0, 0, 0}; bar.sync 0; ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r2, %r3}, [%r1];";
    assert_eq!(conflicts(128, both), [28 + 14, 8]);
}

#[test]
fn only_a_loop_with_an_mma_is_a_main_loop() {
    let conflict = "st.shared.u32 [%r1], 0;";
    let thrice = |label: &str, body: &str| {
        format!("mov.u32 %r2, 0; {label}: {body} add.u32 %r2, %r2, 1; setp.lt.u32 %p0, %r2, 3; @%p0 bra {label};")
    };
    let (main, other) = (thrice("MAIN", &format!("{conflict} {MMA}")), thrice("OTHER", conflict));
    // The epilogue is laid out first, so a backward branch spans it and the MMAs without making them a loop.
    let body = format!(
        "mad.lo.u32 %r1, %t, 8, %smem; bra START; EPILOGUE: {MMA} {conflict} exit; START: {main} {other} bra EPILOGUE;"
    );
    let line = report(1, &body);
    assert_eq!((&line["bank_conflicts"], &line["main_loop_bank_conflicts"]), (&json!(7), &json!(3)));
}
