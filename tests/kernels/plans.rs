//! The graphs of the real models at their real sizes. They are planned and never run.

use std::collections::BTreeSet;

use fluxcore::flux::models::adapter::Adapter;
use fluxcore::flux::models::catalogue::Tag;
use fluxcore::flux::models::pipeline::{ImageGraph, TextGraph};
use fluxcore::flux::models::{Condition, Conditioning, EncoderSpec, Kind, Part, Sampling, load, synthetic};
use fluxcore::flux::nn::Grid;
use fluxcore::flux::nn::encoder::{EncoderInput, Text, Tokens};
use fluxcore::flux::nn::vae::Decoder;
use fluxcore::graph::adapters::Adapters;
use fluxcore::graph::{AtLoad, Placement, Plan};
use fluxcore::io::Checkpoint;
use fluxcore::tensor::cuda::{Dispatcher, GpuSpec, Target};
use fluxcore::tensor::op::Op;
use fluxcore::tensor::{Backend, Bytes, DType};
use fluxcore::verify::cases;
use fluxcore::{Branches, Precision};

const MEGAPIXEL: Grid = Grid { width: 64, height: 64 };

fn image_graph(tag: Tag, change: impl Fn(Sampling) -> Sampling) -> ImageGraph {
    image_graph_for(&Dispatcher::new(GpuSpec::named("l40s")), tag, change)
}

fn image_graph_for(card: &Dispatcher, tag: Tag, change: impl Fn(Sampling) -> Sampling) -> ImageGraph {
    let transformer =
        load::transformer(synthetic::shapes_only(tag, Part::Transformer), tag.model.kind, || unreachable!()).unwrap();
    let decoder = load::vae(synthetic::shapes_only(tag, Part::Vae), Decoder::load).unwrap();
    let sampling = Sampling::new(tag.model.kind.spec(), MEGAPIXEL, &[1.0, 0.9, 0.8, 0.5, 0.0], 4.0);
    let sampling = change(sampling);
    let prompts =
        (0..1 + usize::from(sampling.branches.is_some())).map(|_| Condition::Text(sampling.spec.profile.text_tokens));
    ImageGraph::new(
        Backend::Cuda(card.clone()),
        &transformer,
        &decoder,
        &Default::default(),
        &Conditioning(prompts.collect()),
        sampling,
        &AtLoad::default(),
    )
}

fn megapixel_graph(name: &str) -> ImageGraph {
    image_graph(Tag::parse(name).unwrap(), |sampling| sampling)
}

fn text_graph(tag: Tag, tokens: Tokens) -> TextGraph {
    let input = |spec: EncoderSpec| {
        let encoder =
            load::text_encoder(synthetic::shapes_only(tag, spec.network.part()), spec.network.part()).unwrap();
        EncoderInput { prompts: vec![encoder.length().map_or(tokens.clone(), Tokens::filler)], encoder }
    };
    let spec = tag.model.kind.spec();
    let text = Text { sequence: input(spec.encoder), pooled: spec.pooled_encoder.map(input), redux: None };
    TextGraph::new(Backend::Cuda(Dispatcher::new(GpuSpec::named("l40s"))), &text, &Default::default())
}

#[test]
fn the_cases_run_every_kernel_that_a_real_model_selects_on_any_card() {
    let grids = [(1, 1), (16, 16), (64, 36), (64, 64), (83, 83), (128, 128), (4095, 1)]
        .map(|(width, height)| Grid { width, height });
    let (mut selected, mut models, mut formats) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    for tag in Tag::all() {
        // A format changes only the kernels that read it, so each needs trying on one model.
        let same_graphs = match tag.model.kind {
            Kind::Kontext => Kind::Dev1,
            Kind::Depth => Kind::Canny,
            Kind::KleinKv => Kind::Klein,
            kind => kind,
        };
        let is_new_model = models.insert((same_graphs, tag.model.sizes.width));
        if !formats.insert(tag.tier.format.to_string()) && !is_new_model {
            continue;
        }
        let branches = (tag.model.kind == Kind::KleinBase).then_some(Branches::Batched);
        // Graphs differ only between kinds of card, and launches between all.
        for kind in ["rtx4090", "rtx5090", "l40s", "h100", "b200"].map(GpuSpec::named).map(Dispatcher::new) {
            let images = grids.map(|grid| image_graph_for(&kind, tag, |s| Sampling { grid, branches, ..s }).graph);
            let precisions = [Precision::Int8, Precision::Fp8].into_iter().filter(|_| is_new_model);
            let quantised = |precision| image_graph_for(&kind, tag, |s| Sampling { precision, ..s }).graph;
            let tokens = Tokens::filler(tag.model.kind.spec().profile.text_tokens);
            let text = is_new_model.then(|| text_graph(tag, tokens).graph);
            for graph in images.into_iter().chain(text).chain(precisions.map(quantised)) {
                let is_alike = |card: GpuSpec| GpuSpec { multiprocessors: card.multiprocessors, ..kind.spec } == card;
                for (_, spec, _) in GpuSpec::known().filter(|card| is_alike(card.1)) {
                    let card = Dispatcher::new(spec);
                    selected.extend(graph.all_ops().flat_map(|op| card.kernels(op)));
                }
            }
        }
    }
    for kernel in ["linear_gated_256x128", "layer_norm_8192", "attention_64", "expand_f8_e4m3", "qmatmul_q3_k"] {
        assert!(selected.contains(kernel), "{kernel} is not among {selected:?}");
    }
    for kernel in ["linear_wgmma_fp8_128x128", "attention_wgmma", "conv_tcgen05_128x256"] {
        assert!(selected.contains(kernel), "{kernel} is not among {selected:?}");
    }
    let tested = [89, 90, 100].into_iter().flat_map(|target| crate::kernels_of(cases(), Target(target)));
    let untested = &selected - &tested.collect();
    assert!(untested.is_empty(), "{untested:?}");
}

