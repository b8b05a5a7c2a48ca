//! Pictures of any size, and the margins that Fill paints around one.

use image::imageops::crop_imm;
use image::{GrayImage, Luma, RgbImage};

use super::{FILL, dev_with};
use crate::support::client::small_run;
use crate::support::drawing::noise;
use crate::support::{Picture, Run};

fn sized(run: Run, [width, height]: [u32; 2]) -> Run {
    run.set("--width", width.to_string()).set("--height", height.to_string())
}

fn pixels(picture: Picture) -> RgbImage {
    RgbImage::from_raw(picture.size.0, picture.size.1, picture.rgb).unwrap()
}

#[test]
fn any_size_is_the_centre_of_the_next_multiple_of_16() {
    for (size @ [width, height], whole, [left, top]) in [([1, 1], [16, 16], [7, 7]), ([100, 70], [112, 80], [6, 5])] {
        let picture = sized(small_run(1), size).render();
        assert!(picture.parameters()["width"] == width && picture.parameters()["height"] == height);
        let whole = pixels(sized(small_run(1), whole).render());
        assert!(pixels(picture) == crop_imm(&whole, left, top, width, height).to_image(), "{size:?}");
    }
}

#[test]
fn a_source_of_an_odd_size_is_mirrored_out_to_the_next_multiple_of_16() {
    let source = noise(100, 70);
    let mirror = |at: u32, before: u32, side: u32| (side - 1) - at.abs_diff(before).abs_diff(side - 1);
    let padded = RgbImage::from_fn(112, 80, |x, y| source[(mirror(x, 6, 100), mirror(y, 5, 70))]);
    let from = |source: &RgbImage| {
        let run = sized(small_run(1), source.dimensions().into()).set("--steps", "2");
        pixels(run.picture("--image", "a.png", source.clone()).render())
    };
    assert!(from(&source) == crop_imm(&from(&padded), 6, 5, 100, 70).to_image());
}

#[test]
fn a_masked_edit_at_an_odd_size_repaints_the_mask_and_keeps_what_is_far_from_it() {
    let (source, mask) = (noise(100, 70), GrayImage::from_fn(100, 70, |x, _| Luma([if x >= 70 { 255 } else { 0 }])));
    for model in [small_run(1), dev_with(FILL)] {
        let run = sized(model, [100, 70]).picture("--image", "a.png", source.clone());
        let edited = pixels(run.picture("--mask", "mask.png", mask.clone()).render());
        let columns = |picture: &RgbImage, left, width| crop_imm(picture, left, 0, width, 70).to_image();
        assert!(edited.dimensions() == (100, 70) && columns(&edited, 0, 50) == columns(&source, 0, 50));
        assert!((70..100).all(|x| columns(&edited, x, 1) != columns(&source, x, 1)));
    }
}

#[test]
fn outpainting_keeps_the_source_pixel_for_pixel_between_its_margins() {
    let source = noise(50, 37);
    // Without a size it would be rendered at a megapixel.
    let run =
        sized(dev_with(FILL), [80, 53]).picture("--image", "a.png", source.clone()).set("--outpaint", "21,0,9,16");
    let picture = run.render();
    assert!(picture.size == (80, 53) && picture.parameters()["outpaint"] == serde_json::json!([21, 0, 9, 16]));
    assert!(crop_imm(&pixels(picture), 21, 0, 50, 37).to_image() == source);
}

#[test]
fn outpainting_grows_the_canvas_and_fills_a_mask_of_the_margins() {
    let source = noise(32, 32);
    let request = || dev_with(FILL).unset("--width").unset("--height").set("--paste-back", "0");
    let outpainted = request().picture("--image", "a.png", source.clone()).set("--outpaint", "16,0,0,0").render();
    let wider = RgbImage::from_fn(48, 32, |x, y| source[(x.saturating_sub(16), y)]);
    let mask = GrayImage::from_fn(48, 32, |x, _| Luma([if x < 16 { 255 } else { 0 }]));
    outpainted
        .assert_same_pixels(&request().picture("--image", "a.png", wider).picture("--mask", "m.png", mask).render());
}

#[test]
fn flux_1_warns_past_the_two_megapixels_that_it_was_trained_for() {
    let request = sized(Run::long().tag("flux-dev:bf16"), [2048, 2048]);
    request.start().wait_for(|said| said.stderr.contains("trained for")).assert_warns(&["2048x2048", "2 megapixels"]);
}
