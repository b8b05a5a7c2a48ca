//! Models that have the very tensors of another, and are told from it only by what is said of them.

use std::path::Path;

use super::Kind;
use super::index::PipelineIndex;
use crate::io::Checkpoint;

/// Returns the lower-case names of a file and of the two folders above it, nearest first. The telling one may be a
/// folder's, as in `flux2-klein-base-bf16/transformer/diffusion_pytorch_model.safetensors`.
fn names(path: &Path) -> Vec<String> {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    path.iter().rev().take(3).map(|name| name.to_string_lossy().to_lowercase()).collect()
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(|c: char| !c.is_alphabetic())
}

pub fn is_named_like_base(path: &Path) -> bool {
    names(path).iter().any(|name| name.contains("klein") && words(name).any(|word| word == "base"))
}

/// A FLUX.1 dev that has had its guidance embedder trained away has the tensors of schnell.
pub fn is_named_like_dev(path: &Path) -> bool {
    let name = own_name(path);
    !name.contains("schnell") && (name.contains("distill") || words(&name).any(|word| word == "dev"))
}

/// Returns the nearest name that mentions a model, so that `kontext-tests/flux1-dev.gguf` is dev.
pub fn own_name(path: &Path) -> String {
    let names = names(path);
    let mentions_model =
        |name: &&String| ["flux", "klein", "kontext", "canny", "depth"].iter().any(|word| name.contains(word));
    names.iter().find(mentions_model).or(names.first()).cloned().unwrap_or_default()
}

/// Returns Canny or Depth, if a text names only one of them.
pub fn control_kind(text: &str) -> Option<Kind> {
    match ["canny", "depth"].map(|word| text.contains(word)) {
        [true, false] => Some(Kind::Canny),
        [false, true] => Some(Kind::Depth),
        _ => None,
    }
}

/// Returns the kind that reads pictures in a way of its own and has these `tensors`, if the file's name, its metadata or
/// its pipeline's class says that it is one.
pub fn editing_kind(tensors: Kind, file: &Checkpoint, index: &PipelineIndex) -> Option<Kind> {
    let stated =
        ["modelspec.architecture", "general.name"].map(|key| file.metadata(key).and_then(|text| text.as_str()));
    let stated = stated.into_iter().chain([index.class.as_deref()]).flatten().map(str::to_lowercase);
    let mut said = [own_name(file.path())].into_iter().chain(stated);
    let is_kv = |name: String| {
        name.contains("klein") && words(&name).any(|word| word.trim_end_matches("pipeline").ends_with("kv"))
    };
    match tensors {
        Kind::Dev1 => said.any(|name| name.contains("kontext")).then_some(Kind::Kontext),
        Kind::Canny => said.find_map(|name| control_kind(&name)),
        Kind::Klein => said.any(is_kv).then_some(Kind::KleinKv),
        _ => None,
    }
}

/// Returns the kind that a file most likely is, when nothing else is known.
pub fn likeliest_kind(tensors: Kind, file: &Checkpoint) -> Kind {
    let base = (tensors == Kind::Klein && is_named_like_base(file.path())).then_some(Kind::KleinBase);
    editing_kind(tensors, file, &PipelineIndex::default()).or(base).unwrap_or(tensors)
}
