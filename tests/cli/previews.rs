//! The preview of each step: from Rust, from the server, and on a terminal.

use std::cell::RefCell;
use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::sync::{Arc, Mutex};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use fluxcore::flux::models::catalogue::Tag;
use fluxcore::flux::models::colour_map::ColourMap;
use fluxcore::flux::models::{Part, load, synthetic};
use fluxcore::flux::nn::Grid;
use fluxcore::flux::nn::vae::Decoder;
use fluxcore::{DeviceChoice, Engine, Image, Options, Preview, Request};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_json::json;

use crate::support::client::{Served, from_base64, server, small, small_run, with};
use crate::support::{Outcome, Picture, Run};
use crate::tiny;

fn engine() -> Engine {
    let mut options = Options::default();
    (options.device, options.mold_models_dir, options.cache_dir) = (DeviceChoice::Cpu, None, None);
    Engine::new(options)
}

fn previewed(engine: &Engine, request: &Request) -> (Image, Vec<Preview>) {
    let previews = RefCell::new(Vec::new());
    let images = engine.prepare(request).unwrap().start(|_| ControlFlow::Continue(())).unwrap();
    let image = images.with_previews(|preview| previews.borrow_mut().push(preview)).next().unwrap().unwrap();
    (image, previews.into_inner())
}

/// Returns the mean of each 8x8 pixels, in each primary.
fn eighth(image: &Image) -> Vec<f64> {
    let width = image.parameters().width as usize;
    let mut means = vec![0.0; image.rgb().len() / 64];
    for (index, &level) in image.rgb().iter().enumerate() {
        let (y, x) = (index / 3 / width, index / 3 % width);
        means[3 * (y / 8 * width / 8 + x / 8) + index % 3] += f64::from(level) / 64.0;
    }
    means
}

fn psnr(rgb: &[u8], means: &[f64]) -> f64 {
    assert_eq!(rgb.len(), means.len());
    let squares: f64 = rgb.iter().zip(means).map(|(&level, mean)| (f64::from(level) - mean).powi(2)).sum();
    10.0 * (255f64.powi(2) * means.len() as f64 / squares).log10()
}

#[test]
fn the_demos_previews_look_like_its_picture_from_the_first_step_and_do_not_change_it() {
    let engine = engine();
    for prompt in ["a red circle on a blue background", "a yellow cross on a black background", "a green ring"] {
        let mut request = Request::new("demo", prompt);
        request.seed = Some(7);
        let (image, previews) = previewed(&engine, &request);
        assert!(image.rgb() == engine.render(&request).unwrap()[0].rgb());
        assert!(previews.iter().map(|it| it.step).eq(1..=image.parameters().steps));
        let each = Vec::from_iter(previews.iter().map(|preview| psnr(&preview.rgb, &eighth(&image))));
        println!("{prompt}: {each:.1?} dB");
        assert!(each[0] > 15.0 && each[each.len() - 1] > 25.0, "{prompt}: {each:?}");
    }
}

#[test]
fn a_small_vae_with_a_published_ones_channels_gets_a_map_of_its_own() {
    let mut request = Request::new(tiny::path("klein-4b").to_str().unwrap(), "a red fox");
    (request.width, request.height, request.steps, request.seed) = (Some(128), Some(96), Some(1), Some(7));
    let (image, previews) = previewed(&engine(), &request);
    let means = eighth(&image);
    let average = |primary| means.iter().skip(primary).step_by(3).sum::<f64>() / (means.len() / 3) as f64;
    let flat = [0, 1, 2].map(|primary| average(primary).round() as u8).repeat(means.len() / 3);
    assert!(psnr(&previews[0].rgb, &means) > psnr(&flat, &means) + 0.5);
}

