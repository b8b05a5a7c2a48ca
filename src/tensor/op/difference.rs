//! Differences between BF16 matrices of one shape, as the step cache takes them.

use crate::tensor::View;

/// `x + factor * y`. The output may be either of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AddScaled {
    pub x: View,
    pub y: View,
    pub factor: f32,
    pub out: View,
}

/// The L1 norms of each row of `x - reference`, and of `reference`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Distance {
    pub x: View,
    pub reference: View,
    /// FP32, with those two as its rows.
    pub out: View,
}
