//! Tells an original encoder or VAE from others with the very same tensors, for which there is only its name to go by.

use super::walk::WeightsFile;
use crate::flux::models::identify::Identity;
use crate::flux::models::{EncoderNetwork, flux1, flux2};
use crate::io::file_names::{is_anonymous, weights_stem};

/// The words in the names under which the originals and their quantised copies are published. Shorter ones are
/// those of formats and sizes, as in `fp8_e4m3fn` and `4B-Q4_K_M`.
const PLAIN_WORDS: [&str; 26] = [
    "xxl", "encoder", "enconly", "google", "clip", "vit", "large", "patch", "qwen", "mistral", "small", "instruct",
    "flux", "klein", "dev", "schnell", "vae", "text", "scaled", "mixed", "nvfp", "mxfp", "int", "convrot", "imatrix",
    "gguf",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Original,
    /// It may be a fine-tune, which the model can still work with.
    Unknown,
    /// It may be another model's, which would give noise or another picture.
    Foreign,
}

/// Returns a file's name without its extension, or its folder's if its own says nothing, in lower case.
pub fn telling_name(file: &WeightsFile) -> String {
    let folder = file.relative.rsplit('/').nth(1).filter(|_| is_anonymous(file.file_name()));
    folder.unwrap_or(weights_stem(file.file_name())).to_lowercase()
}

pub fn letters_and_digits(name: &str) -> String {
    name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Judges a file that has the tensors of `identity`.
pub fn judge(file: &WeightsFile, identity: Identity, mentions_flux: bool) -> Verdict {
    let name = telling_name(file);
    let words = || name.split(|c: char| !c.is_alphabetic());
    let (own, others): (&str, &[&str]) = match identity {
        Identity::Encoder(EncoderNetwork::T5) => ("t5", &["flan", "pile", "mt5", "byt5"]),
        Identity::Encoder(EncoderNetwork::Clip) => ("clip", &["pony", "illustrious", "noob"]),
        Identity::Encoder(EncoderNetwork::Language(spec)) if *spec == flux2::MISTRAL => {
            ("mistral", &["nemo", "magistral", "devstral", "ministral", "2501", "2503"])
        }
        Identity::Encoder(EncoderNetwork::Language(spec)) if *spec == flux2::QWEN3 => {
            ("qwen", &["3vl", "instruct", "2507", "embed", "rerank", "guard", "acestep"])
        }
        Identity::Encoder(_) => ("qwen", &["thinking", "embed", "rerank"]),
        _ => ("flux", &["sd3", "stablediffusion", "cogview"]),
    };
    // A folder that is named after another model may hold the T5 that it shares with FLUX, but not the same VAE.
    let is_vae = matches!(identity, Identity::Vae(_));
    let said = letters_and_digits(if is_vae { file.relative.split_once('/').map_or("", |it| it.1) } else { &name });
    let is_own = said.contains(own) || is_vae && (mentions_flux || words().any(|word| word == "ae"));
    // Stable Diffusion 3's VAE has the very tensors of FLUX.1's, for another latent space.
    if others.iter().any(|other| said.contains(other)) || identity == Identity::Vae(&flux1::VAE) && !is_own {
        Verdict::Foreign
    } else if is_own && words().all(|word| word.len() <= 2 || PLAIN_WORDS.contains(&word)) {
        Verdict::Original
    } else {
        Verdict::Unknown
    }
}
