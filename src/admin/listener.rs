//! Serves the admin port's connections and bounds them, which `axum::serve` does not.
//!
//! A new connection displaces the oldest, so idle connections can neither use up descriptors nor keep a probe out.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::table::Running;

/// A browser opens six, and a scraper one.
const MAX_CONNECTIONS: usize = 64;

/// Once this is dropped, each connection finishes its request and closes.
pub async fn serve(mut listener: TcpListener, routes: Router, running: &Running) {
    let shutdown = GracefulShutdown::new();
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        // This waits out an error, such as a lack of descriptors.
        let (socket, _) = Listener::accept(&mut listener).await;
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        // A page leaves in pieces, and the last must not wait for an acknowledgement.
        let _ = socket.set_nodelay(true);
        let connection = serve_connection(socket, running.admin_tls(), routes.clone(), shutdown.watcher());
        open.push_back(tokio::spawn(connection));
    }
}

async fn serve_connection(
    socket: TcpStream,
    tls: Option<Arc<rustls::ServerConfig>>,
    routes: Router,
    shutdown: Watcher,
) {
    let Some(tls) = tls else { return serve_http(socket, routes, shutdown).await };
    if let Ok(stream) = TlsAcceptor::from(tls).accept(socket).await {
        serve_http(stream, routes, shutdown).await;
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, routes: Router, shutdown: Watcher) {
    let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    let _ = shutdown.watch(connection).await;
}
