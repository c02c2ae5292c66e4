//! The one line at the top of the page, and the troubles that belong to no target. It is never green while clients suffer.

use scheduler::engine::Rotation;
use serde_json::{Value, json};
use shard::api::error::Code;

use super::Admin;
use super::targets::{self, Facts, State, Verdict};
use super::window::Window;
use crate::fleet::EngineState;

/// These refuse a request before its pool is known, so no pool's figures show them.
const EARLY_REFUSALS: [Code; 5] =
    [Code::TooManyConnections, Code::BuffersFull, Code::JournalUnavailable, Code::KeyBlocked, Code::Internal];

pub fn summary(admin: &Admin, window: &Window, facts: &[Facts]) -> Value {
    let troubles = troubles(admin, window);
    let misses = Vec::from_iter(facts.iter().map(|facts| {
        let (pool, tiers) = (targets::judge(facts), targets::judge_tiers(facts));
        let latencies = tiers.iter().flat_map(|tier| [&tier.ttft, &tier.tpot]);
        let is_missed = |verdict: &&Verdict| verdict.state == State::Missed;
        let any_unserved = tiers.iter().map(|tier| &tier.unserved).chain([&pool.unserved]).find(is_missed);
        // Cost and occupancy are left out, since no client suffers from them.
        latencies.chain(any_unserved).chain([&pool.limited]).filter(is_missed).count()
    }));
    let (missed, failing_pools) = (misses.iter().sum::<usize>(), misses.iter().filter(|count| **count > 0).count());
    let mut parts = Vec::new();
    if missed > 0 {
        let place =
            if facts.len() > 1 { format!(", in {failing_pools} of {} pools", facts.len()) } else { String::new() };
        parts.push(format!("{} missed{place}", plural(missed, "target")));
    }
    parts.extend(troubles.iter().map(|(short, _)| short.clone()));
    parts.dedup();
    let has_verdict = facts.iter().any(|facts| facts.traffic.requests > 0 || !targets::judge_tiers(facts).is_empty());
    let is_busy = facts.iter().any(|facts| facts.waiting > 0 || facts.gauges.sequences > 0.0);
    let (state, text) = match () {
        () if !parts.is_empty() => (State::Missed, parts.join(" · ")),
        () if has_verdict => (State::Met, "No target missed".to_owned()),
        () => (State::Unknown, if is_busy { "No answer yet" } else { "No traffic lately" }.to_owned()),
    };
    json!({"state": state, "text": text, "troubles": Vec::from_iter(troubles.into_iter().map(|(_, long)| long))})
}

/// Each in a few words, and in a sentence.
fn troubles(admin: &Admin, window: &Window) -> Vec<(String, String)> {
    let (running, mut troubles) = (&admin.running, Vec::new());
    let mut add = |short: &str, long: String| troubles.push((short.to_owned(), long));
    admin
        .running
        .gateway
        .unready()
        .inspect(|cause| add("Not ready", format!("This gateway is not ready for traffic: {cause}.")));
    let (mut out, mut files) = (0, Vec::new());
    for pool in running.fleet.pools() {
        let inner = pool.lock();
        for replica in inner.replicas.iter().filter(|replica| !replica.is_removed && !replica.is_drained) {
            let is_out = |engine: &&EngineState| {
                replica.problem_of(engine).is_some() || engine.candidate.rotation != Rotation::In
            };
            out += replica.engines.iter().filter(is_out).count();
        }
        files.extend(inner.listing_problem.clone());
    }
    if out > 0 {
        add(
            &format!("{} out", plural(out, "replica")),
            format!("Out of rotation or on trial: {}. Their pools say why.", plural(out, "replica")),
        );
    }
    files.into_iter().for_each(|cause| add("Replicas file", format!("A replicas_file is not being followed: {cause}")));
    if running.tenants.quotas.status().is_some_and(|redis| redis.is_degraded) {
        add("Redis out of reach", "Redis is out of reach, so quotas are not being shared.".to_owned());
    }
    running.tenants.problems().into_iter().for_each(|problem| add("State", format!("State: {problem}")));
    running
        .journal
        .as_ref()
        .and_then(|journal| journal.status().problem)
        .inspect(|problem| add("Journal", format!("Usage journal: {problem}")));
    for (url, cause) in running.undiscovered() {
        add("Unknown replica", format!("{url} has not said what it serves: {cause}"));
    }
    for (code, count) in
        EARLY_REFUSALS.map(|code| (code.name(), window.errors(code))).into_iter().filter(|(_, count)| *count > 0)
    {
        add(
            "Gateway refuses",
            format!("The gateway has answered {} with {code} lately.", plural(count as usize, "request")),
        );
    }
    troubles
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
