//! Boxes: in a prompt's own JSON, and as `--box` and `boxes`.

use serde_json::{Value, json};

use crate::batch::{batch, finished, manifest};
use crate::expand::{Chat, expanding, saying};
use crate::support::Picture;
use crate::support::client::{Served, server, small, small_run, with};

const LAID_OUT: &str =
    r#"a red\nring <ring_1> [{"id": "ring_1", "bbox": [0, 0, 500, 500], "desc": "\"ONE\nTWO\" in C:\\new"}]"#;

#[test]
fn a_prompt_with_boxes_reaches_the_model_unchanged_from_run_and_from_a_plain_line() {
    assert_eq!(small_run(1).words(&[LAID_OUT]).render().text("mold:prompt"), LAID_OUT);
    let run = batch("jobs.txt", format!("{LAID_OUT}\na red\\nring [in a bbox]\n"));
    finished(&run);
    let prompts = Vec::from_iter(manifest(&run).iter().map(|row| row["parameters"]["prompt"].clone()));
    assert_eq!(prompts, [LAID_OUT, "a red\nring [in a bbox]"]);
}

#[test]
fn molds_route_keeps_boxes_and_undoes_its_clients_doubling_where_that_broke_them() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    for prompt in [LAID_OUT.into(), LAID_OUT.replace('\\', "\\\\")] {
        let image = client.generate(&with(small(1), json!({"prompt": prompt}))).image();
        assert_eq!(Picture::decode(image).text("mold:prompt"), LAID_OUT);
    }
}

#[test]
fn a_box_is_checked_and_a_model_that_reads_none_refuses_it_by_name() {
    for (text, words) in [
        ("0,0,500,500:a ring", &["Klein", "takes no --box", "FLUX 3"][..]),
        ("0.1,0.1,0.5,0.5:a ring", &["--box", "whole numbers from 0 to 1000"]),
        ("0,0,500:a ring", &["TOP,LEFT,BOTTOM,RIGHT:TEXT"]),
        ("0,0,500,1024:a ring", &["--box: box 1", "1024", "0 to 1000"]),
        ("500,0,500,9:a ring", &["top at 500", "bottom at 500"]),
        ("0,600,500,100:a ring", &["left at 600", "right at 100"]),
        ("0,0,500,500: ", &["no text"]),
        (&format!("0,0,500,500:{}", "a".repeat(1001)), &["1000 bytes"]),
    ] {
        small_run(1).set("--box", text).assert_refused(words);
    }
    (0..33).fold(small_run(1), |run, _| run.also("--box", "0,0,9,9:a ring")).assert_refused(&["33 boxes", "32"]);
    small_run(1).words(&[LAID_OUT]).set("--box", "0,0,9,9:a ring").assert_refused(&["boxes of its own", "--box"]);
}

#[test]
fn the_field_takes_objects_and_the_flags_text() {
    let run = server();
    let Served { client, .. } = &Served::start(&run);
    for (boxes, words) in [
        (json!([{"bbox": [0, 0, 500, 500], "desc": "a ring"}, "0,0,9,9:a cross"]), "takes no boxes"),
        (json!("0,0,500,500:a ring"), "takes no boxes"),
        (json!(["0,0,9,9:a cross", {"bbox": [0, 0, 500, 1001], "desc": "a ring"}]), "boxes: box 2 has an edge at 1001"),
        (json!([{"bbox": [0.1, 0.1, 0.5, 0.5], "desc": "a ring"}]), "whole numbers from 0 to 1000"),
    ] {
        client.generate(&with(small(1), json!({"boxes": boxes}))).assert_error(422, "VALIDATION_ERROR", words);
    }
    client.generate(&with(small(1), json!({"boxes": []}))).image();
    batch("jobs.csv", "prompt,box\na ring,\"0,0,9,9:a ring\"\n").assert_refused(&["line 2", "takes no boxes"]);
}

#[test]
fn a_prompts_own_boxes_survive_expansion_and_one_that_cites_them_all_is_not_expanded() {
    let chat = Chat::new(|_| saying(r#"a blue ring <ring_1> [{"id":"ring_1","bbox":[9,9,99,99],"desc":"blue"}]"#));
    let parameters = |prompt: &str| expanding(small_run(1).words(&[prompt]), &chat).render().parameters();
    let finished = parameters(LAID_OUT);
    assert_eq!((&finished["prompt"], &finished["original_prompt"]), (&json!(LAID_OUT), &Value::Null));
    assert!(chat.asked().is_empty());

    assert_eq!(
        parameters(&LAID_OUT.replace(" <ring_1>", ""))["prompt"],
        r#"a blue ring <ring_1> [{"id": "ring_1", "bbox": [0, 0, 500, 500], "desc": "blue"}]"#
    );
    assert!(chat.asked()[0]["messages"][1]["content"].as_str().unwrap().contains("[0, 0, 500, 500]"));
    expanding(small_run(1).words(&[LAID_OUT.trim_end_matches(']')]), &chat).assert_refused(&["valid JSON", "--expand"]);
}
