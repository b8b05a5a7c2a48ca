//! Accepts connections until a signal or the loss of a GPU, and then finishes the requests in progress.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Semaphore;
use tokio_io_timeout::TimeoutStream;

use super::Server;
use super::preload::preload;
use crate::{Error, Result};

/// The connections allowed beyond one for each request that can be queued. More wait in the kernel's backlog.
const SPARE_CONNECTIONS: usize = 1024;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// How long what a client still sends is thrown away, after its last answer.
const LINGER: Duration = Duration::from_secs(10);
const LOSS_POLL: Duration = Duration::from_millis(250);

/// Serves until a signal, or fails once a GPU is lost or the model cannot be preloaded. It calls `ready` as soon as
/// requests and signals are handled.
pub fn run(
    server: Server,
    listener: std::net::TcpListener,
    hears_hang_up: bool,
    ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    // The usual soft limit of 1024 files is less than the connections.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).ok();

    let failed = |error: io::Error| Error::io(format_args!("the server cannot start: {error}"));
    let (server, runtime) = (Arc::new(server), tokio::runtime::Builder::new_current_thread().enable_all().build());
    runtime.map_err(failed)?.block_on(async {
        let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)).map_err(failed)?;
        let (mut terminate, connections) = (signal(SignalKind::terminate()).map_err(failed)?, GracefulShutdown::new());
        let mut hang_up = hears_hang_up.then(|| signal(SignalKind::hangup())).transpose().map_err(failed)?;
        let lost = || server.pool.statuses().into_iter().find_map(|status| status.lost);
        let loss = async {
            while lost().is_none() {
                tokio::time::sleep(LOSS_POLL).await;
            }
        };
        ready()?;
        let mut outcome = Ok(());
        tokio::select! {
            () = accept(&server, listener, &connections) => {}
            _ = terminate.recv() => {}
            Some(_) = async { hang_up.as_mut()?.recv().await } => {}
            () = loss => {}
            Err(error) = preload(&server) => outcome = Err(error),
        }
        log::info!("stopping, after the requests in progress");
        tokio::select! {
            () = connections.shutdown() => {}
            _ = terminate.recv() => log::warn!("stopping now: the requests in progress are dropped"),
        }
        lost().map_or(outcome, Err)
    })
}

async fn accept(server: &Arc<Server>, listener: TcpListener, connections: &GracefulShutdown) {
    let (routes, permits) = (server.routes(), Arc::new(Semaphore::new(server.pool.capacity + SPARE_CONNECTIONS)));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(server.client_timeout).max_buf_size(MAX_HEADER_BYTES);
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let watched = |(socket, peer)| Watcher::new(&socket).map(|watcher| (socket, watcher, peer));
        let (socket, mut watcher, peer) = match listener.accept().await.and_then(watched) {
            Ok(accepted) => accepted,
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        socket.set_nodelay(true).ok();
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(server.client_timeout));
        let service = TowerToHyperService::new(tower_layer::Layer::layer(&Extension(peer), routes.clone()));
        let connection = connections.watch(http.serve_connection(TokioIo::new(Box::pin(socket)), service));
        // A client that breaks off is no fault of ours. Its handler is dropped, and with that its render.
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = connection => drop(tokio::time::timeout(LINGER, watcher.discard_input()).await),
                _ = watcher.hang_up() => {}
            }
            drop(permit);
        });
    }
}

/// A second handle on a connection's socket.
struct Watcher(TcpStream);

impl Watcher {
    fn new(socket: &TcpStream) -> io::Result<Self> {
        TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into()).map(Self)
    }

    /// Waits for the client to hang up. hyper misses that behind unparsed bytes, such as a newline after a body.
    async fn hang_up(&self) -> io::Result<()> {
        while !self.0.ready(Interest::READABLE).await?.is_read_closed() {
            // The bytes are hyper's. This only forgets that they came.
            self.0.try_io(Interest::READABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into())).ok();
        }
        Ok(())
    }

    /// Discards what the client still sends. Many send a whole body before they read, and would miss an early refusal.
    async fn discard_input(&mut self) -> io::Result<u64> {
        self.0.shutdown().await?;
        // Registered afresh, since `hang_up` may have forgotten bytes that are still there.
        tokio::io::copy(&mut Self::new(&self.0)?.0, &mut tokio::io::sink()).await
    }
}
