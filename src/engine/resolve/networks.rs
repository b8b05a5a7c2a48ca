//! Loads a model's parts, checks that they belong together, and gives its encoders their prompts.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::location::Location;
use super::{ModelCache, ModelFiles};
use crate::base::message::message;
use crate::flux::models::identify::Identity;
use crate::flux::models::tokenizer::{Template, Tokenizer};
use crate::flux::models::{EncoderSpec, Part, load};
use crate::flux::nn::encoder::{EncoderInput, ReduxInput, ReduxProjector, Siglip, Text, Tokens};
use crate::flux::nn::transformer::{ControlNet, Transformer};
use crate::flux::nn::vae::{Decoder, Encoder};
use crate::flux::nn::{Config, Pretrained};
use crate::io::{Checkpoint, Inputs, OTHER_FILE, Sources};
use crate::{Error, Padding, Picture, Request, Result};

/// Networks whose weights are mapped but not yet read.
pub struct Networks {
    pub text: Text,
    pub transformer: Arc<Transformer>,
    /// The ControlNet of each of the request's controls that has one.
    pub controlnets: Vec<Option<Arc<ControlNet>>>,
    pub decoder: Arc<Decoder>,
    /// The VAE's encoder, if the request has a picture.
    pub encoder: Option<Arc<Encoder>>,
    /// The tokenizer of the encoder that reads the whole prompt.
    pub tokenizer: Arc<Option<Tokenizer>>,
    /// Where FLUX.2 Dev's prompt is padded.
    pub dev_padding: Option<Padding>,
    /// All the files that the networks were read from.
    pub inputs: Inputs,
}

impl Networks {
    /// Opens a model's networks. `prompts` are the negative prompt, if one is followed, and then the prompt.
    pub fn open(cache: &ModelCache, model_files: &ModelFiles, request: &Request, prompts: &[&str]) -> Result<Self> {
        let spec = model_files.model.kind.spec();
        let mut index = Sources::default();
        model_files.index.files.iter().for_each(|path| index.add_text(path));
        let mut parts = Parts { model_cache: cache, model_files, inputs: Inputs(vec![Arc::new(index)]) };
        let load = |stored, sources: &mut _| load_transformer(model_files, stored, sources).map(Arc::new);
        let wanted = Identity::Transformer(model_files.tensors);
        let (transformer_path, transformer) = parts.network(Part::Transformer, wanted, load)?;
        let agree = |path: &Path, part: Part, what: &str, gives: usize, takes: usize| {
            let flag = part.flag();
            let cause = message!(
                "does not belong to the transformer {}: its {what} is {gives} wide, and the transformer's is {takes}. \
                 Pass the matching one with {flag}",
                transformer_path
            );
            if gives == takes { Ok(()) } else { Err(Error::file(path, cause)) }
        };
        let vae = Identity::Vae(spec.vae);
        let (path, decoder) =
            parts.network(Part::Vae, vae, |stored, _| load::vae(stored, Decoder::load).map(Arc::new))?;
        agree(&path, Part::Vae, "latent", decoder.channels(), transformer.latent_channels())?;
        let has_picture = !(request.images.is_empty() && request.references.is_empty() && request.controls.is_empty());
        let load_encoder = |stored, _: &mut _| load::vae(stored, Encoder::load).map(Arc::new);
        let encoder =
            has_picture.then(|| parts.network(Part::Vae, vae, load_encoder)).transpose()?.map(|found| found.1);

        let chosen_side =
            Some(request.dev_padding).filter(|&side| spec.encoder.template.pads_left && side != Padding::Auto);
        let mut open = |EncoderSpec { network, template, sizes }, what, width| -> Result<_> {
            let part = network.part();
            let (path, encoder) =
                parts.network(part, Identity::Encoder(network), |stored, _| load::text_encoder(stored, part))?;
            agree(&path, part, what, encoder.width(), width)
                .map_err(|error| sizes.into_iter().fold(error, Error::and))?;
            let tokenizer = parts.tokenizer(template, encoder.vocabulary())?;
            // A folder's limit is for its own encoder.
            let own = (*tokenizer).as_ref().filter(|_| request.replacements().all(|(replaced, _)| replaced != part));
            let limit = own.and_then(|own| own.max_length).unwrap_or(usize::MAX);
            let length = encoder.length().map_or(model_files.text_tokens, |length| length.min(limit));
            let tokenise = |prompt: &&str| match &*tokenizer {
                Some(tokenizer) => tokenizer.encode(prompt, length, chosen_side.unwrap_or(tokenizer.side)),
                None => Ok(Tokens::filler(
                    template.padded(if prompt.is_empty() { 0 } else { request.filler_tokens }, length),
                )),
            };
            Ok((EncoderInput { encoder, prompts: prompts.iter().map(tokenise).collect::<Result<_>>()? }, tokenizer))
        };
        let (sequence, tokenizer) = open(spec.encoder, "text conditioning", transformer.text_width())?;
        let pooled = spec.pooled_encoder.map(|spec| open(spec, "pooled text", transformer.pooled_width().unwrap_or(0)));
        let pooled = pooled.transpose()?.map(|(input, _)| input);
        let redux = model_files.locations.contains_key(&Part::Redux).then(|| -> Result<_> {
            let (path, redux) = parts.redux(request)?;
            agree(&path, Part::Redux, "output", redux.projector.output_width(), transformer.text_width())
                .map(|()| redux)
        });
        let text = Text { sequence, pooled, redux: redux.transpose()? };
        let mut controlnet = |(_, location): &(String, Location)| {
            let load = |stored, _: &mut _| load::controlnet(stored).map(Arc::new);
            let (path, network) =
                parts.network_at(Part::ControlNet, location, Identity::AddOn(Part::ControlNet), load)?;
            let mut sizes = network.shared_sizes(&transformer).into_iter();
            sizes.try_for_each(|(what, own, its)| agree(&path, Part::ControlNet, what, own, its)).map(|()| network)
        };
        let controlnets = model_files.controlnets.iter().map(|found| found.as_ref().map(&mut controlnet).transpose());
        let controlnets = controlnets.collect::<Result<_>>()?;
        let own_side = (*tokenizer).as_ref().map_or(Padding::Left, |tokenizer| tokenizer.side);
        let dev_padding = chosen_side.or(spec.encoder.template.pads_left.then_some(own_side));
        Ok(Self { text, transformer, controlnets, decoder, encoder, tokenizer, dev_padding, inputs: parts.inputs })
    }
}

