//! A picture that a model cannot use, one that it lacks and a setting out of range are each refused with the flag to use.

use super::{CANNY, FILL, KONTEXT, PRO2, UNION, file, models, with_picture, with_reference};
use crate::support::Run;
use crate::tiny;

fn tag(tag: &str) -> Run {
    Run::quick().model(tag).set("--models-dir", models())
}

fn controlled(model: &str) -> Run {
    with_picture(tag(model), "--control")
}

#[test]
fn a_model_without_the_picture_that_it_needs_names_the_flag() {
    tag("flux-fill:bf16").assert_refused(&["Fill", "--image", "--mask", "--outpaint"]);
    with_picture(tag("flux-fill:bf16"), "--image").assert_refused(&["Fill", "--mask", "--outpaint"]);
    for model in ["flux-canny:bf16", "flux-depth:bf16", "flux-controlnet:pro2"] {
        tag(model).assert_refused(&["needs a control picture", "--control"]);
    }
    tag("flux-redux:bf16").assert_refused(&["needs a picture", "--redux"]);
    let lora = tag("flux-dev:bf16").set("--lora", tiny::path(tiny::family::CONTROL_LORA));
    lora.assert_refused(&["control adapter", "--control"]);
}

#[test]
fn a_picture_that_a_model_cannot_use_is_refused_with_what_to_use() {
    for flag in ["--control", "--redux"] {
        with_picture(Run::quick(), flag).assert_refused(&["Klein", flag, "--reference"]);
    }
    controlled("flux-dev:bf16").assert_refused(&["--control", "--control-model", "flux-canny"]);
    with_reference(controlled("flux-canny:bf16")).assert_refused(&["--reference", "flux-kontext"]);
    with_picture(controlled("flux-canny:bf16"), "--control").assert_refused(&["one --control", "--control-model"]);
    let image = |model| with_picture(tag(model), "--image");
    with_picture(image("flux-kontext:bf16"), "--mask").assert_refused(&["Kontext", "--mask", "flux-fill"]);
    image("flux-dev:bf16").set("--outpaint", "16,0,0,0").assert_refused(&["--outpaint", "flux-fill"]);
    let edges = controlled("flux-depth:bf16").set("--control-preprocess", "canny");
    edges.assert_refused(&["depth map", "--control-preprocess"]);
}

#[test]
fn a_setting_without_its_picture_or_its_controlnet_is_refused() {
    for flag in ["--control-scale", "--control-start", "--control-end", "--control-mode"] {
        let value = if flag == "--control-mode" { "2" } else { "0.5" };
        tag("flux-dev:bf16").set(flag, value).assert_refused(&[flag, "needs a picture"]);
        controlled("flux-canny:bf16").set(flag, value).assert_refused(&[flag, "ControlNet", "--guidance"]);
    }
    tag("flux-dev:bf16").set("--control-model", file(PRO2)).assert_refused(&["--control-model", "needs a picture"]);
    tag("flux-dev:bf16").set("--redux-scale", "0.5").assert_refused(&["--redux-scale", "needs a picture"]);
}

#[test]
fn a_controlnets_settings_must_be_in_range_and_one_for_each_picture() {
    let union = || controlled("flux-controlnet:union");
    union().assert_refused(&["--control-mode", "canny (0)", "low-quality (6)"]);
    let union = || union().set("--control-mode", "tile");
    for (flag, value) in [
        ("--control-scale", "11"),
        ("--control-scale", "nan"),
        ("--control-start", "1.5"),
        ("--control-end", "2"),
        ("--control-mode", "10"),
        ("--control-mode", "scribble"),
        ("--control-preprocess", "depth"),
        ("--control-model", "flux-dev"),
    ] {
        union().set(flag, value).assert_refused(&[flag]);
    }
    union().set("--control-end", "0.5").assert_refused(&["--control-start", "--control-end", "none of the 1 steps"]);
    union().also("--control-mode", "pose").assert_refused(&["2 of --control-mode", "1 of --control"]);
    (0..4).fold(union(), |run, _| with_picture(run, "--control")).assert_refused(&["--control", "limit is 4"]);
    with_picture(tag("flux-redux:bf16"), "--redux").set("--redux-scale", "11").assert_refused(&["--redux-scale"]);
}

#[test]
fn margins_sigmas_and_shifts_that_make_no_sense_are_refused() {
    for margins in ["0,0,0,0", "16,16", "-1,0,0,0", "2049,0,0,0", "4294967295,0,1,0"] {
        with_picture(tag("flux-fill:bf16"), "--image").set("--outpaint", margins).assert_refused(&["--outpaint"]);
    }
    for sigmas in ["0", "1.5,0.5", "0.5,0.5", "0.2,0.8", "1,nan", "1,0,0", "high"] {
        Run::quick().unset("--steps").set("--sigmas", sigmas).assert_refused(&["--sigmas"]);
    }
    Run::quick().set("--sigmas", "1,0.5").assert_refused(&["--sigmas sets 2 steps", "--steps is 1"]);
    for shift in ["0", "101", "nan"] {
        Run::quick().set("--shift", shift).assert_refused(&["--shift"]);
    }
}

#[test]
fn a_file_under_the_wrong_flag_is_named_for_what_it_is() {
    let (projector, siglip) =
        ["flux1-redux-dev", "sigclip_vision_patch14_384"].map(|name| file(&format!("shared/flux-redux/{name}"))).into();
    let redux = || with_picture(tag("flux-dev:bf16"), "--redux");
    for (run, words) in [
        (tag("flux-dev:bf16").model(file(UNION)), ["a FLUX.1 ControlNet", "--control-model"]),
        (tag("flux-dev:bf16").model(&projector), ["FLUX.1 Redux", "--redux-model"]),
        (controlled("flux-dev:bf16").set("--control-model", file(CANNY)), ["Canny", "--control-model"]),
        (controlled("flux-dev:bf16").set("--control-model", file(FILL)), ["Fill", "--control-model"]),
        (redux().set("--redux-model", siglip), ["SigLIP", "--redux-model"]),
        (redux().set("--redux-encoder", file(KONTEXT)), ["transformer", "--redux-encoder"]),
    ] {
        run.assert_refused(&words);
    }
}
