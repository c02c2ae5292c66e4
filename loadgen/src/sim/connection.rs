//! Connections and reply bodies. When a client closes or half-closes, hyper drops the reply in
//! progress, and with it the request's sequences.

use std::cell::Cell;
use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until};

use super::replica::Replica;
use super::reply::Events;
use super::routes;

/// How long to wait when `accept` fails, usually for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// When a connection's last reply ended. `None` during a request, and before the first.
type IdleSince = Rc<Cell<Option<Instant>>>;

type PollEvent = dyn FnMut(&mut Context<'_>) -> Poll<Option<Bytes>>;

pub(super) enum Content {
    Whole(Bytes),
    /// Each event goes out as a chunk of its own.
    Events(Box<Events>),
    /// The same, for the APIs whose events have names.
    Named(Box<PollEvent>),
    /// A stream whose events are all known at once.
    Chunks(std::vec::IntoIter<Bytes>),
}

struct ReplyBody {
    content: Content,
    idle_since: IdleSince,
}

pub(super) async fn accept(listener: TcpListener, replica: &Rc<Replica>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::task::spawn_local(serve(stream, replica.clone()))),
            Err(_) => sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn serve(stream: TcpStream, replica: Rc<Replica>) {
    let idle_since = IdleSince::default();
    let service = service_fn(|request| async {
        idle_since.set(None);
        let response = routes::handle(&replica, request).await;
        Ok::<_, Infallible>(response.map(|content| ReplyBody { content, idle_since: idle_since.clone() }))
    });
    // Without vectored writes, hyper joins however many events are ready into one write.
    let mut connection = pin!(http1::Builder::new().writev(false).serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = idle_for(replica.settings.keep_alive, &idle_since) => connection.as_mut().graceful_shutdown(),
    }
    connection.await.ok();
}

/// Wakes once a period, so that a request costs no timer.
async fn idle_for(period: Duration, idle_since: &IdleSince) {
    while idle_since.get().is_none_or(|since| since.elapsed() < period) {
        sleep_until(idle_since.get().unwrap_or_else(Instant::now) + period).await;
    }
}

impl Body for ReplyBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let data = match &mut self.content {
            Content::Whole(bytes) => Poll::Ready((!bytes.is_empty()).then(|| std::mem::take(bytes))),
            Content::Events(events) => events.poll_event(cx),
            Content::Named(poll_event) => poll_event(cx),
            Content::Chunks(chunks) => Poll::Ready(chunks.next()),
        };
        data.map(|data| data.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Events(_) | Content::Named(_) | Content::Chunks(_) => SizeHint::default(),
        }
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        self.idle_since.set(Some(Instant::now()));
    }
}
