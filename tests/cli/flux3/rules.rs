//! FLUX 3's limits, and what is said of it.

use super::quick;
use crate::expand::{Chat, expanding, saying};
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
fn a_short_prompt_gets_a_hint_and_an_expanded_one_keeps_its_boxes() {
    assert_eq!(quick().run().succeeded().stderr.matches("--expand").count(), 1);
    let chat = Chat::new(|_| saying("A fox sleeps in deep snow."));
    let run = expanding(quick(), &chat).file("--expand-system", "system.txt", "Write a caption.");
    let (picture, outcome) = run.set("--box", "10,20,300,400:a fox").render_with_outcome();
    let prompt = picture.parameters()["prompt"].as_str().unwrap().to_owned();
    assert!(prompt.starts_with("A fox sleeps") && prompt.contains("[10, 20, 300, 400]"), "{prompt}");
    assert!(!outcome.stderr.contains("--expand"), "{outcome}");
    quick().words(&[&prompt]).render().assert_same_pixels(&picture);
}

#[test]
fn list_and_info_show_its_licence() {
    let listed = Run::of(&["list"]).run();
    let line = listed.succeeded().paths().into_iter().find(|line| line.starts_with("flux3-klein")).unwrap();
    assert!(line.contains("Kommunity"), "{line}");
    assert_eq!(Run::of(&["info"]).model("flux3-klein-base").json()["licence"], "FLUX Kommunity License 1.0");
}