#[test]
fn each_published_vae_has_comfyuis_factors() {
    // The red of ComfyUI's bias, plus that of its factor for channel 4.
    for (tag, red) in [("flux-dev:q8", -0.0329 + 0.0859), ("flux2-klein:q8", -0.0329 + 0.0166)] {
        let decoder = load::vae(synthetic::shapes_only(Tag::parse(tag).unwrap(), Part::Vae), Decoder::load).unwrap();
        let token = Vec::from_iter((0..decoder.channels()).map(|column| f32::from(column == 4 * 4 + 1)));
        let colours = ColourMap::published(&decoder).unwrap().apply(&token, Grid { width: 1, height: 1 });
        assert_eq!(Vec::from_iter(colours.iter().map(|colour| colour[0])), [-0.0329, red, -0.0329, -0.0329]);
    }
}

#[test]
fn a_fit_recovers_a_linear_map_of_each_latent_pixel() {
    let (grid, mut rng) = (Grid { width: 5, height: 3 }, fastrand::Rng::with_seed(1));
    let tokens = Vec::from_iter((0..15 * 8).map(|_| 2.0 * rng.f32() - 1.0));
    let colours = Vec::from_iter((0..6).flat_map(|y| (0..10).map(move |x| (y, x))).map(|(y, x)| {
        let [a, b] = [0, 4].map(|channel| tokens[(y / 2 * 5 + x / 2) * 8 + channel + y % 2 * 2 + x % 2]);
        [0.5 * a, 0.1 - 0.3 * b, 0.2 * (a + b)]
    }));
    let fitted = ColourMap::fit(&tokens, grid, &colours).apply(&tokens, grid);
    assert!(fitted.as_flattened().iter().zip(colours.as_flattened()).all(|(a, b)| (a - b).abs() < 0.005));
}

#[test]
fn the_stream_has_molds_preview_events_only_when_asked_and_they_stay_small() {
    let run = server();
    let served = Served::start(&run);
    let stream = |more| {
        let events = served.client.post("/api/generate/stream", &with(small(1), more)).events();
        let image = events.last().unwrap().1["image"].clone();
        (image, Vec::from_iter(events.into_iter().map(|(_, data)| data).filter(|data| data["type"] == "preview")))
    };
    let ((plain, none), (image, previews)) =
        (stream(json!({"steps": 3})), stream(json!({"steps": 3, "preview": true})));
    assert!(none.is_empty() && image.is_string() && image == plain && previews.len() == 3);
    for (step, event) in (1..).zip(&previews) {
        assert_eq!(*event, json!({"type": "preview", "image": event["image"], "step": step, "total": 3}));
        let picture = Picture::decode(from_base64(&event["image"]));
        assert!(picture.size == (4, 2) && picture.latin1_text.is_empty());
    }
    let (_, wide) = stream(json!({"width": 2560, "height": 32, "preview": true}));
    assert_eq!(Picture::decode(from_base64(&wide[0]["image"])).size, (256, 3));
}

