//! One core's connections to one target.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::failure::{Cause, Failure};
use super::target::{Sender, Target};

/// vLLM closes a connection after five idle seconds. A request that met that close would fail.
const MAX_IDLE: Duration = Duration::from_secs(4);

pub struct Pool {
    pub target: Target,
    /// Oldest first. A connection opens only when none is idle, so requests in flight bound this.
    idle: RefCell<VecDeque<(Sender, Instant)>>,
}

impl Pool {
    pub fn new(target: Target) -> Self {
        Self { target, idle: RefCell::default() }
    }

    pub async fn take(&self) -> Result<Sender, Failure> {
        while let Some(mut sender) = self.newest_idle() {
            if sender.ready().await.is_ok() {
                return Ok(sender);
            }
        }
        // Boxed, or each request's task would carry the room for a TLS handshake.
        Box::pin(self.target.connect()).await.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL) => Cause::NoConnection.because(&error),
            _ => Cause::Connect.because(&error),
        })
    }

    pub fn put_back(&self, sender: Sender) {
        self.idle.borrow_mut().push_back((sender, Instant::now()));
    }

    fn newest_idle(&self) -> Option<Sender> {
        let mut idle = self.idle.borrow_mut();
        while idle.pop_front_if(|(_, since)| since.elapsed() > MAX_IDLE).is_some() {}
        idle.pop_back().map(|(sender, _)| sender)
    }
}
