//! One attempt at a line: an ordinary HTTP request to a shard, over a socket pair that nobody else can reach.

use std::io;
use std::os::unix::net::UnixStream as StdStream;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use shard::api::error::{Code, clip};
use shard::batches::line::Line;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, watch};

use super::head::ReplyHead;
use super::work::Work;
use crate::batches::context::{MAX_UNSAVED_BYTES, on_disk};
use crate::batches::input::Position;
use crate::batches::results::{LineResult, Subject};

const HEAD_BYTES: usize = 1024;
/// What a result holds beside its answer, at most.
const ENVELOPE_BYTES: usize = 4096;
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// Why the lines in flight are to stop.
#[derive(Clone, Copy, PartialEq)]
pub enum Recall {
    /// The batch is ending. Each is billed as a request whose client has left.
    ForGood,
    /// They will be run again, and billed then.
    ForNow,
}

pub type Recalls = watch::Receiver<Option<Recall>>;

pub enum Landing {
    Answered(Answer),
    /// The line has no result, and has not been billed.
    Refused {
        code: String,
        retry_after: Option<Duration>,
    },
    Recalled,
}

pub struct Answer {
    pub result: LineResult,
    /// The code of a replica's failure, which another attempt might not meet.
    pub failure: Option<String>,
    /// Its share of [`MAX_UNSAVED_BYTES`].
    pub room: OwnedSemaphorePermit,
}

struct Sent {
    stream: UnixStream,
    line: Arc<Line>,
    subject: Subject,
    accepted: futures_channel::oneshot::Receiver<()>,
}

struct Reply {
    head: ReplyHead,
    body: Vec<u8>,
    room: OwnedSemaphorePermit,
}

/// `turn` is given back once a shard has counted the line. When this returns, the attempt's record has been
/// handed to the journal. An error is the input file's.
pub async fn fly(
    work: &Arc<Work>,
    position: Position,
    turn: &mut Option<OwnedSemaphorePermit>,
    mut recalls: Recalls,
) -> io::Result<Landing> {
    let context = &work.context;
    let take_off = async {
        let places = context.places_for(position.length) as u32;
        let places = context.places.acquire_many(places).await.map_err(io::Error::other)?;
        io::Result::Ok((places, send(work, position).await?))
    };
    let (_places, sent) = tokio::select! {
        biased;
        _ = recalled(&mut recalls) => return Ok(Landing::Recalled),
        taken_off = take_off => taken_off?,
    };
    let Some(Sent { mut stream, line, subject, accepted }) = sent else { return Ok(refused(Code::GatewayBusy)) };

    let (mut reader, mut writer) = stream.split();
    let hang_up = async {
        if recalled(&mut recalls).await == Recall::ForNow {
            line.waive();
        }
        // Only half is closed, so that an answer that has been billed already still arrives.
        let _ = writer.shutdown().await;
    };
    let end_turn = async {
        if accepted.await.is_ok() {
            *turn = None;
        }
    };
    let meanwhile = async {
        tokio::join!(hang_up, end_turn);
        std::future::pending().await
    };
    let reply = tokio::select! {
        reply = receive(work, &mut reader) => reply,
        never = meanwhile => never,
    };
    Ok(match reply {
        Some(reply) => judge(&subject, reply),
        None if recalls.borrow().is_some() => Landing::Recalled,
        None => refused(Code::Internal),
    })
}

async fn recalled(recalls: &mut Recalls) -> Recall {
    let recall = recalls.wait_for(Option::is_some).await;
    recall.ok().and_then(|recall| *recall).unwrap_or(Recall::ForNow)
}

/// `None` if there is no descriptor or shard to spare.
async fn send(work: &Arc<Work>, position: Position) -> io::Result<Option<Sent>> {
    let own = Arc::clone(work);
    let read = move || own.input.with_request(position, |request| (request.body(), request.custom_id));
    let (body, custom_id) = on_disk(read).await?;
    let subject = work.subject(position, custom_id);

    let Ok((mut stream, shards_end)) = socket_pair() else { return Ok(None) };
    let (line, accepted) = Line::new(work.batch.key, work.batch.person(), subject.record_id);
    let line = Arc::new(line);
    if !work.context.gateway.send_line(shards_end, Arc::clone(&line)) {
        return Ok(None);
    }
    // The batch's id stands as the `agent` in each line's record.
    let head = format!(
        "POST {} HTTP/1.1\r\nhost: localhost\r\nuser-agent: {}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        work.batch.endpoint,
        work.claim.id,
        body.len()
    );
    // A shard that stops reading has left its reason to be read.
    let _ = stream.write_all((head + &body).as_bytes()).await;
    Ok(Some(Sent { stream, line, subject, accepted }))
}

fn socket_pair() -> io::Result<(UnixStream, StdStream)> {
    let (own, other) = StdStream::pair()?;
    own.set_nonblocking(true)?;
    Ok((UnixStream::from_std(own)?, other))
}

/// `None` if the shard closed without a whole reply. Its own timeouts bound the wait.
async fn receive(work: &Work, stream: &mut (impl AsyncReadExt + Unpin)) -> Option<Reply> {
    let mut bytes = Vec::new();
    let (head, head_bytes) = loop {
        bytes.reserve(HEAD_BYTES);
        stream.read_buf(&mut bytes).await.ok().filter(|read| *read > 0)?;
        if let Some(parsed) = ReplyHead::parse(&bytes).ok()? {
            break parsed;
        }
    };
    let length = head.length;
    // Until there is room, the answer stays with the shard, where it counts against `max_buffered`.
    let room_bytes = MAX_UNSAVED_BYTES.min(length + ENVELOPE_BYTES) as u32;
    let room = Arc::clone(&work.context.unsaved_bytes).acquire_many_owned(room_bytes).await.ok()?;
    let mut body = Vec::with_capacity(length + 1);
    body.extend_from_slice(&bytes[head_bytes..]);
    // The shard closes only after it has handed in the record.
    let _ = stream.read_to_end(&mut body).await;
    (body.len() == length).then_some(Reply { head, body, room })
}

fn judge(subject: &Subject, Reply { head, body, room }: Reply) -> Landing {
    let mut failure = None;
    if head.status != 200 {
        let error: Value = serde_json::from_slice(&body).unwrap_or_default();
        let code = clip(error["error"]["code"].as_str().unwrap_or(Code::EngineError.name())).to_owned();
        if Line::waits_after(head.status) || code == Code::TenantPaused.name() {
            return Landing::Refused { code, retry_after: head.retry_after.map(|wait| wait.min(MAX_RETRY_AFTER)) };
        }
        // The batch checks the key itself, and then ends all of its lines alike.
        if head.status == 401 && code == Code::InvalidApiKey.name() {
            return refused(Code::InvalidApiKey);
        }
        if head.status >= 500 && head.may_retry {
            failure = Some(code);
        }
    }
    let result = LineResult::answered(subject, head.status, &head.request_id, body);
    Landing::Answered(Answer { result, failure, room })
}

fn refused(code: Code) -> Landing {
    Landing::Refused { code: code.name().to_owned(), retry_after: None }
}