/// Runs a command whose stderr is a terminal of 80x24, and returns what that was sent. Ctrl-C follows `until`.
pub fn on_terminal(run: Run, until: Option<&str>) -> (Run, Outcome, String) {
    let terminal = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap();
    unlockpt(&terminal).unwrap();
    tcsetwinsize(&terminal, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    let name = ptsname(&terminal, Vec::new()).unwrap().into_string().unwrap();
    // Reading ends once nobody has the other side open.
    let held = File::options().write(true).open(&name).unwrap();
    let (mut terminal, sent) = (File::from(terminal), Arc::new(Mutex::new(Vec::new())));
    let text = || String::from_utf8_lossy(&sent.lock().unwrap()).into_owned();
    let (sink, mut buffer) = (sent.clone(), [0; 4096]);
    let reader = thread::spawn(move || {
        while let Ok(count @ 1..) = terminal.read(&mut buffer) {
            sink.lock().unwrap().extend(&buffer[..count]);
        }
    });
    let run = run.after(&format!("exec 2>{name}"));
    let mut running = run.start();
    if let Some(until) = until {
        running.wait_for(|_| text().contains(until));
        running.press_ctrl_c();
    }
    let outcome = running.finish();
    drop(held);
    reader.join().unwrap();
    (run, outcome, text())
}

fn previewing(term: &str) -> Run {
    let run = small_run(1).set("--steps", "3").env("MOLD_PREVIEW", "1").env("TERM", term);
    ["TMUX", "TERM_PROGRAM", "LC_TERMINAL", "COLORTERM"].into_iter().fold(run, |run, name| run.env(name, ""))
}

/// Returns the pictures that kitty would draw, without the repeats that follow a log line.
fn sent_to_kitty(text: &str) -> Vec<Picture> {
    let (mut files, mut file) = (Vec::new(), String::new());
    for packet in text.split("\x1b_G").skip(1).map(|rest| rest.split_once("\x1b\\").unwrap().0) {
        let Some((keys, chunk)) = packet.split_once(';') else { continue };
        assert!(chunk.len() <= 4096 && keys.contains("q=2"));
        file += chunk;
        if keys.ends_with("m=0") {
            files.push(BASE64_STANDARD.decode(std::mem::take(&mut file)).unwrap());
        }
    }
    files.dedup();
    files.into_iter().map(Picture::decode).collect()
}

#[test]
fn kitty_is_sent_each_step_and_then_the_image_whether_the_render_is_local_or_not() {
    let (host, plain) =
        (server(), small_run(1).set("--steps", "3").set("--width", "128").set("--height", "64").render());
    let served = Served::start(&host);
    let run = || previewing("xterm-kitty").set("--width", "128").set("--height", "64");
    let [local, remote] = [run(), run().set("--host", served.client.address())].map(|run| {
        let (run, outcome, text) = on_terminal(run, None);
        assert!(run.take_picture(&outcome).bytes == plain.bytes);
        assert_eq!(text.matches("a=T").count(), text.matches("a=d").count() + 1, "only the image stays");
        sent_to_kitty(&text)
    });
    assert_eq!(Vec::from_iter(local.iter().map(|picture| picture.size)), [(16, 8), (16, 8), (16, 8), (128, 64)]);
    assert!(local[3].rgb == plain.rgb && local.iter().map(|it| &it.rgb).eq(remote.iter().map(|it| &it.rgb)));
}

#[test]
fn other_terminals_get_what_they_can_draw_and_stdout_only_the_image() {
    let sent = |run: Run| {
        let (_, outcome, text) = on_terminal(run.set("--output", "-"), None);
        assert!(Picture::decode(outcome.succeeded().stdout.clone()).bytes.ends_with(b"IEND\xae\x42\x60\x82"));
        ["\x1b]1337;File=inline=1", "\x1b[48;2;", "\x1b[48;5;", "\x1b_G"].map(|start| text.contains(start))
    };
    let iterm = || previewing("xterm-256color").env("TERM_PROGRAM", "iTerm.app");
    assert_eq!(sent(iterm()), [true, false, false, false]);
    assert_eq!(sent(iterm().env("TMUX", "1").env("COLORTERM", "truecolor")), [false, true, false, false]);
    assert_eq!(sent(previewing("xterm-256color")), [false, false, true, false]);
    assert_eq!(sent(previewing("dumb")), [false; 4]);

    let (_, outcome) = previewing("xterm-kitty").render_with_outcome();
    assert!(!outcome.stderr.contains('\x1b') && outcome.stderr.contains("--preview shows nothing"), "{outcome}");
}

#[test]
fn ctrl_c_leaves_no_picture_half_sent() {
    let run = previewing("xterm-kitty").set("--width", "512").set("--height", "512").set("--steps", "100");
    let (run, outcome, text) = on_terminal(run, Some("a=T"));
    assert!(outcome.code() == Some(130) && run.written().is_empty(), "{outcome}");
    assert!(text.rsplit_once("\x1b_G").unwrap().1.starts_with("q=2,m=0;\x1b\\"));
}
