//! Decodes a request's pictures, and fits them to the canvas.

use std::sync::Arc;

use super::image_inputs::ImageInputs;
use crate::flux::models::edit::Region;
use crate::flux::models::inpaint::{Framing, Layers, MaskedEdit, packed_holes};
use crate::flux::models::{Canvas, Condition, InputChannels, Pixels};
use crate::flux::nn::TOKEN_PIXELS;
use crate::io::picture::{Window, canny};
use crate::{Control, Picture, Preprocess, Result};

pub struct Decoded {
    /// What is rendered.
    pub canvas: Canvas,
    /// The conditions of the source, its mask and the references.
    pub conditions: Vec<Condition>,
    /// The picture of each control.
    pub controls: Vec<Pixels>,
    /// What the canvas is pasted into, unless it is the result itself.
    pub paste_back: Option<Arc<MaskedEdit>>,
}

impl ImageInputs<'_> {
    /// Decodes the pictures for `canvas`, unless a mask calls for another. `side` is the model's usual one, and
    /// `channels` are those of a latent token.
    pub fn decode(self, canvas: Canvas, side: u32, channels: usize) -> Result<Decoded> {
        let (request, edit) = (self.request, self.masked_edit(canvas, side));
        let (region, conditions) = match &edit {
            Some(edit) => edit.layers().and_then(|layers| Ok((layers.region, self.masked(&layers, channels)?)))?,
            None => {
                let read = |source: &Picture| read(source, cover(source.size(), canvas.size), canvas);
                let source = self.source.map(|(source, _)| read(source).map(Condition::Source));
                let references = self.references.iter().map(|it| self.reference(it).map(Condition::Reference));
                (Region::whole(canvas), source.into_iter().chain(references).collect::<Result<_>>()?)
            }
        };
        let size = edit.as_ref().map_or(canvas.size, MaskedEdit::size);
        let controls = request.controls.iter().map(|it| control(it, size, region)).collect::<Result<_>>()?;
        let paste_back = edit.filter(|_| request.paste_back).map(Arc::new);
        Ok(Decoded { canvas: region.canvas, conditions, controls, paste_back })
    }

    fn masked_edit(self, canvas: Canvas, side: u32) -> Option<MaskedEdit> {
        let request = self.request;
        let (source, _) = self.source.filter(|_| self.mask.is_some() || request.outpaint.is_some())?;
        let margins = request.outpaint.unwrap_or_default();
        let framing = match request.paste_back && request.width.or(request.height).is_none() {
            true => Framing::Picture(side),
            false => Framing::Canvas(cover(margins.around(source.size()), canvas.size), canvas),
        };
        Some(MaskedEdit {
            source: source.clone(),
            mask: self.mask.cloned(),
            marks: request.mask_marks,
            margins,
            framing,
        })
    }

    fn masked(self, layers: &Layers, channels: usize) -> Result<Vec<Condition>> {
        let (rgb, grid, spec) = (layers.canvas(), layers.region.canvas.grid, self.kind.spec());
        if spec.profile.input_channels != Some(InputChannels::Fill) {
            return Ok(vec![
                Condition::Source(Pixels::new(rgb, grid)),
                Condition::Mask(layers.latent_mask(spec.patch, channels)),
            ]);
        }
        let holes = layers.holes();
        if let Some(mask) = self.mask.filter(|_| !holes.contains(&true)) {
            return Err(mask.error("is too faint: Fill paints only what is at least half marked. Paint the area white"));
        }
        // At full strength nothing of the source's own latent is left.
        let source = self
            .source
            .filter(|(_, strength)| *strength < 1.0)
            .map(|_| Condition::Source(Pixels::new(rgb.clone(), grid)));
        let packed = Condition::Holes(packed_holes(&holes, grid));
        Ok(source.into_iter().chain([Condition::Channels(Pixels::with_holes(rgb, holes, grid)), packed]).collect())
    }

    fn reference(self, picture: &Picture) -> Result<Pixels> {
        let (window, canvas) = self.fit(picture);
        read(picture, window, canvas)
    }
}

fn rgb(picture: &Picture, window: Window, size: [u32; 2]) -> Result<Vec<u8>> {
    Ok(picture.decode()?.flattened(None).resampled(window, size).rgb())
}

fn read(picture: &Picture, window: Window, canvas: Canvas) -> Result<Pixels> {
    Ok(Pixels::new(canvas.pad(rgb(picture, window, canvas.size)?, 3), canvas.grid))
}

/// Reads the `region` of a control picture that covers a result of this `size`. Edges are found last, so they stay thin.
fn control(control: &Control, size: [u32; 2], region: Region) -> Result<Pixels> {
    let (canvas, part) = (region.canvas, Window::new(region.start, region.size));
    let rgb = rgb(&control.picture, cover(control.picture.size(), size).part(part, size), canvas.size)?;
    let map = if control.preprocess == Preprocess::Canny { canny(canvas.size, &rgb) } else { rgb };
    Ok(Pixels::new(canvas.pad(map, 3), canvas.grid))
}

/// Returns the centre of a picture that is scaled to cover a canvas. An excess of less than a token is only cropped.
fn cover(size: [u32; 2], canvas: [u32; 2]) -> Window {
    if (0..2).all(|axis| (canvas[axis]..canvas[axis] + TOKEN_PIXELS as u32).contains(&size[axis])) {
        return Window::centred(size, size, canvas);
    }
    let scale = (0..2).map(|axis| f64::from(canvas[axis]) / f64::from(size[axis])).fold(0.0, f64::max);
    Window::centred(size, [0, 1].map(|axis| ((f64::from(size[axis]) * scale).round() as u32).max(canvas[axis])), canvas)
}
