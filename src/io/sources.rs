//! The files that a network, a tokenizer or an adapter was read from: whether they have changed, and their digest.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};

use super::{Checkpoint, MappedFile};
use crate::base::files;
use crate::tensor::Bytes;
use crate::{Error, Result};

/// A larger checkpoint is sampled, since to hash it would take longer than to load it.
const MAX_HASHED_BYTES: usize = 256 << 20;
const SAMPLE_BYTES: usize = 4096;

type Hash = [u8; 32];

#[derive(Default)]
pub struct Sources {
    mapped: Vec<Bytes>,
    /// Text files, which were read whole, so to change one does no harm to a render.
    texts: Vec<PathBuf>,
    hashes: OnceLock<Vec<Hash>>,
}

impl Sources {
    pub fn add_checkpoint(&mut self, checkpoint: &Checkpoint) {
        self.mapped.extend(checkpoint.files().iter().filter(|bytes| bytes.within::<MappedFile>().is_some()).cloned());
    }

    /// Adds a text file. One that is absent adds nothing to the digest.
    pub fn add_text(&mut self, path: &Path) {
        self.texts.push(path.into());
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.mapped.iter().filter_map(Bytes::within::<MappedFile>).try_for_each(|(file, _)| file.check_unchanged())
    }

    fn hashes(&self) -> &[Hash] {
        self.hashes.get_or_init(|| {
            let texts = self.texts.iter().flat_map(|path| files::read_text(path));
            let of_weights = |file| hash_checkpoint(file, MAX_HASHED_BYTES);
            self.mapped.iter().map(of_weights).chain(texts.map(|text| Sha256::digest(text).into())).collect()
        })
    }
}

/// All the files behind one render.
#[derive(Clone, Default)]
pub struct Inputs(pub Vec<Arc<Sources>>);

impl Inputs {
    pub fn check_unchanged(&self) -> Result<()> {
        self.0.iter().try_for_each(|sources| sources.check_unchanged())
    }

    /// Names a tensor of scales that is not finite, and its file. That may read gigabytes, so it is for after a failure.
    pub fn find_non_finite(&self) -> Option<Error> {
        self.0.iter().flat_map(|sources| &sources.mapped).find_map(|bytes| {
            let file = Checkpoint::from_bytes(bytes.within::<MappedFile>()?.0.path(), bytes).ok()?;
            Some(file.tensor_error(file.non_finite_companion()?, "is not finite"))
        })
    }

    /// Returns a digest of the files' content, and not of their names, times or order. Batch receipts store it.
    pub fn digest(&self) -> String {
        let hashes = BTreeSet::from_iter(self.0.iter().flat_map(|sources| sources.hashes()));
        format!("{:x}", hashes.into_iter().fold(Sha256::new(), Sha256::chain_update).finalize())[..16].to_owned()
    }
}

/// Hashes a file. Past `most` bytes, it hashes only the metadata and the start, middle and end of each tensor, since
/// training or merging changes a tensor throughout.
fn hash_checkpoint(file: &Bytes, most: usize) -> Hash {
    let parsed = (file.len() > most).then(|| Checkpoint::from_bytes("".as_ref(), file).ok()).flatten();
    let Some(checkpoint) = parsed else { return Sha256::digest(&**file).into() };
    let mut hash = Sha256::new_with_prefix(checkpoint.metadata_as_json());
    for (name, bytes) in checkpoint.stored() {
        hash.update(format!("{name} {}", bytes.len()));
        let last = bytes.len().saturating_sub(SAMPLE_BYTES);
        [0, last / 2, last].into_iter().for_each(|start| hash.update(&bytes[start..][..bytes.len() - last]));
    }
    hash.finalize().into()
}

#[cfg(test)]
mod tests {
    use safetensors::tensor::TensorView;

    use super::*;

    #[test]
    fn samples_tell_a_change_to_any_one_tensor() {
        let hash = |fills: [u8; 3]| {
            let data = [(fills[0], 100_000), (fills[1], 4), (fills[2], 50_000)].map(|(fill, bytes)| vec![fill; bytes]);
            let views = data.iter().map(|bytes| TensorView::new(safetensors::Dtype::F32, vec![bytes.len() / 4], bytes));
            let file = safetensors::serialize(["a", "b", "c"].into_iter().zip(views.flatten()), None).unwrap();
            hash_checkpoint(&Bytes::new(file), 0)
        };
        assert_eq!(BTreeSet::from([[0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1]].map(hash)).len(), 4);
    }
}
