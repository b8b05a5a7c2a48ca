//! What a model's own files say is followed, or refused by its name.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::client::with;
use crate::support::{Golden, Run};
use crate::tiny::containers::{gguf, safetensors};
use crate::tiny::flux1::{DEV, clip};
use crate::tiny::tensor::{Checkpoint, Format, Tensor, renamed, replaced};
use crate::tiny::{self, KLEIN_4B};

const SCHEDULER: &str = "scheduler/scheduler_config.json";

/// A copy of a folder, with these settings added to one of its files.
fn edited(run: Run, folder: &str, file: &str, settings: Value) -> Run {
    let folder: PathBuf = run.copy_of(folder);
    let config = fs::read(folder.join(file)).map_or(json!({}), |text| serde_json::from_slice(&text).unwrap());
    fs::write(folder.join(file), with(config, settings).to_string()).unwrap();
    run.model(folder)
}

#[test]
fn a_folders_shift_is_followed() {
    let render = |settings| edited(Run::quick().set("--steps", "2"), "dev1", SCHEDULER, settings).render();
    // ln 6 at every size is a shift of 6.
    let line = render(json!({"base_shift": 6f64.ln(), "max_shift": 6f64.ln()}));
    render(json!({"use_dynamic_shifting": false, "shift": 6})).assert_same_pixels(&line);
    assert!(render(json!({})).psnr(&line) < 35.0);
}

#[test]
fn a_setting_that_is_not_followed_is_refused_by_its_name() {
    for (folder, file, key, value) in [
        ("dev1", SCHEDULER, "_class_name", json!("FlowMatchHeunDiscreteScheduler")),
        ("dev1", SCHEDULER, "use_karras_sigmas", json!(true)),
        ("klein-4b", SCHEDULER, "stochastic_sampling", json!(true)),
        ("klein-4b", "text_encoder/config.json", "model_type", json!("qwen3_vl")),
        ("klein-4b", "text_encoder/config.json", "rope_scaling", json!({"rope_type": "yarn", "factor": 4})),
        ("klein-4b", "text_encoder/config.json", "hidden_act", json!("gelu")),
        ("klein-4b", "text_encoder/config.json", "num_hidden_layers", json!(20)),
        ("klein-4b", "tokenizer/tokenizer_config.json", "truncation_side", json!("left")),
        ("klein-4b", "vae/config.json", "act_fn", json!("relu")),
        ("dev1", "text_encoder_2/config.json", "model_type", json!("mt5")),
        ("dev1", "text_encoder_2/config.json", "feed_forward_proj", json!("gated-silu")),
        ("dev1", "transformer/config.json", "guidance_embeds", json!(false)),
    ] {
        edited(Run::long(), folder, file, json!({key: value})).assert_refused(&[file, key]);
    }
    edited(Run::long(), "schnell", SCHEDULER, json!({"shift": -1})).assert_refused(&[SCHEDULER, "shift"]);
}

#[test]
fn a_folders_padding_side_is_followed_unless_the_request_names_one() {
    let to_right = |run| edited(run, "dev2", "tokenizer/tokenizer_config.json", json!({"padding_side": "right"}));
    let picture = to_right(Golden("dev2-right").request().unset("--dev-padding")).render();
    Golden("dev2-right").assert_matches(&picture);
    assert_eq!(picture.parameters()["dev_padding"], "right");
    Golden("dev2").check(|run| to_right(run).set("--dev-padding", "left"));
}

fn with_clip(prompt: &str, network: &Checkpoint) -> Run {
    Run::quick().model(tiny::path("schnell")).words(&[prompt]).file("--clip", "clip.safetensors", safetensors(network))
}

#[test]
fn a_clip_with_more_positions_reads_more_of_the_prompt() {
    let (usual, mut long) = (clip::transformers(), clip::transformers());
    let positions = long.get_mut("text_model.embeddings.position_embedding.weight").unwrap();
    *positions = Tensor::new(&[248, positions.shape[1]], Vec::from_iter(positions.values()).into_iter().cycle());
    let is_same = |prompt: &str| with_clip(prompt, &long).render().rgb == with_clip(prompt, &usual).render().rgb;
    assert!(is_same("a red fox") && !is_same(&"a red fox ".repeat(40)));
}

