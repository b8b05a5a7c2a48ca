//! These models through mold's API and OpenAI's.

use image::{Rgba, RgbaImage};
use serde_json::{Value, json};

use super::{PRO2, UNION, file, models};
use crate::serve_openai::edit;
use crate::support::client::{Served, base64, from_base64, server, small, small_run, with};
use crate::support::drawing::{png, quarters};
use crate::support::{Picture, Run};

fn serving(model: &str) -> Run {
    server().set("--models-dir", models()).set("--model", model)
}

fn alone(model: &str) -> Run {
    small_run(1).model(model).set("--models-dir", models())
}

fn given(run: Run, flag: &'static str) -> Run {
    run.picture(flag, "a.png", quarters(64, 64))
}

#[test]
fn molds_route_takes_a_control_a_redux_picture_and_margins() {
    let run = serving("flux-dev:bf16");
    let Served { client, .. } = &Served::start(&run);
    let picture = base64(&png(quarters(64, 64)));
    let check = |fields: Value, run: Run| {
        Picture::decode(client.generate(&with(small(1), fields)).image()).assert_same_pixels(&run.render());
    };
    check(
        json!({"control_image": picture, "control_model": "flux-controlnet:pro2", "control_scale": 0.5, "shift": 2}),
        given(alone("flux-dev:bf16"), "--control")
            .set("--control-model", file(PRO2))
            .set("--control-scale", "0.5")
            .set("--shift", "2"),
    );
    check(
        json!({"prompt": null, "redux_image": picture, "redux_scale": 0.5}),
        given(alone("flux-dev:bf16"), "--redux").set("--redux-scale", "0.5").words(&[]),
    );
    // mold's clients send their default strength with every request, and Fill's is another.
    check(
        json!({"model": "flux-fill:bf16", "source_image": picture, "outpaint": [64, 0, 0, 0], "strength": 0.75}),
        given(alone("flux-fill:bf16"), "--image").set("--outpaint", "64,0,0,0"),
    );
}

#[test]
fn an_openai_edit_gives_its_image_to_each_model_as_what_that_model_reads() {
    let run = serving("flux-fill:bf16");
    let Served { client, .. } = &Served::start(&run);
    let picture = png(quarters(64, 64));
    let holed = RgbaImage::from_fn(64, 64, |x, y| Rgba([4 * y as u8, 0, 0, if x < 32 { 0 } else { 255 }]));
    let holes = png(holed.clone());
    let check = |parts: &[(&str, &[u8])], run: Run| {
        let reply = edit(client, parts);
        assert_eq!(reply.status, 200, "{}", reply.text());
        Picture::decode(from_base64(&reply.json()["data"][0]["b64_json"])).assert_same_pixels(&run.render());
    };
    let masked = || alone("flux-fill:bf16").picture("--mask", "m.png", holed.clone());
    check(&[("image", &picture), ("mask", &holes)], given(masked(), "--image"));
    // With no mask, the image's own holes are filled.
    check(&[("image", &holes)], masked().picture("--image", "a.png", holed.clone()));
    check(
        &[("image", &picture), ("model", b"flux-canny:bf16"), ("control_preprocess", b"canny")],
        given(alone("flux-canny:bf16"), "--control").set("--control-preprocess", "canny"),
    );
    check(
        &[("image", &picture), ("model", b"flux-kontext:bf16"), ("reference_size", b"native")],
        given(alone("flux-kontext:bf16"), "--reference").set("--reference-size", "native"),
    );
}

#[test]
fn a_client_names_a_controlnet_by_its_tag_or_by_the_operators_file_name_and_never_by_a_path() {
    let run = serving("flux-dev:bf16");
    let own = run.input("mine.safetensors", std::fs::read(file(PRO2)).unwrap());
    let run = run.set("--control-model", &own);
    let Served { client, .. } = &Served::start(&run);
    let request = with(small(1), json!({"control_image": base64(&png(quarters(32, 16)))}));
    let naming = |model: Value| with(request.clone(), json!({"control_model": model}));
    assert!(client.generate(&naming("mine.safetensors".into())).image() == client.generate(&request).image());

    for name in [json!(own), json!(file(UNION)), json!("../input/mine.safetensors"), json!("flux-dev:bf16")] {
        client.generate(&naming(name.clone())).assert_error(422, "VALIDATION_ERROR", "control_model");
        assert_eq!(client.post("/v1/images/generations", &naming(name)).status, 400);
    }
    let absent = client.generate(&naming("flux-controlnet:pro".into()));
    absent.assert_error(404, "MODEL_NOT_FOUND", "fluxcore pull flux-controlnet:pro");
    for field in ["redux_model", "redux_encoder"] {
        client.generate(&with(small(1), json!({field: own}))).assert_error(422, "VALIDATION_ERROR", field);
    }
}

#[test]
fn a_refusal_names_the_field_and_not_the_flag() {
    let run = serving("flux-canny:bf16");
    let Served { client, .. } = &Served::start(&run);
    for (fields, field) in [
        (json!({}), "control_image"),
        (json!({"model": "flux-fill:bf16"}), "mask_image"),
        (json!({"model": "flux-redux:bf16"}), "redux_image"),
        (json!({"model": "flux-dev:bf16", "kind": "fill"}), "kind"),
        (json!({"model": "flux-dev:bf16", "sigmas": [2]}), "sigmas"),
    ] {
        let reply = client.generate(&with(small(1), fields));
        reply.assert_error(422, "VALIDATION_ERROR", field);
        assert!(!reply.text().contains("--"), "{}", reply.text());
    }
}

#[test]
fn the_list_of_models_says_what_each_takes_and_needs() {
    let run = serving("demo");
    let Served { client, .. } = &Served::start(&run);
    let list = client.get("/api/models").json();
    let fields = ["max_references", "source_image", "outpaint", "controlnet", "redux", "needs"];
    for (tag, kind, expected) in [
        ("flux-dev:q8", "dev", json!([0, true, false, true, true, []])),
        ("flux-kontext:q8", "kontext", json!([4, false, false, true, true, []])),
        ("flux-fill:q8", "fill", json!([0, true, true, true, true, ["source_image", "mask_image"]])),
        ("flux-depth:q8", "depth", json!([0, true, false, true, true, ["control_image"]])),
        ("flux-controlnet:pro", "dev", json!([0, true, false, true, true, ["control_image"]])),
        ("flux-redux:q8", "dev", json!([0, true, false, true, true, ["redux_image"]])),
        ("flux2-klein-9b-kv:q8", "klein-kv", json!([4, true, false, false, false, []])),
        ("flux2-dev:q8", "flux2-dev", json!([6, false, false, false, false, []])),
    ] {
        let model = list.as_array().unwrap().iter().find(|model| model["name"] == tag).unwrap();
        assert_eq!(Value::from_iter(fields.map(|field| model["capabilities"][field].clone())), expected, "{tag}");
        assert!(model["kind"] == kind && model["max_pixels"] == 2048 * 2048, "{model}");
    }
}
