//! Each of our parsers as a function of any bytes, for the seeded tests here and for `fuzz/`.
//!
//! None may panic or hang. Each says whether it accepted its input, and then holds it to what the next layer relies on.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::http::{Request as HttpRequest, StatusCode};
use fluxcore::batch::{Defaults, Jobs};
use fluxcore::flux::models::adapter::Adapter;
use fluxcore::flux::models::catalogue::Tag;
use fluxcore::flux::models::identify::Identity;
use fluxcore::flux::models::{Condition, Conditioning, Part, flux2, load, synthetic};
use fluxcore::flux::nn::encoder::{ReduxProjector, Siglip, TextEmbeddings, Tokens};
use fluxcore::flux::nn::lora::Targets;
use fluxcore::flux::nn::transformer::{Prompts, StepInput, Transformer};
use fluxcore::flux::nn::vae::{Decoder, Encoder};
use fluxcore::flux::nn::{Config, Grid, Pretrained, timestep};
use fluxcore::graph::Graph;
use fluxcore::graph::adapters::Adapters;
use fluxcore::io::Checkpoint;
use fluxcore::serve::{AccessPolicy, ModelRegistry, Pool, Server};
use fluxcore::tensor::cuda::{Dispatcher, GpuSpec};
use fluxcore::tensor::{Backend, Bytes, DType};
use fluxcore::{DeviceChoice, Engine, ImageFormat, Options, Precision, Request};
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;

const GRID: Grid = Grid { width: 2, height: 1 };
const TOKENS: usize = 8;

/// A GGUF or safetensors file. Every tensor that it lists can be read, unless its type is not supported.
pub fn container(bytes: &[u8]) -> bool {
    let Ok(file) = Checkpoint::from_bytes("file".as_ref(), &Bytes::new(bytes.to_vec())) else { return false };
    for (name, shape, dtype) in file.listing().filter(|(_, shape, _)| !shape.contains(&0)) {
        let values = file.tensor(name, shape).map(|tensor| tensor.values().len());
        assert_eq!(values.ok(), dtype.ok().map(|_| shape.iter().product()), "{name}");
    }
    // Adapters alone read a safetensors file's metadata.
    Adapter::new(file).ok();
    true
}

/// A network's [`listing`]. What a loader accepts, the kernels can run.
pub fn weights(bytes: &[u8]) -> bool {
    let Some(mut file) = listing(bytes) else { return false };
    let identity = Identity::of(&mut file, Part::Transformer);
    let Some(part) = identity.part() else { return false };
    let stored = || Pretrained { file: file.clone(), config: Config::default() };
    let tokens = Tokens::filler(TOKENS);
    let loaded = describe(|g| match (part, identity) {
        (_, Identity::Transformer(kind)) => {
            load::transformer(stored(), kind, || Checkpoint::open("/nonexistent/embedders".as_ref()))
                .map(|net| step(g, &net))
        }
        (Part::ControlNet, _) => load::controlnet(stored()).map(drop),
        (Part::Redux, _) => ReduxProjector::load(stored()).map(drop),
        (Part::ReduxEncoder, _) => {
            Siglip::load(stored()).map(|net| _ = net.forward(g, vec![vec![0; 3 * net.side * net.side].into()]))
        }
        (Part::T5 | Part::Clip | Part::TextEncoder, _) => {
            load::text_encoder(stored(), part).map(|encoder| _ = encoder.forward(g, &[tokens]))
        }
        _ => load::vae(stored(), Decoder::load).and_then(|decoder| {
            let latent = g.state(DType::F32, GRID.tokens(), decoder.channels());
            decoder.forward(g, latent, GRID);
            load::vae(stored(), Encoder::load).map(|encoder| _ = encoder.forward(g, GRID))
        }),
    });
    loaded.is_ok()
}

/// An adapter's [`listing`]. If it fits a published model of either family, the kernels can run it.
pub fn adapter(bytes: &[u8]) -> bool {
    static MODELS: LazyLock<[(Transformer, Targets); 2]> = LazyLock::new(|| {
        ["flux-dev:q8", "flux2-klein:bf16"].map(|tag| {
            let tag = Tag::parse(tag).unwrap();
            let shapes = synthetic::shapes_only(tag, Part::Transformer);
            let transformer = load::transformer(shapes, tag.model.kind, || unreachable!()).unwrap();
            let targets = transformer.targets();
            (transformer, targets)
        })
    });
    let Some(adapter) = listing(bytes).and_then(|file| Adapter::new(file).ok()) else { return false };
    MODELS.iter().any(|(transformer, targets)| {
        let mut adapters = Adapters::default();
        let fits = adapter.apply(0.5, "model", &mut [(targets, &mut adapters)]).is_ok();
        if fits {
            describe(|g| {
                g.set_adapters(Arc::new(adapters));
                step(g, transformer);
            });
        }
        fits
    })
}

/// A job file. Each image that it asks for has a name of its own, inside the output folder.
pub fn jobs(bytes: &[u8]) -> bool {
    static ENGINE: LazyLock<Engine> = LazyLock::new(engine);
    let no_downloads = |_: &[&_]| Checkpoint::open("/nonexistent/hub".as_ref()).map(drop);
    let jobs = Jobs::parse("/nonexistent/jobs".as_ref(), bytes, defaults());
    let Ok(work_list) = jobs.and_then(|jobs| jobs.work_list(&ENGINE, no_downloads)) else { return false };
    let mut names = HashSet::new();
    for name in work_list.units.iter().map(|unit| &unit.file) {
        assert!(Path::new(name).file_name() == Some(name.as_ref()) && name.len() < 255, "{name:?}");
        assert!(!name.starts_with('.') && !name.contains(char::is_control) && names.insert(name), "{name:?}");
    }
    true
}

