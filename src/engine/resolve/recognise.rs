//! Decides what kind of model a request runs. Tensors narrow it down, and then the request, the tag, the pipeline's index
//! and the file's name count, in that order.

use std::path::{Path, PathBuf};

use super::Source;
use crate::base::message::{Message, Setting, message};
use crate::flux::models::adapter::Adapter;
use crate::flux::models::catalogue::Model;
use crate::flux::models::identify::{self, Identity};
use crate::flux::models::index::PipelineIndex;
use crate::flux::models::load::TransformerInfo;
use crate::flux::models::lookalikes::{control_kind, editing_kind, is_named_like_base, is_named_like_dev, own_name};
use crate::flux::models::{Kind, Part, demo};
use crate::io::Checkpoint;
use crate::{Error, Lora, Request, Result};

/// The scale that Black Forest Labs give a control adapter.
const CONTROL_ADAPTER_SCALE: f32 = 0.85;

/// What is known of the transformer.
pub struct Recognised {
    pub model: &'static Model,
    /// The kind that its tensors identify it as.
    pub tensors: Kind,
    pub lacks_embedders: bool,
    pub index: PipelineIndex,
    /// The other networks in its file.
    pub bundled: Vec<(Part, PathBuf)>,
    /// The request's adapters, with their scales settled.
    pub loras: Vec<Lora>,
    pub warnings: Vec<Message>,
}

