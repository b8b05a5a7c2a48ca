//! What Black Forest Labs, diffusers, DiffSynth and Nunchaku call a transformer's layers.

pub struct Names {
    pub image_in: &'static str,
    /// The references' input layer, in a model whose streams have their own blocks.
    pub reference_in: &'static str,
    pub text_in: &'static str,
    pub time_in: &'static str,
    pub next_time_in: &'static str,
    pub guidance_in: &'static str,
    pub vector_in: &'static str,
    pub embedder_layers: [&'static str; 2],
    pub last_modulation: &'static str,
    /// Which half of the last modulation is the shift. No shape tells, and a mistake only makes the picture wrong.
    pub last_shift_half: usize,
    pub image_out: &'static str,
    /// For each kind of block: the prefix of its numbered blocks, and the names within each of its sets of weights.
    pub blocks: &'static [(&'static str, &'static [BlockNames])],
}

#[derive(Clone, Copy)]
pub struct BlockNames {
    pub modulation: &'static str,
    /// The whole name of each stream's modulation, in a model whose blocks share them. The last serves any others.
    pub shared_modulations: &'static [&'static str],
    /// The matrices that give Q, K, V and the MLP's input: one for all, one for QKV and one for the MLP, or four.
    pub inputs: &'static [&'static str],
    pub norms: [&'static str; 2],
    /// Attention's output and then the MLP's, or one matrix for both.
    pub outputs: &'static [&'static str],
    /// The names that only adapters and some converted files give to the fused QKV, and to attention's output.
    pub other_qkv: &'static [&'static str],
    pub other_attention_out: &'static [&'static str],
}

impl BlockNames {
    /// Returns the whole name of the modulation of one of its streams in `block`.
    pub fn modulation_of(&self, is_shared: bool, block: &str, stream: usize) -> String {
        let shared = self.shared_modulations[stream.min(self.shared_modulations.len() - 1)];
        if is_shared { shared.into() } else { format!("{block}.{}", self.modulation) }
    }
}

pub const BFL: Names = Names {
    image_in: "img_in",
    reference_in: "emb_in.image_cond",
    text_in: "txt_in",
    time_in: "time_in",
    next_time_in: "ref_time_in",
    guidance_in: "guidance_in",
    vector_in: "vector_in",
    embedder_layers: ["in_layer", "out_layer"],
    last_modulation: "final_layer.adaLN_modulation.1",
    last_shift_half: 0,
    image_out: "final_layer.linear",
    blocks: &[("double_blocks", &[BFL_TEXT, BFL_IMAGE]), ("single_blocks", &[BFL_SINGLE])],
};

const BFL_TEXT: BlockNames = BlockNames {
    modulation: "txt_mod.lin",
    shared_modulations: &["double_stream_modulation_txt.lin"],
    inputs: &["txt_attn.qkv", "txt_mlp.0"],
    norms: ["txt_attn.norm.query_norm", "txt_attn.norm.key_norm"],
    outputs: &["txt_attn.proj", "txt_mlp.2"],
    other_qkv: &["qkv_lora2"],
    other_attention_out: &["proj_lora2"],
};

const BFL_IMAGE: BlockNames = BlockNames {
    modulation: "img_mod.lin",
    shared_modulations: &["double_stream_modulation_img.lin"],
    inputs: &["img_attn.qkv", "img_mlp.0"],
    norms: ["img_attn.norm.query_norm", "img_attn.norm.key_norm"],
    outputs: &["img_attn.proj", "img_mlp.2"],
    other_qkv: &["qkv_lora1"],
    other_attention_out: &["proj_lora1"],
};

const BFL_SINGLE: BlockNames = BlockNames {
    modulation: "modulation.lin",
    shared_modulations: &["single_stream_modulation.lin"],
    inputs: &["linear1"],
    norms: ["norm.query_norm", "norm.key_norm"],
    outputs: &["linear2"],
    other_qkv: &["qkv"],
    other_attention_out: &["proj"],
};

