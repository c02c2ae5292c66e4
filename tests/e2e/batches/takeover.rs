//! A batch outlives its gateway, with one result and one bill for each line.

use std::path::Path;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::client::*;
use crate::support::*;

const LINES: usize = 300;

/// With 8 in flight, [`LINES`] take about two seconds.
fn paced() -> loadgen::sim::Fleet {
    simulate(|settings| settings.fixed_pace = Some(Duration::from_millis(25)))
}

/// Gives the count of billed records, which may repeat an id.
#[track_caller]
fn assert_one_result_and_one_bill_each(client: &Client, id: &str, lines: usize, folders: &[&Path]) -> usize {
    let batch = client.await_end(id, "completed");
    assert_eq!(batch["request_counts"], json!({"total": lines, "completed": lines, "failed": 0}));
    let results = client.results(&batch, "output");
    assert_eq!((results.len(), distinct(&results, "custom_id").len()), (lines, lines));

    let bills: Vec<_> = folders.iter().flat_map(|folder| bills(folder)).collect();
    let billed = distinct(&bills, "id").into_iter().map(|id| format!("batch_req_{id}"));
    assert_eq!(distinct(&results, "id"), billed.collect());

    let mut usage = expediter();
    usage.args(["usage", "--format", "json"]).args(folders.iter().map(|folder| folder.join("usage")));
    let report: Value = serde_json::from_slice(&usage.output().unwrap().stdout).unwrap();
    for field in ["input_tokens", "output_tokens"] {
        let billed: u64 = report["totals"].as_array().unwrap().iter().map(|row| row[field].as_u64().unwrap()).sum();
        assert_eq!(batch["usage"][field], billed, "{report}");
    }
    bills.len()
}

#[test]
fn a_gateway_takes_over_the_batch_of_one_that_was_killed() {
    let fleet = paced();
    let shared = tempfile::tempdir().unwrap();
    let config = config(&fleet.urls(), "max_in_flight = 8").replace("'batches'", &format!("{:?}", shared.path()));
    let mut first = Gateway::start(&config);
    let mut second = Gateway::start(&config);
    let file = Client::of(&first).upload(chats(LINES));
    let id = id_of(&Client::of(&second).create(&file, json!({})).json());
    Client::of(&first).await_completed_lines(&id, 1);

    if first.metric("batches_running") == 0.0 {
        std::mem::swap(&mut first, &mut second);
    }
    assert_eq!((first.metric("batches_running"), second.metric("batches_running")), (1.0, 0.0));
    first.signal(Signal::KILL);
    assert_one_result_and_one_bill_each(&Client::of(&second), &id, LINES, &[first.folder.path(), second.folder.path()]);
    assert!(second.metric("batch_lines_total") > 0.0);
}

#[test]
fn a_line_that_was_billed_but_lost_its_result_is_billed_once() {
    let replica = Mock::start();
    let mut gateway = Gateway::start(&config(&[&replica.url], "max_in_flight = 1"));
    let id = Client::of(&gateway).start(chats(3), json!({}));
    replica.next().answer();
    replica.next().answer();
    let _open = replica.next();
    Client::of(&gateway).await_completed_lines(&id, 2);
    gateway.signal(Signal::KILL);
    gateway.await_exit();

    // As if the kill had come while the second result was being written.
    let entries = walkdir::WalkDir::new(gateway.folder.path().join("batches")).into_iter().map(Result::unwrap);
    let output = entries.map(walkdir::DirEntry::into_path).find(|path| path.ends_with("output")).unwrap();
    let results = std::fs::read(&output).unwrap();
    std::fs::write(&output, &results[..results.len() - 20]).unwrap();

    gateway.start_again(&mut expediter());
    replica.next().answer();
    replica.next().answer();
    assert_eq!(assert_one_result_and_one_bill_each(&Client::of(&gateway), &id, 3, &[gateway.folder.path()]), 4);
}

#[test]
fn an_upgrade_runs_no_line_twice() {
    let fleet = paced();
    let mut gateway = Gateway::start(&config(&fleet.urls(), "max_in_flight = 8"));
    let id = Client::of(&gateway).start(chats(LINES), json!({}));
    Client::of(&gateway).await_completed_lines(&id, 1);
    let _successor = gateway.upgrade();
    assert!(gateway.await_exit().success());
    assert_eq!(assert_one_result_and_one_bill_each(&Client::of(&gateway), &id, LINES, &[gateway.folder.path()]), LINES);
}

#[test]
fn a_line_that_a_stop_cuts_short_is_billed_only_for_its_answer() {
    let replica = Mock::start();
    let mut gateway = Gateway::start(&format!("drain_timeout = '10ms'\n{}", config(&[&replica.url], "")));
    let id = Client::of(&gateway).start(chats(1), json!({}));
    let _open = replica.next();
    gateway.restart(Signal::TERM);
    replica.next().answer();
    assert_eq!(assert_one_result_and_one_bill_each(&Client::of(&gateway), &id, 1, &[gateway.folder.path()]), 1);
}

/// The folder is as a killed gateway left it, with one batch completed, and one line of another's three.
#[test]
fn a_folder_of_version_1_opens_whole() {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/batches-1");
    let folder = tempfile::tempdir().unwrap();
    for entry in walkdir::WalkDir::new(&sample).min_depth(1) {
        let entry = entry.unwrap();
        let copy = folder.path().join(entry.path().strip_prefix(&sample).unwrap());
        if entry.file_type().is_dir() {
            std::fs::create_dir(copy).unwrap();
            continue;
        }
        // Ten times the time keeps the open batch from having expired.
        let text = std::fs::read_to_string(entry.path()).unwrap();
        std::fs::write(copy, text.replace(r#","in_progress_at""#, r#"0,"in_progress_at""#)).unwrap();
    }
    let fleet = quick(1);
    let gateway =
        Gateway::start(&config(&fleet.urls(), "keep = '100y'").replace("'batches'", &format!("{:?}", folder.path())));
    let client = Client::of(&gateway);
    let batches = client.get("/v1/batches").json()["data"].take();
    assert_eq!(batches.as_array().unwrap().len(), 2);
    for batch in batches.as_array().unwrap() {
        let batch = client.await_end(&id_of(batch), "completed");
        assert_eq!(Vec::from_iter(distinct(&client.results(&batch, "output"), "custom_id")), ["0", "1", "2"]);
        assert_eq!(batch["metadata"], json!({"job": "sample"}));
    }
    assert_eq!(gateway.metric("batch_lines_total"), 2.0);
}
