//! Tells a record in plain words. The record may be of another release, so any name in it may be unknown.

use jiff::{SignedDuration, Timestamp};
use shard::reporting::record::Part;

use super::line::{Count, HeldUp, Line, LineAttempt};

/// A shorter wait, or a shorter time for each token, is not put down to anybody. It is the default TPOT target.
const NOTICEABLE_MS: f64 = 50.0;

/// What each value of `refused_by` means.
const CHECKS: &[(&str, &str)] = &[
    ("tokens_per_second", "its token quota was used up (tokens_per_second)"),
    ("burst_tokens", "it needs more tokens than its quota ever holds (burst_tokens)"),
    ("max_in_flight", "it would have had too many sequences in flight (max_in_flight)"),
    ("requests_per_minute", "there had been too many requests in the last minute (requests_per_minute)"),
    ("budget", "its budget was used up"),
    ("no_key", "it had no API key"),
    ("unknown_key", "its API key is unknown"),
    ("revoked_key", "its API key had been revoked"),
    ("expired_key", "its API key had expired"),
    ("malformed_token", "its token was not a well-formed JWT"),
    ("bad_algorithm", "its token was signed with an algorithm that is not accepted"),
    ("wrong_issuer", "its token was from another issuer"),
    ("unknown_signing_key", "its token was not signed with a present key of the provider's"),
    ("bad_signature", "its token's signature was not valid"),
    ("wrong_audience", "its token was for another audience"),
    ("expired_token", "its token had expired"),
    ("early_token", "its token was not valid yet"),
    ("bad_claim", "a claim of its token was missing or not valid"),
    ("unknown_tenant", "its token named a tenant that does not exist"),
    ("kv_room", "no replica had KV memory for it"),
    ("adapter_slot", "no replica had a slot for its adapter"),
    ("ttft", "no replica could have started it within the TTFT target"),
    ("tpot", "every replica's batch was at the TPOT target already"),
    ("detour", "the replica that had its prompt cached was full"),
    ("saturated", "more requests would have got no more done on any replica"),
    ("sessions", "it would have pushed out agents' sessions that were about to return"),
    ("leeway", "it is background work, and would have left too little room for higher tiers"),
    ("higher_tier", "requests of a higher tier were being refused"),
    ("queue", "the queue was full, or too long for its turn to come in time"),
    ("gateway_busy", "the gateway had more requests than its cores could take"),
    ("no_healthy_replica", "no replica was in rotation"),
    ("context_length_exceeded", "its prompt is too long for the model"),
    ("model_not_found", "the model does not exist, or the tenant may not use it"),
    ("route_not_found", "there is no such route"),
];

/// Why a replica was chosen.
const REASONS: [(&str, &str); 13] = [
    ("only_one", "it was the only one that could take the request"),
    ("test", "it was in doubt, and due a test"),
    ("other_was_full", "a better one could not take the request"),
    ("fewer_failures", "the others had failed lately"),
    ("adapter", "it had the adapter in a slot"),
    ("cache", "it had more of the prompt cached"),
    ("less_prefill", "it had less prefill ahead"),
    ("lighter_batch", "it had a lighter batch"),
    ("faster", "its steps were faster"),
    ("long_prefill", "long prefills gather on a few replicas"),
    ("zone", "it is in the gateway's zone"),
    ("tie", "it was as good as any other"),
    ("split", "prefill cost less there than on the replica that answers"),
];

const ENDS: &[(&str, &str)] = &[
    ("completed", "completed"),
    ("left", "was left by the client"),
    ("gave_way_memory", "gave way to higher tiers' need for KV memory"),
    ("gave_way_steps", "gave way to a higher tier's TPOT target"),
    ("gave_way_sequences", "gave way to higher tiers' need for a place among the running sequences"),
    ("gave_way_adapter", "gave way to a higher tier's need for an adapter's slot"),
    ("replica_unreachable", "could not connect"),
    ("replica_failed", "broke off or sent no answer"),
    ("replica_timeout", "fell silent"),
    ("engine_error", "got an error from the engine"),
    ("adapter_unavailable", "could not load the adapter"),
];

