//! Claims the open batches that no gateway is running.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

use super::job;
use super::work::authenticate;
use crate::batches::batch::{Batch, Status};
use crate::batches::board::Progress;
use crate::batches::context::{Context, on_disk};
use crate::batches::id;
use crate::batches::store::{Claim, OpenBatch};

/// How soon a dead gateway's batches are taken over.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// Each holds 24 bytes for each of its lines. Further batches wait, the oldest first.
const MAX_RUNNING: usize = 64;
const MAX_RUNNING_PER_TENANT: usize = 8;
/// After the disk has failed a batch. Each try may throw away the answers that it could not store.
const RETRY_PAUSE: Duration = Duration::from_secs(30);
/// For so many seconds, a new batch is left to the gateways that know its key. This one may be about to hear of it.
const NEW_KEY_SECONDS: u64 = 60;

struct Intake<'a> {
    context: &'a Arc<Context>,
    /// Each gives its batch's id, and how the run went.
    jobs: JoinSet<(String, io::Result<()>)>,
    /// The batches that are running here, and those that are not to be tried before some time.
    taken: HashMap<String, Option<Instant>>,
}

pub async fn take_up_batches(context: &Arc<Context>) {
    let mut intake = Intake { context, jobs: JoinSet::new(), taken: HashMap::new() };
    loop {
        if !context.is_leaving()
            && let Err(error) = intake.look().await
        {
            context.board.report(format!("cannot look for open batches: {error}"));
        }
        tokio::select! {
            Some(joined) = intake.jobs.join_next() => {
                let (id, outcome) = joined.expect("a panic in a batch ends the process");
                intake.note_end(id, outcome);
            }
            () = context.changed.notified() => {}
            () = tokio::time::sleep(LOOK_INTERVAL) => {}
        }
    }
}

impl Intake<'_> {
    async fn look(&mut self) -> io::Result<()> {
        self.taken.retain(|_, retry| retry.is_none_or(|time| Instant::now() < time));
        let store = self.context.store.clone();
        let open = on_disk(move || store.open_batches()).await?;
        self.context.board.set_open(open.len());
        for batch in open {
            if self.taken.contains_key(&batch.id) {
                continue;
            }
            let id = batch.id.clone();
            match on_disk(move || claim(batch)).await {
                Ok(Some((claim, batch))) if self.wants(&batch) => self.start(claim, batch),
                Ok(_) => {}
                Err(error) => self.note_end(id, Err(error)),
            }
        }
        Ok(())
    }

    fn wants(&self, batch: &Batch) -> bool {
        let context = self.context;
        if context.is_leaving() {
            return false;
        }
        // One that has only to be ended need not wait for its turn.
        let now = id::unix_now();
        if batch.status == Status::Cancelling || batch.ending.is_some() || now >= batch.expires_at {
            return true;
        }
        let is_new = now < batch.created_at.saturating_add(NEW_KEY_SECONDS);
        if is_new && authenticate(&context.gateway, batch).is_err() {
            return false;
        }
        context.board.running() < MAX_RUNNING && context.board.running_for(&batch.tenant) < MAX_RUNNING_PER_TENANT
    }

    fn start(&mut self, claim: Claim, batch: Batch) {
        self.taken.insert(batch.id.clone(), None);
        self.context.board.show(Progress::of(&batch));
        let context = Arc::clone(self.context);
        self.jobs.spawn(async move {
            let id = batch.id.clone();
            let outcome = job::run(&context, Arc::new(claim), batch).await;
            context.board.remove(&id);
            (id, outcome)
        });
    }

    fn note_end(&mut self, id: String, outcome: io::Result<()>) {
        let Err(error) = outcome else {
            self.taken.remove(&id);
            return;
        };
        self.context.board.report(format!("cannot run {id}: {error}"));
        self.taken.insert(id, Some(Instant::now() + RETRY_PAUSE));
    }
}

fn claim(OpenBatch { id, shelf }: OpenBatch) -> io::Result<Option<(Claim, Batch)>> {
    let Some(claim) = Claim::take(shelf, id)? else { return Ok(None) };
    match claim.load()? {
        Some(batch) if batch.ended_at.is_none() => Ok(Some((claim, batch))),
        _ => {
            claim.clear_away()?;
            Ok(None)
        }
    }
}
