//! The pictures of a request: which a model takes, and what is made of them.

use sha2::{Digest, Sha256};

use super::Request;
use crate::flux::catalogue::Kind;
use crate::flux::edit::{self, LARGEST_REFERENCE_ASPECT, SMALLEST_REFERENCE_SIDE};
use crate::flux::{Grid, TOKEN_PIXELS};
use crate::{Error, Picture, Result};

pub const DEFAULT_STRENGTH: f64 = 0.75;
const UNIT: u32 = TOKEN_PIXELS as u32;

/// What each picture is for, within the model's rules.
#[derive(Clone, Copy)]
pub struct Roles<'a> {
    /// And the strength.
    pub source: Option<(&'a Picture, f64)>,
    pub mask: Option<&'a Picture>,
    pub references: &'a [Picture],
}

impl<'a> Roles<'a> {
    pub fn new(request: &'a Request, kind: Kind) -> Result<Self> {
        let Request { images, references, mask, strength, .. } = request;
        let (profile, refuse) = (kind.profile(), |message: String| Err(Error::request(message)));
        let control = mask.as_ref().map(|_| "--mask").or(strength.map(|_| "--strength"));
        match (&images[..], &references[..], control) {
            (_, [_, ..], _) if profile.max_references == 0 => refuse(format!(
                "{kind} takes no --reference. Use --image to start from a picture, or a FLUX.2 model to edit one"
            )),
            (_, _, Some(flag)) if !profile.source_image => refuse(format!(
                "{kind} takes no {flag}: it reads each --image as a reference. Say in the prompt what to change, or use Klein or FLUX.1"
            )),
            ([_, ..], [_, ..], _) if profile.source_image => refuse(format!(
                "{kind} cannot take --image with --reference. Use --image to repaint one picture, or only --reference to edit"
            )),
            ([_, ..], [_, ..], _) => {
                refuse("--image and --reference leave the order unclear. Give every reference with one of them".into())
            }
            ([_, _, ..], _, _) if profile.source_image => {
                let instead = if profile.max_references > 0 {
                    "Give several as --reference"
                } else {
                    "Give one, or use a FLUX.2 model"
                };
                refuse(format!("{kind} starts from one --image, not {}. {instead}", images.len()))
            }
            ([], _, Some(flag)) => refuse(format!("{flag} needs a picture to repaint. Give one with --image")),
            ([source], _, _) if profile.source_image => Self {
                source: Some((source, strength.unwrap_or(DEFAULT_STRENGTH))),
                mask: mask.as_ref(),
                references: &[],
            }
            .checked(kind),
            ([], references, _) | (references, _, _) => Self { source: None, mask: None, references }.checked(kind),
        }
    }

    fn checked(self, kind: Kind) -> Result<Self> {
        let (count, most) = (self.references.len(), kind.profile().max_references);
        if count > most {
            return Err(Error::request(format_args!(
                "{kind} takes at most {most} references, not {count}. Leave some out, or join them in one picture"
            )));
        }
        for reference in self.references {
            let [width, height] = reference.size();
            if width.min(height) < SMALLEST_REFERENCE_SIDE
                || width.max(height) > LARGEST_REFERENCE_ASPECT * width.min(height)
            {
                return Err(reference.error(format_args!(
                    "is {width}x{height}, but a reference needs sides of at least {SMALLEST_REFERENCE_SIDE}, and at most \
                     {LARGEST_REFERENCE_ASPECT} to 1. Enlarge or crop it"
                )));
            }
        }
        if let Some((_, strength)) = self.source.filter(|(_, strength)| !(0.0..=1.0).contains(strength)) {
            return Err(Error::request(format_args!("--strength {strength} is out of range. Use 0 to 1")));
        }
        if let Some(((source, _), mask)) = self.source.zip(self.mask) {
            let ([width, height], [mask_width, mask_height]) = (source.size(), mask.size());
            if (f64::from(width) * f64::from(mask_height) / f64::from(height) / f64::from(mask_width) - 1.0).abs()
                > 0.02
            {
                let cause =
                    format!("is {mask_width}x{mask_height}, which is not the shape of the {width}x{height} picture");
                return Err(mask.error(cause).and("Draw the mask over that picture"));
            }
        }
        Ok(self)
    }