#[test]
fn a_step_does_the_work_that_the_architecture_calls_for() {
    // Each token passes 12 or 13 d^2 weights in a block, and attends to all 4608 with two products of d.
    for (name, squares, width, blocks) in [
        ("flux-dev:q4", 12.0, 3072.0, 57.0),
        ("flux2-klein:q8", 13.0, 3072.0, 25.0),
        ("flux2-klein-9b:q4", 13.0, 4096.0, 32.0),
        ("flux2-dev:q4", 13.0, 6144.0, 56.0),
    ] {
        let expected: f64 = blocks * 2.0 * 4608.0 * (squares * width * width + 2.0 * 4608.0 * width);
        let image = megapixel_graph(name);
        assert!((image.graph.flop(image.step) as f64 / expected - 1.0).abs() < 0.001, "{name}");
    }
}

#[test]
fn guidance_doubles_the_work_but_not_the_weights() {
    let [plain, guided @ ..] = [None, Some(Branches::Batched), Some(Branches::Sequential)]
        .map(|branches| image_graph(Tag::parse("flux2-klein-base:q8").unwrap(), |s| Sampling { branches, ..s }));
    for image in guided {
        assert_eq!(image.graph.flop(image.step), 2 * plain.graph.flop(plain.step));
        assert_eq!(Plan::new(&image.graph).total(Placement::Device), Plan::new(&plain.graph).total(Placement::Device));
    }
}

#[test]
fn padding_on_the_left_costs_one_row() {
    let flop = |real| {
        let text = text_graph(Tag::parse("flux2-dev").unwrap(), Tokens { real, ..Tokens::filler(512) });
        text.graph.flop(text.encode) as f64
    };
    assert!((flop(449..512) / flop(0..512) - 64.0 / 512.0).abs() < 0.002);
}

#[test]
fn weights_stay_packed_and_the_arena_is_little_more_than_the_largest_feature_maps() {
    let image = megapixel_graph("flux2-klein:q8");
    let plan = Plan::new(&image.graph);
    let (weights, arena) = (plan.total(Placement::Device), plan.peak() - plan.resident_allocation());
    // The published transformer is 4.30 GB, and the VAE's decoder 0.1 GB.
    assert!((4_350_000_000..4_450_000_000).contains(&weights), "{weights}");
    // The last level's first block holds two maps of 256 channels and one of 128.
    let maps = 1024 * 1024 * (256 + 256 + 128) * 2;
    assert!((maps..maps + 50_000_000).contains(&arena), "{arena}");
}

#[test]
fn neither_dequantised_weights_nor_vae_scores_are_ever_whole() {
    let image = megapixel_graph("flux2-klein-9b:q8");
    let largest = |size: fn(&Op) -> usize| image.graph.all_ops().map(size).max().unwrap();
    let scores = largest(|op| if let Op::Softmax(op) = op { op.scores.rows } else { 0 });
    assert!((1..=16384 / 4).contains(&scores), "{scores}");

    let weight_bytes = |op: &Op| if let Op::Linear(op) = op { 2 * op.weight_rows() * op.x.cols } else { 0 };
    let panel = image.graph.ops(image.step).iter().flat_map(Op::parts).map(weight_bytes).max().unwrap();
    assert!(panel <= 128 << 20, "{panel}");
}

