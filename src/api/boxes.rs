//! A box that places one thing in the picture.

use std::str::FromStr;

use crate::{Error, Result};

/// Where one thing goes, on a grid of 0 to [`Self::GRID`] that is stretched over the picture from its top left corner.
///
/// It parses from `TOP,LEFT,BOTTOM,RIGHT:TEXT`. In an edit, the thing is added to the result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BoundingBox {
    /// The top, the left, the bottom and the right.
    pub edges: [u32; 4],
    /// What is in the box, in at most [`Self::MAX_TEXT_BYTES`].
    pub text: String,
}

impl BoundingBox {
    /// The bottom and the right of the picture, whatever its size.
    pub const GRID: u32 = 1000;
    /// The most boxes in one request.
    pub const MAX_COUNT: usize = 32;
    /// The length limit of a box's text.
    pub const MAX_TEXT_BYTES: usize = 1000;

    /// Returns a box with these edges: the top, the left, the bottom and the right.
    pub fn new(edges: [u32; 4], text: impl Into<String>) -> Self {
        Self { edges, text: text.into() }
    }
}

impl FromStr for BoundingBox {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.split_once(':').and_then(|(edges, text)| {
            let edges = edges.splitn(5, ',').map(|edge| edge.trim().parse().ok()).collect::<Option<Vec<u32>>>()?;
            Some(Self::new(edges.try_into().ok()?, text))
        });
        let form = "expected TOP,LEFT,BOTTOM,RIGHT:TEXT, in whole numbers from 0 to 1000, as in 50,600,400,900:a kite";
        parsed.ok_or_else(|| Error::request(form))
    }
}
