//! Reads a transformer under any of its namings.

use std::collections::HashMap;

use super::backbone::{Backbone, Block, WeightSet};
use super::modulation::{Embedder, Modulator, Slot, Time};
use super::names::{BlockNames, Names};
use super::{BlockForm, Mlp, Stream, Transformer, TransformerSpec};
use crate::Result;
use crate::flux::nn::linear::LinearLayer;
use crate::flux::nn::lora::Targets;
use crate::flux::nn::rope::Rope;
use crate::flux::nn::timestep::EMBEDDING_SIZE;
use crate::flux::nn::{Config, Pretrained};
use crate::io::Checkpoint;
use crate::tensor::op::{HEAD_SIZE, MAX_NORM_COLS};

/// So few blocks short of the published count is a mistake in saving the file. More is a design.
const MOST_BLOCKS_LOST: usize = 2;

impl Transformer {
    /// Loads a transformer. `embedders` supplies the input layers and embedders that a file lacks. `published`
    /// counts each kind of block in the published model of this width, if there is one.
    pub fn load(
        stored: &Pretrained,
        spec: &'static TransformerSpec,
        width: usize,
        embedders: Option<&Checkpoint>,
        published: Option<&[usize]>,
    ) -> Result<Self> {
        let (file, names) = (&stored.file, spec.names_in(&stored.file));
        // A pruned model has fewer blocks, and no config to say so.
        let found: usize = names.blocks.iter().map(|(prefix, _)| file.count(prefix)).sum();
        let published = published.filter(|counts| found + MOST_BLOCKS_LOST >= counts.iter().sum());
        let count = |kind: usize| {
            stored.count(names.blocks[kind].0, spec.blocks[kind].count_key, published.map(|counts| counts[kind]))
        };
        let mut backbone = Backbone::load(stored, spec, width, embedders, count)?;

        let reader = Reader { file, spec, names, width };
        let last = reader.linear(names.last_modulation, 2 * width, width)?.halves();
        let shift_then_scale = [names.last_shift_half, 1 - names.last_shift_half].map(|half| Ok(last[half].clone()));
        Ok(Self {
            last_modulation: backbone.modulator.add(LinearLayer::stack(shift_then_scale)?, Time::Step, false),
            image_out: reader.linear(names.image_out, reader.dimensions_of(names.image_out)?.0, width)?,
            backbone,
            unadapted: Default::default(),
        })
    }
}

impl Backbone {
    /// Loads the input layers, and `count(kind)` blocks of each kind.
    pub fn load(
        Pretrained { file, config }: &Pretrained,
        spec: &'static TransformerSpec,
        width: usize,
        embedders: Option<&Checkpoint>,
        count: impl Fn(usize) -> Result<usize>,
    ) -> Result<Self> {
        let own = Reader { file, spec, names: spec.names_in(file), width };
        let (stem, names) =
            (embedders.map_or(own, |file| Reader { file, names: spec.names_in(file), ..own }), own.names);

        let (channels, text_width) = (stem.inputs_of(stem.names.image_in)?, own.inputs_of(names.text_in)?);
        let mlp = own.mlp_width()?;
        if !(width.is_multiple_of(HEAD_SIZE) && width <= MAX_NORM_COLS && channels.is_multiple_of(32)) {
            return Err(stem.file.error(format_args!(
                "tensor {}.weight has shape [{width}, {channels}], but should have whole heads of {HEAD_SIZE}, at most \
                 {MAX_NORM_COLS} rows, and a multiple of 32 columns",
                stem.names.image_in
            )));
        }
        if !(text_width.is_multiple_of(8) && mlp.is_multiple_of(8)) {
            let shape = format!("a text width of {text_width} and an MLP of {mlp}");
            return Err(file.error(format_args!("has a shape with {shape}, but both must be multiples of 8")));
        }

        config.confirm("attention_head_dim", HEAD_SIZE)?;
        config.confirm("patch_size", 1)?;
        for (key, needed) in [("guidance_embeds", spec.has_guidance), ("flow_map", spec.has_next_time)] {
            if config.get(key)? == Some(!needed) {
                return Err(config.error(key, format_args!("the weights beside it need {needed}")));
            }
        }

        let mut reader = BlockReader { reader: own, modulator: stem.modulator()?, slots: HashMap::new(), mlp };
        let mut blocks = Vec::new();
        for kind in 0..spec.blocks.len() {
            for number in 0..count(kind)? {
                blocks.push(reader.block(kind, number)?);
            }
        }
        let backbone = Self {
            spec,
            image_in: stem.linear(stem.names.image_in, width, channels)?,
            reference_in: spec.has_own_blocks().then(|| own.linear(names.reference_in, width, channels)).transpose()?,
            text_in: own.linear(names.text_in, width, text_width)?,
            blocks,
            modulator: reader.modulator,
            rope: rope(config, spec)?,
            epsilon: config.positive("eps")?.unwrap_or(1e-6),
        };
        check_all_read(file, names, &backbone.targets()).map(|()| backbone)
    }
}

