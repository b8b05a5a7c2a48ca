//! `--expand`, against a mock of an OpenAI-compatible chat endpoint.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fluxcore::{DeviceChoice, Engine, ErrorKind, Options};
use image::RgbaImage;
use serde_json::{Value, json};

use crate::batch::{batch, finished, json_lines, manifest};
use crate::serve_openai::edit;
use crate::support::client::{Reply, Served, from_base64, server, small, small_run, with};
use crate::support::server::{Answer, Gate, Request, Server};
use crate::support::{Picture, Run, drawing};

const CAPTION: &str = "a green ring on a blue background";
const KEY: &str = "sk-of-the-endpoint";

pub struct Chat(Server);

impl Chat {
    pub fn new(answer: impl Fn(&Request) -> Answer + Send + Sync + 'static) -> Self {
        Self(Server::start(None, answer))
    }

    fn willing() -> Self {
        Self::new(|_| saying(&format!("<think>A ring?</think>\n{CAPTION}")))
    }

    /// The body of each request so far.
    pub fn asked(&self) -> Vec<Value> {
        self.0.requests().iter().map(body).collect()
    }
}

fn body(request: &Request) -> Value {
    serde_json::from_slice(&request.body).unwrap()
}

fn ending(content: &str, reason: &str) -> Answer {
    Answer::whole(json!({"choices": [{"message": {"content": content}, "finish_reason": reason}]}).to_string())
}

pub fn saying(content: &str) -> Answer {
    ending(content, "stop")
}

fn refusing(status: u16, message: &str) -> Answer {
    let mut answer = Answer::new(status);
    answer.body = json!({"error": {"message": message}}).to_string().into();
    answer
}

pub fn expanding(run: Run, chat: &Chat) -> Run {
    run.switch("--expand").set("--expand-url", &chat.0.url)
}

fn both_prompts(parameters: &Value) -> [Option<&str>; 2] {
    [parameters["original_prompt"].as_str(), parameters["prompt"].as_str()]
}

#[test]
fn the_model_reads_the_answer_and_the_image_records_both_prompts() {
    let chat = Chat::willing();
    let run = expanding(small_run(1), &chat).set("--expand-model", "tiny").env("FLUXCORE_EXPAND_KEY", KEY);
    // The endpoint is on loopback, so the proxy is passed by.
    let proxy = Chat::willing();
    let (picture, outcome) = run.env("HF_TOKEN", "hf_token").env("http_proxy", &proxy.0.url).render_with_outcome();
    assert_eq!(both_prompts(&picture.parameters()), [Some("a red circle"), Some(CAPTION)]);
    picture.assert_same_pixels(&small_run(1).words(&[CAPTION]).render());
    assert!(!outcome.stderr.contains(KEY) && !picture.parameters().to_string().contains(KEY));

    let ([request], []) = (&chat.0.requests()[..], &proxy.asked()[..]) else { panic!("expected one request") };
    assert_eq!((&*request.method, &*request.path), ("POST", "/v1/chat/completions"));
    assert_eq!(request.header("authorization").unwrap(), format!("Bearer {KEY}"));
    assert!(!format!("{:?}", request.headers).contains("hf_token"));
    let asked = body(request);
    assert_eq!([&asked["model"], &asked["temperature"]], [&json!("tiny"), &json!(0)]);
    assert_eq!(asked["messages"][1], json!({"role": "user", "content": "a red circle"}));
    assert!(asked["messages"][0]["content"].as_str().unwrap().contains("170 words"));
}

#[test]
fn the_images_of_one_run_share_an_answer_and_without_metadata_hold_neither_prompt() {
    let chat = Chat::willing();
    let run = expanding(small_run(1), &chat).set("--batch", "2").switch("--no-metadata");
    for path in run.run().succeeded().paths() {
        let picture = Picture::open(&run.work(path));
        assert!(picture.latin1_text.is_empty() && picture.utf8_text.is_empty());
    }
    assert_eq!(chat.asked().len(), 1);
}

