//! Which proxy carries a request. The variables mean what they do to Hugging Face's own client, except that a proxy
//! for one scheme serves both if it is the only one.
//!
//! ureq would read them otherwise: one proxy for both schemes, `ALL_PROXY` first, and no subdomains in `NO_PROXY`.

use std::net::IpAddr;

use ureq::Proxy;
use url::{Host, Url};

use crate::{Error, Result};

/// Returns the proxy for an address, if it has one. `lookup` gives a variable's value.
pub fn choose(url: &Url, lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    // Lower case wins, even when it is empty.
    let variable = |name: &str| {
        let set = |name: String| lookup(&name).map(|value| (name, value));
        set(name.to_lowercase()).or_else(|| set(name.into())).filter(|(_, value)| !value.is_empty())
    };
    let exempt = variable("NO_PROXY").unwrap_or_default().1.to_lowercase();
    if exempt.split(',').any(|entry| covers(entry.trim(), url)) {
        return Ok(None);
    }
    let [own, other] =
        if url.scheme() == "https" { ["HTTPS_PROXY", "HTTP_PROXY"] } else { ["HTTP_PROXY", "HTTPS_PROXY"] };
    let Some((name, value)) = [own, "ALL_PROXY", other].into_iter().find_map(variable) else { return Ok(None) };
    // The value may hold a password, so it is not shown.
    let invalid = |_| Error::request(format_args!("{name} is not an address such as http://proxy:3128. Correct it"));
    Proxy::new(value.trim()).map(Some).map_err(invalid)
}

/// Returns the proxy for a server that may be on this host, which a proxy cannot reach and would see its key for nothing.
pub fn unless_loopback(url: &Url) -> Result<Option<Proxy>> {
    let is_loopback = match url.host() {
        Some(Host::Ipv4(host)) => host.is_loopback(),
        Some(Host::Ipv6(host)) => host.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    if is_loopback { Ok(None) } else { choose(url, |name| std::env::var(name).ok()) }
}

/// Returns whether an entry of `NO_PROXY` exempts an address.
fn covers(entry: &str, url: &Url) -> bool {
    let port = format!(":{}", url.port_or_known_default().unwrap_or(0));
    let entry = entry.strip_suffix(&port).unwrap_or(entry).trim_matches(['[', ']']);
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    if let Some(start) = entry.strip_suffix('*') {
        return host.starts_with(start);
    }
    if let Ok(address) = host.parse() {
        return is_in_network(address, entry).unwrap_or(false);
    }
    match entry.trim_start_matches('*') {
        "" => false,
        parent if parent.starts_with('.') => host.ends_with(parent),
        domain => host.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
    }
}

/// Returns whether an address is in `network`, which is like `10.0.0.0/8` or is one address.
fn is_in_network(address: IpAddr, network: &str) -> Option<bool> {
    let Some((first, length)) = network.split_once('/') else { return Some(network.parse() == Ok(address)) };
    let shared_bits = match (address, first.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= length.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host of the proxy. No connection is made.
    fn chosen(address: &str, variables: &[(&str, &str)]) -> Option<String> {
        let lookup = |name: &str| variables.iter().find(|(known, _)| *known == name).map(|&(_, value)| value.into());
        choose(&Url::parse(address).unwrap(), lookup).unwrap().map(|proxy| proxy.host().into())
    }

    #[test]
    fn a_scheme_takes_its_own_proxy_first_and_the_other_schemes_last() {
        for (address, variables, expected) in [
            ("https://hub.example", &[("ALL_PROXY", "socks5://a"), ("HTTPS_PROXY", "b:3128")][..], Some("b")),
            ("http://hub.example", &[("ALL_PROXY", "socks5://a"), ("HTTPS_PROXY", "b:3128")], Some("a")),
            ("https://hub.example", &[("HTTPS_PROXY", "http://a"), ("https_proxy", "http://b")], Some("b")),
            ("https://hub.example", &[("HTTPS_PROXY", "http://a"), ("https_proxy", "")], None),
            ("https://hub.example", &[("http_proxy", "http://a")], Some("a")),
            ("http://hub.example", &[("https_proxy", "http://a")], Some("a")),
        ] {
            assert_eq!(chosen(address, variables).as_deref(), expected, "{address} {variables:?}");
        }
    }

    #[test]
    fn no_proxy_exempts_what_it_does_in_httpx() {
        for (address, list, is_exempt) in [
            ("https://hub.example", "localhost, HUB.example", true),
            ("https://cdn.hub.example", "hub.example", true),
            ("https://myhub.example", "hub.example", false),
            ("https://cdn.hub.example", ".hub.example", true),
            ("https://cdn.hub.example", "*.hub.example", true),
            ("https://hub.example", ".hub.example,", false),
            ("https://hub.example:8443", "hub.example:8443", true),
            ("https://hub.example", "hub.example:8443", false),
            ("https://hub.example", "other,*", true),
            ("https://192.0.2.7", "192.0.2.7", true),
            ("https://192.0.2.7", "192.0.2.6", false),
            ("https://192.0.2.7", "192.0.2.0/29", true),
            ("https://192.0.2.8", "192.0.2.0/29", false),
            ("https://[::1]", "::1", true),
            ("https://[2001:db8::1]", "2001:db8::/32", true),
        ] {
            let proxy = chosen(address, &[("https_proxy", "http://a"), ("NO_PROXY", list)]);
            assert_eq!(proxy.is_none(), is_exempt, "{address} in {list}");
        }
    }
}
