//! `fluxcore plan` for these models at their real sizes.

use crate::support::Run;
use crate::support::drawing::{png, quarters};

fn request(tag: &str, vram: &str) -> Run {
    Run::of(&["plan"]).without_driver().model(tag).set("--vram", vram).set("--ram", "128GB")
}

fn with_references(run: Run, count: usize) -> Run {
    let path = run.input("a.png", png(quarters(1024, 1024)));
    (0..count).fold(run, |run, _| run.also("--reference", &path))
}

#[test]
fn with_four_references_a_step_of_klein_kv_costs_under_45_percent_of_kleins() {
    let [kv, plain] =
        ["flux2-klein-9b-kv", "flux2-klein-9b"].map(|tag| with_references(request(tag, "80GB"), 4).json());
    let flop = |plan: &serde_json::Value, field| plan[field].as_f64().unwrap();
    assert!(flop(&kv, "flop_per_step") < 0.45 * flop(&plain, "flop_per_step"), "{kv:#}\n{plain:#}");
    // The references' 16,384 tokens pass once through most of the 6.5 billion weights that an image's tokens do.
    assert!(flop(&kv, "flop_once") > 2.0 * 16_384.0 * 6e9, "{kv:#}");
}

#[test]
fn klein_kv_computes_keys_in_every_step_where_they_do_not_fit() {
    // The keys and values of 16,384 tokens in 32 blocks are 8.6 GB.
    let plan = with_references(request("flux2-klein-9b-kv", "8GB"), 4).json();
    assert!(plan["fits"] == true && plan["decisions"].to_string().contains("computed in every step"), "{plan:#}");
}

#[test]
fn kontext_and_klein_kv_fit_8_gb_with_a_reference() {
    for tag in ["flux-kontext:bf16", "flux2-klein-9b-kv:bf16"] {
        let plan = with_references(request(tag, "8GB"), 1).json();
        assert!(plan["fits"] == true && plan["vae_tile"].is_null() && plan["width"] == 1024, "{plan:#}");
    }
}

#[test]
fn klein_draws_four_megapixels_on_12_gb_without_tiles() {
    let plan = request("flux2-klein:q8", "12GB").set("--width", "2048").set("--height", "2048").json();
    assert!(plan["fits"] == true && plan["vae_tile"].is_null(), "{plan:#}");
}

#[test]
fn a_controlnets_blocks_count_in_a_step() {
    let [plain, controlled] = ["flux-dev:q8", "flux-controlnet:union"]
        .map(|tag| request(tag, "80GB").json()["flop_per_step"].as_f64().unwrap());
    // It adds 15 blocks to 57, and blocks of both kinds cost the same. Each has a small layer more.
    assert!((72.0 / 57.0..74.0 / 57.0).contains(&(controlled / plain)), "{controlled} and {plain}");
}