#[test]
fn nothing_is_sent_without_an_endpoint_the_switch_and_a_sound_request() {
    let chat = Chat::willing();
    small_run(1).switch("--expand").assert_refused(&["--expand needs", "--expand-url"]);
    small_run(1).env("MOLD_EXPAND", "1").env("MOLD_EXPAND_BACKEND", "local").assert_refused(&["--no-expand"]);
    batch("jobs.jsonl", r#"{"prompt": "a ring", "expand": true}"#).assert_refused(&["line 1", "--expand-url"]);
    expanding(small_run(1), &chat).set("--steps", "0").assert_refused(&["--steps"]);
    expanding(small_run(1), &chat).set("--expand-system", "absent.txt").assert_refused(&["absent.txt"]);
    expanding(small_run(1), &chat).set("--expand-url", "localhost").assert_refused(&["--expand-url"]);
    expanding(small_run(1), &chat).unset("--expand").render();
    expanding(small_run(1), &chat).unset("--expand").env("MOLD_EXPAND", "1").switch("--no-expand").render();
    assert!(chat.asked().is_empty());
}

#[test]
fn molds_variables_are_followed_or_warned_of_and_help_shows_no_key() {
    let chat = Chat::willing();
    let run = small_run(1).env("MOLD_EXPAND", "1").env("MOLD_EXPAND_BACKEND", &chat.0.url);
    let outcome = run.env("MOLD_EXPAND_MODEL", "tiny").env("MOLD_EXPAND_TEMPERATURE", "1").run();
    outcome.succeeded().assert_warns(&["MOLD_EXPAND_TEMPERATURE"]);
    assert_eq!(chat.asked()[0]["model"], "tiny");
    let help = Run::of(&["run", "--help"]).env("FLUXCORE_EXPAND_KEY", KEY).run();
    assert!(help.paths().iter().any(|line| line.contains("--expand-key")) && !help.paths().concat().contains(KEY));
}

#[test]
fn an_edit_sends_its_references_first_over_white_with_the_system_prompt_for_edits() {
    let chat = Chat::willing();
    let run = expanding(small_run(1), &chat).file("--expand-system", "s.json", r#"{"t2i": "Draw.", "i2i": "Edit."}"#);
    let run = run.picture("--reference", "a.png", RgbaImage::new(100, 70));
    run.picture("--reference", "b.png", drawing::quarters(64, 64)).render();
    expanding(small_run(1), &chat).file("--expand-system", "s.txt", "Be brief.\n").render();

    let [edit, plain] = &chat.asked()[..] else { panic!("expected two requests") };
    assert_eq!([&edit["messages"][0]["content"], &plain["messages"][0]["content"]], ["Edit.", "Be brief."]);
    assert_eq!([edit["presence_penalty"].as_f64(), plain["presence_penalty"].as_f64()], [None, Some(1.5)]);
    let parts = &edit["messages"][1]["content"];
    let [first, second] = [0, 1].map(|index| {
        let data = parts[index]["image_url"]["url"].as_str().unwrap().strip_prefix("data:image/jpeg;base64,").unwrap();
        image::load_from_memory(&from_base64(&data.into())).unwrap().into_rgb8()
    });
    assert_eq!([first.dimensions(), second.dimensions()], [(96, 64), (64, 64)]);
    assert!(first.iter().all(|&level| level > 250) && parts[2]["text"].as_str().unwrap().contains("a red circle"));
}

#[test]
fn an_answer_of_no_use_fails_the_request_and_says_why() {
    type Case = (fn() -> Answer, &'static [&'static str]);
    let cases: [Case; 10] = [
        (|| refusing(401, &format!("{KEY} is wrong")), &["401", "(hidden) is wrong", "--expand-key"]),
        (|| refusing(500, "out of memory"), &["500", "out of memory"]),
        (|| saying(" \n"), &["empty"]),
        (|| ending("a green", "length"), &["cut", "1024 tokens"]),
        (|| ending("", "content_filter"), &["declined"]),
        (|| saying(&"ring ".repeat(20_000)), &["longer than", "77000"]),
        (|| saying(&"ring ".repeat(300_000)), &["longer than"]),
        (|| saying("a ring <lora:x:1>"), &["the expanded prompt", "<lora:x:1>"]),
        (|| Answer::whole("<html>"), &["not with a chat completion", "--expand-url"]),
        (|| saying(CAPTION).dropped_after(9), &["broke off"]),
    ];
    for (answer, words) in cases {
        let chat = Chat::new(move |_| answer());
        expanding(small_run(1), &chat).set("--expand-key", KEY).assert_fails(words);
        assert_eq!(chat.asked().len(), 1);
    }
}

#[test]
fn a_redirect_is_not_followed() {
    let other = Chat::willing();
    let location = other.0.url.clone();
    let chat = Chat::new(move |_| Answer::new(307).header("location", &location));
    expanding(small_run(1), &chat).set("--expand-key", KEY).assert_fails(&["307", "--expand-url"]);
    assert!(other.0.requests().is_empty());
}

#[test]
fn a_setting_that_the_endpoint_refuses_by_name_is_left_out() {
    let chat = Chat::new(|request| match body(request) {
        asked if asked["chat_template_kwargs"].is_object() => refusing(400, "Unknown: 'chat_template_kwargs'"),
        asked if asked["max_completion_tokens"] != 1024 => refusing(400, "Use 'max_completion_tokens' instead"),
        _ => saying(CAPTION),
    });
    assert_eq!(expanding(small_run(1), &chat).render().text("mold:prompt"), CAPTION);
    let stubborn = Chat::new(|_| refusing(400, "temperature"));
    expanding(small_run(1), &stubborn).assert_fails(&["400"]);
    assert_eq!([chat.asked().len(), stubborn.asked().len()], [3, 2]);
}

#[test]
fn a_batch_asks_once_for_each_job_and_never_to_check_or_to_resume() {
    let chat = Chat::willing();
    let plain = json!({"prompt": "a red cross", "expand": false});
    let jobs = json_lines([json!({"prompt": "a red circle", "batch_size": 3}), plain]);
    let run = expanding(batch("jobs.jsonl", &jobs), &chat).switch("--check");
    run.run().succeeded();
    assert!(chat.asked().is_empty());
    let run = run.unset("--check");
    assert!(finished(&run) == finished(&run));
    assert_eq!(chat.asked().len(), 1);

    let without = batch("jobs.jsonl", &jobs);
    finished(&without);
    let (rows, usual) = (manifest(&run), manifest(&without));
    for (row, usual) in rows.iter().zip(&usual).take(3) {
        assert_eq!(both_prompts(&row["parameters"]), [Some("a red circle"), Some(CAPTION)]);
        assert!(row["seed"] == usual["seed"] && row["prompt"] == "a red circle" && row["file"] != usual["file"]);
        assert!(row["file"].as_str().unwrap().starts_with("a-red-circle-"));
    }
    assert_eq!(rows[3], usual[3]);
}

#[test]
fn a_batch_asks_for_several_jobs_at_once_and_a_failure_costs_only_its_own() {
    let (gate, arrived) = (Gate::default(), AtomicUsize::new(0));
    let chat = Chat::new(move |request| {
        if arrived.fetch_add(1, Ordering::SeqCst) == 3 {
            gate.open();
        }
        saying(if body(request)["messages"][1]["content"] == "a cross" { "" } else { CAPTION }).held_after(0, &gate)
    });
    let run =
        expanding(batch("jobs.txt", "a ring\na cross\na circle\na square\n"), &chat).set("--expand-timeout", "20");
    assert_eq!(run.run().code(), Some(1));
    let rows = manifest(&run);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["status"])), ["done", "failed", "done", "done"]);
    assert!(rows[1]["error"].as_str().unwrap().contains("empty"));
}

