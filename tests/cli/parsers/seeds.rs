//! Inputs that each of the subjects accepts.

use base64::Engine;
use fluxcore::flux::models::catalogue::Tag;
use fluxcore::flux::models::{Part, synthetic};
use fluxcore::io::Checkpoint;
use image::RgbImage;
use serde_json::json;

use crate::support::drawing;
use crate::tiny;
use crate::tiny::containers::{Field, gguf, safetensors_with};
use crate::tiny::low_bit::{Codes, Scheme};
use crate::tiny::tensor::{self, Format, Tensor};

pub fn containers() -> Vec<Vec<u8>> {
    let zeros = |format, shape: &[usize], bytes| Tensor { format, shape: shape.into(), bytes: vec![0; bytes] };
    let packed = tensor::Checkpoint::from([
        ("a.weight".into(), zeros(Format::Q8_0, &[2, 32], 68)),
        ("b.weight".into(), zeros(Format::Q4_K, &[1, 256], 144)),
        ("b.bias".into(), zeros(Format::F32, &[3], 12)),
    ]);
    let metadata = [
        ("general.alignment", Field::Count(32)),
        ("general.architecture", Field::Text("flux")),
        ("flux.epsilon", Field::Float(1e-6)),
        ("tokenizer.ggml.tokens", Field::Texts(vec!["word".into(); 9])),
        ("comfy.gguf.orig_shape.b.weight", Field::Shape(vec![4, 64])),
    ];
    let lora = tensor::Checkpoint::from([
        ("transformer.proj_out.lora_A.weight".into(), zeros(Format::BF16, &[2, 8], 32)),
        ("transformer.proj_out.lora_B.weight".into(), zeros(Format::F8_E4M3, &[8, 2], 16)),
        ("other.alpha".into(), zeros(Format::I64, &[], 8)),
    ]);
    let peft =
        json!({"lora_alpha": 4, "use_rslora": true, "transformer.alpha_pattern": {"^proj_out": 1, "p.*(?=t)t": 2}});
    vec![gguf(&packed, &metadata), safetensors_with(&lora, json!({"lora_adapter_metadata": peft.to_string()}))]
}

pub fn networks() -> Vec<Vec<u8>> {
    let files = [
        "klein-4b/transformer",
        "klein-4b/text_encoder",
        "schnell/transformer",
        "files/fp8-blocks.safetensors",
        "files/mistral.gguf",
        "models/flux2-klein-q8",
        "models/flux-schnell-q4",
        "models/shared/flux/clip_l.safetensors",
        "models/shared/flux/t5xxl_fp16.safetensors",
        "models/shared/t5-gguf",
    ];
    let mut listings = Vec::from_iter(files.map(|file| listing(&Checkpoint::open(&tiny::path(file)).unwrap())));
    // The tiny ones have too few channels to do without their config.
    for tag in ["flux-dev", "flux2-klein"].map(|tag| Tag::parse(tag).unwrap()) {
        listings.push(listing(&synthetic::shapes_only(tag, Part::Vae).file));
    }
    listings
}

fn listing(file: &Checkpoint) -> Vec<u8> {
    let lines = file.listing().filter_map(|(name, shape, dtype)| {
        Some(format!("{name} {:?}{}\n", dtype.ok()?, String::from_iter(shape.iter().map(|size| format!(" {size}")))))
    });
    format!("1 = 1\n{}", String::from_iter(lines)).into()
}

pub fn low_bit_layers() -> Vec<Vec<u8>> {
    use Scheme::*;
    let scaled = [SmoothedNvfp4, DynamicNvfp4, ModelOpt, Mxfp8, Int8, ConvRot(64), W4a4(16)];
    let others = [Nf4(64), NestedFp4(64), Nunchaku(Codes::Int4), Lite(Codes::Fp4), Awq];
    let line = |(leaf, Tensor { format, shape, bytes }): (&str, Tensor)| match leaf {
        _ if leaf == "comfy_quant" || leaf.contains("quant_state") => {
            format!("{leaf} {}\n", str::from_utf8(&bytes).unwrap())
        }
        _ => format!("{leaf} {format:?}{}\n", String::from_iter(shape.iter().map(|size| format!(" {size}")))),
    };
    let lines =
        |scheme: Scheme| String::from_iter(scheme.draw("layer", [128, 256], 0.02).tensors.into_iter().map(line));
    scaled.into_iter().chain(others).map(|scheme| format!("1 = 1\n{}", lines(scheme)).into()).collect()
}

