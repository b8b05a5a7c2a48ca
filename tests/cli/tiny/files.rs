//! A tree of files, built in memory and then written once.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::containers::{json_bytes, safetensors, shards};
use super::tensor::Checkpoint;

#[derive(Default)]
pub struct Files(BTreeMap<String, Vec<u8>>);

impl Files {
    pub fn put(&mut self, path: impl Into<String>, bytes: impl Into<Vec<u8>>) {
        self.0.insert(path.into(), bytes.into());
    }

    pub fn configs<const N: usize>(&mut self, folder: &str, configs: [(&str, Value); N]) {
        self.0.extend(configs.map(|(file, config)| (format!("{folder}/{file}"), json_bytes(config))));
    }

    /// Writes `stem.safetensors`.
    pub fn network(&mut self, stem: &str, checkpoint: &Checkpoint) {
        self.put(format!("{stem}.safetensors"), safetensors(checkpoint));
    }

    /// Writes a shard for each part, and their index. A network in one part is a plain file.
    pub fn sharded(&mut self, stem: &str, parts: &[Checkpoint]) {
        if let [whole] = parts {
            return self.network(stem, whole);
        }
        let (folder, stem) = stem.rsplit_once('/').unwrap();
        self.0.extend(shards(parts, stem).into_iter().map(|(file, bytes)| (format!("{folder}/{file}"), bytes)));
    }

    /// Copies what mold would download from one folder to another: no configs, and no shard index.
    pub fn as_mold_has(&mut self, from: &str, to: &str) {
        let installed = self.0.iter().filter_map(|(path, bytes)| {
            let file = path.strip_prefix(from)?.strip_prefix('/')?;
            let kept = file.ends_with(".safetensors") || file == "tokenizer.json";
            kept.then(|| (format!("{to}/{file}"), bytes.clone()))
        });
        self.0.extend(installed.collect::<Vec<_>>());
    }

    pub fn copy(&mut self, from: &str, to: &str) {
        let moved = |path: &str| Some(format!("{to}/{}", path.strip_prefix(from)?.strip_prefix('/')?));
        let copies = Vec::from_iter(self.0.iter().filter_map(|(path, bytes)| Some((moved(path)?, bytes.clone()))));
        self.0.extend(copies);
    }

    pub fn remove(&mut self, path: &str) {
        self.0.remove(path).unwrap();
    }

    /// The folder appears whole, by a rename, so test processes can race to make it.
    pub fn install(&self, parent: &Path) -> PathBuf {
        let digest =
            self.0.iter().fold(Sha256::new(), |hash, (path, bytes)| hash.chain_update(path).chain_update(bytes));
        let root = parent.join(format!("tiny-{:.16x}", digest.finalize()));
        if !root.exists() {
            let staging = tempfile::tempdir_in(parent).unwrap();
            for (path, bytes) in &self.0 {
                let path = staging.path().join(path);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, bytes).unwrap();
            }
            if let Err(error) = fs::rename(staging.path(), &root) {
                assert!(root.exists(), "cannot create {}: {error}", root.display());
            }
        }
        root
    }
}