/// A line with a method and a route, a line for each header, an empty line, and a body. The server blames the client or
/// finds its queue full, since that has no places, and never blames itself.
pub fn request(bytes: &[u8]) -> bool {
    static SERVER: LazyLock<(axum::Router, tokio::runtime::Runtime)> = LazyLock::new(|| {
        let registry = ModelRegistry::new(engine(), defaults()).unwrap();
        let pool = Pool::open(&registry.engine, &[DeviceChoice::Cpu], 0).unwrap();
        let server = Server::new(registry, pool, AccessPolicy::new(None, None, None).unwrap(), Duration::from_secs(60));
        (Arc::new(server).routes(), tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap())
    });
    let Some(end) = bytes.windows(2).position(|pair| pair == b"\n\n") else { return false };
    let head = String::from_utf8_lossy(&bytes[..end]);
    let mut pairs = head.lines().filter_map(|line| line.split_once(' '));
    let Some((method, route)) = pairs.next() else { return false };
    let start = HttpRequest::builder().method(method).uri(route).extension(SocketAddr::from(([127, 0, 0, 1], 1)));
    let headed = pairs.fold(start, |request, (name, value)| request.header(name, value));
    let Ok(request) = headed.body(axum::body::Body::from(bytes[end + 2..].to_vec())) else { return false };

    let (routes, runtime) = &*SERVER;
    let status = runtime.block_on(TowerToHyperService::new(routes.clone()).call(request)).unwrap().status();
    assert!(!status.is_server_error() || status == StatusCode::SERVICE_UNAVAILABLE, "{status}");
    !status.is_client_error()
}

/// A checkpoint of zeros, from lines such as `img_in.weight BF16 128 64`. A line such as `128 = 136` changes that size in
/// all that follow, which keeps the layers in step with each other.
fn listing(bytes: &[u8]) -> Option<Checkpoint> {
    static ZEROS: LazyLock<Bytes> = LazyLock::new(|| Bytes::new(vec![0; 256 << 20]));
    let (mut tensors, mut changes) = (Vec::new(), HashMap::<usize, usize>::new());
    for line in String::from_utf8_lossy(bytes).lines() {
        let [name, format, sizes @ ..] = &Vec::from_iter(line.split(' '))[..] else { continue };
        let sizes = Vec::from_iter(sizes.iter().filter_map(|size| size.parse::<usize>().ok()));
        if let (Ok(from), "=", &[to]) = (name.parse(), *format, &sizes[..]) {
            changes.insert(from, to);
        }
        let mut formats = [DType::F32, DType::F16, DType::BF16].into_iter().chain(DType::FP8).chain(DType::BLOCKS);
        let Some(dtype) = formats.find(|dtype| format!("{dtype:?}") == *format) else { continue };
        let shape = Vec::from_iter(sizes.iter().map(|size| *changes.get(size).unwrap_or(size)));
        // A container sees to both of these.
        let values = shape.iter().try_fold(1usize, |all, &size| all.checked_mul(size))?;
        if values > ZEROS.len() / 4 || !values.is_multiple_of(dtype.block().0) {
            return None;
        }
        tensors.push((name.to_string(), shape, dtype, ZEROS.slice(0..dtype.bytes(values))));
    }
    Some(Checkpoint::in_memory("listing".as_ref(), tensors))
}

fn describe<T>(build: impl FnOnce(&mut Graph) -> T) -> T {
    describe_on("h100", build)
}

/// Makes a graph and its launches, which check each operation against its kernel's contract.
pub fn describe_on<T>(card: &str, build: impl FnOnce(&mut Graph) -> T) -> T {
    let card = Dispatcher::new(GpuSpec::named(card));
    let mut graph = Graph::new(Backend::Cuda(card.clone()));
    let built = build(&mut graph);
    graph.end_segment();
    graph.all_ops().for_each(|op| assert!(!card.kernels(op).is_empty()));
    built
}

fn step(g: &mut Graph, transformer: &Transformer) {
    let conditioning = TextEmbeddings {
        sequence: g.state(DType::BF16, TOKENS, transformer.text_width()),
        pooled: transformer.pooled_width().map(|width| g.state(DType::BF16, 1, width)),
    };
    let times = g.constant(timestep::embed([1.0, 0.0]));
    let latent = g.state(DType::F32, GRID.tokens(), transformer.latent_channels());
    let positions = Conditioning(vec![Condition::Text(TOKENS)]).positions(&flux2::KLEIN, GRID);
    let context = transformer.prepare(g, conditioning, latent, positions, times, 1.0);
    let extra = transformer.input_channels() - latent.cols;
    let channels = (extra > 0).then(|| g.state(DType::F32, latent.rows, extra));
    let (modulations, precision) = (context.modulations.row(0), Precision::Exact);
    let input = StepInput {
        context: &context,
        modulations,
        latent,
        channels,
        reference_keys: None,
        residuals: &[],
        precision,
        has_int8_attention: false,
    };
    transformer.forward(g, input, &[Prompts::Positive]);
}

/// It sees no installed model.
fn engine() -> Engine {
    let mut options = Options::default();
    (options.models_dir, options.mold_models_dir) = ("/nonexistent".into(), None);
    (options.cache_dir, options.hub.cache_dir, options.hub.offline) = (None, None, true);
    Engine::new(options)
}

fn defaults() -> Defaults {
    Defaults {
        config: Default::default(),
        request: Request::new("demo", ""),
        steering: Default::default(),
        names_model: false,
        format: ImageFormat::Png,
        has_metadata: true,
    }
}
