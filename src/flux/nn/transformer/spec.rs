//! What a transformer's tensors do not say of it.

use super::names::{NUNCHAKU, Names};
use crate::io::Checkpoint;

#[derive(Clone, Copy)]
pub struct TransformerSpec {
    /// The kinds of block, in the order in which they run. The file says how many there are of each.
    pub blocks: &'static [BlockSpec],
    pub mlp: Mlp,
    /// The MLP's published width over the model's. A file's own shapes overrule it.
    pub mlp_ratio: usize,
    pub has_biases: bool,
    /// Whether all blocks of a kind share their modulations.
    pub shares_modulation: bool,
    /// The streams that are modulated as at a noise level of 0, whatever the step's.
    pub clean_streams: &'static [Stream],
    /// Whether references attend only to each other. Their keys and values are then the same in every step.
    pub isolates_references: bool,
    /// Whether every modulation also reads the noise level after the step.
    pub has_next_time: bool,
    pub has_guidance: bool,
    pub has_pooled_text: bool,
    /// How many of a head's dimensions each axis of a position turns.
    pub rope_axes: &'static [usize],
    pub rope_theta: f32,
    /// The known namings. A model's file has one of the first two or Nunchaku's, and an adapter may have any.
    pub namings: &'static [&'static Names],
}

impl TransformerSpec {
    pub fn has_reference_stream(&self) -> bool {
        self.blocks.iter().flat_map(|block| block.weight_sets).any(|streams| streams.contains(&Stream::Reference))
    }

    /// Returns whether each stream has an input layer and blocks of its own, before those that join them.
    pub fn has_own_blocks(&self) -> bool {
        self.blocks[0].only_stream().is_some()
    }

    /// Returns whether the own blocks of the text and of the references give the same in every step. A model for which
    /// they do not follows only one prompt.
    pub fn has_constant_streams(&self) -> bool {
        self.clean_streams == [Stream::Text, Stream::Reference] && !self.has_next_time
    }

    pub fn names_in(&self, file: &Checkpoint) -> &'static Names {
        if file.is_nunchaku() && self.has_biases {
            return &NUNCHAKU;
        }
        self.namings[usize::from(!file.has_prefix(&format!("{}.", self.namings[0].blocks[0].0)))]
    }
}

pub struct BlockSpec {
    pub form: BlockForm,
    /// The streams that each set of weights serves. All of them attend together, and other streams skip the block.
    pub weight_sets: &'static [&'static [Stream]],
    /// The key in diffusers' config that counts such blocks.
    pub count_key: &'static str,
}

impl BlockSpec {
    /// Text and image have weights of their own, and meet only in attention.
    pub const DOUBLE: Self =
        Self { form: BlockForm::Serial, weight_sets: &[&[Stream::Text], &[Stream::Image]], count_key: "num_layers" };
    pub const SINGLE: Self = Self {
        form: BlockForm::Parallel,
        weight_sets: &[&[Stream::Text, Stream::Image]],
        count_key: "num_single_layers",
    };

    /// Returns the stream that has such a block to itself, if one does.
    pub fn only_stream(&self) -> Option<Stream> {
        if let [[stream]] = self.weight_sets { Some(*stream) } else { None }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum BlockForm {
    /// The MLP follows attention, and each has its own shift, scale and gate.
    Serial,
    /// Attention and the MLP read the same rows, and one projection adds both.
    Parallel,
}

impl BlockForm {
    /// Returns how many vectors of the model's width its modulation gives.
    pub fn modulation_vectors(self) -> usize {
        if self == Self::Serial { 6 } else { 3 }
    }
}

/// A run of tokens that may have weights and a modulation of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Text,
    Image,
    /// The references, in a model whose blocks name this stream. Otherwise they are part of the image's.
    Reference,
}

/// The kind of MLP. Its value is how many rows of the first layer give each hidden value.
#[derive(Clone, Copy, PartialEq)]
pub enum Mlp {
    Gelu = 1,
    SwiGlu = 2,
}
