//! What a record tells of its request, and `expediter explain`.

use std::time::Duration;

use serde_json::{Value, json};
use shard::wire::digest::{hex, sha256};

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
    let unasked = run(expediter().args(["explain", "nothing", "--admin", &gateway.address])).1;
    assert!(unasked.contains("not every gateway could be asked"), "{unasked}");
}

#[test]
fn each_refusal_says_which_check_made_it_even_with_no_journal() {
    let fleet = quick(1);
    let gateway = Gateway::start(&(pool(&fleet.urls()) + &tenant("a", "tokens_per_second = 1\nburst_tokens = 100")));
    for (key, path, body, words) in [
        ("b", COMPLETIONS, completion(0..9, json!({})), "its API key is unknown"),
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

#[test]
fn a_request_is_found_however_long_it_ran_and_whatever_its_id_looks_like() {
    let gateway = Gateway::start(&(pool(&[""; 0]) + JOURNAL));
    let now = jiff::Timestamp::now();
    let hours_ago = |hours| now - jiff::SignedDuration::from_hours(hours);
    let id_from = |hours, count: u32| format!("{:012x}{count:020x}", hours_ago(hours).as_millisecond());
    // A UUIDv7 starts with a time, as our ids do, but it may be long before the request's.
    let uuid = id_from(70, 0xabc);
    let shouted = id_from(70, 0xdef).to_uppercase();
    let requests = [(id_from(30, 1), "long", 20), (id_from(10, 2), &*uuid, 0), (id_from(10, 3), &*shouted, 0)];
    let mut segment = String::new();
    for (id, request_id, hours) in &requests {
        let time = format!("{:.3}", hours_ago(10));
        let record =
            json!({"v": 1, "id": id, "request_id": request_id, "time": time, "duration_ms": hours * 3_600_000});
        segment += &format!("{record}\n");
    }
    let journal = gateway.folder.path().join("usage");
    std::fs::create_dir_all(&journal).unwrap();
    let name = hours_ago(10).strftime("%Y%m%dT%H0000.000Z-gw-00000000.jsonl").to_string();
    std::fs::write(journal.join(name), segment).unwrap();

    let long = &requests[0].0;
    for (typed, request_id) in [
        (long.clone(), "long"),
        (format!("chatcmpl-{}-0", long.to_uppercase()), "long"),
        ("chatcmpl-long".to_owned(), "long"),
        (uuid.clone(), &uuid),
        (shouted.clone(), &shouted),
    ] {
        assert_eq!(gateway.admin_page(&format!("/requests?id={typed}")).json()[0]["request_id"], request_id);
        let story = gateway.must(&format!("explain {typed}"));
        assert!(story.contains(&format!("Request {request_id}")), "{story}");
        assert!(story.contains(&hours_ago(10).strftime("It ended at %F").to_string()), "{story}");
    }
}

#[test]
fn a_request_that_ran_for_an_hour_is_found_by_the_minute_in_which_it_began() {
    let folder = tempfile::tempdir().unwrap();
    let record =
        json!({"v": 1, "id": "1", "request_id": "mine", "time": "2026-11-18T12:00:20Z", "duration_ms": 3_600_000});
    std::fs::write(folder.path().join("20261118T120000.010Z-gw-00000000.jsonl"), record.to_string()).unwrap();
    let is_found_at = |time| run(expediter().args(["explain", "mine", "--at", time, "--journal"]).arg(folder.path())).0;
    assert!(is_found_at("2026-11-18T11:00") && !is_found_at("2026-11-18T10:59"));
}

#[test]
fn a_late_request_names_who_filled_its_pool_through_any_gateway_but_only_to_an_operator() {
    let mock = Mock::start();
    let config = format!("{}{}{}{JOURNAL}", pool(&[&mock.url]), tenant("job", ""), tenant("chat", ""));
    let (gateway, other) = (Gateway::start(&config), Gateway::start(&config));
    let request = chat(json!({"stream": true}));
    let begin = |gateway: &Gateway, key, first_token_after| {
        let client = gateway.send_as(key, CHAT, &request);
        let mut stream = mock.next().begin_stream();
        std::thread::sleep(first_token_after);
        stream.event(Exchange::token("Hi"));
        (client, stream)
    };
    let end = |(mut client, stream): (Connection, Exchange)| {
        stream.end_stream(900, 1);
        client.reply()
    };
    // Jobs that had yet to start would be in the forecast, and then the chat would be no later than that.
    let jobs = [&gateway, &other, &other].map(|gateway| begin(gateway, "job", Duration::ZERO));
    // A record's times are cut to the millisecond.
    std::thread::sleep(Duration::from_millis(20));
    let reply = end(begin(&gateway, "chat", Duration::from_secs(1)));
    assert!(!reply.text().contains("job"));

    let explain = |place: &[&str]| {
        let (is_found, story) = run(expediter().args(["explain", reply.header("x-request-id").unwrap()]).args(place));
        assert!(is_found, "{story}");
        story
    };
    let admins = ["--admin", &format!("{},{}", gateway.admin, other.admin)];
    gateway.records(1);
    let story = explain(&admins);
    assert!(story.contains("may have been running then, of job (3 sequences)."), "{story}");

    for job in jobs {
        end(job);
    }
    gateway.records(2);
    other.records(2);
    let journals = [&gateway, &other].map(|gateway| gateway.folder.path().join("usage").display().to_string());
    for place in [&admins[..], &["--journal", &journals[0], &journals[1]]] {
        let story = explain(place);
        assert!(story.contains("since ended, of job (3 requests, 100% of the tokens)."), "{story}");
    }
    assert_eq!(gateway.admin_page("/crowd?pool=p&at=never").status(), 400);
    for edge in [jiff::Timestamp::MIN, jiff::Timestamp::MAX] {
        assert_eq!(gateway.admin_page(&format!("/crowd?pool=p&at={edge}")).json()["ended"], json!({}));
        assert_eq!(gateway.admin_page(&format!("/requests?from={edge}&to={edge}")).json(), json!([]));
    }
}

#[test]
fn a_refusal_that_no_limit_made_has_its_cause_its_tenant_and_its_key() {
    let gateway = Gateway::start(&format!("{STATE}{}{}{JOURNAL}", pool(&[""; 0]), tenant("a", "")));
    let add = |secret: &str, flags: &str| {
        let digest = hex(&sha256(secret.as_bytes()));
        gateway.must(&format!("key add --tenant a --sha256 {digest}{flags}"));
        digest[..12].to_owned()
    };
    let (revoked, expired) = (add("revoked", ""), add("expired", " --expires 1s"));
    gateway.must(&format!("key revoke {revoked}"));
    eventually("the key expires", || gateway.must("key list").contains("expired").then_some(()));
    for (secret, id, words) in [("revoked", &revoked, "had been revoked"), ("expired", &expired, "had expired")] {
        let reply = gateway.post_as(secret, CHAT, &chat(json!({})));
        assert_eq!(reply.status(), 401);
        let story = gateway.must(&format!("explain {}", reply.header("x-request-id").unwrap()));
        assert!(story.contains(words) && story.contains(&format!("tenant a, key {id}")), "{story}");
        gateway.await_log(&format!(r#""check":"{secret}_key","tenant":"a","key_id":"{id}""#));
    }
    assert_eq!(gateway.post_as("a", CHAT, &chat(json!({"model": "gpt-9"}))).status(), 404);
    assert_eq!(gateway.post_as("a", CHAT, &chat(json!({}))).status(), 503);
    let expected = json!([
        {"cause": "expired_key", "key_id": expired, "count": 1},
        {"cause": "model_not_found", "key_id": null, "count": 1},
        {"cause": "no_healthy_replica", "key_id": null, "count": 1},
        {"cause": "revoked_key", "key_id": revoked, "count": 1},
    ]);
    gateway.await_status("/tenants/a/recent/other_refusals", expected);
    // Whoever has a dead key adds nothing to its tenant's bill.
    gateway.records(2);
}
