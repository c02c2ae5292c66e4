//! Connections and reply bodies. When a client closes or half-closes, hyper drops the reply in
//! progress, and with it the request's sequences.

use std::cell::Cell;
use std::convert::Infallible;
use std::mem::take;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until};

use super::content::Content;
use super::replica::Replica;
use super::{routes, sickness};

/// How long to wait when `accept` fails, usually for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// When a connection's last reply ended. `None` during a request, and before the first.
type IdleSince = Rc<Cell<Option<Instant>>>;

struct ReplyBody {
    content: Content,
    replica: Rc<Replica>,
    has_sent_token: bool,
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
        let replica = replica.clone();
        let idle_since = idle_since.clone();
        Ok::<_, Infallible>(response.map(|content| ReplyBody { content, replica, has_sent_token: false, idle_since }))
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
    type Error = &'static str;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let data = ready!(match &mut self.content {
            Content::Whole(bytes) => return Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(take(bytes))))),
            Content::Events(events) => events.poll_event(cx),
            Content::Named(poll_event) => poll_event(cx),
            Content::Chunks(chunks) => Poll::Ready(chunks.next()),
            Content::Cut => return Poll::Ready(Some(Err("the replica is sick"))),
            Content::Silence => Poll::Pending,
        });
        if self.has_sent_token
            && let Some(content) = sickness::instead_of_going_on(self.replica.sickness(), &self.content)
        {
            self.content = content;
            return self.poll_frame(cx);
        }
        self.has_sent_token = self.has_sent_token || data.as_ref().is_some_and(sickness::is_token);
        Poll::Ready(data.map(|bytes| Ok(Frame::data(bytes))))
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            _ => SizeHint::default(),
        }
    }
}

impl Drop for ReplyBody {
    fn drop(&mut self) {
        self.idle_since.set(Some(Instant::now()));
    }
}
