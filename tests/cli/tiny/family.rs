//! FLUX.1's editing models and add-ons, in a models directory of their own, so that the other's list of tags stays short.

use super::HEAD_SIZE;
use super::files::Files;
use super::flux1::transformer::Transformer;
use super::flux1::{DEV, t5};
use super::tensor::{Checkpoint, Drawer};

pub const MODELS: &str = "family";
pub const CONTROL_LORA: &str = "family/loras/flux1-canny-dev-lora.safetensors";

const WIDTH: usize = DEV.heads * HEAD_SIZE;
const LATENT_CHANNELS: usize = 64;
const SIGLIP_WIDTH: usize = 128;

pub(super) fn write(files: &mut Files) {
    for folder in ["shared/flux", "flux-dev-bf16", "flux-dev-q8"] {
        files.copy(&format!("models/{folder}"), &format!("{MODELS}/{folder}"));
    }
    let networks = [
        ("flux-kontext-bf16/flux1-kontext-dev", DEV.bfl()),
        ("flux-fill-bf16/flux1-fill-dev", with_inputs(384)),
        ("flux-canny-bf16/flux1-canny-dev", with_inputs(128)),
        ("flux-depth-bf16/flux1-depth-dev", with_inputs(128)),
        // Its one double block serves both of dev's.
        ("flux-controlnet-union/diffusion_pytorch_model", controlnet([1, 2], Some(10))),
        // As in the published one, its last block is unused.
        ("flux-controlnet-pro2/diffusion_pytorch_model", controlnet([3, 0], None)),
        ("shared/flux-redux/flux1-redux-dev", redux()),
        ("shared/flux-redux/sigclip_vision_patch14_384", siglip()),
    ];
    for (stem, checkpoint) in networks {
        files.network(&format!("{MODELS}/{stem}"), &checkpoint);
    }
    files.network(CONTROL_LORA.trim_end_matches(".safetensors"), &control_lora());
}

/// Dev, with so many channels in its input.
fn with_inputs(channels: usize) -> Checkpoint {
    let mut draw = Drawer(DEV.bfl());
    draw.weight("img_in", &[WIDTH, channels], 1.0);
    draw.0
}

/// As Black Forest Labs': a product and a bias for every linear layer, a wider input, and whole norms.
fn control_lora() -> Checkpoint {
    const RANK: usize = 4;
    let mut draw = Drawer::default();
    for (name, tensor) in DEV.bfl() {
        if let (Some(layer), &[rows, cols]) = (name.strip_suffix(".weight"), &tensor.shape[..]) {
            let (cols, gain) = match layer {
                "img_in" => (2 * cols, 0.75),
                // A change there would bring the time's fast sinusoids back.
                "time_in.in_layer" | "guidance_in.in_layer" => (cols, 0.0),
                _ => (cols, 0.25),
            };
            draw.weight(&format!("{layer}.lora_A"), &[RANK, cols], 1.0);
            draw.dense(&format!("{layer}.lora_B"), &[rows, RANK], gain);
        } else if name.ends_with("_norm.scale") {
            draw.gains(name, HEAD_SIZE, 1.25);
        }
    }
    draw.0
}

/// In InstantX's layout.
fn controlnet([double_blocks, single_blocks]: [usize; 2], modes: Option<usize>) -> Checkpoint {
    let mut draw = Drawer(Transformer { double_blocks, single_blocks, ..DEV }.diffusers());
    draw.0.retain(|name, _| !name.starts_with("norm_out.") && !name.starts_with("proj_out."));
    // These differ from dev's, so that using one for the other shows.
    draw.weight("x_embedder", &[WIDTH, LATENT_CHANNELS], 0.75);
    draw.weight("context_embedder", &[WIDTH, t5::WIDTH], 1.0);
    draw.weight("time_text_embed.timestep_embedder.linear_2", &[WIDTH, WIDTH], 1.0);
    draw.dense("controlnet_x_embedder", &[WIDTH, LATENT_CHANNELS], 1.5);
    for (outputs, count) in [("controlnet_blocks", double_blocks), ("controlnet_single_blocks", single_blocks)] {
        (0..count).for_each(|block| draw.dense(&format!("{outputs}.{block}"), &[WIDTH, WIDTH], 0.5));
    }
    if let Some(modes) = modes {
        draw.normal("controlnet_mode_embedder.weight".into(), &[modes, WIDTH], 0.0, 1.0);
    }
    draw.0
}

fn redux() -> Checkpoint {
    let mut draw = Drawer::default();
    draw.dense("redux_up", &[3 * t5::WIDTH, SIGLIP_WIDTH], 1.5);
    draw.dense("redux_down", &[t5::WIDTH, 3 * t5::WIDTH], 1.5);
    draw.0
}

/// One layer, with the published 16 heads and 27x27 patches of 14 pixels.
fn siglip() -> Checkpoint {
    const LAYER: &str = "vision_model.encoder.layers.0";
    let (mut draw, width, mlp) = (Drawer::default(), SIGLIP_WIDTH, 96);
    draw.dense("vision_model.embeddings.patch_embedding", &[width, 3, 14, 14], 1.5);
    draw.normal("vision_model.embeddings.position_embedding.weight".into(), &[27 * 27, width], 0.0, 0.5);
    for norm in [&format!("{LAYER}.layer_norm1"), &format!("{LAYER}.layer_norm2"), "vision_model.post_layernorm"] {
        draw.norm(norm, width);
    }
    for projection in ["q", "k", "v", "out"] {
        draw.dense(&format!("{LAYER}.self_attn.{projection}_proj"), &[width, width], 1.5);
    }
    draw.dense(&format!("{LAYER}.mlp.fc1"), &[mlp, width], 1.0);
    draw.dense(&format!("{LAYER}.mlp.fc2"), &[width, mlp], 1.0);
    draw.0
}
