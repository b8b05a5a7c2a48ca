//! `fluxcore bench kernels`: times each kernel of a render, on each shape that it has there.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use serde::Serialize;

use crate::cli::args::BenchKernelsArgs;
use crate::cli::console;
use crate::engine::plan::RenderPlan;
use crate::flux::models::demo;
use crate::tensor::Device;
use crate::tensor::op::{HEAD_SIZE, Linear, Op};
use crate::verify::timing::{self, Trial};
use crate::{Engine, Precision, Result};

#[derive(Serialize)]
struct Report {
    version: &'static str,
    model: String,
    device: String,
    simulated: bool,
    /// The rate at which a copy within the card reads and writes.
    copy_gb_per_second: f64,
    /// The peak rate of BF16 MMAs alone, of the kind that linear layers use.
    mma_tflop_per_second: f64,
    /// The peak rate of the MMAs that `--precision` asks for.
    quantised_mma_tflop_per_second: Option<f64>,
    kernels: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    stage: &'static str,
    /// The kernels of one operation, joined by `+`.
    kernel: String,
    shape: Shape,
    /// How often the stage, or one step of it, runs the operation.
    count: usize,
    seconds: f64,
    tflop_per_second: Option<f64>,
    /// The rate of all reads and writes, for an operation with no GEMM.
    gb_per_second: Option<f64>,
    /// The operation's rate as a share of the peak: that of MMAs alone, or of a copy.
    share_of_ceiling: f64,
}

/// All that another library needs to do the same work.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
enum Shape {
    Linear { m: usize, n: usize, k: usize },
    Attention { queries: usize, keys: usize, heads: usize, head_size: usize, causal: bool },
    Conv { height: usize, width: usize, from: usize, to: usize, stride: usize, upsamples: bool },
    Other { rows: usize, cols: usize },
}

impl Shape {
    fn of(op: &Op) -> Self {
        let rows = op.rows();
        match &op.parts()[0] {
            Op::Linear(layer @ Linear { x, .. }) => Self::Linear { m: rows, n: layer.weight_rows(), k: x.depth() },
            Op::Attention(op) => {
                let (keys, head_size, causal) = (op.k.rows, op.head_size, op.causal);
                Self::Attention { queries: rows, keys, heads: op.q.cols / head_size, head_size, causal }
            }
            Op::Int8Attention(op) => {
                let heads = op.out.cols / HEAD_SIZE;
                Self::Attention { queries: rows, keys: op.keys, heads, head_size: HEAD_SIZE, causal: false }
            }
            Op::Conv(op) => Self::Conv {
                height: op.x.rows / op.width,
                width: op.width,
                from: op.x.cols,
                to: op.out_channels(),
                stride: op.kind.stride(),
                upsamples: op.kind.parities() > 1,
            },
            other => Self::Other { rows, cols: other.output().depth() },
        }
    }
}

impl std::fmt::Display for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&match *self {
            Self::Linear { m, n, k } => format!("{m} x {n} x {k}"),
            Self::Attention { queries, keys, heads, .. } => format!("{queries} x {keys}, {heads} heads"),
            Self::Conv { height, width, from, to, .. } => format!("{width} x {height}, {from} to {to}"),
            Self::Other { rows, cols } => format!("{rows} x {cols}"),
        })
    }
}

