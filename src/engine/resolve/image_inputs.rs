//! The pictures of a request: which a model takes, and the size that they imply.

use super::{ModelFiles, controls};
use crate::base::message::{Setting, message};
use crate::flux::models::edit::{self, LARGEST_REFERENCE_ASPECT, SMALLEST_REFERENCE_SIDE};
use crate::flux::models::{Canvas, InputChannels, Kind, ReferenceFit};
use crate::flux::nn::TOKEN_PIXELS;
use crate::io::picture::Window;
use crate::{Error, Margins, Picture, ReferenceSize, Request, Result};

pub const DEFAULT_STRENGTH: f64 = 0.75;
const UNIT: u32 = TOKEN_PIXELS as u32;
/// A larger picture is rendered at the model's usual area, unless a size is given.
const MAX_FOLLOWED_PIXELS: u64 = 1_800_000;

/// What each picture is for, within the model's rules.
#[derive(Clone, Copy)]
pub struct ImageInputs<'a> {
    pub request: &'a Request,
    pub kind: Kind,
    /// The picture to start from, and the strength.
    pub source: Option<(&'a Picture, f64)>,
    pub mask: Option<&'a Picture>,
    pub references: &'a [Picture],
}

impl<'a> ImageInputs<'a> {
    pub fn new(request: &'a Request, model_files: &ModelFiles) -> Result<Self> {
        let kind = model_files.model.kind;
        check_fill(request, kind)?;
        controls::check(request, model_files)?;
        let Request { images, references, mask, strength, .. } = request;
        let (profile, image, reference) = (kind.profile(), Setting::IMAGE, Setting::REFERENCE);
        let control = mask.as_ref().map(|_| Setting::MASK).or(strength.map(|_| Setting::STRENGTH));
        let refusal = match (&images[..], &references[..], control) {
            (_, [_, ..], _) if profile.max_references == 0 => {
                let fix = message!(
                    "Use {} to start from a picture, or flux-kontext or a FLUX.2 or FLUX 3 model to edit one",
                    image
                );
                let hint = if kind == Kind::Dev1 {
                    message!(". If the file is Kontext, give {} kontext", Setting::KIND)
                } else {
                    "".into()
                };
                message!("{kind} takes no {}. {}{}", reference, fix, hint)
            }
            (_, _, Some(control)) if !profile.source_image => {
                let fix = "Say in the prompt what to change, or use flux-fill, FLUX.2 Klein or FLUX.1 dev";
                message!("{kind} takes no {}: it reads each {} as a reference. {fix}", control, image)
            }
            ([_, ..], [_, ..], _) if profile.source_image => {
                let fix = message!("Use {} to repaint one picture, or only {} to edit", image, reference);
                message!("{kind} cannot take {} with {}. {}", image, reference, fix)
            }
            ([_, ..], [_, ..], _) => {
                message!("{} and {} leave the order unclear. Give every reference with one of them", image, reference)
            }
            ([_, _, ..], _, _) if profile.source_image => {
                let instead = match control {
                    Some(_) => "Give one".into(),
                    None if profile.max_references > 0 => message!("Give several as {}", reference),
                    None => message!("Give one, or give them as {} to a FLUX.2 or FLUX 3 model", reference),
                };
                let count = images.len();
                message!("{kind} starts from one {}, not {count}. {}", image, instead)
            }
            ([], [_, ..], Some(control)) => {
                let fix = message!("Give one with {} in place of {}, or leave out {}", image, reference, control);
                message!("{} needs a picture to repaint. {}", control, fix)
            }
            ([], _, Some(control)) => message!("{} needs a picture to repaint. Give one with {}", control, image),
            ([source], _, _) if profile.source_image => {
                let usual = if profile.input_channels == Some(InputChannels::Fill) { 1.0 } else { DEFAULT_STRENGTH };
                let source = Some((source, strength.unwrap_or(usual)));
                return Self { request, kind, source, mask: mask.as_ref(), references: &[] }.checked();
            }
            ([], references, _) | (references, _, _) => {
                return Self { request, kind, source: None, mask: None, references }.checked();
            }
        };
        Err(Error::request(refusal))
    }

