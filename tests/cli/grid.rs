//! Contact sheets, and the pace of a batch.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use fluxcore::batch::Pace;
use serde_json::json;

use crate::batch::{batch, files, json_lines, manifest};
use crate::previews::on_terminal;
use crate::support::client::{Served, server, small_run};
use crate::support::{Picture, Run};

/// Asserts that a cell of a sheet shows a 32x16 image. A cell's pitch is 264 across and `pitch` down, after a margin of 8.
#[track_caller]
fn assert_shows(sheet: &Picture, [column, row]: [usize; 2], pitch: usize, image: &Picture) {
    let start = |y: usize| 3 * ((8 + row * pitch + y) * sheet.size.0 as usize + 8 + column * 264);
    let shown = (0..16).flat_map(|y| &sheet.rgb[start(y)..][..3 * 32]);
    let error: usize = shown.zip(&image.rgb).map(|(a, b)| usize::from(a.abs_diff(*b))).sum();
    assert!(error < 6 * image.rgb.len(), "the mean error is {}", error / image.rgb.len());
}

fn sheets(run: &Run) -> Vec<String> {
    files(&run.work("out/grid")).into_keys().collect()
}

#[test]
fn a_runs_sheet_shows_its_images_in_order_and_is_the_same_from_a_server() {
    let run = || small_run(5).set("--batch", "3").switch("--grid");
    let (local, host) = (run(), server());
    assert_eq!(local.run().succeeded().paths(), ["out-0.png", "out-1.png", "out-2.png"]);
    let sheet = Picture::open(&local.work("out-grid.jpg"));
    for (index, cell) in [[0, 0], [1, 0], [0, 1]].into_iter().enumerate() {
        assert_shows(&sheet, cell, 44, &Picture::open(&local.work(&format!("out-{index}.png"))));
    }
    let served = Served::start(&host);
    let remote = run().set("--host", served.client.address());
    remote.run().succeeded();
    assert!(fs::read(remote.work("out-grid.jpg")).unwrap() == sheet.bytes);

    small_run(5).switch("--grid").render_with_outcome().1.assert_warns(&["--grid", "--batch"]);
}

#[test]
fn a_run_replaces_only_an_untouched_sheet_and_only_with_overwrite() {
    let run = small_run(5).set("--batch", "2").switch("--grid").switch("--overwrite");
    fs::write(run.work("out-grid.jpg"), "mine").unwrap();
    for _ in 0..2 {
        run.run().succeeded();
        assert_eq!(run.written(), ["out-0.png", "out-1.png", "out-grid-1.jpg", "out-grid.jpg"]);
    }
    assert_eq!(fs::read(run.work("out-grid.jpg")).unwrap(), b"mine");
    let run = run.unset("--overwrite");
    ["out-0.png", "out-1.png"].iter().for_each(|name| fs::remove_file(run.work(name)).unwrap());
    assert!(run.run().succeeded().stderr.contains("out-grid-2.jpg"));
}

#[test]
fn a_finished_folder_gets_its_sheet_which_is_redrawn_only_if_it_would_change_and_never_over_an_edit() {
    let jobs = json_lines([json!({"prompt": "a red ring", "name": "grid"}), json!({"prompt": "a blue cross"})]);
    let run = batch("jobs.jsonl", jobs);
    run.run().succeeded();
    let rows = manifest(&run);
    let run = run.switch("--grid");
    let path = run.work("out/grid/jobs.jsonl.001.jpg");
    assert_eq!(run.run().succeeded().paths(), ["out/manifest.jsonl"]);
    assert_eq!(manifest(&run), rows);
    let images = Vec::from_iter(rows.iter().map(|row| run.work("out").join(row["file"].as_str().unwrap())));
    (0..2).for_each(|column| assert_shows(&Picture::open(&path), [column, 0], 60, &Picture::open(&images[column])));

    let inode = || path.metadata().unwrap().ino();
    let first = inode();
    run.run().succeeded();
    assert_eq!(inode(), first);
    fs::copy(&images[0], &images[1]).unwrap();
    run.run().succeeded();
    assert_shows(&Picture::open(&path), [1, 0], 60, &Picture::open(&images[0]));

    let edited = [fs::read(&path).unwrap(), b"a note".into()].concat();
    fs::write(&path, &edited).unwrap();
    run.run().succeeded();
    assert!(fs::read(&path).unwrap() == edited);
    assert_eq!(sheets(&run), ["jobs.jsonl.001-1.jpg", "jobs.jsonl.001.jpg"]);
}

#[test]
fn a_sheet_shows_no_prompt_that_its_image_keeps_back() {
    // The demo draws the same for any word that it does not know.
    let sheet = |word: &str, has_metadata| {
        let job = json!({"prompt": format!("a ring {word}"), "seed": 1, "embed_metadata": has_metadata});
        let run = batch("jobs.jsonl", json_lines([job])).switch("--grid");
        run.run().succeeded();
        Picture::open(&run.work("out/grid/jobs.jsonl.001.jpg")).rgb
    };
    assert!(sheet("secret", false) == sheet("hidden", false));
    assert!(sheet("secret", true) != sheet("hidden", true));
}

#[test]
fn the_last_shard_writes_a_sheet_for_each_hundred_images_and_a_shorter_file_drops_the_spare_one() {
    let run = batch("jobs.txt", "a red ring\n").set("--batch", "101").switch("--grid").set("--shard", "0/2");
    assert!(run.run().succeeded().stderr.contains("50 images are still to come") && !run.work("out/grid").exists());
    let run = run.set("--shard", "1/2");
    run.run().succeeded();
    assert_eq!(sheets(&run), ["jobs.txt.001.jpg", "jobs.txt.002.jpg"]);
    assert_eq!(Picture::open(&run.work("out/grid/jobs.txt.001.jpg")).size, (8 + 10 * 264, 8 + 10 * 60));
    let run = run.set("--batch", "4");
    run.run().succeeded();
    assert_eq!(sheets(&run), ["jobs.txt.001.jpg"]);
}

#[test]
fn the_pace_leaves_out_loading_and_is_steady_when_devices_finish_together() {
    let mut pace = Pace::new(1000, 1);
    let mut at = |seconds| pace.count(Duration::from_secs(seconds));
    assert_eq!(at(120), "30.0 images an hour, 33:18:00 left");
    assert_eq!(at(125), "12.0 images a minute, 1:23:10 left");
    assert_eq!((1..=32).map(|image| at(125 + 10 * image)).last().unwrap(), "6.0 images a minute, 2:41:00 left");

    let mut pace = Pace::new(100, 4);
    let all = Vec::from_iter((0..40).map(|image| pace.count(Duration::from_secs(60 + image / 4 * 2))));
    assert!(all[7..].iter().all(|outlook| outlook.starts_with("2.0 images a second")), "{all:?}");
}

#[test]
fn a_log_and_a_terminal_both_show_the_rate_and_the_time_left() {
    let run = || batch("jobs.txt", "a red ring\n").set("--batch", "3").env("TERM", "xterm");
    let log = run().run().succeeded().stderr.clone();
    let last = log.lines().find(|line| line.starts_with("3 of 3: ")).unwrap();
    assert!(last.contains(" images a") && last.ends_with(", 0:00:00 left)"), "{log}");
    let (_, _, shown) = on_terminal(run(), None);
    assert!(shown.contains(" images a") && shown.contains(" left") && !shown.contains("3 of 3: "), "{shown}");
}
