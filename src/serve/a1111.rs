//! The one route of AUTOMATIC1111's API that SillyTavern calls on a stable-diffusion.cpp server.

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::body::Body;
use super::failure::Failure;
use super::render::{Render, base64};
use super::server::Shared;
use super::{Server, compat};
use crate::base::message::Message;
use crate::flux::models::Guidance;
use crate::json::{self, ImageSpec};
use crate::pool::Purpose;

/// The fields that clients fill in for Stable Diffusion, whatever the model.
#[derive(Deserialize, JsonSchema)]
pub struct SamplerSettings {
    /// The guidance of a model that follows a negative prompt. Other models pass over it, with a warning.
    cfg_scale: Option<f32>,
    /// The guidance of a model that does not follow a negative prompt.
    distilled_cfg_scale: Option<f32>,
    /// Any sampler but Euler is passed over, with a warning.
    sampler_name: Option<String>,
    /// The number of images is this times `batch_size`.
    n_iter: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Txt2Img {
    /// Each file, in base64.
    images: Vec<String>,
    /// JSON text, with `seed`, `all_seeds` and `warnings`.
    info: String,
}

fn read(server: &Server, body: &Body) -> Result<(ImageSpec, Vec<Message>), Failure> {
    // FLUX reads only the last layer of CLIP, so `clip_skip` changes nothing.
    let names = ["cfg_scale", "distilled_cfg_scale", "sampler_name", "n_iter", "clip_skip"];
    let (own, rest) = body.pairs()?.into_iter().partition(|(name, _)| names.contains(&&**name));
    let SamplerSettings { cfg_scale, distilled_cfg_scale, sampler_name, n_iter } = json::typed(own)?;
    let (mut fields, mut warnings) = (compat::fields(rest)?, Vec::new());
    let count = fields.batch_size.unwrap_or(1).saturating_mul(n_iter.unwrap_or(1));
    fields.batch_size = Some(compat::image_count("batch_size times n_iter", count)?);
    compat::read_model_name(&server.registry, &mut fields);

    let kind = server.registry.kind_for(&fields)?;
    let scales = [("cfg_scale", cfg_scale), ("distilled_cfg_scale", distilled_cfg_scale)];
    let [(name, scale), (other_name, other)] =
        if kind.profile().guidance == Guidance::ClassifierFree { scales } else { [scales[1], scales[0]] };
    if fields.guidance.zip(scale).is_some_and(|(guidance, scale)| guidance != scale) {
        return Err(Failure::invalid(format_args!("`{name}` contradicts `guidance`. Give one or the other")));
    }
    fields.guidance = fields.guidance.or(scale);
    if let Some(other) = other.filter(|&other| other != 1.0) {
        warnings.push(format!("{other_name} {other} has no effect on {kind}").into());
    }
    if sampler_name.is_some_and(|name| !name.eq_ignore_ascii_case("euler")) {
        warnings.push("sampler_name has no effect: the sampler is always Euler".into());
    }
    Ok((server.registry.resolve(&fields)?, warnings))
}

pub async fn txt2img(State(server): Shared, body: Body) -> Result<Response, Failure> {
    let (mut render, warnings) = Render::submit(server, Purpose::Render, body, read).await?;
    render.warnings.extend(warnings);
    let (seeds, images): (Vec<_>, _) = render.files(base64).await?.into_iter().unzip();
    let info = json!({"seed": seeds.first(), "all_seeds": seeds, "warnings": render.warnings_for_client()}).to_string();
    Ok((render.warning_headers(), Json(Txt2Img { images, info })).into_response())
}
