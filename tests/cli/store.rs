//! Where files are found, which of them `rm` may remove, and what `list` says.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::support::hub::*;
use crate::support::{Outcome, Run, shown};

/// A tag's object in `list --json`.
pub fn entry(list: Run, tag: &str) -> Value {
    list.json().as_array().unwrap().iter().find(|entry| entry["name"] == tag).unwrap().clone()
}

/// Another command, in the same home.
fn beside(run: &Run, subcommand: &'static [&'static str]) -> Run {
    Run::of(subcommand).env("HOME", run.home())
}

pub fn rm(run: &Run, tags: &[&str]) -> Outcome {
    let outcome = beside(run, &["rm"]).words(tags).run();
    outcome.succeeded();
    outcome
}

#[track_caller]
fn assert_kept(outcome: &Outcome, path: &Path, reason: &str) {
    assert!(outcome.paths().contains(&&*format!("kept {}: {reason}", shown(path))), "{outcome}");
    assert!(path.exists());
}

/// The names of the large files that were fetched, in order.
fn fetched(hub: &Hub) -> Vec<String> {
    hub.storage.requests().iter().map(|request| request.path.rsplit('/').next().unwrap().into()).collect()
}

/// Puts Klein's transformer in a Hugging Face cache, and returns its link.
fn cache_transformer(cache: &Path, commit: &str) -> PathBuf {
    let repo = cache.join("models--unsloth--FLUX.2-klein-4B-GGUF");
    let link = repo.join("snapshots").join(commit).join("flux-2-klein-4b-Q8_0.gguf");
    put(&repo.join("blobs").join(commit), commit);
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    symlink(format!("../../blobs/{commit}"), &link).unwrap();
    link
}

#[test]
fn rm_undoes_a_pull_down_to_its_folders() {
    let hub = Hub::new();
    let run = hub.pull(KLEIN);
    run.run().succeeded();
    let outcome = rm(&run, &["flux2-klein", "--force"]);
    outcome.assert_no_warning();
    assert_eq!(outcome.paths().iter().filter(|line| line.starts_with("removed ")).count(), 5, "{outcome}");
    assert_eq!(tree(&run.home()), [".mold/models"]);
    rm(&run, &[KLEIN]).assert_warns(&[KLEIN, "not installed"]);
}

#[test]
fn rm_keeps_shared_files_until_their_last_user_goes() {
    let hub = Hub::new();
    let run = hub.pull(KLEIN).words(&["flux2-klein-base:q4", "flux2-klein-9b:q4"]);
    run.run().succeeded();
    assert_eq!(hub.starts(VAE), [0]);

    // The 9B shares the VAE and the encoder's folder, but not the encoder.
    let outcome = rm(&run, &["flux2-klein-9b:q4", "flux2-klein-base:q4"]);
    assert_kept(&outcome, &in_models(&run, VAE), "flux2-klein:q8 needs it");
    assert_klein_is_installed(&run);
    rm(&run, &[KLEIN]);
    assert_eq!(tree(&run.home()), [".mold/models"]);
}

#[test]
fn a_mold_install_is_used_in_place_and_survives_rm() {
    for (variable, value, molds) in
        [("HOME", "", ".mold/models"), ("MOLD_HOME", "m", "m/models"), ("MOLD_MODELS_DIR", "d", "d")]
    {
        for ours in [molds, "elsewhere"] {
            let hub = Hub::new();
            let run = hub.pull(KLEIN);
            let [value, ours, molds] = [value, ours, molds].map(|path| run.home().join(path));
            put(&molds.join(TRANSFORMER), "mold's");
            let run = run.env(variable, &value).set("--models-dir", &ours);
            run.run().succeeded();
            assert!(hub.starts(TRANSFORMER).is_empty() && ours.join(VAE).exists());

            let outcome = beside(&run, &["rm", KLEIN]).env(variable, &value).set("--models-dir", &ours).run();
            assert!(outcome.succeeded().paths()[0].ends_with("fluxcore did not download it"), "{outcome}");
            assert_eq!(tree(&molds), [TRANSFORMER]);
            assert_eq!(fs::read(molds.join(TRANSFORMER)).unwrap(), b"mold's");
        }
    }
}

