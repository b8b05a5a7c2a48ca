//! Corners of the scalar instruction set that compiled cases do not reach, with values worked out from the PTX ISA.

use crate::rig::*;

#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(body, expected) in cases {
        let got = run_on(&mut card("sm_120"), "sm_120", shape(1, 1), body);
        assert_eq!(got, Ok(vec![expected]), "{body}");
    }
}

#[test]
fn integer_arithmetic_wraps_saturates_and_widens_as_specified() {
    check(&[
        ("add.sat.s32 %r0, 0x7fffffff, 1;", 0x7fff_ffff),
        ("mul.hi.s32 %r0, -2, 0x40000000;", 0xffff_ffff),
        ("mul.wide.s16 %r0, -3, 1000;", -3000i32 as u32),
        ("mul.hi.u64 %d0, -1, 0x500000000; mov.b64 {_, %r0}, %d0;", 4),
        ("mul24.lo.s32 %r0, 0x01ffffff, 5;", -5i32 as u32),
        ("div.s32 %r0, -7, 2;", -3i32 as u32),
        ("rem.s64 %d0, -7, 2; cvt.u32.u64 %r0, %d0;", -1i32 as u32),
        ("div.s32 %r0, 0x80000000, -1;", 0x8000_0000),
        ("min.s16 %h0, -1, 1; cvt.s32.s16 %r0, %h0;", 0xffff_ffff),
        ("dp4a.s32.u32 %r0, 0xff02, 0xff03, 1000;", 1000 + 6 - 255),
        ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 10, 20;", 31),
        ("sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 10, 2;", 7),
        ("mad.lo.cc.u32 %r1, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0;", 0xffff_ffff),
    ]);
}

#[test]
fn shifts_and_bit_fields_clamp_at_the_width() {
    check(&[
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.s32 %r0, -8, 99;", 0xffff_ffff),
        ("shr.s16 %h0, 0x8000, 3; cvt.u32.u16 %r0, %h0;", 0xf000),
        ("shf.l.wrap.b32 %r0, 0xa0000000, 1, 36;", 0x1a),
        ("shf.r.clamp.b32 %r0, 5, 9, 36;", 9),
        ("bfe.s32 %r0, 0x00000a00, 8, 4;", -6i32 as u32),
        ("bfe.s32 %r0, 0x80000000, 30, 8;", -2i32 as u32),
        ("bfe.s32 %r0, -1, 4, 0;", 0),
        ("bfi.b32 %r0, 0x1a5, 0xffffffff, 28, 8;", 0x5fff_ffff),
        ("bmsk.wrap.b32 %r0, 33, 2;", 6),
        ("szext.clamp.s32 %r0, 0x1c, 4;", -4i32 as u32),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8071;", 0xff80_7711),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
        ("brev.b32 %r0, 6;", 0x6000_0000),
        ("bfind.s32 %r0, -9;", 3),
        ("bfind.shiftamt.u32 %r0, 0;", 0xffff_ffff),
        ("clz.b64 %r0, 1;", 63),
    ]);
}

#[test]
fn float_arithmetic_honours_rounding_flushing_and_nans() {
    check(&[
        ("add.rp.f32 %r0, 1.0, 0f00000001;", 0x3f80_0001),
        ("sub.rz.f32 %r0, 1.0, 0f00000001;", 0x3f7f_ffff),
        ("sub.rm.f32 %r0, 1.0, 1.0;", 0x8000_0000),
        ("mul.rm.f32 %r0, 0.0, 1.0;", 0),
        ("mul.rz.f32 %r0, 0f7f000000, 4.0;", 0x7f7f_ffff),
        ("mul.f32 %r0, 0f00800000, -0.5;", 0x8040_0000),
        ("mul.ftz.f32 %r0, 0f00800000, -0.5;", 0x8000_0000),
        ("add.sat.f32 %r0, 0.75, 0.75;", 0x3f80_0000),
        ("sub.f32 %r0, 0f7f800000, 0f7f800000;", 0x7fff_ffff),
        ("max.f32 %r0, 0f7fc00000, -2.0;", 0xc000_0000),
        ("max.NaN.f32 %r0, 0f7fc00000, -2.0;", 0x7fff_ffff),
        ("min.f32 %r0, 0.0, -0.0;", 0x8000_0000),
        ("max.f32 %r0, 1.0, 2.0, 4.0;", 0x4080_0000),
        ("copysign.f32 %r0, -1.0, 2.0;", 0xc000_0000),
        ("div.approx.f32 %r0, 0f7f000000, 0f7f000000;", 0),
        ("ex2.approx.ftz.f32 %r0, -130.0;", 0),
        ("ex2.approx.f32 %r0, -130.0;", 0x0008_0000),
        ("lg2.approx.f32 %r0, 0.25;", 0xc000_0000),
        ("rsqrt.approx.f32 %r0, 4.0;", 0x3f00_0000),
        ("tanh.approx.f32 %r0, -20.0;", 0xbf80_0000),
        ("fma.rn.bf16x2 %r0, 0x40003f80, 0x40404040, 0x3f803f80;", 0x40e0_4080),
        ("add.f16x2 %r0, 0x7bff3c00, 0x7bff1000;", 0x7c00_3c00),
    ]);
}

