//! `run --from` and `info`, on images of this version and of the released one.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::expand::{Chat, expanding, saying};
use crate::support::client::{Served, server, small_run};
use crate::support::drawing::{noise, png, quarters};
use crate::support::hub::put;
use crate::support::{Picture, Run};
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::dialect::KOHYA;
use crate::tiny::tensor::Tensor;
use crate::tiny::{self, KLEIN_4B};

const DEMO_TRANSFORMER: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/demo/model/transformer/diffusion_pytorch_model.safetensors");

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)
}

pub fn from(image: impl AsRef<Path>) -> Run {
    Run::of(&["run"]).set("--from", image.as_ref()).set("--device", "cpu").set("--output", "again.png")
}

/// Renders an image, and saves it beside the run's other inputs.
fn made(run: &Run) -> (Picture, PathBuf) {
    let picture = run.render();
    let path = run.input("made.png", &picture.bytes);
    (picture, path)
}

/// Asserts that a run's image comes again byte for byte, with the tiny checkpoints in `models` as the models folder.
#[track_caller]
fn assert_repeats(run: Run, models: &str) {
    let (first, path) = made(&run);
    let (again, outcome) = from(path).set("--models-dir", tiny::path(models)).render_with_outcome();
    assert_eq!(again.parameters(), first.parameters());
    assert!(again.bytes == first.bytes && outcome.stderr.contains("the pixels are those of"), "{outcome}");
}

/// A run from a PNG that holds this text, which need not be true.
fn from_text(key: &str, text: &str) -> Run {
    let image = fluxcore::io::image::png(1, 1, &[0; 3], &[(key, text.into())]).unwrap();
    from("").file("--from", "shared/forged.png", image)
}

fn forged(changes: Value) -> Run {
    let mut record = Picture::open(&released("pictures/cover.png")).parameters();
    record.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    from_text("fluxcore:parameters", &record.to_string())
}

fn lora() -> Adapter {
    Adapter::new(&KLEIN_4B.transformer.bfl(), Kind::Lora, KOHYA)
}

/// Another kind of CPU rounds differently.
#[track_caller]
fn assert_as_released(run: Run, name: &str) {
    let (old, new) = (Picture::open(&released(name)), run.render());
    let least = if old.parameters()["device"] == new.parameters()["device"] { f64::INFINITY } else { 40.0 };
    assert!(new.psnr(&old) >= least, "{name}: {} dB", new.psnr(&old));
}

#[test]
fn the_released_versions_images_come_again_with_their_pixels() {
    for name in ["pictures/cover.png", "pictures/a-red-circle-785ddc02c18e21e1.png", "edits/strength.png"] {
        assert_as_released(from(released(name)), name);
    }
    let named_kv = from(released("edits/kv.png"));
    fs::copy(DEMO_TRANSFORMER, named_kv.work("klein-kv.safetensors")).unwrap();
    assert_as_released(named_kv, "edits/kv.png");
    let of_jpeg = from(released("edits/plain.jpg")).render();
    assert!(of_jpeg.psnr(&Picture::open(&released("edits/plain.jpg"))) > 30.0 && of_jpeg.parameters()["seed"] == 3);
}

