//! These models' fields in a job file.

use std::fs;

use serde_json::{Value, json};

use super::{FILL, PRO2, UNION, brief_dev, dev, dev_with, file, models, with_picture};
use crate::batch::{batch, finished, json_lines, manifest};
use crate::support::client::with;
use crate::support::drawing::{noise, png, quarters};
use crate::support::{Picture, Run};

/// A batch on FLUX.1 dev, with two pictures and a ControlNet beside its job file.
fn on_dev(jobs: &[Value]) -> Run {
    let run = batch("jobs.jsonl", "").set("--models-dir", models()).set("--width", "48").set("--height", "32");
    write_jobs(&run, jobs);
    run.input("a.png", png(quarters(48, 32)));
    run.input("b.png", png(noise(48, 32)));
    run.input("large.png", png(quarters(64, 64)));
    run.input("union.safetensors", fs::read(file(UNION)).unwrap());
    let folder = brief_dev(&run);
    run.set("--model", folder)
}

fn write_jobs(run: &Run, jobs: &[Value]) {
    let job = |fields: &Value| with(json!({"prompt": "a red fox", "seed": 7}), fields.clone());
    run.input("jobs.jsonl", json_lines(jobs.iter().map(job)));
}

#[test]
fn a_job_with_controls_or_a_schedule_has_the_pixels_of_a_run() {
    let controls = json!({
        "control_image": ["a.png", "b.png"], "control_model": ["union.safetensors", "flux-controlnet:pro2"],
        "control_mode": "depth", "control_scale": [0.5, 0.8], "control_start": [0, 0.5], "steps": 2,
    });
    let run = on_dev(&[controls, json!({"sigmas": [1, 0.3], "shift": 2})]);
    let (mut images, rows) = (finished(&run), manifest(&run));
    let mut image = |row: usize| Picture::decode(images.remove(rows[row]["file"].as_str().unwrap()).unwrap());

    let run = with_picture(dev(), "--control").picture("--control", "b.png", noise(48, 32)).set("--steps", "2");
    let run = run.set("--control-model", file(UNION)).also("--control-model", file(PRO2)).set("--control-mode", "2");
    let run = run.set("--control-scale", "0.5").also("--control-scale", "0.8");
    image(0).assert_same_pixels(&run.set("--control-start", "0").also("--control-start", "0.5").render());
    image(1).assert_same_pixels(&dev().unset("--steps").set("--sigmas", "1,0.3").set("--shift", "2").render());
}

#[test]
fn a_spreadsheet_gives_margins_with_commas() {
    let run = on_dev(&[]).set("--transformer", file(FILL));
    let jobs = run.input("jobs.csv", "prompt,seed,image,outpaint,name\na red fox,7,a.png,\"16,0,0,8\",wide.png\n");
    let expected = with_picture(dev_with(FILL), "--image").set("--outpaint", "16,0,0,8").render();
    Picture::decode(finished(&run.model(jobs)).remove("wide.png").unwrap()).assert_same_pixels(&expected);
}

#[test]
fn a_job_is_another_image_when_any_of_these_fields_changes() {
    let control =
        json!({"control_image": "a.png", "control_model": "union.safetensors", "control_mode": 0, "steps": 2});
    let kontext = json!({"kind": "kontext", "edit_images": ["large.png"], "reference_size": "native"});
    let fill = json!({"model": "flux-fill:bf16", "source_image": "a.png", "outpaint": [16, 0, 0, 0]});
    let changes = [
        (&control, json!({"control_image": "b.png"})),
        (&control, json!({"control_model": "flux-controlnet:union"})),
        (&control, json!({"control_mode": 1})),
        (&control, json!({"control_preprocess": "canny"})),
        (&control, json!({"control_scale": 0.5})),
        (&control, json!({"control_start": 0.5})),
        (&control, json!({"control_end": 0.5})),
        (&control, json!({"sigmas": [1, 0.3]})),
        (&control, json!({"shift": 2})),
        (&control, json!({"kind": "kontext", "guidance": 3.5})),
        (&control, json!({"redux_image": "a.png"})),
        (&control, json!({"redux_image": "b.png"})),
        (&control, json!({"redux_image": "a.png", "redux_scale": 0.5})),
        (&kontext, json!({"reference_size": "auto"})),
        (&fill, json!({"outpaint": [0, 0, 16, 0]})),
    ];
    let originals = [&control, &kontext, &fill].map(Value::clone);
    let run = on_dev(&originals);
    finished(&run);
    let changed = changes.iter().map(|(job, change)| with((*job).clone(), change.clone()));
    // The originals come last, so a change that did not count would take the place of one.
    write_jobs(&run, &Vec::from_iter(changed.chain(originals)));
    let outcome = run.switch("--check").run();
    assert!(outcome.succeeded().stderr.contains(&format!("3 done, and {} to render", changes.len())), "{outcome}");
}