/// Why a request left a pool.
const LACKS: [(&str, &str); 3] = [("down", "was down"), ("full", "was full"), ("context", "has too short a context")];

/// The first sentence says what came of the request, and the second, if it waited, where most of that time went.
pub fn tell(line: &Line) -> Vec<String> {
    let attempts = line.tries.as_deref().unwrap_or_default();
    let mut story = vec![outcome(line)];
    if let Some(part) = largest_part(line, attempts) {
        story.push(format!("The largest part of its wait was {} {}.", time(part.ms), part.words));
    }
    story.push(origin(line));
    for moved in line.moves.iter().flatten() {
        story.push(format!("It left the pool {}, which {}.", moved.pool, words_or_name(&LACKS, &moved.cause)));
    }
    if line.queue_ms >= 1.0 {
        story.push(format!("It waited {} for a replica.", time(line.queue_ms)));
    }
    story.extend(attempts.iter().map(attempt));
    let unlisted = line.attempts.0.saturating_sub(attempts.len() as u64);
    if unlisted > 0 {
        let replica = line.replica.as_deref().unwrap_or_default();
        story.push(format!("Attempts that the record does not describe: {unlisted}. The last was on {replica}."));
    }
    if line.input_tokens.0 > 0 || line.output_tokens.0 > 0 {
        story.push(bill(line));
    }
    story
}

/// The moment at which other requests were most in this one's way, if they were.
pub fn held_up(line: &Line) -> Option<HeldUp> {
    let attempts = line.tries.as_deref().unwrap_or_default();
    let prepared_ms = line.prepared_ms?;
    let was_full = line.moves.iter().flatten().find(|moved| moved.cause == "full");
    let is_engines_wait =
        largest_part(line, attempts).is_some_and(|part| part.is_for_others && part.ms >= NOTICEABLE_MS);
    let gave_way = attempts.iter().find(|attempt| attempt.end.starts_with("gave_way"));
    let after_ms = if was_full.is_some() {
        prepared_ms
    } else if let Some(attempt) = gave_way {
        attempt.start_ms + attempt.duration_ms
    } else if line.error_code.as_deref() == Some("overloaded") || line.queue_ms >= NOTICEABLE_MS {
        prepared_ms + line.queue_ms / 2.0
    } else if is_engines_wait {
        attempts.last()?.start_ms
    } else if tpot_ms(line)? > NOTICEABLE_MS {
        line.ttft_ms?.midpoint(line.duration_ms)
    } else {
        return None;
    };
    let end: Timestamp = line.time.parse().ok()?;
    let before_end = SignedDuration::from_millis((line.duration_ms - after_ms) as i64);
    let pool = was_full.map(|moved| &moved.pool).or(line.pool.as_ref())?;
    Some(HeldUp { pool: pool.to_string(), at: end.checked_sub(before_end).ok()?, except: Some(line.id.to_string()) })
}

fn outcome(line: &Line) -> String {
    let whole = time(line.duration_ms);
    let code = line.error_code.as_deref().unwrap_or_default();
    let first = match line.ttft_ms {
        Some(ms) => format!(", with its first token after {}", time(ms)),
        None => String::new(),
    };
    let refused_by = line.refused_by.as_deref().unwrap_or_default();
    let keys_check = refused_by.strip_prefix("key.");
    let because = match words(CHECKS, keys_check.unwrap_or(refused_by)) {
        Some(words) => format!(": {words}"),
        None => String::new(),
    };
    match &*line.outcome {
        "completed" => format!("It completed in {whole}{first}."),
        "cancelled" if line.ttft_ms.is_none() => format!("Its client left after {whole}, before any output."),
        "cancelled" => format!("Its client left after {whole}{first}."),
        "rejected" => {
            let status = serde_json::json!(line.status);
            let mut text = format!("It was refused after {whole} with {status} {code}{because}.");
            if keys_check.is_some() {
                text += " That limit is the key's own.";
            }
            if let Some(asked) = &line.asked {
                text += &format!(" It asked for {asked:?}.");
            }
            text
        }
        _ => format!("It failed after {whole} with {code}{first}{because}."),
    }
}

