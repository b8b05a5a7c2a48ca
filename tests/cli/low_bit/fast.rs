//! What `--fast` picks and records, and the modes that a file or a card does not allow.

use serde_json::json;

use super::modes::NEAR_EXACT;
use super::{KLEIN, Model, assert_near, on_gpu};
use crate::batch::{batch, finished, json_lines};
use crate::support::Picture;
use crate::support::Run;
use crate::support::client::{Served, server, small, with};
use crate::tiny::low_bit::Codes::{Fp4, Int4};
use crate::tiny::low_bit::Scheme::{ConvRot, Fp8, Lite, Nf4, Nvfp4, W4a4};
use crate::tiny::low_bit::{Packed, json_tensor};

fn plan(model: &Model, card: &str) -> Run {
    let run = Run::of(&["plan"]).without_driver().tag(model.tag).set("--card", card);
    run.file("--transformer", super::FILE, model.packed.file())
}

fn uncalibrated_nvfp4() -> Model {
    Model::klein(Nvfp4).edited(|stored| {
        for (_, description) in stored.iter_mut().filter(|(name, _)| name.ends_with(".comfy_quant")) {
            *description = json_tensor(json!({"format": "nvfp4", "full_precision_matrix_mult": true}));
        }
    })
}

#[test]
fn it_picks_the_fastest_precision_that_the_file_and_the_card_allow() {
    let bf16 = Model { packed: Packed::new(&KLEIN.bfl(), |_| None), ..Model::klein(Fp8) };
    for (what, model, expected) in [
        ("BF16", bf16, ["int8", "int8", "int8", "fp8", "int8"]),
        ("FP8", Model::klein(Fp8), ["int8", "int8", "fp8", "fp8", "fp8"]),
        ("ConvRot", Model::klein(ConvRot(64)), ["int8"; 5]),
        ("NF4", Model::klein(Nf4(64)), ["int8", "int8", "int8", "fp8", "int8"]),
        ("NVFP4", Model::klein(Nvfp4), ["int8", "int8", "int8", "fp8", "fp4"]),
        ("uncalibrated NVFP4", uncalibrated_nvfp4(), ["int8", "int8", "int8", "fp8", "int8"]),
        ("Nunchaku INT4", Model::nunchaku(Int4), ["int4", "int4", "int4", "fp8", "int8"]),
    ] {
        let picked = ["rtx3090", "rtx4090", "l40s", "h100", "rtx5090"].map(|card| {
            let plan = plan(&model, card).switch("--fast").json();
            assert_eq!(plan["attention"], "int8", "{what} on {card}");
            plan["precision"].as_str().unwrap().to_owned()
        });
        assert_eq!(picked, expected, "{what}");
    }
}

#[test]
fn it_keeps_a_precision_or_a_plain_attention_that_was_asked_for() {
    let fast = || plan(&Model::klein(Nvfp4), "rtx5090").switch("--fast");
    let (fp8, math) = (fast().set("--precision", "fp8").json(), fast().set("--attn", "math").json());
    assert_eq!([&fp8["precision"], &fp8["attention"]], ["fp8", "int8"]);
    assert_eq!([&math["precision"], &math["attention"]], ["fp4", "math"]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn it_says_and_records_what_it_picked_and_those_flags_draw_the_same_again() {
    let model = Model::nunchaku(Int4);
    let (fast, outcome) = on_gpu(model.run(), "sm_89").switch("--fast").render_with_outcome();
    assert!(outcome.stderr.contains("--fast is --precision int4 and --attn int8"), "{outcome}");
    assert_near(&fast, &model.run_decoded().render(), NEAR_EXACT, "INT4 with 8-bit attention");
    let recorded = fast.parameters();
    assert_eq!(json!([recorded["fast"], recorded["precision"], recorded["attention"]]), json!([true, "int4", "int8"]));
    on_gpu(model.run(), "sm_89").set("--precision", "int4").set("--attn", "int8").render().assert_same_pixels(&fast);
}

#[test]
fn on_a_cpu_the_field_is_recorded_and_changes_no_pixel() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let [plain, fast] =
        [false, true].map(|fast| Picture::decode(client.generate(&with(small(1), json!({"fast": fast}))).image()));
    fast.assert_same_pixels(&plain);
    assert!(fast.parameters()["fast"] == true && plain.parameters()["fast"].is_null());
    assert!(fast.parameters()["precision"].is_null() && fast.parameters()["attention"].is_null());
}

#[test]
fn a_batch_does_not_take_a_picture_in_another_mode_for_done() {
    let jobs = |fast: bool| json_lines([json!({"prompt": "a red ring", "name": "cover.png", "fast": fast})]);
    let run = batch("jobs.jsonl", jobs(false));
    finished(&run);
    run.input("jobs.jsonl", jobs(true));
    run.assert_refused(&["cover.png", "--overwrite"]);
    run.input("jobs.jsonl", jobs(false));
    assert!(run.run().stderr.contains("0 to render"));
    run.set("--attn", "int8").assert_refused(&["cover.png", "--overwrite"]);
}

#[test]
fn four_bits_are_refused_for_a_file_that_was_not_calibrated_for_them() {
    for (model, precision) in [
        (Model::klein(Nf4(64)), "fp4"),
        (uncalibrated_nvfp4(), "fp4"),
        (Model::klein(Lite(Int4)), "fp4"),
        (Model::klein(Nvfp4), "int4"),
        (Model::klein(W4a4(64)), "int4"),
    ] {
        model.run().set("--precision", precision).assert_refused(&["--precision", precision, "calibrated", "--fast"]);
    }
}

#[test]
fn four_bits_are_refused_on_a_card_that_lacks_them() {
    for (codes, precision, card, other) in [
        (Fp4, "fp4", "rtx4090", "sm_120"),
        (Fp4, "fp4", "h100", "sm_120"),
        (Int4, "int4", "rtx5090", "sm_89"),
        (Int4, "int4", "h100", "sm_89"),
    ] {
        plan(&Model::klein(Lite(codes)), card).set("--precision", precision).assert_refused(&[precision, other]);
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_render_on_the_wrong_card_is_refused_before_anything_is_loaded() {
    let outcome = on_gpu(Model::klein(Nvfp4).run(), "sm_89").set("--precision", "fp4").run();
    outcome.assert_error(2, &["--precision fp4", "sm_89"]);
    assert!(!outcome.stderr.contains("load"), "{outcome}");
}
