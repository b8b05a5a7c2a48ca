//! An adapter on a packed weight draws what it would if it were merged into the decoded one.

use super::{Model, assert_far, assert_near, on_gpu};
use crate::support::{PASS_MARK, Picture, Run};
use crate::tiny::adapter::Kind::{self, Dora, Lokr, Lora};
use crate::tiny::adapter::{Adapter, Norms};
use crate::tiny::dialect::DIFFUSERS;
use crate::tiny::low_bit::Codes::{Fp4, Int4};
use crate::tiny::low_bit::Scheme::{ConvRot, Lite, NestedFp4, Nvfp4};

/// In dB. A render without the adapter must score less.
const UNLIKE: f64 = 35.0;
const SINGLE_OUTPUT: &str = "single_transformer_blocks.0.proj_out";

/// Returns a request with an adapter of the layers whose names hold `part`, and the picture of the merged weights.
pub fn adapted(model: &Model, kind: Kind, part: &str) -> (Run, Picture) {
    let mut merged = model.packed.decoded.clone();
    let adapter = Adapter::default().and(&merged, kind, DIFFUSERS, |layer| layer.contains(part));
    adapter.merge_into(&mut merged, 1.0);
    (model.run().file("--lora", "style.safetensors", adapter.file()), model.run_of(&merged).render())
}

fn check(model: &Model, adapters: &[(Kind, &str)]) {
    let plain = model.run().render();
    for &(kind, part) in adapters {
        let (run, expected) = adapted(model, kind, part);
        assert_far(&plain, &expected, UNLIKE, "the adapter");
        assert_near(&run.render(), &expected, PASS_MARK, part);
    }
}

#[test]
fn a_lora_or_a_dora_adds_to_a_decoded_weight() {
    check(&Model::klein(Nvfp4), &[(Lora, "_blocks."), (Dora(Norms::Rows), "_blocks.")]);
    check(&Model::klein(ConvRot(64)), &[(Lora, "_blocks.")]);
    check(&Model::klein(NestedFp4(64)), &[(Lokr([false; 2]), "_blocks.")]);
    check(&Model::klein(Lite(Fp4)), &[(Lora, "_blocks."), (Dora(Norms::Columns), "_blocks.")]);
}

#[test]
fn an_adapter_finds_nunchakus_fused_and_interleaved_layers_under_diffusers_names() {
    check(&Model::nunchaku(Int4), &[(Lora, "_blocks."), (Dora(Norms::Rows), "_blocks."), (Dora(Norms::Rows), "to_v")]);
}

#[test]
fn a_lokr_or_a_dora_spans_both_halves_of_a_nunchaku_single_blocks_output() {
    let kinds = [Lokr([false, true]), Dora(Norms::Rows), Dora(Norms::Columns)];
    check(&Model::nunchaku(Int4), &kinds.map(|kind| (kind, SINGLE_OUTPUT)));
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_gpu_patches_both_halves_and_their_low_rank_branches() {
    let (run, expected) = adapted(&Model::nunchaku(Int4), Dora(Norms::Columns), SINGLE_OUTPUT);
    assert_near(&on_gpu(run, "sm_89").render(), &expected, PASS_MARK, "DoRA");
}
