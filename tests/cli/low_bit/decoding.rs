//! Each scheme decodes to its weights, and a file in it draws what those weights draw.

use std::collections::BTreeMap;

use fluxcore::io::Checkpoint;
use fluxcore::tensor::{Bytes, HostTensor};

use super::{FILE, KLEIN, Model, SCHNELL, assert_near, on_gpu};
use crate::support::{PASS_MARK, Render, Run};
use crate::tiny::adapter::floats;
use crate::tiny::containers::safetensors;
use crate::tiny::encoder::Encoder;
use crate::tiny::flux1::t5;
use crate::tiny::low_bit::Codes::{Fp4, Int4};
use crate::tiny::low_bit::Scheme::{self, *};
use crate::tiny::low_bit::{Packed, is_in_block};
use crate::tiny::tensor::{self, Format, Tensor, renamed};
use crate::tiny::{KLEIN_4B, transformer};

/// The schemes that leave a layer's bias alone.
const PLAIN: [Scheme; 10] =
    [Nvfp4, DynamicNvfp4, SmoothedNvfp4, Mxfp8, Int8, ConvRot(64), W4a4(16), Nf4(64), NestedFp4(128), Nf4(32)];
const SVDQUANT: [Scheme; 4] = [Nunchaku(Int4), Nunchaku(Fp4), Lite(Int4), Lite(Fp4)];

pub fn one_layer(scheme: Scheme, shape: [usize; 2]) -> Packed {
    Packed::new(&[("layer.weight".into(), Tensor::filled(&shape, 0.02))].into(), |_| Some(scheme))
}

pub fn open(file: Vec<u8>) -> Checkpoint {
    Checkpoint::from_bytes(FILE.as_ref(), &Bytes::new(file)).unwrap()
}

/// A matrix that stays packed is right to FP32's rounding, and one that the host decodes to BF16's.
#[track_caller]
fn assert_holds(found: &HostTensor, expected: &[f32], what: &str) {
    let largest = expected.iter().fold(0f32, |largest, x| largest.max(x.abs()));
    let (values, relative) = (found.values(), if found.dtype.is_low_bit() { 0.0 } else { 1.0 / 256.0 });
    assert_eq!(values.len(), expected.len(), "{what}");
    for (at, (value, expected)) in values.iter().zip(expected).enumerate() {
        let tolerance = 1e-6 * largest + relative * expected.abs();
        assert!((value - expected).abs() <= tolerance, "{what}: element {at} is {value}, not {expected}");
    }
}

#[track_caller]
fn assert_decodes(file: &Checkpoint, packed: &Packed, what: &str) -> HostTensor {
    let expected = &packed.decoded["layer.weight"];
    let weight = file.weight("layer", &expected.shape).unwrap();
    assert_holds(&weight, &floats(expected), what);
    weight
}

#[test]
fn each_scheme_decodes_to_its_weights_whole_and_in_slices_and_stays_packed() {
    let others = [ModelOpt, ConvRot(1), ConvRot(4), ConvRot(256), W4a4(256), Nf4(4096), NestedFp4(64), Awq];
    let cases = PLAIN.into_iter().chain(SVDQUANT).chain(others).map(|scheme| (scheme, [256, 512]));
    for (scheme, shape) in cases.chain([(Nunchaku(Fp4), [384, 128])]) {
        let (packed, what) = (one_layer(scheme, shape), format!("{scheme:?}"));
        let weight = assert_decodes(&open(packed.file()), &packed, &what);
        assert_eq!(weight.dtype.is_low_bit(), scheme != Nf4(32), "{what}");
        for rows in [128..256, 128..136, 70..200] {
            assert_holds(&weight.slice_rows(rows.clone()), &floats(&packed.decoded["layer.weight"].rows(rows)), &what);
        }
    }
}

#[test]
fn a_ragged_matrix_decodes_past_the_padding_of_its_scales() {
    for scheme in [Nvfp4, SmoothedNvfp4, ModelOpt, Mxfp8, Int8, ConvRot(16), W4a4(4), Nf4(64), NestedFp4(256)] {
        for shape in [[200, 96], [24, 192], [129, 160]] {
            let packed = one_layer(scheme, shape);
            assert_decodes(&open(packed.file()), &packed, &format!("{scheme:?} {shape:?}"));
        }
    }
}

#[test]
fn a_description_in_the_metadata_counts_as_one_in_a_tensor_also_under_a_wrapper() {
    for scheme in [Nvfp4, Mxfp8, ConvRot(64), W4a4(16)] {
        let packed = one_layer(scheme, [128, 128]);
        assert_decodes(&open(packed.file_with_listing()), &packed, "listed");
        let stored = renamed(&packed.stored, |name| format!("model.diffusion_model.{name}"));
        let mut wrapped = open(Packed { stored, ..Packed::default() }.file_with_listing());
        wrapped.descend(&["model.diffusion_model."]);
        assert_decodes(&wrapped, &packed, "wrapped");
    }
}

