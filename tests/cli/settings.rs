//! The limits of each setting, and the variables that stand in for flags.

use crate::support::{Picture, Run};

fn assert_each_refused(flag: &'static str, values: &[&str], cause: &str) {
    for value in values {
        Run::long().set(flag, value).assert_refused(&[flag, cause]);
    }
}

#[test]
fn a_side_must_be_from_1_to_65520() {
    assert_each_refused("--width", &["0", "65521"], "1 to 65520");
    assert_each_refused("--height", &["0", "65521"], "1 to 65520");
}

#[test]
fn a_picture_larger_in_area_than_2048x2048_is_refused() {
    let square = |side| Run::long().set("--width", side).set("--height", side);
    square("2049").assert_refused(&["--width", "--height", "4198401", "4.2 megapixels", "--width 2048 --height 2048"]);
    // This area is zero in 32 bits.
    square("65536").assert_refused(&["--width", "65536"]);
}

#[test]
fn the_limit_on_pixels_is_the_same_for_every_kind_of_model() {
    for tag in ["flux-schnell:q4", "flux-dev", "flux-kontext", "flux2-klein-base:bf16", "flux2-dev"] {
        let run = Run::long().tag(tag).set("--width", "4112").set("--height", "1024");
        run.assert_refused(&["4210688", "4.2 megapixels"]);
    }
}

#[test]
fn a_size_that_is_not_recommended_warns_with_those_that_are() {
    let sizes = "1024x1024, 1024x768, 768x1024, 1024x576, 576x1024, 768x768";
    Run::quick().tag("flux-dev").run().succeeded().assert_warns(&["48x32", "flux-dev:q8", sizes]);
}

#[test]
fn a_recommended_size_does_not_warn() {
    // Warnings come before the device is opened, and opening this one fails, which saves a large render.
    let outcome = |width, height| {
        let run = Run::long().tag("flux-dev").set("--device", "cuda").without_driver();
        let outcome = run.set("--width", width).set("--height", height).run();
        outcome.assert_error(1, &["driver"]);
        outcome
    };
    outcome("576", "1024").assert_no_warning();
    outcome("576", "768").assert_warns_only_of_the_size();
}

#[test]
fn steps_guidance_and_batch_are_refused_with_their_ranges() {
    assert_each_refused("--steps", &["0", "101"], "100");
    assert_each_refused("--guidance", &["-1", "101", "nan", "inf"], "100");
    assert_each_refused("--batch", &["0", "1001"], "1000");
}

#[test]
fn the_ends_of_each_range_are_accepted() {
    // The missing file is found only if the settings pass; rendering them would take hours.
    let run = Run::long().set("--width", "2048").set("--height", "2048").set("--vae", "absent.safetensors");
    run.set("--steps", "100").set("--guidance", "100").set("--batch", "1000").assert_refused(&["absent.safetensors"]);
    Run::quick().set("--guidance", "0").set("--batch", "1").set("--seed", "0").run().succeeded();
}

#[test]
fn a_value_of_the_wrong_kind_is_quoted_with_its_flag() {
    let values = [
        ("--width", "wide"),
        ("--height", "-16"),
        ("--steps", "2.5"),
        ("--seed", "-1"),
        ("--seed", "18446744073709551616"),
        ("--format", "gif"),
        ("--device", "tpu"),
        ("--device", "cuda:x"),
        ("--device-text-encoders", "disk"),
    ];
    for (flag, value) in values {
        Run::long().set(flag, value).assert_refused(&[flag, value]);
    }
}

#[test]
fn an_unknown_flag_is_not_taken_for_a_word_of_the_prompt() {
    Run::long().set("--stepz", "4").assert_refused(&["--stepz"]);
}

#[test]
fn guidance_above_one_warns_and_changes_nothing() {
    let (guided, plain) = (Run::quick().set("--guidance", "3.5"), Run::quick().set("--guidance", "1"));
    let (with, without) = (guided.run(), plain.run());
    guided.take_picture(&with).assert_same_pixels(&plain.take_picture(&without));
    with.assert_warns(&["guidance", "no effect"]);
    without.assert_warns_only_of_the_size();
}

#[test]
fn klein_takes_four_steps_by_default() {
    let picture = Run::quick().unset("--steps").render();
    assert_eq!(picture.text("mold:steps"), "4");
    picture.assert_same_pixels(&Run::quick().set("--steps", "4").render());
}

#[test]
fn a_fine_tune_has_its_own_default_guidance() {
    for (tag, guidance) in [("flux-krea:q8", 4.5), ("jibmix-flux:q4", 3.0), ("ultrareal-v2", 3.5)] {
        let run = Run::quick().tag(tag).set("--transformer", crate::tiny::path("dev1/transformer"));
        assert_eq!(run.render().parameters()["guidance"], guidance, "{tag}");
    }
}

#[test]
fn a_side_is_1024_by_default() {
    assert_eq!(Run::quick().unset("--width").set("--height", "16").render().size, (1024, 16));
    assert_eq!(Run::quick().unset("--height").set("--width", "16").render().size, (16, 1024));
}

#[test]
fn variables_stand_in_for_flags() {
    let settings = [
        ("--width", "FLUXCORE_WIDTH", "16"),
        ("--height", "FLUXCORE_HEIGHT", "64"),
        ("--steps", "FLUXCORE_STEPS", "2"),
        ("--seed", "FLUXCORE_SEED", "99"),
        ("--guidance", "FLUXCORE_GUIDANCE", "0.5"),
        ("--batch", "FLUXCORE_BATCH", "2"),
        ("--output", "FLUXCORE_OUTPUT", "fox.png"),
    ];
    let by_flag = settings.iter().fold(Run::quick(), |run, &(flag, _, value)| run.set(flag, value));
    let by_variable = settings.iter().fold(Run::quick(), |run, &(flag, name, value)| run.unset(flag).env(name, value));
    let [expected, actual] = [by_flag, by_variable].map(|run| {
        assert_eq!(run.run().succeeded().paths(), ["fox-0.png", "fox-1.png"]);
        Picture::open(&run.work("fox-1.png")).bytes
    });
    assert!(actual == expected);
}

#[test]
fn variables_stand_in_for_switches() {
    let run = Run::demo("a red circle")
        .set("--steps", "1")
        .env("FLUXCORE_QUIET", "1")
        .env("FLUXCORE_OVERWRITE", "true")
        .env("FLUXCORE_NO_METADATA", "1");
    std::fs::write(run.work("out.png"), "old").unwrap();
    let outcome = run.run();
    assert!(run.take_picture(&outcome).latin1_text.is_empty());
    assert_eq!(outcome.stderr, "");
}

#[test]
fn a_switch_whose_variable_is_zero_stays_off() {
    let run = Run::long().env("FLUXCORE_OVERWRITE", "0");
    std::fs::write(run.work("out.png"), "precious").unwrap();
    run.assert_refused(&["out.png", "exists"]);
}

#[test]
fn a_flag_beats_its_variable() {
    assert_eq!(Run::quick().env("FLUXCORE_SEED", "1").set("--seed", "2").render().text("mold:seed"), "2");
}

#[test]
fn a_bad_variable_is_refused_like_its_flag() {
    let values = [
        ("--steps", "FLUXCORE_STEPS", "101"),
        ("--format", "FLUXCORE_FORMAT", "gif"),
        ("--device-text-encoders", "FLUXCORE_DEVICE_TEXT_ENCODERS", "disk"),
    ];
    for (flag, name, value) in values {
        Run::long().unset(flag).env(name, value).assert_refused(&[&format!("{flag}|{name}"), value]);
    }
}
