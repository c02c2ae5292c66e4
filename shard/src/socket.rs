//! A connection's two directions, with the buffering that parsers need.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::{SockRef, TcpKeepalive};

use crate::runtime::{self, Reader, Writer};
use crate::settings::ShardSettings;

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
    let input = Input { reader, buffer: Vec::new(), consumed: 0, buffer_bytes, reads_without_waiting: 0 };
    Ok((input, Output { writer, pending: Vec::new() }))
}

/// Received bytes. Reads may be abandoned and resumed without losing any.
pub struct Input {
    reader: Reader,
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
    /// The kernel borrows the buffer, so `received` is empty until this completes.
    pub async fn fill(&mut self, expected: usize) -> io::Result<usize> {
        if self.reads_without_waiting >= MAX_READS_WITHOUT_WAITING {
            self.reads_without_waiting = 0;
            runtime::sleep(Duration::from_millis(1)).await;
        }
        if self.reader.is_idle() {
            self.lend_buffer(expected);
        }
        poll_fn(|context| self.poll_read(context)).await
    }

    /// Reads more in the background, leaving `received` readable meanwhile.
    pub fn poll_read_ahead(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        match (self.reader.is_idle(), self.received().is_empty()) {
            (true, true) => self.lend_buffer(0),
            (true, false) => self.reader.start(Vec::with_capacity(self.buffer_bytes)),
            (false, _) => {}
        }
        self.poll_read(context)
    }

    fn lend_buffer(&mut self, expected: usize) {
        self.compact();
        let mut buffer = std::mem::take(&mut self.buffer);
        let room = expected.max(self.buffer_bytes);
        if buffer.is_empty() && buffer.capacity() > 2 * room {
            buffer = Vec::new();
        }
        buffer.reserve(room);
        self.reader.start(buffer);
    }

    fn poll_read(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        let streak = std::mem::take(&mut self.reads_without_waiting);
        let (result, bytes) = ready!(self.reader.poll_finish(context));
        self.reads_without_waiting = streak + 1;
        if self.received().is_empty() {
            (self.buffer, self.consumed) = (bytes, 0);
        } else {
            self.compact();
            self.buffer.extend_from_slice(&bytes);
        }
        Poll::Ready(result)
    }

    fn compact(&mut self) {
        self.buffer.drain(..std::mem::take(&mut self.consumed));
    }
}

pub struct Output {
    writer: Writer,
    /// What the next flush sends.
    pub pending: Vec<u8>,
}

impl Output {
    /// If this future is dropped, the connection must close.
    pub async fn flush(&mut self) -> io::Result<()> {
        let (result, mut buffer) = self.writer.write_all(std::mem::take(&mut self.pending)).await;
        if buffer.capacity() <= MAX_KEPT_WRITE_BYTES {
            buffer.clear();
            self.pending = buffer;
        }
        result
    }

    pub fn shut_down(&self) -> io::Result<()> {
        SockRef::from(&self.writer.descriptor()).shutdown(std::net::Shutdown::Write)
    }

    /// Whether the peer has closed, even if its last bytes are still unread.
    pub fn has_peer_closed(&self) -> bool {
        let mut watched = [PollFd::from_borrowed_fd(self.writer.descriptor(), PollFlags::RDHUP)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}
