//! Files and batches as objects: their calls, their limits, and whose they are.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use super::client::*;
use crate::support::*;

const NO_REPLICAS: &[&str] = &[];

#[test]
fn without_a_folder_the_routes_say_what_is_missing() {
    let reply = Gateway::start(&pool(NO_REPLICAS)).get("/v1/batches");
    reply.expect_error(404, "route_not_found");
    assert!(reply.text().contains("[batches]"));
}

#[test]
fn a_file_comes_back_as_it_was_sent_until_it_is_deleted() {
    on_both_drivers(|shards| {
        let gateway = Gateway::start(&config(NO_REPLICAS, shards));
        let client = Client::of(&gateway);
        let content = "\r\n--cu".repeat(200_000);
        let mut connection = client.begin_upload("Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n");
        assert_eq!(connection.head().status(), 100);
        for chunk in form("batch", content.as_bytes()).chunks(100_000).chain([&[][..]]) {
            connection.send([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
        }
        let file = connection.reply().json();
        assert_eq!((&file["bytes"], &file["filename"]), (&json!(content.len()), &json!("../<b>.jsonl")));
        assert_eq!(file["expires_at"].as_u64().unwrap() - file["created_at"].as_u64().unwrap(), 30 * 86_400);

        let path = format!("/v1/files/{}", id_of(&file));
        let download = format!("GET {path}/content HTTP/1.1\r\nHost: test\r\n{}\r\n", bearer("a"));
        for _ in 0..2 {
            assert!(connection.send(&download).reply().text() == content);
        }
        assert_eq!(client.get(&path).json(), file);
        assert_eq!(client.get("/v1/files?purpose=batch").json()["data"], json!([file]));
        assert_eq!(client.get("/v1/files?purpose=batch_output").json()["data"], json!([]));
        client.call("PUT", &path, "{}").expect_error(405, "method_not_allowed");
        assert_eq!(client.call("DELETE", &path, "").json()["deleted"], true);
        client.get(&format!("{path}/content")).expect_error(404, "file_not_found");
    });
}

/// On one CPU, the shard has the next piece ready whenever the last has been taken.
#[test]
fn an_upload_that_comes_faster_than_it_is_written_is_not_held_in_memory() {
    let cpu = host::cpus::allowed()[0];
    let config = Gateway::full_config(&config(NO_REPLICAS, &format!("[shards]\ncpus = [{cpu}]")));
    let gateway = Gateway::start_exactly(&format!("{config}cpu = {cpu}\n"), &mut expediter());
    let file = Client::of(&gateway).send_form(&form("batch", &vec![b'x'; 24 << 20])).json();
    assert_eq!(file["bytes"], 24 << 20, "{file}");
}

#[test]
fn a_tenant_never_sees_anothers_files_or_batches() {
    let fleet = quick(1);
    let gateway = Gateway::start(&config(&fleet.urls(), ""));
    let owner = Client::of(&gateway);
    let id = owner.start(chats(1), json!({}));
    let batch = owner.await_end(&id, "completed");

    let other = Client { gateway: &gateway, key: "b" };
    for file in ["input_file_id", "output_file_id"].map(|field| batch[field].as_str().unwrap()) {
        for (method, rest) in [("GET", ""), ("GET", "/content"), ("DELETE", "")] {
            other.call(method, &format!("/v1/files/{file}{rest}"), "").expect_error(404, "file_not_found");
        }
        other.create(file, json!({})).expect_error(404, "file_not_found");
    }
    other.get(&format!("/v1/batches/{id}")).expect_error(404, "batch_not_found");
    other.cancel(&id).expect_error(404, "batch_not_found");
    other.create("../../../version", json!({})).expect_error(404, "file_not_found");
    for (list, owned) in [("/v1/files", 2), ("/v1/batches", 1)] {
        assert_eq!(other.get(list).json()["data"], json!([]));
        assert_eq!(owner.get(list).json()["data"].as_array().unwrap().len(), owned);
        gateway.get(list).expect_error(401, "invalid_api_key");
    }

    gateway.await_status("/batches/open", 0);
    for entry in walkdir::WalkDir::new(gateway.folder.path().join("batches")) {
        let entry = entry.unwrap();
        let expected = if entry.file_type().is_dir() { 0o700 } else { 0o600 };
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o777, expected, "{entry:?}");
    }
}

#[test]
fn a_file_past_a_limit_is_refused_and_takes_no_room() {
    let gateway = Gateway::start(&config(NO_REPLICAS, "max_file = 100_000\nmax_per_tenant = 150_000"));
    let client = Client::of(&gateway);
    let of_length = |bytes| client.send_form(&form("batch", &vec![b'x'; bytes]));
    // From the head alone.
    client.begin_upload("Content-Length: 1000000000\r\n").reply().expect_error(413, "file_too_large");
    of_length(100_001).expect_error(413, "file_too_large");

    let first = id_of(&of_length(100_000).json());
    client.begin_upload("Content-Length: 90000\r\n").reply().expect_error(400, "storage_limit_exceeded");
    of_length(51_000).expect_error(400, "storage_limit_exceeded");
    Client { gateway: &gateway, key: "b" }.upload(vec![b'x'; 100_000]);
    client.call("DELETE", &format!("/v1/files/{first}"), "");

    // An upload that is under way has its room, and gives that back when its client leaves.
    let mut abandoned = client.begin_upload("Content-Length: 100000\r\nExpect: 100-continue\r\n");
    assert_eq!(abandoned.head().status(), 100);
    of_length(100_000).expect_error(400, "storage_limit_exceeded");
    drop(abandoned);
    eventually("the room is free", || (of_length(100_000).status() == 200).then_some(()));
    assert_eq!(client.get("/v1/files").json()["data"].as_array().unwrap().len(), 1);
}

#[test]
fn a_bad_call_names_its_cause() {
    let gateway = Gateway::start(&config(NO_REPLICAS, ""));
    let client = Client::of(&gateway);
    let good = form("batch", b"x");
    for (reply, cause) in [
        (client.send_form(&form("fine-tune", b"x")), "`purpose` must be `batch`"),
        (client.send_form(&good[..good.len() - 9]), "not a valid form"),
        (client.send_form(b"--cut--\r\n"), "`file` must be given"),
        (client.send_form(&vec![b'x'; 5 << 20]), "over 4 MiB"),
        (client.call("POST", "/v1/files", "{}"), "multipart/form-data"),
        (client.get("/v1/batches?limit=101"), "from 1 to 100"),
    ] {
        reply.expect_error(400, "invalid_field");
        assert!(reply.text().contains(cause), "{}", reply.text());
    }
    let file = client.upload("x");
    for (field, value) in [
        ("input_file_id", json!(7)),
        ("endpoint", json!("/v1/messages")),
        ("completion_window", json!("1y")),
        ("metadata", json!({"a": 1})),
        ("output_expires_after", json!({"anchor": "created_at", "seconds": 1})),
    ] {
        let reply = client.create(&file, json!({field: value}));
        reply.expect_error(400, "invalid_field");
        assert!(reply.json()["error"]["param"].as_str().unwrap().starts_with(field), "{}", reply.text());
    }
    client.call("POST", "/v1/batches", "[").expect_error(400, "invalid_json");
    assert_eq!(client.get("/v1/batches").json()["data"], json!([]));
}
