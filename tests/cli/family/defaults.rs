//! What each model does when it is told nothing, and what its images record. The figures are Black Forest Labs'.

use serde_json::json;

use super::{FILL, UNION, dev, dev_with, file, with_picture};
use crate::store::entry;
use crate::support::drawing::quarters;
use crate::support::{Golden, Run};
use crate::tiny;

fn plan(tag: &str) -> Run {
    Run::of(&["plan"]).model(tag).set("--vram", "80GB")
}

#[test]
fn each_model_has_its_makers_steps_and_guidance() {
    for (tag, steps, guidance) in [
        ("flux-kontext:q8", 30, 2.5),
        ("flux2-klein-9b-kv:q8", 4, 1.0),
        ("flux-fill:q8", 50, 30.0),
        ("flux-canny:q8", 50, 30.0),
        ("flux-depth:q8", 50, 10.0),
        ("flux-redux:q8", 50, 2.5),
        // These are diffusers' for FLUX.1 dev.
        ("flux-controlnet:pro2", 28, 3.5),
    ] {
        let (listed, plan) = (entry(Run::of(&["list"]), tag), plan(tag).json());
        assert!(listed["default_steps"] == steps && listed["default_guidance"] == guidance, "{listed}");
        assert!(plan["steps"] == steps && plan["width"] == 1024 && plan["height"] == 1024, "{plan}");
    }
}

#[test]
fn kontexts_canvas_is_the_trained_shape_nearest_its_first_reference() {
    for ([width, height], canvas) in [
        ([100, 97], [1024, 1024]),
        ([75, 110], [832, 1248]),
        ([400, 300], [1184, 880]),
        ([192, 108], [1392, 752]),
        ([64, 320], [672, 1568]),
    ] {
        let run = plan("flux-kontext").picture("--reference", "first.png", quarters(width, height));
        let plan = run.picture("--reference", "second.png", quarters(64, 64)).json();
        assert_eq!([&plan["width"], &plan["height"]], canvas, "{width}x{height}");
    }
}

#[test]
fn fill_needs_no_prompt_and_repaints_at_full_strength() {
    let run = with_picture(dev_with(FILL), "--image").set("--mask", Golden::input("input-mask")).words(&[""]);
    let set = run.render().parameters();
    assert!(set["kind"] == "fill" && set["strength"] == 1.0 && set["guidance"] == 30.0, "{set}");
}

#[test]
fn a_control_lora_brings_its_scale_and_the_defaults_of_the_model_that_it_names() {
    let lora = std::fs::read(tiny::path(tiny::family::CONTROL_LORA)).unwrap();
    for (kind, guidance) in [("canny", 30.0), ("depth", 10.0)] {
        let name = format!("flux1-{kind}-dev-lora.safetensors");
        let run = with_picture(dev(), "--control").file("--lora", &name, &lora);
        let set = run.render().parameters();
        assert!(set["kind"] == kind && set["guidance"] == guidance, "{set}");
        assert_eq!(set["loras"], json!([{"name": name, "scale": 0.85}]));
        assert_eq!(run.unset("--steps").set("--vram", "8GB").plan()["steps"], 50);
    }
}

#[test]
fn an_image_records_its_controls_and_its_schedule_by_name_alone() {
    let run = with_picture(dev(), "--control").set("--control-model", file(UNION)).set("--control-mode", "pose");
    let set = run.unset("--steps").set("--sigmas", "1,0.5,0").set("--shift", "2").render().parameters();
    let control = json!({
        "name": "a.png", "preprocess": "none", "model": "flux-controlnet-union",
        "scale": 1.0, "start": 0.0, "end": 1.0, "mode": 4,
    });
    assert_eq!(set["controls"], json!([control]));
    assert!(set["steps"] == 2 && set["sigmas"] == json!([1.0, 0.5]) && set["shift"] == 2.0, "{set}");
}
