//! All that we use of monoio, behind types that cannot fall into its traps.
//!
//! - Dropping a read loses data, so a [`Reader`] keeps its read until it completes.
//! - Dropping an accept leaks a descriptor, so a [`Listener`] only waits for readiness.
//! - A task's panic unwinds the whole loop, so [`spawn`] catches it.
//! - Its vectored `write_all` frees the vectors of a write that is dropped, so a [`Writer`] has its own.
//! - A task that wakes itself starves the others, so the only way to yield is to [`sleep`].

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use monoio::buf::{IoBufMut, IoVecBuf};
use monoio::io::{AsyncReadRent, AsyncWriteRent, AsyncWriteRentExt, OwnedReadHalf, OwnedWriteHalf, Splitable};
use monoio::net::TcpStream;
use monoio::time::TimeDriver;
use monoio::{FusionRuntime, IoUringDriver, LegacyDriver, RuntimeBuilder};

use crate::settings::Driver;

pub struct Runtime(FusionRuntime<TimeDriver<IoUringDriver>, TimeDriver<LegacyDriver>>);

impl Runtime {
    pub fn new(driver: Driver, ring_entries: u32) -> io::Result<Self> {
        match driver {
            Driver::Epoll => {
                let runtime =
                    RuntimeBuilder::<LegacyDriver>::new().with_entries(ring_entries).enable_timer().build()?;
                Ok(Self(runtime.into()))
            }
            Driver::IoUring => Self::on_io_uring(ring_entries),
        }
    }

    fn on_io_uring(ring_entries: u32) -> io::Result<Self> {
        let build = |ring| {
            RuntimeBuilder::<IoUringDriver>::new().uring_builder(ring).with_entries(ring_entries).enable_timer().build()
        };
        // These flags spare an interrupt per completion, and need Linux 6.0.
        let mut tuned = io_uring::IoUring::builder();
        tuned.setup_coop_taskrun().setup_single_issuer();
        let runtime = match build(tuned) {
            Ok(runtime) => runtime,
            Err(_) => build(io_uring::IoUring::builder())?,
        };
        if !monoio::utils::detect_uring() {
            return Err(io::Error::other("the kernel lacks operations that we need"));
        }
        Ok(Self(runtime.into()))
    }

    pub fn block_on<F: Future>(&mut self, future: F) -> F::Output {
        self.0.block_on(future)
    }
}

/// Whether a shard could run on io_uring here.
pub fn try_io_uring(ring_entries: u32) -> io::Result<()> {
    Runtime::new(Driver::IoUring, ring_entries)?;
    Ok(())
}

/// Runs a task on this loop. A panic drops the task, with all that it holds, and nothing else.
pub fn spawn(task: impl Future<Output = ()> + 'static) {
    monoio::spawn(AssertUnwindSafe(task).catch_unwind());
}

/// Timers round up to whole milliseconds.
pub async fn sleep(duration: Duration) {
    monoio::time::sleep(duration).await;
}

/// Lets the other tasks run. On io_uring every read and write does that already.
pub async fn give_way() {
    if monoio::utils::is_legacy() {
        Box::pin(sleep(Duration::from_millis(1))).await;
    }
}

/// A timer for deadlines that mostly move later: it is set again only when it rings early.
pub struct Alarm {
    sleep: Pin<Box<monoio::time::Sleep>>,
    /// When `sleep` rings and whom it wakes. Knowing that here spares each token a look at its memory.
    set_for: Instant,
    waker: Option<Waker>,
    /// The furthest ahead that `sleep` can be set at present.
    tick: Duration,
}

const LONGEST_SETTING: Duration = Duration::from_secs(3600);

impl Default for Alarm {
    fn default() -> Self {
        let set_for = Instant::now() + LONGEST_SETTING;
        Self { sleep: Box::pin(monoio::time::sleep_until(set_for.into())), set_for, waker: None, tick: LONGEST_SETTING }
    }
}

impl Alarm {
    /// Runs `work`, and gives `None` if the deadline comes first.
    pub async fn limit<T>(&mut self, deadline: Instant, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.poll_until(deadline, context).map(|()| None),
        })
        .await
    }

    pub fn poll_until(&mut self, deadline: Instant, context: &mut Context) -> Poll<()> {
        self.poll_with_ticks(deadline, LONGEST_SETTING, context)
    }

    /// Also wakes the task at least every `tick`, for conditions that have no waker of their own.
    pub fn poll_with_ticks(&mut self, deadline: Instant, tick: Duration, context: &mut Context) -> Poll<()> {
        let mut must_set = deadline < self.set_for || tick < self.tick;
        let is_waiting = self.waker.as_ref().is_some_and(|waker| waker.will_wake(context.waker()));
        if is_waiting && !must_set && Instant::now() < self.set_for {
            return Poll::Pending;
        }
        self.waker = Some(context.waker().clone());
        loop {
            if must_set {
                self.tick = tick;
                self.set_for = deadline.min(Instant::now() + tick);
                self.sleep.as_mut().reset(self.set_for.into());
            }
            ready!(self.sleep.as_mut().poll(context));
            if self.set_for >= deadline {
                return Poll::Ready(());
            }
            must_set = true;
        }
    }
}

pub struct Listener {
    socket: std::net::TcpListener,
    /// The same socket: monoio offers readiness only on streams.
    readiness: TcpStream,
}

impl Listener {
    pub fn new(socket: std::net::TcpListener) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let readiness = TcpStream::from_std(OwnedFd::from(socket.try_clone()?).into())?;
        Ok(Self { socket, readiness })
    }

    /// The connection is not yet tied to this loop, so it can be handed to another.
    pub async fn accept(&self) -> io::Result<std::net::TcpStream> {
        loop {
            match self.socket.accept() {
                Ok((stream, _peer)) => return Ok(stream),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.readiness.readable(false).await?,
                Err(error) => return Err(error),
            }
        }
    }
}

