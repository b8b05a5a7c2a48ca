//! Block-scaled `tcgen05.mma` and `tcgen05.cp`: where scales may lie, and what they may and may not overlap with.

use simgpu::Code::InvalidPtx;
use simgpu::Result;

use crate::four_bit::{UE4M3, UE8M0, scale, scaled_product, word};
use crate::pipeline::*;
use crate::rig::*;

const COPY_A: &str = "@%first tcgen05.cp.cta_group::1.32x128b.warpx4 [%r16+256], %d2;";
const COPY_B: &str = "@%first tcgen05.cp.cta_group::1.32x128b.warpx4 [%r16+260], %d3; add.u64 %d3, %d3, 32;
    @%first tcgen05.cp.cta_group::1.32x128b.warpx4 [%r16+264], %d3;";
const COMMIT: &str = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%bar];";
const FORM: &str = "kind::mxf4nvf4.block_scale.block16";
const WAIT_LD: &str = "tcgen05.wait::ld.sync.aligned;";

/// The descriptor of NVFP4 with M = 128.
fn instruction(n: usize) -> usize {
    1 << 7 | 1 << 10 | (n / 8) << 17 | 8 << 24
}

/// Shared memory holds A, then 256 columns of B, then one tile of scales for A and two for B.
fn image(choices: &[(f64, u8)]) -> Vec<u32> {
    // Eight rows of 16 bytes are followed by the other 16 bytes of the same rows.
    let matrix =
        |side, lines: usize| (0..8 * lines).map(move |i| word(side, i / 64 * 8 + i / 4 % 8, i / 32 % 2 * 4 + i % 4));
    let scales = |side, lines| {
        let line = |i: usize| i / 128 * 128 + i % 4 * 32 + i / 4 % 32;
        (0..lines).map(move |i| u32::from_le_bytes([0, 1, 2, 3].map(|byte| scale(choices, side, line(i), byte).1)))
    };
    matrix(0, 128).chain(matrix(1, 256)).chain(scales(0, 128)).chain(scales(1, 256)).collect()
}

/// One MMA of `n` columns. Thread `t` returns the element of row `t` in column `t % n`.
fn multiplier(n: usize, choices: &[(f64, u8)]) -> Pipeline {
    let words = Vec::from_iter(image(choices).iter().map(u32::to_string));
    let body = format!(
        "setp.eq.u32 %p0, %warp, 0; @%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%bar+16], 512; {}
        mov.u64 %d0, image; mad.wide.u32 %d0, %t, 4, %d0; mov.u32 %r1, %own;
        fill: ld.global.u32 %r2, [%d0]; st.shared.u32 [%r1], %r2; add.u64 %d0, %d0, 512; add.u32 %r1, %r1, 512;
        setp.lt.u32 %p1, %r1, %bar; @%p1 bra fill; fence.proxy.async; bar.sync 2;
        ld.shared.u32 %r16, [%bar+16]; mad.lo.u32 %r17, %warp, 0x200000, %r16;
        mov.u64 %d0, 0x401000080040; mov.u64 %d1, 0x401000080140;
        mov.u64 %d2, 0x400800000340; mov.u64 %d3, 0x400800000360; {COPY_A} {COPY_B} /* before */
        @%first tcgen05.mma.cta_group::1.{FORM} [%r16], %d0, %d1, {}, [%r16+256], [%r16+260], 0; /* after */
        {COMMIT} {} rem.u32 %r3, %t, {n}; mov.u32 %r4, 0;
        next: add.u32 %r5, %r17, %r4; tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r6}}, [%r5]; {WAIT_LD}
        setp.eq.u32 %p1, %r3, %r4; selp.b32 %r0, %r6, %r0, %p1;
        add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, {n}; @%p1 bra next;
        bar.sync 1; @%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r16, 512;",
        init([1, 1]),
        instruction(n),
        wait("%bar")
    );
    let mut kernel = Pipeline::new("sm_100a", 1, 128, &body);
    kernel.shape.dynamic_shared_bytes = 4 * words.len() as u32 + 64;
    let table = format!(".global .align 4 .u32 image[{}] = {{{}}}; .extern", words.len(), words.join(", "));
    kernel.with("%smem, 8192", &format!("%smem, {}", 4 * words.len())).with(".extern", &table)
}

fn nvfp4(n: usize) -> Pipeline {
    multiplier(n, &UE4M3)
}

fn with_bits(kernel: &Pipeline, flipped: usize) -> Pipeline {
    kernel.with(&instruction(64).to_string(), &(instruction(64) ^ flipped).to_string())
}

fn expected(element: impl Fn(usize) -> f64) -> Result<Vec<u32>> {
    each(128, |t| (element(t as usize) as f32 + 0.0).to_bits())
}

fn product(n: usize) -> Result<Vec<u32>> {
    expected(|t| scaled_product(&UE4M3, 16, t, t % n))
}

