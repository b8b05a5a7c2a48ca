//! Seeded damage to headers: the command may refuse the file or render from it, but never panics or hangs.

use std::time::Duration;

use fastrand::Rng;

use crate::support::Run;
use crate::tiny;

/// Each is a whole process. `parsers` tries thousands more inside this one.
const TRIALS: u64 = 50;
/// Values that overflow a size, an offset or an allocation.
const EXTREMES: [u64; 6] = [0, 1, u32::MAX as u64, 1 << 40, 1 << 63, u64::MAX];

/// Where the header ends; for a GGUF, just after the description of the tensor whose name sorts last.
fn header_length(bytes: &[u8], last_gguf_tensor: &str) -> usize {
    if bytes.starts_with(b"GGUF") {
        let name = last_gguf_tensor.as_bytes();
        bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 32
    } else {
        8 + u64::from_le_bytes(*bytes.first_chunk().unwrap()) as usize
    }
}

/// Damages the header in one way, and says how.
fn damage(bytes: &mut Vec<u8>, header: usize, rng: &mut Rng) -> String {
    // The first few bytes hold the counts that everything else trusts.
    let at = if rng.u8(..4) == 0 { rng.usize(..32) } else { rng.usize(..header) };
    match rng.u8(..4) {
        0 => {
            bytes.truncate(at);
            format!("cut at {at}")
        }
        1 => {
            bytes[at] ^= 1 << rng.u8(..8);
            format!("a bit flipped at {at}")
        }
        2 => {
            let value = rng.choice(EXTREMES).unwrap();
            bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
            format!("{value} written at {at}")
        }
        // JSON stays valid, with another size, offset or block number.
        _ => {
            let at = (at..header).chain(0..at).find(|&at| bytes[at].is_ascii_digit()).unwrap();
            bytes[at] = rng.u8(b'0'..=b'9');
            format!("a digit changed at {at}")
        }
    }
}

fn assert_survives(model: &str, flag: &'static str, file: &str, last_gguf_tensor: &str) {
    let whole = std::fs::read(tiny::path(file)).unwrap();
    let header = header_length(&whole, last_gguf_tensor);
    let name = format!("damaged.{}", file.rsplit('.').next().unwrap());
    for seed in 0..TRIALS {
        let mut bytes = whole.clone();
        let how = damage(&mut bytes, header, &mut Rng::with_seed(seed));
        let run = Run::quick().model(tiny::path(model)).file(flag, &name, &bytes).within(Duration::from_secs(60));
        let outcome = run.run();

        // Some damage is harmless, and a shifted offset can only show as a non-finite result.
        let whole_length = bytes.len() == whole.len();
        let acceptable = match outcome.code() {
            Some(0) => whole_length,
            Some(1) => whole_length && outcome.stderr.contains("non-finite"),
            Some(2) => outcome.stderr.contains(&name),
            _ => false,
        };
        assert!(acceptable, "seed {seed}, {how}\n{outcome}");
    }
}

#[test]
fn a_damaged_safetensors_transformer_never_panics_or_hangs() {
    assert_survives("klein-4b", "--transformer", "files/transformer-bf16.safetensors", "");
}

#[test]
fn a_damaged_safetensors_vae_never_panics_or_hangs() {
    assert_survives("klein-4b", "--vae", "klein-4b/vae/diffusion_pytorch_model.safetensors", "");
}

#[test]
fn a_damaged_gguf_transformer_never_panics_or_hangs() {
    assert_survives("klein-4b", "--transformer", "models/flux2-klein-q8/flux-2-klein-4b-Q8_0.gguf", "txt_in.weight");
}

#[test]
fn a_damaged_gguf_encoder_never_panics_or_hangs() {
    assert_survives("klein-9b", "--text-encoder", "files/qwen3-8b.gguf", "token_embd.weight");
}

#[test]
fn a_damaged_reshaped_gguf_never_panics_or_hangs() {
    let file = "models/flux-schnell-q4/flux1-schnell-Q4_1.gguf";
    assert_survives("schnell", "--transformer", file, "vector_in.out_layer.weight");
}

#[test]
fn a_damaged_fp8_transformer_never_panics_or_hangs() {
    assert_survives("dev1", "--transformer", "files/fp8-blocks.safetensors", "");
}

#[test]
fn a_damaged_gguf_t5_never_panics_or_hangs() {
    assert_survives("schnell", "--t5", "models/shared/t5-gguf/t5-v1_1-xxl-encoder-Q4_K_M.gguf", "token_embd.weight");
}