    /// The first picture's own size, or if that is over `limit` its shape at the `usual` area. A side that is given
    /// decides the other.
    pub fn canvas(self, given: [Option<u32>; 2], usual: u64, limit: u64) -> Option<[u32; 2]> {
        let size @ [width, height] = self.source.map(|(source, _)| source).or(self.references.first())?.size();
        let follow = |side: u32, from: u32, to: u32| {
            (f64::from(side) * f64::from(to) / f64::from(from) / f64::from(UNIT)).round() as u32
        };
        let tokens = match given {
            [Some(_), Some(_)] => return None,
            [Some(side), None] => [side / UNIT, follow(side, width, height)],
            [None, Some(side)] => [follow(side, height, width), side / UNIT],
            _ if u64::from(width) * u64::from(height) <= limit => size.map(|side| side / UNIT),
            _ => edit::within_area(size, usual).map(|side| side / UNIT),
        };
        Some(tokens.map(|tokens| tokens.max(1).saturating_mul(UNIT)))
    }

    /// Decodes them for a canvas of `grid`.
    pub fn decode(self, kind: Kind, grid: Grid, channels: usize) -> Result<Pictures> {
        let profile = kind.profile();
        let cap = profile.max_reference_pixels[usize::from(self.references.len() > 1)];
        let reference = |picture: &Picture| {
            let scaled = edit::within_area(picture.size(), cap);
            Pixels::new(picture, scaled, edit::grid_within(scaled))
        };
        let canvas = grid.pixels().map(|side| side as u32);
        let mask = self.mask.zip(self.source).map(|(mask, (source, _))| {
            let shares =
                edit::latent_mask(profile.family, &mask.mask(covering(source.size(), canvas), canvas)?, grid, channels);
            let empty =
                || mask.error("marks nothing to repaint. Paint the area white, in strokes at least 16 pixels wide");
            if shares.iter().any(|&share| share > 0.0) { Ok(shares) } else { Err(empty()) }
        });
        let source = self.source.map(|(source, _)| Pixels::new(source, covering(source.size(), canvas), grid));
        let all = source.into_iter().chain(self.references.iter().map(reference)).collect::<Result<_>>()?;
        Ok(Pictures { all, has_source: self.source.is_some(), mask: mask.transpose()? })
    }
}

/// The least size of a picture's shape that covers the canvas. One that is less than a token too large is only cropped.
fn covering(size: [u32; 2], canvas: [u32; 2]) -> [u32; 2] {
    if (0..2).all(|axis| (canvas[axis]..canvas[axis] + UNIT).contains(&size[axis])) {
        return size;
    }
    let scale = (0..2).map(|axis| f64::from(canvas[axis]) / f64::from(size[axis])).fold(0.0, f64::max);
    [0, 1].map(|axis| ((f64::from(size[axis]) * scale).round() as u32).max(canvas[axis]))
}

/// What the VAE is to encode.
pub struct Pictures {
    /// The source, or the references in order.
    pub all: Vec<Pixels>,
    pub has_source: bool,
    /// The share of each latent value that is repainted.
    pub mask: Option<Vec<f32>>,
}

pub struct Pixels {
    pub rgb: Vec<u8>,
    pub grid: Grid,
    pub digest: [u8; 32],
}

impl Pixels {
    fn new(picture: &Picture, scaled: [u32; 2], grid: Grid) -> Result<Self> {
        let rgb = picture.rgb(scaled, grid.pixels().map(|side| side as u32))?;
        Ok(Self {
            digest: Sha256::new().chain_update(grid.width.to_le_bytes()).chain_update(&rgb).finalize().into(),
            rgb,
            grid,
        })
    }
}
