//! Control pictures: their edges, several at once, and a ControlNet beside the other ways to run a step.

use image::{Rgb, RgbImage};

use super::{CANNY, PRO2, UNION, dev, dev_with, file, with_picture};
use crate::support::drawing::noise;
use crate::support::{Render, Run};

fn with_controlnet(run: Run, network: &str) -> Run {
    with_picture(run, "--control").also("--control-model", file(network))
}

fn union() -> Run {
    with_controlnet(dev(), UNION).set("--control-mode", "canny")
}

#[test]
fn a_photo_with_canny_gives_the_picture_of_its_edge_map() {
    let photo = RgbImage::from_fn(48, 32, |x, _| Rgb([if x < 20 { 30 } else { 200 }; 3]));
    // OpenCV marks the last column before a step.
    let edges = RgbImage::from_fn(48, 32, |x, _| Rgb([if x == 19 { 255 } else { 0 }; 3]));
    let from_photo = |run: Run| run.picture("--control", "a.png", photo.clone()).set("--control-preprocess", "canny");
    let from_edges = |run: Run| run.picture("--control", "a.png", edges.clone());
    from_photo(dev_with(CANNY)).render().assert_same_pixels(&from_edges(dev_with(CANNY)).render());

    // To a Union ControlNet, edges imply their mode.
    let union = || dev().set("--control-model", file(UNION));
    from_photo(union()).render().assert_same_pixels(&from_edges(union()).set("--control-mode", "0").render());
}

#[test]
fn at_scale_0_a_controlnet_changes_no_pixel() {
    union().set("--control-scale", "0").render().assert_same_pixels(&dev().render());
}

#[test]
fn two_pictures_at_half_scale_add_up_to_one() {
    let twice = with_picture(union(), "--control").set("--control-scale", "0.5").render();
    assert!(twice.psnr(&union().render()) > 40.0 && twice.psnr(&dev().render()) < 30.0);
}

#[test]
fn each_of_two_controlnets_takes_its_own_picture_and_scale() {
    let pro2 = |run: Run| run.picture("--control", "b.png", noise(48, 32)).also("--control-model", file(PRO2));
    let both = |scales: [&str; 2]| scales.iter().fold(pro2(union()), |run, x| run.also("--control-scale", x)).render();
    let (first, second, together) = (union().render(), pro2(dev()).render(), both(["1", "1"]));
    both(["1", "0"]).assert_same_pixels(&first);
    both(["0", "1"]).assert_same_pixels(&second);
    assert!(together.psnr(&first) < 30.0 && together.psnr(&second) < 30.0);
}

#[test]
fn a_mode_for_a_controlnet_without_modes_is_only_warned_of() {
    let run = with_controlnet(dev(), PRO2).set("--control-mode", "depth");
    run.run().succeeded().assert_warns(&["--control-mode", "no modes"]);
}

#[test]
fn a_step_cache_that_skips_nothing_changes_no_pixel_of_a_controlled_render() {
    let request = || union().set("--steps", "3").set("--control-end", "0.7");
    request().set("--step-cache", "1e-9").render().assert_same_pixels(&request().render());
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_streamed_controlnet_whose_window_closes_under_a_step_cache_draws_what_the_cpu_does() {
    let request = || {
        let run = union().set("--width", "32").set("--height", "16").set("--steps", "3");
        run.set("--control-end", "0.7").set("--step-cache", "1e6")
    };
    let on_gpu = || request().on_gpu("sm_89").set("--device-text-encoders", "cpu").switch("--offload");
    let render = Render::new(on_gpu());
    assert!(render.outcome.stderr.contains("skipped 2 of 3"), "{}", render.outcome);
    render.assert_peak_is_that_of(&on_gpu().plan());
    assert!(render.picture.psnr(&request().render()) > 40.0);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_controlnet_in_int8_with_int8_attention_stays_near_the_cpus_exact_picture() {
    let request = || union().set("--width", "32").set("--height", "16");
    let run = request().on_gpu("sm_89").set("--device-text-encoders", "cpu");
    let render = Render::new(run.set("--precision", "int8").set("--attn", "int8"));
    // The ControlNet has three blocks and the transformer four.
    assert_eq!(render.launches.iter().filter(|launch| launch.kernel.starts_with("attention_int8")).count(), 3 + 4);
    let psnr = render.picture.psnr(&request().render());
    assert!(psnr > 35.0, "{psnr}");
}
