//! `run --host`, `ps` and `unload`, against our own server.

use std::fs;
use std::net::TcpListener;

use serde_json::json;

use crate::support::client::{Served, server, small, small_run};
use crate::support::drawing::{noise, quarters};
use crate::support::server::{Answer, Server};
use crate::support::{Picture, Run};
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::dialect::KOHYA;
use crate::tiny::{self, KLEIN_4B};

fn klein_server() -> Run {
    server().set("--model", tiny::path("klein-4b"))
}

fn on(served: &Served, run: Run) -> Run {
    run.set("--host", served.client.address())
}

#[track_caller]
fn assert_as_local(served: &Served, run: Run) {
    let local = run.render();
    let (remote, outcome) = on(served, run).render_with_outcome();
    assert!(outcome.stderr.contains("rendering on http://") && outcome.stderr.contains("s a step"), "{outcome}");
    assert_eq!(remote.latin1_text, local.latin1_text);
    assert!(remote.bytes == local.bytes);
}

fn lora(kind: Kind) -> Vec<u8> {
    Adapter::new(&KLEIN_4B.transformer.bfl(), kind, KOHYA).file()
}

#[test]
fn a_render_and_an_edit_have_the_bytes_of_a_local_run_whatever_the_servers_defaults() {
    let run =
        klein_server().set("--steps", "3").set("--precision", "int8").set("--format", "jpeg").switch("--no-metadata");
    let served = Served::start(&run);
    assert_as_local(&served, Run::quick().unset("--steps").words(&[r"a fox\nin C:\\snow, 雪"]));
    assert_as_local(&served, Run::quick().set("--output", "out.jpg").switch("--no-metadata").set("--shift", "2.1"));
    assert_as_local(&served, Run::quick().unset("--steps").set("--sigmas", "1,0.3").set("--precision", "fp8"));
    let source = || Run::quick().picture("--image", "été; 1%.png", noise(80, 48)).set("--strength", "0.75");
    assert_as_local(&served, source().set("--steps", "2"));
    assert_as_local(&served, source().picture("--mask", "mask.png", quarters(80, 48)).set("--mask-marks", "white"));
    let references = Run::quick().picture("--reference", "a.png", noise(64, 64));
    assert_as_local(&served, references.picture("--reference", "b.png", quarters(64, 64)));
}

#[test]
fn controls_and_redux_pictures_go_to_the_server_with_their_settings() {
    let models = tiny::path(tiny::family::MODELS);
    let run = server().set("--models-dir", &models);
    let steered = small_run(1).model("flux-dev:bf16").set("--models-dir", &models);
    let steered = steered.picture("--control", "map.png", quarters(64, 64)).set("--control-preprocess", "canny");
    let steered = steered.set("--control-model", "flux-controlnet:pro2").set("--control-scale", "0.7");
    assert_as_local(
        &Served::start(&run),
        steered.picture("--redux", "a.png", noise(64, 64)).set("--redux-scale", "0.3"),
    );
}

#[test]
fn a_lora_is_used_only_if_the_servers_folder_has_that_very_file() {
    let run = klein_server();
    let folder = run.input("loras/styles/ink.safetensors", lora(Kind::Lora)).ancestors().nth(2).unwrap().to_owned();
    let run = run.set("--lora-dir", folder);
    let served = Served::start(&run);
    let with = |name, kind| Run::quick().file("--lora", name, lora(kind)).set("--lora-scale", "0.8");
    assert_as_local(&served, with("mine/styles/ink.safetensors", Kind::Lora));
    let by_name = on(&served, Run::quick().set("--lora", "styles/ink").set("--lora-scale", "0.8"));
    assert!(by_name.render().bytes == with("ink.safetensors", Kind::Lora).render().bytes);
    for (name, kind) in [("styles/ink.safetensors", Kind::Loha), ("oil.safetensors", Kind::Lora)] {
        on(&served, with(name, kind)).assert_refused(&["--lora", "--lora-dir", "--local"]);
    }
}

#[test]
fn a_batch_is_numbered_and_a_run_that_names_no_model_gets_the_servers() {
    let run = server();
    let served = Served::start(&run);
    let batch = on(&served, small_run(5).no_model().set("--batch", "2"));
    assert_eq!(batch.run().succeeded().paths(), ["out-0.png", "out-1.png"]);
    assert!(Picture::open(&batch.work("out-1.png")).bytes == small_run(6).render().bytes);
    batch.assert_refused(&["out-0.png", "already exists"]);
}

