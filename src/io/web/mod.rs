//! What every HTTP client of ours shares: its certificates, its proxy, and the words for a failure. It holds no secret.

pub mod proxy;

use std::sync::Arc;

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, TlsConfig};
use ureq::typestate::AgentScope;

/// Returns the settings of an agent that follows no redirect, so that its caller decides where a credential goes.
pub fn config() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
        .tls_config(tls())
}

pub fn describe(error: ureq::Error) -> String {
    match error {
        ureq::Error::Timeout(_) => "it timed out".into(),
        ureq::Error::Io(error) => error.to_string(),
        error => error.to_string(),
    }
}

/// Trusts the system's roots, which may hold a private authority, and Mozilla's, for a container that has none.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider takes minutes to build")]
fn tls() -> TlsConfig {
    let system = rustls_native_certs::load_native_certs();
    for error in &system.errors {
        log::warn!("some certificates cannot be read: {error}");
    }
    let roots = system.certs.iter().chain(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
    TlsConfig::builder()
        .root_certs(roots.map(|root| Certificate::from_der(root).to_owned()).into())
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build()
}
