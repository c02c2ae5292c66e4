//! One request and its reply on a client's connection, as HTTP frames them.

use std::time::{Instant, SystemTime};

use bytes::Bytes;

use super::connection::{Connection, Waited};
use crate::api::error::{ApiError, Code};
use crate::buffers::{Buffer, Share};
use crate::gateway::Phase;
use crate::io::socket::{Input, MAX_TRANSFER_BYTES, Pieces, SMALL_WRITE_BYTES};
use crate::relay::{Left, Stop};
use crate::settings::Limits;
use crate::wire::http::body::{BodyDecoder, Framing};
use crate::wire::http::fields::write_field;
use crate::wire::http::reply::{self, write_chunk_size, write_status};
use crate::wire::http::request::{self, Method, RequestHead};

/// After a refusal, a longer body is not passed over, and its connection is closed.
const MAX_UNWANTED_BYTES: u64 = 1 << 20;
const USUAL_HEAD_BYTES: usize = 512;
const UNWANTED_READ_BYTES: usize = 64 << 10;

pub struct Exchange<'c, 's> {
    pub connection: &'c mut Connection<'s>,
    /// Header lines for the reply, whatever it turns out to be.
    pub reply_headers: Vec<u8>,
    is_http_10: bool,
    is_head: bool,
    keep_alive: bool,
    is_fully_read: bool,
    /// The length of a body that is thrown away after the reply.
    unwanted_bytes: usize,
}

impl<'c, 's> Exchange<'c, 's> {
    pub fn new(connection: &'c mut Connection<'s>) -> Self {
        Self {
            connection,
            reply_headers: Vec::with_capacity(USUAL_HEAD_BYTES),
            is_http_10: false,
            is_head: false,
            keep_alive: false,
            is_fully_read: false,
            unwanted_bytes: 0,
        }
    }

    pub async fn read_head(&mut self, started: Instant) -> Result<RequestHead, Stop> {
        let Limits { max_head, head_timeout, .. } = self.connection.limits;
        let mut seen = 0;
        loop {
            let input = &mut self.connection.input;
            let parsed = request::parse(input.received(), seen, max_head);
            if let Some((head, length)) = parsed.map_err(|error| ApiError::bad_head(error, max_head))? {
                input.consume(length);
                self.is_http_10 = head.is_http_10;
                self.is_head = head.method == Method::Head;
                self.keep_alive = head.keep_alive;
                self.is_fully_read = head.framing == Framing::Length(0);
                return Ok(head);
            }
            seen = input.received().len();
            let waited =
                self.connection.read_request(started + head_timeout, async |input| input.fill(0).await).await?;
            if waited == Waited::TimedOut {
                return Err(ApiError::too_slow("head", head_timeout).into());
            }
        }
    }

    pub async fn read_body(&mut self, head: &RequestHead, share: Share) -> Result<Bytes, Stop> {
        let Limits { max_body, body_timeout, .. } = self.connection.limits;
        let mut decoder = BodyDecoder::new(head.framing);
        let mut body = Buffer::new(share, head.framing.length(), max_body);
        let overflow = |why| ApiError::overflow(why, Code::BodyTooLarge, "body", max_body);
        body.spare().map_err(overflow)?;
        self.invite_body(head).await?;
        let connection = &mut *self.connection;
        let deadline = Instant::now() + body_timeout;
        loop {
            let used = decoder.decode(connection.input.received(), |data| body.push(data));
            connection.input.consume(used.map_err(ApiError::bad_http)?);
            let expected = body.spare().map_err(overflow)?;
            if decoder.is_done() {
                self.is_fully_read = true;
                return Ok(body.freeze());
            }
            // A length that is only claimed gets no memory, so the first bytes come the usual way.
            let waited = match head.framing.length() {
                Some(length) if body.filled_bytes() > 0 && connection.input.can_read_in_place() => {
                    let missing = length as usize - body.filled_bytes();
                    let bytes = body.with_room().map_err(overflow)?;
                    let read = async |input: &mut Input| input.read_in_place(bytes, missing).await;
                    let waited = connection.read_request(deadline, read).await?;
                    decoder = BodyDecoder::new(Framing::Length(length - body.filled_bytes() as u64));
                    waited
                }
                _ => connection.read_request(deadline, async |input| input.fill(expected).await).await?,
            };
            if waited == Waited::TimedOut {
                return Err(ApiError::too_slow("body", body_timeout).into());
            }
        }
    }

    /// Tells a client that waits for leave to send its body (9110 §10.1.1).
    pub async fn invite_body(&mut self, head: &RequestHead) -> Result<(), Left> {
        let awaits_body = !self.is_fully_read && self.connection.input.received().is_empty();
        if head.expects_continue && awaits_body {
            self.connection.output.pending.extend_from_slice(reply::CONTINUE);
            self.connection.flush().await?;
        }
        Ok(())
    }