#[test]
fn both_apis_expand_on_request_and_a_client_chooses_nothing_else() {
    let chat = Chat::willing();
    let run = expanding(server(), &chat).unset("--expand");
    let Served { client, .. } = &Served::start(&run);
    client.generate(&small(1)).image();
    for field in ["expand_url", "expand_model", "expand_key", "expand_system"] {
        let reply = client.generate(&with(small(1), json!({"expand": true, field: "x"})));
        reply.assert_error(422, "VALIDATION_ERROR", field);
    }
    assert_eq!(client.generate(&with(small(1), json!({"expand": true, "steps": 0}))).status, 422);
    assert!(chat.asked().is_empty());

    let request = with(small(1), json!({"expand": true}));
    let picture = Picture::decode(client.generate(&request).image());
    assert_eq!(both_prompts(&picture.parameters()), [Some("a red circle"), Some(CAPTION)]);
    let data = &client.post("/v1/images/generations", &with(request, json!({"n": 2}))).json()["data"];
    assert!(from_base64(&data[0]["b64_json"]) == picture.bytes && data[1]["revised_prompt"] == CAPTION);
    let edited = edit(client, &[("image", &drawing::png(drawing::quarters(64, 64))), ("expand", b"true")]);
    assert_eq!(edited.json()["data"][0]["revised_prompt"], CAPTION);
    let [_, _, asked] = &chat.asked()[..] else { panic!("expected three requests") };
    assert_eq!(asked["messages"][1]["content"][0]["type"], "image_url");
}

