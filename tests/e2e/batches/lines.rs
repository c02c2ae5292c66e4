//! From a file's lines to their results.

use serde_json::{Value, json};

use super::client::*;
use crate::support::*;

#[test]
fn each_endpoint_goes_from_upload_to_results_and_bills() {
    let fleet = quick(2);
    on_both_drivers(|shards| {
        let gateway = Gateway::start(&config(&fleet.urls(), shards));
        let client = Client::of(&gateway);
        let endpoints = [
            (CHAT, chat(json!({"max_tokens": 2, "stream": true})), "choices"),
            (COMPLETIONS, completion(0..9, json!({})), "choices"),
            ("/v1/responses", json!({"model": "m", "input": "Hello", "max_output_tokens": 2}), "output"),
            ("/v1/embeddings", json!({"model": "m", "input": "Hello ".repeat(3000)}), "data"),
        ];
        let started = endpoints.map(|(endpoint, body, answer)| {
            let content = ["x", "y", "z"].map(|id| line(id, endpoint, &body)).join("\n");
            (client.start(content, json!({"endpoint": endpoint, "metadata": {"job": "<b>"}})), answer)
        });
        for (id, answer) in started {
            let batch = client.await_end(&id, "completed");
            assert_eq!(batch["request_counts"], json!({"total": 3, "completed": 3, "failed": 0}), "{batch}");
            assert_eq!(
                json!([batch["model"], batch["metadata"], batch["error_file_id"]]),
                json!(["m", {"job": "<b>"}, null])
            );
            let results = client.results(&batch, "output");
            assert_eq!(Vec::from_iter(distinct(&results, "custom_id")), ["x", "y", "z"]);

            // No result is stored before its bill, so there is nothing to wait for.
            let mut bills = bills(gateway.folder.path());
            bills.retain(|bill| bill["agent"] == *id);
            assert_eq!(bills.len(), 3);
            for result in &results {
                let response = &result["response"];
                assert!(response["status_code"] == 200 && response["body"][answer].is_array(), "{result}");
                let bill = bills.iter().find(|bill| bill["request_id"] == response["request_id"]).unwrap();
                assert_eq!((id_of(result), &bill["tenant"]), (format!("batch_req_{}", id_of(bill)), &json!("a")));
            }
            for field in ["input_tokens", "output_tokens"] {
                assert_eq!(batch["usage"][field], bills.iter().map(|bill| bill[field].as_u64().unwrap()).sum::<u64>());
            }
        }
        assert_eq!(gateway.metric("batch_lines_total"), 12.0);
        gateway.await_idle();
    });
}

#[test]
fn a_file_as_people_save_it_reads_like_a_clean_one() {
    let fleet = quick(1);
    let gateway = Gateway::start(&config(&fleet.urls(), ""));
    let client = Client::of(&gateway);
    let saved = format!("\u{feff}{}", chats(3).trim_end().replace('\n', "\r\n \r\n"));
    let utf16 = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for id in [saved.into_bytes(), utf16].map(|content| client.start(content, json!({}))) {
        let results = client.results(&client.await_end(&id, "completed"), "output");
        let seen: Value = results.iter().map(|result| json!([result["custom_id"], result["line"]])).collect();
        assert_eq!(seen, json!([["0", 1], ["1", 3], ["2", 5]]));
    }
}

