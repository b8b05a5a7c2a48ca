//! Models with the same tensors are told apart by `--kind`, a tag, an index or a name, in that order.

use std::fs;

use serde_json::Value;

use super::{CANNY, FILL, KONTEXT, brief_dev, change_index, dev, dev_with, file, models, with_picture, with_reference};
use crate::support::Run;
use crate::tiny;

/// The kind that the image records, and its guidance.
fn outcome(run: Run) -> (Value, f64) {
    let mut set = run.render().parameters();
    (set["kind"].take(), set["guidance"].as_f64().unwrap())
}

fn renamed(run: Run, stem: &str, name: &str) -> Run {
    run.file("--transformer", name, fs::read(file(stem)).unwrap())
}

#[test]
fn kontext_is_known_by_the_flag_its_tag_its_index_or_its_name() {
    let indexed = dev();
    change_index(&brief_dev(&indexed), "_class_name", "FluxKontextPipeline".into());
    let tagged = Run::quick().model("flux-kontext:bf16").set("--models-dir", models());
    for run in [dev().set("--kind", "kontext"), tagged, indexed, dev_with(KONTEXT)] {
        assert_eq!(outcome(with_reference(run)), ("kontext".into(), 2.5));
    }
    let in_a_folder_of_that_name = renamed(dev(), KONTEXT, "kontext-tests/flux1-dev.safetensors");
    with_reference(in_a_folder_of_that_name).assert_refused(&["FLUX.1 dev", "--reference", "--kind kontext"]);
}

#[test]
fn klein_kv_is_known_by_its_tag_its_index_or_its_name_which_kleins_index_does_not_overrule() {
    let klein = fs::read(tiny::path("files/transformer-bf16.safetensors")).unwrap();
    let named = Run::quick().file("--transformer", "flux-2-klein-9b-kv.safetensors", klein);
    let tagged = Run::quick().tag("flux2-klein-9b-kv:bf16").set("--transformer", tiny::path("klein-9b/transformer"));
    let indexed = Run::quick();
    let path = indexed.copy_of("klein-4b");
    change_index(&path, "_class_name", "Flux2KleinKVPipeline".into());
    let keeps_keys = |run: Run| {
        let plan = with_reference(run).set("--vram", "8GB").plan();
        plan["decisions"].to_string().contains("keys and values are computed once")
    };
    assert_eq!([named, tagged, indexed.model(path), Run::quick()].map(keeps_keys), [true, true, true, false]);
}

#[test]
fn the_flag_overrules_a_name_and_is_recorded() {
    assert_eq!(outcome(dev_with(KONTEXT).set("--kind", "dev")), ("dev".into(), 3.5));
    let depth = with_picture(dev_with(CANNY), "--control").set("--kind", "depth");
    assert_eq!(outcome(depth), ("depth".into(), 10.0));
    assert_eq!(outcome(dev()), (Value::Null, 3.5));
}

#[test]
fn the_flag_settles_a_file_whose_name_says_nothing() {
    let control = || with_picture(renamed(dev(), CANNY, "model.safetensors"), "--control");
    control().run().succeeded().assert_warns(&["Canny's guidance", "--kind canny or depth"]);
    control().set("--kind", "canny").run().succeeded().assert_warns_only_of_the_size();

    let klein = || Run::quick().model(tiny::path("files/transformer-bf16.safetensors"));
    let klein = || klein().set("--models-dir", tiny::path("models"));
    let (picture, said) = klein().set("--kind", "klein-base").render_with_outcome();
    said.assert_warns_only_of_the_size();
    assert!(picture.parameters()["kind"] == "klein-base" && picture.parameters()["guidance"] == 4.0);
}

#[test]
fn a_kind_that_the_tensors_or_the_tag_contradict_is_refused() {
    dev().set("--kind", "fill").assert_refused(&["--kind", "FLUX.1 Fill", "FLUX.1 dev"]);
    dev_with(FILL).set("--kind", "kontext").assert_refused(&["--kind", "FLUX.1 Kontext", "FLUX.1 Fill"]);
    Run::quick().set("--kind", "kontext").assert_refused(&["--kind", "FLUX.1 Kontext", "Klein"]);
    Run::quick().tag("flux-dev:bf16").set("--kind", "kontext").assert_refused(&["--kind", "flux-dev:bf16"]);
    dev().set("--kind", "sdxl").assert_refused(&["--kind", "kontext"]);
}