/// Some of the time before a request's first token, and where it went.
struct WaitPart {
    ms: f64,
    words: String,
    /// Whether the time may have gone to other requests.
    is_for_others: bool,
}

impl WaitPart {
    fn new(ms: f64, words: impl Into<String>) -> Self {
        Self { ms, words: words.into(), is_for_others: false }
    }
}

/// Gives none unless it took a millisecond, and over a quarter of the wait.
fn largest_part(line: &Line, attempts: &[LineAttempt]) -> Option<WaitPart> {
    let wait_ms = line.ttft_ms.unwrap_or(line.duration_ms);
    let received_ms = line.received_ms.unwrap_or(0.0);
    let preparing_ms = line.prepared_ms.map_or(0.0, |prepared_ms| prepared_ms - received_ms);
    let backlog_ms = line.backlog_ms.unwrap_or(0.0);
    let mut parts = vec![
        WaitPart::new(backlog_ms, "for a core of the gateway, which was behind"),
        WaitPart::new(received_ms - backlog_ms, "for its body to arrive"),
        WaitPart::new(preparing_ms, "in the gateway, to count its prompt and check its quota"),
        WaitPart::new(line.queue_ms, "in the gateway's queue, since no replica could take it"),
    ];
    let mut failed_ms = 0.0;
    let mut stopped_ms = 0.0;
    for attempt in attempts.iter().filter(|attempt| attempt.start_ms < wait_ms) {
        let has_failed = !matches!(&*attempt.end, "completed" | "left");
        if attempt.end.starts_with("gave_way") && attempt.first_token_ms.is_none() {
            stopped_ms += attempt.duration_ms;
        } else if has_failed && attempt.first_token_ms.is_none() {
            failed_ms += attempt.duration_ms;
        } else {
            parts.append(&mut parts_of(attempt, line.output_tokens.0));
        }
    }
    parts.push(WaitPart::new(failed_ms, "on attempts that failed"));
    parts.push(WaitPart::new(stopped_ms, "on attempts that gave way to higher tiers"));
    let largest = parts.into_iter().max_by(|a, b| a.ms.total_cmp(&b.ms))?;
    let is_telling = largest.ms >= 1.0 && 4.0 * largest.ms > wait_ms;
    is_telling.then_some(largest)
}

/// Shares an attempt's wait out among the parts of its forecast, in their order. The last part gets what is left.
fn parts_of(attempt: &LineAttempt, output_tokens: u64) -> Vec<WaitPart> {
    let backlog_ms = attempt.forecast.backlog_ms.0 as f64;
    let prefill_ms = attempt.forecast.prefill_ms.0 as f64;
    let step_ms = (attempt.forecast.ttft_ms.0 as f64 - backlog_ms - prefill_ms).max(0.0);
    let own_prefill = match attempt.part {
        Some(Part::Decode) => "to fetch its prefill to",
        _ => "to prefill what was not cached on",
    };
    let is_unstreamed_answer =
        attempt.first_token_ms.is_none() && attempt.end == "completed" && attempt.part != Some(Part::Prefill);
    let rest = if is_unstreamed_answer {
        "to generate its unstreamed answer on"
    } else {
        "beyond the work that we knew of on"
    };

    let mut left_ms = attempt.first_token_ms.unwrap_or(attempt.duration_ms);
    let mut parts = Vec::new();
    let unstreamed_ms = NOTICEABLE_MS * output_tokens as f64;
    for (most_ms, words, is_for_others) in [
        (backlog_ms, "behind others' prefill on", true),
        (prefill_ms, own_prefill, false),
        (step_ms, "for the usual start of an answer on", false),
        (f64::INFINITY, rest, !is_unstreamed_answer || attempt.duration_ms > unstreamed_ms),
    ] {
        let ms = left_ms.min(most_ms);
        parts.push(WaitPart { ms, words: format!("{words} {}", attempt.replica), is_for_others });
        left_ms -= ms;
    }
    parts
}

