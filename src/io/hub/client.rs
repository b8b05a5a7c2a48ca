//! One request to the hub, through its redirects. This is the only code that holds the token.

use std::cell::Cell;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::{HeaderValue, Method, Request, Response, StatusCode};
use ureq::{Agent, Body};
use url::Url;

use super::content::header;
use super::failure::{Backoff, FEW_TRIES, Failure, MANY_TRIES};
use super::{Content, HubOptions, RemoteFile, Report};
use crate::io::web::{self, proxy};
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct Client<'a> {
    agent: Agent,
    /// The hub's address, with no slash at its end.
    endpoint: &'a str,
    /// The scheme, host and port that the token is entrusted to.
    origin: String,
    token: Option<&'a str>,
    /// Until the hub has answered once, silence more likely means no network than an outage.
    has_answered: Cell<bool>,
    /// Whether the warning about a rejected token has been logged.
    has_warned: Cell<bool>,
}

/// The last response in a chain of redirects, and what the whole chain said.
pub(super) struct Reply {
    pub response: Response<Body>,
    pub content: Content,
}

impl<'a> Client<'a> {
    pub fn new(options: &'a HubOptions) -> Result<Self> {
        let endpoint = options.endpoint.trim().trim_end_matches('/');
        let address = Url::parse(endpoint).ok().filter(|url| is_web(url) && !endpoint.contains(['?', '#']));
        let Some(address) = address else {
            return Err(Error::request("HF_ENDPOINT is not an address such as https://huggingface.co. Correct it"));
        };
        let token = options.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        if token.is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            let cause = "the Hugging Face token holds a space or another character that no token has";
            return Err(Error::request(cause).and("Correct HF_TOKEN, or run `hf auth login` again"));
        }
        let timeout = Some(options.timeout);
        let config = web::config()
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        let (agent, origin) = (config.build().new_agent(), origin_of(&address));
        Ok(Self { agent, endpoint, origin, token, has_answered: Cell::new(false), has_warned: Cell::new(false) })
    }

    /// Asks whether a file may be downloaded, and what it holds. It fails if nothing could show that a copy is whole.
    pub fn head(&self, file: RemoteFile, report: Report) -> Result<Content> {
        let mut content = self.headers(Method::HEAD, file, report)?;
        let lacks_size = |content: &Content| content.bytes.or(file.bytes).is_none();
        if lacks_size(&content) {
            // Some mirrors give the size only with the body.
            content.fill(&self.headers(Method::GET, file, report)?);
        }
        if lacks_size(&content) && content.hash.is_none() && file.sha256.is_none() {
            let cause = "the server reports no hash or size, and the catalogue has none, so it cannot be checked";
            return Err(Failure::permanent(cause, "Name another hub in HF_ENDPOINT").into_error(file));
        }
        Ok(content)
    }

    /// Returns what the headers of a response say. Its body is not read.
    fn headers(&self, method: Method, file: RemoteFile, report: Report) -> Result<Content> {
        let mut backoff = Backoff::default();
        loop {
            match self.request(method.clone(), file, 0) {
                Ok(reply) => return Ok(reply.content),
                Err(failure) => backoff.pause(file, failure, report)?,
            }
        }
    }

    /// Asks for the file from byte `start` on. The response to a GET is a success or a 416.
    pub(super) fn request(&self, method: Method, file: RemoteFile, start: u64) -> Result<Reply, Failure> {
        let misrouted = |cause: &str| Failure::permanent(cause, "Check HF_ENDPOINT and any proxy variables");
        let [repo, name] = [file.repo, file.name].map(|path| utf8_percent_encode(path, ESCAPED));
        let first = Url::parse(&format!("{}/{repo}/resolve/main/{name}", self.endpoint));
        let mut address = first.map_err(|_| misrouted("its address is not valid"))?;
        let (mut content, is_head) = (Content::default(), method == Method::HEAD);
        for _ in 0..=MAX_REDIRECTS {
            let origin = origin_of(&address);
            let token = self.token.filter(|_| origin == self.origin);
            let mut response = self.send(&method, &address, start, token)?;
            // The hub refuses a token that has expired even for a file that needs none.
            if response.status() == StatusCode::UNAUTHORIZED && token.is_some() {
                let anonymous = self.send(&method, &address, start, None)?;
                if ![401, 403, 404].contains(&anonymous.status().as_u16()) {
                    if !self.has_warned.replace(true) {
                        log::warn!("the Hugging Face token was not accepted, so public files are fetched without it");
                    }
                    response = anonymous;
                }
            }
            content.update(&response, origin == self.origin);
            let status = response.status();

            if status.is_redirection() {
                let next = header(&response, "location").and_then(|location| address.join(location).ok());
                address =
                    next.filter(is_web).ok_or_else(|| misrouted("the server redirects it to no valid address"))?;
                if is_head && content.hash.is_some() && content.bytes.is_some() {
                    return Ok(Reply { response, content });
                }
                if origin.starts_with("https:") && address.scheme() == "http" && content.hash.is_none() {
                    return Err(misrouted("the server redirects it from HTTPS to HTTP, with no hash to check it by"));
                }
                continue;
            }
            let is_html = header(&response, "content-type").is_some_and(|kind| kind.starts_with("text/html"));
            if status.is_success() && is_html && content.hash.is_none() {
                return Err(Failure::web_page());
            }
            // Some mirrors take only GET, and so do addresses that are signed for it.
            let wants_get = matches!(status.as_u16(), 405 | 501)
                || status == 403 && origin != self.origin && header(&response, "x-error-code").is_none();
            if status.is_success() || is_head && wants_get || start > 0 && status == StatusCode::RANGE_NOT_SATISFIABLE {
                return Ok(Reply { response, content });
            }
            return Err(self.refusal(file, &origin, &response));
        }
        Err(misrouted("the server redirects it without end"))
    }

    fn send(&self, method: &Method, address: &Url, start: u64, token: Option<&str>) -> Result<Response<Body>, Failure> {
        let origin = origin_of(address);
        let mut request = Request::builder().method(method).uri(&address[..url::Position::AfterQuery]);
        if start > 0 {
            request = request.header("range", format!("bytes={start}-"));
        }
        if let Some(token) = token {
            let mut value = HeaderValue::try_from(format!("Bearer {token}")).expect("`new` checked the token");
            value.set_sensitive(true);
            request = request.header("authorization", value);
        }
        let proxy = proxy::choose(address, |name| std::env::var(name).ok())?;
        let run = |request| self.agent.run(self.agent.configure_request(request).proxy(proxy).build());
        let response = request.body(()).map_err(ureq::Error::from).and_then(run);
        let tries = if self.has_answered.get() { MANY_TRIES } else { FEW_TRIES };
        response.inspect(|_| self.has_answered.set(true)).map_err(|error| Failure::unreachable(&origin, error, tries))
    }

    fn refusal(&self, file: RemoteFile, origin: &str, response: &Response<Body>) -> Failure {
        let status = response.status();
        let (mut answer, message) = (format!("{origin} answers {status}"), header(response, "x-error-message"));
        if let Some(message) = message {
            let message = self.token.map_or(message.into(), |token| message.replace(token, "(hidden)"));
            answer += &format!(" {:?}", String::from_iter(message.chars().take(300)));
        }
        let (hub, page) = (&self.origin, format!("{}/{}", self.origin, file.repo));
        let log_in = format!("put a read token from {hub}/settings/tokens in HF_TOKEN, or run `hf auth login`");
        let by_path = format!("Look at {page}, and give `fluxcore run` a copy by its path");
        let (gated, accept) = ("the repository is gated", format!("Accept any licence at {page}"));
        let (status, code) = (status.as_u16(), header(response, "x-error-code"));
        let (reason, fix) = match (status, code, self.token) {
            (_, Some("EgressLimitReached"), _) => {
                ("the account's download allowance is spent", "Raise it, or try again when it has renewed".into())
            }
            (408 | 429 | 500.., ..) => return Failure::busy(answer, response),
            // The hub gives this no code.
            _ if message == Some("Access to this resource is disabled.") => ("the repository is disabled", by_path),
            _ if origin != hub => {
                let (tries, fix) = match status == 401 || code == Some("GatedRepo") {
                    true => (1, "A token never follows a redirect, so name that host in HF_ENDPOINT if it is a hub"),
                    // A signature that has expired is renewed by asking the hub again.
                    false => (FEW_TRIES, "Check that this network allows that host, or try again later"),
                };
                return Failure::new(tries, format_args!("{hub} redirects it, and {answer}"), fix);
            }
            (401, _, Some(_)) => ("the token was not accepted", format!("Check that {page} exists, and {log_in}")),
            (_, Some("GatedRepo"), None) => (gated, format!("Accept its licence at {page}, then {log_in}")),
            (_, Some("GatedRepo"), Some(_)) => {
                (gated, format!("Accept its licence at {page}, with the token's account"))
            }
            (401 | 403, _, None) => ("the repository is gated, private or gone", format!("{accept}, then {log_in}")),
            (403, _, Some(_)) => {
                ("the token gives no access", format!("{accept}, and let the token read gated repositories"))
            }
            (404 | 410, ..) => {
                return Failure::permanent(answer, format!("Its publisher may have moved it. {by_path}"));
            }
            _ => return Failure::permanent(answer, "Check HF_ENDPOINT and any proxy variables"),
        };
        Failure::permanent(format_args!("{reason}: {answer}"), fix)
    }
}

fn is_web(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Returns the only part of an address that is ever shown, since its query may be a signature.
fn origin_of(url: &Url) -> String {
    url.origin().ascii_serialization()
}