#[test]
fn a_flag_that_the_server_cannot_honour_is_refused_by_its_name() {
    let run = klein_server().set("--attn", "int8");
    let served = Served::start(&run);
    let remote = || on(&served, Run::quick());
    assert_as_local(&served, Run::quick().set("--attn", "int8"));
    for (flag, value) in [("--device", "cuda"), ("--max-vram", "8GB"), ("--attn", "flash"), ("--models-dir", "/")] {
        remote().set(flag, value).assert_refused(&[flag, "--local"]);
    }
    remote().switch("--offload").assert_refused(&["--offload"]);
    remote().set("--transformer", tiny::path("files/transformer-bf16.safetensors")).assert_refused(&["--transformer"]);
    remote().set("--vae", "absent.safetensors").assert_refused(&["--vae", "no such file"]);
    remote().switch("--expand").assert_refused(&["--expand", "server", "--no-expand"]);
    // A variable that leaves the picture alone is there for local renders.
    remote().env("MOLD_OFFLOAD", "1").render();
    remote().env("MOLD_QWEN3_VARIANT", "q8").assert_refused(&["--qwen3-variant", "variable"]);

    assert!(remote().model("klein-4b").render().bytes == remote().render().bytes);
    let other = remote();
    let folder = other.copy_of("klein-4b");
    let other = other.model(&folder);
    other.render();
    fs::write(folder.join("scheduler/scheduler_config.json"), "{}").unwrap();
    other.assert_refused(&["--model", "--local"]);
}

#[test]
fn the_servers_refusals_and_warnings_name_flags_and_give_a_local_runs_exit_code() {
    let run = server();
    let served = Served::start(&run);
    on(&served, small_run(1)).set("--strength", "0.5").assert_refused(&["--strength", "--image"]);
    on(&served, small_run(1)).set("--guidance", "nan").assert_refused(&["--guidance"]);
    on(&served, small_run(1)).model("flux-dev:q8").assert_refused(&["fluxcore pull flux-dev:q8"]);
    on(&served, small_run(1)).set("--negative-prompt", "blue").run().succeeded().assert_warns(&["--negative-prompt"]);
}

#[test]
fn the_key_comes_from_a_flag_or_from_the_servers_own_variable() {
    let run = server().set("--api-key", "first,second");
    let served = Served::start(&run);
    let remote = || small_run(1).env("MOLD_HOST", format!("http://{}/", served.client.address()));
    remote().assert_refused(&["--api-key"]);
    remote().set("--api-key", "third").assert_refused(&["--api-key"]);
    remote().set("--api-key", "second").render();
    remote().env("MOLD_API_KEY", "first,second").render();
    assert!(!remote().switch("--local").render_with_outcome().1.stderr.contains("rendering on"));
    on(&served, small_run(1)).env("FLUXCORE_LOCAL", "1").assert_refused(&["--api-key"]);
}

#[test]
fn a_host_that_is_not_there_or_not_ours_is_an_error_and_never_a_local_render() {
    let closed = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    small_run(1).env("MOLD_HOST", &closed).assert_fails(&["cannot reach", &closed, "--local"]);
    Run::of(&["ps"]).set("--host", &closed).assert_fails(&["cannot reach"]);
    small_run(1).set("--host", "ftp://localhost").assert_refused(&["--host"]);

    let molds = Server::start(
        None,
        |request| if request.path == "/api/status" { Answer::whole("{}") } else { Answer::new(404) },
    );
    small_run(1).set("--host", &molds.url).assert_fails(&["mold's server", "--local"]);
    for (stream, words) in [("data: {\"queued\": 0}\n\n", "broke off"), ("data: \"done\"\n\n", "too few")] {
        let cut =
            Server::start(None, move |request| Answer::whole(if request.method == "GET" { "{}" } else { stream }));
        small_run(1).set("--host", &cut.url).assert_fails(&[words]);
    }
}

#[test]
fn ctrl_c_stops_the_servers_render_and_leaves_no_file() {
    let run = server();
    let served = Served::start(&run);
    let remote = on(&served, small_run(1).set("--width", "1024").set("--height", "1024").set("--steps", "100"));
    let running = remote.start();
    served.client.wait_for_status(|status| status["busy"] == true);
    assert!(on(&served, Run::of(&["ps"])).run().succeeded().paths()[2].starts_with("rendering  demo, for"));
    running.press_ctrl_c();
    assert_eq!((running.finish().code(), remote.written()), (Some(130), vec![]));
    served.client.wait_for_status(|status| status["busy"] == false);
}

#[test]
fn ps_shows_what_is_loaded_until_unload_frees_it() {
    let run = server();
    let served = Served::start(&run);
    served.client.generate(&small(1)).image();
    let lines = |command| on(&served, Run::of(command)).run().succeeded().paths().join("\n");
    assert!(lines(&["ps"]).contains("loaded     demo\nrendering  none\nwaiting    0"));
    assert_eq!(lines(&["unload", "--gpu", "3"]), "no model was loaded");
    assert_eq!(lines(&["unload", "demo"]), "unloaded demo");
    assert_eq!(on(&served, Run::of(&["ps"])).json()["models_loaded"], json!([]));
}
