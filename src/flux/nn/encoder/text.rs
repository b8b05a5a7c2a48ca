//! What goes into a text encoder, and what comes out.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use super::ReduxInput;
use crate::flux::nn::lora::Targets;
use crate::graph::Graph;
use crate::tensor::op::Convert;
use crate::tensor::{DType, View};

#[derive(Clone, Default)]
pub struct Tokens {
    /// The token ids, cut or padded to a fixed length. The transformer attends to the padding too.
    pub ids: Vec<u32>,
    /// The range of the tokens that are not padding.
    pub real: Range<usize>,
    /// How many tokens did not fit.
    pub dropped: usize,
    /// The words that the vocabulary lacks, each once.
    pub unknown: Vec<String>,
}

impl Tokens {
    /// Returns a prompt that fills its length, which costs the most.
    pub fn filler(length: usize) -> Self {
        Self { ids: Vec::from_iter(0..length as u32), real: 0..length, ..Self::default() }
    }
}

pub trait TextEncoder: Any + Send + Sync {
    fn vocabulary(&self) -> usize;

    /// Returns the columns of its output.
    fn width(&self) -> usize;

    /// Returns the length of prompt that it takes, if its weights fix that.
    fn length(&self) -> Option<usize> {
        None
    }

    /// Only a language model takes more than one prompt. Their rows then follow each other.
    fn forward(&self, g: &mut Graph, prompts: &[Tokens]) -> View;

    fn add_targets(&self, targets: &mut Targets);
}

/// An encoder, with the prompts that it is to read. A negative prompt comes first.
pub struct EncoderInput {
    pub encoder: Arc<dyn TextEncoder>,
    pub prompts: Vec<Tokens>,
}

/// A model's encoders, each with its tokens.
pub struct Text {
    pub sequence: EncoderInput,
    pub pooled: Option<EncoderInput>,
    /// The pictures whose tokens follow those of the one prompt.
    pub redux: Option<ReduxInput>,
}

/// What a transformer is told of the prompts, in BF16.
#[derive(Clone, Copy)]
pub struct TextEmbeddings {
    /// A row for each token of each prompt.
    pub sequence: View,
    /// One row for the whole prompt.
    pub pooled: Option<View>,
}

impl TextEmbeddings {
    pub fn views(self) -> impl Iterator<Item = View> {
        [self.sequence].into_iter().chain(self.pooled)
    }
}

impl Text {
    pub fn inputs(&self) -> impl Iterator<Item = &EncoderInput> {
        [&self.sequence].into_iter().chain(&self.pooled)
    }

    pub fn encoders(&self) -> Vec<Arc<dyn Any + Send + Sync>> {
        let redux = self.redux.iter().flat_map(|redux| [redux.encoder.clone() as _, redux.projector.clone() as _]);
        self.inputs().map(|input| input.encoder.clone() as _).chain(redux).collect()
    }

    /// Returns how many tokens the transformer gets for each prompt.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.sequence.prompts.iter().map(|tokens| tokens.ids.len() + self.redux.as_ref().map_or(0, ReduxInput::tokens))
    }

    pub fn targets(&self) -> Targets {
        let mut targets = Targets::default();
        self.inputs().for_each(|input| input.encoder.add_targets(&mut targets));
        targets
    }

    pub fn forward(&self, g: &mut Graph) -> TextEmbeddings {
        let mut forward = |input: &EncoderInput| input.encoder.forward(g, &input.prompts);
        let (text, pooled) = (forward(&self.sequence), self.pooled.as_ref().map(forward));
        let Some(redux) = &self.redux else { return TextEmbeddings { sequence: text, pooled } };
        let sequence = g.state(DType::BF16, text.rows + redux.tokens(), text.cols);
        g.push(Convert { x: text, out: sequence.slice_rows(0..text.rows) });
        redux.forward(g, sequence.slice_rows(text.rows..sequence.rows));
        TextEmbeddings { sequence, pooled }
    }
}
