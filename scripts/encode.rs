//! Runs one text encoder alone, for `scripts/check_encoders.py`: `encode t5|language CHECKPOINT cpu|cuda PRECISION`.
//!
//! It reads `{"ids": [..], "real": [start, end]}` from stdin, and writes the conditioning to stdout as FP32. A render
//! keeps its encoders exact, so a GPU lacks some of their 8-bit kernels: measure those precisions on the CPU.

use std::error::Error;
use std::io::{self, Write};
use std::ops::Range;

use clap::ValueEnum;
use fluxcore::Precision;
use fluxcore::flux::models::{Part, load};
use fluxcore::flux::nn::Pretrained;
use fluxcore::flux::nn::encoder::Tokens;
use fluxcore::graph::{Graph, Program};
use fluxcore::io::Checkpoint;
use fluxcore::tensor::Device;
use fluxcore::tensor::cpu::Cpu;
use fluxcore::tensor::cuda::{CompilerOptions, Gpu};

#[derive(serde::Deserialize)]
struct Input {
    ids: Vec<u32>,
    real: Range<usize>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, kind, path, device, precision] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: encode t5|language CHECKPOINT cpu|cuda PRECISION".into());
    };
    let Input { ids, real } = serde_json::from_reader(io::stdin())?;
    let (tokens, file) = (Tokens { ids, real, ..Tokens::default() }, Checkpoint::open(path.as_ref())?);
    let device: Box<dyn Device> = match device.as_str() {
        "cpu" => Box::new(Cpu::detect()),
        _ => Box::new(Gpu::first()?.open(&CompilerOptions::default(), Default::default())?),
    };
    eprintln!("{}", device.name());

    let mut graph = Graph::new(device.backend());
    graph.set_precision(Precision::from_str(precision, false)?);
    let part = if kind == "t5" { Part::T5 } else { Part::TextEncoder };
    let conditioning = load::text_encoder(Pretrained::new(file, part)?, part)?.forward(&mut graph, &[tokens]);
    let encode = graph.end_segment();
    let mut program = Program::isolated(&*device, &graph)?;
    program.run(encode)?;
    Ok(io::stdout().write_all(bytemuck::cast_slice(&program.read_values(conditioning)?))?)
}
