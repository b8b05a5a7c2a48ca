//! Web addresses: where a redirect leads, and whether that is still the same origin.

use std::fmt;

use ureq::http::Uri;

/// An absolute HTTP or HTTPS address. It has no `Display`, because its query may be a signature.
#[derive(Clone)]
pub struct Address(Uri);

/// What a token is entrusted to.
#[derive(PartialEq, Eq)]
pub struct Origin {
    pub secure: bool,
    pub host: String,
    pub port: u16,
}

impl Address {
    pub fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.replace(' ', "%20").parse().ok()?;
        let authority = uri.authority()?;
        // A port that is not a number would otherwise pass for the default.
        let has_valid_port = authority.port().is_some() || authority.as_str().ends_with(authority.host());
        let is_web = matches!(uri.scheme_str(), Some("http" | "https"));
        (is_web && has_valid_port && !authority.host().is_empty()).then_some(Self(uri))
    }

    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn origin(&self) -> Origin {
        let secure = self.0.scheme_str() == Some("https");
        let port = self.0.port_u16().unwrap_or(if secure { 443 } else { 80 });
        Origin { secure, host: self.0.host().unwrap_or_default().to_ascii_lowercase(), port }
    }

    /// Where a `Location` header in the answer to this address leads, as in RFC 3986.
    pub fn join(&self, location: &str) -> Option<Self> {
        let (scheme, authority, base) = (self.0.scheme_str()?, self.0.authority()?, self.0.path());
        let (path, query) = location.split_at(location.find(['?', '#']).unwrap_or(location.len()));
        let path = match path {
            _ if path.starts_with("//") => return Self::parse(&format!("{scheme}:{location}")),
            _ if path.split('/').next()?.contains(':') => return Self::parse(location),
            _ if path.starts_with('/') => path.to_owned(),
            "" => base.to_owned(),
            _ => format!("{}/{path}", base.rsplit_once('/')?.0),
        };
        let mut segments = Vec::new();
        for segment in path.split('/').skip(1) {
            match segment {
                "." => {}
                ".." => drop(segments.pop()),
                _ => segments.push(segment),
            }
        }
        Self::parse(&format!("{scheme}://{authority}/{}{query}", segments.join("/")))
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, usual_port) = if self.secure { ("https", 443) } else { ("http", 80) };
        write!(f, "{scheme}://{}", self.host)?;
        if self.port == usual_port { Ok(()) } else { write!(f, ":{}", self.port) }
    }
}

/// A path as it is spelt in an address.
pub fn escape(path: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte);
    path.bytes().map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_resolve_as_in_the_examples_of_rfc_3986() {
        let base = Address::parse("http://a/b/c/d;p?q").unwrap();
        for (reference, target) in [
            ("g", "http://a/b/c/g"),
            ("./g", "http://a/b/c/g"),
            ("/g", "http://a/g"),
            ("//g", "http://g/"),
            ("?y", "http://a/b/c/d;p?y"),
            ("g?y/../x", "http://a/b/c/g?y/../x"),
            ("../../../g", "http://a/g"),
            ("https://e/f?g=h:i", "https://e/f?g=h:i"),
        ] {
            assert_eq!(base.join(reference).unwrap().uri().to_string(), target);
        }
        assert!(base.join("ftp://a/b").is_none() && base.join("g:h").is_none());
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let origin = |text| Address::parse(text).unwrap().origin();
        let hub = origin("https://hub.example");
        assert!(hub == origin("https://HUB.example:443/file"));
        for other in
            ["http://hub.example:443", "https://hub.example:8443", "https://cdn.hub.example", "https://hub.example@cdn"]
        {
            assert!(hub != origin(other), "{other}");
        }
        assert!(Address::parse("https://hub.example:99999").is_none());
    }

    #[test]
    fn a_name_is_escaped_but_for_its_slashes() {
        assert_eq!(escape("a b/c#1+é.gguf"), "a%20b/c%231%2B%C3%A9.gguf");
    }
}
