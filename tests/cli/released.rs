//! Files that a released fluxcore wrote. `tests/released` holds them, and they must never be written anew.

use std::path::Path;
use std::process::Command;

use crate::batch::{files, finished};
use crate::support::Run;

const FORMAT_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released");

#[test]
fn a_finished_batch_of_format_1_is_taken_up_with_nothing_to_render() {
    let released = Path::new(FORMAT_1);
    let run = Run::of(&["batch"]).model(released.join("jobs.jsonl")).set("--out-dir", "out").set("--device", "cpu");
    assert!(
        Command::new("cp").arg("-r").arg(released.join("pictures")).arg(run.work("out")).status().unwrap().success()
    );
    let before = run.work("out/cover.png").metadata().unwrap().modified().unwrap();
    assert!(finished(&run) == files(&released.join("pictures")));
    assert_eq!(run.work("out/cover.png").metadata().unwrap().modified().unwrap(), before);
}