#[test]
fn comparisons_tell_ordered_from_unordered() {
    let truth = |test: &str| format!("{test} selp.b32 %r0, 1, 0, %p0;");
    check(&[
        (&truth("setp.ne.f32 %p0, 0f7fc00000, 1.0;"), 0),
        (&truth("setp.geu.f32 %p0, 0f7fc00000, 1.0;"), 1),
        (&truth("setp.lt.s32 %p0, -1, 0;"), 1),
        (&truth("setp.lo.u32 %p0, -1, 0;"), 0),
        (&truth("mov.pred %p2, 0; setp.eq.and.s32 %p1|%p0, 1, 2, !%p2;"), 1),
        (&truth("testp.finite.f32 %p0, 0fff800000;"), 0),
        (&truth("testp.subnormal.f32 %p0, 0f00000001;"), 1),
        ("set.gt.f32.s32 %r0, 2, 1;", 0x3f80_0000),
    ]);
}

#[test]
fn conversions_round_once_and_saturate() {
    check(&[
        ("cvt.rni.s32.f32 %r0, 2.5;", 2),
        ("cvt.rmi.s32.f32 %r0, -2.25;", -3i32 as u32),
        ("cvt.rzi.s32.f32 %r0, 0f7f800000;", 0x7fff_ffff),
        ("cvt.rzi.u32.f32 %r0, -5.0;", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7fc00000;", 0),
        ("cvt.rni.u8.f32 %r0, 300.0;", 255),
        ("cvt.rpi.f32.f32 %r0, -0.5;", 0x8000_0000),
        ("cvt.sat.f32.f32 %r0, 0f7fc00000;", 0),
        ("cvt.sat.u8.s32 %r0, -4;", 0),
        ("mov.u32 %r1, 0x1280; cvt.s32.s8 %r0, %r1;", 0xffff_ff80),
        ("cvt.rz.f32.u32 %r0, 0xffffffff;", 0x4f7f_ffff),
        // Just above a tie of f32, by less than an f64 can hold.
        ("cvt.rn.f32.u64 %r0, 0x8000008000000001;", 0x5f00_0001),
        ("cvt.rn.bf16x2.f32 %r0, 0f3f818000, 0f3f808000;", 0x3f82_3f80),
        ("cvt.rn.relu.f16x2.f32 %r0, -1.0, 1.0;", 0x0000_3c00),
        ("cvt.f32.f16 %r0, 0x0001;", 0x3380_0000),
        ("cvt.pack.sat.u8.s32.b32 %r0, 300, -1, 0xabcd1234;", 0x1234_ff00),
        ("cvt.pack.sat.s8.s32.b32 %r0, -300, -2, 0xabcd1234;", 0x1234_80fe),
        ("cvt.pack.sat.u4.s32.b32 %r0, 9, 16, 0xabcd1234;", 0xcd12_349f),
        ("cvt.pack.sat.s4.s32.b32 %r0, 9, -9, 0xabcd1234;", 0xcd12_3478),
    ]);
}

#[test]
fn narrow_and_wide_elements_keep_their_order_through_memory() {
    check(&[
        ("st.shared.v4.u8 [%own], {1, 2, 3, 0x84}; ld.shared.u32 %r0, [%own];", 0x8403_0201),
        ("st.shared.u32 [%own], 0x84030201; ld.shared.v2.s16 {%r1, %r0}, [%own];", 0xffff_8403),
        ("st.shared.v2.u64 [%own], {1, 0x700000005}; ld.shared.u32 %r0, [%own+12];", 7),
        ("ld.global.v2.u64 {%d0, %d1}, [%in]; mov.b64 {_, %r0}, %d1;", 103),
        ("atom.global.cas.b32 %r1, [%in], 100, 5; atom.global.or.b32 %r1, [%in], 8; ld.global.u32 %r0, [%in];", 13),
    ]);
}

#[test]
fn movmatrix_transposes_a_fragment() {
    // Lane `l` holds the elements `2l` and `2l + 1` of a matrix that counts along its rows.
    let body = "mad.lo.u32 %r1, %t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;";
    let transposed = |index: u32| index % 8 * 8 + index / 8;
    assert_eq!(run(32, body), each(32, |lane| transposed(2 * lane + 1) << 16 | transposed(2 * lane)));
}

#[test]
fn stmatrix_stores_a_fragment_or_its_transpose_from_hopper_on() {
    let body = "mad.lo.u32 %r1, %t, 0x20002, 0x10000; mad.lo.u32 %r2, %t, 16, %smem;
        stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%r2], {%r1}; bar.warp.sync -1; ld.shared.u32 %r0, [%own];";
    let on_hopper = |body: &str| run_on(&mut card("sm_90"), "sm_90", shape(1, 32), body);
    let transposed = |index: u32| index % 8 * 8 + index / 8;
    assert_eq!(on_hopper(body), each(32, |lane| transposed(2 * lane + 1) << 16 | transposed(2 * lane)));
    assert_eq!(on_hopper(&body.replace(".trans", "")), each(32, |lane| (2 * lane + 1) << 16 | (2 * lane)));
    assert_fails(run(32, body), simgpu::Code::InvalidPtx, "needs sm_90");
}