#[test]
fn the_hugging_face_cache_is_used_in_place_and_survives_rm() {
    for (variable, value, folder) in [
        ("HF_HOME", "", ".cache/huggingface/hub"),
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HUB_CACHE", "~/blobs", "blobs"),
        ("HF_HOME", "", ".mold/models/.hf-cache"),
    ] {
        let hub = Hub::new();
        let run = hub.pull(KLEIN).env(variable, value);
        let cache = run.home().join(folder);
        let [_, main, _] = ["aaaa", "bbbb", "cccc"].map(|commit| cache_transformer(&cache, commit));
        put(&cache.join("models--unsloth--FLUX.2-klein-4B-GGUF/refs/main"), "bbbb");
        let before = tree(&cache);
        run.run().succeeded();
        assert!(hub.starts(TRANSFORMER).is_empty());

        let outcome = beside(&run, &["rm", KLEIN]).env(variable, value).run();
        assert_kept(outcome.succeeded(), &main, "fluxcore did not download it");
        assert_eq!(tree(&cache), before);
    }
}

#[test]
fn any_snapshot_in_the_cache_will_do_but_a_dangling_link_will_not() {
    let hub = Hub::new();
    let run = hub.pull(KLEIN);
    let link = cache_transformer(&run.home().join(".cache/huggingface/hub"), "aaaa");
    run.run().succeeded();
    assert!(hub.starts(TRANSFORMER).is_empty());
    fs::remove_file(link.canonicalize().unwrap()).unwrap();
    run.run().succeeded();
    assert_klein_is_installed(&run);
}

#[test]
fn a_tag_that_is_installed_elsewhere_keeps_the_shared_files_too() {
    let hub = Hub::new();
    let run = hub.pull("flux2-klein:q4");
    run.run().succeeded();
    cache_transformer(&run.home().join(".cache/huggingface/hub"), "aaaa");
    assert_kept(&rm(&run, &["flux2-klein:q4"]), &in_models(&run, VAE), "flux2-klein:q8 needs it");
}

#[test]
fn a_file_that_was_replaced_or_whose_receipt_is_unknown_is_no_longer_ours() {
    let hub = Hub::new();
    let run = hub.pull(KLEIN);
    run.run().succeeded();
    put(&in_models(&run, TRANSFORMER), vec![1; FILE_BYTES]);
    let receipt = in_models(&run, &format!(".fluxcore/receipts/{VAE}.json"));
    let newer = fs::read_to_string(&receipt).unwrap().replace("\"format\":1", "\"format\":2");
    put(&receipt, newer);

    let outcome = rm(&run, &[KLEIN]);
    for file in [TRANSFORMER, VAE] {
        assert_kept(&outcome, &in_models(&run, file), "fluxcore did not download it");
    }
    assert!(!in_models(&run, TOKENIZER).exists());
}

#[test]
fn a_file_that_mold_is_still_writing_is_neither_used_nor_replaced() {
    for file in [TRANSFORMER, VAE] {
        let hub = Hub::new();
        let run = hub.pull(KLEIN);
        put(&in_models(&run, "flux2-klein-q8/.pulling"), "");
        put(&in_models(&run, file), "half");
        run.assert_refused(&[file, "mold", ".pulling"]);
        put(&in_models(&run, &format!("{file}.sha256-verified")), "");
        run.run().succeeded();
        assert_eq!(fs::read(in_models(&run, file)).unwrap(), b"half");
        assert_eq!(entry(beside(&run, &["list"]), KLEIN)["downloaded"], true);
    }
}

#[test]
fn a_name_that_something_else_has_taken_is_not_written_over() {
    let hub = Hub::new();
    let run = hub.pull(KLEIN);
    let path = in_models(&run, TRANSFORMER);
    fs::create_dir_all(&path).unwrap();
    run.assert_refused(&[TRANSFORMER, "not a regular file"]);
    fs::remove_dir(&path).unwrap();
    symlink("unplugged", &path).unwrap();
    run.assert_refused(&[TRANSFORMER, "link to a file that does not exist"]);
    let file = run.input("file", "");
    run.set("--models-dir", &file).assert_fails(&["cannot write", shown(&file), "--models-dir"]);
}

