//! Keeps one batch's lines in flight, and stores each result once the journal has its bill.
//!
//! That order is what makes one result and one bill. A crash before the bill leaves neither. A crash between the
//! two runs the line again, under the same record id.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use shard::api::error::Code;
use shard::reporting::journal::Mark;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::flight::{self, Answer, Landing, Recall};
use super::pause::Pause;
use super::work::{Work, authenticate};
use crate::batches::batch::{Flaw, Halt, Status, Tally};
use crate::batches::board::Progress;
use crate::batches::context::on_disk;
use crate::batches::id;
use crate::batches::input::Position;

/// Lines that shards are reading and tokenizing at one time. This keeps a batch from flooding them.
const MAX_STARTING: usize = 4;
/// How often counts are stored, and a cancel is looked for.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// The journal's writer runs about this often.
const SAVE_INTERVAL: Duration = Duration::from_millis(15);
/// Measuring a tenant's files takes a system call for each.
const MEASURE_INTERVAL: Duration = Duration::from_secs(5);
/// When the gateway stops, lines get this long to finish. No other gateway can run the batch meanwhile.
const LEAVING_GRACE: Duration = Duration::from_secs(10);
/// For a line whose replicas fail. Each attempt has had the relay's own retries.
const MAX_ATTEMPTS: u8 = 3;

pub struct Pump {
    work: Arc<Work>,
    waiting: VecDeque<Position>,
    flights: JoinSet<Landed>,
    /// The places that `flights` have or wait for.
    places: usize,
    /// This batch's share of the gateway's places and of its tenant's slots, as of the last review.
    max_places: usize,
    max_flights: usize,
    unsaved: VecDeque<(Answer, Option<Mark>)>,
    /// By line, the attempts that replicas have failed.
    failures: HashMap<u64, u8>,
    tally: Tally,
    /// The tally whose results are known to be on the disk.
    synced: Tally,
    pause: Pause,
    /// What the tenant may still store.
    free_bytes: u64,
    next_measure: Instant,
    recall: watch::Sender<Option<Recall>>,
    halt: Option<Halt>,
    /// As of the last review.
    is_tenant_paused: bool,
    leaving_since: Option<Instant>,
}

struct Landed {
    position: Position,
    landing: io::Result<Landing>,
    /// A line that was refused still has it, so that no other starts before the refusal is known.
    _turn: Option<OwnedSemaphorePermit>,
}

pub struct Pumped {
    pub tally: Tally,
    pub unanswered: Vec<Position>,
    /// Without one, lines are unanswered because the gateway is stopping.
    pub halt: Option<Halt>,
}

impl Pump {
    pub fn new(work: Arc<Work>, lines: Vec<Position>) -> Self {
        Self {
            waiting: lines.into(),
            flights: JoinSet::new(),
            places: 0,
            max_places: 0,
            max_flights: 0,
            unsaved: VecDeque::new(),
            failures: HashMap::new(),
            tally: work.batch.tally,
            synced: work.batch.tally,
            pause: Pause::new(Instant::now()),
            free_bytes: 0,
            next_measure: Instant::now(),
            recall: watch::Sender::new(None),
            halt: work.batch.halt.clone(),
            is_tenant_paused: false,
            leaving_since: None,
            work,
        }
    }

    pub async fn run(mut self) -> io::Result<Pumped> {
        if let Err(error) = self.pump().await {
            self.recall(Recall::ForNow);
            self.unsaved.clear();
            while self.flights.join_next().await.is_some() {}
            return Err(error);
        }
        Ok(Pumped { tally: self.tally, unanswered: self.waiting.into(), halt: self.halt })
    }

