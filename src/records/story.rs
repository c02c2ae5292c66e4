//! Tells a record in plain words. Every field may be missing, since the record may be of an older release.

use serde_json::Value;

/// What each value of `refused_by` means.
const CHECKS: [(&str, &str); 18] = [
    ("tokens_per_second", "its token quota was used up (tokens_per_second)"),
    ("burst_tokens", "it needs more tokens than its quota ever holds (burst_tokens)"),
    ("max_in_flight", "it would have had too many sequences in flight (max_in_flight)"),
    ("requests_per_minute", "there had been too many requests in the last minute (requests_per_minute)"),
    ("budget", "its budget was used up"),
    ("no_key", "it had no API key"),
    ("unknown_key", "its API key is unknown or revoked"),
    ("expired_key", "its API key had expired"),
    ("kv_room", "no replica had KV memory for it"),
    ("adapter_slot", "no replica had a slot for its adapter"),
    ("ttft", "no replica could have started it within the TTFT target"),
    ("tpot", "every replica's batch was at the TPOT target already"),
    ("detour", "the replica that had its prompt cached was full"),
    ("queue", "the queue was full, or too long for its turn to come in time"),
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

const ENDS: [(&str, &str); 7] = [
    ("completed", "completed"),
    ("left", "was left by the client"),
    ("replica_unreachable", "could not connect"),
    ("replica_failed", "broke off or sent no answer"),
    ("replica_timeout", "fell silent"),
    ("engine_error", "got an error from the engine"),
    ("adapter_unavailable", "could not load the adapter"),
];

/// The first sentence says what came of the request, and the second, if it waited, where most of that time went.
pub fn tell(record: &Value) -> Vec<String> {
    let tries = record["tries"].as_array().map_or(&[][..], Vec::as_slice);
    let mut story = vec![outcome(record)];
    story.extend(largest_part(record, tries));
    story.push(origin(record));
    for moved in record["moves"].as_array().into_iter().flatten() {
        let cause = lookup(
            &[("down", "was down"), ("full", "was full"), ("context", "has too short a context")],
            &moved["cause"],
        );
        story.push(format!("It left the pool {}, which {cause}.", text(&moved["pool"])));
    }
    story.extend(
        record["queue_ms"].as_f64().filter(|ms| *ms >= 1.0).map(|ms| format!("It waited {} for a replica.", time(ms))),
    );
    story.extend(tries.iter().map(attempt));
    if let Some(unlisted @ 1..) = record["attempts"].as_u64().and_then(|all| all.checked_sub(tries.len() as u64)) {
        story.push(format!(
            "Attempts that the record does not describe: {unlisted}. The last was on {}.",
            text(&record["replica"])
        ));
    }
    story.extend(bill(record));
    story
}

fn outcome(record: &Value) -> String {
    let (whole, code) = (time(number(&record["duration_ms"])), text(&record["error_code"]));
    let first = record["ttft_ms"].as_f64().map(|ms| format!(", with its first token after {}", time(ms)));
    let (own, check) = text(&record["refused_by"])
        .strip_prefix("key.")
        .map_or(("", record["refused_by"].clone()), |check| (" That limit is the key's own.", check.into()));
    let because =
        CHECKS.iter().find(|(name, _)| check == *name).map(|(_, words)| format!(": {words}")).unwrap_or_default();
    let asked = record["asked"].as_str().map(|asked| format!(" It asked for {asked:?}.")).unwrap_or_default();
    match text(&record["outcome"]) {
        "completed" => format!("It completed in {whole}{}.", first.unwrap_or_default()),
        "cancelled" => format!("Its client left after {whole}{}.", first.unwrap_or(", before any output".into())),
        "rejected" => format!("It was refused after {whole} with {} {code}{because}.{own}{asked}", record["status"]),
        _ => format!("It failed after {whole} with {code}{}{because}.", first.unwrap_or_default()),
    }
}

fn largest_part(record: &Value, tries: &[Value]) -> Option<String> {
    let wait = record["ttft_ms"].as_f64().or(record["duration_ms"].as_f64())?;
    let (received, prepared) = (number(&record["received_ms"]), record["prepared_ms"].as_f64());
    let mut parts = vec![
        (received, "for its body to arrive".to_owned()),
        (
            prepared.map_or(0.0, |ms| ms - received),
            "in the gateway, to count its prompt and check its quota".to_owned(),
        ),
        (number(&record["queue_ms"]), "in the gateway's queue, since no replica could take it".to_owned()),
    ];
    let mut failed = 0.0;
    for attempt in tries.iter().filter(|attempt| number(&attempt["start_ms"]) < wait) {
        let (replica, forecast) = (text(&attempt["replica"]), &attempt["forecast"]);
        let mut left = attempt["first_token_ms"].as_f64().unwrap_or(number(&attempt["duration_ms"]));
        if attempt["first_token_ms"].is_null() && !["completed", "left"].contains(&text(&attempt["end"])) {
            failed += left;
            continue;
        }
        let is_answer =
            attempt["first_token_ms"].is_null() && attempt["end"] == "completed" && attempt["part"] != "prefill";
        let own =
            if attempt["part"] == "decode" { "to fetch its prefill to" } else { "to prefill what was not cached on" };
        let rest =
            if is_answer { "to generate its unstreamed answer on" } else { "beyond the work that we knew of on" };
        let known =
            [(number(&forecast["backlog_ms"]), "behind others' prefill on"), (number(&forecast["prefill_ms"]), own)];
        let step = number(&forecast["ttft_ms"]) - known[0].0 - known[1].0;
        for (most, words) in
            known.into_iter().chain([(step.max(0.0), "for the usual start of an answer on"), (left, rest)])
        {
            parts.push((left.min(most), format!("{words} {replica}")));
            left -= left.min(most);
        }
    }
    parts.push((failed, "on attempts that failed".to_owned()));
    let (most, words) =
        parts.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(most, _)| *most >= 1.0 && 4.0 * most > wait)?;
    Some(format!("The largest part of its wait was {} {words}.", time(most)))
}

