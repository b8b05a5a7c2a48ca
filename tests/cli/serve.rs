//! mold's API, and the workers behind it.

use std::collections::BTreeSet;
use std::io::Write;
use std::thread;

use image::{Rgb, RgbImage};
use serde_json::{Value, json};

use crate::support::client::{Reply, Served, base64, endless, from_base64, server, small, small_run, with};
use crate::support::{Run, drawing};
use crate::tiny;

#[test]
fn an_image_has_the_bytes_that_run_gives_and_says_how_it_was_made() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let reply =
        client.with_header("X-Request-Id", "mine").generate(&with(small(5), json!({"strength": 0.75, "tags": []})));
    let headers = ["content-type", "x-mold-seed-used", "x-request-id", "x-mold-gpu"].map(|name| reply.header(name));
    assert_eq!(headers, [Some("image/png"), Some("5"), Some("mine"), None]);
    assert!(reply.header("x-mold-request-warning").unwrap().contains("not a recommended size"));
    assert!(reply.image() == small_run(5).render().bytes);

    let plain = client.generate(&with(small(5), json!({"output_format": "jpeg", "embed_metadata": false}))).image();
    let run = small_run(5).set("--output", "out.jpg").switch("--no-metadata");
    run.run().succeeded();
    assert!(plain == std::fs::read(run.work("out.jpg")).unwrap());

    // A warning quotes the prompt's unknown words.
    let odd = client.generate(&json!({"prompt": "é\u{7f} 狐", "width": 128, "height": 128, "steps": 1}));
    assert!(odd.header("x-mold-request-warning").unwrap().contains("\\u{e9}") && odd.status == 200);
}

#[test]
fn pictures_arrive_as_base64_and_give_the_pixels_that_run_gives() {
    let picture = RgbImage::from_fn(64, 64, |x, y| Rgb([4 * x as u8, 4 * y as u8, 0]));
    let (encoded, run) = (base64(&drawing::png(picture.clone())), server());
    let Served { client, .. } = &Served::start(&run);
    let pixels = |file: Vec<u8>| image::load_from_memory(&file).unwrap().into_rgb8();
    for (fields, run) in [
        (json!({"edit_images": [encoded]}), small_run(1).picture("--reference", "a.png", picture.clone())),
        (
            json!({"source_image": format!("data:image/png;base64,{encoded}"), "strength": 0.9}),
            small_run(1).picture("--image", "a.png", picture.clone()).set("--strength", "0.9"),
        ),
    ] {
        assert!(pixels(client.generate(&with(small(1), fields)).image()) == pixels(run.render().bytes));
    }
}

#[test]
fn a_stream_tells_of_each_step_and_ends_with_the_image() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let request = with(small(5), json!({"steps": 3}));
    let events = client.post("/api/generate/stream", &request).events();
    let ((name, complete), progress) = events.split_last().unwrap();
    assert!(progress.iter().all(|(name, _)| name == "progress") && progress[0].1["type"] == "queued");
    let steps =
        progress.iter().filter(|(_, data)| data["type"] == "denoise_step").map(|(_, data)| data["step"].clone());
    assert_eq!(Value::from_iter(steps), json!([1, 2, 3]));
    assert_eq!((&**name, &complete["seed_used"], &complete["width"]), ("complete", &5.into(), &32.into()));
    assert!(from_base64(&complete["image"]) == client.generate(&request).image());
}

#[test]
fn a_bad_request_is_refused_with_molds_code_and_harms_no_other() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    for (fields, words) in [
        (json!({"width": 0}), "width 0 is out of range"),
        (json!({"steps": "4"}), "`steps`: invalid type: string"),
        (json!({"seed": -2}), "`seed`"),
        (json!({"prompt": " "}), "empty"),
        (json!({"prompt": null}), "no `prompt`"),
        (json!({"batch_size": 2}), "batch_size"),
        (json!({"output_format": "gif"}), "png, jpeg or webp"),
        (json!({"precision": "fp2"}), "exact, int8, fp8, fp4, int4"),
        (json!({"precision": "fp4"}), "calibrated"),
        (json!({"source_image": "/etc/passwd"}), "source_image"),
        (json!({"edit_images": [base64(b"text")]}), "edit_images[0]: is not a picture"),
        (json!({"control_image": "AAAA"}), "control_image: is not a picture"),
        (json!({"expand": true}), "expand needs an OpenAI-compatible chat endpoint"),
        (json!({"lora": {"path": "style"}}), "no LoRA folder"),
    ] {
        for path in ["/api/generate", "/api/generate/stream"] {
            client.post(path, &with(small(1), fields.clone())).assert_error(422, "VALIDATION_ERROR", words);
        }
    }
    for body in ["", "[]", "{\"prompt\": \"a", &format!("{{\"lora\": {}", "[".repeat(100_000))] {
        assert_eq!(client.send("POST /api/generate", body).status, 422);
    }
    for model in ["sdxl", tiny::path("klein-4b").to_str().unwrap(), "../demo"] {
        client.generate(&with(small(1), json!({"model": model}))).assert_error(400, "UNKNOWN_MODEL", "/api/models");
    }
    client.generate(&with(small(1), json!({"model": "flux-dev"}))).assert_error(
        404,
        "MODEL_NOT_FOUND",
        "pull flux-dev:q8",
    );
    client.get("/api/generate").assert_error(405, "METHOD_NOT_ALLOWED", "");
    assert!(client.generate(&small(1)).image() == small_run(1).render().bytes);
}