    async fn pump(&mut self) -> io::Result<()> {
        let turns = Arc::new(Semaphore::new(MAX_STARTING));
        let mut next_review = Instant::now();
        let mut next_save = Instant::now();
        while !self.is_over() {
            let is_paused = Instant::now() < self.pause.until;
            tokio::select! {
                biased;
                () = sleep_until(next_review) => {
                    self.review().await?;
                    next_review = Instant::now() + REVIEW_INTERVAL;
                }
                () = sleep_until(next_save), if !self.unsaved.is_empty() => {
                    self.save().await?;
                    next_save = Instant::now() + SAVE_INTERVAL;
                }
                Some(landed) = self.flights.join_next() => self.land(landed?)?,
                () = sleep_until(self.pause.until), if is_paused => {}
                Ok(turn) = Arc::clone(&turns).acquire_owned(), if !is_paused && self.may_start() => self.start(turn),
            }
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        let has_more = !self.waiting.is_empty() && self.halt.is_none() && !self.work.context.is_leaving();
        !has_more && self.flights.is_empty() && self.unsaved.is_empty()
    }

    fn may_start(&self) -> bool {
        if self.waiting.is_empty() || self.halt.is_some() || self.hindrance().is_some() {
            return false;
        }
        if self.places >= self.max_places || self.flights.len() >= self.max_flights {
            return false;
        }
        !self.work.context.is_leaving() && self.work.context.gateway.unready().is_none()
    }

    /// What would refuse every line, so that none is sent.
    fn hindrance(&self) -> Option<Code> {
        if self.is_tenant_paused {
            return Some(Code::TenantPaused);
        }
        (self.free_bytes == 0).then_some(Code::StorageLimitExceeded)
    }

    fn start(&mut self, turn: OwnedSemaphorePermit) {
        self.check_key();
        if self.halt.is_some() {
            return;
        }
        let Some(position) = self.waiting.pop_front() else { return };
        self.places += self.work.context.places_for(position.length);
        let work = Arc::clone(&self.work);
        let recalls = self.recall.subscribe();
        self.flights.spawn(async move {
            let mut turn = Some(turn);
            let landing = flight::fly(&work, position, &mut turn, recalls).await;
            Landed { position, landing, _turn: turn }
        });
    }

    /// A line that must wait goes to the back, so that one which is always refused holds up no other.
    fn land(&mut self, Landed { position, landing, _turn }: Landed) -> io::Result<()> {
        self.places -= self.work.context.places_for(position.length);
        match landing? {
            Landing::Recalled => {}
            Landing::Refused { code, retry_after } => self.pause.handle_refusal(code, retry_after, Instant::now()),
            Landing::Answered(mut answer) => match answer.failure.take() {
                Some(code) if self.note_failure(position) < MAX_ATTEMPTS => {
                    // Failures that follow each other must not add up to long pauses, or a bad batch would never end.
                    self.pause.handle_refusal(code, Some(Duration::ZERO), Instant::now());
                }
                _ => {
                    self.keep(answer);
                    return Ok(());
                }
            },
        }
        self.waiting.push_back(position);
        Ok(())
    }

    fn note_failure(&mut self, position: Position) -> u8 {
        let failures = self.failures.entry(position.number).or_default();
        *failures += 1;
        *failures
    }

    fn keep(&mut self, answer: Answer) {
        self.pause.handle_answer();
        self.free_bytes = self.free_bytes.saturating_sub(answer.result.bytes());
        let mark = self.work.context.gateway.table.load().journal.as_ref().map(|journal| journal.mark());
        self.unsaved.push_back((answer, mark));
    }

    async fn save(&mut self) -> io::Result<()> {
        let journal = self.work.context.gateway.table.load().journal.clone();
        let is_billed = |mark: Option<Mark>| journal.as_ref().zip(mark).is_none_or(|(own, mark)| own.has_passed(mark));
        let mut tally = self.tally;
        let mut results = Vec::new();
        let mut rooms = Vec::new();
        while let Some((answer, _)) = self.unsaved.pop_front_if(|(_, mark)| is_billed(*mark)) {
            tally.add(answer.result.tokens);
            results.push(Ok(answer.result));
            rooms.push(answer.room);
        }
        if results.is_empty() {
            return Ok(());
        }
        let work = Arc::clone(&self.work);
        on_disk(move || work.results.append(results)).await?;
        drop(rooms);
        self.work.context.board.count_lines(self.tally.counts, tally.counts);
        self.tally = tally;
        Ok(())
    }

    /// Tells the folder how far the batch has got, and learns what has changed around it.
    async fn review(&mut self) -> io::Result<()> {
        let work = Arc::clone(&self.work);
        let tally = self.tally;
        let has_news = std::mem::replace(&mut self.synced, tally) != tally;
        let stored = on_disk(move || {
            if has_news {
                work.results.sync()?;
            }
            work.claim.update(|batch| batch.tally = tally)
        });
        let batch = stored.await?;
        self.measure().await?;

        if batch.status == Status::Cancelling {
            let why = Flaw::new("batch_cancelled", "The batch was cancelled before this request was answered.");
            self.stop(Status::Cancelled, why);
        } else if id::unix_now() >= batch.expires_at {
            let why = Flaw::new("batch_expired", "The batch expired before this request was answered.");
            self.stop(Status::Expired, why);
        }
        self.check_key();
        if self.work.context.is_leaving() && self.leaving_since.get_or_insert(Instant::now()).elapsed() > LEAVING_GRACE
        {
            self.recall(Recall::ForNow);
        }
        self.take_shares();

        let held_by = self.hindrance().map(|code| code.name().to_owned()).or(self.pause.cause.clone());
        let in_flight = self.flights.len() + self.unsaved.len();
        self.work.context.board.show(Progress {
            waiting: self.waiting.len(),
            in_flight,
            held_by,
            ..Progress::of(&batch)
        });
        Ok(())
    }

    async fn measure(&mut self) -> io::Result<()> {
        if Instant::now() < self.next_measure {
            return Ok(());
        }
        let work = Arc::clone(&self.work);
        let used_bytes = on_disk(move || work.claim.shelf.used_bytes()).await?;
        self.free_bytes = self.work.context.max_per_tenant().saturating_sub(used_bytes);
        self.next_measure = Instant::now() + MEASURE_INTERVAL;
        Ok(())
    }

    /// A tenant's batches leave half of its `max_in_flight` for its other requests.
    fn take_shares(&mut self) {
        let Work { context, batch, .. } = &*self.work;
        self.max_places = context.max_places.div_ceil(context.board.running().max(1));
        let Ok(caller) = authenticate(&context.gateway, batch) else { return };
        self.is_tenant_paused = caller.tenant.is_paused;
        let slots = caller.allowances().filter_map(|allowance| allowance.quota.contract().max_in_flight).min();
        let batches = context.board.running_for(&batch.tenant).max(1);
        self.max_flights = slots.map_or(usize::MAX, |slots| (slots as usize / 2 / batches).max(1));
    }

    /// A key that is only blocked may be mended, so its lines wait.
    fn check_key(&mut self) {
        if let Err(error) = authenticate(&self.work.context.gateway, &self.work.batch)
            && error.code == Code::InvalidApiKey
        {
            let message = format!("The key or token that made the batch was refused. {}", error.message());
            self.stop(Status::Failed, Flaw::new(error.code.name(), message));
        }
    }

    fn stop(&mut self, ending: Status, why: Flaw) {
        self.halt.get_or_insert(Halt { ending, why });
        self.recall(Recall::ForGood);
    }

    fn recall(&mut self, recall: Recall) {
        if self.recall.borrow().is_none() {
            self.recall.send_replace(Some(recall));
        }
    }
}