/// Loads the transformer. Any checkpoint that supplies its embedders is added to `sources`.
pub fn load_transformer(model_files: &ModelFiles, stored: Pretrained, sources: &mut Sources) -> Result<Transformer> {
    let unforeseen = stored.file.error(format_args!("has no input layers or embedders. {OTHER_FILE}"));
    let open_embedders = || Checkpoint::open(&model_files.embedders.clone().ok_or(unforeseen)??);
    load::transformer(stored, model_files.model.kind, || open_embedders().inspect(|file| sources.add_checkpoint(file)))
}

/// Opens each part, unless the engine has it open and its files have not changed.
struct Parts<'a> {
    model_cache: &'a ModelCache,
    model_files: &'a ModelFiles<'a>,
    inputs: Inputs,
}

impl Parts<'_> {
    fn network<T: Clone + Send + 'static>(
        &mut self,
        part: Part,
        wanted: Identity,
        load: impl FnOnce(Pretrained, &mut Sources) -> Result<T>,
    ) -> Result<(PathBuf, T)> {
        self.network_at(part, &self.model_files.locations[&part], wanted, load)
    }

    fn network_at<T: Clone + Send + 'static>(
        &mut self,
        part: Part,
        location: &Location,
        wanted: Identity,
        load: impl FnOnce(Pretrained, &mut Sources) -> Result<T>,
    ) -> Result<(PathBuf, T)> {
        // One file gives two transformers if it is run as kinds that treat their pictures differently.
        let (name, spec) = (std::any::type_name::<T>(), &self.model_files.model.kind.spec());
        let form =
            (part == Part::Transformer).then_some((spec.transformer.isolates_references, spec.profile.input_channels));
        let fingerprint =
            self.model_files.fingerprint(part, location)?.read_as(format_args!("{name} of {wanted} {form:?}"));
        self.model_cache.get(fingerprint, &mut self.inputs, |sources| {
            let mut stored = self.model_files.network(part, location)?;
            sources.add_checkpoint(&stored.file);
            sources.add_text(stored.config.path());
            match Identity::of(&mut stored.file, part) {
                found if found == wanted => Ok((stored.file.path().to_owned(), load(stored, sources)?)),
                found => Err(found.refusal(&stored.file, part, wanted)),
            }
        })
    }

    /// Returns Redux with the request's pictures, and the path of its projector.
    fn redux(&mut self, request: &Request) -> Result<(PathBuf, ReduxInput)> {
        let (load, part) = (|stored, _: &mut _| ReduxProjector::load(stored).map(Arc::new), Part::Redux);
        let (path, projector) = self.network(part, Identity::AddOn(part), load)?;
        let (load, part) = (|stored, _: &mut _| Siglip::load(stored).map(Arc::new), Part::ReduxEncoder);
        let (encoder_path, encoder) = self.network(part, Identity::AddOn(part), load)?;
        let (gives, takes) = (encoder.width(), projector.input_width());
        if gives != takes {
            let cause =
                message!("is {gives} wide, and {} reads {takes}. Pass the matching one with --redux-encoder", path);
            return Err(Error::file(&encoder_path, cause));
        }
        let square =
            |picture: &Picture| Ok(picture.decode()?.flattened(None).stretched_bicubic([encoder.side as u32; 2]).rgb());
        let pictures = request.redux.iter().map(|redux| square(&redux.picture).map(|rgb| (rgb.into(), redux.scale)));
        Ok((path, ReduxInput { pictures: pictures.collect::<Result<_>>()?, encoder, projector }))
    }

    fn tokenizer(&mut self, template: &'static Template, vocabulary: usize) -> Result<Arc<Option<Tokenizer>>> {
        let config = self.model_files.tokenizer_config(template.part);
        let fingerprint = self.model_files.fingerprint(template.part, &self.model_files.locations[&template.part])?;
        let fingerprint = fingerprint.read_as(format_args!("{} of {vocabulary} by {config:?}", template.encoder));
        self.model_cache.get(fingerprint, &mut self.inputs, |sources| {
            let config = config.map(Config::open).transpose()?.unwrap_or_default();
            let tokenizer = self.model_files.tokenizer(template, vocabulary, &config)?;
            sources.add_text(config.path());
            tokenizer.iter().flat_map(Tokenizer::files).for_each(|path| sources.add_text(&path));
            Ok(Arc::new(tokenizer))
        })
    }
}