#[test]
fn a_variant_replaces_the_encoder_and_auto_takes_what_is_installed() {
    let hub = Hub::new();
    let run = hub.pull("flux-schnell:q4").env("MOLD_T5_VARIANT", "Q5").set("--qwen3-variant", "ignored");
    run.run().succeeded();
    hub.serving(beside(&run, &["pull", "flux-dev:q4"])).run().succeeded();
    let first = ["flux1-schnell-Q4_1.gguf", "t5-v1_1-xxl-encoder-Q5_K_M.gguf", "clip_l.safetensors", "ae.safetensors"];
    assert_eq!(fetched(&hub), [&first[..], &["flux1-dev-Q4_1.gguf"]].concat());
    assert_eq!(entry(beside(&run, &["list"]), "flux-dev:q4")["downloaded"], true);

    let variant = in_models(&run, "shared/t5-gguf/t5-v1_1-xxl-encoder-Q5_K_M.gguf");
    assert_kept(&rm(&run, &["flux-schnell:q4"]), &variant, "flux-dev:q4 needs it");
    rm(&run, &["flux-dev:q4"]);
    assert_eq!(tree(&run.home()), [".mold/models"]);

    hub.pull("flux2-klein-9b").set("--qwen3-variant", "iq4").run().succeeded();
    assert_eq!(fetched(&hub)[6], "Qwen3-8B-IQ4_XS.gguf");
}

#[test]
fn a_wrong_name_or_variant_is_refused_and_the_demo_needs_nothing() {
    Run::of(&["pull", "flux-dev", "--t5-variant", "q2"]).assert_refused(&["q2", "auto, fp16, q8, q6, q5, q4, q3"]);
    Run::of(&["pull", KLEIN, "--qwen3-variant", "q4"]).assert_refused(&["auto, bf16, q8, q6, iq4, q3"]);
    for command in [&["pull"], &["rm"]] {
        Run::of(command).words(&[KLEIN, "flux-shcnell"]).assert_refused(&["did you mean flux-schnell"]);
        Run::of(command).words(&["owner/repo"]).assert_refused(&["not a tag", "fluxcore list"]);
        assert!(Run::of(command).words(&["demo"]).run().succeeded().stderr.contains("built in"));
    }
}

#[test]
fn a_model_that_borrows_embedders_warns_while_none_are_installed() {
    let (hub, words) = (Hub::new(), ["ultrareal-v4:q4", "flux-dev or flux-krea", "--embedders"]);
    let run = hub.pull("ultrareal-v4:q4");
    run.run().succeeded().assert_warns(&words);
    hub.serving(beside(&run, &["pull", "flux-dev:q4", "flux-krea:q4"])).run().succeeded();
    run.run().succeeded().assert_warns_only_of_the_pins();
    rm(&run, &["flux-dev:q4"]).assert_no_warning();
    rm(&run, &["flux-krea:q4"]).assert_warns(&words);
}

#[test]
fn list_has_every_tag_with_its_facts() {
    let run = Run::of(&["list", "--json"]);
    let entries: Vec<Value> = serde_json::from_slice(&run.run().succeeded().stdout).unwrap();
    assert_eq!(entries.len(), 83);
    assert!(entries.iter().all(|entry| entry["name"].is_string() && entry["downloaded"] == false));

    put(&in_models(&run, VAE), "mine");
    let base = entry(beside(&run, &["list"]), "flux2-klein-base:q8");
    let rest = 4_300_644_928u64 + 4_967_215_360 + 3_077_766_632 + 11_422_654;
    for (pointer, value) in [
        ("/family", json!("flux2")),
        ("/licence", json!("Apache 2.0")),
        ("/gated", json!(false)),
        ("/size_bytes", json!(rest + 168_120_878)),
        ("/remaining_download_bytes", json!(rest)),
        ("/default_steps", json!(50)),
        ("/default_guidance", json!(4.0)),
        ("/default_width", json!(1024)),
        ("/recommended_dimensions/1", json!({"width": 1024, "height": 768})),
        ("/capabilities/negative_prompt", json!(true)),
        ("/capabilities/max_references", json!(4)),
    ] {
        assert_eq!(base.pointer(pointer), Some(&value), "{pointer}");
    }
    // Its VAE is gated, though its transformer is not.
    assert_eq!(entry(Run::of(&["list"]), "flux-schnell:q8")["gated"], true);
}

