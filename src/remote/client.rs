//! The HTTP client of a server. It follows no redirect, so its key goes nowhere else.

use std::io::{BufRead, BufReader, Read};
use std::net::Ipv6Addr;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{HeaderValue, Method, Request, Response, StatusCode};
use ureq::{Agent, Body};
use url::Url;

use super::{MAX_BODY_BYTES, ROUTE, RunEvent, Submission};
use crate::io::web::{self, describe, proxy};
use crate::{Error, Result};

pub const DEFAULT_PORT: u16 = 7680;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A server says nothing while it expands a prompt, or finishes a render before it unloads.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3600);
/// A stream has a comment every 15 seconds, so a server that stays silent this long has gone.
const STREAM_TIMEOUT: Duration = Duration::from_secs(60);
/// An event may hold an edit of the largest photo that a server takes, as a PNG in base64.
const MAX_EVENT_BYTES: u64 = 512 << 20;
/// This holds the list of tens of thousands of models.
const MAX_ANSWER_BYTES: u64 = 128 << 20;

pub struct Client {
    agent: Agent,
    address: Url,
    key: Option<HeaderValue>,
}

impl Client {
    pub fn new(host: &str, key: Option<&str>) -> Result<Self> {
        let address = address(host)?;
        let header = |key| HeaderValue::from_str(key).map_err(|_| Error::request("--api-key is not text. Correct it"));
        let mut key = key.map(header).transpose()?;
        key.iter_mut().for_each(|key| key.set_sensitive(true));
        let config = web::config()
            .proxy(proxy::unless_loopback(&address)?)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_write(Some(STREAM_TIMEOUT));
        Ok(Self { agent: config.build().into(), address, key })
    }

    /// Returns the address, without anything that could be a secret.
    pub fn name(&self) -> String {
        self.address.origin().ascii_serialization()
    }

    pub fn get(&self, route: &str) -> Result<Value> {
        let text = self.text(self.send(Method::GET, route, String::new(), STREAM_TIMEOUT)?)?;
        serde_json::from_str(&text).map_err(|_| self.stranger(route))
    }

    /// Returns the names of the server's models. The first is that of a request which names none.
    pub fn models(&self) -> Result<Vec<String>> {
        let listed = self.get("/api/models")?;
        let names = listed.as_array().into_iter().flatten().filter_map(|model| Some(model["name"].as_str()?.into()));
        Some(Vec::from_iter(names)).filter(|names| !names.is_empty()).ok_or_else(|| self.stranger("/api/models"))
    }

    pub fn delete(&self, route: &str, body: &Value) -> Result<String> {
        self.text(self.send(Method::DELETE, route, body.to_string(), ANSWER_TIMEOUT)?)
    }

    /// Runs a request to its end. If `handle` fails, or this process ends, the server stops at its next step.
    pub fn run(&self, submission: &Submission, mut handle: impl FnMut(RunEvent) -> Result<()>) -> Result<()> {
        let body = serde_json::to_string(submission).expect("strings and numbers always serialise");
        if body.len() > MAX_BODY_BYTES {
            let cause = "the pictures are over a server's limit of 64 MiB in base64";
            return Err(Error::request(cause).and("Scale them down, or render here with --local"));
        }
        // A server that refuses the key or the host does so before it reads a body, which would then fail to send.
        self.get("/api/status")?;
        let expands = submission.fields["expand"] == true;
        let response =
            self.send(Method::POST, ROUTE, body, if expands { ANSWER_TIMEOUT } else { 10 * STREAM_TIMEOUT })?;
        let mut stream = BufReader::new(response.into_body().into_reader());
        loop {
            let mut line = String::new();
            stream.by_ref().take(MAX_EVENT_BYTES).read_line(&mut line).map_err(|error| self.broke_off(error))?;
            if !line.ends_with('\n') {
                return Err(self.broke_off("the answer is not complete"));
            }
            let Some(data) = line.strip_prefix("data:") else { continue };
            match serde_json::from_str(data).map_err(|_| self.stranger(ROUTE))? {
                RunEvent::Done => return Ok(()),
                RunEvent::Failed { error, code } => return Err(self.refusal(&code, &error)),
                event => handle(event)?,
            }
        }
    }