    fn checked(self) -> Result<Self> {
        let (kind, count, most) = (self.kind, self.references.len(), self.kind.profile().max_references);
        if count > most {
            return Err(Error::request(format_args!(
                "{kind} takes at most {most} references, not {count}. Leave some out, or join them in one picture"
            )));
        }
        for reference in self.references {
            let [width, height] = reference.size();
            let (short, long) = (width.min(height), width.max(height));
            let is_padded = kind.profile().reference_fit == ReferenceFit::Pad && count == 1 && short > UNIT;
            if !is_padded && (short < SMALLEST_REFERENCE_SIDE || long > LARGEST_REFERENCE_ASPECT * short) {
                return Err(reference.error(format_args!(
                    "is {width}x{height}, but a reference needs sides of at least {SMALLEST_REFERENCE_SIDE}, and at most \
                     {LARGEST_REFERENCE_ASPECT} to 1. Enlarge or crop it"
                )));
            }
            if self.request.reference_size == ReferenceSize::Native
                && reference.pixel_count() > kind.profile().max_pixels
            {
                let cause = message!("is {width}x{height}, which is too large for {} native", Setting::REFERENCE_SIZE);
                return Err(reference.error(cause).and("Leave that out, or scale the picture down"));
            }
        }
        if let Some((_, strength)) = self.source.filter(|(_, strength)| !(0.0..=1.0).contains(strength)) {
            return Err(Error::request(message!("{} {strength} is out of range. Use 0 to 1", Setting::STRENGTH)));
        }
        if let Some(((source, _), mask)) = self.source.zip(self.mask) {
            let ([width, height], [mask_width, mask_height]) = (source.size(), mask.size());
            let ratio = f64::from(width) * f64::from(mask_height) / f64::from(height) / f64::from(mask_width);
            if (ratio - 1.0).abs() > 0.02 {
                let cause =
                    format!("is {mask_width}x{mask_height}, which is not the shape of the {width}x{height} picture");
                return Err(mask.error(cause).and("Draw the mask over that picture"));
            }
        }
        Ok(self)
    }

    /// Returns the size of the picture that the image follows, if there is one.
    fn followed(self) -> Option<[u32; 2]> {
        let source = self.source.map(|(source, _)| self.request.outpaint.unwrap_or_default().around(source.size()));
        let control = self.request.controls.first().map(|control| &control.picture);
        source.or(self.references.first().or(control).map(Picture::size))
    }

    /// Returns the part of a reference that the model reads, and the canvas that it is resampled to.
    pub fn fit(self, reference: &Picture) -> (Window, Canvas) {
        let (profile, size, is_alone) = (self.kind.profile(), reference.size(), self.references.len() == 1);
        let cap = profile.max_reference_pixels[usize::from(!is_alone)];
        let scaled = match profile.reference_fit {
            _ if self.request.reference_size == ReferenceSize::Native => size,
            ReferenceFit::Stretch => {
                return (Window::whole(size), Canvas::around(edit::nearest_shape(size, profile.recommended_sizes)));
            }
            ReferenceFit::Pad if is_alone => {
                return (Window::whole(size), edit::whole_reference(size, cap, profile.max_side));
            }
            ReferenceFit::Pad | ReferenceFit::Crop => edit::within_area(size, cap),
        };
        let canvas = Canvas::of(edit::grid_within(scaled));
        (Window::centred(size, scaled, canvas.size), canvas)
    }

    /// Returns the first picture's size as the model reads it, or if that is large its shape at the `usual` area. A side
    /// that is given decides the other.
    pub fn canvas(self, given: [Option<u32>; 2], usual: u64) -> Option<Canvas> {
        let size @ [width, height] = self.followed()?;
        let follow = |side: u32, from: u32, to: u32| {
            (f64::from(side) * f64::from(to) / f64::from(from) / f64::from(UNIT)).round() as u32
        };
        let tokens = match (
            given,
            self.references.first().filter(|_| self.kind.profile().reference_fit != ReferenceFit::Crop),
        ) {
            ([Some(_), Some(_)], _) => return None,
            ([Some(side), None], _) => [side / UNIT, follow(side, width, height)],
            ([None, Some(side)], _) => [follow(side, height, width), side / UNIT],
            (_, Some(first)) => return Some(self.fit(first).1),
            _ if u64::from(width) * u64::from(height) <= MAX_FOLLOWED_PIXELS => size.map(|side| side / UNIT),
            _ => edit::within_area(size, usual).map(|side| side / UNIT),
        };
        Some(Canvas::around(tokens.map(|tokens| tokens.max(1).saturating_mul(UNIT))))
    }
}

/// Refuses Fill without an area to paint, and margins for any other model.
fn check_fill(request: &Request, kind: Kind) -> Result<()> {
    let (image, mask, outpaint) = (Setting::IMAGE, Setting::MASK, Setting::OUTPAINT);
    let is_fill = kind.profile().input_channels == Some(InputChannels::Fill);
    let refusal = match request.outpaint.map(<[u32; 4]>::from) {
        Some(_) if !is_fill => message!("{kind} takes no {}. Use flux-fill", outpaint),
        Some(sides) if !(1..=Margins::MAX).contains(&sides.into_iter().max().unwrap_or(0)) => {
            let most = Margins::MAX;
            message!("{} {sides:?} is out of range. Use 0 to {most} on each side, and not 0 on all", outpaint)
        }
        _ if is_fill && request.images.is_empty() => {
            message!(
                "{kind} needs a picture. Give one with {}, and the area to paint with {} or {}",
                image,
                mask,
                outpaint
            )
        }
        None if is_fill && request.mask.is_none() => {
            message!("{kind} needs the area to paint. Give it with {} or {}", mask, outpaint)
        }
        _ => return Ok(()),
    };
    Err(Error::request(refusal))
}
