//! What `wgmma` may and may not overlap with. The corpus checks its layouts.

use simgpu::Code::{IllegalAddress, InvalidPtx};

use crate::pipeline::*;
use crate::rig::*;

/// Fills 4 KiB with `%r1`, which every warp then sees through the async proxy.
pub fn fill() -> String {
    let stores = String::from_iter((0..8).map(|part| format!("st.shared.u32 [%own+{}], %r1; {NEXT} ", 512 * part)));
    format!("mov.u32 %r1, 0x3f803f80; {stores} fence.proxy.async; bar.sync 2;")
}

/// Stands between the stores of [`fill`], where it changes nothing.
const NEXT: &str = "mov.u32 %r1, %r1;";

/// Replaces the ones of [`fill`] with numbers whose products round when they are added.
pub fn scrambled(kernel: &Pipeline) -> Pipeline {
    let next = "mad.lo.u32 %r1, %r1, 0x9e3779b9, %t; and.b32 %r1, %r1, 0x87ff87ff; or.b32 %r1, %r1, 0x38003800;";
    kernel.with(NEXT, next)
}

/// Unswizzled and K-major, with each 8 x 8 block after the last: A at offset 0 and B at 2048.
pub const DESCRIPTORS: &str = "mov.u64 %d0, 0x1000080040; mov.u64 %d1, 0x10000800c0;";

/// Folds the four accumulators into the result.
pub const FOLD: &str = "mad.lo.u32 %r0, %r5, 3, %r4; mad.lo.u32 %r0, %r6, 5, %r0; mad.lo.u32 %r0, %r7, 7, %r0;";

/// What [`FOLD`] makes of two MMAs of ones, each 16 deep.
pub fn folded() -> simgpu::Result<Vec<u32>> {
    each(128, |_| 32f32.to_bits().wrapping_mul(16))
}

/// The same two MMAs by `mma.sync`, from the same memory.
pub fn by_mma() -> Pipeline {
    let mma = "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
        {%r4, %r5, %r6, %r7}, {%r8, %r9, %r10, %r11}, {%r12, %r13}, {%r4, %r5, %r6, %r7};";
    let body = format!(
        "{} {FRAGMENT} mad.lo.u32 %r2, %laneid, 4, %smem;
        ld.shared.u32 %r12, [%r2+2048]; ld.shared.u32 %r13, [%r2+2176];
        mov.u32 %r4, 0; mov.u32 %r5, 0; mov.u32 %r6, 0; mov.u32 %r7, 0; {mma} {mma} {FOLD}",
        fill()
    );
    Pipeline::new("sm_90", 1, 128, &body)
}

const FRAGMENT: &str = "mad.lo.u32 %r2, %warp, 384, %own; ld.shared.u32 %r8, [%r2]; ld.shared.u32 %r9, [%r2+256];
    ld.shared.u32 %r10, [%r2+128]; ld.shared.u32 %r11, [%r2+384];";
const FENCE: &str = "wgmma.fence.sync.aligned;";
const COMMIT: &str = "wgmma.commit_group.sync.aligned;";
const WAIT: &str = "wgmma.wait_group.sync.aligned 0;";

/// Two MMAs, with A first in shared memory and then in registers. Afterwards B is overwritten.
fn multiplier() -> Pipeline {
    let mma = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r4, %r5, %r6, %r7}";
    let body = format!(
        "{} {DESCRIPTORS} {FRAGMENT} {FENCE}
        {mma}, %d0, %d1, 0, 1, 1, 0, 0; /* between */ {mma}, {{%r8, %r9, %r10, %r11}}, %d1, 1, 1, 1, 0;
        {COMMIT} {WAIT} {FOLD} bar.sync 1; st.shared.u32 [%own+2048], 0;",
        fill()
    );
    Pipeline::new("sm_90a", 1, 128, &body)
}

#[test]
fn it_gives_the_bits_of_mma_sync() {
    assert_eq!(multiplier().run(), folded());
    assert_eq!(scrambled(&multiplier()).run().unwrap(), scrambled(&by_mma()).run().unwrap());
    assert_eq!(multiplier().with("%d1, 1, 1, 1, 0", "%d1, 1, -1, 1, 0").run(), each(128, |_| 0));
}

