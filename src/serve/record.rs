//! A request's one line in the log, and its count in the metrics.

use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::http::{Method, StatusCode};
use log::Level;
use log::kv::Value;

use super::failure::Failure;
use super::jobs::Job;
use super::metrics::Metrics;
use crate::base::lock;

pub const OUTCOMES: [&str; 5] = ["ok", "refused", "busy", "failed", "cancelled"];

/// Returns an id that cannot be guessed from others, since some ids open a client's images.
pub fn random_id() -> String {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the kernel has random bytes").expose();
    format!("{:032x}", u128::from_le_bytes(bytes))
}

/// Who asked for what.
#[derive(Clone)]
pub struct Call {
    pub peer: IpAddr,
    pub method: Method,
    pub path: String,
    /// The pattern that the path matched, if it matched one.
    pub route: Option<String>,
}

/// The record is written when its last holder drops it. A stream outlives its handler, and a request whose client goes
/// away is only dropped.
pub struct Record {
    pub id: String,
    started: Instant,
    metrics: Arc<Metrics>,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    /// A record that has no call is not written.
    call: Option<Call>,
    status: Option<StatusCode>,
    failure: Option<Failure>,
    job: Option<Arc<Job>>,
    is_delivered: bool,
}

impl Record {
    pub fn new(id: String, call: Option<Call>, metrics: &Arc<Metrics>) -> Arc<Self> {
        let facts = Mutex::new(Facts { call, ..Facts::default() });
        Arc::new(Self { id, started: Instant::now(), metrics: metrics.clone(), facts })
    }

    pub fn queued(&self, job: Arc<Job>) {
        lock(&self.facts).job = Some(job);
    }

    pub fn answered(&self, status: StatusCode) {
        lock(&self.facts).status = Some(status);
    }

    /// Notes that the job's last image is encoded. A job that neither gets this far nor fails was cancelled.
    pub fn delivered(&self) {
        lock(&self.facts).is_delivered = true;
    }

    pub fn failed(&self, failure: &Failure) {
        lock(&self.facts).failure = Some(failure.clone());
    }

    /// Lets the records of a batch's images be written in place of this one.
    pub fn hand_over<'a>(&self, parts: impl Iterator<Item = &'a Self>, status: StatusCode) {
        let call = lock(&self.facts).call.take();
        for part in parts {
            part.answered(status);
            lock(&part.facts).call = call.clone();
        }
    }
}

impl Facts {
    fn outcome(&self) -> &'static str {
        let status = self.failure.as_ref().map(|failure| failure.status).or(self.status);
        match (self.failure.as_ref().map(|failure| failure.code), status) {
            (Some("QUEUE_FULL" | "RATE_LIMITED"), _) => "busy",
            (Some("CANCELLED"), _) | (_, None) => "cancelled",
            (_, Some(status)) if status.is_client_error() => "refused",
            (_, Some(status)) if status.is_server_error() => "failed",
            _ if self.job.is_some() && !self.is_delivered => "cancelled",
            _ => "ok",
        }
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let (facts, elapsed) = (lock(&self.facts), self.started.elapsed());
        let (Some(call), outcome) = (&facts.call, facts.outcome()) else { return };
        // A client may make up any method and any path.
        let method = ["GET", "HEAD", "POST", "DELETE", "OPTIONS"].into_iter().find(|known| call.method == *known);
        let route = call.route.as_deref().unwrap_or("other");
        self.metrics.requests.with_label_values(&[method.unwrap_or("other"), route, outcome]).inc();
        if outcome == "ok" && facts.job.is_some() {
            self.metrics.request_seconds.with_label_values(&[route]).observe(elapsed.as_secs_f64());
        }
        // Clients poll the routes that only read.
        let is_poll = call.method == Method::GET && facts.status.is_some() && facts.failure.is_none();
        if !is_poll && log::log_enabled!(Level::Info) {
            write_line(&self.id, call, &facts, elapsed);
        }
    }
}

/// Logs a sentence for people, with the same facts as pairs for `--log-format json`.
fn write_line(id: &str, Call { peer, method, path, .. }: &Call, facts: &Facts, elapsed: Duration) {
    let seconds = |time: Duration| time.as_millis() as f64 / 1000.0;
    let (outcome, elapsed) = (facts.outcome(), seconds(elapsed));
    let mut line = format!("{id} {peer} {method} {path} after {elapsed:.3} s: {outcome}");
    let mut pairs = vec![
        ("id", Value::from(id)),
        ("peer", Value::from_display(peer)),
        ("method", method.as_str().into()),
        ("path", path.as_str().into()),
        ("outcome", outcome.into()),
        ("duration_seconds", elapsed.into()),
    ];
    if let Some(status) = facts.status.map(|status| status.as_u16()) {
        line += &format!(", status {status}");
        pairs.push(("status", status.into()));
    }
    if let Some(job) = &facts.job {
        let (wait, gpu) = (seconds(job.wait()), job.state().gpu);
        let seed = job.seed.map(|seed| format!(", seed {seed}")).unwrap_or_default();
        let place = gpu.map(|gpu| format!(", GPU {gpu}")).unwrap_or_default();
        line += &format!(", model {}{seed}, waited {wait:.3} s{place}", job.model);
        pairs.extend([("model", job.model.as_str().into()), ("wait_seconds", wait.into())]);
        pairs.extend(job.seed.map(|seed| ("seed", seed.into())).into_iter().chain(gpu.map(|gpu| ("gpu", gpu.into()))));
    }
    if let Some(failure) = &facts.failure {
        let cause = failure.cause_for_log();
        line += &format!(", {}{}", failure.code, cause.map(|cause| format!(": {cause:?}")).unwrap_or_default());
        pairs.push(("code", failure.code.into()));
        pairs.extend(cause.map(|cause| ("error", cause.into())));
    }
    let mut record = log::Record::builder();
    record.level(Level::Info).target(module_path!());
    log::logger().log(&record.args(format_args!("{line}")).key_values(&&pairs[..]).build());
}
