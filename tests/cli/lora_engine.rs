//! One engine whose adapters change between renders, on the simulated GPU.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Mutex;

use fluxcore::{ByteSize, DeviceChoice, Engine, Lora, Options, Progress, Request, Stage, Switch};

use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::dialect::DIFFUSERS;
use crate::tiny::tensor::Drawer;

static LOG: Recorder = Recorder(Mutex::new(String::new()));

struct Recorder(Mutex<String>);

impl log::Log for Recorder {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().push_str(&format!("{}\n", record.args()));
    }

    fn flush(&self) {}
}

#[derive(Default)]
struct Render {
    rgb: Vec<u8>,
    encodes: bool,
    resident_bytes: u64,
    log: String,
}

fn engine() -> Engine {
    let mut options = Options::default();
    (options.device, options.text_encoders_on_cpu) = (DeviceChoice::Cuda(0), true);
    (options.cache_dir, options.kernels.self_check) = (None, Switch::Off);
    Engine::new(options)
}

fn render(engine: &Engine, loras: &[(&Path, f32)]) -> Render {
    let mut request = Request::new("demo", "a red circle on a blue background");
    (request.width, request.height, request.steps, request.seed) = (Some(16), Some(16), Some(1), Some(1));
    request.loras = loras.iter().map(|&(path, scale)| Lora::new(path, scale)).collect();
    LOG.0.lock().unwrap().clear();
    let mut seen = Render::default();
    let watch = |progress| {
        match progress {
            Progress::Running { stage: Stage::Encode, .. } => seen.encodes = true,
            Progress::Running { stage: Stage::LoadModel, total, .. } => seen.resident_bytes = total,
            _ => {}
        }
        ControlFlow::Continue(())
    };
    let rgb = engine.prepare(&request).unwrap().start(watch).unwrap().next().unwrap().unwrap().rgb().to_vec();
    Render { rgb, log: LOG.0.lock().unwrap().clone(), ..seen }
}

/// For one layer of the demo model.
fn write(path: &Path, kind: Kind, prefix: &'static str, layer: &str, shape: [usize; 2]) {
    let mut network = Drawer::default();
    network.weight(layer, &shape, 2.0);
    std::fs::write(path, Adapter::new(&network.0, kind, DIFFUSERS.under(prefix)).file()).unwrap();
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn an_engine_attaches_rescales_and_detaches_adapters_as_a_fresh_one_would_and_keeps_its_weights() {
    log::set_logger(&LOG).unwrap();
    log::set_max_level(log::LevelFilter::Info);
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [image, text] = ["adapter_model.safetensors", "text.safetensors"].map(|name| folder.path().join(name));
    let train_image = |kind| write(&image, kind, "transformer.", "transformer_blocks.0.attn.to_v", [128, 128]);
    let train_text = |kind| write(&text, kind, "text_encoder.", "model.layers.0.mlp.down_proj", [32, 64]);
    train_image(Kind::Lora);
    train_text(Kind::Lora);

    let kept = engine();
    let plain = render(&kept, &[]);
    let reuse = format!("reusing {} of resident weights", ByteSize(plain.resident_bytes));
    let mut pictures = vec![plain.rgb.clone()];
    let mut check = |loras: &[(&Path, f32)], encodes: bool| {
        let adapted = render(&kept, loras);
        assert!(adapted.rgb == render(&engine(), loras).rgb, "{loras:?} is not a fresh engine's");
        assert!(!pictures.contains(&adapted.rgb), "{loras:?} changes nothing");
        assert!(adapted.log.contains(&reuse), "{loras:?}: expected {reuse:?} in {}", adapted.log);
        assert_eq!(adapted.encodes, encodes, "{loras:?}");
        pictures.push(adapted.rgb);
    };
    check(&[(&image, 1.0)], false);
    check(&[(&image, -2.0)], false);
    train_image(Kind::Loha);
    check(&[(&image, -2.0)], false);
    std::fs::write(folder.path().join("adapter_config.json"), r#"{"lora_alpha": 9}"#).unwrap();
    check(&[(&image, -2.0)], false);
    check(&[(&text, 1.0)], true);
    check(&[(&text, 2.0)], true);
    train_text(Kind::Difference);
    check(&[(&text, 2.0)], true);

    let detached = render(&kept, &[]);
    assert!(detached.rgb == plain.rgb && detached.log.contains(&reuse), "{}", detached.log);
}
