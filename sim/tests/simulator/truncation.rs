//! Sums on a card that truncates, against figures worked out by hand from its widths and groups.

use simgpu::{Arch, Context, Device};

use crate::rig::*;

/// `c` plus one `mma` whose registers all hold `a` or `b`.
fn sum(target: &str, form: &str, [a, b]: [u32; 2], c: f32) -> f32 {
    let mut gpu = Context::new(Device { truncates: true, ..Device::typical(Arch::named(target).unwrap()) }).unwrap();
    let body = format!(
        "mov.u32 %r4, {a}; mov.u32 %r5, {b}; mov.u32 %r6, {};
        mma.sync.aligned.{form} {{%r0, %r1, %r2, %r3}}, {{%r4, %r4, %r4, %r4}}, {{%r5, %r5}}, {{%r6, %r6, %r6, %r6}};",
        c.to_bits()
    );
    f32::from_bits(run_on(&mut gpu, target, shape(1, 32), &body).unwrap()[0])
}

/// `c` plus sixteen products of `2^exponent`.
fn bf16(target: &str, exponent: i32, c: f32) -> f32 {
    let twice = |x: f32| (x.to_bits() >> 16) * 0x1_0001;
    sum(target, "m16n8k16.row.col.f32.bf16.bf16.f32", [twice(two_to(exponent)), twice(1.0)], c)
}

fn two_to(exponent: i32) -> f32 {
    2f32.powi(exponent)
}

#[test]
fn a_product_counts_down_to_24_bits_below_the_sum_on_ada_and_25_on_hopper() {
    assert_eq!([-24, -25].map(|exponent| bf16("sm_89", exponent, 1.0)), [1.0 + two_to(-20), 1.0]);
    assert_eq!([-25, -26].map(|exponent| bf16("sm_90", exponent, 1.0)), [1.0 + two_to(-21), 1.0]);
}

#[test]
fn a_total_is_cut_towards_zero_after_eight_products_on_ada_and_sixteen_on_hopper() {
    let c = 2.0 - two_to(-23);
    assert_eq!(bf16("sm_89", -24, c), 2.0 + two_to(-22));
    assert_eq!(bf16("sm_90", -24, c), 2.0 + 3.0 * two_to(-22));
}

#[test]
fn fp8_keeps_13_bits_on_ada() {
    let ones = |target, c| sum(target, "m16n8k32.row.col.f32.e4m3.e4m3.f32", [0x3838_3838; 2], c);
    assert_eq!([ones("sm_89", 8192.0), ones("sm_89", 16384.0)], [8224.0, 16384.0]);
    assert_eq!(ones("sm_120", 16384.0), 16416.0);
}

#[test]
fn what_is_not_finite_stays_so() {
    assert_eq!(bf16("sm_89", 0, f32::NEG_INFINITY), f32::NEG_INFINITY);
    assert!(bf16("sm_89", 0, f32::NAN).is_nan());
}
