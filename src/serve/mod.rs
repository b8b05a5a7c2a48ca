//! An HTTP server over a [`Pool`]. docs/reference/http-api.md describes its routes and limits.
//!
//! One thread runs all the connections. Whatever takes time (parsing, checking, encoding) goes to another.

mod access;
mod body;
mod compat;
mod connections;
mod expansion;
mod failure;
mod form;
mod listing;
mod middleware;
mod mold;
mod openai;
mod rate;
mod registry;
mod render;
mod run;
mod server;
mod status;
mod throttle;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::{delete, get, post};

pub use self::access::{AccessPolicy, Keys};
pub use self::connections::run;
use self::failure::Failure;
pub use self::rate::RateLimit;
pub use self::registry::ModelRegistry;
pub use self::server::{FlagDigests, Server};
pub use crate::pool::Pool;

impl Server {
    /// Returns the router. Each request needs its peer's address as an extension.
    pub fn routes(self: &Arc<Self>) -> Router {
        Router::new()
            .route("/health", get(status::health))
            .route("/api/status", get(status::status))
            .route("/api/generate", post(mold::generate))
            .route("/api/generate/stream", post(mold::stream))
            .route(crate::remote::ROUTE, post(run::run))
            .route("/api/models", get(listing::for_mold))
            .route("/api/loras", get(listing::loras))
            .route("/api/models/load", post(mold::load))
            .route("/api/models/unload", delete(mold::unload))
            .route("/api/models/pull", post(mold::pull))
            .route("/v1/images/generations", post(openai::generations))
            .route("/v1/images/edits", post(openai::edits))
            .route("/v1/models", get(listing::for_openai))
            .route("/v1/models/{model}", get(listing::one_for_openai))
            .fallback(async || Failure::new(StatusCode::NOT_FOUND, "NOT_FOUND", "there is no such route"))
            .method_not_allowed_fallback(async || {
                Failure::new(StatusCode::METHOD_NOT_ALLOWED, "METHOD_NOT_ALLOWED", "this route takes another method")
            })
            .layer(axum::middleware::from_fn_with_state(self.clone(), middleware::handle))
            .with_state(self.clone())
    }
}
