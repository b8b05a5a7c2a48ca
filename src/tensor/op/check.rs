//! The contract of each operation, as assertions. Kernels rely on these and check nothing themselves.
//!
//! Loaders refuse any file that would break one, so a failure here is a fault in a model's description.

use crate::tensor::DType::{self, BF16, F16, F32, U8};
use crate::tensor::low_bit;
use crate::tensor::op::*;

impl Op {
    /// Panics unless the types, shapes and alignments are ones that the kernels take.
    pub fn check(&self) {
        for view in self.views() {
            assert!(view.rows > 0 && view.cols > 0 && view.is_aligned(), "kernels cannot address {view:?}");
            assert!(view.rows.max(view.pitch) <= i32::MAX as usize, "{view:?} is too large");
        }
        match self {
            Self::Linear(op) => linear(op),
            Self::Pair(pair) => pair.iter().for_each(Self::check),
            Self::Conv(op) => conv(op),
            Self::Attention(op) => {
                assert!(op.head_size == NARROW_HEAD_SIZE || op.head_size == HEAD_SIZE && op.bias.is_none());
                assert!(op.k.cols.is_multiple_of(op.head_size) && op.q.cols.is_multiple_of(op.k.cols));
                assert!(op.scale > 0.0);
                expect(op.bias, F32, (op.q.cols / op.head_size, op.q.rows + op.k.rows - 1));
                expect([op.q, op.out], BF16, op.q.shape());
                expect([op.k, op.v], BF16, op.k.shape());
            }
            Self::QuantiseHeads(op) => op.check(),
            Self::Int8Attention(op) => op.check(),
            Self::Softmax(op) => {
                assert!(op.scale > 0.0);
                if let Some((bias, first)) = op.bias {
                    assert!(bias.dtype == F32 && op.out.rows <= first + 1 && first + op.out.cols <= bias.cols);
                }
                expect([op.scores], F32, op.out.shape());
                expect([op.out].into_iter().chain(op.rest), BF16, op.out.shape());
            }
            Self::RowNorm(op) => {
                assert!(op.x.cols <= MAX_NORM_COLS);
                match op.quantisation().filter(|_| matches!(op.kind, NormKind::Modulated { .. })) {
                    Some(rounding) => Self::Quantise(rounding).check(),
                    None => expect([op.x, op.out], BF16, op.x.shape()),
                }
                match op.kind {
                    NormKind::Modulated { shift, scale } => expect([shift, scale], F32, (1, op.x.cols)),
                    NormKind::Rms { gain } => expect([gain], F32, (1, op.x.cols)),
                }
            }
            Self::GroupNorm(op) => {
                assert!(op.x.cols <= MAX_GROUP_NORM_COLS && op.x.cols.is_multiple_of(op.groups));
                expect([op.x, op.out], BF16, op.x.shape());
                expect([op.gain, op.bias], F32, (1, op.x.cols));
                expect([op.workspace], F32, (2, op.x.cols));
                assert!(op.moments.fits(op.x) && (op.is_measured || op.moments.tiles == Tiles::bands(op.x.rows)));
            }
            Self::Convert(op) => {
                assert!(matches!(op.x.dtype, F32 | F16 | BF16));
                expect([op.out], BF16, op.x.shape());
            }
            Self::Dequantise(op) => {
                weight(&op.weight);
                assert!(op.weight.values.dtype.is_packed() && op.out.is_dense() && op.out.cols.is_multiple_of(8));
                expect([op.out], BF16, op.weight.values.shape());
            }
            Self::Quantise(op) => quantise(op),
            Self::Repack(Repack { weight: from @ Weight { values, .. }, out }) => {
                weight(from);
                assert!(Repack::takes(*from, out.dtype) && Quantise::takes(values.cols));
                assert_eq!((out.rows, out.depth()), values.shape());
            }
            Self::Patch(op) => {
                assert!(op.x.cols.is_multiple_of(8) && op.x.cols == op.outer.cols * op.inner.cols);
                assert!(op.first_row + op.x.rows <= op.outer.rows * op.inner.rows);
                assert_eq!((op.outer.dtype, op.inner.dtype), (F32, BF16));
                expect([op.x, op.out], BF16, op.x.shape());
                let is_per_row = op.gain.is_some_and(|gain| gain.cols == 1);
                expect(op.gain, F32, if is_per_row { (op.x.rows, 1) } else { (1, op.x.cols) });
            }
            Self::RopeTable(op) => {
                assert!(op.frequencies.rows <= 8);
                expect([op.positions], F32, (op.out.rows, op.frequencies.rows));
                expect([op.frequencies], F32, op.frequencies.shape());
                expect([op.out], F32, (op.positions.rows, 2 * op.frequencies.cols));
            }
            Self::AddScaled(op) => expect([op.x, op.y, op.out], BF16, op.x.shape()),
            Self::Distance(op) => {
                expect([op.x, op.reference], BF16, op.x.shape());
                expect([op.out], F32, (2, op.x.rows));
            }
            Self::EulerStep(op) => {
                expect([op.latent, op.velocity], F32, op.latent.shape());
                expect(op.guidance.map(|(negative, _)| negative), F32, op.latent.shape());
                expect(op.inpainting.into_iter().flat_map(Inpainting::views), F32, op.latent.shape());
                expect([op.step], F32, (1, 2));
            }
            Self::Unpatchify(op) => {
                assert!(op.width.is_multiple_of(2) && op.out.rows.is_multiple_of(2 * op.width));
                expect([op.latent], F32, (op.out.rows / 4, op.out.cols * 4));
                expect([op.scale, op.shift], F32, (1, op.latent.cols));
                expect([op.out], BF16, op.out.shape());
            }
        }
    }
}

