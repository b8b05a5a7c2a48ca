//! One box, as an object in a prompt's JSON list.

use std::fmt;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::BoundingBox;

/// The keys that hold edges: in a new picture, in the result of an edit, and in a reference.
const EDGES: [&str; 3] = ["bbox", "tgt_bbox", "src_bbox"];
/// The order of the keys in the captions that the model was trained on. `desc` is last, after any others.
const ORDER: [&str; 5] = ["id", "bbox", "from", "src_bbox", "tgt_bbox"];

/// Returns whether a prompt has the JSON of a box anywhere, even in a list that is not valid.
pub fn holds_boxes(prompt: &str) -> bool {
    let has_key = |key| prompt.split(&format!("\"{key}\"")).skip(1).any(|rest| rest.trim_start().starts_with(':'));
    EDGES.into_iter().any(has_key)
}

/// It keeps every key, since a user's own list may have some that we do not know.
#[derive(Clone, Debug, Deserialize)]
pub struct Row(Map<String, Value>);

impl Row {
    pub(super) fn new(BoundingBox { edges, text }: &BoundingBox, is_edit: bool) -> Self {
        let place = match is_edit {
            true => vec![("from", json!("target")), ("src_bbox", Value::Null), ("tgt_bbox", json!(edges))],
            false => vec![("bbox", json!(edges))],
        };
        Self(place.into_iter().chain([("desc", json!(text.trim()))]).map(|(key, value)| (key.into(), value)).collect())
    }

    pub fn id(&self) -> &str {
        self.text("id")
    }

    pub fn description(&self) -> &str {
        self.text("desc").trim()
    }

    pub fn citation(&self) -> String {
        format!("<{}>", self.id())
    }

    pub fn set(&mut self, key: &str, text: &str) {
        self.0.insert(key.into(), text.into());
    }

    /// Returns whether it says what a thing of an edit is to become, and does not just add one.
    pub(super) fn has_source(&self) -> bool {
        self.has("src_bbox")
    }

    /// Returns where the thing ends up, or else where it was.
    pub fn edges(&self) -> Option<[f64; 4]> {
        EDGES.into_iter().find_map(|key| self.edges_at(key))
    }

    /// Returns whether it is complete and in range, for a picture that has so many references.
    pub fn is_sound(&self, references: usize) -> bool {
        let is_name = self.id().starts_with(|c: char| c.is_ascii_alphabetic())
            && self.id().chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let reference = self.text("from").strip_prefix("ref_image_").and_then(|index| index.parse::<usize>().ok());
        let has_place = match reference {
            Some(index) => index < references && self.has_source(),
            None => !self.has_source() && (self.has("bbox") || self.text("from") == "target" && self.has("tgt_bbox")),
        };
        let is_in_range = EDGES.into_iter().all(|key| !self.has(key) || self.edges_at(key).is_some());
        is_name && has_place && is_in_range && !self.description().is_empty()
    }

    fn has(&self, key: &str) -> bool {
        self.0.get(key).is_some_and(|value| !value.is_null())
    }

    fn text(&self, key: &str) -> &str {
        self.0.get(key).and_then(Value::as_str).unwrap_or_default()
    }

    fn edges_at(&self, key: &str) -> Option<[f64; 4]> {
        let edges @ [top, left, bottom, right] = <[f64; 4]>::deserialize(self.0.get(key)?).ok()?;
        let is_on_grid = edges.iter().all(|edge| (0.0..=BoundingBox::GRID.into()).contains(edge));
        // Edges that all lie within 1 are shares of the picture, which the model does not read.
        (is_on_grid && top < bottom && left < right && bottom.max(right) > 1.0).then_some(edges)
    }
}

/// Writes JSON with Python's spaces, which the tokenizer does not ignore.
impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut pairs = Vec::from_iter(&self.0);
        pairs.sort_by_key(|(key, _)| (*key == "desc", ORDER.iter().position(|it| it == key).unwrap_or(ORDER.len())));
        let pair = |(key, value): (&String, &Value)| match value.as_array() {
            Some(items) => {
                format!("{}: [{}]", json!(key), Vec::from_iter(items.iter().map(Value::to_string)).join(", "))
            }
            None => format!("{}: {value}", json!(key)),
        };
        write!(f, "{{{}}}", Vec::from_iter(pairs.into_iter().map(pair)).join(", "))
    }
}
