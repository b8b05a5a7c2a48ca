//! A model at one tier, and the ways in which people spell it.

use super::{Model, Tier};
use crate::{Error, Result};

/// The largest edit distance at which a name still counts as meaning a tag.
const TYPOS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Tag {
    pub model: &'static Model,
    pub tier: &'static Tier,
}

impl Tag {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        Model::all().iter().flat_map(Model::tags)
    }

    /// Takes `model:tier`, `model-tier` or a bare model name.
    pub fn parse(name: &str) -> Result<Self> {
        let wanted = name.to_ascii_lowercase();
        if let Some(tag) = Self::all().find(|tag| tag.spellings().contains(&wanted)) {
            return Ok(tag);
        }
        let of_model = Model::all().iter().find(|model| wanted.split(':').next() == Some(&model.name));
        let tags = |model: &'static Model| Vec::from_iter(model.tags().map(|tag| tag.to_string())).join(", ");
        let hint = match (of_model, Self::nearest(&wanted)) {
            (Some(model), _) => format!("Use one of {}", tags(model)),
            (None, Some(nearest)) => format!("Did you mean {nearest}?"),
            (None, None) => "`fluxcore list` shows the tags".into(),
        };
        Err(Error::request(format_args!("model {name:?} is not a known tag, a folder or a file. {hint}")))
    }

    /// Returns whether a word on the command line was meant as a tag, even a mistyped or unsupported one.
    pub fn is_intended_by(word: &str) -> bool {
        let word = word.to_ascii_lowercase();
        let (name, tier) = word.split_once(':').unwrap_or((&word, ""));
        !word.contains(char::is_whitespace)
            && (Self::nearest(name).is_some()
                || ["flux-", "flux1", "flux2", "flux3", "flux.1", "flux.2", "flux.3"]
                    .iter()
                    .any(|start| name.starts_with(start))
                || tier == "fp16"
                || Self::all().any(|tag| tag.tier.name == tier))
    }

    /// Returns the first tag whose model's name has all the parts of `word`, as `schnell`, `klein-9b` and `Klein4B` do.
    pub fn abbreviated_by(word: &str) -> Option<Self> {
        let word = word.to_ascii_lowercase().replace("4b", "").replace("9b", "-9b");
        let parts = Vec::from_iter(word.split(['-', '_']).filter(|part| !part.is_empty()));
        // These are words of many a prompt.
        let is_telling = parts.iter().any(|part| !["base", "mix", "fill", "depth", "canny", "redux"].contains(part));
        Self::all().find(|tag| is_telling && parts.iter().all(|part| tag.model.name.split('-').any(|own| own == *part)))
    }

    /// Returns the tag that a lower-case `name` misspells, or gives only part of, as `schnell:q4` does.
    fn nearest(name: &str) -> Option<Self> {
        let distance = |tag: &Self| tag.spellings().iter().map(|s| strsim::osa_distance(s, name)).min();
        let abbreviated = || Self::all().find(|tag| name.contains(':') && tag.to_string().ends_with(name));
        Self::all().min_by_key(distance).filter(|tag| distance(tag) <= Some(TYPOS)).or_else(abbreviated)
    }

    fn spellings(self) -> [String; 3] {
        [self.to_string(), format!("{}-{}", self.model.name, self.tier.name), self.model.name.clone()]
    }
}

impl PartialEq for Tag {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.tier, other.tier)
    }
}

impl std::fmt::Display for Tag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{}:{}", self.model.name, self.tier.name))
    }
}

impl Model {
    pub fn tags(&'static self) -> impl Iterator<Item = Tag> + Clone {
        self.tiers.iter().map(move |tier| Tag { model: self, tier })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_resolve_to_the_files_that_mold_uses() {
        for (name, file) in [
            ("flux2-klein", "flux2-klein-q8/flux-2-klein-4b-Q8_0.gguf"),
            ("flux-dev-q4", "flux-dev-q4/flux1-dev-Q4_1.gguf"),
            ("FLUX2-klein-9b:Q6", "flux2-klein-9b-q6/flux-2-klein-9b-Q6_K.gguf"),
            ("flux2-dev", "flux2-dev-bf16/transformer/diffusion_pytorch_model-00001-of-00007.safetensors"),
            ("jibmix-flux", "jibmix-flux-fp8/jibMixFlux_v72PixelHeaven.safetensors"),
            ("ultrareal-v2", "ultrareal-v2-bf16/ultrarealFineTune_v20.safetensors"),
        ] {
            let (_, transformer) = Tag::parse(name).unwrap().components().next().unwrap();
            assert_eq!(transformer.files[0].path.to_str(), Some(file));
        }
    }

    #[test]
    fn there_are_83_tags_and_each_has_all_the_parts_of_its_family() {
        assert_eq!(Tag::all().count(), 83);
        for tag in Tag::all() {
            let own = tag.components().filter(|(part, _)| !part.is_add_on());
            assert_eq!(own.count(), if tag.model.kind.profile().family == "flux" { 6 } else { 4 }, "{tag}");
        }
    }

    #[test]
    fn a_wrong_name_gets_the_nearest_help() {
        for (name, hint) in [
            ("flux-shcnell", "Did you mean flux-schnell:q8?"),
            ("schnell:q4", "Did you mean flux-schnell:q4?"),
            ("ultrareal-v4:q6", "ultrareal-v4:q8, ultrareal-v4:q5, ultrareal-v4:q4"),
            ("sdxl-base", "fluxcore list"),
        ] {
            let message = Tag::parse(name).unwrap_err().to_string();
            assert!(message.contains(hint), "{message}");
        }
    }

    #[test]
    fn mistyped_tags_are_not_taken_for_prompts_nor_prompts_for_tags() {
        for word in ["flux2-klien", "flx2-klein:q8", "flux-dev", "jibmix-flx", "sdxl-base:fp16"] {
            assert!(Tag::is_intended_by(word), "{word}");
        }
        for word in ["flux", "flux2-klein on a poster", "portrait:", "16:9", "klein", "ultrareal", "universe"] {
            assert!(!Tag::is_intended_by(word), "{word}");
        }
    }
}
