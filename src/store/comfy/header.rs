//! What a file's header says, as far as it is needed to list the file and to match it with others.

use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::MmapMut;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::base::files;
use crate::flux::models::adapter::Adapter;
use crate::flux::models::catalogue::Model;
use crate::flux::models::identify::{self, Identity};
use crate::flux::models::load::{self, TransformerInfo};
use crate::flux::models::{EncoderNetwork, Kind, Part, gguf_tokenizer, lookalikes};
use crate::flux::nn::Pretrained;
use crate::flux::nn::encoder::{ReduxProjector, Siglip};
use crate::flux::nn::vae::Decoder;
use crate::io::Checkpoint;
use crate::tensor::Bytes;

const CLIP_L_WIDTH: usize = 768;

#[derive(Clone, Serialize, Deserialize)]
pub struct Header {
    /// What it is, in words.
    pub description: String,
    pub content: Content,
    /// The bits that a parameter takes, on average. More than 16 count as 16, which is what the arithmetic has.
    pub bits: f32,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Content {
    Transformer(Transformer),
    Part(Network),
    /// An adapter, with the families that it fits. One for a pruned model fits none.
    Adapter(Vec<String>),
    /// Another model's file, or a shard after the first.
    Other,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Transformer {
    /// The kind that it runs as unless a request says otherwise.
    pub kind: Kind,
    pub width: usize,
    pub reads: TextWidths,
    /// The other networks in its file.
    pub bundled: Vec<Part>,
}

/// A part that passes its loader.
#[derive(Clone, Serialize, Deserialize)]
pub struct Network {
    pub part: Part,
    /// The width of an encoder's output, or of a token of a VAE's latent.
    pub width: usize,
    pub has_tokenizer: bool,
    /// Whether its metadata says that it was made for FLUX.
    pub mentions_flux: bool,
}

/// The widths of the encoders' outputs that a transformer takes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TextWidths {
    pub sequence: usize,
    pub pooled: usize,
}

impl TextWidths {
    pub fn published(model: &Model) -> Self {
        let taps = match model.kind.spec().encoder.network {
            EncoderNetwork::Language(spec) => spec.taps.len(),
            _ => 1,
        };
        Self { sequence: taps * model.sizes.encoder_width, pooled: CLIP_L_WIDTH }
    }
}

impl Header {
    pub fn read(path: &Path) -> Result<Self> {
        Self::of(Checkpoint::open(path)?, path)
    }

    /// Reads a file that is of use only if it is an adapter, as if all its values were zero. To open an adapter reads
    /// each layer's alpha, and those lie all over the file, so the disk would read nearly all of it.
    pub fn read_adapter(path: &Path) -> Result<Self> {
        let file = files::open(path)?;
        let hollow = || {
            let mut start = [0; 9];
            file.read_exact_at(&mut start, 0).ok()?;
            let [a, b, c, 0, 0, 0, 0, 0, b'{'] = start else { return None };
            let mut bytes = MmapMut::map_anon(file.metadata().ok()?.len() as usize).ok()?;
            file.read_exact_at(bytes.get_mut(..8 + u32::from_le_bytes([a, b, c, 0]) as usize)?, 0).ok()?;
            Some(Bytes::new(bytes))
        };
        let header =
            hollow().map_or_else(|| Self::read(path), |bytes| Self::of(Checkpoint::from_bytes(path, &bytes)?, path))?;
        let is_adapter = matches!(header.content, Content::Adapter(_));
        Ok(if is_adapter { header } else { Self { content: Content::Other, ..header } })
    }

    fn of(whole: Checkpoint, path: &Path) -> Result<Self> {
        let mut file = whole.clone();
        let identity = Identity::of(&mut file, Part::Transformer);
        let (mut description, bits) = (identity.to_string(), bits(&file));
        let content = match (identity, identity.part()) {
            _ if whole.path() != path => Content::Other,
            (Identity::Transformer(_), _) => {
                let transformer = Transformer::of(whole)?;
                description = Identity::Transformer(transformer.kind).to_string();
                Content::Transformer(transformer)
            }
            // SDXL's and Wan's encoders, among others, have the names of FLUX's, and only the loader tells them apart.
            (_, Some(part)) => Network::of(whole, part).map_or(Content::Other, Content::Part),
            (Identity::Adapter | Identity::Unknown, _) => Adapter::new(whole).map_or(Content::Other, |adapter| {
                let models = adapter.trained_for();
                let suffix = models.as_ref().map(|models| format!(" for {models}"));
                description = format!("{}{}", Identity::Adapter, suffix.unwrap_or_default());
                Content::Adapter(families(&models.unwrap_or_default()))
            }),
            _ => Content::Other,
        };
        Ok(Self { description, content, bits })
    }
}

impl Transformer {
    pub fn of(mut file: Checkpoint) -> Result<Self> {
        let bundled = identify::bundled(&file);
        let TransformerInfo { kind, width, .. } = TransformerInfo::of(&mut file)?;
        let names = kind.spec().transformer.names_in(&file);
        let inputs = |layer: &str| file.dimensions(&format!("{layer}.weight")).map(|(_, inputs)| inputs);
        let pooled = inputs(&format!("{}.{}", names.vector_in, names.embedder_layers[0])).unwrap_or(CLIP_L_WIDTH);
        let reads = TextWidths { sequence: inputs(names.text_in)?, pooled };
        Ok(Self { kind: lookalikes::likeliest_kind(kind, &file), width, reads, bundled })
    }
}

impl Network {
    fn of(file: Checkpoint, part: Part) -> Result<Self> {
        let stated = ["modelspec.architecture", "modelspec.title", "general.name"];
        let mut stated = stated.iter().filter_map(|key| file.metadata(key)?.as_str());
        let mentions_flux = stated.any(|text| text.to_lowercase().contains("flux"));
        let (has_tokenizer, stored) = (gguf_tokenizer::is_in(&file), Pretrained::new(file, part)?);
        let width = match part {
            Part::TextEncoder | Part::T5 | Part::Clip => load::text_encoder(stored, part)?.width(),
            Part::Vae => load::vae(stored, Decoder::load)?.channels(),
            Part::ControlNet => load::controlnet(stored).map(|_| 0)?,
            Part::Redux => ReduxProjector::load(stored)?.output_width(),
            _ => Siglip::load(stored)?.width(),
        };
        Ok(Self { part, width, has_tokenizer, mentions_flux })
    }
}

/// Returns mold's names for the families that a text names.
fn families(models: &str) -> Vec<String> {
    let all = [("FLUX.1", Kind::Dev1), ("FLUX.2", Kind::Klein), ("FLUX 3", Kind::Klein3)].into_iter();
    all.filter(|(title, _)| models.contains(title)).map(|(_, kind)| kind.profile().family.into()).collect()
}

fn bits(file: &Checkpoint) -> f32 {
    let (mut bits, mut count) = (0.0, 0.0);
    for (_, shape, dtype) in file.listing().filter(|(name, ..)| name.ends_with("weight")) {
        let values: f64 = shape.iter().map(|&size| size as f64).product();
        // A type that means nothing alone is a packed one, of four bits or eight.
        let each = dtype.map_or(4.0, |dtype| 8.0 * dtype.block().1 as f64 / dtype.block().0 as f64);
        (bits, count) = (bits + values * each.min(16.0), count + values);
    }
    (bits / count.max(1.0)).min(16.0) as f32
}