pub async fn connect(address: SocketAddr) -> io::Result<(Reader, Writer)> {
    TcpStream::connect_addr(address).await.map(split)
}

pub fn adopt(stream: std::net::TcpStream) -> io::Result<(Reader, Writer)> {
    stream.set_nonblocking(monoio::utils::is_legacy())?;
    TcpStream::from_std(stream).map(split)
}

fn split(stream: TcpStream) -> (Reader, Writer) {
    let descriptor = stream.as_raw_fd();
    let (read_half, write_half) = stream.into_split();
    let reading = Box::pin(ReadSlot { start: read_into_spare, read: None });
    let reader = Reader { idle: Some(read_half), reading };
    let writer = Writer { half: write_half, descriptor };
    (reader, writer)
}

pub struct Writer {
    half: OwnedWriteHalf<TcpStream>,
    descriptor: RawFd,
}

impl Writer {
    /// Dropping this future leaves it unknown how much was sent, so the connection must then close.
    pub async fn write_all(&mut self, bytes: Vec<u8>) -> (io::Result<()>, Vec<u8>) {
        let (result, bytes) = self.half.write_all(bytes).await;
        match result {
            Ok(_) => (Ok(()), bytes),
            Err(error) => (Err(error), bytes),
        }
    }

    /// Makes one vectored write, and says how much of `pieces` it sent.
    pub async fn write_some(&mut self, pieces: Vec<Bytes>) -> io::Result<usize> {
        let (result, _pieces) = self.half.writev(Gathered::new(pieces)).await;
        result
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: `half` keeps the stream, and so its descriptor, open for as long as `self` is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }
}

struct Gathered {
    vectors: Vec<libc::iovec>,
    _pieces: Vec<Bytes>,
}

impl Gathered {
    fn new(pieces: Vec<Bytes>) -> Self {
        let vector = |piece: &Bytes| libc::iovec { iov_base: piece.as_ptr().cast_mut().cast(), iov_len: piece.len() };
        Self { vectors: pieces.iter().map(vector).collect(), _pieces: pieces }
    }
}

// SAFETY: the vectors are on the heap and point into `_pieces`, whose bytes neither move nor change while it lives.
unsafe impl IoVecBuf for Gathered {
    fn read_iovec_ptr(&self) -> *const libc::iovec {
        self.vectors.as_ptr()
    }

    fn read_iovec_len(&self) -> usize {
        self.vectors.len()
    }
}

/// Reads one buffer at a time, and keeps the read going whether or not anyone is waiting for it.
pub struct Reader {
    idle: Option<ReadHalf>,
    reading: Pin<Box<dyn Reads>>,
}

impl Reader {
    pub fn is_idle(&self) -> bool {
        self.idle.is_some()
    }

    /// Starts to read up to `max_bytes` into the spare capacity of `buffer`. The reader must be idle.
    pub fn start(&mut self, buffer: Vec<u8>, max_bytes: usize) {
        let half = self.idle.take().expect("one read at a time");
        self.reading.as_mut().start(half, buffer, max_bytes);
    }

    /// Gives the buffer back with the count of bytes added.
    pub fn poll_finish(&mut self, context: &mut Context) -> Poll<(io::Result<usize>, Vec<u8>)> {
        let FinishedRead { half, result, buffer } = ready!(self.reading.as_mut().poll(context));
        self.idle = Some(half);
        Poll::Ready((result, buffer))
    }
}

type ReadHalf = OwnedReadHalf<TcpStream>;

struct FinishedRead {
    half: ReadHalf,
    result: io::Result<usize>,
    buffer: Vec<u8>,
}

async fn read_into_spare(mut half: ReadHalf, buffer: Vec<u8>, max_bytes: usize) -> FinishedRead {
    let spare = buffer.len()..buffer.capacity().min(buffer.len().saturating_add(max_bytes));
    let (result, slice) = half.read(buffer.slice_mut(spare)).await;
    FinishedRead { half, result, buffer: slice.into_inner() }
}

/// Hides the read's unnameable type, so that one allocation serves all of a connection's reads.
trait Reads {
    fn start(self: Pin<&mut Self>, half: ReadHalf, buffer: Vec<u8>, max_bytes: usize);
    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<FinishedRead>;
}

pin_project_lite::pin_project! {
    struct ReadSlot<Start, Read> {
        start: Start,
        #[pin]
        read: Option<Read>,
    }
}

impl<Start: Fn(ReadHalf, Vec<u8>, usize) -> Read, Read: Future<Output = FinishedRead>> Reads for ReadSlot<Start, Read> {
    fn start(self: Pin<&mut Self>, half: ReadHalf, buffer: Vec<u8>, max_bytes: usize) {
        let mut reading = self.project();
        let read = (reading.start)(half, buffer, max_bytes);
        reading.read.set(Some(read));
    }

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<FinishedRead> {
        self.project().read.as_pin_mut().expect("a read was started").poll(context)
    }
}

#[cfg(test)]
mod tests {
    use futures_channel::oneshot;

    use super::*;

    #[test]
    fn a_panic_ends_its_task_and_releases_what_it_held() {
        for driver in [Driver::IoUring, Driver::Epoll] {
            let (held, released) = oneshot::channel::<()>();
            let (finished, survivor) = oneshot::channel();
            let outcome = Runtime::new(driver, 256).unwrap().block_on(async {
                spawn(async move {
                    let _held = held;
                    panic!("a fault in one connection");
                });
                spawn(async move { finished.send(released.await).unwrap() });
                survivor.await
            });
            assert_eq!(outcome, Ok(Err(oneshot::Canceled)));
        }
    }
}
