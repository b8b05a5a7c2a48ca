//! FLUX 3's limits, and what is said of it.

use super::quick;
use crate::support::{Golden, Run};
use crate::tiny::flux3::path;

#[test]
fn what_is_past_its_limits_is_refused() {
    quick().set("--width", "4097").assert_refused(&["--width 4097", "4096"]);
    let eleven = (0..11).fold(quick(), |run, _| run.also("--reference", Golden::input("input-tall")));
    eleven.assert_refused(&["at most 10 references"]);
    let source = || quick().set("--image", Golden::input("input-tall"));
    source().set("--strength", "0.5").assert_refused(&["FLUX 3 Klein takes no --strength"]);
    quick().set("--control", Golden::input("input-tall")).assert_refused(&["takes no --control", "--reference"]);
}

#[test]
fn a_prompt_is_read_up_to_4096_tokens() {
    // Each digit is a token, and the template adds eight.
    for (digits, is_cut) in [(4096 - 8, false), (4096, true)] {
        let run = Run::of(&["batch"]).set("--model", path("klein")).set("--out-dir", "out").switch("--check");
        let jobs = run.input("jobs.txt", "7".repeat(digits));
        let outcome = run.model(jobs).run();
        assert_eq!(outcome.succeeded().stderr.contains("is cut at 4096 tokens"), is_cut, "{outcome}");
    }
}

#[test]
fn list_and_info_show_its_licence() {
    let listed = Run::of(&["list"]).run();
    let line = listed.succeeded().paths().into_iter().find(|line| line.starts_with("flux3-klein")).unwrap();
    assert!(line.contains("Kommunity"), "{line}");
    assert_eq!(Run::of(&["info"]).model("flux3-klein-base").json()["licence"], "FLUX Kommunity License 1.0");
}
