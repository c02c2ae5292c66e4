//! Bounds the admin port's connections, which axum does not.
//!
//! A new connection displaces the oldest, so idle connections can neither use up descriptors nor keep a probe out.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;

use axum::serve::Listener;
use tokio::io::{DuplexStream, copy_bidirectional, duplex};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

/// A browser opens six, and a scraper one.
const MAX_CONNECTIONS: usize = 64;
const BUFFER_BYTES: usize = 16 << 10;

pub struct Bounded {
    listener: TcpListener,
    /// Oldest first. Each task owns a socket, and relays it to axum. The tasks outlive the listener.
    open: VecDeque<JoinHandle<()>>,
}

impl Bounded {
    pub fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener: TcpListener::from_std(listener)?, open: VecDeque::new() })
    }
}

impl Listener for Bounded {
    type Io = DuplexStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (DuplexStream, SocketAddr) {
        let (mut socket, address) = Listener::accept(&mut self.listener).await;
        self.open.retain(|relay| !relay.is_finished());
        if self.open.len() == MAX_CONNECTIONS
            && let Some(oldest) = self.open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        // A page leaves in pieces, and the last must not wait for an acknowledgement.
        let _ = socket.set_nodelay(true);
        let (near, mut far) = duplex(BUFFER_BYTES);
        self.open.push_back(tokio::spawn(async move {
            let _ = copy_bidirectional(&mut socket, &mut far).await;
        }));
        (near, address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
