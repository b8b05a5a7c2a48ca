//! The one table of routes. The router and `/openapi.json` are both made from it, so neither can lack a route.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use axum::{Json, Router};
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Map, Value};

use super::failure::Failure;
use super::openapi::{self, JSON, Route, schema};
use super::record::OUTCOMES;
use super::schemas::{self, RenderRequest};
use super::{Server, a1111, batches, listing, middleware, mold, mold_expand, openai, queue, run, status};

const GET: Method = Method::GET;
const POST: Method = Method::POST;
const DELETE: Method = Method::DELETE;

const TEXT: &str = "text/plain";
const EVENTS: &str = "text/event-stream";
const IMAGE: &str = "image/*";

type Object = Map<String, Value>;

fn file(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "string", "format": "binary"})
}

fn features(_: &mut SchemaGenerator) -> Schema {
    schemars::schema_for_value!(status::features(true, 1))
}

fn table() -> Vec<Route> {
    vec![
        Route::new(GET, "/health", status::health, "Say whether the server is ready")
            .gives(JSON, schema::<status::Health>),
        Route::new(GET, "/metrics", status::metrics, "Give the figures for Prometheus").gives(TEXT, schema::<String>),
        Route::new(GET, "/openapi.json", document, "Describe this API").gives(JSON, schema::<Object>),
        Route::new(GET, "/api/status", status::status, "Report the queue and the devices")
            .gives(JSON, schema::<status::ServerStatus>),
        Route::new(GET, "/api/capabilities", status::capabilities, "Say which of mold's features the server has")
            .gives(JSON, features),
        Route::new(POST, "/api/generate", mold::generate, "Render an image")
            .takes(JSON, schema::<RenderRequest>)
            .gives(IMAGE, file),
        Route::new(POST, "/api/generate/stream", mold::stream, "Render an image, with progress events")
            .takes(JSON, schema::<RenderRequest>)
            .gives(EVENTS, schema::<String>),
        Route::new(POST, crate::remote::ROUTE, run::run, "Render what a local `fluxcore run` would, or refuse")
            .takes(JSON, schemas::submission)
            .gives(EVENTS, schema::<String>),
        Route::new(POST, "/api/expand", mold_expand::expand, "Have the chat endpoint rewrite a prompt")
            .takes(JSON, schema::<mold_expand::ExpandRequest>)
            .gives(JSON, schema::<mold_expand::Expansion>),
        Route::new(GET, "/api/models", listing::for_mold, "List every model, with what it can do")
            .gives(JSON, schema::<Vec<Object>>),
        Route::new(GET, "/api/loras", listing::loras, "List the LoRAs that requests may name")
            .query("model")
            .gives(JSON, schema::<Vec<Object>>),
        Route::new(POST, "/api/models/load", mold::load, "Load a model")
            .takes(JSON, schema::<mold::Target>)
            .gives(TEXT, schema::<String>),
        Route::new(DELETE, "/api/models/unload", mold::unload, "Free the weights of a model, or of all")
            .takes(JSON, schema::<mold::Target>)
            .gives(TEXT, schema::<String>),
        Route::new(POST, "/api/models/pull", mold::pull, "Refuse, since the server downloads nothing")
            .status(StatusCode::FORBIDDEN)
            .gives(JSON, schema::<super::failure::MoldError>),
        Route::new(GET, "/api/queue", queue::list, "List the jobs that run and wait")
            .gives(JSON, schema::<queue::Queue>),
        Route::new(GET, "/api/queue/{id}", queue::detail, "Describe a job").gives(JSON, schema::<queue::QueueDetail>),
        Route::new(DELETE, "/api/queue/{id}", queue::cancel, "Cancel a job").status(StatusCode::NO_CONTENT),
        Route::new(GET, "/api/queue/{id}/preview", queue::progress, "Say how far a job has come")
            .gives(JSON, schema::<queue::JobProgress>),
        Route::new(POST, "/api/generation-batches", batches::admit, "Queue several requests, to be fetched later")
            .takes(JSON, schema::<batches::BatchRequest>)
            .status(StatusCode::ACCEPTED)
            .gives(JSON, schema::<batches::BatchStatus>),
        Route::new(GET, "/api/generation-batches/{id}", batches::by_id, "Report a batch")
            .gives(JSON, schema::<batches::BatchStatus>),
        Route::new(GET, "/api/generation-batches/by-client/{id}", batches::by_client_id, "Find a batch by its name")
            .gives(JSON, schema::<batches::BatchStatus>),
        Route::new(GET, "/api/gallery", batches::gallery, "Describe an image of a batch")
            .query("filename")
            .gives(JSON, schema::<Vec<batches::GalleryItem>>),
        Route::new(GET, "/api/gallery/image/{name}", batches::image, "Fetch an image of a batch").gives(IMAGE, file),
        Route::new(POST, "/v1/images/generations", openai::generations, "Render images, as OpenAI does")
            .takes(JSON, schemas::render_with::<openai::Extras>)
            .gives(JSON, schema::<openai::Images>),
        Route::new(POST, "/v1/images/edits", openai::edits, "Edit pictures, as OpenAI does")
            .takes(JSON, schemas::edit_with::<openai::Extras>)
            .takes("multipart/form-data", schemas::form_with::<openai::Extras>)
            .gives(JSON, schema::<openai::Images>),
        Route::new(GET, "/v1/models", listing::for_openai, "List the installed models").gives(JSON, schema::<Object>),
        Route::new(GET, "/v1/models/{model}", listing::one_for_openai, "Describe an installed model")
            .gives(JSON, schema::<Object>),
        Route::new(POST, "/sdapi/v1/txt2img", a1111::txt2img, "Render images, as stable-diffusion.cpp does")
            .takes(JSON, schemas::render_with::<a1111::SamplerSettings>)
            .gives(JSON, schema::<a1111::Txt2Img>),
    ]
}

async fn document() -> Json<Value> {
    Json(openapi::document(&table()))
}

/// Some clients send `OPTIONS` to see that a route is there. The answer has no CORS header, so it lets no web page in.
async fn other_method(method: Method) -> Result<StatusCode, Failure> {
    let refusal =
        || Failure::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "this route takes another method");
    (method == Method::OPTIONS).then_some(StatusCode::NO_CONTENT).ok_or_else(refusal)
}

impl Server {
    /// Returns the router. Each request needs its peer's address as an extension.
    pub fn routes(self: &Arc<Self>) -> Router {
        let mut router = Router::new();
        for Route { method, path, handler, .. } in table() {
            // Prometheus sees no rise in a series that is born at 1.
            for outcome in OUTCOMES.into_iter().filter(|_| method == POST) {
                self.metrics.requests.with_label_values(&[method.as_str(), path, outcome]);
            }
            router = router.route(path, handler);
        }
        router
            .fallback(async || Failure::absent("there is no such route"))
            .method_not_allowed_fallback(other_method)
            .layer(axum::middleware::from_fn_with_state(self.clone(), middleware::handle))
            .with_state(self.clone())
    }
}
