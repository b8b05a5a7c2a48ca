//! The adapters of a request.

use std::path::PathBuf;
use std::sync::Arc;

use super::Model;
use super::memo::{Fingerprint, Memo};
use crate::flux::lora::{Adapter, PEFT_CONFIG};
use crate::graph::adapters::Adapters;
use crate::io::Stamp;
use crate::{Error, Result};

/// A LoRA, LoKr, LoHa, DoRA or full difference, in a safetensors file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Lora {
    /// The file, or a folder that holds only it.
    pub path: PathBuf,
    /// How strongly it applies, from -10 to 10. 1 is as it was trained.
    pub scale: f32,
}

impl Lora {
    /// The most in one request.
    pub const MAX_COUNT: usize = 16;

    /// The adapter at `path`, applied with `scale`.
    pub fn new(path: impl Into<PathBuf>, scale: f32) -> Self {
        Self { path: path.into(), scale }
    }

    pub(super) fn check(all: &[Self]) -> Result<()> {
        if all.len() > Self::MAX_COUNT {
            return Err(Error::request(format_args!(
                "--lora is given {} times, and the limit is {}",
                all.len(),
                Self::MAX_COUNT
            )));
        }
        all.iter().try_for_each(|lora| super::settings::within("--lora-scale", lora.scale, -10.0..=10.0).map(drop))
    }
}

/// A request's adapters, bound to its model.
#[derive(Clone, Default)]
pub struct Bound {
    pub image: Arc<Adapters>,
    pub text: Arc<Adapters>,
    /// For each adapter, what was applied and what was not.
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    files: Vec<(PathBuf, Option<Stamp>)>,
}

impl Bound {
    /// `name` is the model's.
    pub fn get(memo: &Memo, loras: &[Lora], model: &Model, name: &str) -> Result<Self> {
        if loras.is_empty() {
            return Ok(Self::default());
        }
        // The memo holds the networks too, so their addresses cannot come to mean others.
        let networks = Vec::from_iter(model.text.encoders().into_iter().chain([model.transformer.clone() as _]));
        let addresses = Vec::from_iter(networks.iter().map(|network| Arc::as_ptr(network).addr()));
        let paths = loras.iter().flat_map(|lora| [lora.path.clone(), lora.path.with_file_name(PEFT_CONFIG)]);
        let files = Vec::from_iter(paths.flat_map(|path| Stamp::all_behind(&path)));
        let fingerprint = Fingerprint { part: None, name: format!("{loras:?} on {addresses:?}"), files: files.clone() };
        Ok(Self { files, ..memo.get(fingerprint, || Ok((Self::new(loras, model, name)?, networks)))?.0 })
    }

    /// A job may wait long in a queue, and to touch a mapped file that has been cut short would end the process.
    pub fn check_unchanged(&self) -> Result<()> {
        match self.files.iter().find(|(path, stamp)| stamp.is_some_and(|stamp| stamp.is_overwritten(path))) {
            Some((path, _)) => Err(Error::file(path, "was overwritten while the request waited. Try again")),
            None => Ok(()),
        }
    }

    fn new(loras: &[Lora], model: &Model, name: &str) -> Result<Self> {
        let (targets, (mut notes, mut warnings)) =
            ([model.transformer.targets(), model.text.targets()], <(Vec<_>, Vec<_>)>::default());
        let [mut image, mut text] = Default::default();
        for Lora { path, scale } in loras {
            let adapter = Adapter::open(path)?;
            let left_out = adapter.apply(*scale, name, &mut [(&targets[0], &mut image), (&targets[1], &mut text)])?;
            let (path, all) = (path.display(), adapter.tensors());
            notes.push(format!("lora: {path}, at {scale}, {} tensors", all - left_out.len()));
            warnings.extend(left_out.first().map(|first| {
                format!("{path}: {} of its {all} tensors are not applied, since {name} has no place for them. One is {first}", left_out.len())
            }));
        }
        Ok(Self { image: Arc::new(image), text: Arc::new(text), notes, warnings, files: vec![] })
    }
}
