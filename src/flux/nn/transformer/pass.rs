//! Where the text and the image lie in the buffer of one forward pass, and which rows attend together.

use std::ops::Range;

use super::Stream;
use crate::graph::Graph;
use crate::tensor::View;
use crate::tensor::op::{Attention, Convert, HEAD_SIZE};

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

/// How a pass treats the references.
pub enum References {
    /// They attend to all that the image does.
    Joint,
    /// They attend only to each other.
    Isolated,
    /// They have no rows. Each block's keys and values are read from here.
    Kept(Vec<View>),
    /// They are the only rows. Each block's keys and values are written here.
    Recorded(Vec<View>),
}

pub struct Pass {
    pub x: View,
    pub rope: View,
    pub modulations: View,
    /// Each run of rows, and the stream that it belongs to.
    pub streams: Vec<(Stream, Range<usize>)>,
    /// Which tokens of the image and its references have rows.
    pub tokens: Range<usize>,
    /// The rows of the image itself, for each prompt.
    pub drawn: Vec<View>,
    pub has_int8_attention: bool,
    pub references: References,
    /// The first row of the positive prompt. No row attends across it.
    pub middle: usize,
}

/// What a network asks of a pass's rows.
pub struct RowLayout {
    pub width: usize,
    pub has_reference_stream: bool,
}

impl Pass {
    pub fn new(
        g: &mut Graph,
        layout: RowLayout,
        positions: &Positions,
        prompts: Prompts,
        references: References,
        rope: View,
        modulations: View,
    ) -> Self {
        let (texts, drawn) = (&positions.prompts, positions.drawn_tokens);
        let tokens = if matches!(references, References::Kept(_)) { drawn } else { positions.image.len() };
        let own = if layout.has_reference_stream { drawn } else { tokens };
        let pictures = |is_there: bool| {
            [(Stream::Image, own), (Stream::Reference, tokens - own)].into_iter().filter(move |_| is_there)
        };
        let [has_negative, has_positive] = [Prompts::Positive, Prompts::Negative].map(|other| prompts != other);
        let negative = if has_negative { texts[0].len() } else { 0 };
        let positive = if has_positive { texts[texts.len() - 1].len() } else { 0 };
        let all = pictures(has_negative).chain([(Stream::Text, negative + positive)]).chain(pictures(has_positive));
        let mut end = 0;
        let streams = Vec::from_iter(all.filter(|&(_, rows)| rows > 0).map(|(stream, rows)| {
            end += rows;
            (stream, end - rows..end)
        }));
        let x = g.activation(end, layout.width);
        let images = streams.iter().filter(|(stream, _)| *stream == Stream::Image);
        Self {
            x,
            rope: prompts.share(rope.slice_rows(0..rope.rows - (positions.image.len() - tokens)), x.rows),
            modulations,
            drawn: images.map(|(_, rows)| x.slice_rows(rows.start..rows.start + drawn)).collect(),
            streams,
            tokens: 0..tokens,
            has_int8_attention: false,
            references,
            middle: if has_negative { tokens + negative } else { 0 },
        }
    }

    /// Makes a pass over the rows `x` of one stream alone. `rope` has the rows of a pass that follows every prompt.
    pub fn of_stream(stream: Stream, x: View, positions: &Positions, rope: View, modulations: View) -> Self {
        let (drawn, all) = (positions.drawn_tokens, positions.image.len());
        let (tokens, following) = match stream {
            Stream::Text => (0..0, all),
            Stream::Image => (0..drawn, all - drawn),
            Stream::Reference => (drawn..all, 0),
        };
        let has_negative = stream == Stream::Text && positions.prompts.len() > 1;
        Self {
            x,
            rope: Prompts::Positive.share(rope.slice_rows(0..rope.rows - following), x.rows),
            modulations,
            streams: vec![(stream, 0..x.rows)],
            tokens,
            drawn: vec![],
            has_int8_attention: false,
            references: References::Joint,
            middle: if has_negative { positions.prompts[0].len() } else { 0 },
        }
    }

    /// Adds a block's queries, keys and values. Rows for any keys that are kept follow the pass's own.
    pub fn new_qkv(&self, g: &mut Graph) -> View {
        let kept = if let References::Kept(keys) = &self.references { keys[0].rows } else { 0 };
        g.activation(self.x.rows + kept, 3 * self.x.cols)
    }

    /// Within each prompt, all the rows of `runs` attend together. They must be neighbours there.
    pub fn attend<'a>(
        &self,
        g: &mut Graph,
        block: usize,
        runs: impl Iterator<Item = &'a Range<usize>> + Clone,
        qkv: View,
        out: View,
    ) {
        let attend = |g: &mut Graph, queries: Range<usize>, keys: Range<usize>| {
            let ([q, ..], [_, k, v]) = (qkv.slice_rows(queries.clone()).chunks::<3>(), qkv.slice_rows(keys).chunks());
            let attention = Attention::new([q, k, v], HEAD_SIZE, out.slice_rows(queries));
            g.push(Attention { is_int8: self.has_int8_attention, ..attention });
        };
        let keys_and_values = qkv.slice_cols(self.x.cols..qkv.cols);
        for prompt in [0..self.middle, self.middle..self.x.rows] {
            let own = runs.clone().map(|rows| rows.start.max(prompt.start)..rows.end.min(prompt.end));
            let rows = own.filter(|rows| !rows.is_empty()).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
            let Some(rows) = rows else { continue };
            // A model that isolates its references follows one prompt, so they are the last rows.
            match (&self.references, self.streams.last()) {
                (References::Kept(keys), _) => {
                    g.push(Convert { x: keys[block], out: keys_and_values.slice_rows(rows.end..qkv.rows) });
                    attend(g, rows.clone(), rows.start..qkv.rows);
                }
                (References::Recorded(keys), _) => {
                    g.push(Convert { x: keys_and_values, out: keys[block] });
                    attend(g, rows.clone(), rows);
                }
                (References::Isolated, Some((Stream::Reference, references))) => {
                    attend(g, rows.start..references.start, rows);
                    attend(g, references.clone(), references.clone());
                }
                _ => attend(g, rows.clone(), rows),
            }
        }
    }
}