/// Refuses a block that has a layer of no known name, since ignoring it would give a wrong picture.
fn check_all_read(file: &Checkpoint, names: &Names, targets: &Targets) -> Result<()> {
    let in_blocks = file.listing().filter(|(name, ..)| names.blocks.iter().any(|(prefix, _)| name.starts_with(prefix)));
    let mut layers = in_blocks.filter_map(|(name, ..)| name.strip_suffix(".weight").or(name.strip_suffix(".qweight")));
    let Some(layer) = layers.find(|layer| targets.find(layer).is_none()) else { return Ok(()) };
    Err(file.error(format_args!("has an unexpected layer {layer:?}, so it is a variant that is not supported")))
}

fn rope(config: &Config, spec: &TransformerSpec) -> Result<Rope> {
    let stated = config.get::<Vec<u8>>("axes_dims_rope")?.map(|axes| axes.into_iter().map(usize::from).collect());
    let (axes, count): (Vec<_>, _) = (stated.unwrap_or(spec.rope_axes.into()), spec.rope_axes.len());
    if axes.len() != count || axes.iter().sum::<usize>() != HEAD_SIZE || axes.iter().any(|dims| dims % 2 == 1) {
        let cause = format!("there must be {count}, all even, that add up to {HEAD_SIZE}");
        return Err(config.error("axes_dims_rope", cause));
    }
    Ok(Rope { axes, theta: config.positive("rope_theta")?.unwrap_or(spec.rope_theta) })
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    file: &'a Checkpoint,
    spec: &'a TransformerSpec,
    names: &'a Names,
    width: usize,
}

impl Reader<'_> {
    fn linear(self, layer: &str, rows: usize, cols: usize) -> Result<LinearLayer> {
        LinearLayer::read(self.file, layer, [rows, cols], self.spec.has_biases)
    }

    fn dimensions_of(self, layer: &str) -> Result<(usize, usize)> {
        self.file.dimensions(&format!("{layer}.weight"))
    }

    fn inputs_of(self, layer: &str) -> Result<usize> {
        Ok(self.dimensions_of(layer)?.1)
    }

    /// Returns the MLP's width, which it reads from the last projection of the first block.
    fn mlp_width(self) -> Result<usize> {
        let (prefix, sets) = self.names.blocks[0];
        let outputs = sets[sets.len() - 1].outputs;
        let cols = self.inputs_of(&format!("{prefix}.0.{}", outputs[outputs.len() - 1]))?;
        Ok(if outputs.len() > 1 { cols } else { cols.saturating_sub(self.width) })
    }

    fn modulator(self) -> Result<Modulator> {
        let Self { names, width, spec, .. } = self;
        let layers = |embedder: &str| names.embedder_layers.map(|layer| format!("{embedder}.{layer}"));
        let embedder = |name: &str, inputs: usize| -> Result<Embedder> {
            let [first, second] = layers(name);
            Ok([self.linear(&first, width, inputs)?, self.linear(&second, width, width)?])
        };
        let guidance = spec.has_guidance.then(|| embedder(names.guidance_in, EMBEDDING_SIZE));
        let pooled = (spec.has_pooled_text)
            .then(|| embedder(names.vector_in, self.inputs_of(&layers(names.vector_in)[0])?.next_multiple_of(8)));
        let next_time = spec.has_next_time.then(|| embedder(names.next_time_in, EMBEDDING_SIZE));
        let time = embedder(names.time_in, EMBEDDING_SIZE)?;
        Ok(Modulator::new(time, next_time.transpose()?, guidance.transpose()?, pooled.transpose()?))
    }
}