#[test]
fn it_gives_the_bits_of_mma_sync_for_8_bit_types_too() {
    for (types, sum, scales) in [("s32.u8.s8", "s32", ""), ("s32.s8.s8", "s32", ""), ("f32.e4m3.e4m3", "f32", ", 1, 1")]
    {
        let by_wgmma = multiplier().with("k16.f32.bf16.bf16", &format!("k32.{types}"));
        let by_wgmma = by_wgmma.with(", 1, 1, 0, 0;", &format!("{scales};")).with(", 1, 1, 0;", &format!("{scales};"));
        let by_mma = by_mma().with("k16.row.col.f32.bf16.bf16.f32", &format!("k32.row.col.{types}.{sum}"));
        // The mask leaves no E4M3 that is a NaN.
        let run = |kernel| scrambled(kernel).with("0x87ff87ff", "0x86fe86fe").run().unwrap();
        assert_eq!(run(&by_wgmma), run(&by_mma), "{types}");
    }
}

#[test]
fn its_registers_are_out_of_reach_until_the_wait_that_covers_it() {
    let accumulator = "an accumulator of a wgmma in flight";
    multiplier().with("/* between */", "mov.b32 %r1, %r4;").fails(accumulator);
    multiplier().with(WAIT, "wgmma.wait_group.sync.aligned 1;").fails(accumulator);
    multiplier().without(COMMIT).fails(accumulator);
    assert_eq!(multiplier().with(WAIT, &format!("{COMMIT} wgmma.wait_group.sync.aligned 1;")).run(), folded());
    multiplier().with(COMMIT, &format!("{COMMIT} mov.b32 %r9, 0;")).fails("an A fragment of a wgmma in flight");
    multiplier().with("{%r8, %r9,", "{%r4, %r9,").fails(accumulator);
}

#[test]
fn a_fence_must_follow_every_other_use_of_its_registers() {
    multiplier().without(FENCE).fails("a wgmma.fence is missing before the warp's first wgmma");
    multiplier().with("/* between */", "mov.b32 %r9, %r9;").fails("touched one of its registers; a wgmma.fence is");
    assert_eq!(multiplier().with("/* between */", &format!("mov.b32 %r9, %r9; {FENCE}")).run(), folded());
}

#[test]
fn its_operands_need_a_proxy_fence_before_it_and_every_warps_wait_after_it() {
    multiplier().without("fence.proxy.async;").fails("a fence.proxy.async is missing");
    multiplier().without("bar.sync 1;").fails("wgmma read at 0xc00: it races with a write by warp 0");
    let early = multiplier().with(WAIT, &format!("bar.sync 1; {WAIT}")).with("bar.sync 1; st", "st");
    early.fails("may still be running; a wgmma.wait_group, or a barrier after it, is missing");
    multiplier().with(WAIT, "exit;").fails("the block exits too early: a wgmma by warp 0");
}

#[test]
fn the_whole_warpgroup_must_issue_it() {
    multiplier().with(FENCE, &format!("setp.eq.u32 %p0, %warp, 2; @%p0 exit; {FENCE}")).fails("did not all issue");
}

#[test]
fn descriptors_shapes_and_targets_are_checked() {
    multiplier().with("0x1000080040", "0x1000084040").fails("bits 0x4000 of the descriptor");
    multiplier().with("0x10000800c0", "0x1000080140").fails("shared wgmma read at 0x1400: the memory is unwritten");
    assert_fails(multiplier().with("0x10000800c0", "0x1000080000").run(), IllegalAddress, "wgmma read at 0x0");
    multiplier().with(FENCE, &format!("mad.wide.u32 %d0, %t, 1, %d0; {FENCE}")).fails("the lanes must agree");
    assert_fails(multiplier().with("sm_90a", "sm_90").run(), InvalidPtx, "needs sm_90a");
    assert_fails(multiplier().with("n8k16", "n8k32").run(), InvalidPtx, "no shape .m64n8k32");
    assert_fails(multiplier().with("1, 1, 0, 0;", "1, 1, 0;").run(), InvalidPtx, "expected 1 or -1");
}

#[test]
fn a_loop_with_one_is_a_main_loop() {
    let conflict = "mad.lo.u32 %r2, %laneid, 8, %smem; ld.shared.u32 %r3, [%r2];";
    let straight = multiplier().with(FENCE, &format!("again: {conflict} {FENCE}"));
    let keys = ["wgmma", "bank_conflicts", "main_loop_bank_conflicts"];
    assert_eq!(straight.counters(keys), [8, 4, 0]);
    assert_eq!(
        straight.with(WAIT, &format!("{WAIT} setp.eq.u32 %p0, %r3, 0; @%p0 bra again;")).counters(keys),
        [8, 4, 4]
    );
}
