//! The readers of 4- and 8-bit layers, as a function of any bytes.

use std::collections::HashMap;

use fluxcore::Precision;
use fluxcore::io::Checkpoint;
use fluxcore::tensor::op::Epilogue;
use fluxcore::tensor::{Bytes, DType};

use super::subjects::describe_on;

/// The tensors of one quantised layer, as lines such as `weight U8 128 64` and `comfy_quant {"format": "nvfp4"}`, and
/// lines such as `128 = 136` that change a size. What the readers accept can be decoded, and multiplied in each precision.
pub fn layer(bytes: &[u8]) -> bool {
    let Some(file) = layer_listing(bytes) else { return false };
    file.parameters();
    let read = file.dimensions("layer.weight").and_then(|(rows, cols)| file.weight("layer", &[rows, cols]));
    let Ok(weight) = read else { return false };
    for row in [0, weight.rows - 1] {
        weight.read_row(row, &mut vec![0.0; weight.cols]);
    }
    let modes = [(Precision::Exact, "h100"), (Precision::Int8, "h100"), (Precision::Fp8, "h100")];
    // A network's loader refuses other sizes.
    let is_taken = |_: &_| weight.rows.is_multiple_of(8) && weight.cols.is_multiple_of(8);
    for (precision, card) in
        modes.into_iter().chain([(Precision::Fp4, "rtx5090"), (Precision::Int4, "a100")]).filter(is_taken)
    {
        describe_on(card, |g| {
            let x = g.state(DType::BF16, 8, weight.cols);
            g.set_precision(precision);
            g.linear(x, [&weight], Epilogue::NONE);
        });
    }
    true
}

/// Every byte of a tensor is one that makes a small positive number in each type.
fn layer_listing(bytes: &[u8]) -> Option<Checkpoint> {
    let (mut tensors, mut changes) = (HashMap::new(), HashMap::<usize, usize>::new());
    for (leaf, rest) in String::from_utf8_lossy(bytes).lines().filter_map(|line| line.split_once(' ')) {
        let sizes = Vec::from_iter(rest.split(' ').filter_map(|size| size.parse::<usize>().ok()));
        let format = serde_json::from_value::<safetensors::Dtype>(rest.split(' ').next()?.into());
        let tensor = match (leaf.parse(), format, &sizes[..]) {
            (Ok(from), _, &[to]) => {
                changes.insert(from, to);
                continue;
            }
            (_, Ok(format), _) => {
                let shape = Vec::from_iter(sizes.iter().map(|size| *changes.get(size).unwrap_or(size)));
                let bits = shape.iter().try_fold(format.bitsize(), |all, &size| all.checked_mul(size));
                (format, shape, vec![0x3c; bits.filter(|&bits| bits < 1 << 26)? / 8])
            }
            _ => (safetensors::Dtype::U8, vec![rest.len()], rest.into()),
        };
        tensors.insert(format!("layer.{leaf}"), tensor);
    }
    let views = tensors.iter().map(|(name, (format, shape, bytes))| {
        Some((name, safetensors::tensor::TensorView::new(*format, shape.clone(), bytes).ok()?))
    });
    let file = safetensors::serialize(views.collect::<Option<Vec<_>>>()?, None).ok()?;
    Checkpoint::from_bytes("listing".as_ref(), &Bytes::new(file)).ok()
}
