//! Where the text and the image lie in the buffer of one forward pass, and which rows attend together.

use std::ops::Range;

use super::Stream;
use crate::graph::Graph;
use crate::tensor::View;
use crate::tensor::op::{Attention, HEAD_SIZE};

/// A token's place on each axis of RoPE. A model with fewer axes reads only the first.
pub type Position = [f32; 4];

pub struct Positions {
    /// The positions of each prompt's tokens. A negative prompt comes first.
    pub prompts: Vec<Vec<Position>>,
    /// The positions of the image's tokens, and then of its references' tokens.
    pub image: Vec<Position>,
    /// How many of those belong to the image itself.
    pub drawn_tokens: usize,
}

impl Positions {
    /// Lists the positions for the rows of a pass that follows every prompt.
    pub(super) fn in_order(&self) -> impl Iterator<Item = &Position> {
        let mirrored = self.image.iter().filter(|_| self.prompts.len() > 1);
        mirrored.chain(self.prompts.iter().flatten()).chain(&self.image)
    }
}

/// The prompts that one forward pass follows. The negative prompt's rows mirror the positive one's, so the texts form
/// one matrix, and a prompt's rows have the same order, and give the same bits, alone or together:
///
/// ```text
/// image | negative text | positive text | image
/// ------ Negative ------|------ Positive ------
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prompts {
    Negative,
    Positive,
    Both,
}

impl Prompts {
    /// Returns this pass's `rows` of a matrix that has them for every prompt.
    pub(super) fn share(self, view: View, rows: usize) -> View {
        view.slice_rows(if self == Self::Negative { 0..rows } else { view.rows - rows..view.rows })
    }
}

pub struct Pass {
    pub x: View,
    pub rope: View,
    pub modulations: View,
    /// Each run of rows, and the stream that it belongs to.
    pub streams: Vec<(Stream, Range<usize>)>,
    /// The rows of the image itself, for each prompt.
    pub drawn: Vec<View>,
    pub has_int8_attention: bool,
    /// The first row of the positive prompt. No row attends across it.
    middle: usize,
}

impl Pass {
    pub fn new(
        g: &mut Graph,
        positions: &Positions,
        prompts: Prompts,
        rope: View,
        modulations: View,
        width: usize,
    ) -> Self {
        let (texts, image) = (&positions.prompts, positions.image.len());
        let [before, negative] = if prompts == Prompts::Positive { [0; 2] } else { [image, texts[0].len()] };
        let [positive, after] =
            if prompts == Prompts::Negative { [0; 2] } else { [texts[texts.len() - 1].len(), image] };
        let (middle, text_end) = (before + negative, before + negative + positive);
        let all =
            [(Stream::Image, 0..before), (Stream::Text, before..text_end), (Stream::Image, text_end..text_end + after)];
        let streams = Vec::from_iter(all.into_iter().filter(|(_, rows)| !rows.is_empty()));
        let x = g.activation(text_end + after, width);
        let images = streams.iter().filter(|(stream, _)| *stream == Stream::Image);
        let drawn = images.map(|(_, rows)| x.slice_rows(rows.start..rows.start + positions.drawn_tokens)).collect();
        Self { x, rope: prompts.share(rope, x.rows), modulations, streams, drawn, has_int8_attention: false, middle }
    }

    /// Within each prompt, all the rows of `runs` attend together. They must be neighbours there.
    pub fn attend<'a>(
        &self,
        g: &mut Graph,
        runs: impl Iterator<Item = &'a Range<usize>> + Clone,
        qkv: View,
        out: View,
    ) {
        for prompt in [0..self.middle, self.middle..self.x.rows] {
            let own = runs.clone().map(|rows| rows.start.max(prompt.start)..rows.end.min(prompt.end));
            let rows = own.filter(|rows| !rows.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            if let Some([qkv, out]) = rows.map(|rows| [qkv, out].map(|view| view.slice_rows(rows.clone()))) {
                g.push(Attention { is_int8: self.has_int8_attention, ..Attention::new(qkv.chunks(), HEAD_SIZE, out) });
            }
        }
    }
}
