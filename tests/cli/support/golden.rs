//! The pictures that diffusers renders from the tiny checkpoints, and the requests that they answer.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Picture, Run};
use crate::tiny;

/// In dB. diffusers itself scores about 48 in BF16, and under 38 with one word changed or one encoder layer too few.
pub const PASS_MARK: f64 = 40.0;
/// Classifier-free guidance multiplies the difference of two passes, and their rounding with it.
const GUIDED_PASS_MARK: f64 = 36.0;

/// A name in `RENDERS` of `scripts/golden_renders.py`.
#[derive(Clone, Copy)]
pub struct Golden(pub &'static str);

impl Golden {
    /// The name of the folder of tiny checkpoints that all the goldens were made from.
    pub fn checkpoints() -> String {
        record()["checkpoints"].as_str().unwrap().into()
    }

    /// The file for a name in `INPUTS` of the same script.
    pub fn input(name: &str) -> PathBuf {
        path(&format!("{name}.png"))
    }

    pub fn settings(self) -> Value {
        record()["requests"][self.0].take()
    }

    pub fn prompt(self) -> String {
        self.settings()["prompt"].as_str().unwrap().into()
    }

    /// The golden's request, on the CPU, with the files that it was made from.
    pub fn request(self) -> Run {
        let of_family = |tag| Run::quick().model(tag).set("--models-dir", tiny::path(tiny::family::MODELS));
        let run = match self.0 {
            "4b-q8" => Run::quick().tag("flux2-klein:q8"),
            "demo" => Run::quick().model("demo"),
            "9b" => Run::quick().model(tiny::path("klein-9b")),
            "9b-q4" => Run::quick().tag("flux2-klein-9b:q4").set("--text-encoder", tiny::path("files/qwen3-8b.gguf")),
            name if name.starts_with("base") => Run::quick().tag("flux2-klein-base:bf16"),
            "dev2" | "dev2-references" => Run::quick().model(tiny::path("dev2")),
            "dev2-right" => Run::quick().model(tiny::path("dev2")).set("--dev-padding", "right"),
            "dev2-gguf" => Run::quick().tag("flux2-dev:q8").set("--text-encoder", tiny::path("files/mistral.gguf")),
            "dev1" | "dev1-portrait" | "dev1-img2img" | "dev1-mask" | "dev1-sigmas" => {
                Run::quick().model(tiny::path("dev1"))
            }
            name if name.starts_with("dev1-cache") => Run::quick().model(tiny::path("dev1")),
            "dev1-q8" => Run::quick().tag("flux-dev:q8"),
            "dev1-t5-q4" => Run::quick().tag("flux-dev:bf16").set("--t5-variant", "q4"),
            "dev1-t5-fp8" => Run::quick().tag("flux-dev:bf16").set("--t5", tiny::path("files/t5-fp8.safetensors")),
            "schnell" => Run::quick().model(tiny::path("schnell")),
            "schnell-gguf" => Run::quick().tag("flux-schnell:q4"),
            name if name.starts_with("fp8-") => {
                Run::quick().tag("flux-dev:bf16").set("--transformer", tiny::path(&format!("files/{name}.safetensors")))
            }
            "kontext" => of_family("flux-kontext:bf16"),
            "fill" => of_family("flux-fill:bf16"),
            "depth" => of_family("flux-depth:bf16"),
            "control-lora" => of_family("flux-dev:bf16").set("--lora", tiny::path(tiny::family::CONTROL_LORA)),
            "controlnet" => of_family("flux-dev:bf16").set("--control-model", "flux-controlnet:union"),
            "redux" => of_family("flux-redux:bf16"),
            _ => Run::quick(),
        };
        let settings = self.settings();
        // diffusers gives the VAE's whole canvas.
        let run = if settings["mask"].is_null() { run } else { run.set("--paste-back", "0") };
        let flags = ["--seed", "--width", "--height", "--steps", "--guidance", "--negative-prompt"];
        let flags = flags.into_iter().chain(["--strength", "--image", "--reference", "--mask", "--step-cache"]);
        let flags = flags.chain(["--kind", "--sigmas", "--shift", "--redux", "--control", "--control-mode"]);
        let flags = flags.chain(["--control-scale", "--control-start", "--control-end"]);
        flags.fold(run.words(&[&self.prompt()]), |run, flag| match &settings[flag[2..].replace('-', "_")] {
            Value::Null => run,
            Value::String(text) => run.set(flag, text),
            Value::Array(names) => {
                names.iter().fold(run, |run, name| run.also(flag, Self::input(name.as_str().unwrap())))
            }
            number => run.set(flag, number.to_string()),
        })
    }

    /// How many the reference's step cache skipped, as in `3 of 4`.
    pub fn skipped_steps(self) -> String {
        record()["skipped_steps"][self.0].as_str().unwrap().into()
    }

    pub fn psnr(self, picture: &Picture) -> f64 {
        let psnr = picture.psnr(&Picture::open(&path(&format!("{}.png", self.0))));
        println!("{}: {psnr:.1} dB against {}", std::thread::current().name().unwrap_or_default(), self.0);
        psnr
    }

    #[track_caller]
    pub fn assert_matches(self, picture: &Picture) {
        let (psnr, mark) = (self.psnr(picture), self.pass_mark());
        assert!(psnr >= mark, "{psnr:.1} dB against the golden {}; the pass mark is {mark}", self.0);
    }

    /// A change that matters must show by a wide margin, or a match would prove little.
    #[track_caller]
    pub fn assert_spoilt_by(self, change: impl FnOnce(Run) -> Run) {
        let psnr = self.psnr(&change(self.request()).render());
        assert!(psnr < self.pass_mark() - 5.0, "still {psnr:.1} dB against the golden {}", self.0);
    }

    fn pass_mark(self) -> f64 {
        if self.0.starts_with("base") { GUIDED_PASS_MARK } else { PASS_MARK }
    }

    /// Renders the golden's request after a change that should not affect the picture.
    #[track_caller]
    pub fn check(self, change: impl FnOnce(Run) -> Run) {
        self.assert_matches(&change(self.request()).render());
    }
}

fn path(file: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/goldens").join(file)
}

fn record() -> Value {
    serde_json::from_slice(&std::fs::read(path("renders.json")).unwrap()).unwrap()
}
