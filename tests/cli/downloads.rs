//! Downloads that redirect, break off, change or arrive damaged.

use std::ops::ControlFlow;
use std::process::Command;
use std::{env, fs};

use fluxcore::{Download, Engine, ErrorKind, Options};
use serde_json::Value;

use crate::support::Run;
use crate::support::hub::*;
use crate::support::server::{Answer, Gate, Server};

const PARTIAL: &str = "flux2-klein-q8/.flux-2-klein-4b-Q8_0.gguf.fluxcore-part";

#[track_caller]
fn assert_installs(run: &Run) {
    run.run().succeeded();
    assert_klein_is_installed(run);
}

/// The first transfer of the transformer stops after 10,000 bytes, until the gate opens.
fn hub_that_holds(gate: &Gate) -> Hub {
    let gate = gate.clone();
    Hub::with(
        move |request, usual| {
            if request.fetches(TRANSFORMER) && request.repeat == 0 { usual.held_after(10_000, &gate) } else { usual }
        },
    )
}

fn has_10_000_bytes(run: &Run) -> bool {
    fs::metadata(in_models(run, PARTIAL)).is_ok_and(|metadata| metadata.len() == 10_000)
}

/// A pull that was stopped by Ctrl-C, 10,000 bytes into the transformer.
fn interrupted_pull() -> Run {
    let hub = hub_that_holds(&Gate::default());
    let run = hub.pull(KLEIN);
    let mut running = run.start();
    running.wait_for(|_| has_10_000_bytes(&run));
    running.press_ctrl_c();
    assert_eq!(running.finish().code(), Some(130));
    assert!(!in_models(&run, TRANSFORMER).exists());
    run
}

/// The hub's hashes and sizes are not the catalogue's, as when a publisher has replaced a file.
#[test]
fn a_pull_follows_redirects_and_trusts_the_hub_over_a_stale_catalogue() {
    let hub = Hub::new();
    let run = hub.pull(KLEIN);
    let outcome = run.run();
    outcome.succeeded().assert_warns_only_of_the_pins();
    assert_klein_is_installed(&run);
    assert_eq!(outcome.stderr.lines().filter(|line| line.starts_with("downloaded ")).count(), 5, "{outcome}");
    assert!(outcome.stdout.is_empty() && !outcome.stderr.contains(['\r', '\x1b']), "{outcome}");
    assert_eq!(hub.front.requests()[0].path, "/unsloth/FLUX.2-klein-4B-GGUF/resolve/main/flux-2-klein-4b-Q8_0.gguf");

    let asked = hub.front.requests().len();
    assert_installs(&run);
    assert_eq!(hub.front.requests().len(), asked);
}

#[test]
fn dropped_connections_resume_for_as_long_as_they_bring_bytes() {
    let hub = Hub::with(|request, usual| if request.fetches(TRANSFORMER) { usual.dropped_after(3000) } else { usual });
    assert_installs(&hub.pull(KLEIN));
    assert_eq!(hub.starts(TRANSFORMER), Vec::from_iter((0..FILE_BYTES).step_by(3000)));
}

#[test]
fn a_stalled_connection_times_out_and_resumes() {
    let hub = hub_that_holds(&Gate::default());
    let run = hub.pull(KLEIN).env("HF_HUB_DOWNLOAD_TIMEOUT", "2");
    run.run().succeeded().assert_warns(&["timed out", "trying again"]);
    assert_klein_is_installed(&run);
    assert_eq!(hub.starts(TRANSFORMER), [0, 10_000]);
}

#[test]
fn a_server_that_ignores_ranges_starts_the_file_again() {
    let hub = Hub::with(|request, usual| match request.repeat {
        _ if !request.fetches(TRANSFORMER) => usual,
        0 => usual.dropped_after(10_000),
        _ => Answer::whole(content(TRANSFORMER)),
    });
    assert_installs(&hub.pull(KLEIN));
    assert_eq!(hub.starts(TRANSFORMER), [0, 10_000]);
}

#[test]
fn an_expired_signature_is_renewed_by_the_hub() {
    let hub = Hub::with(|request, usual| match request.query.as_str() {
        "signature=0" if request.fetches(TRANSFORMER) => Answer::new(403),
        _ => usual,
    });
    assert_installs(&hub.pull(KLEIN));
    assert_eq!(hub.starts(TRANSFORMER), [0, 0]);
}

#[test]
fn a_pull_stopped_by_ctrl_c_resumes_in_the_next() {
    let hub = Hub::new();
    assert_installs(&hub.serving(interrupted_pull()));
    assert_eq!(hub.starts(TRANSFORMER), [10_000]);
}

