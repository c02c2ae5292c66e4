//! The one line at the top of the page, and the troubles that belong to no target.
//!
//! The line is never green while clients suffer.

use scheduler::engine::Rotation;
use serde_json::{Value, json};
use shard::api::error::Code;

use super::Admin;
use super::targets::{self, Facts, TargetVerdict, VerdictState};
use super::window::Window;
use crate::fleet::ReplicaState;
use crate::fleet::gossip::Courier;

/// These refuse a request before its pool is known, so no pool's figures show them.
const EARLY_REFUSALS: [Code; 5] =
    [Code::TooManyConnections, Code::BuffersFull, Code::JournalUnavailable, Code::KeyBlocked, Code::Internal];

struct Trouble {
    /// A few words, for the line.
    title: String,
    sentence: String,
}

pub fn summary(admin: &Admin, window: &Window, pools: &[Facts]) -> Value {
    let troubles = troubles(admin, window);
    let mut parts = Vec::new();
    if let Some(misses) = describe_misses(pools) {
        parts.push(misses);
    }
    parts.extend(troubles.iter().map(|trouble| trouble.title.clone()));
    parts.dedup();

    let has_verdict = pools.iter().any(|facts| facts.traffic.requests > 0 || !targets::judge_tiers(facts).is_empty());
    let is_busy = pools.iter().any(|facts| facts.waiting > 0 || facts.gauges.sequences > 0.0);
    let (state, text) = if !parts.is_empty() {
        (VerdictState::Missed, parts.join(" · "))
    } else if has_verdict {
        (VerdictState::Met, "No target missed".to_owned())
    } else if is_busy {
        (VerdictState::Unknown, "No answer yet".to_owned())
    } else {
        (VerdictState::Unknown, "No traffic lately".to_owned())
    };
    let sentences: Vec<_> = troubles.into_iter().map(|trouble| trouble.sentence).collect();
    json!({"state": state, "text": text, "troubles": sentences})
}

fn describe_misses(pools: &[Facts]) -> Option<String> {
    let misses: Vec<_> = pools.iter().map(count_misses).collect();
    let missed = misses.iter().sum();
    if missed == 0 {
        return None;
    }
    let mut text = format!("{} missed", plural(missed, "target"));
    if pools.len() > 1 {
        let failing_pools = misses.iter().filter(|count| **count > 0).count();
        text += &format!(", in {failing_pools} of {} pools", pools.len());
    }
    Some(text)
}

/// Cost and occupancy are left out, since no client suffers from them.
fn count_misses(facts: &Facts) -> usize {
    let is_missed = |verdict: &TargetVerdict| verdict.state == VerdictState::Missed;
    let pool = targets::judge(facts);
    let tiers = targets::judge_tiers(facts);
    let mut count = 0;
    for tier in &tiers {
        count += usize::from(is_missed(&tier.ttft));
        count += usize::from(is_missed(&tier.tpot));
    }
    if is_missed(&pool.unserved) || tiers.iter().any(|tier| is_missed(&tier.unserved)) {
        count += 1;
    }
    if is_missed(&pool.limited) {
        count += 1;
    }
    count
}

fn troubles(admin: &Admin, window: &Window) -> Vec<Trouble> {
    let running = &admin.running;
    let mut troubles = Vec::new();
    let mut add = |title: &str, sentence: String| troubles.push(Trouble { title: title.to_owned(), sentence });
    if let Some(cause) = running.gateway.unready() {
        add("Not ready", format!("This gateway is not ready for traffic: {cause}."));
    }
    let pools = running.fleet.pools();
    let mut out = 0;
    for pool in &pools {
        out += pool.lock().replicas.iter().map(engines_out).sum::<usize>();
    }
    if out > 0 {
        let replicas = plural(out, "replica");
        add(&format!("{replicas} out"), format!("Out of rotation or on trial: {replicas}. Their pools say why."));
    }
    for pool in &pools {
        if let Some(cause) = &pool.lock().listing_problem {
            add("Replicas file", format!("A replicas_file is not being followed: {cause}"));
        }
    }
    if running.tenants.quotas.status().is_some_and(|redis| redis.is_degraded) {
        add(
            "Redis out of reach",
            "Redis is out of reach, so quotas and the fleet's load are not being shared.".to_owned(),
        );
    } else if let Some(problem) = running.courier.as_ref().and_then(Courier::problem) {
        add("Load not shared", format!("The fleet's load is not being shared through Redis: {problem}"));
    }
    for problem in running.tenants.problems() {
        add("State", format!("State: {problem}"));
    }
    if let Some(problem) = running.sign_in().and_then(|sign_in| sign_in.problem()) {
        add("Sign-in", format!("Sign-in: {problem}"));
    }
    if let Some(journal) = &running.journal
        && let Some(problem) = journal.status().problem
    {
        add("Journal", format!("Usage journal: {problem}"));
    }
    if let Some(batches) = &running.batches
        && let Some(problem) = batches.status().problem
    {
        add("Batches", format!("Batches: {problem}"));
    }
    for (url, cause) in running.undiscovered() {
        add("Unknown replica", format!("{url} has not said what it serves: {cause}"));
    }
    for code in EARLY_REFUSALS {
        let count = window.errors(code);
        if count > 0 {
            let requests = plural(count as usize, "request");
            add("Gateway refuses", format!("The gateway has answered {requests} with {} lately.", code.name()));
        }
    }
    troubles
}

/// Those that an operator took out are no trouble.
fn engines_out(replica: &ReplicaState) -> usize {
    if replica.is_removed || replica.is_drained {
        return 0;
    }
    let engines = replica.engines.iter();
    engines.filter(|engine| replica.problem_of(engine).is_some() || engine.candidate.rotation != Rotation::In).count()
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
