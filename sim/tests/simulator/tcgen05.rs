//! The life of tensor memory, and what `tcgen05.mma` may and may not overlap with. The corpus checks its layouts.

use simgpu::Code::InvalidPtx;
use simgpu::Semantics;

use crate::pipeline::*;
use crate::rig::*;
use crate::wgmma::{DESCRIPTORS, FOLD, by_mma, fill, folded, scrambled};

const ALLOCATE: &str = "@%p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%bar+16], 32;";
const FREE: &str = "@%p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r16, 32;";
const COMMIT: &str = "@%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%bar];";
const WAIT_LD: &str = "tcgen05.wait::ld.sync.aligned;";
/// BF16 into FP32, with M = 64 and N = 8.
const INSTRUCTION: &str = "0x4020490";

fn mma(a: &str, adds: u32) -> String {
    format!("@%first tcgen05.mma.cta_group::1.kind::f16 [%r16], {a}, %d1, {INSTRUCTION}, {adds};")
}

/// Two MMAs. `%r16` is the allocation, and `%r17` the warp's own quarter of it.
fn multiplier() -> Pipeline {
    let body = format!(
        "setp.eq.u32 %p0, %warp, 0; {ALLOCATE} {} {} {DESCRIPTORS} or.b64 %d0, %d0, 0x400000000000;
        or.b64 %d1, %d1, 0x400000000000; ld.shared.u32 %r16, [%bar+16]; mad.lo.u32 %r17, %warp, 0x200000, %r16;
        /* before */ {} {} {COMMIT} {} tcgen05.fence::after_thread_sync;
        tcgen05.ld.sync.aligned.16x256b.x1.b32 {{%r4, %r5, %r6, %r7}}, [%r17]; {WAIT_LD} {FOLD}
        tcgen05.fence::before_thread_sync; bar.sync 1; /* after */ {FREE}",
        init([1, 1]),
        fill(),
        mma("%d0", 0),
        mma("%d0", 1),
        wait("%bar")
    );
    Pipeline::new("sm_100a", 1, 128, &body)
}

#[test]
fn it_gives_the_bits_of_mma_sync() {
    assert_eq!(multiplier().run(), folded());
    assert_eq!(scrambled(&multiplier()).run().unwrap(), scrambled(&by_mma()).run().unwrap());
    assert_eq!(multiplier().counters(["tcgen05_mma", "mbarrier_phases"]), [2, 1]);
}

#[test]
fn its_result_and_operands_are_out_of_reach_until_its_commit_has_been_waited_for() {
    let running = "a tcgen05.cp or tcgen05.mma by warp 0 may still be running";
    multiplier().with(&wait("%bar"), "bar.sync 0;").fails(&format!("read of column 480, lanes 0 to 15: {running}"));
    multiplier().with(COMMIT, &format!("{COMMIT} {}", mma("%d0", 1))).fails(running);
    multiplier().with(COMMIT, &format!("setp.eq.u32 %p1, %t, 1; {}", COMMIT.replace("%first", "%p1"))).fails(running);
    multiplier().with(COMMIT, &format!("{COMMIT} bar.sync 0; st.shared.u32 [%own], 0;")).fails(running);
    assert_eq!(multiplier().with(WAIT_LD, &format!("{WAIT_LD} st.shared.u32 [%own], 0;")).run(), folded());
    multiplier().without("fence.proxy.async;").fails("a fence.proxy.async is missing");
}

#[test]
fn an_accumulator_is_overwritten_only_after_its_readers() {
    let again = format!("{} {} {}", mma("%d0", 0), COMMIT.replace("%bar", "%bar+8"), wait("%bar+8"));
    let kernel = multiplier().with("/* after */", &again);
    assert_eq!(kernel.run(), folded());
    let unordered = kernel.without("bar.sync 1;").with(WAIT_LD, &format!("bar.sync 1; {WAIT_LD}"));
    unordered.fails("write of column 480, lanes 32 to 47: a tcgen05.ld by warp 1 may still be running");
    let unwaited = kernel.without(WAIT_LD).without(FOLD);
    unwaited.fails("write of column 480, lanes 0 to 15: a tcgen05.ld by warp 0 may still be running");
}

