//! The safetensors container. The crate validates the header; the sizes are checked here, to say what is wrong.

use ::safetensors::Dtype;
use ::safetensors::tensor::Metadata;

use super::header::{Contents, DESCRIPTION, Entry, Fault, truncated};
use crate::base::files;
use crate::tensor::{Bytes, DType};

/// The format's own limit.
const MAX_HEADER_BYTES: usize = 100_000_000;
const MAX_DESCRIPTION_BYTES: usize = 4096;

/// Parses a header. `file` has at least the eight bytes of the header's length.
pub(super) fn parse(file: &Bytes) -> Result<Contents, Fault> {
    let length = u64::from_le(bytemuck::pod_read_unaligned(&file[..8])) as usize;
    if length > MAX_HEADER_BYTES {
        return Err(format!("is damaged: its header claims {length} bytes, and the limit is {MAX_HEADER_BYTES}").into());
    }
    let start = 8 + length;
    let header = file.get(8..start).ok_or_else(|| truncated(file.len(), start))?;
    files::check_json_size(header)?;
    let header: Metadata = serde_json::from_slice(header).map_err(|error| {
        match error.to_string().strip_prefix("unknown variant ").and_then(|rest| rest.split(',').next()) {
            Some(dtype) => Fault::Unsupported(format!("has tensors of the type {dtype}, which is not supported")),
            None => Fault::Damaged(format!("has a damaged header: {error}")),
        }
    })?;
    if header.data_len() > file.len() - start {
        return Err(truncated(file.len(), start.saturating_add(header.data_len())).into());
    }

    let mut descriptions = Vec::new();
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F8_E4M3 => Ok(DType::F8_E4M3),
            Dtype::F8_E5M2 => Ok(DType::F8_E5M2),
            other => Err(format!("{other:?}")),
        };
        let bytes = file.slice(start + info.data_offsets.0..start + info.data_offsets.1);
        if name.ends_with(DESCRIPTION) && bytes.len() <= MAX_DESCRIPTION_BYTES {
            descriptions.extend(serde_json::from_slice(&bytes).map(|json| (name.clone(), json)));
        }
        let alpha = name.ends_with(".alpha").then(|| number(info.dtype, &bytes)).flatten();
        let (dtype, bytes) = alpha.map_or((dtype, bytes), |x| (Ok(DType::F32), Bytes::new(x.to_le_bytes())));
        (name, Entry { shape: info.shape.clone(), dtype, bytes })
    });
    let metadata = header.metadata().iter().flatten().map(|(key, text)| (key.clone(), text.as_str().into()));
    Ok(Contents { tensors: tensors.collect(), metadata: metadata.chain(descriptions).collect() })
}

/// Reads a lone number of a type that weights never have. Trainers save an adapter's alpha in any type.
fn number(dtype: Dtype, bytes: &[u8]) -> Option<f32> {
    match dtype {
        Dtype::I64 => Some(i64::from_le_bytes(bytes.try_into().ok()?) as f32),
        Dtype::I32 => Some(i32::from_le_bytes(bytes.try_into().ok()?) as f32),
        Dtype::F64 => Some(f64::from_le_bytes(bytes.try_into().ok()?) as f32),
        _ => None,
    }
}