    /// The next piece of a body that is too large to hold, or `None` at its end. Each has its own `body_timeout`.
    pub async fn read_piece(&mut self, decoder: &mut BodyDecoder) -> Result<Option<Bytes>, Stop> {
        let connection = &mut *self.connection;
        let body_timeout = connection.limits.body_timeout;
        let deadline = Instant::now() + body_timeout;
        loop {
            let mut piece = Vec::new();
            let used = decoder.decode(connection.input.received(), |data| piece.extend_from_slice(data));
            connection.input.consume(used.map_err(ApiError::bad_http)?);
            self.is_fully_read = decoder.is_done();
            if !piece.is_empty() {
                return Ok(Some(piece.into()));
            }
            if self.is_fully_read {
                return Ok(None);
            }
            let waited = connection.read_request(deadline, async |input| input.fill(MAX_TRANSFER_BYTES).await).await?;
            if waited == Waited::TimedOut {
                return Err(ApiError::too_slow("body", body_timeout).into());
            }
        }
    }

    /// For a request that is refused from its head. Passing over a small body costs less than a new connection.
    pub fn pass_over_body(&mut self, head: &RequestHead) {
        if let Framing::Length(length @ ..=MAX_UNWANTED_BYTES) = head.framing
            && !head.expects_continue
        {
            self.unwanted_bytes = length as usize;
            self.is_fully_read = true;
        }
    }

    async fn discard_body(&mut self) -> Result<(), Left> {
        let deadline = Instant::now() + self.connection.limits.body_timeout;
        loop {
            let received = self.connection.input.received().len().min(self.unwanted_bytes);
            self.connection.input.consume(received);
            self.unwanted_bytes -= received;
            if self.unwanted_bytes == 0 {
                return Ok(());
            }
            if self.connection.fill(self.unwanted_bytes.min(UNWANTED_READ_BYTES), deadline).await? == Waited::TimedOut {
                return Err(Left);
            }
        }
    }

    /// Sends a whole JSON reply.
    pub async fn reply(&mut self, status: u16, headers: &[u8], body: Bytes) -> Result<(), Left> {
        let out = self.write_head(status, headers);
        write_field(out, "content-type", "application/json");
        write_field(out, "content-length", itoa::Buffer::new().format(body.len()));
        out.extend_from_slice(b"\r\n");
        let body = if self.is_head { Bytes::new() } else { body };
        self.connection.send(Pieces::from([body])).await
    }

    /// Sends the head of a tenant's file, which no browser may take for a page.
    pub async fn begin_file(&mut self, length: u64) -> Result<(), Left> {
        let out = self.write_head(200, &[]);
        write_field(out, "content-type", "application/octet-stream");
        write_field(out, "x-content-type-options", "nosniff");
        write_field(out, "cache-control", "no-store");
        write_field(out, "content-length", itoa::Buffer::new().format(length));
        out.extend_from_slice(b"\r\n");
        self.connection.flush().await
    }

    /// Prepares a stream's head, which leaves with the first events.
    pub fn begin_stream(&mut self, headers: &[u8]) {
        // HTTP/1.0 has no chunks: closing ends the stream.
        let is_chunked = !self.is_http_10;
        self.keep_alive &= is_chunked;
        let out = self.write_head(200, headers);
        out.extend_from_slice(b"content-type: text/event-stream; charset=utf-8\r\ncache-control: no-cache\r\n");
        write_field(out, "x-accel-buffering", "no");
        if is_chunked {
            write_field(out, "transfer-encoding", "chunked");
        }
        out.extend_from_slice(b"\r\n");
    }

    /// Empties `events`, and with the last ones sends the end of the body.
    pub async fn send_events(&mut self, events: &mut Vec<u8>, is_last: bool) -> Result<(), Left> {
        let out = &mut self.connection.output.pending;
        let is_chunked = !self.is_http_10;
        let end = if is_chunked { write_chunk_size(out, events.len(), is_last) } else { &[] };
        if events.capacity() > SMALL_WRITE_BYTES {
            return Box::pin(self.connection.send(Pieces::from([std::mem::take(events).into(), end.into()]))).await;
        }
        out.append(events);
        out.extend_from_slice(end);
        self.connection.flush().await
    }

    /// Whether events can leave by [`Self::send_events_now`].
    pub fn can_send_now(&self) -> bool {
        !self.is_http_10 && self.connection.output.can_send_now()
    }

    /// Empties `events`. False if the client has not taken them all, so that the connection must be flushed.
    pub fn send_events_now(&mut self, events: &mut Vec<u8>) -> bool {
        let output = &mut self.connection.output;
        let end = write_chunk_size(&mut output.pending, events.len(), false);
        output.pending.append(events);
        output.pending.extend_from_slice(end);
        output.send_now()
    }

    fn write_head(&mut self, status: u16, headers: &[u8]) -> &mut Vec<u8> {
        self.keep_alive &= self.is_fully_read && self.connection.shard.phase.get() == Phase::Serving;
        let out = &mut self.connection.output.pending;
        write_status(out, status, SystemTime::now());
        out.extend_from_slice(&std::mem::take(&mut self.reply_headers));
        out.extend_from_slice(headers);
        match (self.keep_alive, self.is_http_10) {
            (false, _) => write_field(out, "connection", "close"),
            (true, true) => write_field(out, "connection", "keep-alive"),
            (true, false) => {}
        }
        out
    }

    /// Closes the connection, unless it can take another request.
    pub async fn finish(mut self) -> Result<(), Left> {
        if self.unwanted_bytes > 0 {
            Box::pin(self.discard_body()).await?;
        }
        if self.keep_alive {
            return Ok(());
        }
        Box::pin(self.connection.close(self.is_fully_read)).await;
        Err(Left)
    }
}
