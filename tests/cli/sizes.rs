//! A real model at its real size, with only the ends of each launch run. `scripts/check-sizes` does them all.

use crate::support::Run;

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn klein_at_the_largest_canvas_stays_in_bounds() {
    let run = Run::of(&["bench", "render"]).model("flux2-klein:q8").switch("--synthetic").on_gpu("sm_90");
    let run = run.env("SIMGPU_SAMPLE", "1").set("--warmup", "0").set("--repeats", "1").set("--steps", "1");
    let report = run.set("--width", "2048").set("--height", "2048").json();
    assert!(report["step"]["flop"].as_u64().unwrap() > 1.9e14 as u64, "{report}");
}
