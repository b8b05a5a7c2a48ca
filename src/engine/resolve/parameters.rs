//! The record of a request that its images carry.

use std::collections::BTreeMap;
use std::path::Path;

use super::ModelFiles;
use super::image_inputs::ImageInputs;
use super::settings::Settings;
use crate::api::{METADATA_FORMAT, METADATA_REVISION};
use crate::{
    AppliedControl, AppliedLora, AppliedRedux, Control, Kind, MaskMarks, Parameters, Precision, Redux, ReferenceSize,
    Request, boxes,
};

impl Parameters {
    /// Records a request. The fields that depend on the model's files, the devices and the plan are filled in later.
    pub(super) fn new(request: &Request, model_files: &ModelFiles, settings: Settings, images: ImageInputs) -> Self {
        let (Settings { steps, guidance, seed, is_guided, .. }, [width, height]) = (settings, settings.canvas.size);
        // It records only names, because images are shared and paths are private.
        let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let kind = model_files.model.kind;
        let reads_pictures = kind.profile().input_channels.is_some() || [Kind::Kontext, Kind::KleinKv].contains(&kind);
        let control = |(control, network): (&Control, &Option<(String, _)>)| {
            let Control { preprocess, scale, start, end, mode, .. } = *control;
            let (name, model) = (name(control.picture.name()), network.as_ref().map(|(name, _)| name.clone()));
            AppliedControl { name, preprocess, model, scale, start, end, mode }
        };
        let redux = |redux: &Redux| AppliedRedux { name: name(redux.picture.name()), scale: redux.scale };
        let has_picture = images.source.is_some() || !images.references.is_empty() || !request.controls.is_empty();
        Self {
            format: METADATA_FORMAT,
            revision: METADATA_REVISION,
            version: env!("CARGO_PKG_VERSION"),
            prompt: boxes::prompt_of(request, !images.references.is_empty()).into(),
            original_prompt: request.original_prompt.clone(),
            negative_prompt: is_guided.then(|| request.negative().into()),
            model: model_files.source.name(),
            kind: request.kind.or(reads_pictures.then_some(kind)),
            replaced: model_files.replaced.iter().map(|(part, path)| (*part, name(path))).collect(),
            seed,
            width,
            height,
            size_from_picture: has_picture && request.width.or(request.height).is_none(),
            steps,
            sigmas: request.sigmas.iter().copied().take(steps as usize).collect(),
            shift: request.shift,
            guidance,
            source_image: images.source.map(|(source, _)| name(source.name())),
            strength: images.source.map(|(_, strength)| strength),
            mask: images.mask.map(|mask| name(mask.name())),
            mask_marks: images.mask.and(Some(request.mask_marks)).filter(|&marks| marks != MaskMarks::Auto),
            paste_back: ((images.mask.is_some() || request.outpaint.is_some()) && !request.paste_back).then_some(false),
            outpaint: request.outpaint,
            references: images.references.iter().map(|reference| name(reference.name())).collect(),
            reference_size: images
                .references
                .first()
                .and(Some(request.reference_size))
                .filter(|&size| size != ReferenceSize::Auto),
            controls: request.controls.iter().zip(&model_files.controlnets).map(control).collect(),
            redux: request.redux.iter().map(redux).collect(),
            loras: model_files
                .loras
                .iter()
                .map(|lora| AppliedLora { name: name(&lora.path), scale: lora.scale })
                .collect(),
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
