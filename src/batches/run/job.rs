//! Takes one batch from wherever it stands to its end, or as far as this gateway gets before it stops.

use std::io;
use std::sync::Arc;

use super::pump::{Pump, Pumped};
use super::work::Work;
use crate::batches::batch::{Batch, Flaw, Status, Tally};
use crate::batches::context::{Context, on_disk};
use crate::batches::id;
use crate::batches::input::{Input, Plan, Position, Rules};
use crate::batches::results::{LineResult, Results};
use crate::batches::store::Claim;

pub async fn run(context: &Arc<Context>, claim: Arc<Claim>, batch: Batch) -> io::Result<()> {
    if batch.ending.is_none() && !run_until_sealed(context, &claim, batch).await? {
        return Ok(());
    }
    let ended = on_disk(move || {
        let batch = claim.publish()?;
        claim.clear_away()?;
        io::Result::Ok(batch)
    });
    let Batch { id, tenant, status, tally: Tally { counts, .. }, .. } = ended.await?;
    tracing::info!(batch = id, tenant, ?status, counts.completed, counts.failed, "a batch has ended");
    Ok(())
}

/// False if the batch is left for another gateway.
async fn run_until_sealed(context: &Arc<Context>, claim: &Arc<Claim>, batch: Batch) -> io::Result<bool> {
    let turn = context.checking.acquire().await.map_err(io::Error::other)?;
    if context.is_leaving() {
        return Ok(false);
    }
    let own_context = Arc::clone(context);
    let own_claim = Arc::clone(claim);
    let Some((work, lines)) = on_disk(move || prepare(own_context, own_claim, &batch)).await? else { return Ok(true) };
    drop(turn);

    let work = Arc::new(work);
    let pumped = Pump::new(Arc::clone(&work), lines).run().await?;
    if pumped.halt.is_none() && !pumped.unanswered.is_empty() {
        return Ok(false);
    }
    on_disk(move || seal(&work, pumped)).await?;
    Ok(true)
}

/// Gives the lines that have no result yet, or else seals the batch for its flaws.
fn prepare(context: Arc<Context>, claim: Arc<Claim>, batch: &Batch) -> io::Result<Option<(Work, Vec<Position>)>> {
    let input = Input::open(&claim.input())?;
    let Plan { model, mut lines } = match input.plan(&rules(&context, batch))? {
        Ok(plan) => plan,
        Err(flaws) => {
            claim.update(|batch| {
                batch.errors = flaws;
                batch.seal(Status::Failed, id::unix_now());
            })?;
            return Ok(None);
        }
    };
    let (results, mut recovered) = Results::open(&claim.output(), &claim.errors())?;
    recovered.tally.counts.total = lines.len() as u64;
    lines.retain(|line| !recovered.done.contains(&line.number));
    let batch = claim.update(|batch| {
        batch.model = model;
        batch.tally = recovered.tally;
        if batch.status == Status::Validating {
            batch.status = Status::InProgress;
            batch.in_progress_at = Some(id::unix_now());
        }
    })?;
    Ok(Some((Work { context, claim, batch, input, results }, lines)))
}

/// A file that has passed once is not held to the limits of the gateway that takes it over.
fn rules(context: &Context, batch: &Batch) -> Rules {
    let endpoint = batch.endpoint.clone();
    if batch.in_progress_at.is_some() {
        return Rules { endpoint, max_lines: usize::MAX, max_line_bytes: usize::MAX };
    }
    let max_line_bytes = context.gateway.table.load().limits.max_body;
    Rules { endpoint, max_lines: context.config.max_lines.get() as usize, max_line_bytes }
}

/// Gives each line that is left its error, and notes how the batch is to end.
fn seal(work: &Work, Pumped { mut tally, mut unanswered, halt }: Pumped) -> io::Result<()> {
    if let Some(halt) = halt
        && !unanswered.is_empty()
    {
        // The next gateway must not take these errors for results, and call the batch completed.
        work.claim.update(|batch| batch.halt = Some(halt.clone()))?;
        unanswered.sort_unstable_by_key(|position| position.number);
        work.results.append(unanswered.iter().map(|position| give_up(work, *position, &halt.why)))?;
        let before = tally.counts;
        tally.counts.failed += unanswered.len() as u64;
        work.context.board.count_lines(before, tally.counts);
    }
    work.results.sync()?;
    let output_file_id = (tally.counts.completed > 0).then(|| id::new(id::FILE)).transpose()?;
    let error_file_id = (tally.counts.failed > 0).then(|| id::new(id::FILE)).transpose()?;
    work.claim.update(|batch| {
        batch.tally = tally;
        batch.output_file_id = output_file_id;
        batch.error_file_id = error_file_id;
        let mut ending = Status::Completed;
        if let Some(halt) = batch.halt.take() {
            ending = halt.ending;
            if ending == Status::Failed {
                batch.errors.push(halt.why);
            }
        }
        batch.seal(ending, id::unix_now());
    })?;
    Ok(())
}

fn give_up(work: &Work, position: Position, why: &Flaw) -> io::Result<LineResult> {
    let custom_id = work.input.with_request(position, |request| request.custom_id)?;
    Ok(LineResult::unanswered(&work.subject(position, custom_id), why))
}
