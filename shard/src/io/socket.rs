//! A connection's two directions, with the buffering that parsers need. TLS ends here.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use socket2::{SockRef, TcpKeepalive};

use super::runtime::{self, Reader, Writer};
use super::tls::TlsSession;
use crate::settings::ShardSettings;

/// The most that one read or write moves, which takes the kernel about a tenth of a millisecond.
pub const MAX_TRANSFER_BYTES: usize = 256 * 1024;
/// A fast peer never makes us wait. After this much, the connection lets others run.
const TURN_BYTES: usize = 4 * MAX_TRANSFER_BYTES;
/// Less is copied into the write buffer, and a write buffer that grew past it is not kept.
pub const SMALL_WRITE_BYTES: usize = 4096;
/// Well below the kernel's 1,024.
const MAX_VECTORS: usize = 64;

/// Bytes to send, in order, without copying them together first.
pub type Pieces = VecDeque<Bytes>;

/// Whether this host has run out of descriptors, ports or memory, which is no fault of a peer's.
pub fn is_exhaustion(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL | Errno::NOBUFS | Errno::NOMEM)
    )
}

pub fn open(
    (reader, writer): (Reader, Writer),
    buffer_bytes: usize,
    settings: &ShardSettings,
) -> io::Result<(Input, Output)> {
    let descriptor = writer.descriptor();
    let socket = SockRef::from(&descriptor);
    socket.set_tcp_nodelay(settings.tcp_nodelay)?;
    if let Some(time) = settings.tcp_keepalive {
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(time))?;
    }
    if let Some(bytes) = settings.socket_receive_buffer {
        socket.set_recv_buffer_size(bytes)?;
    }
    if let Some(bytes) = settings.socket_send_buffer {
        socket.set_send_buffer_size(bytes)?;
    }
    Ok(open_untuned((reader, writer), buffer_bytes))
}

/// For a local socket, which has none of TCP's options.
pub fn open_untuned((reader, writer): (Reader, Writer), buffer_bytes: usize) -> (Input, Output) {
    let input = Input {
        reader,
        tls: None,
        has_ended: false,
        buffer: Vec::new(),
        consumed: 0,
        spare: Vec::new(),
        buffer_bytes,
        turn_bytes: 0,
    };
    let output = Output { writer, tls: None, pending: Vec::new() };
    (input, output)
}

/// Shakes hands, after which both directions are encrypted.
pub async fn secure(input: &mut Input, output: &mut Output, session: TlsSession) -> io::Result<()> {
    input.tls = Some(session.clone());
    output.tls = Some(session.clone());
    // A PROXY header may have come with the start of the handshake.
    input.compact();
    let mut failure = session.decrypt(&std::mem::take(&mut input.buffer), &mut input.buffer).err();
    loop {
        // After a failure this sends the alert that tells the peer why.
        output.flush().await?;
        if let Some(error) = failure {
            return Err(error);
        }
        if !session.is_handshaking() {
            return Ok(());
        }
        input.start_read(0, false);
        failure = poll_fn(|context| input.poll_finish_read(context)).await.err();
        if input.has_ended && session.is_handshaking() {
            return Err(io::Error::other("the peer closed during the TLS handshake"));
        }
    }
}

/// Received bytes. Reads may be abandoned and resumed without losing any.
pub struct Input {
    reader: Reader,
    tls: Option<TlsSession>,
    has_ended: bool,
    buffer: Vec<u8>,
    consumed: usize,
    /// What the kernel reads into when it cannot have `buffer`.
    spare: Vec<u8>,
    buffer_bytes: usize,
    /// Read since we last had to wait.
    turn_bytes: usize,
}

impl Input {
    pub fn received(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    pub fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }

    /// Reads more, with room for `expected` bytes, and returns how many came: 0 at the end.
    /// The kernel may borrow the buffer, so `received` means nothing until this completes.
    pub async fn fill(&mut self, expected: usize) -> io::Result<usize> {
        self.end_long_turn().await;
        poll_fn(|context| self.poll_read(expected, true, context)).await
    }

    /// One poll of [`Self::fill`], for a caller that stops once [its turn is over](Self::is_turn_over).
    pub fn poll_fill(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        self.poll_read(0, true, context)
    }

    pub fn is_turn_over(&self) -> bool {
        self.turn_bytes >= TURN_BYTES
    }

    pub fn is_secure(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether the next bytes can go from the kernel straight to where they are wanted.
    pub fn can_read_in_place(&self) -> bool {
        self.tls.is_none() && self.reader.is_idle() && self.received().is_empty()
    }

    /// Appends up to `max_bytes` to `bytes`, within its capacity. If this future is dropped, the connection must close.
    pub async fn read_in_place(&mut self, bytes: &mut Vec<u8>, max_bytes: usize) -> io::Result<usize> {
        self.end_long_turn().await;
        self.reader.start(std::mem::take(bytes), max_bytes.min(MAX_TRANSFER_BYTES));
        let (result, filled) = poll_fn(|context| self.poll_reader(context)).await;
        *bytes = filled;
        result
    }

    async fn end_long_turn(&mut self) {
        if self.is_turn_over() {
            self.turn_bytes = 0;
            runtime::give_way().await;
        }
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
            let added = ready!(self.poll_finish_read(context))?;
            if added > 0 {
                return Poll::Ready(Ok(added));
            }
        }
        Poll::Ready(Ok(0))
    }

