//! Launches of which only the first and last blocks run.

use simgpu::Code::IllegalAddress;
use simgpu::Result;

use crate::rig::*;

/// With buffers of so many words.
fn sampled(blocks: u32, words: usize, body: &str) -> Result {
    let mut gpu = card("sm_89");
    gpu.sample_launches();
    let (function, buffer) = (load(&mut gpu, &kernel("sm_89", body))?, gpu.allocate(4 * words)?);
    launch(&mut gpu, function, shape(blocks, 1), [buffer; 2], NULL)?;
    gpu.synchronize()
}

#[test]
fn the_last_of_two_billion_blocks_runs_and_may_read_what_nobody_wrote() {
    let body = "mad.wide.u32 %in, %ctaid.x, 4, %in; ld.global.u32 %r0, [%in];";
    assert_eq!(sampled(2_000_000_000, 2_000_000_000, body), Ok(()));
    assert_fails(sampled(2_000_000_000, 1_999_999_999, body), IllegalAddress, "block (1999999999, 0, 0)");
    assert_fails(sampled(9, 9, &body.replace("[%in]", "[%in+-4]")), IllegalAddress, "block (0, 0, 0)");
}

#[test]
fn a_kernel_that_strides_over_its_tiles_runs_the_last_tile() {
    let body = "mov.u32 %r1, %ctaid.x; mov.u32 %r2, %nctaid.x;
        next: setp.ge.u32 %p0, %r1, 1000001; @%p0 exit;
        mad.wide.u32 %d0, %r1, 4, %out; st.global.u32 [%d0], %r1; add.u32 %r1, %r1, %r2; bra next;";
    // Neither the first nor the last of seven blocks would take that tile.
    assert_eq!(sampled(7, 1_000_001, body), Ok(()));
    assert_fails(sampled(7, 1_000_000, body), IllegalAddress, "offset 4000000");
}
