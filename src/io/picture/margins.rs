//! The border that is painted around a picture.

use serde::Serialize;

/// The pixels that are added on each side of a picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(into = "[u32; 4]")]
pub struct Margins {
    /// The columns on the left.
    pub left: u32,
    /// The rows at the top.
    pub top: u32,
    /// The columns on the right.
    pub right: u32,
    /// The rows at the bottom.
    pub bottom: u32,
}

impl Margins {
    /// The most pixels on one side.
    pub const MAX: u32 = 2048;

    /// Returns the size of a picture with these margins around it.
    pub(crate) fn around(self, [width, height]: [u32; 2]) -> [u32; 2] {
        [width + self.left + self.right, height + self.top + self.bottom]
    }
}

impl From<[u32; 4]> for Margins {
    fn from([left, top, right, bottom]: [u32; 4]) -> Self {
        Self { left, top, right, bottom }
    }
}

impl From<Margins> for [u32; 4] {
    fn from(Margins { left, top, right, bottom }: Margins) -> Self {
        [left, top, right, bottom]
    }
}
