//! Checkpoints with a tag's real shapes and formats but generated weights, for plans and timings with no download.
//!
//! They go through the same loaders as files do. All matrices of one format are windows on one pool of random values,
//! so they take little time and host memory to make. A GPU still gets its own copy of each.

use super::catalogue::{Family, Kind, Part, Sizes, Tag};
use super::config::{Config, Stored};
use super::prompt::CLIP_TOKENS;
use super::schedule::EMBEDDING_SIZE;
use crate::io::Checkpoint;
use crate::tensor::DType::{self, BF16, F32};
use crate::tensor::op::HEAD_SIZE;
use crate::tensor::{Bytes, random};

const CLIP_WIDTH: usize = 768;
/// The width of all heads together, in T5, Qwen3 and Mistral alike.
const ENCODER_QUERIES: usize = 4096;
/// A real table has up to 151,936 rows, of which a prompt reads at most 512, on the host.
const VOCABULARY: usize = 4096;
/// About right for the widths of these models. The norms between layers forgive the rest.
const DEVIATION: f32 = 0.015;
/// A pool is this many random values, repeated.
const POOL_PERIOD: usize = 1 << 20;

/// `part` is a network.
pub fn network(tag: Tag, part: Part) -> Stored {
    let mut rng = fastrand::Rng::with_seed(0);
    listing(tag, part).generate(part, |dtype, values| {
        let period = match dtype {
            F32 => 1f32.to_le_bytes().repeat(POOL_PERIOD),
            _ => random::weights(&mut rng, dtype, POOL_PERIOD, DEVIATION),
        };
        period.repeat(values / POOL_PERIOD)
    })
}

/// The same with zeros, which cost nothing until they are read. It is for plans.
pub fn outline(tag: Tag, part: Part) -> Stored {
    listing(tag, part).generate(part, |dtype, values| vec![0; dtype.bytes(values)])
}

fn listing(tag: Tag, part: Part) -> Listing {
    let (kind, sizes) = (tag.model.kind, &tag.model.sizes);
    match part {
        Part::Transformer => transformer(kind, sizes, tag.tier.format),
        Part::TextEncoder => language_model(kind, sizes),
        Part::T5 => t5(sizes).in_f16(),
        Part::Clip => clip().in_f16(),
        _ => vae(kind.family()),
    }
}

fn latent_channels(family: Family) -> usize {
    if family == Family::Flux1 { 16 } else { 32 }
}

fn transformer(kind: Kind, sizes: &Sizes, packed: DType) -> Listing {
    let (width, channels, is_flux1) = (sizes.width, 4 * latent_channels(kind.family()), kind.family() == Family::Flux1);
    let (mlp, mlp_rows, taps) = if is_flux1 { (4 * width, 4 * width, 1) } else { (3 * width, 6 * width, 3) };
    let (mut list, mut norms) = (Listing::default(), Vec::new());
    let mut dense = |name: &str, dtype, rows, cols| {
        list.weight(name, dtype, &[rows, cols]);
        list.0.extend(is_flux1.then(|| (format!("{name}.bias"), vec![rows], BF16)));
    };

    dense("img_in", BF16, width, channels);
    dense("txt_in", BF16, width, taps * sizes.encoder_width);
    dense("final_layer.adaLN_modulation.1", BF16, 2 * width, width);
    dense("final_layer.linear", BF16, channels, width);
    let guidance = matches!(kind, Kind::Dev1 | Kind::Dev2).then_some(("guidance_in", EMBEDDING_SIZE));
    let pooled = is_flux1.then_some(("vector_in", CLIP_WIDTH));
    for (embedder, inputs) in [("time_in", EMBEDDING_SIZE)].into_iter().chain(guidance).chain(pooled) {
        dense(&format!("{embedder}.in_layer"), BF16, width, inputs);
        dense(&format!("{embedder}.out_layer"), BF16, width, width);
    }
    if !is_flux1 {
        dense("double_stream_modulation_img.lin", BF16, 6 * width, width);
        dense("double_stream_modulation_txt.lin", BF16, 6 * width, width);
        dense("single_stream_modulation.lin", BF16, 3 * width, width);
    }
    for stream in (0..sizes.blocks[0]).flat_map(|i| ["img", "txt"].map(|kind| format!("double_blocks.{i}.{kind}"))) {
        dense(&format!("{stream}_attn.qkv"), packed, 3 * width, width);
        dense(&format!("{stream}_attn.proj"), packed, width, width);
        dense(&format!("{stream}_mlp.0"), packed, mlp_rows, width);
        dense(&format!("{stream}_mlp.2"), packed, width, mlp);
        if is_flux1 {
            dense(&format!("{stream}_mod.lin"), packed, 6 * width, width);
        }
        norms.push(format!("{stream}_attn"));
    }
    for block in (0..sizes.blocks[1]).map(|i| format!("single_blocks.{i}")) {
        dense(&format!("{block}.linear1"), packed, 3 * width + mlp_rows, width);
        dense(&format!("{block}.linear2"), packed, width, width + mlp);
        if is_flux1 {
            dense(&format!("{block}.modulation.lin"), packed, 3 * width, width);
        }
        norms.push(block);
    }
    for name in norms.iter().flat_map(|parent| ["query", "key"].map(|of| format!("{parent}.norm.{of}_norm"))) {
        list.weight(&name, F32, &[HEAD_SIZE]);
    }
    list
}

