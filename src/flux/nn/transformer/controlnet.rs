//! A ControlNet in InstantX's layout: a short backbone that reads a picture beside the latent. Each of its blocks gives
//! a residual, which is added to the image's rows after some blocks of the transformer.

use super::backbone::Backbone;
use super::pass::{Pass, Positions, Prompts, References};
use super::{StepInput, Transformer, TransformerSpec};
use crate::Result;
use crate::flux::nn::Pretrained;
use crate::flux::nn::encoder::TextEmbeddings;
use crate::flux::nn::linear::LinearLayer;
use crate::graph::Graph;
use crate::tensor::op::{Activation, AddScaled, Convert};
use crate::tensor::{DType, HostTensor, View};

const CONTROL_IN: &str = "controlnet_x_embedder";
const MODES: &str = "controlnet_mode_embedder";
/// For each kind of block, the prefix of the layers that give its residuals.
const OUTPUTS: [&str; 2] = ["controlnet_blocks", "controlnet_single_blocks"];

pub struct ControlNet {
    backbone: Backbone,
    control_in: LinearLayer,
    /// A Union model's token for each mode.
    modes: Option<HostTensor>,
    /// The layer that gives each block's residual.
    outputs: Vec<LinearLayer>,
}

/// All of one control picture's work that does not depend on the latent.
pub struct ControlContext {
    text: View,
    positions: Positions,
    rope: View,
    /// The projection of the picture.
    picture: View,
    /// The control's scale, in every column.
    scale: View,
}

/// The sums of one ControlNet's residuals over all its pictures.
pub struct Residuals {
    /// Each sum that is used, with the index of the ControlNet's block that gives it.
    sums: Vec<(usize, View)>,
    /// The index of each of the transformer's blocks that takes one, and the sum that it takes.
    pub by_block: Vec<(usize, View)>,
}

impl ControlNet {
    pub fn load(stored: &Pretrained, spec: &'static TransformerSpec) -> Result<Self> {
        let (Pretrained { file, config }, names) = (stored, spec.names_in(&stored.file));
        file.require_all_shards()?;
        let (width, channels) = file.dimensions(&format!("{}.weight", names.image_in))?;
        let inputs = file.dimensions(&format!("{CONTROL_IN}.weight"))?.1;
        if inputs != channels {
            let cause =
                format!("reads {inputs} channels of its picture and not {channels}, as one for inpainting does");
            return Err(file.error(cause).and("That is not supported. Inpaint with flux-fill"));
        }
        let count = |kind: usize| {
            let found = file.count(names.blocks[kind].0).max(file.count(OUTPUTS[kind]));
            config.confirm(spec.blocks[kind].count_key, found).map(|()| found)
        };
        let backbone = Backbone::load(stored, spec, width, None, count)?;
        let linear = |name: &str, cols| LinearLayer::read(file, name, [width, cols], true);
        let outputs = backbone.blocks.iter().map(|it| linear(&format!("{}.{}", OUTPUTS[it.kind], it.number), width));
        let has_modes = file.has_prefix(MODES) || config.get::<usize>("num_mode")?.is_some();
        let modes = has_modes.then(|| file.weight(MODES, &[file.dimensions(&format!("{MODES}.weight"))?.0, width]));
        let (outputs, modes) = (outputs.collect::<Result<_>>()?, modes.transpose()?);
        Ok(Self { control_in: linear(CONTROL_IN, channels)?, modes, outputs, backbone })
    }

    /// Returns how many modes it has. Only a Union model has any.
    pub fn modes(&self) -> usize {
        self.modes.as_ref().map_or(0, |modes| modes.rows)
    }

