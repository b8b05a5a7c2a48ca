//! The tensors of one network, whichever container and however many shards they are in.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::Value;

use super::header::{Contents, Entry, Fault, MAX_RANK, MAX_TENSORS};
use super::{MappedFile, gguf, is_companion, safetensors, shards};
use crate::base::message::Message;
use crate::tensor::{Bytes, DType, HostTensor};
use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 512;

/// A file that has all the bytes that its header lists was downloaded whole, so to download it again would not help.
pub const OTHER_FILE: &str = "It is incomplete or a variant that fluxcore does not know: use another file";
const DOWNLOAD_AGAIN: &str = "Download the file again";

/// A network's tensors. Opening a checkpoint maps the files and reads their headers, and nothing more.
#[derive(Clone)]
pub struct Checkpoint {
    /// The file, or the first shard.
    path: PathBuf,
    /// What [`Self::descend`] removed from every name. Messages put it back.
    pub(super) prefix: String,
    /// The error for the first of any absent trailing shards. It is raised only once a tensor is not found.
    absent_shard: Option<Error>,
    tensors: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, Value>,
    /// The descriptions of quantised layers that the metadata lists, once they have been parsed.
    pub(super) listed: OnceLock<Value>,
    files: Vec<Bytes>,
}

impl Checkpoint {
    /// Opens a GGUF or safetensors file, any one shard, a shard index, or a folder of one network.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_shards(&shards::resolve(path)?)
    }

    /// Opens one or more shards. The last may be absent, since a text encoder's last layers are never read.
    pub fn open_shards(files: &[PathBuf]) -> Result<Self> {
        let mut checkpoint = Self::in_memory(&files[0], []);
        for (index, file) in files.iter().enumerate() {
            if files.len() > 1 && !file.exists() {
                let cause = format!("no such file. It is shard {} of {}: download it too", index + 1, files.len());
                if index == 0 || files[index..].iter().any(|later| later.exists()) {
                    return Err(Error::file(file, cause));
                }
                checkpoint.absent_shard = Some(Error::file(file, cause));
                break;
            }
            checkpoint.add(file, &Bytes::new(MappedFile::open(file)?))?;
        }
        Ok(checkpoint)
    }

    /// Fails if a shard is absent. A reader that counts layers needs this, since it would not miss the last ones.
    pub fn require_all_shards(&self) -> Result<()> {
        self.absent_shard.clone().map_or(Ok(()), Err)
    }

    /// Parses a checkpoint from the bytes of one file. `path` only names it in messages.
    pub fn from_bytes(path: &Path, bytes: &Bytes) -> Result<Self> {
        let mut checkpoint = Self::in_memory(path, []);
        checkpoint.add(path, bytes).map(|()| checkpoint)
    }

    fn add(&mut self, path: &Path, bytes: &Bytes) -> Result<()> {
        let contents = parse(bytes).map_err(|cause| Error::file(path, cause))?;
        self.files.push(bytes.clone());
        if self.tensors.len() + contents.tensors.len() > MAX_TENSORS {
            return Err(Error::file(path, format_args!("has more than the limit of {MAX_TENSORS} tensors")));
        }
        let is_absurd = |(name, entry): &(String, Entry)| name.len() > MAX_NAME_BYTES || entry.shape.len() > MAX_RANK;
        if contents.tensors.iter().any(is_absurd) {
            let limits = format!("a name of {MAX_NAME_BYTES} bytes, or {MAX_RANK} dimensions");
            return Err(Error::file(path, format_args!("has a tensor past the limit of {limits}. {OTHER_FILE}")));
        }
        self.metadata.extend(contents.metadata);
        for (name, entry) in contents.tensors {
            if self.tensors.contains_key(&name) {
                return Err(Error::file(path, format_args!("tensor {name:?} appears twice. {OTHER_FILE}")));
            }
            self.tensors.insert(name, entry);
        }
        Ok(())
    }

    /// Makes a checkpoint from each tensor's name, shape and data. `path` only names it in messages.
    pub fn in_memory(path: &Path, tensors: impl IntoIterator<Item = (String, Vec<usize>, DType, Bytes)>) -> Self {
        let entry = |(name, shape, dtype, bytes)| (name, Entry { shape, dtype: Ok(dtype), bytes });
        let tensors = tensors.into_iter().map(entry).collect();
        let (prefix, metadata) = (String::new(), BTreeMap::new());
        Self {
            path: path.into(),
            prefix,
            absent_shard: None,
            tensors,
            metadata,
            listed: OnceLock::new(),
            files: vec![],
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn files(&self) -> &[Bytes] {
        &self.files
    }

    /// Returns the name and the bytes of each tensor that can be part of a weight.
    pub(super) fn stored(&self) -> impl Iterator<Item = (&str, &Bytes)> {
        let is_packed = |name: &str| ["weight", "weight_scale", "absmax"].iter().any(|end| name.ends_with(end));
        let tensors = self.tensors.iter().filter(move |(name, entry)| entry.dtype.is_ok() || is_packed(name));
        tensors.map(|(name, entry)| (name.as_str(), &entry.bytes))
    }

    pub(super) fn metadata_as_json(&self) -> String {
        serde_json::to_string(&self.metadata).expect("it is plain data")
    }

    pub(crate) fn error(&self, message: impl Into<Message>) -> Error {
        Error::file(&self.path, message)
    }

    /// Keeps only the tensors under the first of `prefixes` that any has, and removes it from their names.
    pub fn descend(&mut self, prefixes: &[&str]) {
        if let Some(prefix) = prefixes.iter().find(|prefix| self.has_prefix(prefix)) {
            let rename = |(name, entry): (String, _)| Some((name.strip_prefix(prefix)?.to_owned(), entry));
            self.tensors = std::mem::take(&mut self.tensors).into_iter().filter_map(rename).collect();
            self.prefix += prefix;
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn has_prefix(&self, prefix: &str) -> bool {
        self.under(prefix).next().is_some()
    }

    /// Returns each tensor's name, shape and format.
    pub fn listing(&self) -> impl Iterator<Item = (&str, &[usize], Result<DType, &str>)> {
        self.tensors.iter().map(|(name, Entry { shape, dtype, .. })| {
            (name.as_str(), shape.as_slice(), dtype.as_ref().copied().map_err(String::as_str))
        })
    }

    /// Returns one more than the highest `N` in any name that starts `prefix.N.`, so a gap shows as a missing tensor.
    pub fn count(&self, prefix: &str) -> usize {
        let prefix = format!("{prefix}.");
        let indices = self.under(&prefix).filter_map(|rest| rest.split('.').next()?.parse::<u16>().ok());
        indices.max().map_or(0, |last| usize::from(last) + 1)
    }

    /// Returns a scalar from a GGUF file's metadata, or a string from a safetensors file's.
    pub fn metadata(&self, key: &str) -> Option<&Value> {
        self.metadata.get(key)
    }

    /// Returns the rows of a tensor and the size of its second dimension. For a packed weight they count its values.
    pub fn dimensions(&self, name: &str) -> Result<(usize, usize)> {
        if let Some(layer) = name.strip_suffix(".weight").map(|layer| self.low_bit_layer(layer)).transpose()?.flatten()
        {
            return Ok((layer.weight.rows, layer.weight.cols));
        }
        match self.entry(name)?.shape[..] {
            [rows, cols, ..] if rows > 0 && cols > 0 => Ok((rows, cols)),
            ref shape => Err(self.tensor_error(name, format_args!("has shape {shape:?}, but should be a matrix"))),
        }
    }

    /// Returns a tensor that must have `shape`, give or take trailing ones. All dimensions after the first become
    /// columns, and a vector is one row.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<HostTensor> {
        let entry = self.entry(name)?;
        let fix = "Use a file in F32, F16, BF16, FP8, INT8, NVFP4, NF4, Q4_0 to Q8_0, Q2_K to Q6_K, IQ4_NL or IQ4_XS";
        let unsupported = |dtype| self.tensor_error(name, format_args!("is {dtype}, which is not supported. {fix}"));
        let (dtype, bytes) = (entry.dtype.clone().map_err(unsupported)?, entry.bytes.clone());
        if !entry.shape.strip_prefix(shape).is_some_and(|rest| rest.iter().all(|&size| size == 1)) {
            let cause = format!("has shape {:?}, but the rest of the model needs {shape:?}", entry.shape);
            return Err(self.tensor_error(name, cause).and(OTHER_FILE));
        }
        let (rows, count) = (if shape.len() > 1 { shape[0] } else { 1 }, shape.iter().product());
        Ok(HostTensor::new(dtype, 1, count, bytes).reshaped(rows, count / rows))
    }

    /// Returns `layer.weight` with any scales applied, and `layer.bias` if it is `biased`. The layer must have nothing
    /// else: to ignore a tensor would give a wrong picture.
    pub fn layer(&self, layer: &str, shape: &[usize], biased: bool) -> Result<(HostTensor, Option<HostTensor>)> {
        let (weight, bias, others) = match self.low_bit_layer(layer)? {
            None => (self.scaled_weight(layer, shape)?, None, &[][..]),
            Some(read) if [read.weight.rows, read.weight.cols] == shape => (read.weight, read.bias, read.tensors),
            Some(read) => {
                let found = [read.weight.rows, read.weight.cols];
                let cause = format!("packs a matrix of {found:?}, but the rest of the model needs {shape:?}");
                return Err(self.tensor_error(&format!("{layer}.{}", read.tensors[0]), cause).and(OTHER_FILE));
            }
        };
        let expected =
            |rest: &str| rest == "weight" || rest == "bias" && biased || is_companion(rest) || others.contains(&rest);
        if let Some(extra) = self.under(&format!("{layer}.")).find(|rest| !expected(rest)) {
            let cause = format!("has an unexpected tensor {:?}", format!("{layer}.{extra}"));
            return Err(self.error(format_args!("{cause}, so it is a variant that is not supported")));
        }
        let plain_bias = || self.tensor(&format!("{layer}.bias"), &shape[..1]);
        Ok((weight, biased.then(|| bias.map_or_else(plain_bias, Ok)).transpose()?))
    }

    /// Returns the weight of a layer that has no bias.
    pub fn weight(&self, layer: &str, shape: &[usize]) -> Result<HostTensor> {
        Ok(self.layer(layer, shape, false)?.0)
    }

    pub(super) fn tensor_error(&self, name: &str, cause: impl Display) -> Error {
        self.error(format_args!("tensor {}{name} {cause}", self.prefix))
    }

    pub(super) fn entry(&self, name: &str) -> Result<&Entry> {
        let missing = || self.tensor_error(name, format_args!("is missing. {OTHER_FILE}"));
        self.tensors.get(name).ok_or_else(|| self.absent_shard.clone().unwrap_or_else(missing))
    }

    /// Returns the rest of each name that starts with `prefix`.
    pub(super) fn under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.tensors.range(prefix.to_owned()..).map_while(move |(name, _)| name.strip_prefix(prefix))
    }
}

/// Reads one file's header. The format is told by content, not by name. An error has the cause and the fix.
fn parse(bytes: &Bytes) -> Result<Contents, String> {
    let outcome = match &bytes[..] {
        [b'G', b'G', b'U', b'F', ..] => gguf::parse(bytes),
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::parse(bytes),
        other => {
            let (what, fix) = describe(other);
            return Err(format!("is {what}, not a GGUF or safetensors file. {fix}"));
        }
    };
    outcome.map_err(|fault| match fault {
        Fault::Damaged(cause) => format!("{cause}. {DOWNLOAD_AGAIN}"),
        Fault::Unsupported(cause) => format!("{cause}. Use another file of the same model"),
    })
}

/// Returns what a file is, and what to do about it.
fn describe(bytes: &[u8]) -> (&'static str, &'static str) {
    const NAME_A_MODEL: &str = "Name a model's file or folder, or a tag from `fluxcore list`";
    match bytes.trim_ascii_start() {
        _ if bytes.is_empty() => ("empty", DOWNLOAD_AGAIN),
        text if text.starts_with(b"version https://git-lfs") => {
            ("a Git LFS pointer", "Download it with `git lfs pull`")
        }
        [b'<', ..] => ("a web page", "Download the file itself, and not the page about it"),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            ("a pickle or zip archive", "Use the model's .safetensors or .gguf file")
        }
        _ if image::guess_format(bytes).is_ok() => ("a picture", NAME_A_MODEL),
        _ if bytes.len() < 9 => ("truncated", DOWNLOAD_AGAIN),
        [b'{' | b'[', ..] => ("JSON", NAME_A_MODEL),
        [0, 0, 0, 0, 0, 0, 0, 0, ..] => ("blank, as an unfinished download is", DOWNLOAD_AGAIN),
        _ => ("of an unknown format", NAME_A_MODEL),
    }
}