#[test]
fn loaded_registers_are_out_of_reach_until_the_wait_unless_ptxas_is_trusted() {
    let eager = multiplier().without(WAIT_LD).with("bar.sync 1;", &format!("{WAIT_LD} bar.sync 1;"));
    eager.fails("a tcgen05.wait::ld is missing");
    let mut gpu = eager.card();
    gpu.set_semantics(Semantics::Ptxas);
    assert_eq!(eager.run_on(&mut gpu), folded());
}

#[test]
fn a_stored_multiplicand_needs_its_wait_and_a_barrier_and_may_then_be_overwritten_in_order() {
    let store = "tcgen05.st.sync.aligned.16x256b.x1.b32 [%r17+8], {%r1, %r1, %r1, %r1};
        tcgen05.wait::st.sync.aligned; bar.sync 3;";
    let overwrite = mma("%d0", 0).replace("[%r16]", "[%r16+8]");
    let kernel = multiplier().with("/* before */", store).with(&mma("%d0", 1), &(mma("[%r16+8]", 1) + &overwrite));
    assert_eq!(kernel.run(), folded());
    kernel.without("tcgen05.wait::st.sync.aligned;").fails("a tcgen05.st by warp 0 may still be running");
    kernel.without("bar.sync 3;").fails("read of column 488, lanes 32 to 47: the memory is unwritten");
}

#[test]
fn a_warp_reaches_only_written_and_allocated_cells_of_its_own_quarter() {
    multiplier()
        .with("[%r17];", "[%r16];")
        .fails("lanes 0 to 15 of tensor memory are not an aligned part of the warp's");
    multiplier().with("[%r17];", "[%r17+8];").fails("read of column 488, lanes 0 to 15: the memory is unwritten");
    multiplier().with("[%r17];", "[%r17+-8];").fails("the column is not allocated");
    multiplier().without(&mma("%d0", 0)).fails("the accumulator is unwritten");
}

#[test]
fn an_allocation_is_freed_once_and_after_its_last_use() {
    multiplier().without(FREE).fails("a tcgen05.dealloc is missing");
    multiplier().with(FREE, &FREE.repeat(2)).fails("columns 480..512 are not an allocation");
    let early = multiplier().without("bar.sync 1;").with(WAIT_LD, &format!("bar.sync 1; {WAIT_LD}"));
    early.fails("freed too early: a tcgen05.ld by warp 1");
    multiplier().with("[%bar+16], 32", "[%bar+16], 48").fails("not a power of two");
    let relinquish = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;";
    multiplier().with(ALLOCATE, &format!("{relinquish} {ALLOCATE}")).fails("relinquished its permit");
    let everything = ALLOCATE.replace("], 32", "], 512");
    multiplier().with(ALLOCATE, &format!("{everything} {ALLOCATE}")).fails("waits for 32 free columns");
}

#[test]
fn descriptors_groups_and_targets_are_checked() {
    multiplier().with(INSTRUCTION, "0x4020494").fails("bits that are reserved or not implemented");
    multiplier().with(INSTRUCTION, "0x4020480").fails("an accumulator type");
    multiplier().with(INSTRUCTION, "0x8020490").fails("N = 8, which is not a multiple of 16");
    multiplier().with(INSTRUCTION, "0x10040490").fails("M = 256");
    multiplier().without("or.b64 %d0, %d0, 0x400000000000;").fails("bits 0x400000000000 of the descriptor");
    multiplier().with("cta_group::1", "cta_group::2").fails("an even number of blocks");
    assert_fails(multiplier().with("mma.cta_group::1", "mma.cta_group::2").run(), InvalidPtx, "the same .cta_group");
    assert_fails(multiplier().with("sm_100a", "sm_100").run(), InvalidPtx, "needs sm_100a");
}
