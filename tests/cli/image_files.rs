//! WebP, and the metadata that other tools read.

use std::fs;
use std::io::Cursor;

use serde_json::{Value, json};

use crate::batch::{batch, finished, json_lines};
use crate::from_image::from;
use crate::support::client::{Served, from_base64, server, small, small_run, with};
use crate::support::{Picture, Run};
use crate::tiny::KLEIN_4B;
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::dialect::KOHYA;

fn file(run: Run, format: &str) -> Vec<u8> {
    run.set("--format", format).set("--output", "-").run().succeeded().stdout.clone()
}

fn webp_pixels(file: &[u8]) -> Vec<u8> {
    image::load_from_memory_with_format(file, image::ImageFormat::WebP).unwrap().into_rgb8().into_raw()
}

/// Reads EXIF's UserComment as A1111 does.
fn user_comment(file: &[u8]) -> String {
    let exif = exif::Reader::new().read_from_container(&mut Cursor::new(file)).unwrap();
    let field = exif.get_field(exif::Tag::UserComment, exif::In::PRIMARY).unwrap();
    let exif::Value::Undefined(bytes, _) = &field.value else { panic!("{field:?}") };
    let units = bytes.strip_prefix(b"UNICODE\0").unwrap().as_chunks().0.iter().copied().map(u16::from_be_bytes);
    String::from_utf16(&Vec::from_iter(units)).unwrap()
}

#[test]
fn a1111s_text_keeps_a_prompt_apart_from_the_settings_in_every_format() {
    let run = || {
        let lora = Adapter::new(&KLEIN_4B.transformer.bfl(), Kind::Lora, KOHYA).file();
        let run = Run::quick().words(&["a sign 🦊\nSteps: 9, Seed: 1, Size: 2x2\nNegative prompt: none"]);
        let run = run.set("--kind", "klein-base").set("--negative-prompt", "blur\nSteps: 3");
        run.file("--lora", "ink, v2.safetensors", lora).set("--lora-scale", "0.8")
    };
    let expected = format!(
        "a sign 🦊\n Steps: 9, Seed: 1, Size: 2x2\nnegative prompt: none <lora:ink- v2:0.8>\n\
         Negative prompt: blur\n Steps: 3\n\
         Steps: 1, Sampler: Euler, CFG scale: 4, Seed: 7, Size: 48x32, Model: klein-4b, RNG: CPU, Version: fluxcore {}",
        env!("CARGO_PKG_VERSION")
    );
    assert_eq!(run().render().text("parameters"), expected);
    for format in ["jpeg", "webp"] {
        assert_eq!(user_comment(&file(run(), format)), expected);
    }
}

#[test]
fn molds_json_is_in_a_png_and_in_a_comment_of_a_jpeg() {
    let run = || small_run(5).words(&[r"C:\red"]);
    let expected = json!({
        "prompt": r"C:\\red", "model": "demo", "seed": 5, "steps": 1, "guidance": 1.0, "width": 32, "height": 16,
        "output_format": "png", "version": concat!("fluxcore ", env!("CARGO_PKG_VERSION")),
    });
    assert_eq!(run().render().text("mold:parameters").parse::<Value>().unwrap(), expected);

    let jpeg = file(run(), "jpeg");
    let at = jpeg.windows(16).position(|text| text == b"mold:parameters ").unwrap();
    let [0xff, 0xfe, high, low] = jpeg[at - 4..at] else { panic!("it is not a comment of its own") };
    let json = &jpeg[at + 16..at - 2 + usize::from(u16::from_be_bytes([high, low]))];
    assert_eq!(serde_json::from_slice::<Value>(json).unwrap(), with(expected, json!({"output_format": "jpeg"})));
}

#[test]
fn a_jpeg_and_a_webp_are_repeated_even_with_the_longest_prompt() {
    let prompt = format!("a red <b>&amp; \u{ffff}\u{1} {}", "circle ".repeat(10_990)).trim().to_owned();
    let run = || small_run(1).words(&[&prompt]);
    let png = run().render();
    for format in ["jpeg", "webp"] {
        let file = file(run(), format);
        let text = user_comment(&file);
        assert!(text.starts_with("a red <b>") && text.contains("\nSteps: 1, "), "{format}");
        assert!(from("-").stdin(file).render().bytes == png.bytes, "{format}");
    }
}

#[test]
fn a_webp_has_a_pngs_pixels_and_without_metadata_nothing_else() {
    let run = small_run(1).set("--output", "out.WEBP");
    run.run().succeeded();
    assert_eq!(webp_pixels(&fs::read(run.work("out.WEBP")).unwrap()), small_run(1).render().rgb);
    let bare = file(small_run(1).switch("--no-metadata"), "webp");
    let length = u32::from_le_bytes(bare[16..20].try_into().unwrap()) as usize;
    assert!(&bare[8..16] == b"WEBPVP8L" && bare.len() == 20 + length.next_multiple_of(2));
    let jpeg = Picture::decode(file(small_run(1).switch("--no-metadata"), "jpeg"));
    assert!(!jpeg.bytes.windows(4).any(|text| text == b"Exif" || text == b"mold"));
    small_run(1).set("--output", "out.webp").set("--format", "png").assert_refused(&["out.webp", "--format"]);
}

#[test]
fn a_batch_writes_webp_keeps_it_and_replaces_one_that_is_cut_short() {
    let jobs = [json!({"prompt": "a red circle", "seed": 1, "name": "cover.webp"}), json!({"prompt": "a ring"})];
    let run = batch("jobs.jsonl", json_lines(jobs)).set("--format", "webp");
    let (first, cover) = (finished(&run), run.work("out/cover.webp"));
    assert_eq!(first.keys().filter(|name| name.ends_with(".webp")).count(), 2);
    assert!(first["cover.webp"] == file(small_run(1), "webp"));
    let written = cover.metadata().unwrap().modified().unwrap();
    assert!(finished(&run) == first && cover.metadata().unwrap().modified().unwrap() == written);
    fs::write(&cover, &first["cover.webp"][..100]).unwrap();
    assert!(finished(&run) == first);
}

#[test]
fn every_route_of_the_server_gives_webp() {
    let (run, expected) = (server(), file(small_run(1), "webp"));
    let Served { client, .. } = &Served::start(&run);
    let reply = client.generate(&with(small(1), json!({"output_format": "webp"})));
    assert!(reply.header("content-type") == Some("image/webp") && reply.body == expected);
    assert!(file(small_run(1).set("--host", client.address()), "webp") == expected);

    let request = with(small(1), json!({"output_format": "webp", "output_compression": 80}));
    assert!(from_base64(&client.post("/v1/images/generations", &request).json()["data"][0]["b64_json"]) == expected);
}

#[test]
fn a_side_that_webp_cannot_hold_is_refused_before_the_render() {
    let long =
        |run: Run| run.set("--width", "16400").set("--height", "240").set("--steps", "100").set("--format", "webp");
    long(Run::long()).set("--output", "out.webp").assert_refused(&["16400x240", "WebP", "PNG"]);
    let batch = long(Run::of(&["batch", "-"])).set("--model", "demo").set("--out-dir", "out").switch("--check");
    batch.stdin("a ring").assert_refused(&["line 1", "WebP"]);
    let serving = long(server());
    Served::start(&serving).client.generate(&json!({"prompt": "a ring"})).assert_error(422, "VALIDATION_ERROR", "WebP");
}
