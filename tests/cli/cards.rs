//! Cards and drivers that differ from the usual ones of their target.

use std::fs;

use fluxcore::tensor::cuda::Target;
use serde_json::json;

use crate::support::client::small_run;
use crate::support::{Render, Run, kernels};

fn on(arch: &str) -> Run {
    small_run(1).on_gpu(arch).set("--device-text-encoders", "cpu").env("SIMGPU_SMS", "2")
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_later_card_of_a_family_runs_the_familys_kernels() {
    for (first, later, precision) in [("sm_100", "sm_103", "exact"), ("sm_120", "sm_121", "fp8")] {
        let [first, later] = [first, later].map(|arch| Render::new(on(arch).set("--precision", precision)));
        later.picture.assert_same_pixels(&first.picture);
        assert!(later.ran_natively("linear_tcgen05") || later.ran("linear_fp8"));
    }
    // Only the B200's own instructions multiply INT8.
    let recorded = on("sm_103").set("--precision", "int8").render().parameters();
    assert_eq!(
        [&recorded["tensor_cores"]["int8"], &recorded["tensor_cores"]["bf16"]],
        [&json!("mma.sync"), &json!("tcgen05")]
    );
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn blackwell_with_an_old_driver_compiles_with_12_9_and_says_why_a_newer_one_is_safer() {
    let (expected, outcome) = on("sm_120").render_with_outcome();
    outcome.assert_warns_only_of_the_size();

    // The cache holds modules of the fixed compiler, under the older one's name, only to save time.
    let old = on("sm_120").env("SIMGPU_DRIVER", "12.9");
    kernels::cache_the_slow_modules_as(&old.home().join(".cache/fluxcore"), Target(120), Target(89).compiler());
    let (picture, outcome) = old.render_with_outcome();
    assert!(outcome.stderr.contains("compiling kernels for sm_120 with NVRTC 12.9.86"), "{outcome}");
    outcome.assert_warns(&["12.9.86", "6111901", "driver 580"]);
    picture.assert_same_pixels(&expected);

    on("sm_90").env("SIMGPU_DRIVER", "12.4").render_with_outcome().1.assert_warns_only_of_the_size();
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_card_that_shares_the_hosts_memory_may_use_what_the_kernel_would_give_back() {
    let plan = |is_integrated| {
        let run = Run::of(&["plan"]).model("flux2-klein:q8").on_gpu("sm_121").env("SIMGPU_INTEGRATED", is_integrated);
        run.env("SIMGPU_VRAM", "4000GB").json()["budget_bytes"].as_f64().unwrap()
    };
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap();
    let ram = 1024.0 * meminfo.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap();
    assert!(plan("1") < ram && plan("0") > 3900e9);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_toolkits_stub_ahead_of_the_driver_is_not_loaded() {
    let run = on("sm_89");
    let stub = run.input("stubs/libcuda.so", "");
    let source = run.input("stub.c", "int cuInit(void) { return 34; }");
    let compiled = std::process::Command::new("cc").args(["-shared", "-o"]).args([&stub, &source]).status();
    assert!(compiled.unwrap().success());
    let path = format!("{}:{}", stub.parent().unwrap().display(), std::env::var("LD_LIBRARY_PATH").unwrap());
    run.env("LD_LIBRARY_PATH", path).render();
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_card_that_refuses_a_context_is_named() {
    let run = on("sm_89,sm_86").set("--device", "cuda:1");
    let log = run.input("calls", "");
    let run = run.env("SIMGPU_CALLS", &log);
    run.render();
    let calls = fs::read_to_string(&log).unwrap();
    let retain = calls.lines().position(|call| call == "cuDevicePrimaryCtxRetain").unwrap() + 1;
    run.env("SIMGPU_FAIL", retain.to_string()).assert_fails(&["GPU 1", "sm_86", "refuses a context"]);
}