#[test]
fn the_start_of_an_older_version_is_not_resumed() {
    // The shorter one makes the range unsatisfiable.
    for bytes in [FILE_BYTES, 5000] {
        let newer = vec![7; bytes];
        let served = newer.clone();
        let hub = Hub::with(move |request, usual| match request.is_for(TRANSFORMER) {
            true if usual.status == 302 => {
                usual.header("x-linked-etag", sha256_etag(&served)).header("x-linked-size", bytes)
            }
            true => Answer::ranged(request, &served),
            false => usual,
        });
        let run = hub.serving(interrupted_pull());
        run.run().succeeded().assert_warns_only_of_the_pins();
        assert!(fs::read(in_models(&run, TRANSFORMER)).unwrap() == newer);
    }
}

#[test]
fn a_partial_file_that_was_damaged_on_disk_is_fetched_again() {
    let hub = Hub::new();
    let run = hub.serving(interrupted_pull());
    fs::write(in_models(&run, PARTIAL), [0; 10_000]).unwrap();
    assert_installs(&run);
    assert_eq!(hub.starts(TRANSFORMER), [10_000, 0]);
}

#[test]
fn a_corrupted_byte_leaves_nothing_under_the_name_or_beside_it() {
    for (file, name) in [(TRANSFORMER, "flux-2-klein-4b-Q8_0.gguf"), (TOKENIZER, "tokenizer.json")] {
        let hub = Hub::with(move |request, mut answer| {
            if request.fetches(file) {
                answer.body[12_345] ^= 1;
            }
            answer
        });
        let run = hub.pull(KLEIN);
        run.assert_fails(&[name, "corrupt", "hash"]);
        let left = tree(&in_models(&run, ""));
        assert!(!left.iter().any(|path| path.contains(name)), "{left:?}");
    }
}

#[test]
fn the_catalogues_hash_applies_when_the_hub_reports_none() {
    let hub = Hub::with(|_, usual| usual.without("x-linked-etag"));
    let run = hub.pull(KLEIN);
    run.assert_fails(&["no hash", "24a812e8f9b640e21c784164ea48571d8017ca22873696f4badeeabb006d509c"]);
    assert!(!in_models(&run, TRANSFORMER).exists());
}

