//! Each stage of a render against diffusers, so that a wrong picture names the stage that went wrong.

use std::sync::Arc;

use fluxcore::flux::models::pipeline::{ImageGraph, TextGraph};
use fluxcore::flux::models::tokenizer::Tokenizer;
use fluxcore::flux::models::{Condition, Conditioning, EncoderSpec, Kind, Part, Sampling, load, noise};
use fluxcore::flux::nn::encoder::{EncoderInput, Text};
use fluxcore::flux::nn::vae::Decoder;
use fluxcore::flux::nn::{Config, Grid, Pretrained};
use fluxcore::graph::Program;
use fluxcore::io::Checkpoint;
use fluxcore::tensor::Backend;
use fluxcore::tensor::cpu::Cpu;
use fluxcore::{DeviceChoice, Engine, ImageFormat, Options, Request};
use serde_json::Value;

use crate::support::Golden;
use crate::tiny;

/// BF16 rounds each value by up to 0.4%, and an encoder's 30 layers add up to a few times that.
const TOLERANCE: f64 = 0.03;

/// As `sampled` in `scripts/make_goldens.py`: every 29th value of the first 16 rows and of the last 16.
fn sampled(values: &[f32], cols: usize) -> Vec<f32> {
    let edge = values.len().min(16 * cols);
    values[..edge].iter().chain(&values[values.len() - edge..]).step_by(29).copied().collect()
}

/// Returns each stage's name and sampled values.
fn stages(folder: &str, kind: Kind, request: &Value, guidance: f32) -> Vec<(&'static str, Vec<f32>)> {
    let (spec, path) = (kind.spec(), |part: Part| tiny::path(folder).join(part.folder()));
    let network = |part| Pretrained::new(Checkpoint::open(&path(part)).unwrap(), part).unwrap();
    let input = |EncoderSpec { network: own, template, .. }| {
        let encoder = load::text_encoder(network(own.part()), own.part()).unwrap();
        let tokenizer =
            Tokenizer::open(&path(template.part), template, encoder.vocabulary(), &Config::default()).unwrap();
        let length = encoder.length().unwrap_or(spec.profile.text_tokens);
        EncoderInput {
            prompts: vec![tokenizer.encode(request["prompt"].as_str().unwrap(), length, tokenizer.side).unwrap()],
            encoder,
        }
    };
    let text = Text { sequence: input(spec.encoder), pooled: spec.pooled_encoder.map(input), redux: None };
    let (cpu, text) = (Cpu::detect(), TextGraph::new(Backend::Cpu, &text, &Arc::default()));
    let mut encoder = Program::isolated(&cpu, &text.graph).unwrap();
    encoder.run(text.encode).unwrap();
    let embeddings = text.text.views().map(|view| sampled(&encoder.read_values(view).unwrap(), view.cols));
    let mut stages = Vec::from_iter(["text embeddings", "pooled text"].into_iter().zip(embeddings));

    let [width, height, steps, seed] =
        ["width", "height", "steps", "seed"].map(|key| request[key].as_u64().unwrap() as usize);
    let grid = Grid { width: width / 16, height: height / 16 };
    let sampling = Sampling::new(spec, grid, &spec.schedule.sigmas(steps, grid.tokens()), guidance);
    let transformer = load::transformer(network(Part::Transformer), kind, || unreachable!()).unwrap();
    let decoder = load::vae(network(Part::Vae), Decoder::load).unwrap();
    let conditioning = Conditioning(vec![Condition::Text(spec.profile.text_tokens)]);
    let image = ImageGraph::new(
        Backend::Cpu,
        &transformer,
        &decoder,
        &Arc::default(),
        &conditioning,
        sampling,
        &Arc::default(),
    );
    let (mut program, cols) = (Program::isolated(&cpu, &image.graph).unwrap(), image.latent.cols);
    for (from, to) in text.text.views().zip(image.text.views()) {
        program.write(to, &encoder.read(from).unwrap()).unwrap();
    }
    let noise = noise::latent(spec.patch, seed as u64, sampling.grid, cols);
    program.write(image.latent, bytemuck::cast_slice(&noise)).unwrap();
    program.write(image.times, &sampling.times(0).bytes()).unwrap();
    program.run(image.prepare).unwrap();
    let latents = Vec::from_iter((0..steps).map(|step| {
        image.schedule.iter().for_each(|input| program.copy(input.row(step), input.current).unwrap());
        program.run(image.step).unwrap();
        program.read_values(image.latent).unwrap()
    }));
    let step = sampling.sigmas[1] - sampling.sigmas[0];
    let velocity = Vec::from_iter(latents[0].iter().zip(noise).map(|(after, before)| (after - before) / step));
    stages.extend([("first velocity", sampled(&velocity, cols)), ("final latent", sampled(&latents[steps - 1], cols))]);
    stages
}

#[test]
fn each_stage_of_a_render_matches_diffusers() {
    let goldens: Value = serde_json::from_str(include_str!("../goldens/stages.json")).unwrap();
    for (golden, folder, kind, guidance) in
        [("4b", "klein-4b", Kind::Klein, 1.0), ("dev1", "dev1", Kind::Dev1, 3.5), ("dev2", "dev2", Kind::Dev2, 4.0)]
    {
        let stages = stages(folder, kind, &Golden(golden).settings(), guidance);
        assert_eq!(stages.len(), goldens[golden].as_object().unwrap().len());
        for (stage, ours) in stages {
            let theirs: Vec<f64> = serde_json::from_value(goldens[golden][stage].clone()).unwrap();
            let difference: f64 =
                ours.iter().zip(&theirs).map(|(&ours, theirs)| (f64::from(ours) - theirs).powi(2)).sum();
            let error = (difference / theirs.iter().map(|x| x * x).sum::<f64>()).sqrt();
            println!("{golden}, {stage}: {error:.4}");
            assert!(ours.len() == theirs.len() && error < TOLERANCE, "{golden}: the {stage} is off by {error:.3}");
        }
    }
}

#[test]
fn an_image_without_metadata_has_the_same_pixels_and_no_word_of_its_prompt() {
    let mut options = Options::default();
    options.device = DeviceChoice::Cpu;
    let image = Engine::new(options).render(&Request::new("demo", "a purple cross")).unwrap().remove(0);
    for format in [ImageFormat::Png, ImageFormat::Jpeg] {
        let files = [image.encode(format).unwrap(), image.encode_without_metadata(format).unwrap()];
        let tells = |file: &Vec<u8>| ["purple cross", "seed"].map(|word| String::from_utf8_lossy(file).contains(word));
        assert_eq!(files.each_ref().map(tells), [[true; 2], [false; 2]]);
        let [with, without] = files.map(|file| image::load_from_memory(&file).unwrap());
        assert!(with == without && (format == ImageFormat::Jpeg || without.as_bytes() == image.rgb()));
    }
}