#[test]
fn the_table_marks_what_is_installed() {
    let run = Run::of(&["list"]);
    KLEIN_FILES.iter().for_each(|file| put(&in_models(&run, file), "mine"));
    let outcome = run.run();
    let rows = outcome.succeeded().paths();
    let installed = rows.iter().filter(|row| row.contains("installed")).map(|row| row.split(' ').next().unwrap());
    assert_eq!((rows.len(), Vec::from_iter(installed)), (84, vec![KLEIN]));
}

#[test]
fn a_reader_that_has_gone_is_no_error_for_list() {
    let (run, (reader, writer)) = (Run::of(&[]), std::io::pipe().unwrap());
    drop(reader);
    let mut list = Command::new(env!("CARGO_BIN_EXE_fluxcore"));
    let output = list.arg("list").env_clear().env("HOME", run.home()).stdout(writer).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn an_unknown_size_is_shown_as_unknown() {
    let listed = entry(Run::of(&["list"]), UNPINNED);
    assert_eq!([listed.get("size_bytes"), listed.get("remaining_download_bytes")], [Some(&Value::Null); 2]);
    let table = Run::of(&["list"]).run();
    let row = table.succeeded().paths().into_iter().find(|row| row.starts_with(UNPINNED)).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace().take(4)), [UNPINNED, "unknown", "unknown", "no"]);

    let info = Run::of(&["info", UNPINNED]).run().succeeded().paths().join("\n");
    assert!(info.contains("unknown size from black-forest-labs/FLUX.2-klein-4b-nvfp4"), "{info}");
    assert!(Run::of(&["info", UNPINNED]).json()["parts"][0]["files"][0]["bytes"].is_null());
    Run::of(&["pull", UNPINNED]).switch("--offline").assert_refused(&[UNPINNED_FILE, "--offline"]);
}

#[test]
fn a_file_of_unknown_size_from_elsewhere_counts_only_if_it_is_whole() {
    let header = br#"{"a":{"dtype":"U8","shape":[1000],"data_offsets":[0,1000]}}"#;
    let whole = [&(header.len() as u64).to_le_bytes()[..], header, &[7; 1000]].concat();
    let hub = Hub::new();
    let run = hub.pull(UNPINNED);
    let (path, listed) = (in_models(&run, UNPINNED_FILE), || entry(beside(&run, &["list"]), UNPINNED));
    KLEIN_FILES.iter().for_each(|file| put(&in_models(&run, file), "mine"));

    for length in [0, 20, whole.len() - 1] {
        put(&path, &whole[..length]);
        assert!(listed()["downloaded"] == false && listed()["size_bytes"].is_null(), "{length}");
        let words = [UNPINNED_FILE, "truncated|empty", "remove"];
        run.assert_refused(&words);
        beside(&run, &["run", UNPINNED, "a fox"]).assert_refused(&words);
        let info = beside(&run, &["info", UNPINNED]).json();
        assert!(info["downloaded"] == false && info["parts"][0]["problem"].to_string().contains("remove"), "{info}");
        assert_kept(&rm(&run, &[UNPINNED]), &path, "fluxcore did not download it");
    }

    put(&path, &whole);
    let shared = 4_967_215_360u64 + 3_077_766_632 + 168_120_878 + 11_422_654;
    assert!(listed()["downloaded"] == true && listed()["size_bytes"] == shared + whole.len() as u64);
    run.run().succeeded();
    assert!(hub.front.requests().is_empty());
    assert_kept(&rm(&run, &[UNPINNED]), &path, "fluxcore did not download it");
}

#[test]
fn a_download_of_unknown_size_stops_counting_once_it_is_cut_off() {
    let hub = Hub::new();
    let run = hub.pull(UNPINNED);
    run.run().succeeded();
    put(&in_models(&run, UNPINNED_FILE), &content(UNPINNED_FILE)[..20_000]);
    assert_eq!(entry(beside(&run, &["list"]), UNPINNED)["downloaded"], false);
}
