//! The route of mold's `run --expand`, whose client has the prompt rewritten before it asks for a picture.

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::Body;
use super::failure::Failure;
use super::registry::ServedModel;
use super::server::Shared;
use super::{Server, expansion, mold};
use crate::Request;
use crate::engine::resolve::settings::BATCH;
use crate::json::{self, Fields};
use crate::store::Capabilities;

/// mold's other fields, such as `task` and `context`, choose among its own system prompts, and are passed over.
#[derive(Deserialize, JsonSchema)]
pub struct ExpandRequest {
    prompt: String,
    /// The prompt is written for the first installed model of this family, or else for the default model.
    model_family: Option<String>,
    /// How many copies of the expansion are wanted, since all the images of a batch share one.
    variations: Option<u32>,
    #[schemars(skip)]
    style: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Expansion {
    original: String,
    expanded: Vec<String>,
}

fn read(server: &Server, body: &Body) -> Result<(Request, u32), Failure> {
    let ExpandRequest { prompt, model_family, variations, style } = json::typed(body.pairs()?)?;
    let count = variations.unwrap_or(1);
    if !BATCH.contains(&count) {
        return Err(Failure::invalid(format_args!("variations {count} is out of range. Use 1 to {}", BATCH.end())));
    }
    if style.is_some_and(|style| !style.is_empty()) {
        return Err(Failure::invalid("style is not supported. Say it in the prompt"));
    }
    let suits = |ServedModel { model, add_on, is_installed, .. }: &ServedModel| {
        let is_kin = model_family.as_deref() == Some(model.kind.profile().family);
        *is_installed && is_kin && Capabilities::new(model.kind, *add_on).needs.is_empty()
    };
    let model = server.registry.models().into_iter().find(suits).map(|served| served.name);
    let fields = Fields { model, prompt: Some(mold::unescaped(prompt)), expand: Some(true), ..Fields::default() };
    Ok((server.registry.resolve_alone(&fields)?.request, count))
}

pub async fn expand(State(server): Shared, body: Body) -> Result<Json<Expansion>, Failure> {
    let shared = server.clone();
    let (request, count) = server.throttle.run(0, move || read(&shared, &body)).await?;
    let original = request.prompt.clone();
    let expanded = expansion::expanded(&server, request, 0).await?.prompt;
    Ok(Json(Expansion { original, expanded: vec![expanded; count as usize] }))
}