    /// Returns the sizes that it must share with a transformer: the name of each, its own, and the transformer's.
    pub fn shared_sizes(&self, transformer: &Transformer) -> [(&'static str, usize, usize); 4] {
        let Backbone { image_in, text_in, modulator, .. } = &self.backbone;
        [
            ("residual stream", image_in.rows(), transformer.width()),
            ("latent", image_in.cols(), transformer.latent_channels()),
            ("text conditioning", text_in.cols(), transformer.text_width()),
            ("pooled text", modulator.pooled_width().unwrap_or(0), transformer.pooled_width().unwrap_or(0)),
        ]
    }

    /// Returns its modulations, with a row for each of `times`. All its pictures share them.
    pub fn modulations(&self, g: &mut Graph, text: TextEmbeddings, times: View, guidance: f32) -> View {
        self.backbone.modulator.table(g, times, guidance, text.pooled, false)
    }

    /// Computes the context of one control. `picture` is its FP32 tokens, and `positions` are the transformer's.
    pub fn prepare(
        &self,
        g: &mut Graph,
        text: TextEmbeddings,
        positions: &Positions,
        picture: View,
        mode: Option<usize>,
        scale: f32,
    ) -> ControlContext {
        // The mode's token comes before the text, at the position of the text's first.
        let mode = self.modes.as_ref().zip(mode).map(|(modes, mode)| modes.slice_rows(mode..mode + 1));
        let (first, prompt) = (usize::from(mode.is_some()), &positions.prompts[0]);
        let rows = g.activation(first + prompt.len(), self.backbone.width());
        if let Some(mode) = mode {
            let x = g.constant(mode.cast(DType::BF16));
            g.push(Convert { x, out: rows.row(0) });
        }
        self.backbone.text_in.apply_into(g, text.sequence, Activation::Identity, rows.slice_rows(first..rows.rows));

        let (prompts, image) = (vec![[&prompt[..first], prompt].concat()], positions.image[..picture.rows].into());
        let positions = Positions { prompts, image, drawn_tokens: picture.rows };
        let rounded = g.rounded_copy(picture);
        ControlContext {
            text: rows,
            rope: self.backbone.rope_table(g, &positions),
            positions,
            picture: self.control_in.apply(g, rounded, Activation::Identity),
            scale: g.table(rows.cols, vec![scale; rows.cols]),
        }
    }

    /// Adds residuals of zero for an image of so many `tokens`. Those of each kind of block are spread evenly over the
    /// transformer's blocks of that kind, as in diffusers, which may leave the last ones unused.
    pub fn new_residuals(&self, g: &mut Graph, transformer: &Transformer, tokens: usize) -> Residuals {
        let (main, width) = (&transformer.backbone, self.backbone.width());
        let zeros = g.table(width, vec![0.0; width]).repeated(tokens);
        let mut residuals = Residuals { sums: vec![], by_block: vec![] };
        for (index, own) in self.backbone.blocks.iter().enumerate() {
            let interval = main.count(own.kind).div_ceil(self.backbone.count(own.kind));
            let served =
                (0..).zip(&main.blocks).filter(|(_, it)| (it.kind, it.number / interval) == (own.kind, own.number));
            let served = Vec::from_iter(served.map(|(index, _)| index));
            if !served.is_empty() {
                let sum = g.rounded_copy(zeros);
                residuals.sums.push((index, sum));
                residuals.by_block.extend(served.into_iter().map(|block| (block, sum)));
            }
        }
        residuals
    }

    /// Adds one control's residuals to the sums. `modulations` is the step's row of its own.
    pub fn forward(
        &self,
        g: &mut Graph,
        input: StepInput,
        context: &ControlContext,
        modulations: View,
        to: &Residuals,
    ) {
        let ControlContext { text, ref positions, rope, picture, scale } = *context;
        let pass =
            Pass::new(g, self.backbone.layout(), positions, Prompts::Positive, References::Joint, rope, modulations);
        let pass = Pass { has_int8_attention: input.has_int8_attention, ..pass };
        let (latent, x) = (g.rounded_copy(input.latent.slice_rows(0..picture.rows)), pass.drawn[0]);
        g.push(Convert { x: text, out: pass.x.slice_rows(0..text.rows) });
        self.backbone.image_in.apply_into(g, latent, Activation::Identity, x);
        g.push(AddScaled { x, y: picture, factor: 1.0, out: x });

        let mut done = 0;
        for &(block, sum) in &to.sums {
            (done..=block).for_each(|index| self.backbone.run_block(g, &pass, index, input.precision));
            self.outputs[block].add_to(g, x, Some(scale), sum);
            done = block + 1;
        }
    }
}