#[test]
fn it_multiplies_any_width_in_either_spelling() {
    for n in [8, 48, 64, 128] {
        assert_eq!(nvfp4(n).run(), product(n), "N = {n}");
    }
    for n in [192, 256] {
        let last = nvfp4(n).with(&format!("rem.u32 %r3, %t, {n}"), &format!("add.u32 %r3, %t, {}", n - 128));
        assert_eq!(last.run(), expected(|t| scaled_product(&UE4M3, 16, t, t + n - 128)), "N = {n}");
    }
    assert_eq!(nvfp4(64).with("block16", "scale_vec::4X").run(), product(64));
    assert_eq!(nvfp4(64).with("sm_100a", "sm_100f").run(), product(64));
}

#[test]
fn the_scales_of_b_may_start_halfway_through_a_tile() {
    let shifted = nvfp4(192).with("[%r16+260], 0", "[%r16+262], 0").with("0x401000080140", "0x4010000801c0");
    assert_eq!(shifted.run(), expected(|t| scaled_product(&UE4M3, 16, t, t + 64)));
}

#[test]
fn mxfp4_takes_either_half_of_each_word_of_scales() {
    let kernel = multiplier(64, &UE8M0).with(FORM, "kind::mxf4.block_scale.block32");
    let lower = with_bits(&kernel, 1 << 23).run();
    assert_eq!(lower, expected(|t| scaled_product(&UE8M0, 32, t, t % 64)));
    let upper = with_bits(&kernel, 1 << 23 | 2 << 29);
    assert_ne!(upper.run().unwrap(), lower.unwrap());
    assert_eq!(upper.with("[%r16+256], [", "[%r16+0x80000100], [").run(), upper.run());
    with_bits(&kernel, 1 << 23 | 1 << 4).fails("a scale factor ID that is not a multiple of 2");
}

#[test]
fn scales_must_be_written_aligned_in_every_quarter_and_apart_from_the_accumulator() {
    let kernel = nvfp4(64);
    kernel.without(COPY_A).fails("read of column 256, lanes 0 to 15: the memory is unwritten");
    kernel.with("[%r16+260], 0", "[%r16+261], 0").fails("a multiple of 2 columns, not at lane 0, column 261");
    kernel.with("[%r16+256], [", "[%r16+258], [").fails("a multiple of 4 columns");
    kernel.with("[%r16+256], %d2", "[%r16+0x200100], %d2").fails("not at lane 32");
    kernel.with("[%r16+264], %d3", "[%r16+512], %d3").fails("the column is not allocated");
    kernel.with("[%r16], %d0", "[%r16+200], %d0").fails("columns 256..260 overlap the accumulator");
    let store = "tcgen05.st.sync.aligned.32x32b.x4.b32 [%r17+256], {%t, %t, %t, %t};
        tcgen05.wait::st.sync.aligned; bar.sync 3;";
    kernel.with(COPY_A, store).fails("the scales in column 256 of tensor memory differ between the quarters");
}

#[test]
fn a_copy_runs_until_its_commit_has_been_waited_for_but_keeps_its_order_among_mmas() {
    let (kernel, running) = (nvfp4(64), "a tcgen05.cp or tcgen05.mma by warp 0 may still be running");
    let overwrite = "st.shared.u32 [%own+12288], 0;";
    kernel.with(COMMIT, &format!("{COMMIT} bar.sync 0; {overwrite}")).fails(running);
    assert_eq!(kernel.with("bar.sync 1;", &format!("{overwrite} bar.sync 1;")).run(), product(64));
    let peek = format!("bar.sync 0; tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r6}}, [%r17+256]; {WAIT_LD}");
    kernel.with("/* before */", &peek).fails(running);
    kernel.without("fence.proxy.async;").fails("tcgen05.cp read at 0x3400");
    assert_eq!(kernel.with("/* after */", &COPY_A.replace("%d2", "%d3")).run(), product(64));
    let by_another_warp = format!("setp.eq.u32 %p2, %t, 32; {} bar.sync 0;", COPY_A.replace("%first", "%p2"));
    kernel.with(COPY_A, &by_another_warp).fails("by warp 1 may still be running");
    kernel.with(COMMIT, &format!("{COMMIT} {COPY_A}")).fails("freed too early");
}

#[test]
fn descriptors_forms_and_targets_are_checked() {
    let kernel = nvfp4(64);
    with_bits(&kernel, 1 << 16).fails("bits that are reserved or not implemented");
    with_bits(&kernel, 4 << 7).fails("an input type other than E2M1");
    with_bits(&kernel, 1 << 23).fails("a scale type");
    with_bits(&kernel, 2 << 4).fails("a scale factor ID that is not a multiple of 4");
    with_bits(&kernel, 12 << 24).fails("M = 64");
    for (from, to) in [(".block16", ""), ("mxf4nvf4", "mxf4"), (".block_scale", ""), ("32x128b.warpx4", "128x256b")] {
        assert_fails(kernel.with(from, to).run(), InvalidPtx, "implemented");
    }
    assert_fails(kernel.with("cp.cta_group::1", "cp.cta_group::2").run(), InvalidPtx, "the same .cta_group");
    let on_family = kernel.with("sm_100a", "sm_100f").with("block16", "scale_vec::4X");
    assert_fails(on_family.run(), InvalidPtx, "needs sm_100a");
}