    fn send(&self, method: Method, route: &str, body: String, patience: Duration) -> Result<Response<Body>> {
        let address = format!("{}{route}", self.address[..url::Position::AfterPath].trim_end_matches('/'));
        let mut request = Request::builder().method(method).uri(address).header("content-type", "application/json");
        if let Some(key) = &self.key {
            request = request.header("x-api-key", key);
        }
        let exchange = || {
            let request = self.agent.configure_request(request.body(body)?).timeout_per_read(Some(patience));
            self.agent.run(request.build())
        };
        let response = exchange().map_err(|error| {
            let fix = "Start `fluxcore serve` there, or check --host and MOLD_HOST. `run --local` renders here";
            Error::io(format_args!("cannot reach {}: {}", self.name(), describe(error))).and(fix)
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let answer: Value = serde_json::from_str(&self.text(response)?).unwrap_or_default();
        Err(match (answer["code"].as_str(), answer["error"].as_str()) {
            (Some(code), Some(error)) if code != "NOT_FOUND" => self.refusal(code, error),
            _ if [StatusCode::NOT_FOUND, StatusCode::METHOD_NOT_ALLOWED].contains(&status) => self.stranger(route),
            _ => Error::io(format_args!("{} answers {status}. Check --host, and any proxy before it", self.name())),
        })
    }

    fn text(&self, response: Response<Body>) -> Result<String> {
        let mut body = response.into_body().into_with_config().limit(MAX_ANSWER_BYTES).lossy_utf8(true).reader();
        std::io::read_to_string(&mut body).map_err(|error| self.broke_off(error))
    }

    /// Returns the server's error, as one of the kind that gives a local run's exit code.
    fn refusal(&self, code: &str, error: &str) -> Error {
        let message = format!("{}: {error}", self.name());
        match code {
            "UNAUTHORIZED" => {
                Error::request(format_args!("{} needs an API key, or another one. Give it with --api-key", self.name()))
            }
            "VALIDATION_ERROR" | "UNKNOWN_MODEL" | "MODEL_NOT_FOUND" | "INSUFFICIENT_MEMORY" | "PAYLOAD_TOO_LARGE" => {
                Error::request(message)
            }
            _ => Error::io(message),
        }
    }

    fn broke_off(&self, cause: impl std::fmt::Display) -> Error {
        Error::io(format_args!("{} broke off: {cause}. Check its log, and try again", self.name()))
    }

    fn stranger(&self, route: &str) -> Error {
        let cause = format!("{} does not answer {route} as this version of fluxcore does", self.name());
        Error::io(cause).and("It may be mold's server. Run `fluxcore serve` there, or render here with --local")
    }
}

/// Reads an address as mold does: one with no scheme is HTTP, on mold's port unless it names another.
fn address(host: &str) -> Result<Url> {
    let host = host.trim().trim_end_matches('/');
    let whole = match host.split_once("://") {
        Some(_) => host.into(),
        None if host.parse::<Ipv6Addr>().is_ok() => format!("http://[{host}]:{DEFAULT_PORT}"),
        None => {
            let (name, path) = host.split_at(host.find('/').unwrap_or(host.len()));
            let has_port = name.contains(':') && !name.ends_with(']');
            if has_port { format!("http://{host}") } else { format!("http://{name}:{DEFAULT_PORT}{path}") }
        }
    };
    // The address is not quoted, since it may hold a key.
    match Url::parse(&whole).ok().filter(|url| matches!(url.scheme(), "http" | "https")) {
        None => Err(Error::request("--host is not an address such as render1 or http://render1:7680. Correct it")),
        Some(url) if !url.username().is_empty() || url.password().is_some() => {
            Err(Error::request("--host holds a user or a password. Give the key with --api-key"))
        }
        Some(url) => Ok(url),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_with_no_scheme_is_on_molds_port() {
        for (given, expected) in [
            ("render1", "http://render1:7680/"),
            ("render1:80", "http://render1/"),
            (" 10.0.0.2:8000/ ", "http://10.0.0.2:8000/"),
            ("::1", "http://[::1]:7680/"),
            ("[::1]", "http://[::1]:7680/"),
            ("render1/flux", "http://render1:7680/flux"),
            ("HTTPS://render.example/flux/", "https://render.example/flux"),
        ] {
            assert_eq!(address(given).unwrap().as_str(), expected);
        }
    }
}
