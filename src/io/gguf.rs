//! The GGUF container, versions 2 and 3, little-endian.
//!
//! A header is a list of typed key-value pairs, then a list of tensors. No count in it is trusted: each is checked
//! against a limit or the bytes that remain before anything is allocated or looped over.

use std::path::Path;

use bytemuck::Pod;
use serde_json::{Map, Value};

use super::MappedFile;
use super::header::{Contents, Entry, Fault, MAX_RANK, MAX_TENSORS, truncated};
use crate::Error;
use crate::tensor::{Bytes, DType};

/// The largest real files have 10 MB of vocabulary.
const MAX_HEADER_BYTES: usize = 100_000_000;
/// The most items in all arrays together. Mistral's vocabulary and merges have about 530,000.
const MAX_ARRAY_ITEMS: u64 = 10_000_000;
const MAX_ARRAY_DEPTH: usize = 4;

#[rustfmt::skip]
const UNSUPPORTED_TYPES: [(u32, &str); 19] = [
    (9, "Q8_1"), (15, "Q8_K"), (16, "IQ2_XXS"), (17, "IQ2_XS"), (18, "IQ3_XXS"), (19, "IQ1_S"), (21, "IQ3_S"),
    (22, "IQ2_S"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"), (29, "IQ1_M"), (34, "TQ1_0"),
    (35, "TQ2_0"), (39, "MXFP4"), (40, "NVFP4"), (41, "Q1_0"),
];

type Result<T, E = String> = std::result::Result<T, E>;

/// Returns the metadata whose keys start with `prefix`, by the rest of each key, with every array whole.
pub fn gguf_metadata(path: &Path, prefix: &str) -> crate::Result<Map<String, Value>> {
    let file = MappedFile::open(path)?;
    let read = || {
        let (mut header, mut metadata) = (Cursor::new(file.as_ref()), Map::new());
        let (_, key_count) = header.start()?;
        for _ in 0..key_count {
            let (key, kind) = (header.text()?, header.number()?);
            header.keeps_arrays = key.starts_with(prefix);
            let value = header.value(kind, 0)?;
            metadata.extend(key.strip_prefix(prefix).map(|rest| (rest.into(), value)));
        }
        Ok(metadata)
    };
    let metadata = read().map_err(|(Fault::Damaged(cause) | Fault::Unsupported(cause))| Error::file(path, cause));
    file.check_unchanged().and(metadata.map_err(|error| error.and("Use another file")))
}

pub(super) fn parse(file: &Bytes) -> Result<Contents, Fault> {
    let mut header = Cursor::new(file);
    let (tensor_count, key_count) = header.start()?;

    let mut contents = Contents::default();
    for _ in 0..key_count {
        let (key, kind) = (header.text()?, header.number()?);
        contents.metadata.insert(key, header.value(kind, 0)?);
    }
    let alignment = match contents.metadata.get("general.alignment") {
        None => 32,
        Some(value) => (value.as_u64().filter(|n| n.is_power_of_two()))
            .ok_or_else(|| format!("is damaged: general.alignment is {value}"))?,
    };

    let listed = (0..tensor_count).map(|_| header.tensor()).collect::<Result<Vec<_>>>()?;
    let data_start = (header.at as u64).next_multiple_of(alignment);
    let mut ranges = Vec::new();
    for Listed { name, shape, kind, offset } in listed {
        let data = match dtype(kind) {
            Ok(dtype) => {
                let size = byte_size(dtype, &shape).filter(|_| offset.is_multiple_of(alignment));
                let start = data_start.checked_add(offset).map(|start| start as usize);
                let range = start.zip(size).and_then(|(start, size)| Some(start..start.checked_add(size)?));
                let damaged = || format!("is damaged: tensor {name:?} cannot be {dtype} {shape:?} at {offset}");
                let range = range.ok_or_else(damaged)?;
                if range.end > file.len() {
                    return Err(truncated(file.len(), format_args!("at least {}", range.end)).into());
                }
                ranges.push((range.start, range.end));
                Ok((dtype, file.slice(range)))
            }
            Err(name) => Err(name),
        };
        let shape = true_shape(&contents, &name, shape)?;
        let bytes = data.as_ref().map_or_else(|_| file.slice(0..0), |(_, bytes)| bytes.clone());
        contents.tensors.push((name, Entry { shape, dtype: data.map(|(dtype, _)| dtype), bytes }));
    }
    ranges.sort_unstable();
    if ranges.windows(2).any(|pair| pair[0].1 > pair[1].0) {
        return Err(Fault::Damaged("is damaged: two tensors overlap".into()));
    }
    Ok(contents)
}

/// Returns our type for a ggml type id, or else its name.
fn dtype(id: u32) -> Result<DType> {
    Ok(match id {
        0 => DType::F32,
        1 => DType::F16,
        2 => DType::Q4_0,
        3 => DType::Q4_1,
        6 => DType::Q5_0,
        7 => DType::Q5_1,
        8 => DType::Q8_0,
        10 => DType::Q2_K,
        11 => DType::Q3_K,
        12 => DType::Q4_K,
        13 => DType::Q5_K,
        14 => DType::Q6_K,
        20 => DType::IQ4_NL,
        23 => DType::IQ4_XS,
        30 => DType::BF16,
        _ => {
            let named = UNSUPPORTED_TYPES.iter().find(|(known, _)| *known == id);
            return Err(named.map_or_else(|| format!("ggml type {id}"), |(_, name)| name.to_string()));
        }
    })
}

/// Returns a tensor's true shape, which converters note when they fold a matrix so that its rows are whole blocks.
fn true_shape(contents: &Contents, name: &str, stored: Vec<usize>) -> Result<Vec<usize>> {
    let Some(noted) = contents.metadata.get(&format!("comfy.gguf.orig_shape.{name}")) else { return Ok(stored) };
    let shape = serde::Deserialize::deserialize(noted).ok();
    shape
        .filter(|shape: &Vec<usize>| value_count(shape) == value_count(&stored))
        .ok_or_else(|| format!("is damaged: tensor {name:?} is stored as {stored:?}, so its shape cannot be {noted}"))
}

fn value_count(shape: &[usize]) -> Option<usize> {
    shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size))
}