pub fn kernels(args: BenchKernelsArgs) -> Result<()> {
    let (request, options) = args.render.resolve(&args.model, demo::EXAMPLE)?;
    let engine = Engine::new(options.clone());
    let (gpu, model, RenderPlan { text, image, pictures, sampling, .. }) = engine.graphs(&request, "bench kernels")?;
    let copy_gb_per_second = timing::copy_rate(gpu)? / 1e9;
    let mut peaks = HashMap::new();
    let mut peak_of = |precision| match peaks.entry(precision) {
        Entry::Occupied(known) => Ok(*known.get()),
        Entry::Vacant(new) => timing::mma_rate(gpu, precision).map(|rate| *new.insert(rate / 1e12)),
    };
    let mma_tflop_per_second = peak_of(Precision::Exact)?;
    let is_quantised = sampling.precision != Precision::Exact;
    let quantised_mma_tflop_per_second = is_quantised.then(|| peak_of(sampling.precision)).transpose()?;

    let text = (!options.text_encoders_on_cpu).then(|| ("encode", text.graph.ops(text.encode)));
    let pictures = pictures.iter().map(|(picture, _)| ("encode input", picture.graph.ops(picture.encode)));
    let stages =
        [("step", image.step), ("decode", image.decode)].map(|(stage, segment)| (stage, image.graph.ops(segment)));
    let mut rows = Vec::<Row>::new();
    for (stage, ops) in text.into_iter().chain(pictures).chain(stages) {
        log::info!("timing the kernels of {stage}");
        for op in ops {
            let (kernel, shape) = (gpu.dispatcher().kernels(op).join("+"), Shape::of(op));
            let is_same = |row: &&mut Row| (row.stage, &row.kernel, row.shape) == (stage, &kernel, shape);
            if let Some(row) = rows.iter_mut().find(is_same) {
                row.count += 1;
                continue;
            }
            let (seconds, flop) = (Trial::new(gpu, std::slice::from_ref(op))?.seconds()?, op.flop() as f64);
            let (tflop, gb) = (flop / seconds / 1e12, op.bytes() as f64 / seconds / 1e9);
            let otherwise = if matches!(op, Op::Int8Attention(_)) { Precision::Int8 } else { Precision::Exact };
            let peak = peak_of(op.as_linear().map_or(otherwise, |layer| layer.precision))?;
            let (tflop_per_second, gb_per_second) = ((flop > 0.0).then_some(tflop), (flop == 0.0).then_some(gb));
            let share_of_ceiling = if flop > 0.0 { tflop / peak } else { gb / copy_gb_per_second };
            let count = 1;
            rows.push(Row { stage, kernel, shape, count, seconds, tflop_per_second, gb_per_second, share_of_ceiling });
        }
    }
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        model,
        device: gpu.name().into(),
        simulated: gpu.is_simulated(),
        copy_gb_per_second,
        mma_tflop_per_second,
        quantised_mma_tflop_per_second,
        kernels: rows,
    };
    if args.json { console::print_json(&report) } else { console::print(&console::escaped(&report.table())) }
}

impl Report {
    fn table(&self) -> String {
        let Self { model, device, copy_gb_per_second: copy, mma_tflop_per_second: mma, .. } = self;
        let title = format!("{model} on {device}, which copies {copy:.0} GB/s and multiplies {mma:.0} TFLOP/s");
        let (mut lines, quantised) = (vec![title], self.quantised_mma_tflop_per_second);
        lines.extend(quantised.map(|rate| format!("In the precision of its blocks it multiplies {rate:.0} TFLOP/s")));
        lines.extend(self.simulated.then(|| console::SIMULATED.into()));
        for rows in self.kernels.chunk_by(|a, b| a.stage == b.stage) {
            let total: f64 = rows.iter().map(|row| row.count as f64 * row.seconds).sum();
            let heading = format!("{}: {:.2} ms", rows[0].stage, total * 1e3);
            lines.push(format!("\n{heading:<38}{:<26}{:>6}{:>10}{:>7}", "", "count", "ms", "share"));
            for Row { kernel, shape, count, seconds, tflop_per_second, gb_per_second, share_of_ceiling, .. } in rows {
                let rate = tflop_per_second.map(|x| (x, "TFLOP/s")).or(gb_per_second.map(|x| (x, "GB/s")));
                let percent = 100.0 * share_of_ceiling;
                let rate = rate.map(|(x, unit)| format!("{x:7.1} {unit:<7} {percent:3.0}% of the peak"));
                let kernel = kernel.split('+').next().unwrap_or_default();
                let share = 100.0 * *count as f64 * seconds / total;
                let (milliseconds, rate) = (seconds * 1e3, rate.unwrap_or_default());
                lines.push(format!("{kernel:<38}{shape:<26}{count:>6}{milliseconds:>10.3}{share:>6.1}% {rate}"));
            }
        }
        lines.join("\n")
    }
}
