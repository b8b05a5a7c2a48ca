//! From a prompt to the tokens that each text encoder was trained on.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;

use super::{Part, gguf_tokenizer};
use crate::base::files;
use crate::flux::nn::Config;
use crate::flux::nn::encoder::Tokens;
use crate::{Error, Result};

/// What T5's vocabulary, or a word-level one such as the demo's, gives for text that it lacks.
const UNKNOWN: &str = "<unk>";
const ROLES: [&str; 2] = ["user", "assistant"];

/// The side on which FLUX.2 Dev's prompt is padded. It moves the text's positions, and so changes the picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Padding {
    /// As a diffusers folder's `tokenizer_config.json` says, or else on the left.
    #[default]
    Auto,
    /// As in Black Forest Labs' code.
    Left,
    /// As in mold.
    Right,
}

/// What an encoder expects around a prompt.
pub struct Template {
    pub encoder: &'static str,
    /// The part that its tokenizer is.
    pub part: Part,
    pub fill: fn(prompt: &str) -> String,
    /// The special tokens that `fill` writes.
    pub markers: &'static [&'static str],
    /// A last token that survives a cut.
    pub end: Option<&'static str>,
    pub padding: &'static str,
    /// If this is given, a prompt is padded only to a multiple of it, and not to the full length.
    pub pad_multiple: Option<usize>,
    /// Whether it pads on the left by default. A request may then choose the side.
    pub pads_left: bool,
}

impl Template {
    /// Returns the length that so many tokens are padded to, if a prompt is cut at `limit`.
    pub fn padded(&self, tokens: usize, limit: usize) -> usize {
        self.pad_multiple.map_or(limit, |multiple| tokens.max(1).next_multiple_of(multiple).min(limit))
    }

    fn fix(&self) -> String {
        format!("Pass {}'s tokenizer.json with {}", self.encoder, self.part.flag())
    }
}

pub struct Tokenizer {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    template: &'static Template,
    padding: u32,
    end: Option<u32>,
    /// Where it pads unless a request says otherwise.
    pub side: Padding,
    /// The most tokens that its config allows.
    pub max_length: Option<usize>,
}

impl Tokenizer {
    /// `path` is a `tokenizer.json`, CLIP's `vocab.json`, the folder of either, or an encoder's GGUF file. Its ids must be
    /// below `vocabulary`.
    pub fn open(path: &Path, template: &'static Template, vocabulary: usize, config: &Config) -> Result<Self> {
        let mut path = if path.is_dir() { path.join("tokenizer.json") } else { path.to_owned() };
        if template.part == Part::ClipTokenizer && !path.exists() && path.with_file_name("vocab.json").exists() {
            path.set_file_name("vocab.json");
        }
        let in_pieces = template.part == Part::ClipTokenizer && path.ends_with("vocab.json");
        let json = if in_pieces {
            assemble_clip(&path)
        } else if is_gguf(&path) {
            gguf_tokenizer::read(&path, &template.fix())
        } else {
            files::read_text(&path)
        }?;
        Self::parse(path, &json, template, vocabulary, config)
    }