#[test]
fn a_rank_32_lora_on_every_layer_adds_one_launch_to_each_and_under_2_percent_of_a_steps_work() {
    // Q, K and V have adapters of their own, which costs the most.
    let flux1: &[&str] = &["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp", "proj_out"];
    let klein: &[&str] = &["attn.to_qkv_mlp_proj", "attn.to_out"];
    for (name, mlps, singles) in
        [("flux-dev:bf16", ["net.0.proj", "net.2"], flux1), ("flux2-klein:bf16", ["linear_in", "linear_out"], klein)]
    {
        let tag = Tag::parse(name).unwrap();
        let transformer =
            load::transformer(synthetic::shapes_only(tag, Part::Transformer), tag.model.kind, || unreachable!())
                .unwrap();
        let (decoder, targets) =
            (load::vae(synthetic::shapes_only(tag, Part::Vae), Decoder::load).unwrap(), transformer.targets());
        let attention = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"];
        let mut doubles = attention.map(|layer| format!("attn.{layer}")).to_vec();
        doubles.extend(["ff", "ff_context"].iter().flat_map(|stream| mlps.map(|layer| format!("{stream}.{layer}"))));
        let [double_blocks, single_blocks] = tag.model.sizes.blocks[..] else { panic!() };
        let layers =
            (0..double_blocks).flat_map(|i| doubles.iter().map(move |layer| format!("transformer_blocks.{i}.{layer}")));
        let layers = layers.chain(
            (0..single_blocks)
                .flat_map(|i| singles.iter().map(move |layer| format!("single_transformer_blocks.{i}.{layer}"))),
        );
        let tensors = layers.flat_map(|layer| {
            let [rows, cols] = targets.find(&layer).unwrap().shape().unwrap();
            [("A", [32, cols]), ("B", [rows, 32])].map(|(factor, shape)| {
                (
                    format!("{layer}.lora_{factor}.weight"),
                    shape.to_vec(),
                    DType::BF16,
                    Bytes::new(vec![0; 2 * shape[0] * shape[1]]),
                )
            })
        });
        let (adapter, mut adapters) =
            (Adapter::new(Checkpoint::in_memory("lora".as_ref(), tensors)).unwrap(), Adapters::default());
        assert!(adapter.apply(1.0, name, &mut [(&targets, &mut adapters)]).unwrap().is_empty());

        let sampling = Sampling::new(tag.model.kind.spec(), MEGAPIXEL, &[1.0, 0.9, 0.8, 0.5, 0.0], 4.0);
        let [plain, adapted] = [Adapters::default(), adapters].map(|adapters| {
            ImageGraph::new(
                Backend::Cuda(Dispatcher::new(GpuSpec::named("l40s"))),
                &transformer,
                &decoder,
                &adapters.into(),
                &Conditioning(vec![Condition::Text(512)]),
                sampling,
                &AtLoad::default(),
            )
        });
        let extra_flop = adapted.graph.flop(adapted.step) as f64 / plain.graph.flop(plain.step) as f64 - 1.0;
        assert!((0.01..0.02).contains(&extra_flop), "{name}: {extra_flop}");
        let extra_launches = adapted.graph.ops(adapted.step).len() - plain.graph.ops(plain.step).len();
        assert_eq!(extra_launches, 4 * double_blocks + 3 * single_blocks, "{name}");
    }
}

#[test]
fn a_double_block_is_seven_launches_and_a_single_block_five() {
    let image = megapixel_graph("flux-dev:q8");
    let dispatcher = Dispatcher::new(GpuSpec::named("l40s"));
    let kernels = image.graph.ops(image.step).iter().flat_map(|op| dispatcher.kernels(op));
    // Three bring the latent and the text in, and three take the step.
    assert_eq!(kernels.filter(|kernel| !kernel.starts_with("expand_")).count(), 19 * 7 + 38 * 5 + 6);
}

#[test]
fn the_cases_run_every_kernel_that_an_nvfp4_tag_selects_in_fp4() {
    let card = Dispatcher::new(GpuSpec::named("rtx5090"));
    let mut selected = BTreeSet::new();
    for tag in Tag::all().filter(|tag| tag.tier.format == DType::NVFP4) {
        for grid in [Grid { width: 1, height: 1 }, MEGAPIXEL] {
            let fast = |s| Sampling { grid, precision: Precision::Fp4, has_int8_attention: true, ..s };
            selected.extend(image_graph_for(&card, tag, fast).graph.all_ops().flat_map(|op| card.kernels(op)));
        }
    }
    assert!(selected.iter().any(|kernel| kernel.starts_with("linear_fp4")), "{selected:?}");
    let untested = &selected - &crate::kernels_of(cases(), Target(120));
    assert!(untested.is_empty(), "{untested:?}");
}
