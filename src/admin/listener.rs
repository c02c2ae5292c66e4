//! Serves the admin port's connections and bounds them, which `axum::serve` does not.
//!
//! A new connection displaces the oldest, so idle connections can neither use up descriptors nor keep a probe out.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::{GracefulShutdown, Watcher};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::table::Running;

/// A browser opens six, and a scraper one.
const MAX_CONNECTIONS: usize = 64;

/// The other end of a request's connection.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

/// Once this is dropped, each connection finishes its request and closes.
pub async fn serve(mut listener: TcpListener, routes: Router, running: &Running) {
    let shutdown = GracefulShutdown::new();
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        // This waits out an error, such as a lack of descriptors.
        let (socket, peer) = Listener::accept(&mut listener).await;
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        // A page leaves in pieces, and the last must not wait for an acknowledgement.
        let _ = socket.set_nodelay(true);
        let client =
            Client { peer: Peer(peer.ip().to_canonical()), routes: routes.clone(), shutdown: shutdown.watcher() };
        open.push_back(tokio::spawn(client.serve(socket, running.admin_tls())));
    }
}

struct Client {
    peer: Peer,
    routes: Router,
    shutdown: Watcher,
}

impl Client {
    async fn serve(self, socket: TcpStream, tls: Option<Arc<rustls::ServerConfig>>) {
        let Some(tls) = tls else { return self.serve_http(socket).await };
        if let Ok(stream) = TlsAcceptor::from(tls).accept(socket).await {
            self.serve_http(stream).await;
        }
    }

    async fn serve_http(self, stream: impl AsyncRead + AsyncWrite + Unpin + 'static) {
        let Self { peer, routes, shutdown } = self;
        let routes = TowerToHyperService::new(routes);
        let first_request = Notify::new();
        let service = service_fn(|mut request| {
            first_request.notify_one();
            request.extensions_mut().insert(peer);
            routes.call(request)
        });
        let mut connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
        // A shutdown closes a connection at once if its first request has yet to come.
        tokio::select! {
            _ = &mut connection => return,
            () = first_request.notified() => {}
        }
        let _ = shutdown.watch(connection).await;
    }
}