/// The layers that are read.
fn language_model(kind: Kind, sizes: &Sizes) -> Listing {
    let mut list = Listing::default();
    list.weight("token_embd", BF16, &[VOCABULARY, sizes.encoder_width]);
    for layer in (0..if kind == Kind::Dev2 { 30 } else { 27 }).map(|i| format!("blk.{i}")) {
        list.encoder_layer(&layer, sizes, 8 * HEAD_SIZE, "attn_output");
        for norm in ["attn_q_norm", "attn_k_norm"].iter().filter(|_| kind != Kind::Dev2) {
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
    for layer in (0..12).map(|i| format!("encoder.layers.{i}")) {
        for part in ["q", "k", "v", "out"] {
            list.layer(&format!("{layer}.self_attn.{part}_proj"), &[CLIP_WIDTH; 2]);
        }
        list.layer(&format!("{layer}.mlp.fc1"), &[4 * CLIP_WIDTH, CLIP_WIDTH]);
        list.layer(&format!("{layer}.mlp.fc2"), &[CLIP_WIDTH, 4 * CLIP_WIDTH]);
        for norm in 1..=2 {
            list.layer(&format!("{layer}.layer_norm{norm}"), &[CLIP_WIDTH]);
        }
    }
    list.layer("final_layer_norm", &[CLIP_WIDTH]);
    list
}

fn vae(family: Family) -> Listing {
    let (mut list, channels) = (Listing::default(), latent_channels(family));
    if family == Family::Flux2 {
        for statistic in ["bn.running_mean", "bn.running_var"] {
            list.0.push((statistic.into(), vec![4 * channels], F32));
        }
        list.layer("decoder.post_quant_conv", &[channels; 2]);
        list.layer("encoder.quant_conv", &[2 * channels; 2]);
    }
    for (half, [from, first], [last, to]) in
        [("encoder", [3, 128], [512, 2 * channels]), ("decoder", [channels, 512], [128, 3])]
    {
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

/// Names, shapes and types. Vectors are F32, and will be ones.
#[derive(Default)]
struct Listing(Vec<(String, Vec<usize>, DType)>);

impl Listing {
    fn weight(&mut self, layer: &str, dtype: DType, shape: &[usize]) {
        self.0.push((format!("{layer}.weight"), shape.into(), dtype));
    }

    fn layer(&mut self, layer: &str, shape: &[usize]) {
        self.weight(layer, if shape.len() == 1 { F32 } else { BF16 }, shape);
        self.0.push((format!("{layer}.bias"), vec![shape[0]], BF16));
    }

    /// As FLUX.1's encoders are published. A GPU converts such weights before each use.
    fn in_f16(mut self) -> Self {
        self.0.iter_mut().filter(|tensor| tensor.2 == BF16).for_each(|tensor| tensor.2 = DType::F16);
        self
    }

    /// Under llama.cpp's names.
    fn encoder_layer(&mut self, layer: &str, sizes: &Sizes, keys: usize, attention_out: &str) {
        let (width, mlp) = (sizes.encoder_width, sizes.encoder_mlp);
        let mut add = |name: &str, dtype, shape: &[usize]| self.weight(&format!("{layer}.{name}"), dtype, shape);
        for (name, rows) in
            [("attn_q", ENCODER_QUERIES), ("attn_k", keys), ("attn_v", keys), ("ffn_gate", mlp), ("ffn_up", mlp)]
        {
            add(name, BF16, &[rows, width]);
        }
        add(attention_out, BF16, &[width, ENCODER_QUERIES]);
        add("ffn_down", BF16, &[width, mlp]);
        add("attn_norm", F32, &[width]);
        add("ffn_norm", F32, &[width]);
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

    /// `pool` makes so many values of a type.
    fn generate(self, part: Part, mut pool: impl FnMut(DType, usize) -> Vec<u8>) -> Stored {
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let mut rng = fastrand::Rng::with_seed(0);
        let mut pools = std::collections::HashMap::new();
        let mut tensors = Vec::new();
        for (name, shape, dtype) in &self.0 {
            let pool = pools.entry(dtype).or_insert_with(|| {
                let largest = self.0.iter().filter(|other| other.2 == *dtype).map(|other| count(&other.1)).max();
                Bytes::new(pool(*dtype, largest.unwrap_or(0).next_multiple_of(POOL_PERIOD) + POOL_PERIOD))
            });
            let size = dtype.bytes(count(shape));
            let start = dtype.bytes(256) * rng.usize(..(pool.len() - size) / dtype.bytes(256));
            tensors.push((name.clone(), shape.clone(), *dtype, pool.slice(start..start + size)));
        }
        let file = Checkpoint::in_memory(format!("synthetic {}", part.name()).as_ref(), tensors);
        Stored { file, config: Config::default() }
    }
}
