//! A damaged or half-described layer is an error that names its tensor. It never decodes to other weights.

use serde_json::{Value, json};

use super::decoding::{one_layer, open};
use super::{FILE, Model};
use crate::support::Run;
use crate::tiny::containers::safetensors_with;
use crate::tiny::low_bit::Codes::{Fp4, Int4};
use crate::tiny::low_bit::Scheme::{self, *};
use crate::tiny::low_bit::{Packed, json_tensor};
use crate::tiny::tensor::{Checkpoint, Format, Tensor};

const SHAPE: [usize; 2] = [128, 256];
const DESCRIPTION: &str = "layer.comfy_quant";
const SCHEMES: [Scheme; 12] = [
    SmoothedNvfp4,
    ModelOpt,
    Mxfp8,
    Int8,
    ConvRot(64),
    W4a4(64),
    Nf4(64),
    NestedFp4(64),
    Nunchaku(Int4),
    Nunchaku(Fp4),
    Lite(Fp4),
    Awq,
];

/// Returns the error for a file's one layer, if there is one.
fn refusal(file: Vec<u8>) -> Option<String> {
    open(file).weight("layer", &SHAPE).err().map(|error| error.to_string())
}

fn edited(packed: &Packed, edit: impl FnOnce(&mut Checkpoint)) -> Vec<u8> {
    let mut packed = packed.clone();
    edit(&mut packed.stored);
    packed.file()
}

