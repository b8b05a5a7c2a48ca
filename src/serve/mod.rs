//! An HTTP server over a [`Pool`]. docs/reference/http-api.md describes its routes and limits.
//!
//! One thread runs all the connections. Whatever takes time (parsing, checking, encoding) goes to another.

mod a1111;
mod access;
mod batch_store;
mod batches;
mod body;
mod compat;
mod connections;
mod expansion;
mod failure;
mod form;
mod jobs;
mod listing;
mod metrics;
mod middleware;
mod mold;
mod mold_expand;
mod openai;
mod openapi;
mod preload;
mod queue;
mod rate;
mod record;
mod registry;
mod render;
mod routes;
mod run;
mod schemas;
mod server;
mod status;
mod throttle;

pub use self::access::{AccessPolicy, Keys};
pub use self::connections::run;
pub use self::rate::RateLimit;
pub use self::registry::ModelRegistry;
pub use self::server::{FlagDigests, Server};
pub use crate::pool::Pool;
