//! Layers that give every SM several tiles of the largest shape, and so load a card as a render does. Some races and
//! some mistakes in the order of tiles show on nothing smaller.

use super::linear::{gated, heads, paired, plain, residual};
use super::table::Table;
use super::{attention, image};
use crate::tensor::DType::{self, BF16, INT4, NVFP4, Q8_0};
use crate::tensor::View;
use crate::tensor::cuda::KernelGroup;
use crate::tensor::op::Activation::{GeluTanh, Silu};
use crate::tensor::op::{Attention, ConvKind, HEAD_SIZE, Linear, Pairing};
use crate::verify::{Case, Fixture, Kind};
use crate::{Effort, Precision};

/// Makes a layer whose weights have so many rows.
type Layer = fn(&mut Fixture, View, usize, DType) -> Linear;

/// Returns layers sized for the card. With full effort on 132 SMs, they have the shape of FLUX.1 at 1024x1024.
pub fn full_card_cases(multiprocessors: usize, effort: Effort) -> Vec<Case> {
    let (tokens, width, image_height, channels) = match effort {
        Effort::Full => ((35 * multiprocessors).max(80), 3072, 3 * multiprocessors.div_ceil(2), 256),
        Effort::Quick => (300, 384, 2, 136),
    };
    let layers: [(_, _, Layer); 4] = [
        // Every epilogue of a native kernel follows the same main loop, so the self-check needs only these two.
        ("QKV", true, |f, x, n, format| heads(f, x, [(n / 3 / HEAD_SIZE, format); 3], Pairing::Adjacent)),
        ("residual", true, |f, x, n, format| {
            let stream = f.noise(x.rows, n);
            residual(f, x, stream, format, true)
        }),
        ("GELU", false, |f, x, n, _| plain(f, x, n, GeluTanh, BF16)),
        ("gated", false, |f, x, n, format| gated(f, x, n / 2, format, Silu)),
    ];
    let formats =
        [("BF16", Precision::Exact, BF16), ("INT8", Precision::Int8, BF16), ("FP8", Precision::Fp8, BF16)].into_iter();
    let packed = (("Q8_0", Precision::Exact, Q8_0), (layers[0].0, false, layers[0].2));

    let four_bit = [("FP4", Precision::Fp4, NVFP4), ("INT4", Precision::Int4, INT4)].into_iter();
    let four_bit = four_bit.flat_map(|format| [layers[0], layers[1]].map(|layer| (format, layer)));
    let mut t = Table::default();
    let combinations = formats.flat_map(|format| layers.map(|layer| (format, layer))).chain([packed]).chain(four_bit);
    for ((format_name, precision, format), (name, required_for, layer)) in combinations {
        // A gate multiplies what FP8's sums drop by a value of any size, and among millions of those one is too large.
        if (precision, name) == (Precision::Fp8, "gated") {
            continue;
        }
        let required_for = KernelGroup::of(precision).filter(|_| required_for);
        t.add(Kind::FullCard { required_for }, &format!("full card: {format_name}, {name}, a pair"), move |f| {
            if precision == Precision::Int8 {
                f.coarsen();
            }
            let parts = [tokens / 9, tokens - tokens / 9].map(|rows| {
                let x = f.noise(rows, width);
                Linear { precision, ..layer(f, x, width, format) }
            });
            paired(f, parts)
        });
    }
    t.add(Kind::FullCard { required_for: Some(KernelGroup::Attention) }, "full card: attention", move |f| {
        attention::attention(f, [tokens; 2], [width / HEAD_SIZE; 2], false, 2.0)
    });
    t.add(Kind::FullCard { required_for: Some(KernelGroup::Int8Attention) }, "full card: INT8 attention", move |f| {
        Attention { is_int8: true, ..attention::attention(f, [tokens; 2], [width / HEAD_SIZE; 2], false, 2.0) }
    });
    let convs = [("conv", Some(KernelGroup::Conv), image::SAME), ("conv, upsample", None, ConvKind::Upsample)];
    for (name, required_for, kind) in convs {
        t.add(Kind::FullCard { required_for }, &format!("full card: {name}"), move |f| {
            image::conv(f, [image_height, 256 / kind.parities()], [channels; 2], kind)
        });
    }
    t.0
}
