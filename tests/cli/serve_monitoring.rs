//! What an operator sees of a server: its metrics, its log, its readiness and its OpenAPI document.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::expand::{Chat, expanding, saying};
use crate::support::client::{Client, Reply, Served, base64, endless, server, small, with};
use crate::support::drawing;
use crate::support::server::Answer;

/// Each sample, by its name and labels.
fn samples(client: &Client) -> BTreeMap<String, f64> {
    let text = client.get("/metrics").text();
    let pairs = text.lines().filter_map(|line| line.strip_prefix("fluxcore_")?.rsplit_once(' '));
    pairs.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

fn requests(outcome: &str, route: &str) -> String {
    format!(r#"requests_total{{method="POST",outcome="{outcome}",route="{route}"}}"#)
}

fn lookups(samples: &BTreeMap<String, f64>, cache: &str) -> [f64; 2] {
    ["hit", "miss"].map(|result| samples[&format!(r#"cache_lookups_total{{cache="{cache}",result="{result}"}}"#)])
}

#[test]
fn metrics_count_outcomes_stages_and_cache_hits() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let picture = base64(&drawing::png(drawing::quarters(64, 64)));
    let edit = with(small(1), json!({"prompt": "a blue ring", "edit_images": [picture]}));
    for request in [&small(1), &edit, &edit] {
        client.generate(request).image();
    }
    client.post("/api/generate/stream", &small(2));
    client.generate(&with(small(1), json!({"steps": 0})));

    let all = samples(client);
    assert_eq!(["ok", "refused", "failed"].map(|outcome| all[&requests(outcome, "/api/generate")]), [3., 1., 0.]);
    assert_eq!(["ok", "cancelled"].map(|outcome| all[&requests(outcome, "/api/generate/stream")]), [1., 0.]);
    assert_eq!(["model", "prompt", "picture"].map(|cache| lookups(&all, cache)), [[3., 1.], [2., 2.], [1., 1.]]);
    let stage = |name| all[&format!(r#"stage_duration_seconds_count{{stage="{name}"}}"#)];
    assert_eq!([stage("encode"), stage("denoise"), all["queue_wait_seconds_count"]], [2., 4., 4.]);
    assert_eq!([all[r#"images_total{model="demo"}"#], all[r#"model_loaded{device="cpu",model="demo"}"#]], [4., 1.]);

    client.send("DELETE /api/models/unload", "");
    assert!(!samples(client).keys().any(|series| series.starts_with("model_loaded")));
}

#[test]
fn metrics_show_the_queue_and_no_text_that_a_client_made_up() {
    let run = server().set("--queue-size", "1").set("--api-key", "key");
    let Served { client: stranger, .. } = &Served::start(&run);
    let client = &stranger.with_header("Authorization", "Bearer key");
    assert_eq!(stranger.get("/metrics").status, 401);
    let _running = client.begin("POST /api/generate", endless());
    client.wait_for_status(|status| status["busy"] == true);
    let waiting = client.begin("POST /api/generate/stream", endless());
    client.wait_for_status(|status| status["queue_depth"] == 1);
    client.generate(&small(1));
    let all = samples(client);
    assert_eq!(
        [all["queue_depth"], all[r#"device_busy{device="cpu"}"#], all[&requests("busy", "/api/generate")]],
        [1.; 3]
    );

    drop(waiting);
    client.wait_for_status(|status| status["queue_depth"] == 0);
    ["GET /madeup", "MADEUP /health", "GET /v1/models/madeup"].iter().for_each(|route| drop(client.send(route, "")));
    client.generate(&with(small(1), json!({"model": "madeup"})));
    assert_eq!(samples(client)[&requests("cancelled", "/api/generate/stream")], 1.);
    assert!(!client.get("/metrics").text().to_lowercase().contains("madeup"));
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn every_gpu_is_preloaded_and_has_its_vram_in_the_metrics() {
    let run = server().on_gpu("sm_89,sm_89").set("--device-text-encoders", "cpu").set("--queue-size", "1");
    let run = run.switch("--preload");
    let Served { mut process, client } = Served::start(&run);
    process.wait_for(|outcome| outcome.stderr.contains("ready: demo"));
    let (all, status) = (samples(&client), client.get("/api/status").json());
    for gpu in 0..2 {
        assert_eq!(all[&format!(r#"model_loaded{{device="cuda:{gpu}",model="demo"}}"#)], 1.);
        let [used, size] = ["used", "size"].map(|name| all[&format!(r#"vram_{name}_bytes{{device="cuda:{gpu}"}}"#)]);
        assert!(0. < used && used < size && Some(size) == status["gpus"][gpu]["vram_total_bytes"].as_f64());
    }
}

fn log_of(Served { process, .. }: Served) -> String {
    process.signal("TERM");
    process.finish().succeeded().stderr.clone()
}

#[test]
fn a_request_has_one_line_with_its_time_model_seed_and_wait() {
    let logs = ["json", "text"].map(|format| {
        let run = server().set("--log-format", format);
        let served = Served::start(&run);
        served.client.with_header("X-Request-Id", "first").post("/api/generate/stream", &small(u64::MAX));
        served.client.with_header("X-Request-Id", "second").generate(&with(small(1), json!({"model": "flux-dev"})));
        served.client.get("/api/status");
        log_of(served)
    });
    let lines = Vec::from_iter(logs[0].lines().map(|line| serde_json::from_str::<Value>(line).expect(line)));
    assert!(lines.iter().all(|line| humantime::parse_rfc3339(line["time"].as_str().unwrap()).is_ok()));
    let [first, second] = Vec::from_iter(lines.iter().filter(|line| line["id"].is_string()))[..] else {
        panic!("expected two requests\n{}", logs[0])
    };
    let facts = |line: &Value, names: [&str; 4]| Value::from_iter(names.map(|name| line[name].clone()));
    assert_eq!(facts(first, ["id", "outcome", "model", "seed"]), json!(["first", "ok", "demo", u64::MAX]));
    assert!(first["wait_seconds"].as_f64().unwrap() <= first["duration_seconds"].as_f64().unwrap());
    assert_eq!(
        facts(second, ["id", "outcome", "status", "code"]),
        json!(["second", "refused", 404, "MODEL_NOT_FOUND"])
    );

    let (time, line) = logs[1].lines().find_map(|line| line.split_once(" first ")).unwrap();
    assert!(humantime::parse_rfc3339(time).is_ok() && line.contains("model demo, seed 18446744073709551615, waited"));
}

#[test]
fn the_log_holds_no_prompt_even_where_an_error_quotes_it() {
    let chat = Chat::new(|request| match request.repeat {
        0 => saying("a ring <lora:zebra:1>"),
        _ => {
            let mut refusal = Answer::new(400);
            refusal.body = b"I will not describe a zebra".into();
            refusal
        }
    });
    let run = expanding(server(), &chat).unset("--expand").switch("--verbose");
    let served = Served::start(&run);
    for (fields, status) in [
        (json!({"prompt": "a zebra"}), 200),
        (json!({"prompt": "a <lora:zebra:1>"}), 422),
        (json!({"a zebra": 1}), 422),
        (json!({"steps": "a zebra"}), 422),
        (json!({"model": "a zebra"}), 400),
        (json!({"prompt": "a zebra", "expand": true}), 502),
        (json!({"prompt": "a zebra", "expand": true}), 502),
    ] {
        assert_eq!(served.client.generate(&with(small(1), fields)).status, status);
    }
    let log = log_of(served);
    assert!(!log.contains("zebra") && log.contains("VALIDATION_ERROR") && log.contains("answers 400"), "{log}");
}

#[test]
fn a_preloading_server_is_ready_only_once_its_model_is_loaded() {
    let run = server().switch("--preload");
    let Served { client, .. } = &Served::start(&run);
    let started = Instant::now();
    while let health @ Reply { status: 503, .. } = client.get("/health") {
        assert!(health.json()["status"] == "loading" && started.elapsed() < Duration::from_secs(60));
    }
    let all = samples(client);
    assert_eq!([all["ready"], all[r#"stage_duration_seconds_count{stage="prepare"}"#]], [1., 1.]);
    client.generate(&small(1)).image();
    assert_eq!(lookups(&samples(client), "model"), [1., 0.]);

    server().switch("--preload").unset("--model").assert_refused(&["--preload", "fluxcore pull flux2-klein:q8"]);
}

fn references<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    found.extend(value["$ref"].as_str());
    let inner =
        value.as_object().into_iter().flat_map(|all| all.values()).chain(value.as_array().into_iter().flatten());
    inner.for_each(|value| references(value, found));
}

#[test]
fn the_openapi_document_is_whole_and_the_server_has_its_routes_and_fields() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let (document, mut found) = (client.get("/openapi.json").json(), Vec::new());
    references(&document, &mut found);
    assert!(found.len() > 30 && found.iter().all(|place| document.pointer(&place[1..]).is_some()), "{found:?}");

    let manual = include_str!("../../docs/reference/http-api.md");
    for (path, operations) in document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let reply = client.send(&format!("{method} {}", path.replace(['{', '}'], "")), "");
            assert!(reply.status != 405 && !reply.text().contains("no such route"), "{method} {path}");
            assert!(manual.contains(&format!("`{method} {path}`")), "the manual lacks {method} {path}");
        }
    }
    assert!(document["paths"]["/api/run"]["post"]["requestBody"].is_object());

    for (name, field) in document["components"]["schemas"]["RenderRequest"]["properties"].as_object().unwrap() {
        let is = |kind: &str| field["type"] == kind;
        let typical = [("boolean", json!(false)), ("integer", json!(1)), ("number", json!(0.5))];
        let typical = typical.into_iter().find(|(kind, _)| is(kind)).map(|(_, value)| value);
        let value = field["enum"].get(0).cloned().or(typical).unwrap_or_default();
        // Fields are parsed before the model is looked for.
        let reply = client.generate(&with(json!({name: value}), json!({"model": "absent"})));
        reply.assert_error(400, "UNKNOWN_MODEL", "absent");
    }
}
