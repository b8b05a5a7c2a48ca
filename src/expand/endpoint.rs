//! One chat completion over HTTP. This is the only code that uses the key, and it follows no redirect.

use std::io::Read;
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::Agent;
use ureq::http::{HeaderValue, Request, StatusCode};
use url::Url;

use super::answer::{Fault, explanation};
use crate::base::message::{Audience, Message, Setting, Spell};
use crate::io::web::{describe, proxy};
use crate::{Error, ErrorKind, ExpandOptions, Result};

/// This is room for the longest prompt with every byte escaped, and for thinking beside it.
const MAX_REPLY_BYTES: u64 = 1 << 20;
const MAX_DETAIL_CHARACTERS: usize = 300;
/// A longer timeout is as good as none, and could overflow a clock.
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// The settings that only improve an answer. OpenAI refuses the first, and its reasoning models the others.
const OPTIONAL: [&str; 3] = ["chat_template_kwargs", "presence_penalty", "temperature"];

pub struct Endpoint<'a> {
    options: &'a ExpandOptions,
    address: Url,
    key: Option<&'a str>,
}

impl<'a> Endpoint<'a> {
    pub fn new(options: &'a ExpandOptions) -> Result<Self> {
        let address = completions(options.url.as_deref().ok_or_else(unnamed)?)?;
        let key = options.key.as_deref().map(str::trim).filter(|key| !key.is_empty());
        if key.is_some_and(|key| !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::request("--expand-key holds a space or another character that no key has. Correct it"));
        }
        Ok(Self { options, address, key })
    }

    /// Returns the body of a successful reply. A setting that the endpoint refuses by name is left out of another try.
    pub fn complete(&self, agent: &Agent, mut chat: Value) -> Result<Vec<u8>> {
        if let Some(model) = &self.options.model {
            chat["model"] = model.as_str().into();
        }
        let deadline = Instant::now() + self.options.timeout.min(MAX_TIMEOUT);
        loop {
            let (status, body) = self.post(agent, &chat, deadline)?;
            if status.is_success() {
                return Ok(body);
            }
            let detail = explanation(&body);
            if !(matches!(status.as_u16(), 400 | 422) && relax(&mut chat, detail.as_deref().unwrap_or_default())) {
                return Err(self.failure(Fault { cause: format!("answers {status}"), detail, fix: fix_for(status) }));
            }
        }
    }

    fn post(&self, agent: &Agent, chat: &Value, deadline: Instant) -> Result<(StatusCode, Vec<u8>)> {
        let mut request = Request::post(&self.address[..url::Position::AfterQuery]);
        if let Some(key) = self.key {
            let mut value = HeaderValue::try_from(format!("Bearer {key}")).expect("`new` checked the key");
            value.set_sensitive(true);
            request = request.header("authorization", value);
        }
        let proxy = proxy::unless_loopback(&self.address)?;
        let exchange = || {
            let request = request.header("content-type", "application/json").body(chat.to_string())?;
            let left = Some(deadline.saturating_duration_since(Instant::now()));
            let response = agent.run(agent.configure_request(request).proxy(proxy).timeout_global(left).build())?;
            let (status, mut body) = (response.status(), Vec::new());
            response.into_body().into_reader().take(MAX_REPLY_BYTES + 1).read_to_end(&mut body)?;
            Ok((status, body))
        };
        match exchange() {
            Ok((status, body)) if status.is_success() && body.len() as u64 > MAX_REPLY_BYTES => {
                Err(self.failure(Fault::oversized()))
            }
            Ok(reply) => Ok(reply),
            Err(error) if matches!(error, ureq::Error::Timeout(_)) || Instant::now() >= deadline => {
                let cause = format!("timed out after {} s", self.options.timeout.as_secs_f64());
                let fault = Fault::new(cause, "Raise --expand-timeout, or use a faster model");
                Err(self.error(ErrorKind::ExpansionTimeout, fault))
            }
            Err(error) => {
                let fix = "Check that it is running, and check --expand-url, any proxy variables and SSL_CERT_FILE";
                let cause = "cannot be reached, or broke off".into();
                Err(self.failure(Fault { cause, detail: Some(describe(error)), fix }))
            }
        }
    }

    pub fn failure(&self, fault: Fault) -> Error {
        self.error(ErrorKind::Expansion, fault)
    }

    /// Shows only the origin of the address, since the rest may hold a key. A server's client is not shown even that.
    fn error(&self, kind: ErrorKind, Fault { cause, detail, fix }: Fault) -> Error {
        let secrets = self.key.into_iter().chain(self.address.query()).filter(|secret| !secret.is_empty());
        let hidden = detail.map(|detail| secrets.fold(detail, |detail, secret| detail.replace(secret, "(hidden)")));
        let quoted = |text: String| format!(": {:?}", String::from_iter(text.chars().take(MAX_DETAIL_CHARACTERS)));
        let (origin, detail) = (self.address.origin().ascii_serialization(), hidden.map(quoted).unwrap_or_default());
        let message = Message::new(|audience| match audience {
            Audience::Client => {
                format!("cannot expand the prompt: the server's endpoint {cause}. Try again, or send expand: false")
            }
            Audience::RemoteCommand => {
                format!("cannot expand the prompt: the server's endpoint {cause}. Try again, or pass --no-expand")
            }
            Audience::Command | Audience::JobFile => {
                format!("cannot expand the prompt: {origin} {cause}{detail}. {fix}")
            }
        });
        Error::new(kind, message)
    }
}