impl Recognised {
    /// `transformer` is the transformer's path, unless it is the source's own.
    pub fn new(transformer: Option<&Path>, source: &Source, request: &Request) -> Result<Self> {
        let of_catalogue = |model: &'static Model, index| Self {
            model,
            tensors: model.kind.by_tensors(),
            lacks_embedders: model.lacks_embedders && matches!(source, Source::Tag(_)),
            index,
            bundled: vec![],
            loras: vec![],
            warnings: vec![],
        };
        let mut found = match (transformer, source) {
            (Some(path), _) => Self::of_file(path, source, request)?,
            (None, Source::Tag(tag) | Source::Synthetic(tag)) => of_catalogue(tag.model, PipelineIndex::default()),
            (None, _) => of_catalogue(Model::like(Kind::Klein, 0), demo::index()?),
        };
        found.loras = request.loras.clone();
        if found.model.kind == Kind::Dev1 && request.controls.iter().any(|control| control.model.is_none()) {
            found.follow_control_adapter(request)?;
        }
        let (kind, name) = (found.model.kind, source.name());
        match request.kind.filter(|&wanted| wanted != kind) {
            Some(wanted) => Err(Error::request(message!("{} says {wanted}, but {name} is {kind}", Setting::KIND))
                .and("Leave it out, or name a model of that kind")),
            None => Ok(found),
        }
    }

    fn of_file(path: &Path, source: &Source, request: &Request) -> Result<Self> {
        let mut file = Checkpoint::open(path)?;
        let bundled = Vec::from_iter(identify::bundled(&file).into_iter().map(|part| (part, path.to_owned())));
        let TransformerInfo { kind: tensors, width, lacks_embedders } = TransformerInfo::of(&mut file)?;

        // A transformer that is picked out of a pipeline's folder is still described by its index.
        let own_folder = file.path().parent().filter(|folder| folder.ends_with(Part::Transformer.folder()));
        let own_index = own_folder.map(|folder| PipelineIndex::of(&folder.with_file_name(""))).transpose()?;
        let own_index = own_index.unwrap_or_default();
        let (own_base, editing) = (own_index.is_base, editing_kind(tensors, &file, &own_index));
        let index = match source {
            Source::Folder(folder) => PipelineIndex::of(folder)?,
            Source::Demo => demo::index()?,
            _ => own_index,
        };
        let tagged = match source {
            Source::Tag(tag) | Source::Synthetic(tag) => Some(tag.model),
            Source::Demo => Some(Model::like(Kind::Klein, width)),
            Source::Folder(_) | Source::Transformer(_) | Source::Listed { .. } => None,
        };

        let fits = |kind: &Kind| kind.by_tensors() == tensors;
        let (asked, of_tag) = (request.kind.filter(fits), tagged.map(|model| model.kind).filter(fits));
        // A plain model's tag may be there only for its other parts, and would misread an editing model's pictures.
        let is_overruled = |kind: &Kind| *kind == tensors && editing.is_some() && request.pictures().next().is_some();
        let klein = |is_base: bool| Some(if is_base { Kind::KleinBase } else { Kind::Klein }).filter(fits);
        let editing = editing.or_else(|| editing_kind(tensors, &file, &index));
        let settled = asked.or(of_tag.filter(|kind| !is_overruled(kind))).or(editing).or(index.is_base.and_then(klein));
        let seems_base = own_base.unwrap_or_else(|| is_named_like_base(file.path()));
        let kind = settled.or(klein(seems_base)).unwrap_or(tensors);

        let (shown, flag, mut warnings) = (file.path(), Setting::KIND, Vec::new());
        let [klein, base] = [Kind::Klein, Kind::KleinBase].map(|kind| &Model::like(kind, width).name);
        warnings.extend(match kind {
            _ if asked.is_some() => None,
            Kind::Klein | Kind::KleinBase if settled.is_none() && own_base.is_none() => Some(message!(
                "{0} is taken for {kind}, since only its name can tell Klein from Klein Base. To settle it, give {1} klein \
                 or klein-base, or give the model as `{klein} --transformer {0}` or `{base} --transformer {0}`",
                shown,
                flag
            )),
            Kind::Klein if seems_base => {
                Some(message!("{} seems to be Klein Base, but runs as distilled Klein. Name {base}", shown))
            }
            Kind::Canny if settled.is_none() && request.guidance.is_none() => Some(canny_by_default(shown)),
            Kind::Schnell if tagged.is_none() && is_named_like_dev(shown) => Some(message!(
                "{} has no guidance embedder, so it runs as {kind}. A de-distilled dev needs true guidance, which FLUX.1 \
                 does not have here",
                shown
            )),
            _ => None,
        });
        let model = match tagged {
            Some(model) if model.kind == kind => model,
            Some(model) if model.kind.spec().encoder.network != kind.spec().encoder.network => {
                let refusal =
                    Identity::Transformer(kind).refusal(&file, Part::Transformer, Identity::Transformer(model.kind));
                return Err(refusal.and(format_args!("Or give it as the model, in place of {}", source.name())));
            }
            Some(Model { kind: named, .. }) if asked.is_none() => {
                warnings.push(message!("{} is {kind}, not {named}, and runs with the defaults of {kind}", shown));
                Model::like(kind, width)
            }
            _ => Model::like(kind, width),
        };
        Ok(Self { model, tensors, lacks_embedders, index, bundled, loras: vec![], warnings })
    }

    /// Makes Canny or Depth of dev, if one of the adapters is a control adapter.
    fn follow_control_adapter(&mut self, request: &Request) -> Result<()> {
        let mut controls = Vec::new();
        for lora in &mut self.loras {
            controls.extend(Adapter::open(&lora.path)?.is_control().then_some(lora));
        }
        let lora = match &mut controls[..] {
            [] => return Ok(()),
            [lora] => lora,
            [first, second, ..] => {
                let cause = message!(
                    "{} and {} are both control adapters, and a model has room for one",
                    first.path,
                    second.path
                );
                return Err(Error::request(cause).and("Leave one out, or use a ControlNet"));
            }
        };
        if lora.has_default_scale {
            lora.scale = CONTROL_ADAPTER_SCALE;
        }
        let kind = request.kind.filter(|kind| kind.by_tensors() == Kind::Canny).or(control_kind(&own_name(&lora.path)));
        self.warnings.extend((kind.is_none() && request.guidance.is_none()).then(|| canny_by_default(&lora.path)));
        self.model = Model::like(kind.unwrap_or(Kind::Canny), self.model.sizes.width);
        Ok(())
    }
}

fn canny_by_default(path: &Path) -> Message {
    let cause = "gets Canny's guidance, since only its name can tell Canny from Depth";
    message!("{} {cause}. To settle it, give {} canny or depth", path, Setting::KIND)
}