/// Reads blocks, and hands each modulation layer to the modulator once.
struct BlockReader<'a> {
    reader: Reader<'a>,
    modulator: Modulator,
    slots: HashMap<(String, Time), Slot>,
    mlp: usize,
}

impl BlockReader<'_> {
    fn block(&mut self, kind: usize, number: usize) -> Result<Block> {
        let (spec, (prefix, sets)) = (&self.reader.spec.blocks[kind], self.reader.names.blocks[kind]);
        let block = format!("{prefix}.{number}");
        let set = |(streams, names): (&&[Stream], _)| self.weight_set(&block, spec.form, streams, names);
        Ok(Block { kind, number, weight_sets: spec.weight_sets.iter().zip(sets).map(set).collect::<Result<_>>()? })
    }

    fn weight_set(
        &mut self,
        block: &str,
        form: BlockForm,
        streams: &[Stream],
        names: &BlockNames,
    ) -> Result<WeightSet> {
        let reader @ Reader { file, spec, width, .. } = self.reader;
        let linear = |name: &str, rows, cols| reader.linear(&format!("{block}.{name}"), rows, cols);
        let mlp_rows = spec.mlp as usize * self.mlp;
        let (qkv, mlp_in) = match names.inputs {
            [qkv @ .., mlp] if !qkv.is_empty() => {
                let is_stored = |name: &&str| file.has_prefix(&format!("{block}.{name}."));
                let fused = names.other_qkv.get(..1).filter(|fused| !is_stored(&qkv[0]) && is_stored(&fused[0]));
                let qkv = fused.unwrap_or(qkv);
                let qkv = LinearLayer::stack(qkv.iter().map(|name| linear(name, 3 * width / qkv.len(), width)))?;
                (qkv, linear(mlp, mlp_rows, width)?)
            }
            fused => {
                let fused = linear(fused[0], 3 * width + mlp_rows, width)?;
                (fused.slice(0..3 * width), fused.slice(3 * width..fused.rows()))
            }
        };
        // Black Forest Labs call a norm's gain `scale`; diffusers and ComfyUI call it `weight`.
        let [query_gain, key_gain] = names.norms.map(|norm| {
            let [scale, weight] = ["scale", "weight"].map(|suffix| format!("{block}.{norm}.{suffix}"));
            let is_scale = file.has(&scale) || !file.has(&weight) && norm.ends_with("_norm");
            file.tensor(if is_scale { &scale } else { &weight }, &[HEAD_SIZE])
        });
        let cols = if names.outputs.len() == 2 { vec![width, self.mlp] } else { vec![width + self.mlp] };
        let outputs = names.outputs.iter().zip(cols).map(|(name, cols)| linear(name, width, cols));
        let modulated = |(index, &stream)| {
            let name = names.modulation_of(spec.shares_modulation, block, index);
            let time = if spec.clean_streams.contains(&stream) { Time::Zero } else { Time::Step };
            // One layer may serve at both times, and must then be the same tensors, for adapters to find.
            let layer = match self.slots.get(&(name.clone(), Time::Step)) {
                Some(&slot) => self.modulator.layer(slot).clone(),
                None => reader.linear(&name, form.modulation_vectors() * width, width)?,
            };
            Ok((
                stream,
                *self
                    .slots
                    .entry((name, time))
                    .or_insert_with(|| self.modulator.add(layer, time, stream == Stream::Reference)),
            ))
        };
        Ok(WeightSet {
            qkv,
            gains: [query_gain?, key_gain?],
            mlp_in: if spec.mlp == Mlp::SwiGlu { LinearLayer::stack(mlp_in.halves().map(Ok))? } else { mlp_in },
            outputs: outputs.collect::<Result<_>>()?,
            streams: streams.iter().enumerate().map(modulated).collect::<Result<_>>()?,
        })
    }
}