fn unnamed() -> Error {
    Error::request(Message::new(|audience| {
        let fix = match audience {
            Audience::Command => "Name one with --expand-url, as in http://localhost:8080/v1, or pass --no-expand",
            Audience::JobFile => "Name one with --expand-url, as in http://localhost:8080/v1",
            Audience::Client => "Send the final prompt, or have the server started with --expand-url",
            Audience::RemoteCommand => "Have the server started with --expand-url, or pass --no-expand",
        };
        format!(
            "{} needs an OpenAI-compatible chat endpoint, and none is named. {fix}",
            Setting::EXPAND.spell(audience)
        )
    }))
}

/// Completes an address. mold's have no version, those for OpenAI's clients have one, and some people give it whole.
fn completions(url: &str) -> Result<Url> {
    // The address is not quoted, since it may hold a key.
    let Some(mut address) = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https")) else {
        return Err(Error::request("--expand-url is not an address such as http://localhost:8080/v1. Correct it"));
    };
    if !address.username().is_empty() || address.password().is_some() {
        return Err(Error::request("--expand-url holds a user or a password. Give the key with --expand-key"));
    }
    let path = address.path().trim_end_matches('/');
    let is_version = |part: &str| part.strip_prefix('v').is_some_and(|rest| rest.starts_with(char::is_numeric));
    let rest = match path.split('/').any(is_version) {
        _ if path.ends_with("/chat/completions") => "",
        true => "/chat/completions",
        false => "/v1/chat/completions",
    };
    address.set_path(&format!("{path}{rest}"));
    Ok(address)
}

/// Takes out of a chat what a refusal names, and returns whether there was any.
fn relax(chat: &mut Value, refusal: &str) -> bool {
    let Some(chat) = chat.as_object_mut() else { return false };
    let removed = OPTIONAL.into_iter().filter(|name| refusal.contains(name) && chat.remove(*name).is_some()).count();
    let renamed = refusal.contains("max_completion_tokens").then(|| chat.remove("max_tokens")).flatten();
    renamed.map(|limit| chat.insert("max_completion_tokens".into(), limit)).is_some() || removed > 0
}

fn fix_for(status: StatusCode) -> &'static str {
    match status.as_u16() {
        300..=399 => "No redirect is followed, so give the final address in --expand-url",
        401 | 403 => "Check --expand-key",
        404 | 405 => "Check --expand-url and --expand-model",
        408 | 429 | 502.. => "Try again later",
        _ => "Check --expand-model, the length of its context, and for an edit that it reads pictures",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_completed_however_much_of_it_is_given() {
        for (given, expected) in [
            ("http://chat.example:11434", "http://chat.example:11434/v1/chat/completions"),
            ("https://chat.example/api/", "https://chat.example/api/v1/chat/completions"),
            ("https://chat.example/v1/", "https://chat.example/v1/chat/completions"),
            ("https://chat.example/v1beta/openai", "https://chat.example/v1beta/openai/chat/completions"),
            ("https://chat.example/a/chat/completions?version=2", "https://chat.example/a/chat/completions?version=2"),
        ] {
            assert_eq!(completions(given).unwrap().as_str(), expected);
        }
    }
}
