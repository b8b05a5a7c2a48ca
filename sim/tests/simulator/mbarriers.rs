//! mbarriers, and the other ways in which specialised warps wait for each other.

use simgpu::Code::InvalidPtx;

use crate::pipeline::*;
use crate::rig::*;

const ARRIVE: &str = "mbarrier.arrive.shared.b64 _, [%bar];";

/// Warp 1 hands a word for each lane to warp 0, which runs first and so has to block.
fn handover() -> Pipeline {
    let body = format!(
        "{} setp.eq.u32 %p0, %warp, 0; @%p0 bra consume;
        st.shared.u32 [%own], %t; {ARRIVE} bra end;
        consume: {} ld.shared.u32 %r0, [%own+128];
        end:",
        init([32, 1]),
        wait("%bar")
    );
    Pipeline::new("sm_90a", 1, 64, &body)
}

fn handed_over() -> simgpu::Result<Vec<u32>> {
    each(64, |t| if t < 32 { t + 32 } else { 0 })
}

#[test]
fn an_arrival_orders_what_came_before_it_and_nothing_after() {
    assert_eq!(handover().run(), handed_over());
    assert_eq!(handover().counters(["mbarrier_phases"]), [1]);
    let store = "st.shared.u32 [%own], %t;";
    handover().without(store).with(ARRIVE, &format!("{ARRIVE} {store}")).fails("races with a write by warp 1 lane 0");
}

#[test]
fn one_lane_arrives_for_its_warp_only_after_the_warp_has_synchronised() {
    let elected = format!("bar.warp.sync -1; elect.sync _|%p1, -1; @%p1 {ARRIVE}");
    let kernel = handover().with("[%bar], 32", "[%bar], 1").with(ARRIVE, &elected);
    assert_eq!(kernel.run(), handed_over());
    kernel.without("bar.warp.sync -1;").fails("races with a write by warp 1 lane 1");
}

#[test]
fn a_deadlock_names_every_warp_and_what_it_waits_for() {
    let kernel = handover().with("[%bar], 32", "[%bar], 33").with("bra end;", "bar.sync 3, 64;");
    kernel.fails(
        "deadlock: the threads it waits for never arrive\n    \
         warp 0, at PTX line 19, waits for the mbarrier at 0x2400, \
         whose phase 0 lacks 1 of 33 arrivals and has a tx-count of 0\n    \
         warp 1, at PTX line 17, waits for barrier 3, where 1 of 2 warps have arrived",
    );
}

#[test]
fn a_wait_for_the_wrong_parity_passes_at_once_and_orders_nothing() {
    handover().with("[%bar], 0, 1000", "[%bar], 1, 1000").fails("the memory is unwritten");
}

#[test]
fn a_wait_that_skips_a_phase_fails_even_if_its_producer_happens_to_be_ahead() {
    let (first, second) = (wait("%bar"), wait("%bar").replace("], 0, 1000", "], 1, 1000"));
    let ahead = |waits: &str| {
        let body =
            format!("{} setp.eq.u32 %p0, %warp, 0; @!%p0 bra consume; {ARRIVE} {ARRIVE} bra end;", init([32, 1]));
        Pipeline::new("sm_90a", 1, 64, &format!("{body} consume: {waits} end:"))
    };
    ahead(&second).fails("two phases early");
    // The producer sees the first phase end, and tells the consumer through another mbarrier.
    let told = format!("{ARRIVE} {first} @%first mbarrier.arrive.shared.b64 _, [%bar+8]; {ARRIVE}");
    let kernel = ahead(&format!("{} {second}", wait("%bar+8"))).with(&format!("{ARRIVE} {ARRIVE}"), &told);
    assert_eq!(kernel.run(), Ok(vec![0; 64]));
}

#[test]
fn an_mbarrier_is_initialised_again_only_after_it_is_invalidated() {
    let inval = "@%first mbarrier.inval.shared.b64 [%bar]; @%first mbarrier.inval.shared.b64 [%bar+8];";
    let kernel = Pipeline::new("sm_90a", 1, 32, &format!("{0} {inval} {0}", init([1, 1])));
    assert_eq!(kernel.run(), Ok(vec![0; 32]));
    kernel.without(inval).fails("an mbarrier.inval is missing");
}

