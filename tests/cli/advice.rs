//! What an error says to do works when it is done, and a mistake costs no download.

use crate::support::Run;
use crate::support::client::small_run;
use crate::support::drawing::quarters;
use crate::support::hub::{Hub, KLEIN};

/// Gives each flag that the error names after `marker` the value that follows it there.
fn followed(run: Run, marker: &str) -> Run {
    let outcome = run.run();
    outcome.assert_error(2, &[marker]);
    let words = Vec::from_iter(outcome.stderr.rsplit_once(marker).unwrap().1.split_whitespace().map(str::to_owned));
    words.chunks(2).fold(run, |run, pair| run.set(pair[0].clone().leak(), &pair[1]))
}

fn plan() -> Run {
    Run::of(&["plan"]).without_driver().model(KLEIN).set("--ram", "128GB")
}

#[test]
fn a_size_that_is_suggested_is_accepted() {
    let sized = |width: u32, height: u32| {
        plan().set("--vram", "80GB").set("--width", width.to_string()).set("--height", height.to_string())
    };
    for (width, height) in [(3840, 2160), (4096, 4096), (0, 0), (100_000, 17), (u32::MAX, u32::MAX), (2049, 2049)] {
        followed(sized(width, height), "Try ").run().succeeded();
    }
    let from_picture =
        plan().set("--vram", "80GB").picture("--image", "wide.png", quarters(160, 90)).set("--height", "2160");
    let plan = followed(from_picture, "Try ").json();
    // 16 to 9 at 2048x2048 in area is 2730x1536.
    assert_eq!([&plan["width"], &plan["height"]], [2730, 1536]);
}

#[test]
fn a_plan_for_a_named_card_needs_no_device() {
    let on_cpu = || plan().env("FLUXCORE_DEVICE", "cpu");
    assert_eq!(on_cpu().set("--card", "h100").set("--vram", "80GB").json()["fits"], true);
    followed(on_cpu(), "as in ").run().succeeded();
}

#[test]
fn our_own_png_is_not_called_a_broken_download() {
    let run = Run::quick();
    let path = run.input("out.png", small_run(1).render().bytes);
    let outcome = run.model(path).run();
    outcome.assert_error(2, &["out.png", "a picture", "fluxcore list"]);
    assert!(!outcome.stderr.contains("ownload"), "{outcome}");
}

#[test]
fn half_a_models_name_is_not_drawn_and_the_way_to_draw_it_works() {
    let hub = Hub::new();
    for (word, meant) in [
        ("schnell", "flux-schnell?"),
        ("Klein-9B", "flux2-klein-9b?"),
        ("dev", "flux-dev?"),
        ("mymodel", "fluxcore list"),
    ] {
        hub.serving(Run::quick().model(word)).assert_refused(&[word, meant, "flux2-klein before it"]);
    }
    assert!(hub.front.requests().is_empty());
    assert_eq!(
        Run::quick().tag("flux2-klein").words(&["schnell", "a cat"]).render().text("mold:prompt"),
        "schnell a cat"
    );
}

#[test]
fn a_gpu_that_is_not_there_is_found_before_a_download() {
    let hub = Hub::new();
    let batch = crate::batch::batch("jobs.txt", "a ring").set("--model", KLEIN);
    for run in [Run::quick().model(KLEIN), batch, Run::of(&["bench", "render"]).model(KLEIN)] {
        hub.serving(run).set("--device", "cuda").without_driver().assert_fails(&["driver"]);
    }
    assert!(hub.front.requests().is_empty());
}

#[test]
fn a_tag_that_names_an_adapter_is_not_drawn_as_words() {
    Run::long().words(&["a fox <LoRA:film_grain:0.8>"]).assert_refused(&["<LoRA:film_grain:0.8>", "--lora"]);
    Run::quick().words(&["a <lora> of 3 < 4"]).render();
}
