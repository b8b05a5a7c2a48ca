//! Who may call the server: API keys, web pages, and the rate limit.

use std::net::IpAddr;
use std::path::Path;
use std::time::Instant;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use sha2::{Digest, Sha256};

use super::RateLimit;
use super::failure::Failure;
use super::rate::Limiter;
use crate::base::files;
use crate::{Error, Result};

/// The one path that needs no key.
pub const OPEN_PATH: &str = "/health";

pub const EXPOSED: &str = "x-mold-seed-used, x-mold-gpu, x-mold-request-warning, x-request-id, retry-after";

/// The digests of the API keys. Digests are compared, so that the time taken tells nothing of a key.
pub struct Keys(Vec<[u8; 32]>);

impl Keys {
    pub fn parse(given: &str) -> Result<Self> {
        Ok(Self(Self::listed(given)?.iter().map(|key| Sha256::digest(key).into()).collect()))
    }

    /// Returns the one or more keys in a key, a comma list, or `@FILE` with a key on each line.
    pub fn listed(given: &str) -> Result<Vec<String>> {
        let text = match given.strip_prefix('@') {
            Some(path) => files::read_text(Path::new(path)).map_err(|error| error.and("Check --api-key"))?,
            None => given.replace(',', "\n"),
        };
        let is_key = |line: &&str| !(line.is_empty() || given.starts_with('@') && line.starts_with('#'));
        let keys = Vec::from_iter(text.lines().map(str::trim).filter(is_key).map(str::to_owned));
        let none = || Error::request("--api-key holds no key. Give one, or leave it out");
        (!keys.is_empty()).then_some(keys).ok_or_else(none)
    }

    pub(super) fn accepts(&self, headers: &HeaderMap) -> bool {
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
        let mut offered = headers.get("x-api-key").map(HeaderValue::as_bytes).into_iter().chain(bearer);
        offered.any(|key| self.0.contains(&Sha256::digest(key.trim_ascii()).into()))
    }
}

pub struct AccessPolicy {
    keys: Option<Keys>,
    origin: Option<HeaderValue>,
    limiter: Option<Limiter>,
}

impl AccessPolicy {
    pub fn new(keys: Option<Keys>, origin: Option<&str>, rate: Option<RateLimit>) -> Result<Self> {
        let parse = |origin: &str| {
            let value = HeaderValue::from_str(origin.trim_end_matches('/')).ok();
            let invalid = || Error::request(format_args!("--cors-origin {origin}: expected https://example.com, or *"));
            value.filter(|_| origin == "*" || origin.contains("://")).ok_or_else(invalid)
        };
        Ok(Self { keys, origin: origin.map(parse).transpose()?, limiter: rate.map(Limiter::new) })
    }

    pub(super) fn allows_origin(&self, origin: &HeaderValue) -> bool {
        self.origin.as_ref().is_some_and(|allowed| allowed == "*" || allowed == origin)
    }

    pub(super) fn check(&self, request: &Request, peer: IpAddr) -> Result<(), Failure> {
        let headers = request.headers();
        let forbidden = |message| Err(Failure::new(StatusCode::FORBIDDEN, "FORBIDDEN", message));
        match &self.keys {
            _ if request.uri().path() == OPEN_PATH => return Ok(()),
            Some(keys) if !keys.accepts(headers) => {
                let message = "the API key is missing or wrong. Send it as X-Api-Key, or as a bearer token";
                return Err(Failure::new(StatusCode::UNAUTHORIZED, "UNAUTHORIZED", message));
            }
            Some(_) => {}
            // Loopback keeps other hosts out, but not a web page in this host's browser.
            None if headers.get(header::ORIGIN).is_some_and(|origin| !self.allows_origin(origin)) => {
                return forbidden("web pages may not call this server. Start it with --cors-origin");
            }
            None if headers.get(header::HOST).is_some_and(|host| !is_direct(host)) => {
                let message = "a server with no key answers only to localhost or an address. Start it with --api-key";
                return forbidden(message);
            }
            None => {}
        }
        let Some(limiter) = self.limiter.as_ref().filter(|_| request.method() == Method::POST) else { return Ok(()) };
        limiter.take(peer, Instant::now()).map_err(|wait| {
            Failure::new(StatusCode::TOO_MANY_REQUESTS, "RATE_LIMITED", "too many requests from this address")
                .retry_after(wait.as_secs() + 1)
        })
    }
}

/// Returns whether a `Host` is localhost or an address. Anyone could point any other name's DNS record at loopback.
fn is_direct(host: &HeaderValue) -> bool {
    let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
    let name = authority.host();
    name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
}
