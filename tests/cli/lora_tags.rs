//! `--lora-dir`, and `<lora:NAME:0.8>` in a prompt.

use std::path::PathBuf;

use serde_json::json;

use crate::batch::batch;
use crate::support::client::{Served, server};
use crate::support::{Picture, Run};
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::containers::safetensors;
use crate::tiny::dialect::KOHYA;
use crate::tiny::tensor::{Checkpoint, Tensor};
use crate::tiny::{self, KLEIN_4B};

const TAGGED: &str = "a red fox <lora:ink:0.8>";

/// Writes a models folder's `loras`, and returns it.
fn loras(run: &Run) -> PathBuf {
    let file = |kind| Adapter::new(&KLEIN_4B.transformer.bfl(), kind, KOHYA).file();
    run.input("loras/new/oil.safetensors", file(Kind::Loha));
    run.input("loras/old/oil.safetensors", file(Kind::Lora));
    run.input("secret.safetensors", file(Kind::Lora));
    run.input("loras/styles/ink.safetensors", file(Kind::Lora)).ancestors().nth(2).unwrap().into()
}

fn inked(folder: &std::path::Path) -> Picture {
    Run::quick().set("--lora", folder.join("styles/ink.safetensors")).set("--lora-scale", "0.8").render()
}

#[test]
fn a_tag_gives_the_file_that_the_flags_give() {
    let home = Run::quick();
    let folder = loras(&home);
    let (expected, saying) = (inked(&folder), |prompt| Run::quick().words(&[prompt]).set("--lora-dir", &folder));
    assert!(expected.rgb != home.render().rgb);
    for prompt in [TAGGED, "<LoRA:styles/ink:.8:0.8> a red fox", "a red <lyco:Ink.safetensors:0.8> fox"] {
        assert!(saying(prompt).render().bytes == expected.bytes, "{prompt}");
    }
    assert!(saying("a red fox").set("--lora", "ink").set("--lora-scale", "0.8").render().bytes == expected.bytes);
    let usual = Run::quick().words(&[TAGGED]).set("--models-dir", folder.parent().unwrap());
    assert!(usual.render().bytes == expected.bytes);

    let both = saying("a fox <lora:new/oil>, in ink").set("--lora", "ink").render().parameters();
    assert_eq!(both["prompt"], "a fox, in ink");
    assert_eq!(
        both["loras"],
        json!([{"name": "ink.safetensors", "scale": 1.0}, {"name": "oil.safetensors", "scale": 1.0}])
    );
}

#[test]
fn a_tag_that_cannot_be_followed_is_refused() {
    let home = Run::quick();
    let folder = loras(&home);
    let saying = |prompt: &str| Run::long().words(&[prompt]).set("--lora-dir", &folder);
    for (tag, words) in [
        ("<lora:oil:1>", &["new/oil.safetensors, old/oil.safetensors"][..]),
        ("<lora:inks:1>", &["\"inks\" is not in", "Did you mean ink?"]),
        ("<lora:../secret:1>", &["is not in"]),
        ("<lora:ink:0.5:1>", &["two scales"]),
        ("<lora:ink:1:lbw=MIDD>", &["more after its name"]),
        ("<lora:ink:nan>", &["<lora:ink:nan>"]),
        ("<lora:ink:11>", &["11", "-10"]),
        ("<lora::1>", &["no name"]),
        (&"<lora:ink>".repeat(17), &["limit of 16"]),
    ] {
        saying(&format!("a fox {tag}")).assert_refused(words);
    }
    saying("a fox").set("--negative-prompt", "<lora:ink:1>").assert_refused(&["--negative-prompt", "<lora:ink:1>"]);
    saying("a fox").set("--lora-dir", "nowhere").assert_refused(&["--lora-dir nowhere"]);
}

#[test]
fn jobs_that_differ_only_in_their_tags_are_different_images() {
    let job = |name, prompt| json!({"name": name, "prompt": prompt, "width": 48, "height": 32, "steps": 1, "seed": 7});
    let jobs = format!("{}\n{}", job("ink", TAGGED), job("oil", "a red fox <lora:new/oil:0.8>"));
    let run = batch("jobs.jsonl", &jobs).set("--model", tiny::path("klein-4b")).set("--out-dir", "made");
    run.assert_refused(&["line 1", "--lora-dir"]);
    let folder = loras(&run);
    let run = run.set("--lora-dir", &folder);
    run.run().succeeded();
    let [ink, oil] = ["made/ink.png", "made/oil.png"].map(|name| Picture::open(&run.work(name)));
    assert!(ink.rgb == inked(&folder).rgb && oil.rgb != ink.rgb);
}

#[test]
fn a_server_lists_and_applies_only_the_loras_that_its_operator_offers() {
    let home = Run::quick();
    let folder = loras(&home);
    // These are the sizes of a layer that only FLUX.1 has.
    let factors = [("A", [1, 768]), ("B", [3072, 1])];
    let factors =
        factors.map(|(name, shape)| (format!("vector_in.in_layer.lora_{name}.weight"), Tensor::filled(&shape, 0.1)));
    home.input("loras/dev.safetensors", safetensors(&Checkpoint::from_iter(factors)));
    home.input("loras/notes.safetensors", "text");
    let klein = || server().set("--model", tiny::path("klein-4b")).set("--models-dir", folder.parent().unwrap());
    let request = json!({"prompt": TAGGED, "width": 48, "height": 32, "steps": 1, "seed": 7});

    let closed = klein();
    let Served { client, .. } = &Served::start(&closed);
    assert_eq!(client.get("/api/loras").json(), json!([]));
    client.generate(&request).assert_error(422, "VALIDATION_ERROR", "offers no LoRAs");

    let (open, expected) = (klein().set("--lora-dir", &folder), inked(&folder));
    let Served { client, .. } = &Served::start(&open);
    assert!(client.generate(&request).image() == expected.bytes);
    let all = client.get("/api/loras").json();
    assert!(all[0]["name"] == "dev" && all[0]["family"] == "flux" && all[0]["added_at"].is_i64(), "{all}");
    let fitting = client.get("/api/loras?model=flux2-klein%3Aq8").json();
    let paths = Vec::from_iter(fitting.as_array().unwrap().iter().map(|lora| lora["path"].as_str().unwrap()));
    assert_eq!(paths, ["new/oil.safetensors", "old/oil.safetensors", "styles/ink.safetensors"]);

    let remote = || Run::quick().words(&[TAGGED]).set("--host", client.address());
    assert!(remote().render().bytes == expected.bytes);
    assert!(remote().set("--lora-dir", &folder).render().bytes == expected.bytes);
    let other = home.input("mine/ink.safetensors", std::fs::read(folder.join("new/oil.safetensors")).unwrap());
    remote().set("--lora-dir", other.parent().unwrap()).assert_refused(&["has another of that name", "--local"]);
}