#[track_caller]
fn expect(views: impl IntoIterator<Item = View>, dtype: DType, shape: (usize, usize)) {
    for view in views {
        assert_eq!((view.dtype, view.shape()), (dtype, shape));
    }
}

fn weight(&Weight { values, scales, blocks, columns, levels, rotation, .. }: &Weight) {
    if values.dtype.is_low_bit() {
        assert!(values.is_dense() && [values.rows, values.cols].iter().all(|n| n.is_multiple_of(low_bit::ALIGNMENT)));
        assert!(rotation.is_none_or(|group| is_convrot_group(group, values.cols)));
        assert_eq!(levels.is_some(), values.dtype == DType::NF4);
        assert!(blocks.is_some() || matches!(values.dtype, DType::INT4 | DType::INT8));
        expect(blocks, F32, low_bit::scales_shape(values.dtype, values.rows, values.cols));
        expect(scales, F32, (1, values.rows));
        expect(columns, F32, (1, values.cols));
        expect(levels, F32, (1, 16));
    } else if let Some(scales) = scales {
        assert!(values.dtype.is_fp8() && values.cols.is_multiple_of(8 * scales.rows));
        expect([scales], F32, (scales.rows, values.rows));
    }
}

fn is_convrot_group(group: usize, cols: usize) -> bool {
    [1, 4, 16, 64, 256].contains(&group) && cols.is_multiple_of(group)
}

fn block_scaled(codes: View, scales: BlockScales) {
    assert!(matches!(codes.dtype, DType::NVFP4 | DType::INT4 | DType::UINT4));
    assert!(codes.cols.is_multiple_of(low_bit::ALIGNMENT));
    assert!(codes.dtype == DType::NVFP4 || scales.outer == OuterScale::Fixed(1.0));
    expect([scales.blocks], F32, low_bit::scales_shape(codes.dtype, codes.rows, codes.cols));
    expect(scales.per_row(), F32, (1, codes.rows));
}

