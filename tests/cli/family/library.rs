//! These models from Rust, on one engine whose pictures change between renders.

use fluxcore::{
    Control, DeviceChoice, Engine, ErrorKind, Kind, Margins, Options, Picture, Redux, ReferenceSize, Request,
};
use image::RgbImage;

use super::{FILL, UNION, brief_dev, dev, dev_with, file, models, with_picture, with_reference};
use crate::support::Run;
use crate::support::drawing::{noise, png, quarters};

fn picture(pixels: RgbImage) -> Picture {
    Picture::read("a.png", &png(pixels)[..]).unwrap()
}

#[test]
fn one_engine_draws_what_the_command_does_whatever_it_drew_before() {
    let mut options = Options::default();
    (options.device, options.models_dir) = (DeviceChoice::Cpu, models());
    (options.mold_models_dir, options.cache_dir) = (None, None);
    let (engine, sandbox) = (Engine::new(options), Run::quick());
    let mut plain = Request::new(brief_dev(&sandbox).to_str().unwrap(), "a red fox");
    (plain.width, plain.height, plain.steps, plain.seed) = (Some(48), Some(32), Some(1), Some(7));
    let render = |change: &dyn Fn(&mut Request)| {
        let mut request = plain.clone();
        change(&mut request);
        engine.render(&request).map(|mut images| images.remove(0))
    };
    let check = |change: &dyn Fn(&mut Request), run: Run| assert!(render(change).unwrap().rgb() == run.render().rgb);

    for (scale, mode) in [(1.0, 0), (0.5, 3)] {
        let mut control = Control::new(picture(quarters(48, 32)));
        (control.model, control.scale, control.mode) = (Some("flux-controlnet:union".into()), scale, Some(mode));
        let run = with_picture(dev(), "--control").set("--control-model", file(UNION));
        let run = run.set("--control-scale", scale.to_string()).set("--control-mode", mode.to_string());
        check(&|request| request.controls = vec![control.clone()], run);
    }
    for pixels in [quarters(48, 32), noise(48, 32)] {
        let run = dev().picture("--redux", "a.png", pixels.clone());
        check(&|request| request.redux = vec![Redux::new(picture(pixels.clone()))], run);
    }
    let kontext = |request: &mut Request| {
        (request.kind, request.reference_size) = (Some(Kind::Kontext), ReferenceSize::Native);
        request.references = vec![picture(quarters(64, 64))];
    };
    check(&kontext, with_reference(dev()).set("--kind", "kontext"));
    // The source is the same, so only the holes tell the two apart.
    for (left, right) in [(16, 0), (0, 16)] {
        let outpaint = |request: &mut Request| {
            (request.transformer, request.images) = (Some(file(FILL)), vec![picture(RgbImage::new(32, 32))]);
            request.outpaint = Some(Margins { left, right, ..Margins::default() });
        };
        let run = dev_with(FILL).picture("--image", "a.png", RgbImage::new(32, 32));
        check(&outpaint, run.set("--outpaint", format!("{left},0,{right},0")));
    }
    check(&|_| (), dev());

    let refusal = render(&|request| request.kind = Some(Kind::Fill)).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::InvalidRequest);
}
