//! Each model against diffusers. No request gives a guidance, a strength or an adapter's scale, so those are pinned too.

use crate::support::Golden;

#[test]
fn kontext_stretches_a_small_reference_to_a_megapixel_as_diffusers_does() {
    Golden("kontext").check(|run| run);
    Golden("kontext").assert_spoilt_by(|run| run.set("--reference-size", "native"));
}

#[test]
fn klein_kv_matches_diffusers_and_plain_klein_does_not() {
    Golden("kv").check(|run| run);
    Golden("kv").assert_spoilt_by(|run| run.unset("--kind"));
}

#[test]
fn fill_matches_diffusers_only_at_full_strength() {
    Golden("fill").check(|run| run);
    Golden("fill").assert_spoilt_by(|run| run.set("--strength", "0.75"));
}

#[test]
fn a_control_checkpoint_matches_diffusers_only_with_its_picture() {
    Golden("depth").check(|run| run);
    Golden("depth").assert_spoilt_by(|run| run.set("--control", Golden::input("input-mask")));
}

#[test]
fn a_control_lora_matches_diffusers_only_at_its_own_scale() {
    Golden("control-lora").check(|run| run);
    Golden("control-lora").assert_spoilt_by(|run| run.set("--lora-scale", "1"));
}

#[test]
fn a_union_controlnet_matches_diffusers_only_within_its_window() {
    Golden("controlnet").check(|run| run);
    Golden("controlnet").assert_spoilt_by(|run| run.unset("--control-start"));
    Golden("controlnet").assert_spoilt_by(|run| run.unset("--control-end"));
}

#[test]
fn redux_matches_diffusers_only_at_full_scale() {
    Golden("redux").check(|run| run);
    Golden("redux").assert_spoilt_by(|run| run.set("--redux-scale", "0.5"));
}

#[test]
fn sigmas_with_a_shift_match_diffusers_only_together() {
    Golden("dev1-sigmas").check(|run| run.unset("--steps"));
    Golden("dev1-sigmas").assert_spoilt_by(|run| run.unset("--sigmas"));
    Golden("dev1-sigmas").assert_spoilt_by(|run| run.unset("--shift"));
}
