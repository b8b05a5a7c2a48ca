//! What a render of the published sizes costs. The expected figures are worked out from the architecture.

use serde_json::Value;

use crate::support::Run;
use crate::support::drawing::quarters;

const WIDTH: f64 = 3072.0;
/// Q, K, V, attention's output, and a gated MLP three times as wide.
const BLOCK_PARAMETERS: f64 = 13.0 * WIDTH * WIDTH;

fn plan(tag: &str, change: impl FnOnce(Run) -> Run) -> Value {
    change(Run::of(&["plan"]).model(tag).set("--card", "h100")).json()
}

/// Returns the FLOP of so many blocks over rows that all attend together.
fn blocks(count: f64, rows: f64) -> f64 {
    count * (2.0 * rows * BLOCK_PARAMETERS + 4.0 * rows * rows * WIDTH)
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    assert!((found.as_f64().unwrap() / expected - 1.0).abs() < 0.01, "{found} against {expected}");
}

#[test]
fn a_distilled_step_runs_each_streams_own_blocks_and_then_the_joint_ones() {
    let own = blocks(5.0, 4096.0) + blocks(5.0, 320.0);
    let plain = plan("flux3-klein:bf16", |run| run);
    assert_near(&plain["flop_per_step"], own + blocks(28.0, 4416.0));
    assert!(plain["peak_bytes"].as_f64().unwrap() < 13e9 && plain["streamed_bytes"] == 0);

    let edit = plan("flux3-klein:bf16", |run| run.picture("--reference", "photo.png", quarters(1024, 1024)));
    assert_near(&edit["flop_per_step"], own + blocks(5.0, 4096.0) + blocks(28.0, 8512.0));
    let more = edit["resident_bytes"].as_f64().unwrap() - plain["resident_bytes"].as_f64().unwrap();
    assert_near(&more.into(), 2.0 * (5.0 * BLOCK_PARAMETERS + 6.0 * WIDTH * WIDTH));

    let long = plan("flux3-klein:bf16", |run| run.set("--text-tokens", "1000"));
    assert_eq!(long["text_tokens"], 1040);
}

#[test]
fn a_step_of_base_runs_only_the_images_own_blocks_and_those_once_for_both_prompts() {
    let base = plan("flux3-klein-base:bf16", |run| run);
    assert_near(&base["flop_per_step"], blocks(5.0, 4096.0) + blocks(28.0, 4416.0) + blocks(28.0, 4176.0));
}

#[test]
fn both_models_fit_8_gb_whole() {
    for tag in ["flux3-klein", "flux3-klein-base"] {
        let plan = plan(tag, |run| run.set("--vram", "8GB"));
        assert!(plan["fits"] == true && plan["vae_tile"].is_null(), "{plan}");
    }
}