    /// Where it can, this lends the kernel our own buffer, so that nothing is copied.
    fn start_read(&mut self, expected: usize, may_lend: bool) {
        self.compact();
        let room = expected.min(MAX_TRANSFER_BYTES).max(self.buffer_bytes);
        for buffer in [&mut self.buffer, &mut self.spare] {
            if buffer.is_empty() && buffer.capacity() > 2 * room {
                *buffer = Vec::new();
            }
        }
        let lent = if may_lend && self.tls.is_none() { &mut self.buffer } else { &mut self.spare };
        let mut buffer = std::mem::take(lent);
        buffer.reserve(room);
        self.reader.start(buffer, usize::MAX);
    }

    fn poll_reader(&mut self, context: &mut Context) -> Poll<(io::Result<usize>, Vec<u8>)> {
        // Having to wait ends the turn, so the count is put back only if the read is ready.
        let turn_bytes = std::mem::take(&mut self.turn_bytes);
        let (result, bytes) = ready!(self.reader.poll_finish(context));
        if let Ok(added) = result {
            // A small read has its fixed costs, and those of the request that it may hold.
            self.turn_bytes = turn_bytes + added.max(TURN_BYTES / 16);
            self.has_ended = added == 0;
        }
        Poll::Ready((result, bytes))
    }

    fn poll_finish_read(&mut self, context: &mut Context) -> Poll<io::Result<usize>> {
        let (result, mut bytes) = ready!(self.poll_reader(context));
        let mut added = result?;
        self.compact();
        match &self.tls {
            Some(session) => {
                let before = self.buffer.len();
                let has_peer_closed = session.decrypt(&bytes, &mut self.buffer)?;
                self.has_ended |= has_peer_closed;
                added = self.buffer.len() - before;
            }
            None if self.buffer.is_empty() => std::mem::swap(&mut self.buffer, &mut bytes),
            None => self.buffer.extend_from_slice(&bytes),
        }
        bytes.clear();
        self.spare = bytes;
        Poll::Ready(Ok(added))
    }

    fn compact(&mut self) {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
    }
}

pub struct Output {
    writer: Writer,
    tls: Option<TlsSession>,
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
        if buffer.capacity() <= SMALL_WRITE_BYTES {
            buffer.clear();
            self.pending = buffer;
        }
        result
    }

    pub fn can_send_now(&self) -> bool {
        self.tls.is_none()
    }

    /// Sends what the socket takes at once of what is pending, and says whether that was all. One system call costs
    /// less than a way through the loop and back. An error shows at the flush.
    pub fn send_now(&mut self) -> bool {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = send(self.writer.descriptor(), &self.pending, flags).unwrap_or(0);
        self.pending.drain(..sent);
        self.pending.is_empty()
    }

    /// Sends what is pending and then the start of `pieces`, and removes from them what has gone.
    pub async fn send_some(&mut self, pieces: &mut Pieces) -> io::Result<()> {
        let total: usize = pieces.iter().map(Bytes::len).sum();
        let is_copied = self.tls.is_some() || total <= SMALL_WRITE_BYTES;
        if !is_copied && !self.pending.is_empty() {
            pieces.push_front(std::mem::take(&mut self.pending).into());
        }
        let sent = if is_copied {
            let copied = self.copy_to_pending(pieces);
            self.flush().await?;
            copied
        } else {
            let batch = first_batch(pieces).collect();
            self.writer.write_some(batch).await?
        };
        let has_ended_turn = total.saturating_sub(sent) / TURN_BYTES < total / TURN_BYTES;
        if has_ended_turn {
            runtime::give_way().await;
        }
        remove_sent(pieces, sent);
        Ok(())
    }

    /// Gives the count of bytes copied.
    fn copy_to_pending(&mut self, pieces: &Pieces) -> usize {
        let before = self.pending.len();
        for piece in first_batch(pieces) {
            self.pending.extend_from_slice(&piece);
        }
        self.pending.len() - before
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

/// As much of the start of `pieces` as one write takes.
fn first_batch(pieces: &Pieces) -> impl Iterator<Item = Bytes> {
    let mut room = MAX_TRANSFER_BYTES;
    pieces.iter().take(MAX_VECTORS).map(move |piece| {
        let length = piece.len().min(room);
        room -= length;
        piece.slice(..length)
    })
}

fn remove_sent(pieces: &mut Pieces, mut sent: usize) {
    while let Some(piece) = pieces.pop_front_if(|piece| piece.len() <= sent) {
        sent -= piece.len();
    }
    if let Some(partly_sent) = pieces.front_mut() {
        partly_sent.advance(sent);
    }
}
