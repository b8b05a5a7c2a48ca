//! A caption and its boxes: read from a prompt, and written as one.

use std::fmt;

use super::row::{Row, holds_boxes};
use crate::{BoundingBox, Request};

#[derive(Clone, Debug)]
pub struct Layout {
    pub caption: String,
    pub rows: Vec<Row>,
}

impl Layout {
    pub fn new(caption: &str, boxes: &[BoundingBox], is_edit: bool) -> Self {
        Self { caption: caption.trim().into(), rows: boxes.iter().map(|one| Row::new(one, is_edit)).collect() }.named()
    }

    /// Reads a prompt that ends with a valid list of boxes.
    pub fn parse(prompt: &str) -> Option<Self> {
        if prompt.len() > Request::MAX_PROMPT_BYTES {
            return None;
        }
        let list_at = |start: usize| Some((start, serde_json::from_str(&prompt[start..]).ok()?));
        let (start, rows) = Self::list_starts(prompt).find_map(list_at)?;
        holds_boxes(&prompt[start..]).then(|| Self { caption: prompt[..start].trim().into(), rows }.named())
    }

    /// Returns each place where a list of objects seems to start.
    pub fn list_starts(text: &str) -> impl Iterator<Item = usize> {
        text.match_indices('[').map(|(at, _)| at).filter(|at| text[at + 1..].trim_start().starts_with('{'))
    }

    /// Gives each row that has no id the first of `obj_1`, `obj_2` and so on that is free.
    fn named(mut self) -> Self {
        let taken = std::collections::HashSet::<String>::from_iter(self.rows.iter().map(|row| row.id().into()));
        let free = (1..).map(|number| format!("obj_{number}")).filter(|id| !taken.contains(id));
        self.rows.iter_mut().filter(|row| row.id().is_empty()).zip(free).for_each(|(row, id)| row.set("id", &id));
        self
    }

    pub fn cites(&self, row: &Row) -> bool {
        self.caption.contains(&row.citation())
    }

    /// Adds a sentence that cites the rows which the caption does not, since the model ties a box to its citation.
    pub fn with_citations(mut self, is_edit: bool) -> Self {
        let uncited = self.rows.iter().filter(|row| !self.cites(row));
        let (added, others): (Vec<_>, Vec<_>) = uncited.partition(|row| is_edit && !row.has_source());
        let lead = if is_edit { "The edit concerns" } else { "The picture has" };
        for sentence in [sentence("Add", &added), sentence(lead, &others)].into_iter().flatten() {
            let is_ended = self.caption.is_empty() || self.caption.ends_with(['.', '!', '?', ':', '。']);
            self.caption = format!("{}{} {sentence}", self.caption, if is_ended { "" } else { "." }).trim().into();
        }
        self
    }

    /// Returns the JSON list.
    pub fn list(&self) -> String {
        format!("[{}]", Vec::from_iter(self.rows.iter().map(Row::to_string)).join(", "))
    }
}

fn sentence(lead: &str, rows: &[&Row]) -> Option<String> {
    let mention = |row: &&Row| {
        let (words, citation) = (row.description().trim_end_matches('.').split_whitespace(), row.citation());
        Vec::from_iter(words.chain([&*citation])).join(" ")
    };
    match &Vec::from_iter(rows.iter().map(mention))[..] {
        [] => None,
        [only] => Some(format!("{lead} {only}.")),
        [others @ .., last] => Some(format!("{lead} {} and {last}.", others.join(", "))),
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.caption, self.list())
    }
}
