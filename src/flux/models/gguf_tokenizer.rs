//! Rebuilds a `tokenizer.json` from the vocabulary that llama.cpp's converter puts in a GGUF file.
//!
//! The file names its way of splitting text but does not spell it out, so only those of FLUX's encoders are known.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::normalizers::Precompiled;

use crate::io::{Checkpoint, gguf_metadata};
use crate::{Error, Result};

const PREFIX: &str = "tokenizer.ggml.";

const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

/// These are llama.cpp's types of token. An unused one pads the vocabulary to the rows of the embedding table.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

/// The ids of T5's sentinels, which transformers adds to the SentencePiece model that the converter reads.
const SENTINELS: std::ops::Range<usize> = 32_000..32_100;

#[derive(Clone, Copy, PartialEq)]
enum Scheme {
    Qwen,
    Tekken,
    T5,
}

impl Scheme {
    fn of<'a>(get: impl Fn(&str) -> Option<&'a Value>) -> Option<Self> {
        let has = |keys: &[&str]| ["tokens", "token_type"].iter().chain(keys).all(|key| get(key).is_some());
        match (get("model")?.as_str()?, get("pre").and_then(Value::as_str)) {
            ("gpt2", Some("qwen2")) if has(&["merges"]) => Some(Self::Qwen),
            ("gpt2", Some("tekken")) if has(&["merges"]) => Some(Self::Tekken),
            ("t5", _) if has(&["scores", "precompiled_charsmap"]) => Some(Self::T5),
            _ => None,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Vocabulary {
    tokens: Vec<String>,
    token_type: Vec<u8>,
    merges: Vec<String>,
    scores: Vec<f64>,
    precompiled_charsmap: Vec<u8>,
}

/// Returns whether a checkpoint holds all of a tokenizer that can be rebuilt.
pub fn is_in(file: &Checkpoint) -> bool {
    Scheme::of(|key| file.metadata(&format!("{PREFIX}{key}"))).is_some()
}

/// Returns the `tokenizer.json` of a GGUF file. `fix` ends any error.
pub fn read(path: &Path, fix: &str) -> Result<String> {
    let metadata = gguf_metadata(path, PREFIX)?;
    let refuse = |cause: &str| Error::file(path, cause).and(fix);
    let scheme = Scheme::of(|key| metadata.get(key));
    let scheme = scheme.ok_or_else(|| refuse("does not hold the whole tokenizer of Qwen3, Mistral or T5"))?;
    let vocabulary = serde_json::from_value::<Vocabulary>(metadata.into()).ok();
    let json = vocabulary.filter(|it| it.tokens.len() == it.token_type.len()).and_then(|vocabulary| match scheme {
        Scheme::Qwen | Scheme::Tekken => Some(vocabulary.byte_pairs(scheme)),
        Scheme::T5 => vocabulary.unigram(),
    });
    Ok(json.ok_or_else(|| refuse("has a damaged tokenizer"))?.to_string())
}

impl Vocabulary {
    fn used(&self) -> impl Iterator<Item = (usize, &str, u8)> {
        let all = self.tokens.iter().zip(&self.token_type).enumerate();
        all.map(|(id, (token, &kind))| (id, token.as_str(), kind)).filter(|&(.., kind)| kind != UNUSED)
    }

    /// Returns the tokens that are matched whole, before the text is split.
    fn added(&self) -> Value {
        Value::from_iter(self.used().filter(|&(.., kind)| kind != NORMAL).map(|(id, token, kind)| {
            json!({"id": id, "content": token, "special": kind != USER_DEFINED, "normalized": false,
                   "single_word": false, "lstrip": false, "rstrip": false})
        }))
    }

    fn byte_pairs(self, scheme: Scheme) -> Value {
        let (words, normalizer) = match scheme {
            Scheme::Qwen => (QWEN_WORDS, json!({"type": "NFC"})),
            _ => (TEKKEN_WORDS, Value::Null),
        };
        let vocab = Value::from_iter(self.used().map(|(id, token, _)| (token, id)));
        json!({
            "added_tokens": self.added(),
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": false},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
            ]},
            "model": {"type": "BPE", "ignore_merges": scheme == Scheme::Tekken, "vocab": vocab, "merges": self.merges},
        })
    }

    fn unigram(mut self) -> Option<Value> {
        if self.scores.len() != self.tokens.len() {
            return None;
        }
        if self.token_type.get(SENTINELS).is_some_and(|kinds| kinds.iter().all(|&kind| kind == UNUSED)) {
            for (number, id) in SENTINELS.rev().enumerate() {
                (self.tokens[id], self.token_type[id], self.scores[id]) =
                    (format!("<extra_id_{number}>"), USER_DEFINED, 0.0);
            }
        }
        // A piece's id is its place in the list, so only the padding at the end can be left out.
        let pieces = Vec::from_iter(self.tokens.iter().zip(&self.scores).take(self.used().last()?.0 + 1));
        // The map starts with the size of a trie, which has an entry for each first byte.
        let (trie, rest) = self.precompiled_charsmap.split_first_chunk()?;
        (4 * 256..=rest.len()).contains(&(u32::from_le_bytes(*trie) as usize)).then_some(())?;
        let characters = Precompiled::from(&self.precompiled_charsmap).ok()?;
        Some(json!({
            "added_tokens": self.added(),
            "normalizer": {"type": "Sequence", "normalizers": [
                characters,
                {"type": "Strip", "strip_left": false, "strip_right": true},
                {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"},
            ]},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": true},
            "model": {"type": "Unigram", "unk_id": self.used().find(|&(.., kind)| kind == UNKNOWN)?.0, "vocab": pieces},
        }))
    }
}
