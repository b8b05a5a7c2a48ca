//! Requests of the shapes that Open WebUI, SillyTavern and mold send with their default settings.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::expand::{Chat, expanding, saying};
use crate::serve_openai::edit;
use crate::support::client::{Client, Reply, Served, endless, from_base64, server, small, small_run, with};
use crate::support::{Picture, drawing};
use crate::tiny;

fn parameters(file: &Value) -> Value {
    Picture::decode(from_base64(file)).parameters()
}

#[test]
fn open_webui_gets_the_default_model_by_any_of_openais_names() {
    let run = server().set("--steps", "1");
    let Served { client, .. } = &Served::start(&run);
    let request =
        json!({"model": "dall-e-2", "prompt": "a ring", "n": 1, "size": "512x512", "response_format": "b64_json"});
    let generate = |more| client.post("/v1/images/generations?api-version=1", &with(request.clone(), more)).json();
    let made = parameters(&generate(json!({}))["data"][0]["b64_json"]);
    assert_eq!(json!([made["model"], made["width"], made["height"]]), json!(["demo", 512, 512]));
    for model in ["dall-e-3", "gpt-image-1", "gpt-image-1.5"] {
        assert_eq!(
            parameters(&generate(json!({"model": model, "size": "32x16"}))["data"][0]["b64_json"])["model"],
            "demo"
        );
    }
    let picture = drawing::png(drawing::quarters(64, 64));
    for model in ["", "gpt-image-1"] {
        let reply =
            edit(client, &[("model", model.as_bytes()), ("response_format", b"b64_json"), ("image[]", &picture)]);
        assert_eq!(parameters(&reply.json()["data"][0]["b64_json"])["model"], "demo");
    }
}

#[test]
fn each_of_openais_sizes_is_queued() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let _running = client.begin("POST /api/generate", endless());
    client.wait_for_status(|status| status["busy"] == true);
    let sizes = ["256x256", "1024x1024", "1792x1024", "1024x1792", "1536x1024", "1024x1536", "auto"];
    let _waiting = sizes
        .map(|size| client.begin("POST /v1/images/generations", json!({"prompt": "a ring", "size": size}).to_string()));
    client.wait_for_status(|status| status["queue_depth"] == sizes.len());
}

#[test]
fn a_seed_of_minus_one_is_random_even_if_the_server_has_a_seed() {
    let run = server().set("--seed", "5");
    let Served { client, .. } = &Served::start(&run);
    let seed_of = |seed| client.post("/v1/images/generations", &with(small(1), seed)).json()["data"][0]["seed"].clone();
    let random = [(); 2].map(|()| seed_of(json!({"seed": -1})));
    assert!(random[0].is_u64() && random[0] != random[1] && seed_of(json!({"seed": null})) == 5, "{random:?}");
}

#[test]
fn sillytavern_connects_lists_and_draws_as_it_does_with_stable_diffusion_cpp() {
    let run = server().set("--models-dir", tiny::path("models"));
    let Served { client, .. } = &Served::start(&run);
    let ping = client.send("OPTIONS /v1/images/generations", "");
    assert_eq!((ping.status, ping.header("allow")), (204, Some("POST")));
    let model = client.get("/v1/models").json()["data"][0]["id"].clone();

    let settings = json!({
        "model": model, "negative_prompt": "lowres", "cfg_scale": 7, "batch_size": 1, "sampler_name": "DDIM",
        "scheduler": "normal", "clip_skip": 1,
    });
    let draw = |more| client.post("/sdapi/v1/txt2img", &with(with(small(3), settings.clone()), more));
    let answer = draw(json!({})).json();
    Picture::decode(from_base64(&answer["images"][0])).assert_same_pixels(&small_run(3).render());
    let info = answer["info"].as_str().unwrap();
    assert!(info.contains("cfg_scale 7 has no effect") && info.contains("always Euler"), "{info}");

    let four = draw(json!({"batch_size": 2, "n_iter": 2})).json();
    assert_eq!(parameters(&four["images"][3])["seed"], 6);
    draw(json!({"n_iter": 11})).assert_error(422, "VALIDATION_ERROR", "1 to 10");
    draw(json!({"enable_hr": true})).assert_error(422, "VALIDATION_ERROR", "enable_hr");
    let guided = draw(json!({"model": "flux2-klein-base:bf16"})).json();
    assert_eq!(parameters(&guided["images"][0])["guidance"], 7.0, "{guided}");
}

#[test]
fn options_lets_no_web_page_in() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    for (name, value) in [("Origin", "https://other.example"), ("Host", "other.example")] {
        let reply = client.with_header(name, value).send("OPTIONS /api/generate", "");
        assert_eq!((reply.status, reply.header("access-control-allow-origin")), (403, None));
    }
    assert_eq!(client.send("OPTIONS /absent", "").status, 404);
}