    /// Returns the files that it may have been read from.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let merges = self.path.ends_with("vocab.json").then(|| self.path.with_file_name("merges.txt"));
        [self.path.clone()].into_iter().chain(merges)
    }

    /// Parses a `tokenizer.json`. `config` is a pipeline's `tokenizer_config.json`.
    pub fn parse(
        path: PathBuf,
        json: &str,
        template: &'static Template,
        vocabulary: usize,
        config: &Config,
    ) -> Result<Self> {
        const FIX: &str = "Remove that key, to read prompts as the published models do";
        config.require("truncation_side", &["right"], FIX)?;
        let sides: &[_] = if template.part == Part::ClipTokenizer { &["right"] } else { &["left", "right"] };
        config.require("padding_side", sides, FIX)?;
        let side = match config.get::<String>("padding_side")?.as_deref() {
            Some("left") => Padding::Left,
            None if template.pads_left => Padding::Left,
            _ => Padding::Right,
        };
        let nested = config.get::<String>("pad_token/content")?;
        let stated_padding = if nested.is_some() { nested } else { config.get("pad_token")? };
        // transformers writes 1e30 for no limit.
        let max_length = config.get::<f64>("model_max_length")?.map(|length| (length as usize).max(2));

        let refuse = |cause: String| Error::file(&path, cause).and(template.fix());
        let unreadable = |error| refuse(format!("is not a usable tokenizer: {error}"));

        let mut inner: tokenizers::Tokenizer = json.parse().map_err(unreadable)?;
        // A file that was saved after use remembers these settings.
        inner.with_padding(None).with_truncation(None).map_err(unreadable)?;

        let id = |token: &str| {
            inner.token_to_id(token).ok_or_else(|| refuse(format!("is another model's tokenizer: it has no {token}")))
        };
        let Template { padding, end, markers, .. } = *template;
        let (padding, end) = (id(stated_padding.as_deref().unwrap_or(padding))?, end.map(id).transpose()?);
        markers.iter().try_for_each(|marker| id(marker).map(drop))?;
        let highest = inner.get_vocab(true).into_values().max().unwrap_or(0);
        if highest as usize >= vocabulary {
            let cause = format!("has token ids up to {highest}, past the text encoder's vocabulary of {vocabulary}");
            return Err(refuse(cause));
        }
        Ok(Self { path, inner, template, padding, end, side, max_length })
    }

    /// Returns the vocabulary in order, less what the template supplies.
    pub fn words(&self) -> Vec<String> {
        let words = (0..self.inner.get_vocab_size(false) as u32).filter_map(|id| self.inner.id_to_token(id));
        words.filter(|word| !word.starts_with('<') && !ROLES.contains(&word.as_str())).collect()
    }

    /// The filled template is tokenised as one string, and cut without regard to its markers.
    pub fn encode(&self, prompt: &str, length: usize, side: Padding) -> Result<Tokens> {
        let text = (self.template.fill)(prompt);
        let encoding = (self.inner.encode(text.as_str(), false))
            .map_err(|error| Error::file(&self.path, format_args!("cannot tokenise the prompt: {error}")))?;
        let kept = encoding.len().min(length - usize::from(self.end.is_some()));
        let mut ids = Vec::from_iter(encoding.get_ids()[..kept].iter().copied().chain(self.end));
        if ids.is_empty() {
            return Err(Error::file(&self.path, "is a tokenizer that gives no tokens. Use the model's own"));
        }
        let (mut unknown, unknown_id) = (Vec::new(), self.inner.token_to_id(UNKNOWN));
        for (&id, &(start, end)) in ids.iter().zip(encoding.get_offsets()) {
            let word = text.get(start..end).filter(|_| Some(id) == unknown_id).map(str::to_owned);
            unknown.extend(word.filter(|word| !unknown.contains(word)));
        }

        let (mut real, length) = (0..ids.len(), self.template.padded(ids.len(), length));
        ids.resize(length, self.padding);
        match (self.template.part, side) {
            (_, Padding::Left) => {
                ids.rotate_left(real.end);
                real = length - real.end..length;
            }
            // CLIP is read at its first end token, even one that the prompt spells out.
            (Part::ClipTokenizer, _) => real.end = 1 + ids.iter().take_while(|&&id| Some(id) != self.end).count(),
            _ => {}
        }
        Ok(Tokens { ids, real, dropped: encoding.len() - kept, unknown })
    }
}

fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    files::open(path).is_ok_and(|mut file| file.read_exact(&mut magic).is_ok()) && magic == *b"GGUF"
}

/// Builds the `tokenizer.json` that a FLUX.1 pipeline lacks, from its `vocab.json` and the `merges.txt` beside it.
fn assemble_clip(vocab_path: &Path) -> Result<String> {
    let (vocab, merges) = (files::read_json(vocab_path)?, files::read_text(&vocab_path.with_file_name("merges.txt"))?);
    let merges = Vec::from_iter(merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")));
    let special = |token: &str| {
        json!({"id": vocab[token], "content": token, "special": true, "normalized": false, "single_word": false,
               "lstrip": false, "rstrip": false})
    };
    let words = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+";
    let tokenizer = json!({
        "added_tokens": [special("<|startoftext|>"), special("<|endoftext|>")],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": words}, "behavior": "Removed", "invert": true},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true},
        ]},
        "model": {"type": "BPE", "unk_token": "<|endoftext|>", "end_of_word_suffix": "</w>", "vocab": vocab,
                  "merges": merges},
    });
    Ok(tokenizer.to_string())
}
