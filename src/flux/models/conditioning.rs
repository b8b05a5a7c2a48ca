//! All that steers a render, as one list.

use std::ops::Range;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::ModelSpec;
use crate::flux::nn::Grid;
use crate::flux::nn::transformer::{ControlNet, Positions};

pub enum Condition {
    /// A prompt of so many tokens. A negative prompt comes before the positive one.
    Text(usize),
    /// A picture whose tokens the image attends to.
    Reference(Pixels),
    /// The picture whose latent the image starts from.
    Source(Pixels),
    /// The share of each latent value that is repainted.
    Mask(Vec<f32>),
    /// The picture whose latent follows the image's own in each token.
    Channels(Pixels),
    /// The packed mask of that picture's holes, which follows it in turn.
    Holes(Vec<f32>),
    /// A picture for a ControlNet.
    Control(Pixels, ControlInput),
}

pub struct ControlInput {
    pub network: Arc<ControlNet>,
    pub scale: f32,
    pub mode: Option<usize>,
    /// The steps that it steers.
    pub steps: Range<usize>,
}

pub struct Conditioning(pub Vec<Condition>);

impl Condition {
    /// Returns its picture, which the VAE is to encode.
    pub fn picture(&self) -> Option<&Pixels> {
        match self {
            Self::Reference(pixels) | Self::Source(pixels) | Self::Channels(pixels) | Self::Control(pixels, _) => {
                Some(pixels)
            }
            Self::Text(_) | Self::Mask(_) | Self::Holes(_) => None,
        }
    }
}

impl Conditioning {
    pub fn pictures(&self) -> impl Iterator<Item = &Pixels> {
        self.0.iter().filter_map(Condition::picture)
    }

    pub fn references(&self) -> impl Iterator<Item = &Pixels> {
        self.0.iter().filter(|condition| matches!(condition, Condition::Reference(_))).filter_map(Condition::picture)
    }

    /// Returns whether the condition at `index` is a control that steers `step`.
    pub fn controls(&self, index: usize, step: usize) -> bool {
        matches!(&self.0[index], Condition::Control(_, control) if control.steps.contains(&step))
    }

    /// Gives each token its position, for an image of size `grid`.
    pub fn positions(&self, spec: &ModelSpec, grid: Grid) -> Positions {
        let of_picture = |picture, grid: Grid, [top, left]: [usize; 2]| {
            (0..grid.tokens()).map(move |i| (spec.image_position)(picture, top + i / grid.width, left + i % grid.width))
        };
        let mut image = Vec::from_iter(of_picture(0, grid, [0; 2]));
        // As in ComfyUI, a tile goes beside or below the others, whichever keeps them all nearer to a square.
        let (mut height, mut width) = (0, 0);
        for (number, &Pixels { grid, .. }) in (1..).zip(self.references()) {
            let corner @ [top, left] = if height + grid.height > width + grid.width { [0, width] } else { [height, 0] };
            (height, width) = (height.max(top + grid.height), width.max(left + grid.width));
            image.extend(of_picture(number, grid, if spec.tiles_references { corner } else { [0; 2] }));
        }
        let prompts = self.0.iter().filter_map(|condition| match condition {
            Condition::Text(tokens) => Some((0..*tokens).map(spec.text_position).collect()),
            _ => None,
        });
        Positions { prompts: prompts.collect(), image, drawn_tokens: grid.tokens() }
    }

    /// Returns text that is equal for lists that need the same graph, given the same networks.
    pub fn shape(&self) -> String {
        let shape = |condition: &Condition| match condition {
            Condition::Text(tokens) => format!("text {tokens} "),
            Condition::Reference(pixels) => format!("{:?} ", pixels.grid),
            Condition::Source(_) => "source ".into(),
            Condition::Mask(_) => "mask ".into(),
            Condition::Channels(_) | Condition::Holes(_) => "channels ".into(),
            Condition::Control(..) => "control ".into(),
        };
        self.0.iter().map(shape).collect()
    }
}

pub struct Pixels {
    pub rgb: Vec<u8>,
    /// Whether each pixel is hidden from the encoder. It is empty if none is.
    pub holes: Vec<bool>,
    pub grid: Grid,
    pub digest: [u8; 32],
}

impl Pixels {
    pub fn new(rgb: Vec<u8>, grid: Grid) -> Self {
        Self::with_holes(rgb, vec![], grid)
    }

    pub fn with_holes(rgb: Vec<u8>, holes: Vec<bool>, grid: Grid) -> Self {
        let size = [grid.width, grid.height].map(usize::to_le_bytes).concat();
        let digest = Sha256::new_with_prefix(size).chain_update(&rgb).chain_update(bytemuck::cast_slice(&holes));
        Self { rgb, holes, grid, digest: digest.finalize().into() }
    }
}