#[test]
fn a_kernel_may_peek_at_a_phase_that_only_it_can_end() {
    let body = format!(
        "{} mbarrier.test_wait.parity.shared.b64 %p0, [%bar], 0; selp.b32 %r1, 1, 0, %p0;
        mbarrier.arrive.shared.b64 %d0, [%bar], 2;
        mbarrier.test_wait.shared.b64 %p0, [%bar], %d0; selp.b32 %r2, 10, 0, %p0; add.u32 %r0, %r1, %r2;",
        init([64, 1])
    );
    assert_eq!(Pipeline::new("sm_90", 1, 32, &body).run(), each(32, |_| 10));
}

#[test]
fn a_blocked_lane_lets_the_rest_of_its_warp_go_on() {
    let body = format!("{} @!%first bra others; {} bra end; others: {ARRIVE} end:", init([31, 1]), wait("%bar"));
    assert_eq!(Pipeline::new("sm_90", 1, 32, &body).run(), each(32, |_| 0));
}

#[test]
fn counts_must_stay_in_range() {
    handover()
        .with("_, [%bar];", "_, [%bar], 3;")
        .fails("arrival count underflows: 3 arrive, and its phase lacks only 2");
    handover().with("[%bar], 32", "[%bar], 0").fails("cannot expect 0 arrivals");
    handover().with("[%bar], 32", "[%bar], 1048576").fails("cannot expect 1048576 arrivals");
    let expect = "mbarrier.expect_tx.relaxed.cta.shared.b64 [%bar], 32768;";
    handover().with(ARRIVE, expect).fails("tx-count overflows: 1048576");
}

#[test]
fn an_mbarrier_is_usable_only_between_its_init_and_its_inval() {
    handover().without("bar.sync 0;").fails("races with the mbarrier.init by warp 0 lane 0");
    handover().with("_, [%bar];", "_, [%bar+16];").fails("no mbarrier is initialised there");
    let inval = "@%first mbarrier.inval.shared.b64 [%bar];";
    let reused = handover().with("end:", &format!("end: bar.sync 0; {inval} @%first st.shared.u32 [%bar], 0;"));
    assert_eq!(reused.run(), handed_over());
    reused.without(inval).fails("an mbarrier.inval is missing");
}

#[test]
fn a_cp_async_can_end_with_a_phase() {
    let copy = "cp.async.ca.shared.global [%own], [%in], 4; cp.async.mbarrier.arrive.noinc.shared.b64 [%bar];";
    let kernel = handover().with(&format!("st.shared.u32 [%own], %t; {ARRIVE}"), copy);
    assert_eq!(kernel.run(), each(64, |t| if t < 32 { t + 132 } else { 0 }));
    kernel.with("bra end;", "ld.shared.u32 %r0, [%own]; bra end;").fails("a wait on its mbarrier is missing");
    kernel.without(".noinc").fails("lacks 32 of 32 arrivals");
}

#[test]
fn a_named_barrier_counts_a_warp_that_arrives_and_then_waits_twice() {
    let kernel = Pipeline::new("sm_90", 1, 32, "bar.arrive 1, 64; bar.sync 1, 64;");
    assert_eq!(kernel.run(), each(32, |_| 0));
    kernel.without("bar.arrive 1, 64;").fails("barrier 1, where 1 of 2 warps have arrived");
}

#[test]
fn setmaxnreg_draws_on_what_other_warps_have_given_up() {
    let body = "setp.lt.u32 %p0, %warp, 4;
        @%p0 setmaxnreg.inc.sync.aligned.u32 232; @!%p0 setmaxnreg.dec.sync.aligned.u32 24;";
    let kernel = Pipeline::new("sm_90a", 1, 256, body).with(".minnctapersm 1", ".maxnreg 128");
    assert_eq!(kernel.run(), each(256, |_| 0));
    kernel.with("232", "240").fails("waits for 112 more registers a thread, and the block's pool has 80");
    kernel.with("232", "120").fails("128 registers a thread, so 120 is the wrong way");
    for count in ["228", "16", "264"] {
        assert_fails(kernel.with("232", count).run(), InvalidPtx, "a multiple of 8 from 24 to 256");
    }
    assert_fails(kernel.with("sm_90a", "sm_90").run(), InvalidPtx, "needs sm_90a or sm_100a");
}

#[test]
fn time_passes_while_a_warp_sleeps() {
    let body = "mov.u64 %d0, %clock64; nanosleep.u32 5000; mov.u64 %d1, %clock64; sub.u64 %d0, %d1, %d0;
        setp.ge.u64 %p0, %d0, 5000; selp.b32 %r0, 1, 0, %p0;";
    assert_eq!(run(1, body), Ok(vec![1]));
}
