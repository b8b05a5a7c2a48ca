//! Tells whether two hosts have the same file or setting, without showing either a path or a secret of the other's.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fs, io};

use sha2::{Digest, Sha256};

use crate::engine::resolve::Source;
use crate::{Error, Request, Result};

/// Training, merging or quantising changes a file throughout, so samples of it are enough.
const SAMPLES: u64 = 32;
const SAMPLE_BYTES: u64 = 16 << 10;
/// A diffusers folder has each part one level down.
const FOLDER_DEPTH: u32 = 2;

pub fn text_digest(text: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(text))
}

/// Returns the digest of each file or folder that a request names and that this host has, by its flag.
pub fn file_digests(request: &Request) -> Result<BTreeMap<String, String>> {
    fn path_of(model: &str) -> Option<&Path> {
        matches!(Source::new(model), Ok(Source::Folder(_) | Source::Transformer(_))).then_some(model.as_ref())
    }
    let mut named = Vec::from_iter(request.replacements().map(|(part, path)| (part.flag(), &**path)));
    named.extend(request.embedders.as_deref().map(|path| ("--embedders".into(), path)));
    named.extend(path_of(&request.model).map(|path| ("--model".into(), path)));
    named.extend(request.loras.iter().zip(1..).map(|(lora, number)| (format!("--lora {number}"), &*lora.path)));
    for (control, number) in request.controls.iter().zip(1..) {
        named
            .extend(control.model.as_deref().and_then(path_of).map(|path| (format!("--control-model {number}"), path)));
    }
    named.into_iter().filter(|(_, path)| path.exists()).map(|(flag, path)| Ok((flag, digest_of(path)?))).collect()
}

pub fn digest_of(path: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    sample(path, FOLDER_DEPTH, &mut hash).map_err(|error| Error::unreadable(path, error))?;
    Ok(format!("{:x}", hash.finalize()))
}

fn sample(path: &Path, depth: u32, hash: &mut Sha256) -> io::Result<()> {
    if path.is_dir() && depth > 0 {
        let mut inside = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        inside.sort();
        let is_hidden = |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let is_read =
            |path: &Path| path.extension().is_some_and(|end| end == "safetensors" || end == "gguf" || end == "json");
        let mut counted = inside.iter().filter(|path| !is_hidden(path) && (path.is_dir() || is_read(path)));
        return counted.try_for_each(|path| sample(path, depth - 1, hash));
    }
    if path.is_file() {
        let file = fs::File::open(path)?;
        let length = file.metadata()?.len();
        let mut bytes = vec![0; SAMPLE_BYTES.min(length) as usize];
        hash.update(length.to_le_bytes());
        for index in 0..SAMPLES {
            file.read_exact_at(&mut bytes, (length - SAMPLE_BYTES.min(length)) * index / (SAMPLES - 1))?;
            hash.update(&bytes);
        }
    }
    Ok(())
}
