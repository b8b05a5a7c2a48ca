//! The tensors of one quantised layer, each checked as it is read.

use std::fmt::Display;

use crate::io::header::Entry;
use crate::io::{Checkpoint, OTHER_FILE};
use crate::tensor::low_bit::{BAND_ROWS, scales_shape, word_offset};
use crate::tensor::{Bytes, DType, HostTensor};
use crate::{Error, Result};

/// Scales and low-rank branches come to gigabytes, so only this much of each is checked when its layer is read.
const CHECKED_BYTES: usize = 4096;

pub struct LowBitLayer {
    pub weight: HostTensor,
    /// The type of its codes. The weight is BF16 instead if kernels cannot take its shape.
    pub format: DType,
    /// The bias, if the file has it in an order of its own.
    pub bias: Option<HostTensor>,
    /// The last parts of the names that the scheme accounts for. The codes come first.
    pub tensors: &'static [&'static str],
}

#[derive(Clone, Copy)]
pub struct StoredLayer<'a> {
    pub file: &'a Checkpoint,
    pub name: &'a str,
}

impl<'a> StoredLayer<'a> {
    pub fn has(self, leaf: &str) -> bool {
        self.file.has(&format!("{}.{leaf}", self.name))
    }

    pub fn entry(self, leaf: &str) -> Result<&'a Entry> {
        self.file.entry(&format!("{}.{leaf}", self.name))
    }

    /// Returns the name of a tensor's type, as safetensors spells it.
    pub fn type_of(self, leaf: &str) -> Result<String> {
        Ok(self.entry(leaf)?.dtype.as_ref().map_or_else(String::clone, DType::to_string))
    }

    pub fn error(self, leaf: &str, cause: impl Display) -> Error {
        self.file.tensor_error(&format!("{}.{leaf}", self.name), cause).and(OTHER_FILE)
    }

    /// Returns the shape of a matrix of one of these types, with its columns counted in bytes.
    pub fn byte_shape(self, leaf: &str, types: &[&str]) -> Result<[usize; 2]> {
        let Entry { shape, bytes, .. } = self.typed(leaf, types)?;
        match shape[..] {
            [rows, _] if !bytes.is_empty() => Ok([rows, bytes.len() / rows]),
            _ => Err(self.error(leaf, format_args!("has shape {shape:?}, but should be a matrix"))),
        }
    }

    /// Refuses a tensor that is not flat and has another number of rows. Its size cannot show that it is transposed.
    pub fn check_rows(self, leaf: &str, rows: usize) -> Result<()> {
        match &self.entry(leaf)?.shape[..] {
            shape @ [found, _, ..] if *found != rows => {
                Err(self.error(leaf, format_args!("has shape {shape:?}, but its layer needs {rows} rows")))
            }
            _ => Ok(()),
        }
    }

    /// Returns a tensor of one of these types, which must have so many bytes, whatever its shape says.
    pub fn bytes(self, leaf: &str, types: &[&str], count: usize) -> Result<Bytes> {
        let Entry { shape, bytes, .. } = self.typed(leaf, types)?;
        let cause = || format!("has shape {shape:?}, which is {} bytes, but its layer needs {count}", bytes.len());
        if bytes.len() == count { Ok(bytes.clone()) } else { Err(self.error(leaf, cause())) }
    }

    /// Returns [`Self::bytes`] that are numbers of `dtype`, of which the first must be finite.
    pub fn numbers(self, leaf: &str, types: &[&str], dtype: DType, count: usize) -> Result<Bytes> {
        let bytes = self.bytes(leaf, types, dtype.bytes(count))?;
        match first_non_finite(dtype, &bytes[..bytes.len().min(CHECKED_BYTES)]) {
            Some(value) => Err(self.error(leaf, format_args!("holds {value}"))),
            None => Ok(bytes),
        }
    }

    fn typed(self, leaf: &str, types: &[&str]) -> Result<&'a Entry> {
        match self.type_of(leaf)? {
            found if types.contains(&&*found) => self.entry(leaf),
            found => Err(self.error(leaf, format_args!("is {found}, but should be {}", types.join(" or ")))),
        }
    }

    /// Returns so many floats as a vector, and reads only the first of them.
    pub fn vector(self, leaf: &str, count: usize) -> Result<HostTensor> {
        const TYPES: [&str; 3] = ["F32", "BF16", "F16"];
        let dtype = self.typed(leaf, &TYPES)?.dtype.clone().expect("it is one of those");
        Ok(HostTensor::new(dtype, 1, count, self.numbers(leaf, &TYPES, dtype, count)?))
    }

    /// Reads a short vector, whose values must all be finite.
    pub fn values(self, leaf: &str, count: usize) -> Result<Vec<f32>> {
        let values = self.vector(leaf, count)?.values();
        match values.iter().find(|value| !value.is_finite()) {
            Some(value) => Err(self.error(leaf, format_args!("holds {value}"))),
            None => Ok(values),
        }
    }

    /// Reads a vector that the layer need not have.
    pub fn optional(self, leaf: &str, count: usize) -> Result<Option<Vec<f32>>> {
        self.has(leaf).then(|| self.values(leaf, count)).transpose()
    }
}

/// Returns the first number that is not finite. Those of MXFP8 are its exponents.
pub fn first_non_finite(dtype: DType, bytes: &[u8]) -> Option<f32> {
    if dtype == DType::MXFP8 {
        return bytes.contains(&u8::MAX).then_some(f32::NAN);
    }
    let mut buffer = [0.0; 1024];
    bytes.chunks(dtype.bytes(buffer.len())).find_map(|bytes| {
        let values = &mut buffer[..bytes.len() / dtype.bytes(1)];
        dtype.decode(bytes, values);
        values.iter().copied().find(|value| !value.is_finite())
    })
}

pub fn vector(values: Vec<f32>) -> HostTensor {
    HostTensor::from_values(DType::F32, values.len(), values)
}

/// Makes the tiles of scale words for `codes`, from `word(row, run)`.
pub fn scale_tiles(codes: &HostTensor, word: impl Fn(usize, usize) -> [u8; 4] + Send + Sync + 'static) -> HostTensor {
    let (rows, (bands, words)) = (codes.rows, scales_shape(codes.dtype, codes.rows, codes.cols));
    HostTensor::gathered(DType::F32, bands, words, move |band, bytes| {
        for row in band * BAND_ROWS..rows.min((band + 1) * BAND_ROWS) {
            (0..words / BAND_ROWS).for_each(|run| bytes[word_offset(row, run)..][..4].copy_from_slice(&word(row, run)));
        }
    })
}
