//! What every request passes through: who may ask, how often, its id, and its line in the log.

use std::net::SocketAddr;

use axum::Extension;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::access::EXPOSED;
use super::failure::Failure;
use super::record::{Call, Record, random_id};
use super::server::Shared;

const REQUEST_ID: &str = "x-request-id";

pub async fn handle(
    State(server): Shared,
    Extension(peer): Extension<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    let access = &server.access;
    let given = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let is_plain = |id: &&str| (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic());
    let id = given.filter(is_plain).map_or_else(random_id, str::to_owned);
    let (method, path) = (request.method().clone(), String::from_iter(request.uri().path().chars().take(100)));
    let route = request.extensions().get::<MatchedPath>().map(|route| route.as_str().to_owned());
    let call = Call { peer: peer.ip(), method: method.clone(), path: path.clone(), route };
    let record = Record::new(id.clone(), Some(call), &server.metrics);
    request.extensions_mut().insert(record.clone());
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
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        record.failed(&failure);
        response = match &*path {
            crate::remote::ROUTE => failure.for_run(),
            _ if path.starts_with("/v1/") => failure.for_openai(),
            _ => failure.for_mold(),
        };
    }

    record.answered(response.status());
    let headers = response.headers_mut();
    headers.extend(HeaderValue::from_str(&id).map(|id| (header::HeaderName::from_static(REQUEST_ID), id)));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(EXPOSED));
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    response
}
