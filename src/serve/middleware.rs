//! What every request passes through: who may ask, how often, its id, and its line in the log.

use std::net::SocketAddr;
use std::time::Instant;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::access::EXPOSED;
use super::failure::Failure;
use super::server::Shared;

const REQUEST_ID: &str = "x-request-id";

#[derive(Clone)]
pub struct RequestId(pub String);

/// A request's line in the log. It is written on drop, since a request whose client goes away is only dropped.
pub struct LogLine {
    pub request: String,
    pub started: Instant,
    pub outcome: Option<String>,
}

impl Drop for LogLine {
    fn drop(&mut self) {
        let seconds = self.started.elapsed().as_secs_f64();
        self.outcome.iter().for_each(|outcome| log::info!("{} after {seconds:.3} s: {outcome}", self.request));
    }
}

pub async fn handle(
    State(server): Shared,
    Extension(peer): Extension<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    let (access, started) = (&server.access, Instant::now());
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let is_plain = |id: &&str| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let id = given.filter(is_plain).map_or_else(|| format!("{:032x}", fastrand::u128(..)), str::to_owned);
    request.extensions_mut().insert(RequestId(id.clone()));
    let (method, path) = (request.method().clone(), String::from_iter(request.uri().path().chars().take(100)));
    let summary = format!("{id} {} {method} {path}", peer.ip());
    let mut line = LogLine { request: summary, started, outcome: Some("cancelled".into()) };
    let origin = request.headers().get(header::ORIGIN).filter(|origin| access.allows_origin(origin)).cloned();

    let mut response = if origin.is_some() && method == Method::OPTIONS {
        let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let headers = asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]);
        let methods = [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")];
        (StatusCode::NO_CONTENT, methods, headers, ()).into_response()
    } else {
        match access.check(&request, peer.ip()) {
            Ok(()) => next.run(request).await,
            Err(failure) => failure.into_response(),
        }
    };
    let failure = response.extensions_mut().remove::<Failure>();
    if let Some(failure) = &failure {
        response = match &*path {
            crate::remote::ROUTE => failure.for_run(),
            _ if path.starts_with("/v1/") => failure.for_openai(),
            _ => failure.for_mold(),
        };
    }

    let cause = failure.as_ref().map(|failure| format!(": {:?}", failure.for_log)).unwrap_or_default();
    // Clients poll the routes that only read.
    line.outcome =
        (method != Method::GET || failure.is_some()).then(|| format!("{}{cause}", response.status().as_u16()));
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(&id).map(|id| (header::HeaderName::from_static(REQUEST_ID), id)));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED));
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}
