//! Pictures against diffusers', on the CPU and on simulated cards.

use serde_json::json;

use super::{assert_matches, psnr, quick, request};
use crate::support::client::{Served, base64, server};
use crate::support::{Golden, PASS_MARK, Picture, Render};
use crate::tiny::flux3::path;

#[test]
fn the_distilled_model_draws_what_diffusers_does_in_its_16_steps() {
    let picture = request("klein").render();
    assert_matches("klein", &picture);
    assert_eq!(picture.parameters()["steps"], 16);
    assert!(psnr("klein", &request("klein").set("--shift", "6.93").render()) < PASS_MARK - 5.0);
}

#[test]
fn a_lone_reference_is_kept_whole_and_gives_the_picture_its_size() {
    assert_matches("klein-lone-reference", &request("klein-lone-reference").render());
}

#[test]
fn several_references_are_cropped_and_their_order_counts() {
    let in_order = request("klein-references").render();
    assert_matches("klein-references", &in_order);
    let alone = || request("klein-references").set("--reference", Golden::input("input-odd"));
    assert!(psnr("klein-references", &alone().render()) < PASS_MARK);
    // The order moves this model's picture by little more than rounding does: it doubles the squared error.
    let reversed = alone().also("--reference", Golden::input("input-wide")).render();
    assert!(psnr("klein-references", &reversed) < psnr("klein-references", &in_order) - 3.0);
}

#[test]
fn base_follows_two_prompts_of_different_lengths_with_a_guidance_of_4() {
    for golden in ["base", "base-reference"] {
        assert_matches(golden, &request(golden).render());
    }
}

#[test]
fn a_step_cache_that_skips_nothing_changes_nothing() {
    for golden in ["klein-references", "base-reference"] {
        request(golden).set("--step-cache", "1e-9").render().assert_same_pixels(&request(golden).render());
    }
}

#[test]
#[ignore = "needs the simulator: run scripts/test"]
fn a_gpu_draws_the_same_with_its_weights_streamed_and_nearly_so_in_8_bits() {
    let on_gpu =
        |golden, arch| request(golden).on_gpu(arch).set("--device-text-encoders", "cpu").set("--self-check", "0");
    assert_matches("base-reference", &on_gpu("base-reference", "sm_89").switch("--offload").render());
    let fast = Render::new(on_gpu("klein-references", "sm_120").switch("--fast"));
    assert!(fast.ran("linear_int8") && fast.ran("attention_int8"));
    assert!(psnr("klein-references", &fast.picture) > 30.0);
}

#[test]
fn a_server_draws_what_run_does() {
    let (run, reference) = (server().set("--model", path("klein")), Golden::input("input-odd"));
    let body = json!({
        "prompt": "a red fox", "width": 48, "height": 32, "steps": 1, "seed": 7,
        "edit_images": [base64(&std::fs::read(&reference).unwrap())],
    });
    let served = Picture::decode(Served::start(&run).client.generate(&body).image());
    served.assert_same_pixels(&quick().set("--reference", reference).render());
}
