//! Files that are missing, cut short or of the wrong kind are refused by name before any long work.

use std::fs;

use serde_json::json;

use crate::support::{Run, shown};
use crate::tiny::containers::{self, Field, json_bytes};
use crate::tiny::encoder::EMBEDDING_ROWS;
use crate::tiny::tensor::{Checkpoint, Tensor};
use crate::tiny::{self, tokenizer};

const WEIGHT_FLAGS: [&str; 3] = ["--transformer", "--vae", "--text-encoder"];
const MISSING: &str = "no such file";
const TRUNCATED: &str = "truncated";

#[test]
fn a_missing_file_is_refused() {
    for flag in WEIGHT_FLAGS.into_iter().chain(["--tokenizer"]) {
        Run::long().set(flag, "/nonexistent/part").assert_refused(&["/nonexistent/part", MISSING]);
    }
}

#[test]
fn a_file_missing_from_a_diffusers_folder_is_refused() {
    let files = [
        ("text_encoder/model-00002-of-00002.safetensors", "model-00002-of-00002.safetensors"),
        ("vae/diffusion_pytorch_model.safetensors", "klein-4b/vae"),
        ("tokenizer/tokenizer.json", "tokenizer.json"),
    ];
    for (file, named) in files {
        let run = Run::long();
        let folder = run.copy_of("klein-4b");
        fs::remove_file(folder.join(file)).unwrap();
        run.model(folder).assert_refused(&[named]);
    }
}

#[test]
fn a_shard_without_its_siblings_is_refused_with_the_missing_one() {
    let first = "model-00001-of-00002.safetensors";
    let bytes = fs::read(tiny::path("klein-4b/text_encoder").join(first)).unwrap();
    Run::long().file("--text-encoder", first, bytes).assert_refused(&["model-00002-of-00002.safetensors", MISSING]);
}

#[test]
fn a_folder_with_two_encoders_is_refused_rather_than_guessed_at() {
    let folder = tiny::path("models/shared/flux2/text_encoder");
    Run::long().set("--text-encoder", &folder).assert_refused(&[shown(&folder), "several"]);
}

#[test]
fn a_truncated_file_is_refused() {
    let files = [
        ("--transformer", "files/transformer-bf16.safetensors", "cut.safetensors"),
        ("--transformer", "models/flux2-klein-q8/flux-2-klein-4b-Q8_0.gguf", "cut.gguf"),
        ("--vae", "files/vae-f32-bfl.safetensors", "cut.safetensors"),
        ("--text-encoder", "files/qwen3-4b.safetensors", "cut.safetensors"),
    ];
    for (flag, source, name) in files {
        let bytes = fs::read(tiny::path(source)).unwrap();
        // Inside the header, inside the data, and one byte short.
        for length in [200, bytes.len() / 2, bytes.len() - 1] {
            Run::long().file(flag, name, &bytes[..length]).assert_refused(&[name, TRUNCATED]);
        }
    }
}

#[test]
fn a_file_that_holds_no_weights_is_refused() {
    let contents: [(&[u8], &str); 4] = [
        (b"", "empty"),
        (b"<!DOCTYPE html><html><body>401 Unauthorized</body></html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 7751105712\n", "LFS"),
        (b"PK\x03\x04\x00\x00\x08\x08\x00\x00archive/data.pkl", "pickle"),
    ];
    for flag in WEIGHT_FLAGS {
        for (bytes, cause) in contents {
            Run::long().file(flag, "download.safetensors", bytes).assert_refused(&["download.safetensors", cause]);
        }
    }
}

/// What a refusal says under each of `WEIGHT_FLAGS`.
const WANTED: [&str; 3] = ["not a FLUX transformer", "not a FLUX.2 VAE", "not a Qwen3"];

#[test]
fn one_network_in_the_place_of_another_is_refused() {
    let mix_ups = [
        ("--transformer", "vae-f32-diffusers.safetensors", WANTED[0]),
        ("--transformer", "qwen3-8b.gguf", WANTED[0]),
        ("--vae", "transformer-bf16.safetensors", WANTED[1]),
        ("--text-encoder", "transformer-bf16.safetensors", WANTED[2]),
    ];
    for (flag, file, wanted) in mix_ups {
        Run::long().set(flag, tiny::path("files").join(file)).assert_refused(&[file, wanted]);
    }
}

#[test]
fn weights_of_an_unrelated_model_are_refused() {
    let checkpoint = Checkpoint::from([("classifier.weight".into(), Tensor::filled(&[32, 32], 1.0))]);
    let gguf = containers::gguf(&checkpoint, &[("general.architecture", Field::Text("bert"))]);
    for (name, bytes) in [("other.safetensors", containers::safetensors(&checkpoint)), ("other.gguf", gguf)] {
        for (flag, wanted) in WEIGHT_FLAGS.into_iter().zip(WANTED) {
            Run::long().file(flag, name, &bytes).assert_refused(&[name, wanted]);
        }
    }
}

#[test]
fn an_encoder_that_does_not_belong_to_the_transformer_is_refused_with_the_widths() {
    let too_wide = Run::long().set("--text-encoder", tiny::path("files/qwen3-8b.gguf"));
    too_wide.assert_refused(&["qwen3-8b.gguf", "transformer", " 256| 768", " 64| 192"]);

    let too_narrow =
        Run::long().tag("flux2-klein-9b:q4").set("--text-encoder", tiny::path("files/qwen3-4b.safetensors"));
    too_narrow.assert_refused(&["qwen3-4b.safetensors", "transformer", " 256| 768", " 64| 192"]);
}

#[test]
fn a_file_that_is_no_tokenizer_is_refused() {
    let whole = json_bytes(tokenizer::QWEN3.definition());
    for bytes in [&whole[..whole.len() / 2], b"{}", b"\xff\xfe"] {
        Run::long().file("--tokenizer", "words.json", bytes).assert_refused(&["words.json", "not a usable tokenizer"]);
    }
}

#[test]
fn a_tokenizer_without_the_chat_markers_is_refused() {
    let mut definition = tokenizer::QWEN3.definition();
    definition["added_tokens"] = json!([]);
    let run = Run::long().file("--tokenizer", "words.json", json_bytes(definition));
    run.assert_refused(&["words.json", "im_start|endoftext"]);
}

#[test]
fn a_token_beyond_the_embedding_table_is_refused() {
    let mut definition = tokenizer::QWEN3.definition();
    definition["model"]["vocab"]["z"] = json!(EMBEDDING_ROWS);
    let run = Run::long().words(&["z"]).file("--tokenizer", "words.json", json_bytes(definition));
    run.assert_refused(&["words.json", &EMBEDDING_ROWS.to_string()]);
}

#[test]
fn a_gguf_encoder_whose_rope_base_is_not_positive_is_refused() {
    let (mut bytes, key) = (std::fs::read(tiny::path("files/qwen3-8b.gguf")).unwrap(), b"rope.freq_base");
    // Its type comes between the key and the value.
    let value = bytes.windows(key.len()).position(|window| window == key).unwrap() + key.len() + 4;
    bytes[value..value + 4].copy_from_slice(&(-1e6f32).to_le_bytes());
    let run = Run::quick().model(tiny::path("klein-9b")).file("--text-encoder", "signed.gguf", bytes);
    run.assert_refused(&["signed.gguf", "rope.freq_base"]);
}