fn origin(record: &Value) -> String {
    let parts = [
        ("tenant", "tenant"),
        ("key", "key_id"),
        ("user", "user"),
        ("address", "client"),
        ("agent", "agent"),
        ("route", "route"),
        ("model", "model"),
        ("pool", "pool"),
        ("tier", "tier"),
        ("gateway", "gateway"),
        ("trace", "trace_id"),
    ];
    let named = parts.iter().filter_map(|(name, field)| Some(format!("{name} {}", record[field].as_str()?)));
    let size = match (record["prompt_tokens"].as_u64(), record["body_bytes"].as_u64()) {
        (Some(tokens), _) => format!(" Its prompt had {tokens} tokens."),
        (None, Some(bytes @ 1..)) => format!(" Its body had {bytes} bytes."),
        _ => String::new(),
    };
    format!("It ended at {}, and had {}.{size}", text(&record["time"]), Vec::from_iter(named).join(", "))
}

fn attempt(attempt: &Value) -> String {
    let (forecast, task) = (
        &attempt["forecast"],
        lookup(&[("prefill", " for its prefill"), ("decode", " for its answer")], &attempt["part"]),
    );
    let times = [("headers", "headers_ms"), ("a first token", "first_token_ms")];
    let had = Vec::from_iter(
        times.iter().filter_map(|(what, field)| Some(format!("had {what} after {}, ", time(attempt[field].as_f64()?)))),
    );
    let status = attempt["status"]
        .as_u64()
        .filter(|status| *status != 200)
        .map(|status| format!(" (HTTP {status})"))
        .unwrap_or_default();
    format!(
        "After {} it went to {}{task}, because {}. The forecast was a first token in {}, with {} tokens cached. That attempt {}{}{}{status} after {}.",
        time(number(&attempt["start_ms"])),
        text(&attempt["replica"]),
        lookup(&REASONS, &attempt["reason"]),
        time(number(&forecast["ttft_ms"])),
        forecast["cached_tokens"],
        had.concat(),
        if had.is_empty() { "" } else { "and " },
        lookup(&ENDS, &attempt["end"]),
        time(number(&attempt["duration_ms"])),
    )
}

fn bill(record: &Value) -> Option<String> {
    let (input, output) = (record["input_tokens"].as_u64()?, record["output_tokens"].as_u64()?);
    let cached =
        record["cached_tokens"].as_u64().map(|tokens| format!(", {tokens} of them cached,")).unwrap_or_default();
    let pace = record["ttft_ms"]
        .as_f64()
        .filter(|_| output > 1)
        .map(|first| (number(&record["duration_ms"]) - first) / (output - 1) as f64);
    let pace = pace.map(|ms| format!(" Each token after the first took {}.", time(ms))).unwrap_or_default();
    let estimated = if record["estimated"] == true { ", by our own estimate" } else { "" };
    (input + output > 0)
        .then(|| format!("It was billed for {input} tokens in{cached} and {output} out{estimated}.{pace}"))
}

/// A name that the table lacks stands for itself.
fn lookup<'a>(table: &[(&str, &'a str)], name: &'a Value) -> &'a str {
    table.iter().find(|(known, _)| name == known).map_or(text(name), |(_, words)| words)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_default()
}

fn time(ms: f64) -> String {
    match ms {
        ..10.0 => format!("{ms:.1} ms"),
        ..1000.0 => format!("{ms:.0} ms"),
        _ => format!("{:.2} s", ms / 1000.0),
    }
}
