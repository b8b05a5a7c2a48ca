//! OpenAI's API.

use image::{Rgb, RgbImage, Rgba, RgbaImage};
use serde_json::json;

use crate::support::client::{Client, Reply, Served, from_base64, server, small_run, with};
use crate::support::drawing;

#[test]
fn generations_have_runs_bytes_and_errors_have_openais_shape() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let request = json!({"prompt": "a red circle", "size": "32x16", "steps": 1, "seed": 5, "quality": "hd"});
    let generate = |more| client.post("/v1/images/generations", &with(request.clone(), more));
    let data = &generate(json!({"n": 2})).json()["data"];
    assert!(
        from_base64(&data[1]["b64_json"]) == small_run(6).render().bytes && data[1]["seed"] == 6 && data[2].is_null()
    );
    let url = format!("data:image/png;base64,{}", data[0]["b64_json"].as_str().unwrap());
    assert_eq!(generate(json!({"response_format": "url"})).json()["data"][0]["url"], url);

    for (more, status, words) in [
        (json!({"n": 11}), 400, "1 to 10"),
        (json!({"size": "large"}), 400, "1024x768"),
        (json!({"background": "transparent"}), 400, "transparent"),
        (json!({"stream": true}), 400, "stream"),
        (json!({"model": "imagen-3"}), 404, "imagen-3"),
    ] {
        let reply = generate(more);
        let error = &reply.json()["error"];
        assert!(reply.status == status && error["message"].as_str().unwrap().contains(words), "{error}");
        assert_eq!(error["type"], "invalid_request_error");
    }
    assert_eq!(client.get("/v1/models").json()["data"], json!([client.get("/v1/models/demo").json()]));
}

pub fn edit(client: &Client, files: &[(&str, &[u8])]) -> Reply {
    let texts = [("prompt", "a red circle"), ("size", "32x16"), ("steps", "1"), ("seed", "1")];
    let mut body = Vec::new();
    for (name, bytes) in texts.iter().map(|(name, text)| (*name, text.as_bytes())).chain(files.iter().copied()) {
        let file = if name == "mask" { "m.png" } else { "a.png" };
        let file = if bytes.starts_with(b"\x89PNG") { format!("; filename=\"{file}\"") } else { String::new() };
        body.extend(format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"{file}\r\n\r\n").bytes());
        body.extend([bytes, b"\r\n"].concat());
    }
    body.extend(b"--cut--\r\n");
    client.with_header("Content-Type", "multipart/form-data; boundary=cut").send("POST /v1/images/edits", body)
}

#[test]
fn an_edit_takes_references_or_repaints_the_holes_of_a_mask() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    let picture = RgbImage::from_fn(128, 64, |x, y| Rgb([2 * x as u8, 4 * y as u8, 0]));
    let mask = RgbaImage::from_fn(128, 64, |x, _| Rgba([if x < 64 { 0 } else { 255 }; 4]));
    let (png, holes) = (drawing::png(picture.clone()), drawing::png(mask.clone()));
    let file = |reply: Reply| from_base64(&reply.json()["data"][0]["b64_json"]);

    let referring =
        small_run(1).picture("--reference", "a.png", picture.clone()).picture("--reference", "a.png", picture.clone());
    assert!(file(edit(client, &[("image[]", &png), ("image[]", &png)])) == referring.render().bytes);
    let masked =
        small_run(1).picture("--image", "a.png", picture).picture("--mask", "m.png", mask).set("--strength", "1");
    let masked = masked.set("--mask-marks", "holes");
    assert!(file(edit(client, &[("image", &png), ("mask", &holes)])) == masked.render().bytes);

    let opaque = edit(client, &[("image", &png), ("mask", &png)]);
    assert!(opaque.status == 400 && opaque.text().contains("no part of it is transparent"), "{}", opaque.text());

    let cut_short = client
        .with_header("Content-Type", "multipart/form-data; boundary=cut")
        .send("POST /v1/images/edits", "--cut\r\n");
    let refused = [
        edit(client, &[]),
        edit(client, &[("image", b"text")]),
        cut_short,
        client.post("/v1/images/edits", &json!({})),
    ];
    assert_eq!(refused.map(|reply| reply.status), [400; 4]);
}
