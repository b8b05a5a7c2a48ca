//! Whole renders with the shipped kernels, on the simulated GPU.

use std::sync::LazyLock;

use crate::support::{Golden, Picture, Render, Run};

/// Several tests compare with this render, which takes seconds.
static ON_SM_89: LazyLock<Render> = LazyLock::new(|| Render::new(Golden("4b").request().on_gpu("sm_89")));

fn check(golden: &'static str, arch: &str) {
    // With two SMs, a native kernel's blocks take many tiles each.
    let is_native = ["sm_90", "sm_100"].contains(&arch);
    let run = Golden(golden).request().on_gpu(arch);
    let render = Render::new(if is_native { run.env("SIMGPU_SMS", "2") } else { run });
    render.assert_good(Golden(golden), arch);
    assert_eq!(["linear", "attention"].map(|work| render.ran_natively(work)), [is_native; 2]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn sm_80_matches_diffusers_without_bank_conflicts() {
    check("4b", "sm_80");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn sm_86_matches_diffusers_on_q8_without_bank_conflicts() {
    check("4b-q8", "sm_86");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn sm_89_matches_diffusers_without_bank_conflicts() {
    ON_SM_89.assert_good(Golden("4b"), "sm_89");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn sm_90_matches_diffusers_on_klein_9b_without_bank_conflicts() {
    check("9b", "sm_90");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn sm_100_matches_diffusers_on_a_prompt_with_no_padding_without_bank_conflicts() {
    check("4b-long-prompt", "sm_100");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn sm_120_matches_diffusers_on_mixed_k_formats_without_bank_conflicts() {
    check("9b-q4", "sm_120");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn flux1_dev_with_a_quantised_t5_matches_diffusers() {
    check("dev1-t5-q4", "sm_89");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn flux1_schnell_in_every_block_format_matches_diffusers() {
    check("schnell-gguf", "sm_120");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn fp8_with_block_scales_matches_diffusers_on_a_card_without_fp8() {
    check("fp8-blocks", "sm_86");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn e5m2_with_row_scales_matches_diffusers() {
    check("fp8-rows", "sm_90");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn flux2_dev_with_mistral_in_gguf_matches_diffusers() {
    check("dev2-gguf", "sm_100");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn klein_base_with_a_negative_prompt_matches_diffusers() {
    check("base-negative", "sm_89");
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_second_image_of_a_batch_has_the_bytes_of_another_runs_single_render() {
    let batch = Golden("4b").request().on_gpu("sm_89").set("--seed", "41").set("--batch", "2");
    batch.run().succeeded();
    assert!(Picture::open(&batch.work("out-1.png")).bytes == ON_SM_89.picture.bytes);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn an_encoder_on_the_cpu_takes_work_off_the_gpu_and_matches_diffusers() {
    let render = Render::new(Golden("4b").request().on_gpu("sm_89").set("--device-text-encoders", "cpu"));
    render.assert_good(Golden("4b"), "sm_89");
    assert!(render.mma() < ON_SM_89.mma());
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn every_launch_of_a_further_step_is_replayed_from_a_graph() {
    let [(direct, replayed), (more_direct, more_replayed)] = ["1", "2"].map(|steps| {
        let run = Run::quick().on_gpu("sm_89").set("--device-text-encoders", "cpu").set("--steps", steps);
        let launches = Render::new(run).launches;
        let replayed = launches.iter().filter(|launch| launch.graph).count();
        (launches.len() - replayed, replayed)
    });
    assert!(more_replayed > replayed);
    assert_eq!(more_direct, direct);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_default_device_is_the_first_supported_card_however_small() {
    let run = Run::quick().on_gpu("sm_75,sm_86").unset("--device").env("SIMGPU_VRAM", "600MB");
    let render = Render::new(run.set("--device-text-encoders", "cpu"));
    assert_eq!(render.launches.first().map(|launch| &*launch.arch), Some("sm_86"));
}
