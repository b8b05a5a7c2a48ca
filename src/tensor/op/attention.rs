//! Attention, and the softmax of its unfused path.

use crate::tensor::View;

/// Every attention head in FLUX and its decoder-style text encoders is this wide.
pub const HEAD_SIZE: usize = 128;
/// The attention heads of T5 and CLIP are this wide.
pub const NARROW_HEAD_SIZE: usize = 64;
/// `softmax(scale * q k^T + bias) v` for each head. Query heads share key heads in consecutive groups. To hide padding,
/// pass only the rows of `k` and `v` that count.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub q: View,
    pub k: View,
    pub v: View,
    /// The width of a head: [`HEAD_SIZE`] or [`NARROW_HEAD_SIZE`].
    pub head_size: usize,
    pub scale: f32,
    /// Query `i` sees only keys `0..=i`.
    pub causal: bool,
    /// A relative position bias, for narrow heads only. It is FP32 with a row for each head: query `i` and key `j` take
    /// column `j - i + q.rows - 1`.
    pub bias: Option<View>,
    /// Whether a graph lowers it to 8 bits. That takes wide heads with no mask, and a key head for each query head.
    pub is_int8: bool,
    pub out: View,
}

impl Attention {
    /// Makes an attention with the usual scale, and no mask or bias.
    pub fn new([q, k, v]: [View; 3], head_size: usize, out: View) -> Self {
        let scale = (head_size as f32).sqrt().recip();
        Self { q, k, v, head_size, scale, causal: false, bias: None, is_int8: false, out }
    }
}

/// `softmax(scale * scores + bias)` along each row, from FP32 to BF16.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Softmax {
    pub scores: View,
    pub scale: f32,
    /// A causal mask: with `Some(n)`, row `i` sees only columns `0..=i + n`.
    pub diagonal: Option<usize>,
    /// A bias as one FP32 row and an offset `n`: row `i` and column `j` take its value at `j - i + n`.
    pub bias: Option<(View, usize)>,
    pub out: View,
    /// A second output, which receives the error of rounding the first to BF16.
    pub rest: Option<View>,
}

impl Softmax {
    pub fn new(scores: View, scale: f32, out: View) -> Self {
        Self { scores, scale, diagonal: None, bias: None, out, rest: None }
    }

    /// Returns how many columns a row sees.
    pub fn visible(&self, row: usize) -> usize {
        self.diagonal.map_or(usize::MAX, |diagonal| row + diagonal + 1).min(self.out.cols)
    }
}
