//! The compiled conformance cases, as they are and with bugs planted in them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::case::{Verdict, run};

fn corpus() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/corpus")
}

/// Runs a case with every `from` in its PTX replaced by `to`, and checks how it fails.
#[track_caller]
fn assert_mutant_fails(case: &str, from: &str, to: &str, phrase: &str) {
    let mutant = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(corpus().join(case)).unwrap().map(Result::unwrap) {
        fs::write(mutant.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let ptx = mutant.path().join("kernel.ptx");
    fs::write(&ptx, fs::read_to_string(&ptx).unwrap().replace(from, to)).unwrap();
    let error = run(mutant.path(), false).unwrap_err().to_string();
    assert!(error.contains(phrase), "{error}");
}

#[test]
fn every_case_passes() {
    let entries = fs::read_dir(corpus()).unwrap().map(|entry| entry.unwrap().path());
    let cases = Vec::from_iter(entries.filter(|path| path.join("case.json").exists()));
    assert_eq!(cases.len(), 27);
    for case in cases {
        assert_eq!(run(&case, false).map_err(|error| error.to_string()), Ok(Verdict::Passed), "{}", case.display());
    }
}

#[test]
fn cases_also_run_through_the_driver_api_where_the_card_allows() {
    // SAFETY: the library has no initialisers. Cargo puts it on the path, and once loaded it answers as an sm_89.
    let _driver = unsafe { libloading::Library::new("libsimgpu.so") }.unwrap();
    let verdicts =
        ["sm86_mm_bf16_small", "sm89_convert", "sm120_mm_bf16"].map(|case| run(&corpus().join(case), true).unwrap());
    assert_eq!(verdicts, [Verdict::Passed, Verdict::Passed, Verdict::ForAnotherCard]);
}

#[test]
fn a_dropped_transpose_gives_wrong_numbers() {
    assert_mutant_fails("sm120_mm_bf16", ".trans", "", "out: element");
}

#[test]
fn a_pipeline_that_waits_for_too_few_groups_is_caught() {
    assert_mutant_fails("sm86_mm_bf16_ragged", "cp.async.wait_group 2", "cp.async.wait_group 3", "still in flight");
}

#[test]
fn a_pipeline_without_barriers_is_caught() {
    assert_mutant_fails("sm86_mm_bf16_small", "bar.sync 0;", "", "a barrier is missing");
}

#[test]
fn a_wgmma_that_takes_b_in_the_wrong_order_gives_wrong_numbers() {
    assert_mutant_fails("sm90_wgmma_held_kn", "1, 1, 1;", "1, 1, 0;", "out: element");
}

#[test]
fn a_wrong_selector_or_signedness_gives_wrong_numbers() {
    assert_mutant_fails("sm120_cuda_selectors", "{0, 3}", "{0, 2}", "out: element");
    assert_mutant_fails("sm80_cuda_int4", "u4.s4", "s4.s4", "unsigned_out: element");
}

#[test]
fn a_pair_whose_commit_reaches_only_its_leader_deadlocks() {
    let commit = ".multicast::cluster.b64 [%r39], %rs1;";
    assert_mutant_fails("sm100_tcgen05_pair", commit, ".b64 [%r39];", "waits for the mbarrier at 0x100");
}