/// Returns `None` if rows are not whole blocks, or the size overflows.
fn byte_size(dtype: DType, shape: &[usize]) -> Option<usize> {
    let (block_values, block_bytes) = dtype.block();
    let values = value_count(shape)?;
    shape.last().unwrap_or(&1).is_multiple_of(block_values).then_some((values / block_values).checked_mul(block_bytes)?)
}

struct Listed {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: u64,
}

struct Cursor<'a> {
    file: &'a [u8],
    at: usize,
    /// The number of array items read so far.
    items: u64,
    /// Whether long arrays and their strings are kept. Otherwise they read as null, since a vocabulary is seldom needed.
    keeps_arrays: bool,
}

impl<'a> Cursor<'a> {
    fn new(file: &'a [u8]) -> Self {
        Self { file, at: 4, items: 0, keeps_arrays: false }
    }

    /// Reads the version, and returns the numbers of tensors and of metadata keys.
    fn start(&mut self) -> Result<(u64, u64), Fault> {
        let version: u32 = self.number()?;
        if !(2..=3).contains(&version) {
            let cause = format!("is GGUF version {version}, and only little-endian versions 2 and 3 are read");
            return Err(Fault::Unsupported(cause));
        }
        Ok((self.count("tensors")?, self.count("metadata keys")?))
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        let end = self.at.saturating_add(count as usize);
        if end > MAX_HEADER_BYTES {
            return Err(format!("is damaged: its header is longer than the limit of {MAX_HEADER_BYTES} bytes"));
        }
        let bytes = self.file.get(self.at..end).ok_or_else(|| truncated(self.file.len(), "more"))?;
        self.at = end;
        Ok(bytes)
    }

    fn number<T: Pod>(&mut self) -> Result<T> {
        self.take(size_of::<T>() as u64).map(bytemuck::pod_read_unaligned)
    }

    fn count(&mut self, what: &str) -> Result<u64> {
        match self.number()? {
            count if count <= MAX_TENSORS as u64 => Ok(count),
            count => Err(format!("is damaged: it claims {count} {what}, and the limit is {MAX_TENSORS}")),
        }
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        self.number().and_then(|length| self.take(length))
    }

    fn text(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.string()?).into_owned())
    }

    /// Reads a value. An array counts as long if it is longer than a shape.
    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => self.number::<u8>()?.into(),
            1 => self.number::<i8>()?.into(),
            2 => self.number::<u16>()?.into(),
            3 => self.number::<i16>()?.into(),
            4 => self.number::<u32>()?.into(),
            5 => self.number::<i32>()?.into(),
            6 => self.number::<f32>()?.into(),
            7 => (self.number::<u8>()? != 0).into(),
            8 if depth > 0 && !self.keeps_arrays => self.string().map(|_| Value::Null)?,
            8 => self.text()?.into(),
            9 if depth < MAX_ARRAY_DEPTH => {
                let (element, count): (u32, u64) = (self.number()?, self.number()?);
                if depth == 0 && count <= MAX_RANK as u64 {
                    return (0..count).map(|_| self.value(element, depth + 1)).collect();
                }
                // Every element takes a byte at least, so an absurd count fails here rather than after a long loop.
                Cursor { ..*self }.take(count)?;
                self.items = self.items.saturating_add(count);
                if self.items > MAX_ARRAY_ITEMS {
                    return Err(format!("is damaged: its metadata has more than the limit of {MAX_ARRAY_ITEMS} items"));
                }
                if self.keeps_arrays {
                    return (0..count).map(|_| self.value(element, depth + 1)).collect();
                }
                (0..count).try_for_each(|_| self.value(element, depth + 1).map(drop))?;
                Value::Null
            }
            9 => return Err(format!("is damaged: its metadata nests arrays more than {MAX_ARRAY_DEPTH} deep")),
            10 => self.number::<u64>()?.into(),
            11 => self.number::<i64>()?.into(),
            12 => self.number::<f64>()?.into(),
            _ => return Err(format!("is damaged: its metadata has a value of unknown type {kind}")),
        })
    }

    fn tensor(&mut self) -> Result<Listed> {
        let (name, rank): (_, u32) = (self.text()?, self.number()?);
        if rank as usize > MAX_RANK {
            return Err(format!("is damaged: tensor {name:?} claims {rank} dimensions"));
        }
        let mut shape = (0..rank).map(|_| Ok(self.number::<u64>()? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse(); // stored innermost first
        Ok(Listed { name, shape, kind: self.number()?, offset: self.number()? })
    }
}
