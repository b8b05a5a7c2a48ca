//! Kontext, Klein KV, Fill, Canny, Depth, ControlNets and Redux, and the sizes and schedules that came with them.

mod batch;
mod canvas;
mod controls;
mod defaults;
mod goldens;
mod kinds;
mod kv;
mod library;
mod plans;
mod refusals;
mod serve;
mod store;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::Run;
use crate::support::drawing::quarters;
use crate::tiny;

const FILL: &str = "flux-fill-bf16/flux1-fill-dev";
const CANNY: &str = "flux-canny-bf16/flux1-canny-dev";
const KONTEXT: &str = "flux-kontext-bf16/flux1-kontext-dev";
const UNION: &str = "flux-controlnet-union/diffusion_pytorch_model";
const PRO2: &str = "flux-controlnet-pro2/diffusion_pytorch_model";

/// The demo as a folder, which unlike the built-in one may be told its kind. It reads only 24 tokens of text.
const DEMO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/demo/model");

fn models() -> PathBuf {
    tiny::path(tiny::family::MODELS)
}

fn file(stem: &str) -> PathBuf {
    models().join(format!("{stem}.safetensors"))
}

/// Writes a copy of FLUX.1 dev's folder that reads only 16 tokens of text, which makes a render several times cheaper.
fn brief_dev(run: &Run) -> PathBuf {
    let folder = run.copy_of("dev1");
    change_index(&folder, "_text_tokens", 16.into());
    folder
}

fn change_index(folder: &Path, key: &str, value: Value) {
    let path = folder.join("model_index.json");
    let mut index: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    index[key] = value;
    fs::write(path, index.to_string()).unwrap();
}

/// A very small render of that folder.
fn dev() -> Run {
    let run = Run::quick().set("--models-dir", models());
    let folder = brief_dev(&run);
    run.model(folder)
}

/// The same with another transformer.
fn dev_with(transformer: &str) -> Run {
    dev().set("--transformer", file(transformer))
}

/// Gives a flag one more picture, of the usual render's size.
fn with_picture(run: Run, flag: &'static str) -> Run {
    run.picture(flag, "a.png", quarters(48, 32))
}

fn with_reference(run: Run) -> Run {
    run.picture("--reference", "reference.png", quarters(64, 64)).set("--reference-size", "native")
}
