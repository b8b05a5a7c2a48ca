//! One engine over many renders, on the simulated GPU: what it reuses, and what it survives.
//!
//! The tests share a card, a log and a process whose memory they measure, so they run one at a time.

use std::io::Cursor;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::{fs, process};

use fluxcore::tensor::Device;
use fluxcore::tensor::cuda::{CompilerOptions, Cuda, Gpu};
use fluxcore::{
    ByteSize, DeviceChoice, Effort, Engine, ErrorKind, Kind, MemoryOptions, Options, Picture, Progress, Request,
    Result, Stage, Switch,
};
use image::{ImageFormat, Rgb, RgbImage};

const RED: &str = "a red circle on a blue background";
const GREEN: &str = "a green square on a white background";
const TRANSFORMER: &str = "transformer/diffusion_pytorch_model.safetensors";

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Recorder;

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        LINES.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

/// Waits for the other tests, and returns the card as another user of it sees it.
fn lock_card() -> (MutexGuard<'static, ()>, Cuda) {
    static LOCK: Mutex<()> = Mutex::new(());
    let lock = LOCK.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    log::set_logger(&Recorder).ok();
    log::set_max_level(log::LevelFilter::Info);
    (lock, Gpu::first().unwrap().open(&CompilerOptions::default(), Effort::Quick).unwrap())
}

fn free(card: &Cuda) -> u64 {
    card.free_memory().unwrap().unwrap().0
}

fn engine(change: impl FnOnce(&mut MemoryOptions)) -> Engine {
    let mut options = Options::default();
    (options.device, options.memory.max_pinned_ram) = (DeviceChoice::Cuda(0), Some(ByteSize(1 << 30)));
    (options.cache_dir, options.kernels.self_check) = (None, Switch::Off);
    change(&mut options.memory);
    Engine::new(options)
}

fn request(model: impl AsRef<Path>, prompt: &str) -> Request {
    let mut request = Request::new(model.as_ref().to_str().unwrap(), prompt);
    (request.width, request.height, request.steps, request.seed) = (Some(16), Some(16), Some(2), Some(1));
    request
}

struct Render {
    rgb: Vec<u8>,
    log: String,
    stages: Vec<Stage>,
}

/// `watch` receives each stage's progress.
fn render_watched(
    engine: &Engine,
    request: &Request,
    mut watch: impl FnMut(Stage, u64) -> ControlFlow<()>,
) -> Result<Render> {
    LINES.lock().unwrap().clear();
    let mut stages = Vec::new();
    let images = engine.prepare(request)?.start(|progress| match progress {
        Progress::Running { stage, done, .. } => {
            stages.push(stage);
            watch(stage, done)
        }
        _ => ControlFlow::Continue(()),
    });
    let rgb = images?.next().unwrap()?.rgb().to_vec();
    Ok(Render { rgb, log: LINES.lock().unwrap().join("\n"), stages })
}

fn render(engine: &Engine, request: &Request) -> Render {
    render_watched(engine, request, |_, _| ControlFlow::Continue(())).unwrap()
}

fn fresh(request: &Request) -> Vec<u8> {
    render(&engine(|_| ()), request).rgb
}

/// A folder with the demo's files, which a test may change.
fn copy_of_demo() -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (from, to) = (concat!(env!("CARGO_MANIFEST_DIR"), "/demo/model"), folder.path().join("model"));
    assert!(
        process::Command::new("cp").args(["-r".as_ref(), from.as_ref(), to.as_os_str()]).status().unwrap().success()
    );
    (folder, to)
}

