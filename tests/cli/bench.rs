//! `fluxcore bench render`. These check what it reports and how, and never how fast anything is.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::Run;
use crate::tiny;

fn bench(model: &str) -> Run {
    Run::of(&["bench", "render"]).model(model).set("--device", "cpu")
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[test]
fn the_json_has_each_stage_and_its_figures_agree() {
    let started = Instant::now();
    let report = bench("demo").set("--steps", "3").set("--warmup", "2").set("--repeats", "1").json();
    assert_eq!([&report["steps"], &report["warmup"], &report["repeats"], &report["width"]], [3, 2, 1, 128]);
    assert!(report["device"].as_str().unwrap().starts_with("CPU") && report["simulated"] == false, "{report}");

    let stages = report["stages"].as_array().unwrap();
    let names = Vec::from_iter(stages.iter().map(|stage| stage["name"].as_str().unwrap()));
    assert_eq!(names, ["load encoder", "encode", "load model", "prepare", "denoise", "decode", "write"]);
    let (step, denoise) = (&report["step"], &stages[4]);
    assert!((3.0 * number(&step["seconds"]) / number(&denoise["seconds"]) - 1.0).abs() < 1e-9);
    assert!(stages.iter().map(|stage| number(&stage["seconds"])).sum::<f64>() <= number(&report["total"]["seconds"]));

    // Six blocks of width 128 on 24 + 64 tokens, and the 32 channels in and out.
    let flop = 2.0 * (6.0 * 88.0 * (13.0 * 128.0 * 128.0 + 2.0 * 88.0 * 128.0) + 2.0 * 64.0 * 32.0 * 128.0);
    assert_eq!(number(&step["flop"]), flop);
    assert!((number(&step["tflop_per_second"]) * number(&step["seconds"]) * 1e12 / flop - 1.0).abs() < 1e-9);

    assert!((1e-4..started.elapsed().as_secs_f64()).contains(&number(&report["first_image_seconds"])));
    assert!(number(&report["host_peak_bytes"]) > number(&report["peak_bytes"]) && report["vram_peak_bytes"].is_null());
}

#[test]
fn what_a_launcher_does_before_its_exec_is_not_counted() {
    let started = Instant::now();
    let report = bench("demo").set("--repeats", "1").after("sleep 1").json();
    assert!(number(&report["first_image_seconds"]) < started.elapsed().as_secs_f64() - 1.0, "{report}");
}

#[test]
fn the_table_names_the_model_and_device_and_nothing_is_left_behind() {
    let run = bench("flux2-klein").set("--models-dir", tiny::path("models")).set("--width", "32").set("--height", "16");
    let table = String::from_utf8(run.run().succeeded().stdout.clone()).unwrap();
    for words in ["flux2-klein:q8, 32x16, 4 steps, on CPU", "TFLOP/s", "\nstep ", "first image", "peak host memory"] {
        assert!(table.contains(words), "{table}");
    }
    assert!(run.written().is_empty());
}

#[test]
fn steps_that_may_be_skipped_are_given_no_rate() {
    let report = bench("demo").set("--step-cache", "1e6").set("--warmup", "0").set("--repeats", "1").json();
    for timing in [&report["step"], &report["stages"][4]] {
        assert!(number(&timing["seconds"]) > 0.0 && timing["tflop_per_second"].is_null(), "{timing}");
    }
}

#[test]
fn bad_settings_are_refused() {
    bench("demo").switch("--synthetic").assert_refused(&["--synthetic", "tag"]);
    bench("demo").set("--repeats", "0").assert_refused(&["--repeats"]);
    bench("flux2-klein:q8").switch("--synthetic").set("--width", "0").assert_refused(&["--width", "range"]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_simulated_run_says_so_and_uses_the_vram_that_was_planned() {
    let run = || bench("demo").on_gpu("sm_89").set("--warmup", "0").set("--repeats", "1");
    assert!(String::from_utf8_lossy(&run().run().succeeded().stdout).contains("SIMULATED"));
    let report = run().json();
    assert_eq!(report["simulated"], true);
    assert_eq!(report["vram_peak_bytes"], report["peak_bytes"]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn it_names_the_tensor_cores_and_notices_native_kernels_that_are_wrong() {
    let run = || {
        let run = bench("demo").on_gpu("sm_90").env("SIMGPU_SMS", "2").set("--device-text-encoders", "cpu");
        run.set("--width", "32")
            .set("--height", "32")
            .set("--steps", "1")
            .set("--repeats", "1")
            .switch("--against-portable")
    };
    let [right, wrong] = [run(), run().env("SIMGPU_BREAK", "attention_wgmma")].map(Run::json);
    assert!(right["tensor_cores"]["bf16"] == "wgmma" && right["repeats_agree"] == true, "{right}");
    assert!(
        number(&right["portable_distance"]) < 0.01 && number(&wrong["portable_distance"]) > 0.02,
        "{right}\n{wrong}"
    );
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_synthetic_model_has_its_real_size_with_no_files() {
    let run = bench("flux2-klein-9b:q8").switch("--synthetic").on_gpu("sm_89").env("SIMGPU_VRAM", "8GB");
    // Its blocks are 9.27 GB, and the decoder's feature maps 1.34 GB.
    run.switch("--no-offload").within(Duration::from_secs(60)).assert_refused(&["synthetic", "needs 9.|needs 10."]);
}

fn load(device: &str) -> Run {
    let run = Run::of(&["bench", "load"]).set("--device", device).set("--repeats", "1");
    let file = run.input("weights.bin", vec![7; 9_000_001]);
    run.model(file)
}

#[test]
fn load_times_every_method_and_its_rates_follow() {
    let report = load("cpu").json();
    assert!(report["bytes"] == 9_000_001 && report["device"].is_null() && number(&report["staging_bytes"]) <= 512e6);
    let rows = report["methods"].as_array().unwrap();
    let cold = Vec::from_iter(rows.iter().filter(|row| row["cold"] == true).map(|row| row["method"].as_str().unwrap()));
    assert_eq!(cold, ["io_uring, direct", "io_uring, page cache", "threads, direct", "threads, page cache", "mmap"]);
    for row in rows {
        assert!((number(&row["gb_per_second"]) * number(&row["seconds"]) / 0.009_000_001 - 1.0).abs() < 1e-9, "{row}");
    }
}

#[test]
fn load_names_what_is_missing() {
    load("cpu").model("absent.gguf").assert_refused(&["absent.gguf", "no such file"]);
    load("cpu").model("flux-dev:q4").assert_refused(&["flux-dev:q4", "pull"]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn load_uploads_to_a_gpu_and_says_if_it_is_simulated() {
    assert!(String::from_utf8_lossy(&load("cuda").run().succeeded().stdout).contains("SIMULATED"));
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn kernels_times_each_shape_once_and_accounts_for_all_of_a_step() {
    let run = Run::of(&["bench", "kernels"]).model("demo").on_gpu("sm_89").set("--width", "16").set("--height", "16");
    let report = run.set("--device-text-encoders", "cpu").json();
    let step = Vec::from_iter(report["kernels"].as_array().unwrap().iter().filter(|row| row["stage"] == "step"));
    let flop = |row: &&Value| {
        number(&row["count"]) * number(&row["seconds"]) * row["tflop_per_second"].as_f64().unwrap_or(0.0)
    };
    // Six blocks of width 128 on 24 + 1 tokens, and the 32 channels in and out.
    let expected = 2.0 * (6.0 * 25.0 * (13.0 * 128.0 * 128.0 + 2.0 * 25.0 * 128.0) + 2.0 * 32.0 * 128.0);
    assert!((step.iter().map(flop).sum::<f64>() * 1e12 / expected - 1.0).abs() < 1e-9, "{report:#}");
    let attention = Vec::from_iter(step.iter().filter(|row| row["kernel"] == "attention_128"));
    assert!(attention.len() == 1 && attention[0]["count"] == 6 && report["simulated"] == true, "{report:#}");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn kernels_times_the_gemms_of_the_precision_that_is_asked_for() {
    let run = |arch| {
        let run = Run::of(&["bench", "kernels"]).model("demo").on_gpu(arch).set("--device-text-encoders", "cpu");
        run.set("--width", "16").set("--height", "16")
    };
    for precision in ["int8", "fp8"] {
        let report = run("sm_89").set("--precision", precision).json();
        let all = || report["kernels"].as_array().unwrap().iter();
        let rows = |prefix: String| all().filter(move |row| row["kernel"].as_str().unwrap().starts_with(&prefix));
        let flop = |row: &Value| number(&row["count"]) * number(&row["seconds"]) * number(&row["tflop_per_second"]);
        // The linear layers of six blocks of width 128, on 24 + 1 tokens.
        let expected = 2.0 * 6.0 * 25.0 * 13.0 * 128.0 * 128.0;
        let total: f64 = rows(format!("linear_{precision}_")).map(flop).sum();
        assert!((total * 1e12 / expected - 1.0).abs() < 1e-9, "{report:#}");
        assert!(rows("quantise".into()).any(|row| number(&row["gb_per_second"]) > 0.0), "{report:#}");
    }
    run("sm_86").set("--precision", "fp8").assert_refused(&["--precision fp8", "sm_86"]);
}

#[test]
fn kernels_needs_a_gpu() {
    Run::of(&["bench", "kernels"]).set("--device", "cpu").assert_refused(&["GPU", "--device"]);
}