#[test]
fn cp_async_copies_4_or_8_bytes() {
    for (bytes, last) in [(4, 100), (8, 101)] {
        let body = format!(
            "cp.async.ca.shared.global [%own], [%in], {bytes}; cp.async.wait_all; ld.shared.u32 %r0, [%own+{}];",
            bytes - 4
        );
        assert_eq!(run(1, &body), Ok(vec![last]));
    }
}

#[test]
fn an_integer_mma_gives_each_operand_its_own_signedness() {
    for (types, product) in [("u8.s8", 254 * -3), ("s8.u8", -2 * 253), ("s8.s8", 6)] {
        let body = format!(
            "mov.b32 %r4, 0xfefefefe; mov.b32 %r5, 0xfdfdfdfd; mov.b32 %r6, 1;
            mma.sync.aligned.m16n8k32.row.col.s32.{types}.s32 {{%r1, %r2, %r3, %r0}},
                {{%r4, %r4, %r4, %r4}}, {{%r5, %r5}}, {{%r6, %r6, %r6, %r6}};"
        );
        assert_eq!(run(32, &body), each(32, |_| (32 * product + 1) as u32), "{types}");
    }
}

#[test]
fn each_float_mma_sums_as_many_products_as_its_shape_says() {
    // A is all twos, B all threes and C all ones.
    for (form, two, three, k) in [
        ("m16n8k8.row.col.f32.tf32.tf32.f32", 0x4000_0001u32, 0x4040_0001u32, 8.0f32),
        ("m16n8k16.row.col.f32.f16.f16.f32", 0x4000_4000, 0x4200_4200, 16.0),
        ("m16n8k32.row.col.f32.e4m3.e5m2.f32", 0x4040_4040, 0x4242_4242, 32.0),
    ] {
        let body = format!(
            "mov.b32 %r4, {two}; mov.b32 %r5, {three}; mov.f32 %r6, 1.0;
            mma.sync.aligned.{form} {{%r1, %r2, %r3, %r0}},
                {{%r4, %r4, %r4, %r4}}, {{%r5, %r5}}, {{%r6, %r6, %r6, %r6}};"
        );
        assert_eq!(run(32, &body), each(32, |_| (6.0 * k + 1.0).to_bits()), "{form}");
    }
}
