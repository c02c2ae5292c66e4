//! Serves the admin port's connections and bounds them, which `axum::serve` does not.
//!
//! A new connection displaces the oldest, so idle connections can neither use up descriptors nor keep a probe out.

use std::collections::VecDeque;

use axum::Router;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// A browser opens six, and a scraper one.
const MAX_CONNECTIONS: usize = 64;

/// Once this is dropped, each connection finishes its request and closes.
pub async fn serve(mut listener: TcpListener, routes: Router) {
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
        let service = TowerToHyperService::new(routes.clone());
        let connection = http1::Builder::new().serve_connection(TokioIo::new(socket), service);
        open.push_back(tokio::spawn(shutdown.watch(connection)));
    }
}
