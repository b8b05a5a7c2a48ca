//! `run` downloads what its request lacks, and nothing else.

use std::fs;

use crate::support::hub::{in_models, online, put, tree, unredirected};
use crate::support::server::{Answer, Server};
use crate::support::{Golden, Run};
use crate::tiny;

const TRANSFORMER: &str = "flux-dev-q8/flux1-dev-Q8_0.gguf";
const VAE: &str = "shared/flux/ae.safetensors";
const CLIP: &str = "shared/flux/clip_l.safetensors";
const T5: &str = "shared/flux/t5xxl_fp16.safetensors";
const T5_Q4: &str = "shared/t5-gguf/t5-v1_1-xxl-encoder-Q4_K_M.gguf";
const T5_TOKENIZER: &str = "shared/flux/t5-v1_1-xxl.tokenizer.json";
const CLIP_TOKENIZER: &str = "shared/flux/tokenizer.json";

/// The file of the tiny models directory that an address asks for.
fn file_at(address: &str) -> Option<&'static str> {
    let files = [TRANSFORMER, VAE, CLIP, T5, T5_Q4, T5_TOKENIZER, CLIP_TOKENIZER];
    files.into_iter().find(|file| file.rsplit('/').next() == address.rsplit('/').next())
}

fn contents(file: &str) -> Vec<u8> {
    fs::read(tiny::path("models").join(file)).unwrap()
}

/// A hub whose files are the tiny `flux-dev:q8`.
fn hub() -> Server {
    Server::start(None, |request| match file_at(&request.path).map(contents) {
        Some(bytes) => unredirected(request, &bytes),
        None => Answer::new(404),
    })
}

/// With the default models folder, which starts empty.
fn served(golden: &'static str, hub: &Server) -> Run {
    online(Golden(golden).request().unset("--models-dir"), hub)
}

/// Even a question about another file would fail on a gated one.
#[track_caller]
fn assert_asked_only_for(hub: &Server, expected: &[&str]) {
    let requests = hub.requests();
    let asked = requests.iter().map(|request| file_at(&request.path).unwrap_or(&request.path));
    assert_eq!(std::collections::BTreeSet::from_iter(asked), expected.iter().copied().collect());
}

#[test]
fn the_first_run_downloads_the_whole_tag_and_the_second_nothing() {
    let hub = hub();
    let run = served("dev1-q8", &hub);
    Golden("dev1-q8").assert_matches(&run.render());
    assert_asked_only_for(&hub, &[TRANSFORMER, VAE, CLIP, T5, T5_TOKENIZER, CLIP_TOKENIZER]);

    let asked = hub.requests().len();
    Golden("dev1-q8").assert_matches(&run.render());
    assert_eq!(hub.requests().len(), asked);
}

#[test]
fn a_file_that_is_installed_or_replaced_is_never_downloaded() {
    let hub = hub();
    let run = served("dev1-t5-fp8", &hub).env("MOLD_TRANSFORMER_PATH", tiny::path("dev1/transformer"));
    put(&in_models(&run, VAE), contents(VAE));
    Golden("dev1-t5-fp8").assert_matches(&run.render());
    assert_asked_only_for(&hub, &[CLIP, T5_TOKENIZER, CLIP_TOKENIZER]);
}

#[test]
fn an_all_in_one_checkpoint_downloads_only_its_tokenizers_and_a_variant_that_is_asked_for() {
    let hub = hub();
    let run = served("dev1-t5-q4", &hub).model(tiny::path("files/dev1-all-in-one.safetensors"));
    Golden("dev1-t5-q4").assert_matches(&run.render());
    assert_asked_only_for(&hub, &[T5_Q4, T5_TOKENIZER, CLIP_TOKENIZER]);
}

#[test]
fn a_request_that_will_be_refused_downloads_nothing() {
    let hub = hub();
    let request = || served("dev1-q8", &hub);
    let taken = request();
    put(&taken.work("out.png"), "precious");
    for (run, word) in [
        (request().set("--width", "0"), "--width"),
        (request().words(&[" "]), "empty"),
        (request().set("--clip", "absent.safetensors"), "absent.safetensors"),
        (request().model("ultrareal-v4"), "--embedders"),
        (request().set("--precision", "fp4"), "flux-dev:nvfp4"),
        (request().model("flux-dev:nvfp4").set("--precision", "int4"), "INT4"),
        (request().switch("--offline"), TRANSFORMER),
        (taken, "exists"),
    ] {
        run.assert_refused(&[word]);
        assert_eq!(tree(&run.home()), [""; 0]);
    }
    assert_asked_only_for(&hub, &[]);
}

#[test]
fn a_failed_download_fails_the_run_and_leaves_no_picture() {
    served("schnell-gguf", &hub()).assert_fails(&["flux1-schnell-Q4_1.gguf", "404"]);
}

#[test]
fn a_run_downloads_a_file_whose_size_the_catalogue_lacks() {
    // A file is told by its content, so the tiny GGUF file can stand in for it.
    let hub = Server::start(None, |request| {
        let file =
            if request.is_for("flux1-dev-nvfp4.safetensors") { Some(TRANSFORMER) } else { file_at(&request.path) };
        unredirected(request, &contents(file.unwrap()))
    });
    let picture = served("dev1-q8", &hub).model("flux-dev:nvfp4").render();
    picture.assert_same_pixels(&Golden("dev1-q8").request().render());
}