pub const DIFFUSERS_1: Names = Names {
    image_in: "x_embedder",
    reference_in: "x_embedders.image_cond",
    text_in: "context_embedder",
    next_time_in: "target_timestep_embedder",
    time_in: "time_text_embed.timestep_embedder",
    guidance_in: "time_text_embed.guidance_embedder",
    vector_in: "time_text_embed.text_embedder",
    embedder_layers: ["linear_1", "linear_2"],
    last_modulation: "norm_out.linear",
    last_shift_half: 1,
    image_out: "proj_out",
    blocks: &[("transformer_blocks", &[TEXT_1, IMAGE_1]), ("single_transformer_blocks", &[SINGLE_1])],
};

const TEXT_1: BlockNames = BlockNames {
    modulation: "norm1_context.linear",
    shared_modulations: &["double_stream_modulation_txt.linear"],
    inputs: &["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "ff_context.net.0.proj"],
    norms: ["attn.norm_added_q", "attn.norm_added_k"],
    outputs: &["attn.to_add_out", "ff_context.net.2"],
    other_qkv: &["attn.to_added_qkv"],
    other_attention_out: &[],
};

const IMAGE_1: BlockNames = BlockNames {
    modulation: "norm1.linear",
    shared_modulations: &["double_stream_modulation_img.linear"],
    inputs: &["attn.to_q", "attn.to_k", "attn.to_v", "ff.net.0.proj"],
    norms: ["attn.norm_q", "attn.norm_k"],
    outputs: &["attn.to_out.0", "ff.net.2"],
    other_qkv: &["attn.to_qkv"],
    other_attention_out: &["attn.to_out"],
};

const SINGLE_1: BlockNames = BlockNames {
    modulation: "norm.linear",
    shared_modulations: &["single_stream_modulation.linear"],
    inputs: &["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
    outputs: &["proj_out"],
    other_attention_out: &[],
    ..IMAGE_1
};

pub const DIFFUSERS_2: Names = Names {
    time_in: "time_guidance_embed.timestep_embedder",
    guidance_in: "time_guidance_embed.guidance_embedder",
    blocks: &[("transformer_blocks", &[TEXT_2, IMAGE_2]), ("single_transformer_blocks", &[SINGLE_2])],
    ..DIFFUSERS_1
};

const TEXT_2: BlockNames = BlockNames {
    inputs: &["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "ff_context.linear_in"],
    outputs: &["attn.to_add_out", "ff_context.linear_out"],
    ..TEXT_1
};

const IMAGE_2: BlockNames = BlockNames {
    inputs: &["attn.to_q", "attn.to_k", "attn.to_v", "ff.linear_in"],
    outputs: &["attn.to_out.0", "ff.linear_out"],
    ..IMAGE_1
};

const SINGLE_2: BlockNames = BlockNames {
    inputs: &["attn.to_qkv_mlp_proj"],
    outputs: &["attn.to_out"],
    other_qkv: &["qkv"],
    other_attention_out: &["proj"],
    ..SINGLE_1
};

pub const BFL_3: Names = Names {
    image_in: "emb_in.image",
    last_modulation: "final_layer.image.adaLN_modulation.1",
    image_out: "final_layer.image.linear",
    blocks: &[
        (
            "content_mode_blocks.image",
            &[BlockNames { shared_modulations: &["early_stream_modulations.image.lin"], ..BFL_JOINT }],
        ),
        ("txt_mode_blocks", &[BlockNames { shared_modulations: &["early_stream_modulations.txt.lin"], ..BFL_JOINT }]),
        (
            "content_mode_blocks.image_cond",
            &[BlockNames { shared_modulations: &["early_stream_modulations.image_cond.lin"], ..BFL_JOINT }],
        ),
        ("single_blocks", &[BFL_JOINT]),
    ],
    ..BFL
};

const BFL_JOINT: BlockNames = BlockNames {
    shared_modulations: &[
        "single_stream_modulations.txt.lin",
        "single_stream_modulations.image.lin",
        "single_stream_modulations.image_cond.lin",
    ],
    inputs: &["q_proj", "k_proj", "v_proj", "mlp_in"],
    outputs: &["attn_out", "mlp_out"],
    other_attention_out: &[],
    ..BFL_SINGLE
};

pub const DIFFUSERS_3: Names = Names {
    image_in: "x_embedders.image",
    time_in: "timestep_embedder",
    blocks: &[
        (
            "mode_blocks.image",
            &[BlockNames { shared_modulations: &["early_stream_modulations.image.linear"], ..JOINT_3 }],
        ),
        ("txt_mode_blocks", &[BlockNames { shared_modulations: &["early_stream_modulations.txt.linear"], ..JOINT_3 }]),
        (
            "mode_blocks.image_cond",
            &[BlockNames { shared_modulations: &["early_stream_modulations.image_cond.linear"], ..JOINT_3 }],
        ),
        ("single_transformer_blocks", &[JOINT_3]),
    ],
    ..DIFFUSERS_1
};

const JOINT_3: BlockNames = BlockNames {
    shared_modulations: &[
        "single_stream_modulations.txt.linear",
        "single_stream_modulations.image.linear",
        "single_stream_modulations.image_cond.linear",
    ],
    ..IMAGE_2
};

pub const DIFFSYNTH: Names = Names {
    time_in: "time_embedder.timestep_embedder",
    guidance_in: "guidance_embedder.timestep_embedder",
    vector_in: "pooled_text_embedder",
    embedder_layers: ["0", "2"],
    last_modulation: "final_norm_out.linear",
    last_shift_half: 0,
    image_out: "final_proj_out",
    blocks: &[("blocks", &[DIFFSYNTH_TEXT, DIFFSYNTH_IMAGE]), ("single_blocks", &[DIFFSYNTH_SINGLE])],
    ..DIFFUSERS_1
};

const DIFFSYNTH_TEXT: BlockNames = BlockNames {
    modulation: "norm1_b.linear",
    inputs: &["attn.b_to_qkv", "ff_b.0"],
    norms: ["attn.norm_q_b", "attn.norm_k_b"],
    outputs: &["attn.b_to_out", "ff_b.2"],
    ..BFL_TEXT
};

const DIFFSYNTH_IMAGE: BlockNames = BlockNames {
    modulation: "norm1_a.linear",
    inputs: &["attn.a_to_qkv", "ff_a.0"],
    norms: ["attn.norm_q_a", "attn.norm_k_a"],
    outputs: &["attn.a_to_out", "ff_a.2"],
    ..BFL_IMAGE
};

const DIFFSYNTH_SINGLE: BlockNames = BlockNames {
    inputs: &["to_qkv_mlp"],
    norms: ["norm_q_a", "norm_k_a"],
    modulation: "norm.linear",
    outputs: &["proj_out"],
    ..BFL_SINGLE
};

pub const NUNCHAKU: Names = Names {
    blocks: &[
        ("transformer_blocks", &[NUNCHAKU_TEXT, NUNCHAKU_IMAGE]),
        ("single_transformer_blocks", &[NUNCHAKU_SINGLE]),
    ],
    ..DIFFUSERS_1
};

const NUNCHAKU_TEXT: BlockNames = BlockNames {
    inputs: &["qkv_proj_context", "mlp_context_fc1"],
    norms: ["norm_added_q", "norm_added_k"],
    outputs: &["out_proj_context", "mlp_context_fc2"],
    ..TEXT_1
};

const NUNCHAKU_IMAGE: BlockNames = BlockNames {
    inputs: &["qkv_proj", "mlp_fc1"],
    norms: ["norm_q", "norm_k"],
    outputs: &["out_proj", "mlp_fc2"],
    ..IMAGE_1
};

const NUNCHAKU_SINGLE: BlockNames =
    BlockNames { modulation: "norm.linear", other_attention_out: &[], ..NUNCHAKU_IMAGE };
