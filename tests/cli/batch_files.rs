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
    assert!(images("PROMPTS.TXT", "a red café\r\r\n \r\na blue ring".into()) == clean);
    assert!(images("mac.txt", "a red cafe\u{301}\r\u{200b}\ra blue ring".into()) == clean);
}

#[test]
fn chinese_in_utf_16_is_read_and_a_code_page_is_not_guessed() {
    let run = batch("jobs.txt", Vec::from_iter("\u{feff}晴空映照\r\n".encode_utf16().flat_map(u16::to_le_bytes)));
    finished(&run);
    assert_eq!(manifest(&run)[0]["prompt"], "晴空映照");
    batch("jobs.txt", b"a ring\r\n\xea\xee\xf2\r\n").assert_refused(&["jobs.txt", "line 2", "save it as UTF-8"]);
}

#[test]
fn a_table_gives_the_images_of_the_same_jobs_in_json_however_it_was_saved() {
    let images = |name, text: &str| {
        Vec::from_iter(finished(&batch(name, text)).into_iter().filter(|(name, _)| name.ends_with(".png")))
    };
    let jobs = [
        json!({"prompt": "a red, \"big\"\nring", "seed": 1234, "guidance": 0.5}),
        json!({"prompt": "7", "name": "007", "embed_metadata": false}),
    ];
    let (expected, cell) = (images("jobs.jsonl", &json_lines(jobs)), "\"a red, \"\"big\"\"\nring\"");
    for (name, text) in [
        ("jobs.csv", format!("prompt,seed,guidance,name,embed_metadata\n{cell},1234,0.5,,\n7,,,007,false")),
        ("JOBS.CSV", format!("\u{feff}sep=;\nMy prompt list;;\n;;\nSeed; PROMPT ;Guidance Scale;Name;Embed Metadata;\n1.234;{cell};0,5\n;;;;\n;7;;007;FALSE;\n").replace('\n', "\r\n")),
        ("jobs.txt", format!("\tprompt\tseed\tguidance\toutput\tembedMetadata\n0\t{cell}\t1234.0\t.5\n\n1\t7\t\t\t007\t0\n")),
    ] {
        assert!(images(name, &text) == expected, "{text}");
    }
    let pandas = json_lines([json!({"prompt": "a red, \"big\"\nring", "seed": 1234.0, "guidance": 0.5, "name": null})]);
    assert!(expected.contains(&images("pandas.jsonl", &pandas)[0]));
    assert!(images("one.csv", "Prompt\na red, big ring\n\"a, b\"\n") == images("one.txt", "a red, big ring\na, b\n"));
}

#[test]
fn a_table_that_is_unclear_is_refused_by_its_line() {
    for (text, words) in [
        ("a ring,1\n", &["no column", "`prompt`", ".txt"][..]),
        ("prompt,widht\n\na ring,32\n", &["line 3", "Did you mean `width`"]),
        ("prompt,seed\n\"a\nring\",1\na red, ring,1\n", &["line 4", "no heading", "quotes"]),
        ("prompt,seed\n\"a ring,1\na cross,2\n", &["line 2", "quotes"]),
        ("prompt,seed\na ring,1.23457E+11\n", &["line 2", "lost digits"]),
        ("prompt;seed\na ring;1.000\n", &["line 2", "two ways"]),
        ("PK\x03\x04", &["workbook", "CSV"]),
    ] {
        batch("jobs.csv", text).assert_refused(words);
    }
}

#[test]
fn every_bad_line_is_named_before_anything_is_rendered() {
    let lines = [
        (r#"{"prompt": "fine", "name": "a"}"#, ""),
        ("", ""),
        (r#"{"prompt": "x", "widht": 32}"#, "Did you mean `width`?"),
        (r#"{"prompt": "x", "width": 0}"#, "width 0 is out of range"),
        (r#"{"prompt": "x",}"#, "trailing comma at column"),
        ("{“prompt”: “x”}", "straight quotes"),
        ("a red circle", "expected a JSON object"),
        (r#"{"prompt": "x", "model": "flux-shcnell"}"#, "Did you mean flux-schnell"),
        (r#"{"prompt": "x", "source_image": "gone.png"}"#, "gone.png: no such file"),
        (r#"{"prompt": "x", "name": "../up"}"#, "`name` cannot be"),
        (r#"{"prompt": "x", "name": "A.png"}"#, "line 1 has the name A.png too"),
        (r#"{"prompt": "x", "seed": 1, "seed": 2}"#, "`seed` is given twice"),
        (r#"{"prompt": "x", "lora": 1}"#, "`lora`: invalid type"),
        (r#"{"prompt": "x", "mask": "cat--mask.png"}"#, "/cat--mask.png: no such file"),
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