fn quantise(op: &Quantise) {
    assert!(op.x.dtype == BF16 && Quantise::takes(op.x.cols));
    assert_eq!((op.out.rows, op.out.depth()), op.x.shape());
    assert!(op.shift == 0.0 || op.out.dtype == DType::UINT4);
    let Scheme::Blocks(scales) = op.scheme else {
        assert!(op.convrot_group().is_none_or(|group| is_convrot_group(group, op.x.cols)));
        return assert!(op.out.dtype.has_trailer() && op.columns.is_none() && op.projection.is_none());
    };
    block_scaled(op.out, scales);
    expect(op.columns, F32, (1, op.x.cols));
    if let Some(Projection { down, out }) = op.projection {
        assert!(scales.per_row().is_none() && down.rows.is_multiple_of(8));
        expect([down], BF16, (out.cols, op.x.cols));
        expect([out], BF16, (op.x.rows, down.rows));
    }
}

fn linear(op: &Linear) {
    op.weights.iter().for_each(weight);
    let (rows, cols) = op.out.shape();
    assert!((1..=3).contains(&op.weights.len()));
    assert!(op.weights.iter().all(|weight| weight.values.depth() == op.x.depth()));
    assert_eq!(op.weight_rows(), cols * op.epilogue.operands());
    let is_quantised = op.precision.quantised() == Some(op.x.dtype) || op.x_scales.is_some();
    expect([op.x], if is_quantised { op.x.dtype } else { BF16 }, (rows, op.x.cols));
    assert!(!is_quantised || op.out.dtype != F32);
    op.x_scales.into_iter().for_each(|scales| block_scaled(op.x, scales));
    let is_in_format =
        |weight: &Weight| op.precision.quantised() == Some(weight.values.dtype) && weight.blocks.is_some();
    assert!(!op.precision.is_four_bit() || op.weights.iter().all(is_in_format));
    if let Some(LowRank { x, up }) = &op.low_rank {
        expect(op.down, BF16, (x.cols, op.x.cols));
        assert_eq!(up.len(), op.epilogue.operands());
        expect([*x], BF16, (rows, x.cols));
        expect(up.iter().copied(), BF16, (cols, x.cols));
    }
    if let Some(scales) = op.out_scales {
        block_scaled(op.out, scales);
        assert!(op.can_quantise_output() && op.out.dtype == DType::NVFP4 && scales.per_row().is_none());
    } else {
        assert!(op.out.dtype == BF16 || op.out.dtype == F32 && matches!(op.epilogue, Epilogue::Plain { .. }));
    }
    match op.epilogue {
        Epilogue::Plain { bias, .. } => expect(bias, F32, (1, cols)),
        Epilogue::Gated(_) => assert!(op.weights.iter().all(|weight| weight.rows() == cols)),
        Epilogue::Residual { bias, gate, stream } => {
            expect(bias.into_iter().chain(gate), F32, (1, cols));
            expect([stream], BF16, (rows, cols));
        }
        Epilogue::Heads(heads) => {
            let ends = [heads.queries_end, heads.keys_end, cols];
            assert!(ends.is_sorted() && ends.iter().all(|end| end.is_multiple_of(HEAD_SIZE)));
            expect(heads.bias, F32, (1, cols));
            expect(heads.gains.into_iter().flatten(), F32, (1, HEAD_SIZE));
            expect([heads.rope], F32, (rows, HEAD_SIZE));
        }
    }
}

fn conv(op: &Conv) {
    let (pixels, channels) = op.x.shape();
    let (parities, taps) = (op.kind.parities(), op.kind.window().pow(2));
    assert!(op.x.dtype == BF16 && channels.is_multiple_of(8) && pixels.is_multiple_of(op.width));
    assert!([op.width, pixels / op.width].iter().all(|side| side.is_multiple_of(op.kind.stride())));
    assert!(op.moments.is_none_or(|moments| moments.fits(op.out)));
    if matches!(op.kind, ConvKind::Pixels) {
        expect([op.weights], BF16, (3, taps * channels));
        expect([op.bias], F32, (1, Conv::PIXEL_BIAS_COLS));
        expect([op.out], U8, (pixels, 4));
    } else {
        expect([op.weights], BF16, (parities * op.out.cols, taps * channels));
        expect([op.bias], F32, (1, op.out.cols));
        expect(op.kind.residual().into_iter().chain([op.out]), BF16, (parities * op.kind.windows(pixels), op.out.cols));
    }
}