/// Flips the sign of every other BF16 value in the last third of a file, in place.
fn retrain(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let length = bytes.len();
    bytes.iter_mut().rev().take(length / 3).step_by(4).for_each(|high| *high ^= 0x80);
    fs::write(file, bytes).unwrap();
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_transformer_stays_for_any_size_and_a_prompt_is_encoded_once() {
    let (_lock, card) = lock_card();
    let (idle, engine) = (free(&card), engine(|_| ()));
    let first = render(&engine, &request("demo", RED));
    assert!(!first.log.contains("reusing") && first.stages.contains(&Stage::Encode) && free(&card) < idle);

    let mut wider = request("demo", RED);
    (wider.width, wider.steps) = (Some(48), Some(3));
    let second = render(&engine, &wider);
    assert!(second.log.contains("reusing") && !second.stages.contains(&Stage::Encode), "{}", second.log);
    assert!(second.rgb == fresh(&wider));

    let other = render(&engine, &request("demo", GREEN));
    assert!(other.rgb == fresh(&request("demo", GREEN)) && other.rgb != first.rgb);
    drop(engine);
    assert_eq!(free(&card), idle);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn klein_kv_keeps_its_keys_for_the_next_prompt_but_not_for_another_reference() {
    let (_lock, _card) = lock_card();
    let edit = |prompt, red| {
        let mut file = Cursor::new(Vec::new());
        RgbImage::from_pixel(64, 64, Rgb([red, 0, 0])).write_to(&mut file, ImageFormat::Png).unwrap();
        let mut request = request(concat!(env!("CARGO_MANIFEST_DIR"), "/demo/model"), prompt);
        request.references = vec![Picture::read("a.png", &file.into_inner()[..]).unwrap()];
        (request.kind, request.steps) = (Some(Kind::KleinKv), Some(1));
        request
    };
    let engine = engine(|_| ());
    let renders = [edit(RED, 255), edit(GREEN, 255), edit(GREEN, 0)].map(|request| render(&engine, &request));
    assert_eq!(renders.each_ref().map(|it| it.log.contains("reusing the references' keys")), [false, true, false]);
    assert!(renders[1].rgb == fresh(&edit(GREEN, 255)) && renders[2].rgb != renders[1].rgb);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_encoder_and_the_workspaces_are_given_back_when_a_request_needs_their_memory() {
    let (_lock, card) = lock_card();
    let (small, mut large) = (request("demo", RED), request("demo", GREEN));
    (large.width, large.height, large.steps) = (Some(256), Some(256), Some(1));
    let (idle, unlimited) = (free(&card), engine(|_| ()));
    let expected = render(&unlimited, &small).rgb;
    let kept = idle - free(&card);
    drop(unlimited);

    let engine = engine(|memory| (memory.max_vram, memory.prompt_cache) = (Some(ByteSize(kept)), ByteSize(0)));
    assert!(render(&engine, &small).rgb == expected);
    assert!(render(&engine, &small).log.contains("with their workspace and graphs"));
    let mut least_free = idle;
    let squeezed = render_watched(&engine, &large, |_, _| {
        least_free = least_free.min(free(&card));
        ControlFlow::Continue(())
    });
    let squeezed = squeezed.unwrap();
    assert!(idle - least_free <= kept && squeezed.rgb == fresh(&large), "{}", squeezed.log);
    assert!(!squeezed.log.contains("with their workspace") && render(&engine, &small).rgb == expected);

    // What it holds is then all that there is, and a plan leaves a margin of that.
    let _taken = card.allocate(free(&card) as usize >> 21 << 21).unwrap();
    let crowded = render(&engine, &small);
    assert!(crowded.log.contains("the text encoder streams") && crowded.rgb == expected, "{}", crowded.log);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_reference_is_encoded_once_and_is_known_by_its_pixels() {
    let _lock = lock_card();
    let edit = |references: &[(&str, [u8; 3])]| {
        let mut request = request("demo", RED);
        request.references = Vec::from_iter(references.iter().map(|&(name, colour)| {
            let mut file = Cursor::new(Vec::new());
            RgbImage::from_pixel(64, 64, Rgb(colour)).write_to(&mut file, ImageFormat::Png).unwrap();
            Picture::read(name, &file.get_ref()[..]).unwrap()
        }));
        request
    };
    let (engine, pink, black) = (engine(|_| ()), [255, 160, 200], [0; 3]);
    let encode = |request: &Request| {
        let mut count = 0;
        let render = render_watched(&engine, request, |stage, done| {
            count += u32::from(stage == Stage::EncodePictures && done > 0);
            ControlFlow::Continue(())
        });
        (count, render.unwrap().rgb)
    };
    let (first, renamed) = (encode(&edit(&[("a.png", pink)])), encode(&edit(&[("b.png", pink)])));
    assert!((first.0, renamed.0) == (1, 0) && first.1 == renamed.1);

    // The file has changed, and what it held has moved to the second place.
    let both = edit(&[("a.png", black), ("b.png", pink)]);
    let (count, rgb) = encode(&both);
    assert!(count == 1 && rgb == fresh(&both) && rgb != first.1);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_prompt_cache_forgets_the_least_recently_used() {
    let _lock = lock_card();
    let config: serde_json::Value =
        serde_json::from_str(include_str!("../demo/model/transformer/config.json")).unwrap();
    let one_prompt = 24 * 2 * config["joint_attention_dim"].as_u64().unwrap();
    let engine = engine(|memory| memory.prompt_cache = ByteSize(2 * one_prompt));
    let encodes = |prompt| render(&engine, &request("demo", prompt)).stages.contains(&Stage::Encode);
    assert_eq!([RED, GREEN, RED, "a circle", RED, GREEN].map(encodes), [true, true, false, true, false, true]);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn nothing_stays_on_the_card_if_the_transformer_is_not_to_be_kept() {
    let (_lock, card) = lock_card();
    let (idle, engine) = (free(&card), engine(|memory| memory.keep_transformer = Switch::Off));
    for _ in 0..2 {
        let log = render(&engine, &request("demo", RED)).log;
        assert!(log.contains("dropped") && !log.contains("reusing") && free(&card) == idle, "{log}");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_encoder_is_pinned_from_its_second_use_and_then_needs_no_file() {
    let _lock = lock_card();
    let ((_folder, model), prompts) = (copy_of_demo(), [RED, GREEN, "a circle"]);
    let bytes_read = || {
        let counters = fs::read_to_string("/proc/self/io").unwrap();
        counters.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let weights = model.join("text_encoder/model.safetensors").metadata().unwrap().len();
    for (keep, pins) in [(Switch::Auto, [false, true, true]), (Switch::On, [true; 3]), (Switch::Off, [false; 3])] {
        let engine = engine(|memory| {
            // The kernel counts what threads read, and not what a ring does.
            (memory.keep_encoder_in_ram, memory.io_uring) = (keep, Switch::Off);
            // Otherwise the encoder would stay on the card.
            memory.renders_once = true;
        });
        for (index, prompt) in prompts.into_iter().enumerate() {
            let before = bytes_read();
            let render = render(&engine, &request(&model, prompt));
            let was_pinned = index > 0 && pins[index - 1];
            assert_eq!(bytes_read() - before < weights / 4, was_pinned, "{keep:?} {index}");
            assert_eq!(render.log.contains("is kept in pinned RAM"), pins[index], "{}", render.log);
            assert!(render.rgb == fresh(&request("demo", prompt)));
        }
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_file_that_changes_between_renders_is_not_served_from_memory() {
    let _lock = lock_card();
    let ((_folder, model), engine) = (copy_of_demo(), engine(|memory| memory.eager = true));
    let request = request(&model, RED);
    let mut before = render(&engine, &request).rgb;
    for file in [TRANSFORMER, "text_encoder/model.safetensors"] {
        retrain(&model.join(file));
        let after = render(&engine, &request).rgb;
        assert!(after != before && after == fresh(&request), "{file}");
        before = after;
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_file_that_shrinks_while_it_streams_is_an_error_and_the_engine_goes_on() {
    let _lock = lock_card();
    let (_folder, model) = copy_of_demo();
    let engine = engine(|memory| (memory.offload, memory.max_pinned_ram) = (Switch::On, Some(ByteSize(0))));
    let outcome = render_watched(&engine, &request(&model, RED), |stage, done| {
        if (stage, done) == (Stage::Denoise, 1) {
            fs::File::options().write(true).open(model.join(TRANSFORMER)).unwrap().set_len(100_000).unwrap();
        }
        ControlFlow::Continue(())
    });
    let message = outcome.err().unwrap().to_string();
    assert!(message.contains(TRANSFORMER) && message.contains("changed while"), "{message}");
    assert!(render(&engine, &request("demo", RED)).rgb == fresh(&request("demo", RED)));
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn a_render_that_is_cancelled_at_any_stage_does_not_harm_the_next() {
    let _lock = lock_card();
    let (request, stages) = (request("demo", RED), [Stage::Encode, Stage::LoadModel, Stage::Denoise]);
    let expected = fresh(&request);
    // An encoder that is resident runs in one piece.
    let done = |offload, stage| u64::from((offload, stage) != (Switch::Auto, Stage::Encode));
    let midway = [Switch::Auto, Switch::On].map(|offload| stages.map(|at| (offload, at, done(offload, at)))).concat();
    let at_the_start = [Stage::LoadEncoder, Stage::Prepare, Stage::Decode].map(|stage| (Switch::On, stage, 0));
    for (offload, at, after) in midway.into_iter().chain(at_the_start) {
        let engine = engine(|memory| (memory.offload, memory.keep_encoder_in_ram) = (offload, Switch::On));
        let stop =
            |stage, done| if stage == at && done >= after { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        assert_eq!(render_watched(&engine, &request, stop).err().unwrap().kind(), ErrorKind::Cancelled);
        assert!(render(&engine, &request).rgb == expected, "{offload:?} {at}");
    }
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn memory_that_is_taken_after_the_plan_is_an_error_that_passes() {
    let (_lock, card) = lock_card();
    let request = request("demo", RED);
    let take_memory_at = |engine: &Engine, at: Stage| {
        let mut taken = None;
        render_watched(engine, &request, |stage, _| {
            if stage == at && taken.is_none() {
                taken = Some(card.allocate(free(&card) as usize >> 21 << 21).unwrap());
            }
            ControlFlow::Continue(())
        })
    };
    // The demo's weights are less than the margin, so nothing is left to plan with.
    for at in [Stage::LoadEncoder, Stage::Prepare] {
        let engine = engine(|memory| (memory.prompt_cache, memory.renders_once) = (ByteSize(0), true));
        let error = take_memory_at(&engine, at).err().unwrap();
        assert!(error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("needs"), "{error}");
        assert!(render(&engine, &request).rgb == fresh(&request));
    }
    // But an engine that holds the encoder can give that up.
    let replanned = take_memory_at(&engine(|_| ()), Stage::Prepare).unwrap();
    assert!(replanned.log.contains("planning again") && replanned.rgb == fresh(&request), "{}", replanned.log);
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn fifty_renders_of_two_models_that_do_not_fit_together_leave_memory_where_it_was() {
    let (_lock, card) = lock_card();
    let (_folder, other) = copy_of_demo();
    retrain(&other.join(TRANSFORMER));
    let requests = [request("demo", RED), request(&other, GREEN)];
    let expected = requests.each_ref().map(fresh);

    // Too little for even one of them, so that each also streams and is pinned in RAM.
    let (idle, engine) = (free(&card), engine(|memory| memory.max_vram = Some(ByteSize(32 << 20))));
    let status = |field: &str| {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        status.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse::<i64>().unwrap()
    };
    let after = |renders: usize| {
        for (request, expected) in requests.iter().zip(&expected).cycle().take(renders) {
            let render = render(&engine, request);
            assert!(render.rgb == *expected && !render.log.contains("reusing") && render.log.contains("from RAM"));
        }
        (free(&card), fs::read_dir("/proc/self/fd").unwrap().count(), status("RssAnon:"))
    };
    // The first few touch the staging and warm the allocator.
    let (vram, files, kib) = after(10);
    let (vram_after, files_after, kib_after) = after(50);
    println!("host memory went from {kib} to {kib_after} KiB");
    assert_eq!((vram_after, files_after), (vram, files));
    // One model's weights are 3 MB, so keeping even a tenth of each would show.
    assert!(kib_after - kib < 8 << 10, "{kib} KiB became {kib_after}");
    drop(engine);
    assert_eq!(free(&card), idle);
}
