//! The layers of each published network.

use super::comfy;
use super::listing::Listing;
use crate::flux::models::catalogue::{ControlNetSizes, Sizes, Tag, Tier};
use crate::flux::models::flux3::QWEN3_VL;
use crate::flux::models::{EncoderNetwork, ModelSpec, Part};
use crate::flux::nn::encoder::{CLIP_TOKENS, LanguageSpec};
use crate::flux::nn::timestep::EMBEDDING_SIZE;
use crate::flux::nn::transformer::BlockSpec;
use crate::flux::nn::vae::{Normalisation, VaeSpec};
use crate::tensor::DType::{self, BF16, F8_E4M3, F32, INT8, NVFP4};
use crate::tensor::op::HEAD_SIZE;

const CLIP_WIDTH: usize = 768;
const SIGLIP_WIDTH: usize = 1152;
/// The width of all heads together, in T5, Qwen3 and Mistral alike.
const ENCODER_QUERIES: usize = 4096;
/// A real table has up to 151,936 rows, of which a prompt reads at most 512, on the host.
const VOCABULARY: usize = 4096;

pub fn listing(tag: Tag, part: Part) -> Listing {
    let (spec, sizes) = (tag.model.kind.spec(), &tag.model.sizes);
    match (part, spec.encoder.network) {
        (Part::Transformer, _) => transformer(spec, sizes, tag.tier),
        (Part::TextEncoder, EncoderNetwork::Language(language)) => language_model(language, sizes),
        (Part::ControlNet, _) => controlnet(spec, sizes, tag.tier.controlnet.as_ref().expect("the tier has one")),
        (Part::Redux, _) => redux(sizes),
        (Part::ReduxEncoder, _) => siglip().in_f16(),
        (Part::T5, _) => t5(sizes).in_f16(),
        (Part::Clip, _) => clip().in_f16(),
        _ => vae(spec.vae),
    }
}

fn transformer(model: &ModelSpec, sizes: &Sizes, tier: &Tier) -> Listing {
    let (spec, width, channels) = (&model.transformer, sizes.width, 4 * model.vae.channels);
    let mut list = backbone(model, sizes, &sizes.blocks, tier.format, |layer| tier.format_of(layer));
    for (name, rows) in [(spec.namings[0].last_modulation, 2 * width), (spec.namings[0].image_out, channels)] {
        list.weight(name, BF16, &[rows, width]);
        if spec.has_biases {
            list.bias(name, rows);
        }
    }
    list
}

fn controlnet(model: &ModelSpec, sizes: &Sizes, own: &ControlNetSizes) -> Listing {
    let (mut list, width) = (backbone(model, sizes, &own.blocks, own.format, |_| own.format), sizes.width);
    list.layer("controlnet_x_embedder", &[width, 4 * model.vae.channels]);
    for (prefix, &count) in ["controlnet_blocks", "controlnet_single_blocks"].iter().zip(&own.blocks) {
        (0..count).for_each(|number| list.layer(&format!("{prefix}.{number}"), &[width; 2]));
    }
    if own.modes > 0 {
        list.weight("controlnet_mode_embedder", BF16, &[own.modes, width]);
    }
    list
}

