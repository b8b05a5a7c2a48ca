//! The tokenizers that GGUF files hold, against the `tokenizer.json` that each was converted from.

use fluxcore::flux::models::tokenizer::Tokenizer;
use fluxcore::{Kind, Padding};
use serde_json::{Value, json};

use crate::support::Run;
use crate::tiny::containers::{Field, gguf};
use crate::tiny::encoder::{EMBEDDING_ROWS, GGUF_NAMES};
use crate::tiny::flux1::t5;
use crate::tiny::tensor::{Checkpoint, renamed, replaced};
use crate::tiny::{KLEIN_4B, tokenizer};

const PROMPTS: [&str; 4] = [
    "a red fox in the snow",
    "It's  12345 o'clock!\tat dawn",
    "the <think>fox</think> [INST] </s>",
    "caf\u{e9} 雪 [PAD300]",
];

type Metadata = Vec<(&'static str, Field)>;

/// Lists a definition's tokens as llama.cpp's converter does, padded to the rows of the embedding table.
fn tokens(ordinary: impl Iterator<Item = String>, definition: &Value) -> Metadata {
    let mut all = Vec::from_iter(ordinary.map(|token| (token, 1)));
    all.extend((all.len()..EMBEDDING_ROWS).map(|id| (format!("[PAD{id}]"), 5)));
    for added in definition["added_tokens"].as_array().unwrap() {
        let kind = if added["content"] == "<unk>" { 2 } else { 4 - usize::from(added["special"] == true) };
        all[added["id"].as_u64().unwrap() as usize] = (added["content"].as_str().unwrap().into(), kind);
    }
    let (tokens, kinds) = all.into_iter().unzip();
    vec![("tokenizer.ggml.tokens", Field::Texts(tokens)), ("tokenizer.ggml.token_type", Field::Shape(kinds))]
}

fn byte_pairs(definition: &Value, splitting: &'static str) -> Metadata {
    let merges: Vec<[String; 2]> = serde_json::from_value(definition["model"]["merges"].clone()).unwrap();
    let mut metadata = tokens(tokenizer::ordinary_tokens(), definition);
    metadata.extend([
        ("tokenizer.ggml.model", Field::Text("gpt2")),
        ("tokenizer.ggml.pre", Field::Text(splitting)),
        ("tokenizer.ggml.merges", Field::Texts(merges.iter().map(|pair| pair.join(" ")).collect())),
    ]);
    metadata
}

fn unigram(definition: &Value, characters: Vec<u8>) -> Metadata {
    let pieces: Vec<(String, f32)> = serde_json::from_value(definition["model"]["vocab"].clone()).unwrap();
    let mut metadata = tokens(pieces.into_iter().map(|(piece, _)| piece), definition);
    metadata.extend([
        ("tokenizer.ggml.model", Field::Text("t5")),
        ("tokenizer.ggml.scores", Field::Floats(vec![-2.0; EMBEDDING_ROWS])),
        ("tokenizer.ggml.precompiled_charsmap", Field::Bytes(characters)),
    ]);
    metadata
}

/// Returns SentencePiece's map of characters, with an empty trie.
fn no_replacements() -> Vec<u8> {
    [&1024u32.to_le_bytes()[..], &[0; 1024]].concat()
}

fn open(kind: Kind, metadata: &Metadata) -> fluxcore::Result<Tokenizer> {
    let run = Run::quick();
    let path = run.input("encoder.gguf", gguf(&Checkpoint::new(), metadata));
    Tokenizer::open(&path, kind.spec().encoder.template, EMBEDDING_ROWS, &Default::default())
}

#[test]
fn each_gives_the_tokens_that_the_tokenizers_library_gives_for_its_source() {
    let (qwen, mistral, t5) = (tokenizer::QWEN3.definition(), tokenizer::MISTRAL.definition(), t5::tokenizer());
    // The real map of characters makes a space of a tab.
    let spaced = PROMPTS.map(|prompt| prompt.replace('\t', " "));
    for (kind, source, metadata, prompts) in [
        (Kind::Klein, &qwen, byte_pairs(&qwen, "qwen2"), [&PROMPTS[..], &["cafe\u{301}\n\n"]].concat()),
        (Kind::Dev2, &mistral, byte_pairs(&mistral, "tekken"), PROMPTS.into()),
        (Kind::Dev1, &t5, unigram(&t5, no_replacements()), vec![&spaced[0], &spaced[1], &spaced[3]]),
    ] {
        let (library, ours) =
            (source.to_string().parse::<tokenizers::Tokenizer>().unwrap(), open(kind, &metadata).unwrap());
        let template = kind.spec().encoder.template;
        for prompt in prompts {
            let expected = library.encode((template.fill)(prompt) + template.end.unwrap_or(""), false).unwrap();
            let tokens = ours.encode(prompt, 512, Padding::Right).unwrap();
            assert_eq!(&tokens.ids[tokens.real], expected.get_ids(), "{kind}: {prompt}");
        }
    }
}

#[test]
fn one_that_is_of_another_model_or_damaged_is_refused() {
    let qwen = tokenizer::QWEN3.definition();
    for (kind, metadata, cause) in [
        (Kind::Klein, byte_pairs(&qwen, "llama-bpe"), "does not hold the whole tokenizer"),
        (Kind::Dev2, byte_pairs(&qwen, "qwen2"), "another model's tokenizer"),
        (Kind::Dev1, unigram(&t5::tokenizer(), vec![255; 40]), "damaged tokenizer"),
    ] {
        let error = open(kind, &metadata).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("tokenizer.json with --"), "{error}");
    }
}

#[test]
fn an_encoder_that_holds_its_tokenizer_needs_no_other() {
    let mut metadata = byte_pairs(&tokenizer::QWEN3.definition(), "qwen2");
    metadata.push(("general.architecture", Field::Text("qwen3")));
    let encoder = gguf(&renamed(&KLEIN_4B.encoder.transformers(), |name| replaced(name, GGUF_NAMES)), &metadata);
    let run = Run::quick().model("mine");
    let models = run.input("text_encoders/Qwen3-4B-BF16.gguf", encoder).ancestors().nth(2).unwrap().to_owned();
    run.input("unet/mine.safetensors", crate::tiny::containers::safetensors(&KLEIN_4B.transformer.bfl()));
    run.input("vae/flux2-vae.safetensors", crate::tiny::containers::safetensors(&crate::tiny::vae::FLUX2.bfl()));
    let picture = run.set("--models-dir", models).render();
    picture.assert_same_pixels(&Run::quick().render());
    assert_eq!(picture.parameters()["replaced"]["tokenizer"], json!("Qwen3-4B-BF16.gguf"));
}
