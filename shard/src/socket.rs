//! A connection's two directions, with the buffering that parsers need. TLS ends here.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};

use crate::runtime::{self, Reader, Writer};
use crate::settings::ShardSettings;
use crate::tls::Session;

/// On epoll, a fast peer's reads never wait. After this many the connection lets others run.
const MAX_READS_WITHOUT_WAITING: u32 = 16;
/// A write buffer that grew past this is not kept.
const MAX_KEPT_WRITE_BYTES: usize = 4096;

pub fn open(
    (reader, writer): (Reader, Writer),
    buffer_bytes: usize,
    settings: &ShardSettings,
) -> io::Result<(Input, Output)> {
    let descriptor = writer.descriptor();
    let socket = SockRef::from(&descriptor);
    socket.set_tcp_nodelay(settings.tcp_nodelay)?;
    settings.tcp_keepalive.map(|time| socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(time))).transpose()?;
    settings.socket_receive_buffer.map(|bytes| socket.set_recv_buffer_size(bytes)).transpose()?;
    settings.socket_send_buffer.map(|bytes| socket.set_send_buffer_size(bytes)).transpose()?;
    let input = Input {
        reader,
        tls: None,
        has_ended: false,
        buffer: Vec::new(),
        consumed: 0,
        buffer_bytes,
        reads_without_waiting: 0,
    };
    Ok((input, Output { writer, tls: None, pending: Vec::new() }))
}

/// Shakes hands, after which both directions are encrypted.
pub async fn secure(input: &mut Input, output: &mut Output, session: Session) -> io::Result<()> {
    (input.tls, output.tls) = (Some(session.clone()), Some(session.clone()));
    let mut result = Ok(());
    loop {
        // After a failure this sends the alert that tells the peer why.
        output.flush().await?;
        if result.is_err() || !session.is_handshaking() {
            return result;
        }
        input.start_read(0, false);
        result = poll_fn(|context| input.poll_finish_read(context)).await.map(drop);
        if input.has_ended && session.is_handshaking() {
            return Err(io::Error::other("the peer closed during the TLS handshake"));
        }
    }
}

/// Received bytes. Reads may be abandoned and resumed without losing any.
pub struct Input {
    reader: Reader,
    tls: Option<Session>,
    has_ended: bool,
    buffer: Vec<u8>,
    consumed: usize,
    buffer_bytes: usize,
    reads_without_waiting: u32,
}

impl Input {
    pub fn received(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }

    /// Hands over the first `length` received bytes, copying only what follows them.
    pub fn take(&mut self, length: usize) -> Vec<u8> {
        self.compact();
        let surplus = self.buffer.split_off(length);
        std::mem::replace(&mut self.buffer, surplus)
    }

    /// Reads more, with room for `expected` bytes, and returns how many came: 0 at the end.
    /// The kernel may borrow the buffer, so `received` means nothing until this completes.
    pub async fn fill(&mut self, expected: usize) -> io::Result<usize> {
        if self.reads_without_waiting >= MAX_READS_WITHOUT_WAITING {
            self.reads_without_waiting = 0;
            Box::pin(runtime::sleep(Duration::from_millis(1))).await;
        }
        poll_fn(|context| self.poll_read(expected, true, context)).await
    }

    /// Reads more in the background, leaving `received` readable meanwhile.
    pub fn poll_read_ahead(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        self.poll_read(0, self.received().is_empty(), context)
    }

    fn poll_read(&mut self, expected: usize, may_lend: bool, context: &mut Context) -> Poll<io::Result<usize>> {
        // Only part of a TLS record makes this go round again.
        while !self.has_ended {
            if self.reader.is_idle() {
                self.start_read(expected, may_lend);
            }
            if let added @ 1.. = ready!(self.poll_finish_read(context))? {
                return Poll::Ready(Ok(added));
            }
        }
        Poll::Ready(Ok(0))
    }

    /// Where it can, this lends the kernel our own buffer, so that nothing is copied.
    fn start_read(&mut self, expected: usize, may_lend: bool) {
        self.compact();
        let room = expected.max(self.buffer_bytes);
        if self.buffer.is_empty() && self.buffer.capacity() > 2 * room {
            self.buffer = Vec::new();
        }
        let mut buffer = if may_lend && self.tls.is_none() { std::mem::take(&mut self.buffer) } else { Vec::new() };
        buffer.reserve(room);
        self.reader.start(buffer);
    }

    fn poll_finish_read(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        let streak = std::mem::take(&mut self.reads_without_waiting);
        let (result, bytes) = ready!(self.reader.poll_finish(context));
        self.reads_without_waiting = streak + 1;
        let mut added = result?;
        self.has_ended = added == 0;
        self.compact();
        match &self.tls {
            Some(session) => {
                let before = self.buffer.len();
                self.has_ended |= session.decrypt(&bytes, &mut self.buffer)?;
                added = self.buffer.len() - before;
            }
            None if self.buffer.is_empty() => self.buffer = bytes,
            None => self.buffer.extend_from_slice(&bytes),
        }
        Poll::Ready(Ok(added))
    }

    fn compact(&mut self) {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
    }
}

pub struct Output {
    writer: Writer,
    tls: Option<Session>,
    /// What the next flush sends.
    pub pending: Vec<u8>,
}

impl Output {
    /// If this future is dropped, the connection must close.
    pub async fn flush(&mut self) -> io::Result<()> {
        if let Some(session) = &self.tls {
            session.encrypt(&mut self.pending)?;
        }
        let (result, mut buffer) = self.writer.write_all(std::mem::take(&mut self.pending)).await;
        if buffer.capacity() <= MAX_KEPT_WRITE_BYTES {
            buffer.clear();
            self.pending = buffer;
        }
        result
    }

    pub async fn shut_down(&mut self) -> io::Result<()> {
        if let Some(session) = &self.tls {
            session.close();
            self.flush().await?;
        }
        SockRef::from(&self.writer.descriptor()).shutdown(std::net::Shutdown::Write)
    }

    /// Lets one ACK cover several packets, until the peer next pauses for 40 ms. Otherwise the kernel
    /// answers a one-way stream of small packets with one for each, as we read them.
    pub fn delay_acks(&self) {
        let _ = SockRef::from(&self.writer.descriptor()).set_tcp_quickack(false);
    }

    /// Whether the peer has closed, even if its last bytes are still unread.
    pub fn has_peer_closed(&self) -> bool {
        let mut watched = [PollFd::from_borrowed_fd(self.writer.descriptor(), PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}
