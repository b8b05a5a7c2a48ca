//! The adapters of a request.

use std::sync::Arc;

use super::ModelCache;
use super::model_cache::Fingerprint;
use super::networks::Networks;
use crate::base::message::{Message, Setting, message};
use crate::flux::models::adapter::Adapter;
use crate::flux::nn::lora::Targets;
use crate::flux::nn::lora::peft::PEFT_CONFIG;
use crate::graph::adapters::Adapters;
use crate::io::{Sources, Stamp};
use crate::{Error, Lora, Result};

/// A request's adapters, bound to its model.
#[derive(Clone, Default)]
pub struct LoadedAdapters {
    pub image: Arc<Adapters>,
    pub text: Arc<Adapters>,
    /// For each adapter, what was applied and what was not.
    pub notes: Vec<String>,
    pub warnings: Vec<Message>,
}

impl LoadedAdapters {
    /// Loads adapters for the model called `name`, and adds their files to the model's inputs.
    pub fn get(
        model_cache: &ModelCache,
        loras: &[Lora],
        partial_lora: bool,
        model: &mut Networks,
        name: &str,
    ) -> Result<Self> {
        if loras.is_empty() {
            return Ok(Self { image: model.transformer.unadapted.clone(), ..Self::default() });
        }
        // The cache holds the networks too, so their addresses cannot come to mean others.
        let networks = Vec::from_iter(model.text.encoders().into_iter().chain([model.transformer.clone() as _]));
        let addresses = Vec::from_iter(networks.iter().map(|network| Arc::as_ptr(network).addr()));
        let paths = loras.iter().flat_map(|lora| [lora.path.clone(), lora.path.with_file_name(PEFT_CONFIG)]);
        let files = Vec::from_iter(paths.flat_map(|path| Stamp::all_behind(&path)));
        let fingerprint = Fingerprint { part: None, name: format!("{loras:?} {partial_lora} on {addresses:?}"), files };
        let targets = || [model.transformer.targets(), model.text.targets()];
        let open = |sources: &mut _| Ok((Self::new(loras, partial_lora, &targets(), name, sources)?, networks));
        Ok(model_cache.get(fingerprint, &mut model.inputs, open)?.0)
    }

    fn new(
        loras: &[Lora],
        partial_lora: bool,
        targets: &[Targets; 2],
        name: &str,
        sources: &mut Sources,
    ) -> Result<Self> {
        let (mut notes, mut warnings) = (Vec::new(), Vec::new());
        let (mut image, mut text) = (Adapters::default(), Adapters::default());
        for Lora { path, scale, .. } in loras {
            let adapter = Adapter::open(path)?;
            adapter.add_to(sources);
            let left_out = adapter.apply(*scale, name, &mut [(&targets[0], &mut image), (&targets[1], &mut text)])?;
            let (count, all) = (left_out.len(), adapter.tensors());
            if let Some(first) = left_out.first() {
                let cause = format!("{name} has no place for {count} of its {all} tensors, such as {first}");
                if !partial_lora {
                    let fix = "Use it on the model that it was trained for";
                    let fix = message!("{fix}, or set {} to apply the rest", Setting::PARTIAL_LORA);
                    return Err(Error::file(path, cause).and(fix).by_caller());
                }
                warnings.push(message!("{}: {cause}. They are not applied", path));
            }
            adapter.check_finite()?;
            notes.push(format!("lora: {}, at {scale}, {} tensors", path.display(), all - count));
        }
        Ok(Self { image: Arc::new(image), text: Arc::new(text), notes, warnings })
    }
}