/// Lists the input layers and so many `blocks` under the model's first naming. Most of their matrices are in `format`.
fn backbone(
    model: &ModelSpec,
    sizes: &Sizes,
    blocks: &[usize],
    format: DType,
    format_of: impl Fn(&str) -> DType,
) -> Listing {
    let (spec, width) = (&model.transformer, sizes.width);
    let (names, mlp) = (spec.namings[0], spec.mlp_ratio * width);
    let taps = if let EncoderNetwork::Language(language) = model.encoder.network { language.taps.len() } else { 1 };
    let (mut list, mut norms) = (Listing::default(), Vec::new());
    let mut linear = |name: &str, dtype, rows, cols| {
        match dtype {
            INT8 => comfy::int8(&mut list, name, rows, cols),
            NVFP4 => comfy::nvfp4(&mut list, name, rows, cols),
            F8_E4M3 if format == NVFP4 => comfy::scaled_fp8(&mut list, name, rows, cols),
            _ => list.weight(name, dtype, &[rows, cols]),
        }
        if spec.has_biases {
            list.bias(name, rows);
        }
    };
    linear(names.image_in, BF16, width, model.input_channels(4 * model.vae.channels));
    if spec.has_own_blocks() {
        linear(names.reference_in, BF16, width, 4 * model.vae.channels);
    }
    linear(names.text_in, BF16, width, taps * sizes.encoder_width);
    let guidance = spec.has_guidance.then_some((names.guidance_in, EMBEDDING_SIZE));
    let next_time = spec.has_next_time.then_some((names.next_time_in, EMBEDDING_SIZE));
    let pooled = spec.has_pooled_text.then_some((names.vector_in, CLIP_WIDTH));
    for (embedder, inputs) in
        [(names.time_in, EMBEDDING_SIZE)].into_iter().chain(next_time).chain(guidance).chain(pooled)
    {
        linear(&format!("{embedder}.{}", names.embedder_layers[0]), BF16, width, inputs);
        linear(&format!("{embedder}.{}", names.embedder_layers[1]), BF16, width, width);
    }
    for ((BlockSpec { form, .. }, (prefix, sets)), &count) in spec.blocks.iter().zip(names.blocks).zip(blocks) {
        for (number, set) in (0..count).flat_map(|number| sets.iter().map(move |set| (number, set))) {
            let (block, mlp_rows) = (format!("{prefix}.{number}"), spec.mlp as usize * mlp);
            let rows = match set.inputs.len() - 1 {
                0 => vec![3 * width + mlp_rows],
                qkv => [vec![3 * width / qkv; qkv], vec![mlp_rows]].concat(),
            };
            let cols = if set.outputs.len() == 1 { vec![width + mlp] } else { vec![width, mlp] };
            let inputs = set.inputs.iter().zip(rows).map(|(name, rows)| (name, rows, width));
            let outputs = set.outputs.iter().zip(cols).map(|(name, cols)| (name, width, cols));
            for (name, rows, cols) in inputs.chain(outputs) {
                linear(&format!("{block}.{name}"), format_of(name), rows, cols);
            }
            let modulations =
                if spec.shares_modulation { set.shared_modulations.len() * usize::from(number == 0) } else { 1 };
            for stream in 0..modulations {
                let name = set.modulation_of(spec.shares_modulation, &block, stream);
                let dtype = if spec.shares_modulation { BF16 } else { format_of(&name) };
                linear(&name, dtype, form.modulation_vectors() * width, width);
            }
            norms.extend(set.norms.map(|norm| format!("{block}.{norm}")));
        }
    }
    norms.iter().for_each(|name| list.weight(name, F32, &[HEAD_SIZE]));
    list
}

/// Lists the layers that are read.
fn language_model(spec: &LanguageSpec, sizes: &Sizes) -> Listing {
    let mut list = Listing::default();
    list.weight("token_embd", BF16, &[VOCABULARY, sizes.encoder_width]);
    if *spec == QWEN3_VL {
        // Its vision tower is never read, but tells it from Qwen3.
        list.bias("visual.patch_embed.proj", 1024);
    }
    for layer in (0..spec.layers()).map(|i| format!("blk.{i}")) {
        list.encoder_layer(&layer, sizes, 8 * HEAD_SIZE, "attn_output");
        for norm in ["attn_q_norm", "attn_k_norm"].iter().filter(|_| spec.has_qk_norms) {
            list.weight(&format!("{layer}.{norm}"), F32, &[HEAD_SIZE]);
        }
    }
    list
}

fn t5(sizes: &Sizes) -> Listing {
    let mut list = Listing::default();
    list.weight("token_embd", BF16, &[VOCABULARY, sizes.encoder_width]);
    list.weight("enc.blk.0.attn_rel_b", BF16, &[32, 64]);
    for layer in 0..24 {
        list.encoder_layer(&format!("enc.blk.{layer}"), sizes, ENCODER_QUERIES, "attn_o");
    }
    list.weight("enc.output_norm", F32, &[sizes.encoder_width]);
    list
}

fn clip() -> Listing {
    let mut list = Listing::default();
    list.weight("embeddings.token_embedding", BF16, &[VOCABULARY, CLIP_WIDTH]);
    list.weight("embeddings.position_embedding", BF16, &[CLIP_TOKENS, CLIP_WIDTH]);
    (0..12).for_each(|index| list.clip_layer(index, CLIP_WIDTH, 4 * CLIP_WIDTH));
    list.layer("final_layer_norm", &[CLIP_WIDTH]);
    list
}

fn siglip() -> Listing {
    let mut list = Listing::default();
    list.layer("embeddings.patch_embedding", &[SIGLIP_WIDTH, 3, 14, 14]);
    list.weight("embeddings.position_embedding", BF16, &[27 * 27, SIGLIP_WIDTH]);
    (0..27).for_each(|index| list.clip_layer(index, SIGLIP_WIDTH, 4304));
    list.layer("post_layernorm", &[SIGLIP_WIDTH]);
    list
}

