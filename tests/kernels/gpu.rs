//! The compiled kernels, through `fluxcore verify` on the simulated GPU.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use fluxcore::Effort;
use fluxcore::tensor::cuda::{Dispatcher, GpuSpec, Target, cubins};
use fluxcore::verify::{Case, Kind, Spacing, cases, full_card_cases};
use serde_json::Value;

fn cases_for(target: Target) -> impl Iterator<Item = Case> {
    let all = cases().into_iter().chain(full_card_cases(1, Effort::Quick));
    all.filter(move |case| case.runs_on(&crate::card_of(target)))
}

/// Returns a `fluxcore verify` command that none of the user's settings or records reaches.
fn verifier(home: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fluxcore"));
    let driver = std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH");
    command.arg("verify").env_clear().envs(driver).env("HOME", home).env("FLUXCORE_EFFORT", "quick");
    command
}

/// Runs every case, and returns the simulator's report of each launch and how often the host waited for the card.
fn verify(target: Target, flags: &[&str]) -> (Vec<Value>, usize) {
    let home = tempfile::tempdir().unwrap();
    let (report, mut command) = (home.path().join("report.jsonl"), verifier(home.path()));
    let calls = home.path().join("calls");
    command.args(flags).env("SIMGPU_REPORT", &report).env("SIMGPU_CALLS", &calls);
    let output = command.env("SIMGPU_ARCH", target.to_string()).env("SIMGPU_VRAM", "62GB").output().unwrap();
    let [table, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{target}:\n{table}\n{log}");
    let is_run = |case: &Case| !(flags.contains(&"--far") && matches!(case.kind, Kind::FullCard { .. }));
    assert!(table.ends_with(&format!("\n{} passed, 0 failed\n", cases_for(target).filter(is_run).count())), "{table}");
    let [launches, calls] = [report, calls].map(|file| std::fs::read_to_string(file).unwrap());
    // A copy that is not asynchronous waits too.
    let waits = |call: &&str| call.contains("Synchronize") || call.contains("Memcpy") && !call.contains("Async");
    (launches.lines().map(|line| serde_json::from_str(line).unwrap()).collect(), calls.lines().filter(waits).count())
}

/// Returns the name of each kernel that computes something, and what ptxas says of it.
fn ptxas_reports(target: Target) -> Vec<(&'static str, &'static str)> {
    let modules = Vec::from_iter(cubins::EMBEDDED.iter().filter(|module| module.target == target));
    let wanted = cubins::MODULES.iter().filter(|(name, _)| target.arch(name).is_some());
    assert_eq!(modules.len(), wanted.count(), "{target} is not embedded; scripts/test sees to that");
    let entries = modules.into_iter().flat_map(|module| module.log.split("Compiling entry function '").skip(1));
    entries.map(|entry| entry.split_once('\'').unwrap()).filter(|(name, _)| !name.starts_with("peak_")).collect()
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn every_kernel_matches_the_cpu_on_every_target_with_few_waits_and_no_bank_conflict_in_a_main_loop() {
    for target in Target::all() {
        // Seeds choose shapes, and the portable kernels have one source, so one target tries more of them.
        let rounds = if target == Target(89) { 3 } else { 2 };
        let (launches, waits) = verify(target, &["--rounds", &rounds.to_string()]);
        println!("{target} waits {} times a round", waits / rounds);
        assert!((100..10_000).contains(&(waits / rounds)), "{target} waits {waits} times in {rounds} rounds");
        let launched = BTreeSet::from_iter(launches.iter().map(|launch| launch["kernel"].as_str().unwrap()));
        assert_eq!(launched, ptxas_reports(target).into_iter().map(|(name, _)| name).collect());

        for launch in
            launches.iter().filter(|launch| ["mma", "wgmma", "tcgen05_mma"].iter().any(|key| launch[key] != 0))
        {
            assert_eq!(launch["main_loop_bank_conflicts"], 0, "{launch}");
            assert!(launch["worst_conflict"].as_u64().unwrap() <= 2, "{launch}");
        }
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn offsets_past_32_bits_are_right_on_every_target() {
    for target in Target::all() {
        verify(target, &["--rounds", "1", "--far"]);
    }
}

/// Ada's tensor cores keep the fewest bits, and Hopper's as few in FP8.
#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_tolerances_allow_for_what_real_tensor_cores_drop() {
    for (arch, filter) in [("sm_89", ""), ("sm_90", "FP8")] {
        let home = tempfile::tempdir().unwrap();
        let mut command = verifier(home.path());
        command.args(["--rounds", "1", filter]).env("SIMGPU_ARCH", arch).env("SIMGPU_TRUNCATE", "1");
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
    }
}

#[test]
#[ignore = "needs a CUDA compiler at build time: run scripts/test"]
fn no_kernel_spills_or_has_a_stack_and_each_has_a_ragged_case() {
    for target in Target::all() {
        let ragged = crate::kernels_of(cases_for(target).filter(|case| case.kind == Kind::Ragged), target);
        let reports = ptxas_reports(target);
        assert_eq!(ragged, reports.iter().map(|(name, _)| name.to_string()).collect());
        for (name, report) in reports {
            let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
            assert!(report.contains(clean), "{name} on {target}: {report}");
        }
    }
}

#[test]
fn each_native_kernel_has_a_ragged_case_in_which_every_block_takes_three_tiles() {
    for (target, kernels) in [(Target(90), 10), (Target(100), 10)] {
        let ragged = cases().into_iter().filter(|case| case.kind == Kind::Ragged);
        let variants = Vec::from_iter(ragged.flat_map(|case| case.variants(&crate::card_of(target), 0, Spacing::Near)));
        let native = || variants.iter().flat_map(|variant| variant.launches()).filter(|launch| launch.group.is_some());
        let busy = native().filter(|launch| launch.tiles >= 3 * launch.blocks()).map(|launch| launch.kernel);
        let all = BTreeSet::from_iter(native().map(|launch| launch.kernel));
        assert_eq!((all.len(), BTreeSet::from_iter(busy)), (kernels, all));
    }
}

#[test]
fn the_full_card_cases_give_every_sm_several_tiles_of_each_kernel_that_does_a_steps_work() {
    let native = |name: &str| {
        let gemms = ["bf16", "int8", "fp8"].map(|kind| [128, 256].map(|n| format!("linear_{name}_{kind}_128x{n}")));
        let others = [format!("attention_{name}"), format!("conv_{name}_128x128"), format!("conv_{name}_128x256")];
        [gemms.concat(), others.into()].concat()
    };
    let tcgen05 = [native("tcgen05"), vec!["linear_tcgen05_fp4_128x256".into()]].concat();
    let portable = [
        "linear_heads_adjacent_128x128",
        "linear_heads_adjacent_256x128",
        "linear_residual_64x128",
        "linear_residual_96x128",
        "linear_gated_256x128",
        "linear_int8_plain_256x128",
        "linear_fp8_residual_128x128",
        "qmatmul_q8_0",
        "attention_128",
        "conv_tiled_128x128",
    ];
    for (name, expected) in [("h100", native("wgmma")), ("b200", tcgen05), ("l40s", portable.map(String::from).into())]
    {
        // The shapes follow the number of SMs, and a few keep the inputs small.
        let card = Dispatcher::new(GpuSpec { multiprocessors: 6, ..GpuSpec::named(name) });
        let is_needed = |case: &Case| name == "l40s" || matches!(case.kind, Kind::FullCard { required_for: Some(_) });
        let cases = full_card_cases(6, Effort::Full).into_iter().filter(is_needed);
        let launches = cases.flat_map(|case| case.variants(&card, 0, Spacing::Near)).flat_map(|variant| {
            let busy = variant.launches().filter(|launch| launch.tiles.max(launch.blocks()) >= 2 * 6);
            Vec::from_iter(busy.map(|launch| launch.kernel))
        });
        let missing = &BTreeSet::from_iter(expected) - &launches.collect();
        assert!(missing.is_empty(), "{name}: {missing:?}");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_trap_fails_only_the_cases_of_its_own_kernel() {
    let (home, card) = (tempfile::tempdir().unwrap(), crate::card_of(Target(89)));
    let mut command = verifier(home.path());
    let output = command.args(["--rounds", "1", "norm"]).env("SIMGPU_BREAK", "rms_norm:trap").output().unwrap();
    let table = String::from_utf8(output.stdout).unwrap();
    let (mut trapped, chosen) = (vec![], cases().into_iter().filter(|case| case.name.to_lowercase().contains("norm")));
    for (case, line) in chosen.zip(table.lines().skip(2)).filter(|(_, line)| !line.ends_with("has no such kernel")) {
        let mut kernels = case.variants(&card, 0, Spacing::Near).into_iter().flat_map(|variant| variant.kernels());
        let traps = kernels.any(|kernel| kernel.contains("rms_norm"));
        assert!(
            line.starts_with(&case.name) && line.contains("FAILED") == traps && line.ends_with("ok") != traps,
            "{table}"
        );
        trapped.push(traps);
    }
    assert!(trapped.windows(2).any(|pair| pair == [true, false]) && output.status.code() == Some(1), "{table}");
}
