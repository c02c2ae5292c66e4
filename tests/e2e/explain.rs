//! What a record tells of its request, and `expediter explain`.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_retried_request_is_found_by_any_of_its_ids_on_any_gateway_and_in_its_journal() {
    let mocks = Mock::serving(2);
    let config = format!("{}{}{JOURNAL}", pool(&[&mocks[0].url, &mocks[1].url]), tenant("acme", ""));
    let (gateway, other, trace) =
        (Gateway::start(&config), Gateway::start(&config), "4bf92f3577b34da6a3ce929d0e0e4736");
    let headers = format!(
        "{}User-Agent: {}\r\nX-Request-Id: mine\r\ntraceparent: 00-{trace}-00f067aa0ba902b7-01\r\n",
        bearer("acme"),
        "a".repeat(999)
    );
    let mut client = gateway.connect();
    client.send(post_bytes(CHAT, &headers, &chat(json!({"stream": true, "user": "ann\u{1b}[2J"}))));
    let first = mocks[0].next();
    let failed = first.replica();
    assert!(first.request.header("traceparent").unwrap().ends_with("00f067aa0ba902b7-01"));
    first.respond(500, "", "{}");
    let mut second = mocks[0].next().begin_stream();
    second.event(Exchange::token("Hi"));
    second.end_stream(7, 3);
    assert_eq!(client.reply().status(), 200);

    let record = gateway.records(1).remove(0);
    let tries = record["tries"].as_array().unwrap();
    assert_eq!(
        [&tries[0]["end"], &tries[0]["replica"], &tries[1]["end"], &tries[1]["reason"]],
        ["engine_error", &failed, "completed", "only_one"]
    );
    assert!(
        tries[1]["first_token_ms"].as_f64() >= tries[1]["headers_ms"].as_f64()
            && tries[1]["forecast"]["ttft_ms"].as_u64() > Some(0)
    );
    assert_eq!((record["agent"].as_str().unwrap().len(), &record["trace_id"]), (200, &json!(trace)));
    assert!(!record.to_string().contains("Hello"));
    gateway.await_log(r#""request_id":"mine""#);

    let (admins, journal) = (format!("{},{}", other.admin, gateway.admin), gateway.folder.path().join("usage"));
    let minute = &record["time"].as_str().unwrap()[..16];
    for search in [&["mine"][..], &[record["id"].as_str().unwrap()], &[trace], &["--tenant", "acme", "--at", minute]] {
        for place in [["--admin", &admins], ["--journal", journal.to_str().unwrap()]] {
            let (is_found, story) = run(expediter().arg("explain").args(search).args(place));
            assert!(is_found && story.matches("Request mine").count() == 1 && story.contains("(HTTP 500)"), "{story}");
            assert!(story.contains("It completed in") && story.contains("user ann\\u{1b}[2J"), "{story}");
        }
    }
    assert!(gateway.order(&["explain", "nothing"]).1.contains("no such request"));
}

#[test]
fn each_refusal_says_which_check_made_it_even_with_no_journal() {
    let fleet = quick(1);
    let gateway = Gateway::start(&(pool(&fleet.urls()) + &tenant("a", "tokens_per_second = 1\nburst_tokens = 100")));
    for (key, path, body, words) in [
        ("b", COMPLETIONS, completion(0..9, json!({})), "its API key is unknown or revoked"),
        ("a", "/v1/nothing", json!({}), "It asked for \"/v1/nothing\""),
        ("a", COMPLETIONS, completion(0..9, json!({"model": "gpt-9"})), "It asked for \"gpt-9\""),
        ("a", COMPLETIONS, completion(0..90, json!({"max_tokens": 20})), "(burst_tokens)"),
        ("a", COMPLETIONS, completion(0..90, json!({"max_tokens": 20})), "Its prompt had 90 tokens"),
        ("a", COMPLETIONS, completion(0..900, json!({})), "pool p"),
    ] {
        let reply = gateway.post_as(key, path, &body);
        let story = gateway.must(&format!("explain {}", reply.header("x-request-id").unwrap()));
        assert!(story.contains("It was refused") && story.contains(words), "{story}");
    }
}

#[test]
fn requests_with_no_valid_key_are_logged_at_a_bounded_rate() {
    let gateway = Gateway::start(&(pool(&[""; 0]) + &tenant("a", "")));
    let (mut client, started) = (gateway.connect(), std::time::Instant::now());
    for _ in 0..300 {
        assert_eq!(client.send(post_bytes(CHAT, &bearer("sk-wrong"), "")).reply().status(), 401);
    }
    gateway.await_log("no valid key");
    let (log, most) = (gateway.log(), 12 + started.elapsed().as_secs() as usize);
    assert!(
        log.matches("no valid key").count() <= most && log.contains("127.0.0.1") && !log.contains("sk-wrong"),
        "{log}"
    );
}

#[test]
fn a_lookup_opens_only_the_segments_of_its_time_and_reads_an_older_releases_records() {
    let folder = tempfile::tempdir().unwrap();
    let id = format!("{:012x}{:020x}", "2026-11-18T11:59:59Z".parse::<jiff::Timestamp>().unwrap().as_millisecond(), 7);
    let record: Value = json!({"v": 1, "id": id, "request_id": "theirs", "time": "2026-11-18T12:00:20.000Z", "tenant": "a", "outcome": "completed", "duration_ms": 21_000});
    // Whoever opens one of these fails.
    for hour in ["20261117T11", "20261118T10", "20261118T21"] {
        std::fs::write(folder.path().join(format!("{hour}0000.000Z-gw-00000000.jsonl")), "BZh9").unwrap();
    }
    std::fs::write(folder.path().join("20261118T120000.010Z-gw-00000000.jsonl"), format!("{{\"v\":1,\"id{record}"))
        .unwrap();
    for search in [&[&*id][..], &["theirs", "--at", "2026-11-18T11:59"]] {
        let (is_found, story) = run(expediter().arg("explain").args(search).arg("--journal").arg(folder.path()));
        assert!(is_found && story.contains("It completed in 21.00 s"), "{story}");
    }
}
