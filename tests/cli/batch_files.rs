//! Job files as people write them.

use image::{Rgb, RgbImage};
use serde_json::json;

use crate::batch::{batch, finished, json_lines, manifest};
use crate::support::client::small_run;
use crate::support::drawing;

#[test]
fn a_file_from_windows_gives_the_images_of_a_clean_one() {
    let images = |name, bytes: Vec<u8>| {
        let mut files = finished(&batch(name, bytes));
        files.remove("manifest.jsonl");
        files
    };
    let clean = images("prompts.txt", "a red café\na blue ring\n".into());
    let json = "\u{feff}\r\n{\"prompt\": \"a red café\"}  \r\n\r\n{\"prompt\": \"a blue ring\"}";
    assert!(
        clean.len() == 2 && images("jobs.jsonl.txt", json.encode_utf16().flat_map(u16::to_le_bytes).collect()) == clean
    );
    assert!(images("PROMPTS.TXT", b"a red caf\xe9\r\n \r\na blue ring".into()) == clean);
    assert!(images("mac.txt", "a red cafe\u{301}\r\u{200b}\ra blue ring".into()) == clean);
}

#[test]
fn every_bad_line_is_named_before_anything_is_rendered() {
    let lines = [
        (r#"{"prompt": "fine", "name": "a"}"#, ""),
        ("", ""),
        (r#"{"prompt": "x", "widht": 32}"#, "Did you mean `width`?"),
        (r#"{"prompt": "x", "width": 33}"#, "width 33 is not a positive multiple"),
        (r#"{"prompt": "x",}"#, "trailing comma at column"),
        ("{“prompt”: “x”}", "straight quotes"),
        ("a red circle", "expected a JSON object"),
        (r#"{"prompt": "x", "model": "flux-shcnell"}"#, "Did you mean flux-schnell"),
        (r#"{"prompt": "x", "source_image": "gone.png"}"#, "gone.png: no such file"),
        (r#"{"prompt": "x", "name": "../up"}"#, "`name` cannot be"),
        (r#"{"prompt": "x", "name": "A.png"}"#, "line 1 has the name A.png too"),
        (r#"{"prompt": "x", "seed": 1, "seed": 2}"#, "duplicate field `seed`"),
        (r#"{"prompt": "x", "lora": "style.safetensors"}"#, "`lora`: invalid type"),
        (r#"{"seed": 1}"#, "no `prompt`"),
    ];
    let run = batch("jobs.jsonl", lines.map(|(line, _)| line).join("\n"));
    let outcome = run.run();
    outcome.assert_error(2, &["jobs.jsonl", "nothing was rendered"]);
    for (number, (_, words)) in (1..).zip(lines) {
        let said = outcome.stderr.lines().find(|line| line.starts_with(&format!("  line {number}: ")));
        assert!(
            said.map_or(words.is_empty(), |said| said.contains(words) && !words.is_empty()),
            "line {number}\n{outcome}"
        );
    }
    assert!(run.written().is_empty());
}

#[test]
fn a_file_that_is_no_list_of_jobs_is_refused() {
    batch("jobs.txt", "\r\n \n").assert_refused(&["jobs.txt", "no jobs"]);
    batch("jobs.json", "[\n {\"prompt\": \"x\"}\n]").assert_refused(&["jobs.json", "a line of its own"]);
    batch("jobs.txt", r"{\rtf1\ansi a ring}").assert_refused(&["plain text"]);
    batch("jobs.txt", "{'prompt': 'a ring'}").assert_refused(&["line 1", "JSON"]);
    batch("jobs.png", drawing::png(RgbImage::new(8, 8))).assert_refused(&["jobs.png", "line"]);
    batch("jobs.txt", "x").model("nowhere.txt").assert_refused(&["nowhere.txt"]);
    let run = batch("jobs.txt", "x");
    let file = run.input("file", "");
    run.set("--out-dir", file).assert_refused(&["--out-dir"]);
}

#[test]
fn paths_are_relative_to_the_file_and_a_prompt_stays_text_in_a_name() {
    let picture = RgbImage::from_fn(64, 64, |x, y| Rgb([4 * x as u8, 4 * y as u8, 0]));
    let edit = json!({"prompt": "a red circle", "seed": 1, "edit_images": ["refs/a.png"], "name": "edit"});
    let run = batch("jobs.jsonl", json_lines([edit, json!({"prompt": "../../$(x) -rf\n狐", "output_format": "jpeg"})]));
    run.input("refs/a.png", drawing::png(picture.clone()));
    assert!(finished(&run)["edit.png"] == small_run(1).picture("--reference", "a.png", picture).render().bytes);
    let file = manifest(&run)[1]["file"].as_str().unwrap().to_owned();
    assert!(file.starts_with("x-rf-狐-") && file.ends_with(".jpg"), "{file}");
}

#[test]
fn jobs_may_come_from_a_pipe() {
    assert_eq!(finished(&batch("unused", "").model("-").stdin("[best] a sign that says \"prompt\"\n")).len(), 2);
}