#[test]
fn a_clip_under_openais_names_is_the_same_network() {
    let names = [
        ("text_model.embeddings.position_embedding.weight", "positional_embedding"),
        ("text_model.embeddings.", ""),
        ("text_model.final_layer_norm", "ln_final"),
        ("text_model.encoder.layers", "transformer.resblocks"),
        ("layer_norm", "ln_"),
        ("self_attn", "attn"),
        ("q_proj.", "in_proj_"),
        ("fc1", "c_fc"),
        ("fc2", "c_proj"),
    ];
    let (usual, mut fused) = (clip::transformers(), clip::transformers());
    for name in usual.keys().filter(|name| name.contains("q_proj")) {
        let parts = ["k_proj", "v_proj"].map(|part| fused.remove(&name.replace("q_proj", part)).unwrap().bytes);
        let all = fused.get_mut(name).unwrap();
        all.bytes.extend(parts.concat());
        all.shape[0] *= 3;
    }
    let openai = renamed(&fused, |name| replaced(name, &names));
    with_clip("a red fox", &openai).render().assert_same_pixels(&with_clip("a red fox", &usual).render());
    let info = Run::of(&["info"]);
    let path = info.input("clip.safetensors", safetensors(&openai));
    assert_eq!(info.model(path).json()["loads"], true);
}

#[test]
fn iq4_nl_gives_the_picture_of_the_same_values_in_q8_0() {
    const LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let (mut packed, mut wide) = (KLEIN_4B.transformer.bfl(), KLEIN_4B.transformer.bfl());
    for (name, tensor) in packed.iter_mut().filter(|(name, tensor)| name.contains("blocks.") && tensor.shape.len() == 2)
    {
        *tensor = tensor.redrawn_as(Format::IQ4_NL, name);
        let widened = |block: &[u8]| {
            let levels = (0..32).map(|at| LEVELS[usize::from(block[2 + at % 16] >> (at / 16 * 4) & 15)] as u8);
            Vec::from_iter(block[..2].iter().copied().chain(levels))
        };
        wide.insert(
            name.clone(),
            Tensor {
                format: Format::Q8_0,
                bytes: tensor.bytes.chunks(18).flat_map(widened).collect(),
                ..tensor.clone()
            },
        );
    }
    let [packed, wide] =
        [packed, wide].map(|network| Run::quick().file("--transformer", "a.gguf", gguf(&network, &[])).render());
    packed.assert_same_pixels(&wide);
}

#[test]
fn a_sound_file_that_cannot_be_run_is_not_said_to_need_downloading() {
    let layer = "double_blocks.0.img_attn.proj";
    for (name, tensor, words) in [
        (format!("{layer}.comfy_quant"), Tensor::u8(r#"{"format": "fp6_e3m2"}"#), "fp6_e3m2"),
        (format!("{layer}.weight_scale"), Tensor::u8([127; 16]), "comfy_quant"),
        (format!("{layer}.weight"), Tensor::filled(&[8, 8], 0.5), "shape"),
        ("double_blocks.0.extra_gate.weight".into(), Tensor::filled(&[8, 8], 0.5), "extra_gate"),
    ] {
        let mut network = DEV.bfl();
        network.insert(name, tensor);
        let outcome =
            Run::long().tag("flux-dev:bf16").file("--transformer", "odd.safetensors", safetensors(&network)).run();
        outcome.assert_error(2, &["odd.safetensors", words]);
        assert!(!outcome.stderr.to_lowercase().contains("download"), "{outcome}");
    }
}

#[test]
fn a_klein_that_only_its_name_could_tell_says_which_it_is_taken_for() {
    let bytes = fs::read(tiny::path("files/transformer-bf16.safetensors")).unwrap();
    for (name, kind) in
        [("mine.safetensors", "for FLUX.2 Klein,"), ("klein-base.safetensors", "for FLUX.2 Klein Base,")]
    {
        let run = Run::quick().set("--models-dir", tiny::path("models"));
        let path = run.input(name, &bytes);
        run.model(path).run().succeeded().assert_warns(&[name, kind, "flux2-klein-base --transformer"]);
    }
    Run::quick()
        .tag("flux2-klein")
        .file("--transformer", "mine.safetensors", &bytes)
        .run()
        .succeeded()
        .assert_warns_only_of_the_size();
}
