//! `--step-cache` leaves out the steps that diffusers' first-block cache does, and changes no other.

use crate::support::{Golden, Picture, Render, Run};
use crate::tiny;

/// No step changes so little.
const NEVER: &str = "1e-9";
/// No step changes so much, so only the first is whole.
const ALWAYS: &str = "1e6";

#[track_caller]
fn check(golden: Golden, change: impl FnOnce(Run) -> Run) {
    let (picture, outcome) = change(golden.request()).render_with_outcome();
    assert!(outcome.stderr.contains(&format!("skipped {} steps", golden.skipped_steps())), "{outcome}");
    golden.assert_matches(&picture);
}

fn on_gpu(run: Run) -> Run {
    run.on_gpu("sm_89").set("--device-text-encoders", "cpu")
}

#[test]
fn it_skips_as_many_steps_as_diffusers_and_draws_the_same() {
    for golden in ["dev1-cache-all", "dev1-cache-some", "dev1-cache-mask", "base-cache"].map(Golden) {
        check(golden, |run| run);
        golden.assert_spoilt_by(|run| run.unset("--step-cache"));
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_gpu_skips_as_many_steps_as_diffusers_and_draws_the_same() {
    check(Golden("dev1-cache-some"), on_gpu);
}

#[test]
fn a_cache_that_skips_nothing_changes_no_pixel_and_is_recorded() {
    for (golden, precision) in [("dev1-mask", "exact"), ("base-reference", "exact"), ("4b-q8", "int8")] {
        let request = || Golden(golden).request().set("--precision", precision);
        let (plain, cached) = (request().render(), request().set("--step-cache", NEVER).render());
        cached.assert_same_pixels(&plain);
        assert!(plain.parameters().get("step_cache").is_none() && cached.parameters()["step_cache"] == 1e-9);
    }
}

#[test]
fn an_image_of_a_batch_takes_nothing_from_the_one_before() {
    // It ends in its second window of modulation.
    let request = || Run::quick().set("--steps", "5").set("--step-cache", ALWAYS);
    let batch = request().set("--batch", "2");
    batch.run().succeeded();
    Picture::open(&batch.work("out-1.png")).assert_same_pixels(&request().set("--seed", "8").render());
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn guidance_gives_the_same_bytes_batched_in_two_forwards_and_streamed() {
    // The wider model's activations are large enough for halving them to save an allocation unit.
    let request = || {
        let run = on_gpu(Golden("base-negative").request()).set("--width", "32").set("--height", "16");
        let run = run.set("--transformer", tiny::path("klein-9b/transformer"));
        run.set("--text-encoder", tiny::path("klein-9b/text_encoder")).set("--steps", "2").set("--step-cache", ALWAYS)
    };
    let (batched, outcome) = request().render_with_outcome();
    assert!(outcome.stderr.contains("one batched forward") && outcome.stderr.contains("skipped 1 of 2"), "{outcome}");

    let tighter = request().switch("--offload").plan()["peak_bytes"].as_u64().unwrap() - 1;
    let (sequential, outcome) =
        request().switch("--offload").set("--max-vram", format!("{tighter}B")).render_with_outcome();
    assert!(outcome.stderr.contains("two forwards per step"), "{outcome}");
    assert!(sequential.bytes == batched.bytes);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn whole_and_skipped_steps_in_turn_give_the_same_bytes_resident_and_streamed() {
    let request = || on_gpu(Run::demo("a red circle on a blue background")).set("--width", "32").set("--height", "16");
    let request = || request().set("--steps", "8").set("--step-cache", "0.1");
    let (resident, outcome) = request().render_with_outcome();
    assert!((2..6).any(|count| outcome.stderr.contains(&format!("skipped {count} of 8"))), "{outcome}");
    for (awaited_first, pinned) in [("1", "1GB"), ("0", "0")] {
        let streamed = request().switch("--offload").set("--max-pinned-ram", pinned);
        assert!(streamed.env("SIMGPU_AWAITED_FIRST", awaited_first).render().bytes == resident.bytes, "{pinned}");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_skipped_step_runs_one_block_and_without_the_flag_the_cache_launches_nothing() {
    let launches = |run: Run| {
        let run = on_gpu(run).model("demo").set("--width", "16").set("--height", "16").set("--steps", "3");
        let launches = Render::new(run).launches;
        ["attention", "add_scaled", "row_distance"]
            .map(|name| launches.iter().filter(|launch| launch.kernel.starts_with(name)).count())
    };
    // The demo has six blocks.
    assert_eq!(launches(Run::quick()), [3 * 6, 0, 0]);
    assert_eq!(launches(Run::quick().set("--step-cache", ALWAYS))[0], 6 + 1 + 1);
}

#[test]
fn a_threshold_that_is_no_share_is_refused() {
    for threshold in ["0", "-0.1", "nan", "inf", "1e39", "8%", "on"] {
        Run::long().set("--step-cache", threshold).assert_refused(&["--step-cache"]);
    }
    Run::long().env("FLUXCORE_STEP_CACHE", "0").assert_refused(&["--step-cache", "above 0", "0.08"]);
}

#[test]
fn it_warns_of_few_steps_and_of_a_percentage() {
    let run = |steps, threshold| Run::demo("a red circle").set("--steps", steps).set("--step-cache", threshold).run();
    run("11", "0.08").succeeded().assert_warns(&["--step-cache", "fewer than 12 steps", "has 11"]);
    run("12", "8").succeeded().assert_warns(&["--step-cache 8", "nearly every step"]);
    run("12", "0.08").succeeded().assert_no_warning();
}