#[test]
fn what_the_released_version_drew_differently_is_refused_until_it_is_typed() {
    let masked = || from(released("edits/masked.png"));
    masked().assert_refused(&["masked.png", "earlier version", "--mask"]);
    // This mask's edge lies between tokens, where both versions agree.
    assert_as_released(masked().set("--mask", released("edits/mask.png")), "edits/masked.png");

    from(released("edits/tag.png")).assert_refused(&["tag.png", "<lora:ink:0.8>"]);
    assert_eq!(from(released("edits/tag.png")).words(&["a red ring"]).render().parameters()["seed"], 3);

    let run = forged(json!({"model": "klein-4b", "loras": [{"name": "norms.safetensors", "scale": 1}]}));
    let mut adapter = lora();
    adapter.tensors.insert("double_blocks.0.img_attn.norm.query_norm.scale".into(), Tensor::filled(&[128], 1.0));
    let path = run.input("shared/norms.safetensors", adapter.file());
    let run = run.set("--models-dir", tiny::root());
    run.assert_refused(&["norms.safetensors", "left out", "--lora"]);
    run.set("--lora", path).render();

    let run = forged(json!({"model": "dev1"}));
    let folder = run.copy_of("dev1");
    put(&folder.join("scheduler/scheduler_config.json"), r#"{"shift": 7, "use_dynamic_shifting": false}"#);
    run.set("--models-dir", folder.parent().unwrap()).assert_refused(&["dev1", "scheduler"]);
}

#[test]
fn numbers_and_prompts_come_again() {
    let run = small_run(u64::MAX).unset("--steps").set("--sigmas", "1,0.37").set("--shift", "2.1");
    assert_repeats(run.set("--precision", "int8").set("--attn", "int8").set("--step-cache", "0.3"), "");
    assert_repeats(small_run(1).switch("--fast").set("--width", "35"), "");
    assert_repeats(Run::quick().set("--kind", "klein-base").set("--negative-prompt", "-blur\\nsnow"), "");
    // No command line can give a prompt this backslash and n.
    assert_eq!(forged(json!({"prompt": r"C:\new"})).render().parameters()["prompt"], r"C:\new");
}

#[test]
fn edits_come_again() {
    let source = || small_run(1).set("--steps", "2").picture("--image", "-été.png", noise(40, 24));
    let masked = || source().picture("--mask", "mask.png", quarters(40, 24)).set("--mask-marks", "white");
    assert_repeats(source().set("--strength", "0.6"), "");
    // The results have one size, but the first renders a region of the model's own size.
    assert_repeats(masked().unset("--width").unset("--height"), "");
    assert_repeats(masked().set("--width", "40").set("--height", "24"), "");
    assert_repeats(masked().set("--paste-back", "0"), "");
    let references = small_run(1).picture("--reference", "b.png", noise(64, 64)).set("--reference-size", "native");
    assert_repeats(references.picture("--reference", "a.png", quarters(64, 64)), "");
}

#[test]
fn controls_redux_and_margins_come_again() {
    let of = |tag| small_run(1).model(tag).set("--models-dir", tiny::path(tiny::family::MODELS));
    let run = of("flux-dev:bf16").picture("--control", "map.png", quarters(32, 16)).set("--control-mode", "depth");
    let run = run.set("--control-model", "flux-controlnet:union").set("--control-scale", "0.7");
    let run = run.set("--control-preprocess", "canny").picture("--redux", "a.png", noise(64, 64));
    assert_repeats(run.set("--redux-scale", "0.3"), tiny::family::MODELS);
    let run = of("flux-fill:bf16").picture("--image", "a.png", noise(16, 16)).set("--outpaint", "16,0,0,0");
    assert_repeats(run, tiny::family::MODELS);
}

#[test]
fn parts_and_adapters_are_found_by_their_names() {
    let run = Run::quick().set("--vae", tiny::path("files/vae-f32-bfl.safetensors"));
    assert_repeats(run.file("--lora", "ink.safetensors", lora().file()).set("--lora-scale", "-0.4"), "");
    assert_repeats(Run::quick().tag("flux2-klein-9b:q4").set("--qwen3-variant", "q6"), "models");
}

#[test]
fn an_expanded_prompt_needs_no_endpoint_and_expand_asks_about_the_original() {
    let chat = Chat::new(|_| saying("a green ring on a white background"));
    assert_repeats(expanding(small_run(1), &chat), "");
    let first = expanding(small_run(1), &chat);
    let again = expanding(from(made(&first).1), &chat).render();
    assert_eq!(again.parameters()["original_prompt"], "a red circle");
    assert!(chat.asked().len() == 3 && chat.asked()[2] == chat.asked()[0]);
}

#[test]
fn what_is_typed_wins_over_the_image() {
    let run = Run::quick().unset("--steps").set("--sigmas", "1,0.5").file("--lora", "ink.safetensors", lora().file());
    let run = run.set("--lora-scale", "0.5");
    let (first, path) = made(&run);
    let changed = |change: fn(Run) -> Run| change(from(&path).set("--models-dir", tiny::root())).render().parameters();
    let expected = |changes: Value| {
        let mut record = first.parameters().as_object().unwrap().clone();
        record.extend(changes.as_object().unwrap().clone());
        record.retain(|_, value| !value.is_null());
        Value::from(record)
    };
    assert_eq!(
        changed(|run| run.words(&["a", "hare"]).set("--seed", "8").set("--steps", "1").set("--lora-scale", "2")),
        expected(json!({
            "prompt": "a hare", "seed": 8, "steps": 1, "sigmas": null,
            "loras": [{"name": "ink.safetensors", "scale": 2.0}],
        }))
    );
    assert_eq!(changed(|run| run.tag("flux2-klein:bf16")), expected(json!({"model": "flux2-klein:bf16"})));
    assert_eq!(changed(|run| run.file("--lora", "moved/ink.safetensors", lora().file())), first.parameters());
}

#[test]
fn the_image_wins_over_variables_and_molds_config() {
    let first = Run::quick().tag("flux2-klein:bf16");
    let (picture, path) = made(&first);
    let run = from(path).set("--models-dir", tiny::path("models")).stdin("not the prompt");
    let config = format!(
        "qwen3_variant = 'q8'\ndefault_width = 64\n[expand]\nenabled = true\n[models.'flux2-klein:bf16']\nlora = {:?}",
        run.input("ink.safetensors", lora().file())
    );
    put(&run.home().join(".mold/config.toml"), config);
    let run = run.env("MOLD_DEFAULT_MODEL", "demo").env("FLUXCORE_SEED", "1").env("FLUXCORE_SHIFT", "3");
    let run = run.env("MOLD_VAE_PATH", "absent").env("FLUXCORE_IMAGE", "absent").env("MOLD_EXPAND", "1");
    assert!(run.env("MOLD_ATTN", "int8").env("FLUXCORE_FAST", "1").render().bytes == picture.bytes);
}

#[test]
fn a_file_that_the_config_names_is_used_if_the_image_names_it_too() {
    let first = Run::quick().tag("flux2-klein:bf16").file("--lora", "far/ink.safetensors", lora().file());
    let (picture, path) = made(&first);
    let run = from(&path).set("--models-dir", tiny::path("models"));
    run.assert_refused(&["made.png", "ink.safetensors", "--lora"]);
    let config = format!("[models.flux-dev]\nlora = {:?}", path.with_file_name("far/ink.safetensors"));
    put(&run.home().join(".mold/config.toml"), config);
    assert!(run.render().bytes == picture.bytes);
}

#[test]
fn a_server_repeats_an_image_only_with_the_images_own_parts() {
    let vae = tiny::path("files/vae-f32-bfl.safetensors");
    let serving = server().set("--model", tiny::path("klein-4b")).set("--vae", &vae);
    let folder = serving.input("loras/ink.safetensors", lora().file()).with_file_name("");
    let serving = serving.set("--lora-dir", folder);
    let served = Served::start(&serving);
    let on_server = |path| from(path).set("--host", served.client.address());

    // The client has neither the model, the VAE nor the adapter.
    let first = Run::quick().set("--vae", &vae).file("--lora", "far/ink.safetensors", lora().file());
    let first = first.set("--lora-scale", "0.5").picture("--image", "a.png", noise(48, 32));
    let (picture, path) = made(&first);
    assert!(on_server(path).render().bytes == picture.bytes);
    let plain = Run::quick();
    on_server(made(&plain).1).assert_refused(&["vae-f32-bfl.safetensors", "--vae"]);
}

#[test]
fn a_missing_input_is_named_with_its_flag() {
    let control =
        |model| json!([{"name": "a.png", "preprocess": "none", "model": model, "scale": 1, "start": 0, "end": 1}]);
    for (changes, flag) in [
        (json!({"model": "gone"}), "--model"),
        (json!({"replaced": {"text_encoder": "gone"}}), "--text-encoder"),
        (json!({"source_image": "gone"}), "--image"),
        (json!({"revision": 2, "source_image": "a.png", "mask": "gone"}), "--mask"),
        (json!({"references": ["a.png", "gone"]}), "--reference"),
        (json!({"redux": [{"name": "gone", "scale": 1}]}), "--redux"),
        (json!({"controls": control("gone")}), "--control-model"),
    ] {
        let run = forged(changes);
        run.input("shared/a.png", png(noise(64, 64)));
        run.assert_refused(&["forged.png", "\"gone\"", flag]);
    }
}

#[test]
fn a_name_is_never_followed_out_of_the_users_folders() {
    let elsewhere = Run::quick();
    let private = elsewhere.input("private.png", png(noise(16, 16)));
    for name in [private.to_str().unwrap(), "../private.png", "inner/private.png", "..", ""] {
        for changes in [json!({"source_image": name}), json!({"model": name}), json!({"replaced": {"vae": name}})] {
            let run = forged(changes);
            run.input("private.png", png(noise(16, 16)));
            run.assert_refused(&["forged.png", "not a plain file name"]);
        }
    }
    let run = forged(json!({"source_image": "link.png"}));
    std::os::unix::fs::symlink(&private, run.input("shared/other", "").with_file_name("link.png")).unwrap();
    run.assert_refused(&["link.png", "not followed", "--image"]);
    forged(json!({"source_image": "-"})).stdin(png(noise(16, 16))).assert_refused(&["\"-\"", "--image"]);
}

#[test]
fn a_name_that_may_mean_another_file_is_not_guessed_at() {
    forged(json!({"source_image": "forged.png"})).assert_refused(&["not beside it", "--image"]);
    forged(json!({"references": ["a.png", "a.png"]})).assert_refused(&["twice", "--reference"]);
    let run = forged(json!({"loras": [{"name": "ink.safetensors", "scale": 1}]}));
    let [one, _] = ["a", "b"].map(|folder| run.input(&format!("models/{folder}/ink.safetensors"), folder));
    run.set("--models-dir", one.ancestors().nth(2).unwrap()).assert_refused(&["a/ink", "b/ink", "--lora"]);
}

#[test]
fn another_file_of_the_same_name_gets_a_warning() {
    let first = small_run(1).picture("--image", "a.png", noise(32, 16));
    let (_, path) = made(&first);
    first.input("a.png", png(quarters(32, 16)));
    from(&path).run().succeeded().assert_warns(&["made.png", "not all the pixels"]);
    from(&path).set("--seed", "2").run().assert_warns_only_of_the_size();
}

#[test]
fn an_image_whose_settings_cannot_be_read_is_refused_with_the_cause() {
    let whole = fs::read(released("pictures/cover.png")).unwrap();
    let at = whole.windows(8).position(|text| text == b"\"seed\":7").unwrap();
    for (run, cause) in [
        (from(released("edits/source.png")), "records no settings"),
        (from(released("jobs.jsonl")), "not a picture"),
        (from("absent.png"), "--from"),
        (from("").file("--from", "cut.png", &whole[..whole.len() - 40]), "damaged"),
        (from("").file("--from", "bit.png", [&whole[..at + 7], b"8", &whole[at + 8..]].concat()), "damaged"),
        (from_text("parameters", "a cat\nSteps: 20, Seed: 1, Size: 8x8"), "A1111"),
        (from_text("prompt", "{}"), "ComfyUI"),
        (from_text("mold:parameters", "{}"), "mold"),
        (from_text("fluxcore:parameters", r#"{"format":1,"pro"#), "damaged"),
        (from_text("fluxcore:parameters", &format!("{{\"a\":{}", "[".repeat(9999))), "damaged"),
        (forged(json!({"seed": "seven"})), "seed"),
        (forged(json!({"precision": "fp2"})), "fp2"),
        (forged(json!({"replaced": {"output": "a"}})), "output"),
        (forged(json!({"format": 2})), "newer"),
        (forged(json!({"revision": 3})), "newer"),
        (forged(json!({"sampler": "heun"})), "sampler"),
    ] {
        run.assert_refused(&[cause]);
    }
}

#[test]
fn info_shows_an_images_settings() {
    let info = |path: PathBuf| Run::of(&["info"]).model(path);
    assert_eq!(
        info(released("edits/strength.png")).json(),
        Picture::open(&released("edits/strength.png")).parameters()
    );
    info(released("edits/source.png")).assert_refused(&["source.png", "records no settings"]);

    let run = forged(json!({"prompt": "a\nb\x1b[2J", "loras": [{"name": "ink.safetensors", "scale": 0.8}]}));
    let outcome = info(run.input("shared/other", "").with_file_name("forged.png")).run();
    let lines =
        Vec::from_iter(outcome.paths().into_iter().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert_eq!(lines[..4], ["prompt a", r"b\u{1b}[2J", "model demo", "seed 7"]);
    assert!(lines.contains(&"loras ink.safetensors, scale 0.8".into()), "{outcome}");
}
