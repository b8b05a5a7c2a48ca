//! Renders from pictures, against diffusers, and against the same renders made another way.

use crate::support::drawing::quarters;
use crate::support::{Golden, Picture, Render, Run};

fn swapped(run: Run, flag: &'static str) -> Run {
    run.set(flag, Golden::input("input-tall")).also(flag, Golden::input("input-wide"))
}

#[test]
fn klein_with_two_references_matches_diffusers_only_in_their_order() {
    Golden("4b-references").check(|run| run);
    Golden("4b-references").assert_spoilt_by(|run| swapped(run, "--reference"));
}

#[test]
fn dev_reads_images_as_references_and_matches_diffusers_only_in_their_order() {
    let golden = Golden("dev2-references");
    let picture = golden.request().render();
    golden.assert_matches(&picture);
    golden.assert_spoilt_by(|run| swapped(run, "--image"));

    let run = golden.request().unset("--image").set("--reference", Golden::input("input-wide"));
    assert!(run.also("--reference", Golden::input("input-tall")).render().bytes == picture.bytes);
}

#[test]
fn klein_base_with_guidance_and_a_reference_matches_diffusers() {
    Golden("base-reference").check(|run| run);
    Golden("base-reference").assert_spoilt_by(|run| run.set("--reference", Golden::input("input-wide")));
    Golden("base-reference").assert_spoilt_by(|run| run.set("--guidance", "1"));
}

#[test]
fn flux_1_img2img_matches_diffusers_only_from_the_same_point_between_two_steps() {
    Golden("dev1-img2img").check(|run| run);
    Golden("dev1-img2img").assert_spoilt_by(|run| run.set("--strength", "0.5"));
}

#[test]
fn flux_1_with_a_mask_matches_diffusers() {
    Golden("dev1-mask").check(|run| run);
    Golden("dev1-mask").assert_spoilt_by(|run| run.unset("--mask"));
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn references_and_a_mask_match_diffusers_on_the_gpu() {
    Golden("4b-references").check(|run| run.on_gpu("sm_89").set("--device-text-encoders", "cpu"));
    Golden("dev1-mask").check(|run| run.on_gpu("sm_120").set("--device-text-encoders", "cpu"));
}

#[test]
fn a_batch_with_pictures_gives_the_bytes_of_single_renders() {
    for golden in ["4b-references", "dev1-mask"].map(Golden) {
        let batch = golden.request().set("--seed", "5").set("--batch", "2");
        let outcome = batch.run();
        let files =
            Vec::from_iter(outcome.succeeded().paths().iter().map(|path| Picture::open(&batch.work(path)).bytes));
        assert!(files == ["5", "6"].map(|seed| golden.request().set("--seed", seed).render().bytes), "{}", golden.0);
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn pictures_take_the_vram_that_was_planned_and_give_the_same_bytes_streamed() {
    let demo = || Run::demo("a red circle").on_gpu("sm_89").set("--width", "32").set("--steps", "2");
    let edited =
        || demo().picture("--reference", "a.png", quarters(64, 64)).picture("--reference", "b.png", quarters(64, 96));
    let masked = || demo().set("--image", Golden::input("input-small")).set("--mask", Golden::input("input-mask"));
    let requests: [&dyn Fn() -> Run; 2] = [&edited, &masked];
    for request in requests {
        let [resident, streamed] = ["--no-offload", "--offload"].map(|flag| {
            let request = || request().switch(flag).set("--max-pinned-ram", "1GB");
            let (plan, render) = (request().plan(), Render::new(request()));
            render.assert_peak_is_that_of(&plan);
            assert_eq!(plan["streamed_bytes"] != 0, flag == "--offload");
            render.picture.bytes
        });
        assert!(resident == streamed);
    }
}
