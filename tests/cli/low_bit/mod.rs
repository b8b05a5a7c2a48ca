//! 4- and 8-bit checkpoints, and the modes that multiply in few bits. Each file is held to the floats that it stands for.

mod adapters;
mod damage;
mod decoding;
mod fast;
mod layers;
mod modes;

use std::sync::LazyLock;

use crate::support::{Picture, Run};
use crate::tiny::containers::safetensors;
use crate::tiny::encoder::Encoder;
use crate::tiny::low_bit::{Codes, Packed, Scheme};
use crate::tiny::tensor::Checkpoint;
use crate::tiny::{KLEIN_4B, flux1, transformer};

const FILE: &str = "packed.safetensors";

/// These have one block of each kind, and one head.
const KLEIN: transformer::Transformer =
    transformer::Transformer { double_blocks: 1, single_blocks: 1, ..KLEIN_4B.transformer };
const SCHNELL: flux1::transformer::Transformer = flux1::transformer::Transformer { heads: 1, ..flux1::SCHNELL };

/// With one head, Klein's encoder no longer takes most of a render's time.
static QWEN3: LazyLock<Vec<u8>> =
    LazyLock::new(|| safetensors(&Encoder { mlp: 8, heads: 1, kv_heads: 1, ..KLEIN_4B.encoder }.transformers()));

/// A quantised transformer, and the tag that has the rest of its model.
#[derive(Clone)]
struct Model {
    tag: &'static str,
    packed: Packed,
}

impl Model {
    fn klein(scheme: Scheme) -> Self {
        let network = if matches!(scheme, Scheme::Lite(_)) { KLEIN.diffusers() } else { KLEIN.bfl() };
        Self { tag: "flux2-klein:bf16", packed: Packed::blocks(&network, scheme) }
    }

    fn schnell(packed: Packed) -> Self {
        Self { tag: "flux-schnell:bf16", packed }
    }

    fn nunchaku(codes: Codes) -> Self {
        Self::schnell(Packed::nunchaku(&SCHNELL.diffusers(), codes))
    }

    fn edited(&self, edit: impl FnOnce(&mut Checkpoint)) -> Self {
        let mut model = self.clone();
        edit(&mut model.packed.stored);
        model
    }

    fn run(&self) -> Run {
        self.run_of(&self.packed.stored)
    }

    fn run_decoded(&self) -> Run {
        self.run_of(&self.packed.decoded)
    }

    fn run_of(&self, transformer: &Checkpoint) -> Run {
        let run = Run::quick().tag(self.tag).file("--transformer", FILE, safetensors(transformer));
        if self.tag.contains("klein") { run.file("--text-encoder", "qwen3.safetensors", &*QWEN3) } else { run }
    }
}

fn on_gpu(run: Run, arch: &str) -> Run {
    run.on_gpu(arch).set("--device-text-encoders", "cpu")
}

/// `least` is in dB.
#[track_caller]
fn assert_near(picture: &Picture, expected: &Picture, least: f64, what: &str) {
    let psnr = picture.psnr(expected);
    println!("{what}: {psnr:.1} dB");
    assert!(psnr >= least, "{what}: {psnr:.1} dB");
}

#[track_caller]
fn assert_far(picture: &Picture, other: &Picture, most: f64, what: &str) {
    let psnr = picture.psnr(other);
    println!("{what}: {psnr:.1} dB");
    assert!(psnr < most, "{what} hardly shows: {psnr:.1} dB");
}