fn settled(client: &Client, batch: &Value) -> Vec<Value> {
    let (path, started) = (format!("/api/generation-batches/{}", batch["id"].as_str().unwrap()), Instant::now());
    loop {
        let children = client.get(&path).json()["children"].as_array().unwrap().clone();
        if children.iter().all(|child| child["state"] != "accepted" && child["state"] != "running") {
            return children;
        }
        assert!(started.elapsed() < Duration::from_secs(60), "{children:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn admit(client: &Client, name: &str, requests: &[Value]) -> Reply {
    client.post("/api/generation-batches", &json!({"client_batch_id": name, "requests": requests}))
}

#[test]
fn a_batch_of_molds_is_rendered_once_and_only_its_owner_can_find_its_images() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let batch = admit(client, "mine", &[small(1), small(2)]).json();
    assert_eq!(admit(client, "mine", &[small(3)]).json()["id"], batch["id"]);
    assert_eq!(client.get("/api/generation-batches/by-client/mine").json()["id"], batch["id"]);

    let children = settled(client, &batch);
    let name = children[1]["result"]["filename"].as_str().unwrap();
    assert!(client.get(&format!("/api/gallery/image/{name}")).image() == small_run(2).render().bytes);
    assert_eq!(
        client.get(&format!("/api/gallery?filename={name}")).json()[0]["metadata"]["job_id"],
        children[1]["job_id"]
    );
    client.get("/api/gallery").assert_error(422, "VALIDATION_ERROR", "no gallery");
    assert_eq!(client.get(&format!("/api/gallery/image/{}.png", children[1]["job_id"].as_str().unwrap())).status, 404);
    assert!(client.get("/metrics").text().contains("outcome=\"ok\",route=\"/api/generation-batches\"} 3"));
}

#[test]
fn the_queue_lists_jobs_with_no_prompt_and_each_can_be_cancelled() {
    let run = server().set("--queue-size", "2");
    let Served { client, .. } = &Served::start(&run);
    assert_eq!(client.get("/api/capabilities").json()["queue"]["heterogeneous_batch_max_outputs"], 2);
    let running = client.with_header("X-Request-Id", "slow").begin("POST /api/generate", endless());
    client.wait_for_status(|status| status["busy"] == true);
    admit(client, "faulty", &[small(1), with(small(1), json!({"steps": 0}))]).assert_error(
        422,
        "VALIDATION_ERROR",
        "steps",
    );
    admit(client, "large", &vec![small(1); 3]).assert_error(503, "QUEUE_FULL", "full");
    admit(client, "huge", &vec![small(1); 11]).assert_error(422, "VALIDATION_ERROR", "1 to 10");
    let batch = admit(client, "small", &[small(1), small(2)]).json();

    let (queue, job) = (client.get("/api/queue?limit=2"), batch["children"][0]["job_id"].as_str().unwrap());
    let entries = queue.json()["entries"].as_array().unwrap().clone();
    let rows = Vec::from_iter(entries.iter().map(|entry| json!([entry["id"], entry["state"], entry["position"]])));
    assert_eq!((rows.len(), &rows[0], &rows[1]), (3, &json!(["slow", "running", 0]), &json!([job, "queued", 1])));
    assert!(!queue.text().contains("circle") && client.get("/api/queue/slow/preview").json()["updated_at_ms"].is_u64());

    assert_eq!([job, "slow"].map(|id| client.send(&format!("DELETE /api/queue/{id}"), "").status), [204; 2]);
    Reply::read(running).assert_error(410, "CANCELLED", "cancelled");
    assert_eq!(Vec::from_iter(settled(client, &batch).iter().map(|child| &child["state"])), ["cancelled", "complete"]);
    client.get("/api/queue/slow").assert_error(404, "NOT_FOUND", "no such job");
}

#[test]
fn molds_client_has_a_prompt_expanded_once_for_its_whole_batch() {
    let chat = Chat::new(|_| saying("a green ring"));
    let run = expanding(server(), &chat).unset("--expand");
    let Served { client, .. } = &Served::start(&run);
    assert_eq!(client.get("/api/capabilities").json()["expand"]["configured"], true);
    let request = json!({"prompt": "a ring", "model_family": "flux2", "variations": 2, "task": "text-to-image"});
    let answer = client.post("/api/expand", &request).json();
    assert_eq!(answer, json!({"original": "a ring", "expanded": ["a green ring", "a green ring"]}));
    client.post("/api/expand", &with(request, json!({"style": "noir"}))).assert_error(422, "VALIDATION_ERROR", "style");
    assert_eq!(chat.asked().len(), 1);
}
