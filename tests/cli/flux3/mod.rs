//! FLUX 3 Image Klein and its Base.

mod files;
mod plans;
mod renders;
mod rules;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::{Golden, PASS_MARK, Picture, Run};
use crate::tiny::flux3::path;

fn golden_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/goldens/flux3").join(name)
}

fn record() -> Value {
    serde_json::from_slice(&std::fs::read(golden_file("renders.json")).unwrap()).unwrap()
}

/// Returns the request of a name in `RENDERS` of `scripts/make_flux3_goldens.py`.
fn request(golden: &str) -> Run {
    let settings = record()["requests"][golden].take();
    let run =
        Run::quick().model(path(settings["folder"].as_str().unwrap())).words(&[settings["prompt"].as_str().unwrap()]);
    let flags = ["--negative-prompt", "--width", "--height", "--steps", "--reference", "--seed"];
    flags.into_iter().fold(run, |run, flag| match &settings[flag[2..].replace('-', "_")] {
        Value::Null => run.unset(flag),
        Value::String(text) => run.set(flag, text),
        Value::Array(names) => {
            names.iter().fold(run, |run, name| run.also(flag, Golden::input(name.as_str().unwrap())))
        }
        number => run.set(flag, number.to_string()),
    })
}

fn psnr(golden: &str, picture: &Picture) -> f64 {
    picture.psnr(&Picture::open(&golden_file(&format!("{golden}.png"))))
}

#[track_caller]
fn assert_matches(golden: &str, picture: &Picture) {
    let psnr = psnr(golden, picture);
    println!("{golden}: {psnr:.1} dB");
    assert!(psnr >= PASS_MARK, "{psnr:.1} dB against the golden {golden}");
}

/// One step of the distilled model.
fn quick() -> Run {
    Run::quick().model(path("klein"))
}

#[test]
fn the_flux_3_goldens_were_made_from_these_checkpoints() {
    let root = path("");
    println!("tiny FLUX 3 checkpoints: {}", root.display());
    assert_eq!(record()["checkpoints"], root.file_name().unwrap().to_str().unwrap());
}
