//! The figures that `/metrics` gives to Prometheus. No label's value is a client's own text, so the series are few.

use prometheus::core::Collector;
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder,
};

use crate::pool::{Pool, Status};

/// The bounds of each histogram, in seconds. They run from a cached stage to a long wait behind a full queue.
const SECONDS: [f64; 16] = [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 20., 40., 80., 160., 400., 1200.];

pub const CONTENT_TYPE: &str = prometheus::TEXT_FORMAT;

pub struct Metrics {
    registry: Registry,
    pub requests: IntCounterVec,
    pub request_seconds: HistogramVec,
    pub wait_seconds: Histogram,
    pub stage_seconds: HistogramVec,
    pub images: IntCounterVec,
    lookups: IntCounterVec,
    queue_depth: IntGauge,
    queue_capacity: IntGauge,
    ready: IntGauge,
    device_up: IntGaugeVec,
    device_busy: IntGaugeVec,
    model_loaded: IntGaugeVec,
    vram_used: IntGaugeVec,
    vram_size: IntGaugeVec,
}

/// Something that a render may find already made.
#[derive(Clone, Copy)]
pub enum Cache {
    Model,
    Prompt,
    Picture,
}

fn registered<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric));
    metric.expect("the names are valid and distinct")
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let options = |name, help| Opts::new(name, help).namespace("fluxcore");
        let timing = |name, help| HistogramOpts::from(options(name, help)).buckets(SECONDS.into());
        let counters = |name, help, by: &[&str]| registered(&registry, IntCounterVec::new(options(name, help), by));
        let timings = |name, help, by: &[&str]| registered(&registry, HistogramVec::new(timing(name, help), by));
        let gauges = |name, help, by: &[&str]| registered(&registry, IntGaugeVec::new(options(name, help), by));
        let gauge = |name, help| registered(&registry, IntGauge::with_opts(options(name, help)));

        let build = gauges("build_info", "The version of the server.", &["version"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let wait = timing("queue_wait_seconds", "The time that renders waited for a device.");
        let metrics = Self {
            requests: counters("requests_total", "The requests that have ended.", &["method", "route", "outcome"]),
            request_seconds: timings("request_duration_seconds", "The whole time of served renders.", &["route"]),
            wait_seconds: registered(&registry, Histogram::with_opts(wait)),
            stage_seconds: timings("stage_duration_seconds", "The time of each stage of a render.", &["stage"]),
            images: counters("images_total", "The images that were rendered.", &["model"]),
            lookups: counters("cache_lookups_total", "What renders found in memory, or not.", &["cache", "result"]),
            queue_depth: gauge("queue_depth", "The renders that wait for a device."),
            queue_capacity: gauge("queue_capacity", "The most renders that may wait."),
            ready: gauge("ready", "Whether /health answers 200."),
            device_up: gauges("device_up", "Whether the device works.", &["device"]),
            device_busy: gauges("device_busy", "Whether the device has a render in hand.", &["device"]),
            model_loaded: gauges("model_loaded", "The model that the device holds.", &["device", "model"]),
            vram_used: gauges("vram_used_bytes", "The GPU's memory in use, measured between renders.", &["device"]),
            vram_size: gauges("vram_size_bytes", "All of the GPU's memory.", &["device"]),
            registry,
        };
        // Prometheus sees no rise in a series that is born at 1.
        [Cache::Model, Cache::Prompt, Cache::Picture].into_iter().for_each(|cache| metrics.look_up(cache, 0, 0));
        metrics
    }

    pub fn look_up(&self, cache: Cache, count: u64, misses: u64) {
        let cache = match cache {
            Cache::Model => "model",
            Cache::Prompt => "prompt",
            Cache::Picture => "picture",
        };
        self.lookups.with_label_values(&[cache, "hit"]).inc_by(count.saturating_sub(misses));
        self.lookups.with_label_values(&[cache, "miss"]).inc_by(misses);
    }

    /// Reads the gauges from the pool, and returns every series as text. Only the connections' thread may call it.
    pub fn scrape(&self, pool: &Pool, is_ready: bool) -> String {
        self.queue_depth.set(pool.waiting() as i64);
        self.queue_capacity.set(pool.capacity as i64);
        self.ready.set(is_ready.into());
        self.model_loaded.reset();
        for Status { gpu, vram, model, activity, lost, .. } in pool.statuses() {
            let device = &*gpu.map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"));
            self.device_up.with_label_values(&[device]).set(lost.is_none().into());
            self.device_busy.with_label_values(&[device]).set(activity.is_some().into());
            if let Some(model) = model {
                self.model_loaded.with_label_values(&[device, &model]).set(1);
            }
            if let Some(vram) = vram {
                self.vram_used.with_label_values(&[device]).set(vram.used as i64);
                self.vram_size.with_label_values(&[device]).set(vram.total as i64);
            }
        }
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("each family has a name and a series")
    }
}