#[test]
fn a_server_answers_502_or_504_and_goes_on_serving_while_it_waits() {
    let chat = Chat::new(|request| match request.repeat {
        0 => refusing(500, "a private detail"),
        _ => saying(CAPTION).held_after(0, &Gate::default()),
    });
    let run = expanding(server(), &chat).set("--expand-timeout", "2").set("--queue-size", "1");
    let Served { client, .. } = &Served::start(&run);
    assert_eq!(client.post("/api/models/load", &json!({"model": "demo"})).status, 200);
    let failed = client.generate(&small(1));
    failed.assert_error(502, "EXPANSION_FAILED", "500");
    assert!(!failed.text().contains("private") && !failed.text().contains("127.0.0.1"), "{}", failed.text());

    let (waiting, started) = (client.begin("POST /api/generate", small(1).to_string()), Instant::now());
    while chat.asked().len() < 2 {
        assert!(started.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(5));
    }
    client.generate(&small(1)).assert_error(503, "QUEUE_FULL", "full");
    client.generate(&with(small(1), json!({"expand": false}))).image();
    Reply::read(waiting).assert_error(504, "EXPANSION_TIMEOUT", "timed out after 2 s");
}

#[test]
fn in_rust_prepare_asks_nothing_and_render_asks_once() {
    let chat = Chat::new(|request| match request.repeat {
        0 | 1 => saying(CAPTION),
        _ => saying(CAPTION).held_after(0, &Gate::default()),
    });
    let (mut options, mut request) = (Options::default(), fluxcore::Request::new("demo", "a red circle"));
    (options.device, options.cache_dir, options.expand.url) = (DeviceChoice::Cpu, None, Some(chat.0.url.clone()));
    (request.width, request.height, request.steps, request.expand) = (Some(16), Some(16), Some(1), true);
    let engine = Engine::new(options.clone());
    let refusal = engine.prepare(&request).unwrap().start(|_| ControlFlow::Continue(())).err().unwrap();
    assert!(refusal.to_string().contains("Engine::expand") && chat.asked().is_empty());

    for request in [&request, &engine.expand(&request).unwrap()] {
        let parameters = serde_json::to_value(engine.render(request).unwrap()[0].parameters()).unwrap();
        assert_eq!(both_prompts(&parameters), [Some("a red circle"), Some(CAPTION)]);
    }
    assert_eq!(chat.asked().len(), 2);
    options.expand.timeout = Duration::from_millis(100);
    let error = Engine::new(options).render(&request).unwrap_err();
    assert!(error.kind() == ErrorKind::ExpansionTimeout && error.to_string().contains("--expand-timeout"), "{error}");
}
