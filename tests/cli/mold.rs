//! What someone who comes from mold types, or has set.

use crate::support::Run;

#[test]
fn molds_other_models_are_refused_and_not_drawn() {
    for name in ["sd15", "sdxl-turbo", "z-image-turbo", "cv:2904324", "hf:owner/name"] {
        Run::quick().model(name).assert_refused(&[name, "fluxcore list"]);
    }
    Run::quick().model("sdxl").set("--model", "demo").render();
}

#[test]
fn molds_flags_are_accepted_or_refused_by_name() {
    Run::quick().switch("--local").switch("--no-expand").env("MOLD_PLACE_TEXT_ENCODERS", "gpu:0").render();
    Run::quick().set("--device-vae", "cpu").assert_refused(&["--device-vae", "--device-text-encoders"]);
}

#[test]
fn what_mold_would_do_otherwise_is_warned_of() {
    Run::quick().after("exec >captured.png").run().succeeded().assert_warns(&["captured.png", "-o -"]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_render_keeps_to_molds_list_of_gpus() {
    let run =
        || Run::demo("a ring").on_gpu("sm_89,sm_86").set("--width", "16").set("--height", "16").set("--steps", "1");
    let card = |run: Run| run.env("MOLD_GPUS", "1").render().parameters()["device"].clone();
    assert_eq!(card(run().unset("--device")), "Simulated GPU (sm_86)");
    assert_eq!(card(run().set("--device", "cuda:0")), "Simulated GPU (sm_89)");
    assert!(card(run().unset("--device").without_driver()).as_str().unwrap().contains("CPU"));
    assert_eq!(card(run().on_gpu("sm_89")), "Simulated GPU (sm_89)");
    run().set("--gpus", "first").assert_refused(&["--gpus first"]);
}
