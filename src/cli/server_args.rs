//! The flags of the commands that are a server's clients.

use clap::Args;

use super::config;
use crate::Result;
use crate::remote::{Client, DEFAULT_PORT};
use crate::serve::Keys;

#[derive(Args)]
pub struct ServerArgs {
    /// Use the `fluxcore serve` there, as in localhost
    ///
    /// An address with no scheme is HTTP on port 7680. Without one, `run` renders in its own process, and `ps` and
    /// `unload` ask this host's server.
    #[arg(long, value_name = "URL")]
    pub host: Option<String>,

    /// The server's key, or @FILE; of several, the first is sent
    #[arg(long, value_name = "KEY", allow_hyphen_values = true, hide_short_help = true)]
    api_key: Option<String>,
}

impl ServerArgs {
    pub fn client(&self) -> Result<Client> {
        let keys = self.api_key.as_deref().map(Keys::listed).transpose()?.unwrap_or_default();
        let own = format!("localhost:{}", config::get().flag("port").unwrap_or(DEFAULT_PORT.to_string()));
        Client::new(self.host.as_ref().unwrap_or(&own), keys.first().map(String::as_str))
    }
}

#[derive(Args)]
pub struct PsArgs {
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub server: ServerArgs,
}

#[derive(Args)]
pub struct UnloadArgs {
    /// Only this model [default: all]
    pub model: Option<String>,

    /// Only this GPU [default: all]
    #[arg(long, value_name = "N")]
    pub gpu: Option<usize>,

    #[command(flatten)]
    pub server: ServerArgs,
}
