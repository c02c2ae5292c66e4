//! One agent of a closed loop, which retries a refusal as the SDKs do.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::JoinSet;

use super::{CHECK_INTERVAL, Flight, Worker};
use crate::load::failure::{Cause, Failure};
use crate::load::tally::Reply;
use crate::workload::{Agent, AgentTurn, Agents, Request};

/// The SDKs take no notice of a longer `Retry-After`.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);

/// The `index`th worker's share of the agents. Turns that are under way at the end are cut off.
pub(super) async fn run_all(worker: &Rc<Worker>, agents: &Agents, index: usize) {
    let mut tasks = JoinSet::new();
    for (number, agent) in (0..).zip(agents.start()).skip(index).step_by(worker.plan.cpus.len()) {
        tasks.spawn_local(run(Rc::clone(worker), agent, number));
    }
    while worker.start.elapsed() < worker.plan.end() && !worker.progress.is_stopped() {
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
    tasks.shutdown().await;
    let mut tally = worker.tally.borrow_mut();
    tally.ended_early = worker.progress.is_stopped();
    tally.last_end = tally.last_end.min(worker.start.elapsed());
}

/// Runs until it is dropped. A turn is timed from its first try.
async fn run(worker: Rc<Worker>, mut agent: Agent, number: u32) {
    let plan = &worker.plan;
    loop {
        let AgentTurn { pause, session, request } = agent.next_turn();
        tokio::time::sleep(pause).await;
        let tenant = number % plan.keys.len().max(1) as u32;
        let flight = worker.open(number as usize, Request { at: worker.start.elapsed(), tenant, ..request });
        let outcome = send(&worker, &flight, session).await;
        worker.flights.borrow_mut().remove(&(number as usize));
        worker.settle(&worker.as_counted(&flight.request), outcome);
    }
}

async fn send(worker: &Worker, flight: &Flight, session: u64) -> Result<Reply, Failure> {
    let mut retries = 0;
    loop {
        let failure = match worker.try_once(flight, Some(session), fastrand::usize(..worker.plan.targets.len())).await {
            Ok(reply) => return Ok(reply),
            Err(failure) => failure,
        };
        let may_pass = matches!(failure.cause, Cause::Status(408 | 429 | 500..) | Cause::Connect | Cause::Timeout);
        if !may_pass || retries == Agents::MAX_RETRIES {
            return Err(failure);
        }
        let told = failure.retry_after.filter(|wait| *wait <= MAX_RETRY_AFTER);
        flight.failure.set(Some(failure));
        tokio::time::sleep(told.unwrap_or(Agents::backoff(retries))).await;
        flight.failure.set(None);
        retries += 1;
    }
}
