//! Which pictures each model takes, and what they do to the canvas, the plan and the metadata.

use image::{GrayImage, Luma};
use serde_json::{Value, json};

use crate::support::Run;
use crate::support::drawing::{png, quarters};
use crate::support::hub::{Hub, tree};

const FLUX1: &str = "flux-dev:q8";
const KLEIN: &str = "flux2-klein:q8";
const BASE: &str = "flux2-klein-base:bf16";
const DEV: &str = "flux2-dev:q4";

fn white(width: u32, height: u32) -> GrayImage {
    GrayImage::from_pixel(width, height, Luma([255]))
}

/// With a picture that any of the flags could take.
fn with(run: Run, flags: &[&'static str]) -> Run {
    flags.iter().fold(run, |run, flag| run.picture(flag, "white.png", white(64, 64)))
}

/// A tag that is not installed, so that the hub hears of any request that gets past the checks.
#[track_caller]
fn assert_refused_at_once(tag: &str, change: impl FnOnce(Run) -> Run, words: &[&str]) {
    let hub = Hub::new();
    let run = change(hub.serving(Run::quick().model(tag)));
    run.assert_refused(words);
    assert!(hub.front.requests().is_empty() && tree(&run.home()).is_empty(), "{words:?} came after a download");
}

#[test]
fn pictures_that_a_model_does_not_take_are_refused_with_what_to_do_instead() {
    let rules: [(&str, &[&str], &[&str]); 11] = [
        (FLUX1, &["--reference"], &["takes no --reference", "use --image", "FLUX.2"]),
        (FLUX1, &["--image"; 2], &["one --image, not 2", "give one"]),
        (FLUX1, &["--mask"], &["--mask needs a picture", "with --image"]),
        (KLEIN, &["--image", "--reference"], &["--image with --reference", "only --reference"]),
        (BASE, &["--image", "--reference"], &["--image with --reference", "only --reference"]),
        (KLEIN, &["--image"; 2], &["one --image, not 2", "several as --reference"]),
        (KLEIN, &["--reference", "--mask"], &["--mask needs a picture", "with --image"]),
        (KLEIN, &["--reference"; 5], &["at most 4 references, not 5", "leave some out"]),
        (DEV, &["--image"; 7], &["at most 6 references, not 7", "leave some out"]),
        (DEV, &["--image", "--mask"], &["takes no --mask", "in the prompt", "Klein"]),
        (DEV, &["--image", "--reference"], &["order", "with one of them"]),
    ];
    for (tag, flags, words) in rules {
        assert_refused_at_once(tag, |run| with(run, flags), words);
    }
}

#[test]
fn a_strength_needs_a_picture_to_start_from_and_lies_between_0_and_1() {
    let strength = |flags, value| move |run| with(run, flags).set("--strength", value);
    assert_refused_at_once(DEV, strength(&["--image"], "0.5"), &["takes no --strength", "in the prompt"]);
    assert_refused_at_once(KLEIN, strength(&["--reference"], "0.5"), &["--strength needs a picture", "with --image"]);
    for value in ["1.01", "75", "-0.1", "NaN"] {
        assert_refused_at_once(FLUX1, strength(&["--image"], value), &["--strength", value, "0 to 1"]);
    }
}

#[test]
fn a_control_picture_that_nothing_would_read_is_refused_under_each_spelling() {
    for flag in ["--control", "--control-image"] {
        assert_refused_at_once(FLUX1, |run| with(run, &[flag]), &["cannot read --control", "--control-model"]);
    }
    for flag in ["--control-model", "--controlnet"] {
        assert_refused_at_once(FLUX1, |run| run.set(flag, "flux-controlnet"), &["--control-model needs a picture"]);
    }
}

#[test]
fn a_reference_or_a_mask_of_the_wrong_shape_is_refused() {
    for (width, height) in [(63, 100), (64, 513)] {
        let words = ["thin.png", &format!("{width}x{height}"), "at least 64", "8 to 1", "crop"];
        assert_refused_at_once(KLEIN, |run| run.picture("--reference", "thin.png", white(width, height)), &words);
    }
    let change = |run| with(run, &["--image"]).picture("--mask", "wide.png", white(96, 64));
    assert_refused_at_once(FLUX1, change, &["wide.png", "96x64", "64x64", "draw the mask over"]);
}

#[test]
fn a_fault_that_shows_only_in_the_pixels_is_found_before_a_download() {
    let blank = |run| with(run, &["--image"]).picture("--mask", "black.png", GrayImage::new(64, 64));
    assert_refused_at_once(KLEIN, blank, &["black.png", "marks nothing", "paint the area white"]);
    let file = png(quarters(64, 64));
    let cut = |run: Run| run.file("--reference", "cut.png", &file[..file.len() / 2]);
    assert_refused_at_once(KLEIN, cut, &["cut.png", "damaged"]);
}

#[test]
fn stdin_gives_one_picture_or_the_prompt_and_no_more() {
    let piped = |run: Run| run.set("--image", "-").stdin(png(white(64, 64)));
    assert_refused_at_once(KLEIN, |run| piped(run).set("--mask", "-"), &["only one picture", "name a file"]);
    assert_refused_at_once(KLEIN, |run| piped(run).words(&[]), &["stdin", "prompt", "after the model"]);
}

fn plan(tag: &str, vram: &str) -> Run {
    Run::of(&["plan"]).without_driver().model(tag).set("--vram", vram).set("--ram", "128GB")
}

fn canvas(run: Run) -> [Value; 2] {
    let plan = run.json();
    [plan["width"].clone(), plan["height"].clone()]
}

#[test]
fn the_canvas_follows_the_first_picture() {
    let from = |width, height| plan(KLEIN, "24GB").picture("--reference", "first.png", white(width, height));
    assert_eq!(canvas(with(from(333, 207), &["--reference"])), [320, 192]);
    assert_eq!(canvas(from(1500, 1200)), [1488, 1200]);
    // 4 to 3 at 1024x1024 in area is 1182x886.
    assert_eq!(canvas(from(1600, 1200)), [1168, 880]);
    assert_eq!(canvas(from(300, 200).set("--width", "768")), [768, 512]);
    assert_eq!(canvas(from(300, 200).set("--height", "640")), [960, 640]);
    assert_eq!(canvas(from(300, 200).set("--width", "64").set("--height", "640")), [64, 640]);
}

#[test]
fn a_side_that_follows_the_picture_past_the_limit_is_blamed_on_the_picture() {
    let run = plan(KLEIN, "24GB").picture("--image", "tall.png", white(90, 160)).set("--width", "1728");
    // 9 to 16 at 2048x2048 in area is 1536x2730.
    run.assert_refused(&["1728x3072", "picture's shape", "4.2 megapixels", "--width 1536 --height 2730"]);
}

#[test]
fn a_plan_counts_the_tokens_of_references_but_not_of_a_picture_to_start_from() {
    let flop =
        |run: Run, height| run.set("--width", "512").set("--height", height).json()["flop_per_step"].as_f64().unwrap();
    let given = |flag| plan(KLEIN, "24GB").picture(flag, "square.png", white(512, 512));
    let (plain, doubled) = (flop(plan(KLEIN, "24GB"), "512"), flop(plan(KLEIN, "24GB"), "1024"));
    assert_eq!(flop(given("--image"), "512"), plain);
    // As many tokens as an image of twice the height, but the last block need not finish them.
    let share = flop(given("--reference"), "512") / doubled;
    assert!((0.97..=1.0).contains(&share), "{share}");
}

#[test]
fn dev_fits_8_gb_with_a_phone_photo_or_with_four_or_six_references() {
    let photo = png(white(4032, 3024));
    let flop = |count| {
        let run = plan(DEV, "8GB");
        let path = run.input("photo.png", &photo);
        let plan = (0..count).fold(run, |run, _| run.also("--image", &path)).json();
        assert!(plan["fits"] == true && plan["vae_tile"].is_null(), "{plan:#}");
        assert!(plan["peak_bytes"].as_f64().unwrap() < 7.5e9, "{plan:#}");
        plan["flop_per_step"].as_f64().unwrap()
    };
    flop(6);
    // One is 146x109 tokens, and four are 73x55 each: 15,914 against 16,060.
    let ratio = flop(4) / flop(1);
    assert!((1.005..1.015).contains(&ratio), "{ratio}");
}

#[test]
fn the_metadata_names_the_files_without_their_folders() {
    let fields = |run: Run| {
        let parameters = run.render().parameters();
        json!(["source_image", "strength", "mask", "references"].map(|field| &parameters[field]))
    };
    let demo = || Run::demo("a red circle").set("--steps", "1");
    let masked = demo().picture("--image", "private/h\u{f6}me.png", quarters(64, 64));
    assert_eq!(fields(with(masked, &["--mask"])), json!(["h\u{f6}me.png", 0.75, "white.png", null]));
    let edited = with(demo(), &["--reference"]).also("--reference", "-").stdin(png(quarters(64, 64)));
    assert_eq!(fields(edited), json!([null, null, null, ["white.png", "stdin"]]));
    assert_eq!(fields(demo()), json!([null, null, null, null]));
}
