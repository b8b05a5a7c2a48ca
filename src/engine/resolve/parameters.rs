//! The record of a request that its images carry.

use std::collections::BTreeMap;
use std::path::Path;

use super::ModelFiles;
use super::image_inputs::ImageInputs;
use super::settings::Settings;
use crate::api::METADATA_FORMAT;
use crate::{AppliedLora, MaskMarks, Parameters, Precision, Request};

impl Parameters {
    /// Records a request. The fields that depend on the model's files, the devices and the plan are filled in later.
    pub(super) fn new(request: &Request, model_files: &ModelFiles, settings: Settings, images: ImageInputs) -> Self {
        let Settings { width, height, steps, guidance, seed, is_guided, .. } = settings;
        // It records only names, because images are shared and paths are private.
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self {
            format: METADATA_FORMAT,
            version: env!("CARGO_PKG_VERSION"),
            prompt: request.prompt.clone(),
            negative_prompt: is_guided.then(|| request.negative_prompt.clone().unwrap_or_default()),
            model: model_files.source.name(),
            replaced: model_files.replaced.iter().map(|(part, path)| (*part, name(path))).collect(),
            seed,
            width,
            height,
            steps,
            guidance,
            source_image: images.source.map(|(source, _)| name(source.name())),
            strength: images.source.map(|(_, strength)| strength),
            mask: images.mask.map(|mask| name(mask.name())),
            mask_marks: images.mask.and(Some(request.mask_marks)).filter(|&marks| marks != MaskMarks::Auto),
            paste_back: images.mask.and(Some(request.paste_back)).filter(|&pastes| !pastes),
            references: images.references.iter().map(|reference| name(reference.name())).collect(),
            loras: request.loras.iter().map(|lora| AppliedLora { name: name(&lora.path), scale: lora.scale }).collect(),
            partial_lora: request.partial_lora && !request.loras.is_empty(),
            precision: (request.precision != Precision::Exact).then_some(request.precision),
            fast: request.fast,
            step_cache: request.step_cache,
            dev_padding: None,
            vae_tile: None,
            attention: None,
            conv: None,
            tensor_cores: BTreeMap::new(),
            device: String::new(),
            text_encoder_device: String::new(),
        }
    }
}