pub fn adapters() -> Vec<Vec<u8>> {
    let layer = |name: &str, tensors: &[&str]| String::from_iter(tensors.iter().map(|rest| format!("{name}.{rest}\n")));
    let layers = [
        layer("transformer.transformer_blocks.0.attn.to_k", &["lora_A.weight BF16 4 3072", "lora_B.weight F32 3072 4"]),
        layer(
            "lora_unet_double_blocks_1_img_attn_qkv",
            &["lora_down.weight F16 9 3072", "lora_up.weight F16 9216 9", "alpha F32", "dora_scale F32 9216 1"],
        ),
        layer("double_blocks.0.processor.proj_lora1", &["down.weight BF16 1 3072", "up.weight BF16 3072 1"]),
        layer(
            "diffusion_model.single_blocks.2.linear1",
            &["lokr_w1 BF16 9 3", "lokr_w2_a BF16 3072 5", "lokr_w2_b BF16 5 1024"],
        ),
        layer(
            "lycoris_single_transformer_blocks_3_proj_mlp",
            &["hada_w1_a F16 12288 2", "hada_w1_b F16 2 3072", "hada_w2_a F16 12288 3", "hada_w2_b F16 3 3072"],
        ),
        layer("final_layer.adaLN_modulation.1", &["diff BF16 6144 3072", "diff_b BF16 6144"]),
        layer("single_blocks.0.norm.key_norm", &["diff F32 128"]),
        layer(
            "base_model.model.proj_out",
            &["lora_A.weight F32 2 3072", "lora_B.weight F32 64 2", "lora_B.bias F32 64"],
        ),
    ];
    layers.map(|layer| format!("1 = 1\n{layer}").into()).into()
}

pub fn job_files() -> Vec<Vec<u8>> {
    let jobs = concat!(
        r#"{"prompt": "a red ring", "seed": 5, "batch_size": 2, "name": "pair.jpg", "width": 32, "guidance": 1.5}"#,
        "\r\n",
        r#"{"prompt": "caf\u00e9", "model": "demo", "steps": 2, "precision": "int8", "loras": [], "step_cache": 0.1}"#,
    );
    let table = "Ideas;\n\nPrompt;Seed;Guidance;Name\n\"a \"\"red\"\"\nring\";1.234;0,5;one\n;;;\na cross;7\n";
    let wide = "\u{feff}a café\r\na ring\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    vec![jobs.into(), "a red ring\n\na café\\n\na red ring".into(), table.into(), wide]
}

pub fn requests() -> Vec<Vec<u8>> {
    let png = drawing::png(RgbImage::from_pixel(64, 64, image::Rgb([255; 3])));
    let picture = base64::prelude::BASE64_STANDARD.encode(&png);
    let posts = [
        ("/api/generate", json!({"prompt": "a ring", "width": 32, "height": 16, "steps": 2, "output_format": "png"})),
        ("/api/generate", json!({"prompt": "a ring", "source_image": picture, "mask_image": picture, "strength": 0.5})),
        ("/api/generate/stream", json!({"prompt": "a\\nring", "edit_images": [picture], "loras": [], "seed": 1})),
        ("/api/models/load", json!({"model": "demo"})),
        ("/v1/images/generations", json!({"prompt": "a ring", "n": 2, "size": "32x32", "response_format": "url"})),
    ];
    let part = |name: &str, value: &[u8]| {
        [format!("--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n").as_bytes(), value, b"\r\n"].concat()
    };
    let form = [
        b"POST /v1/images/edits\ncontent-type multipart/form-data; boundary=b\n\n".into(),
        part("prompt", b"a ring"),
        part("n", b"2"),
        part(r#""image[]"; filename="a.png""#, &png),
        b"--b--\r\n".into(),
    ];
    let others = ["GET /v1/models/demo\nhost localhost:7680\nx-request-id a\n\n", "DELETE /api/models/unload\n\n{}"];
    let posts = posts.into_iter().map(|(route, body)| format!("POST {route}\n\n{body}").into());
    posts.chain([form.concat()]).chain(others.map(Vec::from)).collect()
}