fn redux(sizes: &Sizes) -> Listing {
    let (mut list, width) = (Listing::default(), sizes.encoder_width);
    list.layer("redux_up", &[3 * width, SIGLIP_WIDTH]);
    list.layer("redux_down", &[width, 3 * width]);
    list
}

fn vae(spec: &VaeSpec) -> Listing {
    let (mut list, channels) = (Listing::default(), spec.channels);
    if spec.normalisation == Normalisation::BatchNorm {
        for statistic in ["bn.running_mean", "bn.running_var"] {
            list.random(statistic.into(), F32, &[4 * channels]);
        }
    }
    if spec.has_quant_convs {
        list.layer("decoder.post_quant_conv", &[channels; 2]);
        list.layer("encoder.quant_conv", &[2 * channels; 2]);
    }
    let halves = [("encoder", [3, 128], [512, 2 * channels]), ("decoder", [channels, 512], [128, 3])];
    for (half, [from, first], [last, to]) in halves {
        list.layer(&format!("{half}.conv_in"), &[first, from, 3, 3]);
        (1..=2).for_each(|block| list.residual(&format!("{half}.mid.block_{block}"), 512, 512));
        list.layer(&format!("{half}.mid.attn_1.norm"), &[512]);
        for part in ["q", "k", "v", "proj_out"] {
            list.layer(&format!("{half}.mid.attn_1.{part}"), &[512, 512]);
        }
        list.layer(&format!("{half}.norm_out"), &[last]);
        list.layer(&format!("{half}.conv_out"), &[to, last, 3, 3]);
    }
    for (level, from, to) in [(0, 128, 128), (1, 128, 256), (2, 256, 512), (3, 512, 512)] {
        for (block, from) in [from, to].into_iter().enumerate() {
            list.residual(&format!("encoder.down.{level}.block.{block}"), to, from);
        }
        if level < 3 {
            list.layer(&format!("encoder.down.{level}.downsample.conv"), &[to, to, 3, 3]);
        }
    }
    for (level, from, to) in [(3, 512, 512), (2, 512, 512), (1, 512, 256), (0, 256, 128)] {
        for (block, from) in [from, to, to].into_iter().enumerate() {
            list.residual(&format!("decoder.up.{level}.block.{block}"), to, from);
        }
        if level > 0 {
            list.layer(&format!("decoder.up.{level}.upsample.conv"), &[to, to, 3, 3]);
        }
    }
    list
}

impl Listing {
    /// Lists an encoder's layer under llama.cpp's names.
    fn encoder_layer(&mut self, layer: &str, sizes: &Sizes, keys: usize, attention_out: &str) {
        let (width, mlp) = (sizes.encoder_width, sizes.encoder_mlp);
        let mut add = |name: &str, dtype, shape: &[usize]| self.weight(&format!("{layer}.{name}"), dtype, shape);
        let qkv = [("attn_q", ENCODER_QUERIES), ("attn_k", keys), ("attn_v", keys)];
        for (name, rows) in qkv.into_iter().chain([("ffn_gate", mlp), ("ffn_up", mlp)]) {
            add(name, BF16, &[rows, width]);
        }
        add(attention_out, BF16, &[width, ENCODER_QUERIES]);
        add("ffn_down", BF16, &[width, mlp]);
        add("attn_norm", F32, &[width]);
        add("ffn_norm", F32, &[width]);
    }

    fn clip_layer(&mut self, index: usize, width: usize, mlp: usize) {
        let mut add = |name: &str, shape: &[usize]| self.layer(&format!("encoder.layers.{index}.{name}"), shape);
        ["q", "k", "v", "out"].iter().for_each(|part| add(&format!("self_attn.{part}_proj"), &[width; 2]));
        add("mlp.fc1", &[mlp, width]);
        add("mlp.fc2", &[width, mlp]);
        ["layer_norm1", "layer_norm2"].iter().for_each(|name| add(name, &[width]));
    }

    fn residual(&mut self, block: &str, to: usize, from: usize) {
        for (index, from) in [(1, from), (2, to)] {
            self.layer(&format!("{block}.norm{index}"), &[from]);
            self.layer(&format!("{block}.conv{index}"), &[to, from, 3, 3]);
        }
        if from != to {
            self.layer(&format!("{block}.nin_shortcut"), &[to, from]);
        }
    }
}
