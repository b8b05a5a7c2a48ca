//! Blank pictures for a model that cannot run without one, so that it can be planned, timed or loaded with none.

use super::ModelFiles;
use crate::flux::models::{InputChannels, Part};
use crate::io::image::png;
use crate::{Control, Picture, Preprocess, Redux, Request, Result};

/// Returns the request with a white picture for each that its model needs and that it lacks.
pub fn with_stand_ins(request: &Request, model_files: &ModelFiles) -> Result<Request> {
    let (mut request, profile) = (request.clone(), model_files.model.kind.profile());
    let [width, height] = profile.recommended_sizes[0];
    let blank =
        || Picture::read("a blank picture", &png(width, height, &vec![255; 3 * (width * height) as usize], &[])?[..]);
    match (profile.input_channels, model_files.own_add_on()) {
        (Some(InputChannels::Fill), _) if request.images.is_empty() => {
            request.images.push(blank()?);
            request.mask = request.mask.or(request.outpaint.is_none().then(|| request.images[0].clone()));
        }
        (Some(InputChannels::Control), _) if request.controls.is_empty() => {
            request.controls.push(Control::new(blank()?))
        }
        // Finding edges implies a mode, if the ControlNet needs one.
        (_, Some(Part::ControlNet)) if request.controls.is_empty() => {
            request.controls.push(Control { preprocess: Preprocess::Canny, ..Control::new(blank()?) });
        }
        (_, Some(Part::Redux)) if request.redux.is_empty() => request.redux.push(Redux::new(blank()?)),
        _ => {}
    }
    Ok(request)
}
