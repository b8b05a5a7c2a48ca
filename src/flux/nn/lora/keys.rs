//! What a tensor's name says: which layer it is for, and what part it plays there.
//!
//! kohya's trainers turn the dots of a layer's name into underscores, which no rule can undo. So every name is compared
//! in that form, against the model's own list.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Down,
    Up,
    /// The bias that PEFT can give `up`.
    UpBias,
    Alpha,
    /// DoRA's magnitudes.
    Magnitude,
    Difference,
    BiasDifference,
    /// A whole gain of the queries' or the keys' norm, which a control adapter has in place of the model's.
    Gain,
    /// LoKr's first or second factor, whole.
    Kron(usize),
    /// The left or right half of such a factor.
    KronHalf(usize, usize),
    /// The left or right half of LoHa's first or second product.
    Hadamard(usize, usize),
}

/// The endings of keys, each before any that it ends with. An adapter's name and `.weight` may follow one.
const SUFFIXES: [(&str, Role); 28] = {
    use Role::*;
    [
        (".lora_A", Down),
        (".lora_B", Up),
        (".lora_down", Down),
        (".lora_up", Up),
        (".lora.down", Down),
        (".lora.up", Up),
        (".lora_linear_layer.down", Down),
        (".lora_linear_layer.up", Up),
        ("_lora.down", Down),
        ("_lora.up", Up),
        (".down", Down),
        (".up", Up),
        (".alpha", Alpha),
        (".dora_scale", Magnitude),
        (".lora_magnitude_vector", Magnitude),
        (".magnitude", Magnitude),
        (".diff", Difference),
        (".diff_b", BiasDifference),
        (".lokr_w1", Kron(0)),
        (".lokr_w2", Kron(1)),
        (".lokr_w1_a", KronHalf(0, 0)),
        (".lokr_w1_b", KronHalf(0, 1)),
        (".lokr_w2_a", KronHalf(1, 0)),
        (".lokr_w2_b", KronHalf(1, 1)),
        (".hada_w1_a", Hadamard(0, 0)),
        (".hada_w1_b", Hadamard(0, 1)),
        (".hada_w2_a", Hadamard(1, 0)),
        (".hada_w2_b", Hadamard(1, 1)),
    ]
};

const HEAD_NORMS: [&str; 6] = [".query_norm", ".key_norm", ".norm_q", ".norm_k", ".norm_added_q", ".norm_added_k"];

/// The prefixes that trainers put before a layer's name. Several may come one after another.
const PREFIXES: [&str; 24] = [
    "pipe_dit_",
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
    "base_model_",
    "diffusion_model_",
    "transformer_",
    "unet_",
    "lora_te_",
    "lora_te1_",
    "lora_te2_",
    "lora_te3_",
    "text_encoders_",
    "text_encoder_2_",
    "text_encoder_",
    "clip_l_",
    "t5xxl_",
    "qwen3_4b_",
    "qwen3_8b_",
    "qwen3vl_4b_",
    "mistral3_24b_",
    "language_model_",
    "text_model_",
    "model_",
];

/// Returns the layer, as it is spelt, and the role.
pub fn split(key: &str) -> Option<(&str, Role)> {
    let norm = key.strip_suffix(".scale").or(key.strip_suffix(".weight"));
    if let Some(norm) = norm.filter(|norm| HEAD_NORMS.iter().any(|name| norm.ends_with(name))) {
        return Some((norm, Role::Gain));
    }
    let (stem, is_bias) =
        key.strip_suffix(".bias").map_or((key.strip_suffix(".weight").unwrap_or(key), false), |s| (s, true));
    let ending = |stem: &str| SUFFIXES.into_iter().find(|(suffix, _)| stem.ends_with(suffix));
    let (stem, (suffix, role)) = match ending(stem) {
        Some(found) => (stem, found),
        None => {
            let (stem, _) = stem.rsplit_once('.')?;
            (stem, ending(stem).filter(|(suffix, _)| suffix.starts_with(".lo"))?)
        }
    };
    let role = if is_bias { (role == Role::Up).then_some(Role::UpBias)? } else { role };
    Some((&stem[..stem.len() - suffix.len()], role))
}

pub fn underscored(name: &str) -> String {
    name.replace('.', "_")
}

/// Returns the names that a layer may have in the model's list, the likeliest first.
pub fn spellings(layer: &str) -> Vec<String> {
    // XLabs and old diffusers put adapters in a processor, and a norm's change may be named after its tensor.
    let layer = [".scale", ".weight"].iter().find_map(|end| layer.strip_suffix(end)).unwrap_or(layer);
    let name = underscored(layer).replace("_processor_", "_");
    let name = name.trim_end_matches('_').to_owned();
    let shorter = |name: &String| PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).map(str::to_owned);
    std::iter::successors(Some(name), shorter).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_dialects_key_gives_its_role_and_leads_to_the_bare_layer() {
        for (key, role, layer) in [
            ("transformer.transformer_blocks.0.attn.to_k.lora_A.weight", Role::Down, "transformer_blocks_0_attn_to_k"),
            ("transformer_blocks.0.attn.to_q.lora_B.default.weight", Role::Up, "transformer_blocks_0_attn_to_q"),
            ("base_model.model.proj_out.lora_B.bias", Role::UpBias, "proj_out"),
            ("lora_unet_double_blocks_0_img_attn_qkv.alpha", Role::Alpha, "double_blocks_0_img_attn_qkv"),
            ("double_blocks.0.processor.proj_lora1.down.weight", Role::Down, "double_blocks_0_proj_lora1"),
            ("single_blocks.3.processor.qkv_lora.up.weight", Role::Up, "single_blocks_3_qkv"),
            ("diffusion_model.single_blocks.2.linear1.lokr_w2_b", Role::KronHalf(1, 1), "single_blocks_2_linear1"),
            ("lora_te1_text_model_encoder_layers_0_mlp_fc1.dora_scale", Role::Magnitude, "encoder_layers_0_mlp_fc1"),
            (
                "text_encoders.t5xxl.transformer.encoder.final_layer_norm.diff",
                Role::Difference,
                "encoder_final_layer_norm",
            ),
            (
                "text_encoder.model.layers.1.mlp.up_proj.lora_magnitude_vector.x.weight",
                Role::Magnitude,
                "layers_1_mlp_up_proj",
            ),
        ] {
            let (spelt, found) = split(key).unwrap();
            assert!(
                found == role && spellings(spelt).contains(&layer.into()),
                "{key}: {found:?} {:?}",
                spellings(spelt)
            );
        }
        for key in ["img_in.weight", "a.oft_blocks", "a.lora_A.bias", "a.lora_mid.weight", "decoder.up.0.weight", ""] {
            assert_eq!(split(key), None, "{key}");
        }
    }
}