#[test]
fn bad_lines_fail_the_batch_with_their_numbers_and_nothing_runs() {
    let replica = Mock::start();
    let gateway = Gateway::start(&config(&[&replica.url], "max_lines = 6"));
    let client = Client::of(&gateway);
    let hello = chat(json!({}));
    let lines = [
        line("a", CHAT, &hello),
        String::new(),
        "{\"custom_id\": ".to_owned(),
        line("a", CHAT, &hello),
        line("b", COMPLETIONS, &hello),
        line("c", CHAT, &chat(json!({"model": "other"}))),
        json!({"custom_id": "d", "method": "POST", "url": CHAT}).to_string(),
        line("e", CHAT, &hello),
    ];
    let flaws_of = |content: String| -> Value {
        let batch = client.await_end(&client.start(content, json!({})), "failed");
        batch["errors"]["data"].as_array().unwrap().iter().map(|flaw| json!([flaw["line"], flaw["code"]])).collect()
    };
    let expected = json!([
        [3, "invalid_json_line"],
        [4, "duplicate_custom_id"],
        [5, "invalid_url"],
        [6, "mismatched_model"],
        [7, "missing_required_parameter"],
        [8, "too_many_tasks"],
    ]);
    assert_eq!(flaws_of(lines.join("\n")), expected);
    assert_eq!(flaws_of(String::new()), json!([[null, "empty_file"]]));
    assert!(replica.is_untouched());
}

#[test]
fn a_line_waits_out_a_refusal_but_keeps_an_error_of_its_own() {
    let replica = Mock::start();
    let gateway = Gateway::start(&config(&[&replica.url], ""));
    let client = Client::of(&gateway);
    let id = client.start(chats(1), json!({}));
    // The relay may try again by itself, so this goes on until the batch has.
    let mut exchange = replica.next();
    let first_attempt = exchange.request.header("x-request-id").unwrap().to_owned();
    while exchange.request.header("x-request-id") == Some(&first_attempt) {
        exchange.respond(429, "", &json!({"error": {"message": "full"}}));
        exchange = replica.next();
    }
    exchange.answer();
    let results = client.results(&client.await_end(&id, "completed"), "output");
    let records = gateway.records(2);
    assert_eq!(id_of(&results[0]), format!("batch_req_{}", id_of(&records[1])));
    // With the line's id, the record that bills nothing would hide the other.
    assert_eq!((&records[0]["input_tokens"], distinct(&records, "id").len()), (&json!(0), 2));

    let id = client.start(chats(1), json!({}));
    replica.next().respond(400, "", &json!({"error": {"message": "bad temperature"}}));
    let batch = client.await_end(&id, "completed");
    assert_eq!(batch["request_counts"], json!({"total": 1, "completed": 0, "failed": 1}));
    let response = &client.results(&batch, "error")[0]["response"];
    assert_eq!(json!([response["status_code"], response["body"]["error"]["message"]]), json!([400, "bad temperature"]));
}

#[test]
fn a_batch_leaves_half_of_its_tenants_slots_and_shows_its_progress() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&pool(&[&replica.url]), &tenant("a", "max_in_flight = 4"), BATCHES].concat());
    let client = Client::of(&gateway);
    let id = client.start(chats(5), json!({}));
    replica.next().answer();
    let _open = [replica.next(), replica.next()];
    gateway.await_status("/batches/running/0/completed", 1);
    let shown = &gateway.status()["batches"]["running"][0];
    assert_eq!(json!([shown["id"], shown["tenant"], shown["in_flight"], shown["waiting"]]), json!([id, "a", 2, 2]));
    assert_eq!(gateway.metric("batch_unfinished_lines"), 4.0);

    let mut interactive = gateway.send_as("a", CHAT, &chat(json!({"user": "person"})));
    let exchange = replica.next();
    assert_eq!(exchange.request.json()["user"], "person");
    exchange.answer();
    assert_eq!(interactive.reply().status(), 200);
}

#[test]
fn results_that_fill_their_tenants_room_hold_the_batch() {
    let replica = Mock::start();
    let gateway = Gateway::start(&config(&[&replica.url], "max_per_tenant = 4000\nmax_in_flight = 1"));
    let client = Client::of(&gateway);
    client.start(chats(2), json!({}));
    let mut long_answer = Exchange::usage(7, 3);
    long_answer["text"] = "x".repeat(4000).into();
    replica.next().respond(200, "", &long_answer);
    gateway.await_status("/batches/running/0/held_by", "storage_limit_exceeded");
    assert!(replica.is_untouched());
}
