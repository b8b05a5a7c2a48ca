//! The settings of prompt expansion.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

/// The OpenAI-compatible chat endpoint that rewrites the prompts of requests that have `expand`.
///
/// The standard proxy variables apply, unless the endpoint is on loopback. So do `SSL_CERT_FILE` and `SSL_CERT_DIR`.
#[derive(Clone)]
#[non_exhaustive]
pub struct ExpandOptions {
    /// The endpoint, such as `http://localhost:8080/v1`. There is no default, and without one nothing is sent.
    pub url: Option<String>,
    /// The language model to ask for. An endpoint that serves only one may need no name.
    pub model: Option<String>,
    /// A bearer token. It is sent to the endpoint and nowhere else.
    pub key: Option<String>,
    /// A file that replaces every model's system prompt: plain text, or a JSON object with the entries `t2i`, `i2i`,
    /// `t2i_bbox` and `i2i_bbox`.
    pub system: Option<PathBuf>,
    /// How long the endpoint may take over a whole answer. The default is 180 seconds.
    pub timeout: Duration,
}

impl Default for ExpandOptions {
    fn default() -> Self {
        Self { url: None, model: None, key: None, system: None, timeout: Duration::from_secs(180) }
    }
}

/// Leaves out the key, and all of the address but its origin, since some services put a key in the rest.
impl fmt::Debug for ExpandOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = |url| url::Url::parse(url).map_or("(not valid)".into(), |url| url.origin().ascii_serialization());
        f.debug_struct("ExpandOptions")
            .field("url", &self.url.as_deref().map(origin))
            .field("model", &self.model)
            .field("key", &self.key.as_ref().map(|_| "(hidden)"))
            .field("system", &self.system)
            .field("timeout", &self.timeout)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_holds_no_secret() {
        let (url, key) = (Some("https://me:secret@chat.example/secret?key=secret".into()), Some("secret".into()));
        let shown = format!("{:?}", ExpandOptions { url, key, ..Default::default() });
        assert!(shown.contains("chat.example") && !shown.contains("secret"), "{shown}");
    }
}