#[test]
fn models_are_listed_with_their_profiles_and_are_loaded_and_unloaded() {
    let run = server().set("--models-dir", tiny::path("models"));
    let Served { client, .. } = &Served::start(&run);
    let model = |name: &str| {
        let all = client.get("/api/models").json();
        assert_eq!(all.as_array().unwrap().len(), 84);
        all.as_array().unwrap().iter().find(|model| model["name"] == name).unwrap().clone()
    };
    let references = |name| model(name)["generation_profile"]["recipes"][0]["capabilities"]["reference_images"].clone();
    let klein = json!({"mode": "adjustable", "required": false, "max_count": 4, "primary_is_target": false,
        "source_relation": "exclusive", "max_pixels_single": 4096576, "max_pixels_multi": 1048576});
    assert_eq!(references("flux2-klein:q8"), klein);
    assert_eq!(references("flux2-dev:q4"), with(klein, json!({"source_relation": "replaces", "max_count": 6})));
    let flux1 = references("flux-dev:q8");
    assert!(flux1["mode"] == "hidden" && flux1["max_count"] == 0 && flux1["reason"].is_string(), "{flux1}");
    let [known, unknown] = ["flux2-klein:q8", "flux2-klein:nvfp4"].map(model);
    assert!(known["has_all_sizes"] == true && unknown["has_all_sizes"] == false && unknown["size_gb"].is_number());

    let loaded =
        || (client.get("/api/status").json()["models_loaded"].clone(), model("flux2-klein:q8")["is_loaded"].clone());
    assert_eq!(client.post("/api/models/load", &json!({"model": "flux2-klein"})).status, 200);
    assert_eq!(loaded(), (json!(["flux2-klein:q8"]), true.into()));
    assert_eq!(client.send("DELETE /api/models/unload", r#"{"model": "demo"}"#).text(), "no model was loaded");
    assert_eq!(client.send("DELETE /api/models/unload", "").text(), "unloaded flux2-klein:q8");
    assert_eq!(loaded(), (json!([]), false.into()));
}

#[test]
fn a_full_queue_says_when_to_return_and_a_client_that_leaves_frees_its_place() {
    let run = server().set("--queue-size", "1");
    let Served { client, .. } = &Served::start(&run);
    for route in ["POST /api/generate", "POST /api/generate/stream"] {
        let running = client.begin(route, endless());
        client.wait_for_status(|status| status["current_generation"]["model"] == "demo");
        let mut waiting = client.begin(route, endless());
        client.wait_for_status(|status| status["queue_depth"] == 1);
        let refused = client.generate(&small(1));
        refused.assert_error(503, "QUEUE_FULL", "");
        assert!(refused.header("retry-after").is_some() && client.get("/health").status == 200);

        waiting.write_all(b"\r\n").unwrap();
        drop(waiting);
        client.wait_for_status(|status| status["queue_depth"] == 0 && status["busy"] == true);
        drop(running);
        let status = client.wait_for_status(|status| {
            status["busy"] == false || status["current_generation"]["elapsed_ms"].as_u64() > Some(15_000)
        });
        assert_eq!(status["busy"], false, "the render went on");
    }
    assert!(client.generate(&small(1)).image() == small_run(1).render().bytes);
}

#[test]
fn sigterm_and_sighup_finish_the_work_in_hand() {
    ["TERM", "HUP"].into_iter().for_each(assert_finishes_its_requests_on);
}

#[test]
fn under_nohup_a_hang_up_is_not_heard() {
    let run = server().after("trap '' HUP");
    let Served { process, client } = Served::start(&run);
    process.signal("HUP");
    assert!((0..3).all(|seed| client.generate(&small(seed)).status == 200));
}

#[test]
fn health_names_the_devices_and_says_whether_the_default_model_is_there() {
    for (run, name, is_installed) in [(server(), "demo", true), (server().unset("--model"), "flux2-klein:q8", false)] {
        let health = Served::start(&run).client.get("/health").json();
        assert!(health["devices"][0].as_str().unwrap().starts_with("CPU"), "{health}");
        assert_eq!(health["default_model"], json!({"name": name, "installed": is_installed}));
    }
}

fn assert_finishes_its_requests_on(signal: &str) {
    let run = server();
    let Served { process, client } = Served::start(&run);
    let running = client.begin("POST /api/generate/stream", endless());
    client.wait_for_status(|status| status["busy"] == true);
    let (_idle, waiting) = (client.connect(), client.begin("POST /api/generate", small(1).to_string()));
    client.wait_for_status(|status| status["queue_depth"] == 1);
    let mut process = process;
    process.signal(signal);
    process.wait_for(|outcome| outcome.stderr.contains("stopping"));
    drop(running);
    assert!(Reply::read(waiting).image() == small_run(1).render().bytes);
    assert!(process.finish().succeeded().stderr.contains(": cancelled"));
}

fn on_gpus(run: Run, cards: &str) -> Run {
    run.on_gpu(cards).set("--device-text-encoders", "cpu")
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn two_gpus_both_work_with_runs_bytes_and_each_keeps_its_model() {
    let run = on_gpus(server(), "sm_89,sm_89").set("--models-dir", tiny::path("models"));
    let Served { client, .. } = &Served::start(&run);
    let gpu_of =
        |model| client.generate(&with(small(1), json!({"model": model}))).header("x-mold-gpu").unwrap().to_owned();
    let gpus = ["demo", "flux2-klein:q8", "flux2-klein:q8", "demo"].map(gpu_of);
    assert!(gpus[0] != gpus[1] && gpus[1] == gpus[2] && gpus[3] == gpus[0], "{gpus:?}");

    let replies = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| client.generate(&small(1)))).map(|own| own.join().unwrap())
    });
    assert_eq!(BTreeSet::from_iter(replies.iter().map(|reply| reply.header("x-mold-gpu"))).len(), 2);
    let expected = on_gpus(small_run(1), "sm_89").render().bytes;
    assert!(replies.into_iter().all(|reply| reply.image() == expected));

    let used = |status: Value| {
        Vec::from_iter(status["gpus"].as_array().unwrap().iter().map(|gpu| gpu["vram_used_bytes"].as_u64()))
    };
    let before = used(client.wait_for_status(|status| status["busy"] == false));
    client.send("DELETE /api/models/unload", r#"{"gpu": 1}"#);
    let after = used(client.get("/api/status").json());
    assert!(after[0] == before[0] && after[1] < before[1], "{before:?} {after:?}");
    let load = |gpu| client.post("/api/models/load", &json!({"model": "demo", "gpu": gpu}));
    assert_eq!(load(1).text(), "loaded demo on GPU 1");
    load(2).assert_error(422, "VALIDATION_ERROR", "no GPU 2");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn what_cannot_fit_is_refused_at_once_and_what_one_card_lacks_goes_to_the_other() {
    let run = on_gpus(server(), "sm_86,sm_89").set("--max-vram", "30MB");
    let Served { client, .. } = &Served::start(&run);
    let huge = json!({"prompt": "a red circle", "width": 1328, "height": 1328});
    client.post("/api/generate/stream", &huge).assert_error(503, "INSUFFICIENT_MEMORY", "needs");
    for seed in 0..2 {
        assert_eq!(client.generate(&with(small(seed), json!({"precision": "fp8"}))).header("x-mold-gpu"), Some("1"));
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn after_a_fault_the_other_gpu_finishes_what_was_accepted_and_the_server_exits_with_1() {
    let run = on_gpus(server(), "sm_89,sm_89").env("SIMGPU_BREAK", "linear_int8:trap");
    let Served { process, client } = Served::start(&run);
    let accepted = client.begin("POST /api/generate", with(small(1), json!({"steps": 30})).to_string());
    client.wait_for_status(|status| status["busy"] == true);
    client.generate(&with(small(1), json!({"precision": "int8"}))).assert_error(500, "INFERENCE_ERROR", "CUDA");
    assert_eq!(Reply::read(accepted).status, 200);
    let outcome = process.finish();
    assert!(outcome.code() == Some(1) && outcome.stderr.contains("is lost"), "{outcome}");
}
