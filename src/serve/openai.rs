//! OpenAI's routes for making and editing images. Its requests may also have our own fields, such as `seed`.

use std::convert::Infallible;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::body::Body;
use super::library::picture;
use super::render::{Render, base64};
use super::{Failure, Server, Shared};
use crate::Picture;
use crate::engine::fields::{self, Fields, Order};
use crate::engine::pool::Purpose;

const MOST_IMAGES: u32 = 10;
const MOST_PARTS: usize = 64;
/// In a form, all else is JSON.
const TEXT_FIELDS: [&str; 9] = [
    "prompt",
    "negative_prompt",
    "model",
    "size",
    "response_format",
    "output_format",
    "background",
    "precision",
    "dev_padding",
];

/// What OpenAI's requests have besides [`Fields`]. Those that only hint, such as `quality`, are passed over.
#[derive(Deserialize)]
struct Extras {
    n: Option<u32>,
    size: Option<String>,
    response_format: Option<String>,
    background: Option<String>,
    stream: Option<bool>,
}

impl Extras {
    /// Returns whether the images are wanted as URLs.
    fn apply(self, fields: &mut Fields) -> Result<bool, Failure> {
        let count = self.n.or(fields.batch_size).unwrap_or(1);
        if !(1..=MOST_IMAGES).contains(&count) {
            return Err(Failure::invalid(format_args!("n {count} is out of range. Use 1 to {MOST_IMAGES}")));
        }
        fields.batch_size = Some(count);
        fields.model = fields.model.take().filter(|name| !name.is_empty());
        if let Some(size) = self.size.filter(|size| size != "auto") {
            let sides =
                size.split_once(['x', 'X']).and_then(|(width, height)| width.parse().ok().zip(height.parse().ok()));
            (fields.width, fields.height) = sides.unzip();
            sides.ok_or_else(|| Failure::invalid(format_args!("size {size:?} is not like 1024x768, or auto")))?;
        }
        if self.stream == Some(true) {
            return Err(Failure::invalid("stream is not supported here. Leave it out, or use /api/generate/stream"));
        }
        if self.background.as_deref() == Some("transparent") {
            return Err(Failure::invalid("FLUX cannot draw a transparent background. Leave `background` out"));
        }
        match self.response_format.as_deref() {
            None | Some("b64_json") => Ok(false),
            Some("url") => Ok(true),
            Some(other) => Err(Failure::invalid(format_args!("response_format {other:?} is not b64_json or url"))),
        }
    }
}

pub async fn generations(State(server): Shared, body: Body) -> Result<Response, Failure> {
    respond(server, move |server| {
        let mut fields = body.fields()?;
        let wants_urls = body.json::<Extras>()?.apply(&mut fields)?;
        Ok((server.library.order(&fields)?, wants_urls))
    })
    .await
}

pub async fn edits(State(server): Shared, headers: HeaderMap, body: Body) -> Result<Response, Failure> {
    let boundary =
        headers.get(header::CONTENT_TYPE).and_then(|media| multer::parse_boundary(media.to_str().ok()?).ok());
    let boundary = boundary.ok_or_else(|| Failure::invalid("an edit is sent as multipart/form-data"))?;
    respond(server, move |server| {
        // The whole body is there, so nothing waits.
        let Form { values, images, mask } =
            Form::read(&body, boundary).now_or_never().unwrap_or_else(|| Err(broken("it is cut short")))?;
        let values = Value::Object(values).to_string();
        let mut fields = fields::parse(&values, |_| ())?;
        let wants_urls = fields::parse::<Extras>(&values, |_| ())?.apply(&mut fields)?;
        if images.is_empty() {
            return Err(Failure::invalid("there is no `image`. Send the picture to edit"));
        }
        let takes_references = server.library.find(fields.model.as_deref())?.model.kind.profile().max_references > 0;
        let mut order = server.library.order(&fields)?;
        let request = &mut order.request;
        if takes_references && mask.is_none() && request.strength.is_none() {
            request.references = images;
        } else {
            // In OpenAI's API, what a mask uncovers is drawn afresh.
            request.strength = request.strength.or(mask.as_ref().map(|_| 1.0));
            (request.images, request.mask) = (images, mask);
        }
        Ok((order, wants_urls))
    })
    .await
}

async fn respond(
    server: std::sync::Arc<Server>,
    read: impl FnOnce(&Server) -> Result<(Order, bool), Failure> + Send + 'static,
) -> Result<Response, Failure> {
    let (mut render, wants_urls) = Render::submit(server, Purpose::Render, read).await?;
    let format = render.format.name();
    let data = render.files(base64).await?.into_iter().map(|(seed, file)| match wants_urls {
        // Nothing is stored, so the URL holds the image.
        true => json!({"url": format!("data:image/{format};base64,{file}"), "seed": seed}),
        false => json!({"b64_json": file, "seed": seed}),
    });
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let body = json!({"created": created, "data": Vec::from_iter(data), "output_format": format});
    Ok((render.warning_headers(), Json(body)).into_response())
}

#[derive(Default)]
struct Form {
    values: Map<String, Value>,
    images: Vec<Picture>,
    mask: Option<Picture>,
}

impl Form {
    async fn read(body: &Body, boundary: String) -> Result<Self, Failure> {
        let whole = futures_util::stream::iter([Ok::<_, Infallible>(body.bytes.clone())]);
        let (mut parts, mut form) = (multer::Multipart::new(whole, boundary), Self::default());
        for _ in 0..MOST_PARTS {
            let Some(part) = parts.next_field().await.map_err(broken)? else { return Ok(form) };
            let name = part.name().unwrap_or_default().to_owned();
            let label = part.file_name().filter(|file| (1..=255).contains(&file.len())).unwrap_or(&name).to_owned();
            let bytes = part.bytes().await.map_err(broken)?;
            if name == "image" || name.starts_with("image[") {
                form.images.push(picture(&label, &bytes)?);
            } else if name == "mask" {
                form.mask = Some(picture(&label, &bytes)?);
            } else {
                let text =
                    str::from_utf8(&bytes).map_err(|_| Failure::invalid(format_args!("`{name}` is not UTF-8")))?;
                let is_json = !TEXT_FIELDS.contains(&&*name) && text.len() < 1 << 16;
                let parsed = is_json.then(|| serde_json::from_str(text).ok()).flatten();
                // Browsers send each newline of a form as CRLF.
                form.values.insert(name, parsed.unwrap_or_else(|| text.replace("\r\n", "\n").into()));
            }
        }
        Err(broken(format_args!("it has {MOST_PARTS} parts or more")))
    }
}

fn broken(cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format_args!("the form cannot be read: {cause}"))
}
