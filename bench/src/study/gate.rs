//! The simple gate on whole sessions, which is much like llm-d's port of ThunderAgent.
//!
//! A session holds room on one replica for its whole history, and its turns go there at once. Others wait in order,
//! until one has been idle for a lease. After its patience, a turn takes the room of idle sessions.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use loadgen::engine::{self, Server};
use scheduler::Time;

use super::job::{Job, JobId};
use super::router::{Decision, End, Router};

const ROOM_SHARE: f64 = 0.8;
const LEASE: Duration = Duration::from_secs(30);
const PATIENCE: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub struct SimpleGate {
    rooms: Vec<i64>,
    residents: BTreeMap<u64, Resident>,
    waiting: VecDeque<Job>,
    /// The session of each job that runs.
    running: BTreeMap<JobId, u64>,
    decisions: Vec<(JobId, Decision)>,
    next_poll: Time,
}

struct Resident {
    replica: usize,
    tokens: i64,
    admitted: Time,
    idle_since: Option<Time>,
}

impl SimpleGate {
    pub fn new(engines: &[engine::Config]) -> Self {
        Self {
            rooms: engines.iter().map(|config| (config.kv_tokens as f64 * ROOM_SHARE) as i64).collect(),
            residents: BTreeMap::new(),
            waiting: VecDeque::new(),
            running: BTreeMap::new(),
            decisions: Vec::new(),
            next_poll: Time::ZERO,
        }
    }

    fn free(&self, replica: usize) -> i64 {
        let on_it = self.residents.values().filter(|resident| resident.replica == replica);
        self.rooms[replica] - on_it.map(|resident| resident.tokens).sum::<i64>()
    }

    /// Sessions are sent away, the longest resident first, until some replica has room.
    fn make_room(&mut self, tokens: i64, least_idle: Duration, now: Time) -> Option<usize> {
        let may_go = |resident: &Resident| resident.idle_since.is_some_and(|since| since + least_idle <= now);
        let most_free = |replica: &usize| {
            let leaving = self.residents.values().filter(|it| it.replica == *replica && may_go(it));
            self.free(*replica) + leaving.map(|resident| resident.tokens).sum::<i64>()
        };
        let replica = (0..self.rooms.len()).filter(|it| most_free(it) >= tokens).max_by_key(|it| self.free(*it))?;
        while self.free(replica) < tokens {
            let leaving = self.residents.iter().filter(|(_, it)| it.replica == replica && may_go(it));
            let (&session, _) = leaving.min_by_key(|(_, resident)| resident.admitted)?;
            self.residents.remove(&session);
        }
        Some(replica)
    }

    fn send(&mut self, job: &Job, replica: usize, admitted: Time) {
        let resident = Resident { replica, tokens: job.prompt().tokens.into(), admitted, idle_since: None };
        self.residents.insert(session_of(job), resident);
        self.running.insert(job.id, session_of(job));
        self.decisions.push((job.id, Decision::Send(replica, engine::Leg::Whole)));
    }
}

fn session_of(job: &Job) -> u64 {
    job.session.expect("the gate gets only agents")
}

impl Router for SimpleGate {
    fn scrape_interval(&self) -> Option<Duration> {
        None
    }

    fn handle_arrival(&mut self, job: Job) {
        match self.residents.get(&session_of(&job)) {
            Some(&Resident { replica, admitted, .. }) => self.send(&job, replica, admitted),
            None => {
                self.next_poll = job.at;
                self.waiting.push_back(job);
            }
        }
    }

    fn handle_token(&mut self, _job: JobId, _tokens: u64, _now: Time) {}

    fn handle_end(&mut self, job: JobId, _end: End, now: Time) {
        let session = self.running.remove(&job).expect("agents wait for as long as it takes");
        self.residents.get_mut(&session).expect("only an idle session goes").idle_since = Some(now);
    }

    fn handle_scrape(&mut self, _servers: &[Server], _now: Time) {}

    fn handle_health(&mut self, _replica: usize, _healthy: bool, _now: Time) {}

    fn poll(&mut self, now: Time) -> Vec<(JobId, Decision)> {
        if now >= self.next_poll {
            self.next_poll = now + POLL_INTERVAL;
            while let Some(job) = self.waiting.front().cloned() {
                let least_idle = if now >= job.at + PATIENCE { Duration::ZERO } else { LEASE };
                let Some(replica) = self.make_room(job.prompt().tokens.into(), least_idle, now) else { break };
                self.send(&job, replica, now);
                self.waiting.pop_front();
            }
        }
        std::mem::take(&mut self.decisions)
    }

    fn next_deadline(&self) -> Option<Time> {
        Some(self.next_poll)
    }

    fn holds_nothing(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }
}
