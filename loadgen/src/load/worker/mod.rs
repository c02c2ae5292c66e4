//! One core's part of a run: it sends its share of the requests on time and reads their replies.
//!
//! Every worker walks the whole workload and takes each nth request, so the load is the same on any
//! number of cores. Workers share nothing but the progress counters.

mod agent;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Limited};
use hyper::header::RETRY_AFTER;
use rustix::time::{ClockId, clock_gettime};
use tokio::task;

use super::alarm::Alarm;
use super::failure::{self, Cause, Failure};
use super::pool::Pool;
use super::stream::{self, Stream};
use super::tally::{Reply, Tally};
use super::timeline::Timeline;
use super::{Plan, Progress};
use crate::workload::Request;

/// A request this late is dropped, so that a generator that cannot keep up still ends on time.
const MAX_LAG: Duration = Duration::from_secs(2);
/// Overdue requests that start before replies get a turn.
const MAX_BURST: usize = 32;
/// How soon a waiting worker notices a stop, or the end of its last request.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_ANSWER_BYTES: usize = 16 << 20;
const MAX_ERROR_BODY_BYTES: usize = 64 << 10;

struct Worker {
    plan: Plan,
    progress: Arc<Progress>,
    start: Instant,
    pools: Vec<Pool>,
    /// By a number that no other request of this worker has meanwhile.
    flights: RefCell<HashMap<usize, Rc<Flight>>>,
    tally: RefCell<Tally>,
}

/// A request that has not ended. Times count from when it was due.
struct Flight {
    request: Request,
    /// When the generator began on it.
    sent: Cell<Duration>,
    /// When its last output came.
    heard: Cell<Duration>,
    /// Why its last try failed, while it waits to try again.
    failure: Cell<Option<Failure>>,
}

/// Runs the `index`th worker of the plan on the calling thread.
pub fn run(plan: Plan, index: usize, start: Instant, timeline: Timeline, progress: Arc<Progress>) -> io::Result<Tally> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default())?;
    let pools = plan.targets.iter().cloned().map(Pool::new).collect();
    let tally = RefCell::new(Tally { timeline, ..Tally::default() });
    let worker = Rc::new(Worker { plan, progress, start, pools, flights: RefCell::default(), tally });
    // A task is woken without a system call, and the future that `block_on` polls is not.
    runtime.block_on(runtime.spawn_local(Rc::clone(&worker).send_all(index)))??;
    Ok(worker.finish())
}

