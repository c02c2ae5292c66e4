//! What operators see of this gateway's batches.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Serialize;

use super::batch::{Batch, Counts, Status};

/// A failure is shown for this long. That outlasts the pause before a batch is tried again.
const PROBLEM_SHOWN_FOR: Duration = Duration::from_secs(60);

#[derive(Serialize)]
pub struct BatchesStatus {
    /// In the whole folder.
    pub open: usize,
    pub running: Vec<Progress>,
    pub completed_lines: u64,
    pub failed_lines: u64,
    pub problem: Option<String>,
}

#[derive(Clone, Serialize)]
pub struct Progress {
    pub id: String,
    pub tenant: String,
    pub endpoint: String,
    pub model: Option<String>,
    pub status: Status,
    pub expires_at: u64,
    #[serde(flatten)]
    pub counts: Counts,
    pub waiting: usize,
    pub in_flight: usize,
    /// The code of the refusal that keeps its lines waiting.
    pub held_by: Option<String>,
}

impl Progress {
    pub fn of(batch: &Batch) -> Self {
        Self {
            id: batch.id.clone(),
            tenant: batch.tenant.clone(),
            endpoint: batch.endpoint.clone(),
            model: batch.model.clone(),
            status: batch.status,
            expires_at: batch.expires_at,
            counts: batch.tally.counts,
            waiting: 0,
            in_flight: 0,
            held_by: None,
        }
    }
}

#[derive(Default)]
pub struct Board(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    open: usize,
    running: BTreeMap<String, Progress>,
    completed_lines: u64,
    failed_lines: u64,
    problem: Option<(String, Instant)>,
}

impl Board {
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn status(&self) -> BatchesStatus {
        let entries = self.lock();
        let problem = entries.problem.as_ref().filter(|(_, since)| since.elapsed() < PROBLEM_SHOWN_FOR);
        BatchesStatus {
            open: entries.open,
            running: entries.running.values().cloned().collect(),
            completed_lines: entries.completed_lines,
            failed_lines: entries.failed_lines,
            problem: problem.map(|(text, _)| text.clone()),
        }
    }

    pub fn running(&self) -> usize {
        self.lock().running.len()
    }

    pub fn running_for(&self, tenant: &str) -> usize {
        self.lock().running.values().filter(|batch| batch.tenant == tenant).count()
    }

    pub fn show(&self, progress: Progress) {
        self.lock().running.insert(progress.id.clone(), progress);
    }

    pub fn remove(&self, id: &str) {
        self.lock().running.remove(id);
    }

    pub fn set_open(&self, open: usize) {
        self.lock().open = open;
    }

    pub fn count_lines(&self, before: Counts, after: Counts) {
        let mut entries = self.lock();
        entries.completed_lines += after.completed - before.completed;
        entries.failed_lines += after.failed - before.failed;
    }

    /// A problem that lasts is logged once.
    pub fn report(&self, problem: String) {
        let last = self.lock().problem.replace((problem.clone(), Instant::now()));
        let is_known = last.is_some_and(|(text, since)| text == problem && since.elapsed() < PROBLEM_SHOWN_FOR);
        if !is_known {
            tracing::error!("{problem}");
        }
    }
}