/// Damages each tensor of each scheme in turn, unless `damage` returns false. `blamed` says what the error must name.
#[track_caller]
fn check_each(damage: impl Fn(&mut Checkpoint, &str) -> bool, blamed: fn(&str) -> &str) {
    let mut faults = Vec::new();
    for (scheme, packed) in SCHEMES.map(|scheme| (scheme, one_layer(scheme, SHAPE))) {
        for name in packed.stored.keys().filter(|name| !name.ends_with("smooth_orig")) {
            let mut damaged = packed.clone();
            let Some(error) = damage(&mut damaged.stored, name).then(|| refusal(damaged.file())) else { continue };
            if !error.as_ref().is_some_and(|error| error.contains(FILE) && error.contains(blamed(name))) {
                faults.push(format!("{scheme:?} {name}: {error:?}"));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

fn is_json(name: &str) -> bool {
    name == DESCRIPTION || name.contains("quant_state")
}

#[test]
fn a_missing_tensor_is_named() {
    // A sound layer may lack these. Without its description, it is as in a file that has lost its metadata.
    let is_optional = |name: &str| ["input_scale", "pre_quant_scale", "wcscales"].iter().any(|end| name.ends_with(end));
    check_each(
        |stored, name| !is_optional(name) && stored.remove(name).is_some(),
        |name| match name {
            DESCRIPTION => "comfy_quant",
            _ if name.contains("quant_state") => "layer.weight.quant_state",
            _ => name,
        },
    );
}

#[test]
fn a_tensor_of_the_wrong_size_is_named() {
    let triple = |stored: &mut Checkpoint, name: &str| {
        let tensor = stored.get_mut(name).unwrap();
        tensor.shape = [&[3 * tensor.shape.first().unwrap_or(&1)], tensor.shape.get(1..).unwrap_or_default()].concat();
        tensor.bytes = tensor.bytes.repeat(3);
        true
    };
    // Nothing says whether the codes or their scales are wrong.
    check_each(triple, |name| if name.ends_with("weight") { "layer." } else { name });
}

#[test]
fn a_tensor_of_the_wrong_type_is_named() {
    let widen = |stored: &mut Checkpoint, name: &str| {
        let tensor = stored.get_mut(name).unwrap();
        (tensor.format, tensor.bytes) = (Format::I64, vec![1; 8 * tensor.shape.iter().product::<usize>()]);
        true
    };
    check_each(widen, |name| name);
}

#[test]
fn a_scale_or_a_branch_that_is_not_finite_is_named() {
    let poison = |stored: &mut Checkpoint, name: &str| {
        let tensor = stored.get_mut(name).unwrap();
        let is_code = name.ends_with("weight") || name.ends_with(".absmax") && tensor.format == Format::U8;
        let size = tensor.bytes.len() / tensor.shape.iter().product::<usize>();
        // All ones are a NaN in each type.
        tensor.bytes[..size].fill(0xff);
        !is_code && !is_json(name)
    };
    check_each(poison, |name| name);
}

#[test]
fn a_description_that_is_cut_is_named() {
    let cut = |stored: &mut Checkpoint, name: &str| {
        stored.entry(name.into()).and_modify(|tensor| *tensor = Tensor::u8(&tensor.bytes[..tensor.bytes.len() - 1]));
        is_json(name)
    };
    check_each(cut, |name| name);
}

#[test]
fn scales_that_run_along_the_wrong_axis_are_refused() {
    for (scheme, name) in [(ConvRot(1), "layer.weight_scale"), (ModelOpt, "layer.weight_scale"), (Awq, "layer.wzeros")]
    {
        let file = edited(&one_layer(scheme, SHAPE), |stored| stored.get_mut(name).unwrap().shape.reverse());
        assert!(refusal(file).is_some_and(|error| error.contains(name)), "{scheme:?}");
    }
}

#[test]
fn a_description_that_lacks_its_format_or_contradicts_the_tensors_is_refused() {
    let formats = ["nvfp4", "mxfp8", "int8_tensorwise", "convrot_w4a4", "float8_e4m3fn"];
    let broken = [json!({}), json!(null), json!([1]), json!({"format": 4}), json!({"convrot": true})];
    for (own, scheme) in [Nvfp4, Mxfp8, ConvRot(64), W4a4(64), Fp8].into_iter().enumerate() {
        let others = formats.iter().filter(|format| **format != formats[own]).map(|format| json!({"format": format}));
        let groups = [0, 2, 32, 1024, u64::MAX]
            .map(|size| json!({"format": formats[own], "convrot": true, "convrot_groupsize": size}));
        // FP8 needs no description.
        let broken = broken.iter().filter(|_| scheme != Fp8).cloned();
        let packed = one_layer(scheme, SHAPE);
        for description in others.chain(groups).chain(broken) {
            let file =
                edited(&packed, |stored| drop(stored.insert(DESCRIPTION.into(), json_tensor(description.clone()))));
            assert!(refusal(file).is_some_and(|error| error.contains("layer.")), "{scheme:?} as {description}");
        }
    }
}

#[test]
fn nvfp4_whose_listing_is_cut_empty_or_stripped_is_not_taken_for_modelopts() {
    let mut stored = one_layer(Nvfp4, SHAPE).stored;
    stored.remove(DESCRIPTION);
    let listings =
        [r#"{"layers": {"layer": {"form"#, r#"{"layers": {}}"#].map(|it| json!({"_quantization_metadata": it}));
    for metadata in listings.into_iter().chain([json!({"format": "pt"})]) {
        let error = refusal(safetensors_with(&stored, metadata.clone()));
        assert!(
            error.is_some_and(|error| error.contains("layer.weight") && error.contains("comfy_quant")),
            "{metadata}"
        );
    }
}

#[test]
fn absurd_sizes_in_a_quant_state_are_refused() {
    const STATE: &str = "layer.weight.quant_state.bitsandbytes__fp4";
    let packed = one_layer(NestedFp4(64), SHAPE);
    let sizes = || [json!(0), json!(-1), json!(u32::MAX), json!(u64::MAX), json!(1e300), json!(null)];
    let shapes = sizes().map(|size| ("shape", json!([size, size])));
    let others = [("shape", json!([256, 128])), ("shape", json!([128, 256, 1])), ("nested_offset", json!(1e300))];
    let blocks = ["blocksize", "nested_blocksize"].into_iter().flat_map(|key| sizes().map(|size| (key, size)));
    for (key, value) in shapes.into_iter().chain(others).chain(blocks).filter(|it| it.1 != u32::MAX) {
        let mut state: Value = serde_json::from_slice(&packed.stored[STATE].bytes).unwrap();
        state[key] = value.clone();
        let error = refusal(edited(&packed, |stored| drop(stored.insert(STATE.into(), json_tensor(state)))));
        assert!(error.is_some_and(|error| error.contains("layer.weight")), "{key} {value}");
    }
}

/// Both `run` and `info` must give these words.
#[track_caller]
fn assert_refused(model: &Model, words: &[&str]) {
    let run = Run::long().tag(model.tag).file("--transformer", FILE, model.packed.file());
    run.assert_refused(&[&[FILE], words].concat());
    let report = info(model);
    let problem = report["problem"].as_str().unwrap();
    assert!(report["loads"] == false && words.iter().all(|word| problem.contains(word)), "{report}");
}

fn info(model: &Model) -> Value {
    let info = Run::of(&["info"]);
    let path = info.input(FILE, model.packed.file());
    info.model(path).json()
}

#[test]
fn the_command_names_the_tensor_and_info_still_names_the_model() {
    for (model, name, identity) in [
        (Model::klein(Nvfp4), "single_blocks.0.linear2.weight_scale_2", "Klein"),
        (Model::klein(Nf4(64)), "double_blocks.0.txt_attn.qkv.weight.absmax", "Klein"),
        (Model::nunchaku(Fp4), "transformer_blocks.0.qkv_proj.wcscales", "schnell"),
        (Model::nunchaku(Int4), "single_transformer_blocks.0.mlp_fc2.bias", "schnell"),
    ] {
        let damaged = model.edited(|stored| drop(stored.remove(name).unwrap()));
        let (layer, leaf) = name.rsplit_once('.').unwrap();
        assert_refused(&damaged, &[layer, leaf]);
        let [sound, damaged] = [&model, &damaged].map(info);
        assert!(sound["loads"] == true && sound["identity"].as_str().unwrap().contains(identity), "{sound}");
        assert_eq!(damaged["identity"], sound["identity"]);
    }
}

#[test]
fn an_unknown_scheme_is_refused_by_its_name() {
    const LAYER: &str = "single_blocks.0.linear2";
    let with = |scheme, leaf: &str, tensor| {
        Model::klein(scheme).edited(|stored| drop(stored.insert(format!("{LAYER}.{leaf}"), tensor)))
    };
    let filler = || Tensor::filled(&[128], 1.0);
    assert_refused(&with(Int8, "comfy_quant", json_tensor(json!({"format": "w4a8_int8"}))), &["w4a8_int8"]);
    assert_refused(&with(Int8, "SCB", filler()), &["8-bit bitsandbytes"]);
    assert_refused(&with(Int8, "qweight", filler()), &[LAYER, "GPTQ"]);
    assert_refused(&with(Nvfp4, "weight_zero_point", filler()), &[LAYER, "weight_zero_point"]);
}

#[test]
fn a_scale_that_is_not_finite_far_into_its_tensor_fails_the_render_and_is_named() {
    for (model, name, precision) in [
        (Model::klein(DynamicNvfp4), "single_blocks.0.linear1.weight_scale", "fp4"),
        (Model::nunchaku(Int4), "single_transformer_blocks.0.mlp_fc1.lora_up", "exact"),
    ] {
        let poison =
            |stored: &mut Checkpoint| stored.get_mut(name).unwrap().bytes.rchunks_mut(2).next().unwrap().fill(0xff);
        model.edited(poison).run().set("--precision", precision).assert_fails(&["non-finite", FILE, name]);
    }
}