#[test]
fn awq_groups_may_be_padded_and_nf4_codes_may_pose_as_floats() {
    let mut awq = one_layer(Awq, [128, 128]);
    for name in ["layer.wscales", "layer.wzeros"] {
        let tensor = awq.stored.get_mut(name).unwrap();
        tensor.shape[0] = 16;
        tensor.bytes.resize(2 * 16 * 128, 0);
    }
    let mut nf4 = one_layer(Nf4(64), [128, 128]);
    let codes = nf4.stored.get_mut("layer.weight").unwrap();
    (codes.format, codes.shape) = (Format::BF16, vec![128 * 128 / 4, 1]);
    for packed in [awq, nf4] {
        assert_decodes(&open(packed.file()), &packed, "variant");
    }
}

#[test]
fn a_packed_layer_counts_as_its_matrix_and_its_scales_as_nothing() {
    for (scheme, format) in [(Nvfp4, "NVFP4"), (Lite(Int4), "INT4"), (NestedFp4(64), "NF4"), (ConvRot(64), "INT8")] {
        let mut packed = one_layer(scheme, [256, 128]);
        packed.stored.insert("norm.weight".into(), Tensor::filled(&[5], 1.0));
        assert_eq!(open(packed.file()).parameters(), BTreeMap::from([(format.into(), 256 * 128), ("BF16".into(), 5)]));
    }
}

/// Gives each matrix that `covers` picks the next of `schemes`.
fn in_turn(network: &tensor::Checkpoint, schemes: &[Scheme], covers: impl Fn(&str) -> bool) -> Packed {
    let layers = Vec::from_iter(network.keys().filter_map(|name| name.strip_suffix(".weight")).filter(|it| covers(it)));
    Packed::new(network, |layer| Some(schemes[layers.iter().position(|other| *other == layer)? % schemes.len()]))
}

/// Q, K and V are layers of their own here, so one GEMM has several schemes.
fn in_every_scheme() -> Model {
    let packed = in_turn(&KLEIN.diffusers(), &[&PLAIN[..], &SVDQUANT[1..]].concat(), is_in_block);
    Model { packed, ..Model::klein(Int8) }
}

#[test]
fn a_transformer_draws_what_its_decoded_weights_draw() {
    let everywhere = in_turn(&SCHNELL.bfl(), &PLAIN, |layer| !layer.starts_with("time_in."));
    for (what, model) in [
        ("every scheme", in_every_scheme()),
        ("every layer", Model::schnell(everywhere)),
        ("ModelOpt", Model::schnell(Packed::blocks(&SCHNELL.diffusers(), ModelOpt))),
        ("Lite", Model::klein(Lite(Int4))),
        ("Nunchaku INT4", Model::nunchaku(Int4)),
        ("Nunchaku FP4", Model::nunchaku(Fp4)),
    ] {
        assert_near(&model.run().render(), &model.run_decoded().render(), PASS_MARK, what);
    }
}

#[test]
fn an_encoder_draws_what_its_decoded_weights_draw() {
    let qwen3 = Encoder { width: 128, mlp: 128, heads: 1, kv_heads: 1, ..KLEIN_4B.encoder }.transformers();
    let klein = safetensors(&transformer::Transformer { text_width: 3 * 128, ..KLEIN }.bfl());
    let render = |encoder| {
        let run = Run::quick().file("--transformer", "klein.safetensors", &klein);
        run.file("--text-encoder", FILE, safetensors(encoder)).render()
    };
    let packed = in_turn(&qwen3, &PLAIN, |layer| layer.ends_with("_proj") || layer.ends_with("embed_tokens"));
    assert_near(&render(&packed.stored), &render(&packed.decoded), PASS_MARK, "Qwen3");

    let packed = in_turn(&t5::transformers(), &[Nf4(64), Nvfp4, Int8], |layer| !layer.ends_with("_bias"));
    let schnell = Model::schnell(Packed::new(&SCHNELL.bfl(), |_| None));
    let render = |encoder| schnell.run().file("--t5", "t5.safetensors", safetensors(encoder)).render();
    assert_near(&render(&packed.stored), &render(&packed.decoded), PASS_MARK, "T5");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_gpu_draws_what_the_decoded_weights_draw_and_streaming_changes_no_byte() {
    for (model, arch, precision) in [(in_every_scheme(), "sm_120", "fp4"), (Model::nunchaku(Int4), "sm_89", "int4")] {
        let request = || on_gpu(model.run(), arch);
        let (resident, streamed) = (Render::new(request()), request().switch("--offload"));
        assert_near(&resident.picture, &model.run_decoded().render(), PASS_MARK, arch);
        assert!(streamed.render().bytes == resident.picture.bytes, "{arch}");
        assert!(streamed.plan()["streamed_bytes"] != 0);
        assert!(resident.outcome.stderr.contains(&format!("--precision {precision} or --fast would be faster")));
        resident.assert_peak_is_that_of(&request().plan());
    }
}
