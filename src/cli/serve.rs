//! `fluxcore serve`.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use super::host_args::ServeArgs;
use super::{console, process, server_flags};
use crate::pool::Pool;
use crate::serve::{self, AccessPolicy, Keys, ModelRegistry, Server};
use crate::{Error, Result};

pub fn serve(args: ServeArgs, matches: &clap::ArgMatches) -> Result<()> {
    let address = SocketAddr::new(args.bind, args.port);
    let keys = args.api_key.as_deref().map(Keys::parse).transpose()?;
    if keys.is_none() && !args.bind.to_canonical().is_loopback() {
        let cause = format!("--bind {} lets other hosts in, and there is no API key", args.bind);
        return Err(Error::request(cause).and("Pass --api-key, or leave out --bind to listen on loopback"));
    }
    let access = AccessPolicy::new(keys, args.cors_origin.as_deref(), args.rate_limit)?;
    let host = args.host.resolve()?;
    let devices = host.devices()?;
    let registry = ModelRegistry::new(host.engine, host.defaults)?;

    if let (true, (name, false, _)) = (args.preload, registry.default_model()) {
        let cause = format!("--preload: the default model, {name}, is not installed");
        return Err(Error::request(cause).and(format_args!("Run `fluxcore pull {name}`, or name another with --model")));
    }

    // The port is bound before the devices, which may take minutes to open.
    let failed = |error| Error::io(format_args!("cannot listen on {address}: {error}. Change --port or --bind"));
    let listener = TcpListener::bind(address).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let pool = Pool::open(&registry.engine, &devices, args.queue_size.into())?;
    for status in pool.statuses() {
        log::info!("{}{}", status.gpu.map(|ordinal| format!("GPU {ordinal}: ")).unwrap_or_default(), status.name);
    }
    let flags = server_flags::of_server(matches, &Vec::from_iter(pool.statuses().iter().map(|status| status.gpu)));
    let server = Server::new(registry, pool, access, Duration::from_secs(args.client_timeout));
    let server = server.with_flags(flags).with_preload(args.preload);
    let ready = || console::print(&format!("listening on http://{address}"));
    console::without_waiting(|| serve::run(server, listener, process::hears_hang_up(), ready))
}
