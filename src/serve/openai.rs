//! OpenAI's routes for making and editing images. Its requests may also have our own fields, such as `seed`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::body::Body;
use super::failure::Failure;
use super::form::Form;
use super::jobs::unix_ms;
use super::render::{Render, base64};
use super::server::Shared;
use super::{Server, compat};
use crate::flux::models::{InputChannels, Part};
use crate::json::{self, Fields, ImageSpec, Pairs, Resolver};
use crate::pool::Purpose;
use crate::{MaskMarks, Picture};

/// This is as many as OpenAI takes, so that the limit which a client runs into is the model's own.
const MAX_PICTURES: usize = 16;

/// What OpenAI's requests say about the answer.
#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "OpenAiSettings")]
pub struct Extras {
    /// `b64_json`, or `url` for a data: URL.
    response_format: Option<String>,
    /// `auto` or `opaque`.
    background: Option<String>,
    /// It must not be true.
    stream: Option<bool>,
    /// The quality of a JPEG.
    #[schemars(range(max = 100))]
    output_compression: Option<u8>,
}

#[derive(Serialize, JsonSchema)]
pub struct Images {
    created: u64,
    data: Vec<ImageData>,
    output_format: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct ImageData {
    #[serde(flatten)]
    file: File,
    seed: u64,
    /// The prompt that the model read, if it is an expansion.
    #[serde(skip_serializing_if = "Option::is_none")]
    revised_prompt: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum File {
    B64Json(String),
    /// Nothing is stored, so the URL holds the image.
    Url(String),
}

impl Extras {
    const NAMES: [&str; 4] = ["response_format", "background", "stream", "output_compression"];

    /// Separates these fields from the rest of a request.
    fn split(server: &Server, pairs: Pairs) -> Result<(Self, Fields), Failure> {
        let (own, rest) = pairs.into_iter().partition(|(name, _)| Self::NAMES.contains(&&**name));
        let (extras, mut fields): (Self, _) = (json::typed(own)?, compat::fields(rest)?);
        fields.batch_size = Some(compat::image_count("n", fields.batch_size.unwrap_or(1))?);
        compat::read_model_name(&server.registry, &mut fields);
        if extras.stream == Some(true) {
            return Err(Failure::invalid("stream is not supported here. Leave it out, or use /api/generate/stream"));
        }
        if let Some(other) = extras.background.as_deref().filter(|kind| !["auto", "opaque"].contains(kind)) {
            return Err(Failure::invalid(format_args!("the background cannot be {other:?}. Leave `background` out")));
        }
        Ok((extras, fields))
    }

    /// Applies the compression, and also returns whether the images are wanted as URLs.
    fn apply(self, mut spec: ImageSpec) -> Result<(ImageSpec, bool), Failure> {
        let jpeg_quality = self.output_compression.unwrap_or(spec.encoding.jpeg_quality);
        if jpeg_quality > 100 {
            return Err(Failure::invalid(format!("output_compression {jpeg_quality} is out of range. Use 0 to 100")));
        }
        let format = self.response_format.as_deref().unwrap_or("b64_json");
        if !["b64_json", "url"].contains(&format) {
            return Err(Failure::invalid(format_args!("response_format {format:?} is not b64_json or url")));
        }
        spec.encoding.jpeg_quality = jpeg_quality.max(1);
        Ok((spec, format == "url"))
    }
}

pub async fn generations(State(server): Shared, body: Body) -> Result<Response, Failure> {
    respond(server, body, move |server, body| {
        let (extras, mut fields) = Extras::split(server, body.pairs()?)?;
        // As on mold's route, a scale with no picture is a client's default.
        if fields.control_image.is_empty() {
            fields.control_scale.clear();
        }
        extras.apply(server.registry.resolve(&fields)?)
    })
    .await
}

pub async fn edits(State(server): Shared, headers: HeaderMap, body: Body) -> Result<Response, Failure> {
    let boundary =
        headers.get(header::CONTENT_TYPE).and_then(|media| multer::parse_boundary(media.to_str().ok()?).ok());
    respond(server, body, move |server, body| {
        let Form { mut pairs, mut images, mut masks } = match boundary {
            Some(boundary) => Form::read(body.bytes.clone(), boundary)?,
            None => Form { pairs: body.pairs()?, ..Form::default() },
        };
        images.extend(take_pictures(server, &mut pairs, &["image", "images"])?);
        masks.extend(take_pictures(server, &mut pairs, &["mask"])?);
        let (extras, fields) = Extras::split(server, pairs)?;
        if fields.source_image.is_some() || fields.mask_image.is_some() || fields.edit_images.is_some() {
            let message = "source_image, mask_image and edit_images are not for an edit. Send `image` and `mask`";
            return Err(Failure::invalid(message));
        }
        if images.is_empty() || masks.len() > 1 {
            return Err(Failure::invalid("an edit takes an `image`, and at most one `mask`. Send the picture to edit"));
        }
        let (registry, mut mask) = (&server.registry, masks.pop());
        let (profile, mut steering) = (registry.kind_for(&fields)?.profile(), fields.steering(registry)?);
        let is_repainted = mask.is_some() || fields.strength.is_some();
        let add_on = registry.find(fields.model.as_deref())?.add_on;
        let is_plain_flux1 =
            profile.add_ons && profile.max_references == 0 && profile.input_channels.is_none() && add_on.is_none();
        let reads_control = profile.input_channels == Some(InputChannels::Control)
            || add_on == Some(Part::ControlNet)
            || !steering.models.is_empty()
            || registry.has_controlnet() && is_plain_flux1;
        // The picture to edit is the one that the model needs, unless the request has that under its own name.
        if reads_control && steering.controls.is_empty() && !is_repainted {
            steering.controls = std::mem::take(&mut images);
        } else if add_on == Some(Part::Redux) && steering.redux.is_empty() && !is_repainted {
            steering.redux = std::mem::take(&mut images);
        } else if profile.input_channels == Some(InputChannels::Fill) && fields.outpaint.is_none() {
            mask = mask.or(images.first().cloned());
        }
        let mut spec = registry.resolve_with(&fields, steering)?;
        let request = &mut spec.request;
        if profile.max_references > 0 && mask.is_none() && request.strength.is_none() {
            request.references = images;
        } else {
            // In OpenAI's API, only a mask's alpha counts, and what it uncovers is drawn afresh.
            request.strength = request.strength.or(mask.as_ref().map(|_| 1.0));
            request.mask_marks = fields.mask_marks.unwrap_or(MaskMarks::Holes);
            (request.images, request.mask) = (images, mask);
        }
        extras.apply(spec)
    })
    .await
}

/// Removes and decodes the pictures in the named fields. Each is base64 or a `data:` URL, alone or as an `image_url`.
fn take_pictures(server: &Server, pairs: &mut Pairs, names: &[&str]) -> Result<Vec<Picture>, Failure> {
    let mut pictures = Vec::new();
    for (name, value) in pairs.extract_if(.., |(name, _)| names.contains(&&**name)) {
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        for item in items.iter().filter(|item| !item.is_null()) {
            let urls = [&item["image_url"]["url"], &item["image_url"], &item["url"], item];
            let Some(url) = urls.into_iter().find_map(Value::as_str).filter(|_| pictures.len() < MAX_PICTURES) else {
                let form = "each as a data: URL in `image_url`, and no file_id";
                return Err(Failure::invalid(format_args!("`{name}` takes up to {MAX_PICTURES} pictures, {form}")));
            };
            pictures.push(server.registry.picture(&name, url)?);
        }
    }
    Ok(pictures)
}

async fn respond(
    server: Arc<Server>,
    body: Body,
    read: impl FnOnce(&Server, &Body) -> Result<(ImageSpec, bool), Failure> + Send + 'static,
) -> Result<Response, Failure> {
    let (mut render, wants_urls) = Render::submit(server, Purpose::Render, body, read).await?;
    let format = render.encoding.format.name();
    let data = render.files(base64).await?.into_iter().map(|(seed, file)| {
        let file =
            if wants_urls { File::Url(format!("data:image/{format};base64,{file}")) } else { File::B64Json(file) };
        ImageData { file, seed, revised_prompt: render.expanded_prompt.clone() }
    });
    let body = Images { created: unix_ms() / 1000, data: data.collect(), output_format: format };
    Ok((render.warning_headers(), Json(body)).into_response())
}