impl Worker {
    async fn send_all(self: Rc<Self>, index: usize) -> io::Result<()> {
        let began = Instant::now();
        if let Some(agents) = &self.plan.agents {
            agent::run_all(&self, agents, index).await;
            self.note_cpu(began);
            return Ok(());
        }
        let alarm = Alarm::new()?;
        let workers = self.plan.cpus.len();
        let mut ended_early = true;
        for (serial, request) in self.plan.workload.requests().skip(index).step_by(workers).enumerate() {
            if request.at >= self.plan.end() {
                ended_early = false;
                break;
            }
            let due = self.start + request.at;
            while !self.progress.is_stopped() && Instant::now() < due {
                alarm.sleep_until(due.min(Instant::now() + CHECK_INTERVAL)).await?;
            }
            if self.progress.is_stopped() {
                break;
            }
            if due.elapsed() > MAX_LAG {
                self.settle(&request, Err(Cause::Late.with(format_args!("over {MAX_LAG:?} late"))));
            } else if !self.progress.take_connection(self.plan.max_connections) {
                self.settle(&request, Err(Cause::NoConnection.with("every allowed connection is busy")));
            } else {
                let flight = self.open(serial, request);
                task::spawn_local(Rc::clone(&self).send(serial, flight, (index + serial) % self.pools.len()));
            }
            if serial % MAX_BURST == MAX_BURST - 1 {
                task::yield_now().await;
            }
        }
        self.note_cpu(began);
        self.tally.borrow_mut().ended_early = ended_early;
        while !self.flights.borrow().is_empty() && !self.progress.is_stopped() {
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
        Ok(())
    }

    fn note_cpu(&self, began: Instant) {
        let cpu = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        self.tally.borrow_mut().busiest_cpu = cpu.div_duration_f64(began.elapsed().max(CHECK_INTERVAL));
    }

    fn open(&self, number: usize, request: Request) -> Rc<Flight> {
        let flight =
            Rc::new(Flight { request, sent: Cell::default(), heard: Cell::default(), failure: Cell::default() });
        self.flights.borrow_mut().insert(number, Rc::clone(&flight));
        flight
    }

    /// Gives the tally, with the requests that are still open.
    fn finish(&self) -> Tally {
        let mut tally = self.tally.take();
        tally.is_stopped = self.progress.is_stopped();
        for flight in self.flights.borrow().values() {
            let request = self.as_counted(&flight.request);
            let silence = self.since_due(&flight.request).saturating_sub(flight.heard.get());
            match flight.failure.take() {
                Some(failure) => tally.record(&self.plan, &request, Err(failure)),
                None => tally.record_open(&self.plan, &request, silence),
            }
        }
        tally
    }

    /// An agent's turn counts if it ends after the warm-up, whenever it began.
    fn as_counted(&self, request: &Request) -> Request {
        let is_late_turn = self.plan.agents.is_some() && self.start.elapsed() >= self.plan.warm_up;
        let at = if is_late_turn { request.at.max(self.plan.warm_up) } else { request.at };
        Request { at, ..request.clone() }
    }

    async fn send(self: Rc<Self>, serial: usize, flight: Rc<Flight>, pool: usize) {
        let request = &flight.request;
        flight.sent.set(self.since_due(request));
        if request.at >= self.plan.warm_up {
            self.tally.borrow_mut().send_lag.record(flight.sent.get());
        }
        let outcome = self.try_once(&flight, None, pool).await;
        self.flights.borrow_mut().remove(&serial);
        self.settle(request, outcome);
        self.progress.return_connection();
    }

    async fn try_once(&self, flight: &Flight, session: Option<u64>, pool: usize) -> Result<Reply, Failure> {
        let timeout = self.plan.timeout;
        let outcome = tokio::time::timeout(timeout, self.exchange(flight, session, &self.pools[pool])).await;
        outcome.unwrap_or_else(|_| Err(Cause::Timeout.with(format_args!("not over after {timeout:?}"))))
    }

    async fn exchange(&self, flight: &Flight, session: Option<u64>, pool: &Pool) -> Result<Reply, Failure> {
        let request = &flight.request;
        let sent = flight.sent.get();
        let mut sender = pool.take().await?;
        let keys = &self.plan.keys;
        let key = keys.get(request.tenant as usize % keys.len().max(1));
        let mut http_request = pool.target.chat_request(key, self.plan.body(request));
        if let Some(session) = session {
            http_request.headers_mut().insert("x-session-id", session.into());
        }
        let (head, mut body) = sender.send_request(http_request).await.map_err(broken)?.into_parts();
        if !head.status.is_success() {
            let body = Limited::new(body, MAX_ERROR_BODY_BYTES).collect().await.unwrap_or_default().to_bytes();
            pool.put_back(sender);
            let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
            let failure = Cause::Status(head.status.as_u16()).with(failure::message_in(&body));
            return Err(Failure { retry_after: seconds.map(Duration::from_secs), ..failure });
        }

        if !self.plan.is_streamed {
            let body =
                Limited::new(body, MAX_ANSWER_BYTES).collect().await.map_err(|error| Cause::Broken.with(error))?;
            pool.put_back(sender);
            let usage = stream::read_whole(&body.to_bytes())?;
            let end = self.since_due(request);
            let output_events = request.output.tokens;
            return Ok(Reply { sent, first_output: end, last_output: end, end, output_events, usage });
        }

        let mut stream = Stream::default();
        let mut outputs = None;
        while let Some(frame) = body.frame().await {
            let before = stream.output_events;
            stream.handle_bytes(&frame.map_err(broken)?.into_data().unwrap_or_default())?;
            if stream.output_events > before {
                let now = self.since_due(request);
                flight.heard.set(now);
                if let Some((_, previous)) = outputs {
                    self.time_gap(request, previous, now);
                }
                outputs = Some((outputs.map_or(now, |(first, _)| first), now));
                for position in before..stream.output_events {
                    self.time_token(request, position, now);
                }
            }
        }
        pool.put_back(sender);
        stream.handle_end()?;
        let end = self.since_due(request);
        let (first_output, last_output) = outputs.unwrap_or((end, end));
        Ok(Reply { sent, first_output, last_output, end, output_events: stream.output_events, usage: stream.usage })
    }

    /// Tokens count by when they arrive, since streams begun in the warm-up make up the steady load.
    fn time_token(&self, request: &Request, position: u32, since_due: Duration) {
        let Some(pace) = self.plan.token_pace else { return };
        if (self.plan.warm_up..self.plan.end()).contains(&(request.at + since_due)) {
            let mut tally = self.tally.borrow_mut();
            let delay = since_due.saturating_sub(pace.saturating_mul(position));
            tally.token_delay.record(delay);
            if let Some(slice) = tally.timeline.slice(request.at + since_due) {
                slice.token_delay.record(delay);
            }
        }
    }

    fn time_gap(&self, request: &Request, previous: Duration, now: Duration) {
        if self.plan.token_pace.is_some() && request.at + now >= self.plan.warm_up {
            self.tally.borrow_mut().token_gap.record(now - previous);
        }
    }

    fn settle(&self, request: &Request, outcome: Result<Reply, Failure>) {
        self.progress.count(outcome.is_ok());
        self.tally.borrow_mut().record(&self.plan, request, outcome);
    }

    /// Times run from when a request was due, so that a stall is charged to all who waited behind it.
    fn since_due(&self, request: &Request) -> Duration {
        (self.start + request.at).elapsed()
    }
}

fn broken(error: hyper::Error) -> Failure {
    Cause::Broken.because(&error)
}