#[test]
fn a_page_or_a_pointer_is_no_model_even_if_no_hash_is_known() {
    for (kind, body, words) in [
        ("text/html; charset=utf-8", "Welcome to our network", "web page"),
        ("application/octet-stream", "\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        ("text/plain", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("application/octet-stream", "", "empty"),
    ] {
        let server = Server::start(None, move |_| Answer::whole(body).header("content-type", kind));
        let run = online(Run::of(&["pull", "jibmix-flux:q4"]), &server);
        run.assert_fails(&["Jib_Mix_Flux_v7_Beta-Q4_K_M.gguf", words]);
        assert!(!tree(&in_models(&run, "")).iter().any(|path| path.contains("gguf")));
    }
}

#[test]
fn a_mirror_that_takes_only_get_and_never_redirects_is_enough() {
    let server = Server::start(None, |request| match (request.method.as_str(), content(&request.path)) {
        ("GET", bytes) => unredirected(request, &bytes),
        _ => Answer::new(405),
    });
    // Such a mirror tells no size in advance, so the file that is missing is one that any disk can hold.
    let run = online(Run::of(&["pull", KLEIN]), &server);
    KLEIN_FILES.iter().filter(|&&file| file != TOKENIZER).for_each(|file| put(&in_models(&run, file), "mine"));
    run.run().succeeded();
    assert!(fs::read(in_models(&run, TOKENIZER)).unwrap() == content(TOKENIZER));
}

#[test]
fn a_redirect_without_end_or_without_an_address_is_an_error() {
    for (location, words) in [("again", "without end"), ("mailto:nobody", "no valid address")] {
        let hub = Hub::with(move |_, _| Answer::new(302).header("location", location));
        hub.pull(KLEIN).assert_fails(&[words, "HF_ENDPOINT"]);
    }
}

#[test]
fn a_second_process_waits_for_the_first_and_fetches_nothing_twice() {
    let gate = Gate::default();
    let hub = hub_that_holds(&gate);
    let run = hub.pull(KLEIN);
    let mut first = run.start();
    first.wait_for(|_| has_10_000_bytes(&run));
    let mut second = run.start();
    let waiting = second.wait_for(|outcome| outcome.stderr.contains("waiting for another process"));
    assert_eq!(waiting.code(), None, "{waiting}");

    let removal = Run::of(&["rm", KLEIN]).set("--models-dir", in_models(&run, "")).run();
    assert!(removal.succeeded().paths()[0].ends_with("another process is downloading it"), "{removal}");

    gate.open();
    first.finish().succeeded();
    second.finish().succeeded();
    assert_klein_is_installed(&run);
    assert_eq!(hub.storage.requests().len(), 4);
}

#[test]
fn a_file_that_another_program_puts_there_meanwhile_is_not_replaced() {
    let gate = Gate::default();
    let hub = hub_that_holds(&gate);
    let run = hub.pull(KLEIN);
    let mut running = run.start();
    running.wait_for(|_| has_10_000_bytes(&run));
    put(&in_models(&run, TRANSFORMER), "mold's");
    gate.open();
    running.finish().succeeded();
    assert_eq!(fs::read(in_models(&run, TRANSFORMER)).unwrap(), b"mold's");
    assert_eq!(tree(&in_models(&run, "flux2-klein-q8")), ["flux-2-klein-4b-Q8_0.gguf"]);
}

#[test]
fn too_little_disk_is_found_before_any_byte_is_fetched() {
    for size in [10u64.pow(18), u64::MAX] {
        let hub = Hub::with(
            move |request, usual| if request.is_for(VAE) { usual.header("x-linked-size", size) } else { usual },
        );
        let run = hub.pull(KLEIN);
        run.assert_fails(&["not enough disk space", "needs", "free", "--models-dir"]);
        assert!(hub.storage.requests().is_empty() && tree(&run.home()).is_empty());
    }
}

#[test]
fn rm_removes_an_unfinished_download_which_list_counts_until_then() {
    let pull = interrupted_pull();
    let with_models = |run: Run| run.set("--models-dir", in_models(&pull, ""));
    let entry = crate::store::entry(with_models(Run::of(&["list"])), KLEIN);
    assert_eq!(entry["size_bytes"].as_u64().unwrap() - entry["remaining_download_bytes"].as_u64().unwrap(), 10_000);

    let outcome = with_models(Run::of(&["rm", KLEIN])).run();
    assert!(outcome.succeeded().paths()[0].starts_with("removed the unfinished download"), "{outcome}");
    assert_eq!(tree(&in_models(&pull, "")), [""; 0]);
}

#[test]
fn the_library_cancels_a_pull_and_resumes_it() {
    // The library obeys the developer's proxy variables, so with any of those the test runs again without them.
    if env::vars_os().any(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy")) {
        let again = Command::new(env::current_exe().unwrap()).arg("the_library_cancels_a_pull").env_clear().output();
        return assert!(again.as_ref().unwrap().status.success(), "{again:?}");
    }
    let (hub, run) = (hub_that_holds(&Gate::default()), Run::of(&[]));
    let mut options = Options::default();
    (options.models_dir, options.mold_models_dir) = (in_models(&run, ""), None);
    (options.hub.endpoint, options.hub.cache_dir) = (hub.front.url.clone(), None);
    let engine = Engine::new(options);
    let cancelled = engine.pull(KLEIN, |event| match event {
        Download::Running { done: 10_000, .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
    engine.pull(KLEIN, |_| ControlFlow::Continue(())).unwrap();
    assert_klein_is_installed(&run);
    assert_eq!(hub.starts(TRANSFORMER), [0, 10_000]);
}

/// The catalogue's size of the files that [`UNPINNED`] shares.
const SHARED_BYTES: u64 = 4_967_215_360 + 3_077_766_632 + 168_120_878 + 11_422_654;

/// The `size_bytes` and `remaining_download_bytes` of [`UNPINNED`], in a run's models folder.
fn listed_sizes(run: &Run) -> [Option<u64>; 2] {
    let entry = crate::store::entry(Run::of(&["list"]).set("--models-dir", in_models(run, "")), UNPINNED);
    ["size_bytes", "remaining_download_bytes"].map(|field| entry[field].as_u64())
}

#[track_caller]
fn assert_installs_unpinned(run: &Run) -> String {
    let outcome = run.run();
    outcome.succeeded();
    assert!(fs::read(in_models(run, UNPINNED_FILE)).unwrap() == content(UNPINNED_FILE));
    assert_eq!(listed_sizes(run), [Some(SHARED_BYTES + FILE_BYTES as u64), Some(0)]);
    outcome.stderr
}

#[test]
fn a_file_of_unknown_size_takes_its_size_and_hash_from_the_hub() {
    let hub = Hub::new();
    let run = hub.pull(UNPINNED);
    assert_eq!(listed_sizes(&run), [None, None]);
    let log = assert_installs_unpinned(&run);
    assert!(log.contains("5 files, 150000 bytes") && !log.contains("nvfp4.safetensors is not the file"), "{log}");
    let address = "/black-forest-labs/FLUX.2-klein-4b-nvfp4/resolve/main/flux-2-klein-4b-nvfp4.safetensors";
    assert_eq!(hub.front.requests()[0].path, address);

    let receipt = fs::read(in_models(&run, &format!(".fluxcore/receipts/{UNPINNED_FILE}.json"))).unwrap();
    let receipt: Value = serde_json::from_slice(&receipt).unwrap();
    assert_eq!(receipt["bytes"], FILE_BYTES);
    assert_eq!(receipt["sha256"].to_string(), sha256_etag(&content(UNPINNED_FILE)));

    Run::of(&["rm", UNPINNED]).env("HOME", run.home()).run().succeeded().assert_no_warning();
    assert_eq!(tree(&run.home()), [".mold/models"]);
}

#[test]
fn a_file_of_unknown_size_resumes_and_is_listed_meanwhile_by_the_hubs_size() {
    let gate = Gate::default();
    let hub = Hub::with(move |request, usual| {
        if request.fetches(UNPINNED_FILE) && request.repeat == 0 { usual.held_after(10_000, &gate) } else { usual }
    });
    let run = hub.pull(UNPINNED);
    let partial = in_models(&run, "flux2-klein-nvfp4/.flux-2-klein-4b-nvfp4.safetensors.fluxcore-part");
    let mut running = run.start();
    running.wait_for(|_| fs::metadata(&partial).is_ok_and(|metadata| metadata.len() == 10_000));
    running.press_ctrl_c();
    assert_eq!(running.finish().code(), Some(130));
    assert!(!in_models(&run, UNPINNED_FILE).exists());
    assert_eq!(listed_sizes(&run), [Some(SHARED_BYTES + 30_000), Some(SHARED_BYTES + 20_000)]);

    assert_installs_unpinned(&run);
    assert_eq!(hub.starts(UNPINNED_FILE), [0, 10_000]);
}

#[test]
fn a_file_of_unknown_size_that_arrives_corrupt_or_short_is_not_kept() {
    for (is_short, words) in [(false, "corrupt"), (true, "30000 bytes")] {
        let hub = Hub::with(move |request, mut answer| {
            match request.fetches(UNPINNED_FILE) {
                true if is_short => answer.body.truncate(20_000),
                true => answer.body[12_345] ^= 1,
                false => {}
            }
            answer
        });
        let run = hub.pull(UNPINNED);
        run.assert_fails(&["flux-2-klein-4b-nvfp4.safetensors", words]);
        assert!(!tree(&in_models(&run, "")).iter().any(|path| path.contains("nvfp4.safetensors")));
        assert_eq!(listed_sizes(&run), [None, None]);
    }
}

#[test]
fn an_unknown_size_is_checked_against_the_disk_even_if_only_a_get_reports_it() {
    for takes_head in [true, false] {
        let hub = Hub::with(move |request, usual| match request.resolves(UNPINNED_FILE) {
            true if request.method == "HEAD" && !takes_head => Answer::new(405),
            true => usual.header("x-linked-size", 10u64.pow(18)),
            false => usual,
        });
        let run = hub.pull(UNPINNED);
        run.assert_fails(&["not enough disk space", "--models-dir"]);
        assert!(tree(&run.home()).is_empty());
    }
}

#[test]
fn a_file_whose_size_nobody_knows_is_downloaded_only_with_a_hash() {
    let mirror = |has_hash: bool| {
        Hub::with(move |request, usual| match (request.is_for(UNPINNED_FILE), request.resolves(UNPINNED_FILE)) {
            (_, true) if has_hash => usual.without("x-linked-size"),
            (_, true) => usual.without("x-linked-size").without("x-linked-etag"),
            (true, _) => {
                let mut answer = usual.header("content-range", "bytes 0-29999/*");
                answer.status = 206;
                answer
            }
            _ => usual,
        })
    };
    let log = assert_installs_unpinned(&mirror(true).pull(UNPINNED));
    assert!(log.contains("5 files, of unknown size"), "{log}");

    let hub = mirror(false);
    let run = hub.pull(UNPINNED);
    run.assert_fails(&["flux-2-klein-4b-nvfp4.safetensors", "no hash or size", "HF_ENDPOINT"]);
    assert!(tree(&run.home()).is_empty());
}