fn origin(line: &Line) -> String {
    let address = line.client.map(|address| address.to_string());
    let gateway = if line.gateway.is_empty() { None } else { Some(&*line.gateway) };
    let fields = [
        ("tenant", line.tenant.as_deref()),
        ("key", line.key_id.as_deref()),
        ("user", line.user.as_deref()),
        ("address", address.as_deref()),
        ("agent", line.agent.as_deref()),
        ("route", line.route.as_deref()),
        ("model", line.model.as_deref()),
        ("pool", line.pool.as_deref()),
        ("tier", line.tier.as_deref()),
        ("gateway", gateway),
        ("trace", line.trace_id.as_deref()),
    ];
    let mut known = Vec::new();
    for (name, value) in fields {
        if let Some(value) = value {
            known.push(format!("{name} {value}"));
        }
    }
    let size = match (line.prompt_tokens, line.body_bytes) {
        (Some(Count(tokens)), _) => match &line.prompt_estimate {
            Some(cause) => format!(" Its prompt was estimated at {tokens} tokens ({cause})."),
            None => format!(" Its prompt had {tokens} tokens."),
        },
        (None, Some(Count(bytes @ 1..))) => format!(" Its body had {bytes} bytes."),
        _ => String::new(),
    };
    format!("It ended at {}, and had {}.{size}", line.time, known.join(", "))
}

fn attempt(attempt: &LineAttempt) -> String {
    let task = match attempt.part {
        Some(Part::Prefill) => " for its prefill",
        Some(Part::Decode) => " for its answer",
        Some(Part::Whole) | None => "",
    };
    let reason = words_or_name(&REASONS, &attempt.reason);
    let mut choice = String::new();
    if attempt.held {
        choice += "It was held, because its prefill would have pushed out sessions that were about to return. ";
    }
    choice += &format!("After {} it went to {}{task}, because {reason}.", time(attempt.start_ms), attempt.replica);
    if let (Some(Count(tokens)), Some(Count(idle_ms))) = (attempt.lost_tokens, attempt.idle_ms) {
        let idle = time(idle_ms as f64);
        choice += &format!(" That replica lacked {tokens} tokens of its session, which was last served {idle} before.");
    }

    let ttft = time(attempt.forecast.ttft_ms.0 as f64);
    let Count(cached_tokens) = attempt.forecast.cached_tokens;
    let forecast = format!("The forecast was a first token in {ttft}, with {cached_tokens} tokens cached.");

    let mut course = String::new();
    if let Some(ms) = attempt.headers_ms {
        course += &format!("had headers after {}, ", time(ms));
    }
    if let Some(ms) = attempt.first_token_ms {
        course += &format!("had a first token after {}, ", time(ms));
    }
    if !course.is_empty() {
        course += "and ";
    }
    course += words_or_name(ENDS, &attempt.end);
    if let Some(Count(status)) = attempt.status
        && status != 200
    {
        course += &format!(" (HTTP {status})");
    }
    format!("{choice} {forecast} That attempt {course} after {}.", time(attempt.duration_ms))
}

fn bill(line: &Line) -> String {
    let Count(input) = line.input_tokens;
    let Count(output) = line.output_tokens;
    let cached = match line.cached_tokens {
        Some(Count(tokens)) => format!(", {tokens} of them cached,"),
        None => String::new(),
    };
    let estimated = if line.estimated { ", by our own estimate" } else { "" };
    let mut text = format!("It was billed for {input} tokens in{cached} and {output} out{estimated}.");
    if let Some(tpot_ms) = tpot_ms(line) {
        text += &format!(" Each token after the first took {}.", time(tpot_ms));
    }
    text
}

fn tpot_ms(line: &Line) -> Option<f64> {
    let later_tokens = line.output_tokens.0.checked_sub(1).filter(|tokens| *tokens > 0)?;
    Some((line.duration_ms - line.ttft_ms?) / later_tokens as f64)
}

fn words<'a>(table: &[(&str, &'a str)], name: &str) -> Option<&'a str> {
    table.iter().find(|(known, _)| *known == name).map(|(_, words)| *words)
}

fn words_or_name<'a>(table: &[(&str, &'a str)], name: &'a str) -> &'a str {
    words(table, name).unwrap_or(name)
}

fn time(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.2} s", ms / 1000.0),
    }
}
