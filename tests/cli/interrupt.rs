//! Ctrl-C ends the command with 130 and leaves nothing half-written.

use crate::support::hub::tree;
use crate::support::{Picture, Run};

#[test]
fn ctrl_c_during_a_render_leaves_no_file() {
    let run = Run::long().set("--width", "512").set("--height", "512");
    let mut running = run.start();
    running.wait_for(|so_far| !so_far.stderr.is_empty());
    running.press_ctrl_c();

    let outcome = running.finish();
    assert_eq!(outcome.code(), Some(130), "{outcome}");
    assert_eq!((outcome.paths(), run.written()), (vec![], vec![]));
}

#[test]
fn ctrl_c_during_a_batch_keeps_the_finished_pictures_and_only_those() {
    let run = Run::quick().set("--batch", "1000");
    let mut running = run.start();
    running.wait_for(|so_far| so_far.paths().len() >= 2);
    running.press_ctrl_c();

    let outcome = running.finish();
    assert_eq!(outcome.code(), Some(130), "{outcome}");
    // The signal may come between a picture's rename and its line.
    let (written, announced) = (run.written(), outcome.paths());
    assert!(announced.iter().all(|name| written.iter().any(|file| file == name)), "{outcome}");
    assert!(written.len() <= announced.len() + 1, "{outcome}");
    for name in written {
        assert_eq!(Picture::open(&run.work(&name)).size, (48, 32));
    }
}

/// Each line is written as a phase ends or a slow one begins.
#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn ctrl_c_in_any_phase_on_a_gpu_leaves_no_image_and_no_part_of_a_cache_file() {
    let stages = ["open device", "load encoder", "\nencode", "load model", "prepare", "denoise"];
    let on = |arch| Run::demo("a ring").on_gpu(arch).set("--steps", "1").set("--width", "96").set("--height", "96");
    let others = [
        ("compiling kernels", on("sm_89").switch("--jit")),
        ("checking the wgmma", on("sm_90").set("--self-check", "1")),
        ("kernels against the CPU", on("sm_89").set("--self-check", "1")),
    ];
    for (line, run) in stages.map(|stage| (stage, on("sm_89"))).into_iter().chain(others) {
        let mut running = run.start();
        running.wait_for(|so_far| so_far.stderr.contains(line));
        running.press_ctrl_c();

        let outcome = running.finish();
        assert_eq!((outcome.code(), run.written()), (Some(130), vec![]), "{line}\n{outcome}");
        assert!(!tree(&run.home()).iter().any(|path| path.contains("/.")), "{line}");
    }
}
