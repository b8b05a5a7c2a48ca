//! FLUX.1 dev and schnell on the CPU, from each layout in which they are published.

use std::convert::identity;

use crate::support::{Golden, Run};
use crate::tiny::flux1::{clip, t5};
use crate::tiny::tensor::{Format, Tensor, renamed};
use crate::tiny::{self, containers};

const ALL_IN_ONE: &str = "files/dev1-all-in-one.safetensors";

#[test]
fn a_diffusers_folder_of_dev_matches_diffusers() {
    Golden("dev1").check(identity);
}

#[test]
fn a_diffusers_folder_of_schnell_matches_diffusers() {
    Golden("schnell").check(identity);
}

#[test]
fn the_bf16_tags_with_bfl_names_and_no_configs_match_diffusers() {
    Golden("dev1").check(|run| run.tag("flux-dev:bf16"));
    Golden("schnell").check(|run| run.tag("flux-schnell:bf16"));
}

#[test]
fn an_all_in_one_checkpoint_needs_only_tokenizers() {
    Golden("dev1").check(|run| {
        run.model(tiny::path(ALL_IN_ONE))
            .set("--t5-tokenizer", tiny::path("dev1/tokenizer_2"))
            .set("--clip-tokenizer", tiny::path("dev1/tokenizer/vocab.json"))
    });
}

#[test]
fn each_part_can_be_picked_out_of_an_all_in_one_checkpoint() {
    let flags = ["--t5", "--clip", "--vae"];
    Golden("schnell").check(|run| flags.into_iter().fold(run, |run, flag| run.set(flag, tiny::path(ALL_IN_ONE))));
}

#[test]
fn a_transformer_file_takes_its_other_parts_from_the_tag_that_it_resembles() {
    Golden("dev1-q8").check(|run| run.model(tiny::path("models/flux-dev-q8/flux1-dev-Q8_0.gguf")));
}

#[test]
fn a_prompt_past_both_encoders_lengths_is_cut_as_diffusers_cuts_it() {
    let golden = Golden("dev1-portrait");
    let (picture, outcome) = golden.request().render_with_outcome();
    golden.assert_matches(&picture);
    outcome.assert_warns(&["prompt", "cut at 512"]);
}

#[test]
fn white_space_after_a_prompt_is_no_token_to_t5_even_if_its_tokenizer_keeps_it() {
    // As transformers converted T5's until it learnt to strip: the space would become a token.
    let mut tokenizer = t5::tokenizer();
    tokenizer["pre_tokenizer"] = tokenizer["decoder"].clone();
    let [bare, spaced] = ["the red fox", "the red fox "].map(|prompt| {
        let run = Run::quick().model(tiny::path("dev1")).words(&[prompt]);
        run.file("--t5-tokenizer", "old.json", containers::json_bytes(tokenizer.clone())).render()
    });
    spaced.assert_same_pixels(&bare);
}

#[test]
fn schnell_reads_256_tokens() {
    // Each word is a token, and the end token is another.
    let foxes = |count| Run::quick().tag("flux-schnell:bf16").words(&[&"fox ".repeat(count)]).run();
    foxes(255).succeeded().assert_warns_only_of_the_size();
    foxes(256).succeeded().assert_warns(&["prompt", "cut at 256"]);
}

#[test]
fn the_guidance_and_each_encoder_show_in_the_picture() {
    let golden = Golden("dev1");
    golden.assert_spoilt_by(|run| run.set("--guidance", "3"));
    // CLIP lowers the case, so only T5 sees this.
    golden.assert_spoilt_by(|run| run.words(&[&golden.prompt().to_uppercase()]));
    let mut tokenizer = clip::tokenizer();
    tokenizer["model"]["merges"] = serde_json::json!([]);
    golden.assert_spoilt_by(|run| run.file("--clip-tokenizer", "letters.json", containers::json_bytes(tokenizer)));
}

#[test]
fn schnell_ignores_guidance_with_a_warning() {
    let (picture, outcome) = Golden("schnell").request().set("--guidance", "3.5").render_with_outcome();
    Golden("schnell").assert_matches(&picture);
    outcome.assert_warns(&["guidance", "no effect", "schnell"]);
}

#[test]
fn schnell_in_the_place_of_dev_runs_as_schnell_with_a_warning() {
    let schnell = tiny::path("models/flux-schnell-bf16/flux1-schnell.safetensors");
    let run = Golden("schnell").request().tag("flux-dev:q8").set("--transformer", schnell);
    let (picture, outcome) = run.render_with_outcome();
    Golden("schnell").assert_matches(&picture);
    outcome.assert_warns(&["flux1-schnell.safetensors", "is FLUX.1 schnell", "not FLUX.1 dev"]);
}

#[test]
fn a_part_of_the_other_family_or_the_other_encoder_is_refused_as_what_it_is() {
    for (model, flag, file, words) in [
        ("dev1", "--vae", "files/vae-f32-bfl.safetensors", ["is a FLUX.2 VAE", "not a FLUX.1 VAE"]),
        ("klein-4b", "--vae", "models/shared/flux/ae.safetensors", ["is a FLUX.1 VAE", "not a FLUX.2 VAE"]),
        ("dev1", "--t5", "models/shared/flux/clip_l.safetensors", ["is a CLIP", "not a T5"]),
        ("dev1", "--clip", "models/shared/flux/t5xxl_fp16.safetensors", ["is a T5", "not a CLIP"]),
        ("dev1", "--t5-tokenizer", "models/shared/flux/tokenizer.json", ["another model's", "T5"]),
        ("dev1", "--clip-tokenizer", "dev1/tokenizer_2/tokenizer.json", ["another model's", "CLIP"]),
    ] {
        let run = Run::long().model(tiny::path(model)).set(flag, tiny::path(file));
        run.assert_refused(&[file, flag, words[0], words[1]]);
    }
    let klein = Run::long().tag("flux-dev:q8").set("--transformer", tiny::path("files/transformer-bf16.safetensors"));
    klein.assert_refused(&["transformer-bf16.safetensors", "is a FLUX.2 Klein", "not a FLUX.1 dev"]);
}

#[test]
fn a_flag_of_the_other_family_has_no_effect_and_says_so() {
    let run = Golden("dev1").request().set("--text-encoder", tiny::path("files/qwen3-4b.safetensors"));
    let (picture, outcome) = run.render_with_outcome();
    Golden("dev1").assert_matches(&picture);
    outcome.assert_warns(&["--text-encoder", "no effect", "FLUX.1 dev"]);
}

#[test]
fn t5_may_have_only_the_encoders_copy_of_its_table_and_a_decoder_beside_it() {
    let mut whole = renamed(&t5::transformers(), |name| name.replace("shared", "encoder.embed_tokens"));
    whole.insert("decoder.block.0.layer.0.layer_norm.weight".into(), Tensor::filled(&[t5::WIDTH], 9.0));
    Golden("dev1").check(|run| run.file("--t5", "t5.safetensors", containers::safetensors(&whole)));
}

#[test]
fn clip_may_come_with_its_projection_and_its_position_ids() {
    let mut whole = clip::transformers();
    whole.insert("text_projection.weight".into(), Tensor::filled(&[clip::WIDTH; 2], 1.0));
    let ids = Tensor { format: Format::I64, shape: vec![1, 77], bytes: (0..77).flat_map(i64::to_le_bytes).collect() };
    whole.insert("text_model.embeddings.position_ids".into(), ids);
    Golden("dev1").check(|run| run.file("--clip", "clip.safetensors", containers::safetensors(&whole)));
}
