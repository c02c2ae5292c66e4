//! What was written against a release, or stored by one, held against today's build.
//!
//! Each folder in `tests/released` came from the release of that commit, and is never edited. `batches-1` is
//! named for its store's version instead, and the tests of batches open it.

use std::path::{Path, PathBuf};

use expediter::config::Config;
use serde_json::{Value, json};
use shard::api::error::{ApiError, Code};

use crate::support::*;

fn releases() -> Vec<PathBuf> {
    let folders = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released")).unwrap();
    let mut folders = Vec::from_iter(folders.map(|folder| folder.unwrap().path()));
    folders.retain(|folder| !folder.ends_with("batches-1"));
    assert!(!folders.is_empty());
    folders
}

fn lines(file: &str) -> Vec<String> {
    let texts = releases().into_iter().map(|release| std::fs::read_to_string(release.join(file)).unwrap());
    texts.flat_map(|text| Vec::from_iter(text.lines().map(str::to_owned))).collect()
}

#[test]
fn its_files_load() {
    for name in ["reference", "minimal", "per-core", "reference-fleet"] {
        for release in releases() {
            Config::load(&release.join(format!("{name}.toml"))).unwrap();
        }
    }
}

#[test]
fn its_commands_take_their_flags() {
    for line in lines("flags.txt") {
        let (command, flags) = line.split_once(':').unwrap();
        let (is_known, help) = run(expediter().args(command.split(' ')).arg("--help"));
        let words = Vec::from_iter(help.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-'));
        assert!(is_known && flags.split_whitespace().all(|flag| words.contains(&flag)), "{line}\n{help}");
    }
}

#[test]
fn its_error_codes_keep_their_statuses() {
    let today =
        Vec::from_iter(Code::ALL.iter().map(|&code| format!("{} {}", code.name(), ApiError::new(code, "").status)));
    for line in lines("codes.txt") {
        assert!(today.contains(&line), "{line}");
    }
}

#[test]
fn its_routes_and_metrics_are_there() {
    let redis = Redis::start();
    let tables = [pool(&[""; 0]), tenant("a", ""), format!("{JOURNAL}[quota]\nredis = '{}'\n", redis.url())];
    let gateway = Gateway::start(&format!("{STATE}{}", tables.concat()));
    for path in lines("routes.txt") {
        let expected = if path.contains("/audio/") { 400 } else { 503 };
        assert_eq!(gateway.post_as("a", &path, &chat(json!({}))).status(), expected, "{path}");
    }
    let page = gateway.admin_page("/metrics");
    for line in lines("metrics.txt") {
        assert!(page.text().lines().any(|own| own == line), "{line}");
    }
}

#[test]
fn its_journal_gives_the_same_bills() {
    for release in releases() {
        let mut usage = expediter();
        usage
            .args(["usage", "--format", "csv", "--config"])
            .arg(release.join("reference.toml"))
            .arg(release.join("journal.jsonl"));
        assert_eq!(run(&mut usage), (true, std::fs::read_to_string(release.join("totals.csv")).unwrap()));
    }
}

/// The first release with a state. Its spend is of [`RECORDED_ON`].
const STATEFUL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/0d61b80");
const RECORDED_ON: &str = "2026-12-31";
const RECORDED_REPLICA: &str = "http://127.0.0.1:8391";

fn stored(file: &str) -> String {
    std::fs::read_to_string(Path::new(STATEFUL).join(file)).unwrap()
}

/// Moves spend into the present day and month, in which it counts.
fn as_of_today(entry: &str) -> String {
    let today = jiff::Timestamp::now().strftime("%F").to_string();
    let entry = entry.replace(&format!(r#""day":"{RECORDED_ON}""#), &format!(r#""day":"{today}""#));
    entry.replace(&format!("spend:{}", &RECORDED_ON[..7]), &format!("spend:{}", &today[..7]))
}

/// Starts the release's gateway in `folder`, and compares what each key is told with what the release told it.
fn assert_keys_are_as_they_were(folder: tempfile::TempDir, redis: &Redis, replica: &Mock) -> Gateway {
    let config = stored("gateway.toml").replace("redis://127.0.0.1:8393", &redis.url());
    let config = config.replace(RECORDED_REPLICA, &replica.url);
    let path = folder.path().join("expediter.toml");
    std::fs::write(&path, config.replace(":8390", ":0").replace(":8392", ":0")).unwrap();
    let gateway = Gateway::spawn(expediter().arg("serve").arg("--config").arg(path), folder);
    for (key, expected) in serde_json::from_str::<Value>(&stored("keys.json")).unwrap().as_object().unwrap() {
        let reply = gateway.get_as(key, "/v1/usage");
        assert_eq!(reply.status(), if expected.is_null() { 401 } else { 200 }, "{key}");
        for field in ["tenant", "spend", "requests", "limits"] {
            assert_eq!(reply.json()[field], expected[field], "{field} of {key}");
        }
    }
    gateway
}

#[test]
fn its_state_folder_opens_whole() {
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join("state");
    std::fs::create_dir(&state).unwrap();
    for file in ["state.sqlite", "state.sqlite-wal"] {
        std::fs::copy(Path::new(STATEFUL).join("state").join(file), state.join(file)).unwrap();
    }
    // It stays open, so that the gateway meets the write-ahead log as the release left it.
    let database = rusqlite::Connection::open(state.join("state.sqlite")).unwrap();
    let mut query = database.prepare("SELECT name, value FROM entries").unwrap();
    let entries = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    for (name, value) in entries.collect::<Result<Vec<(String, String)>, _>>().unwrap() {
        let update = "UPDATE entries SET name = ?1, value = ?2 WHERE name = ?3";
        database.execute(update, [as_of_today(&name), as_of_today(&value), name]).unwrap();
    }
    let replica = Mock::start();
    database.execute("UPDATE notes SET value = replace(value, ?1, ?2)", [RECORDED_REPLICA, &replica.url]).unwrap();
    let gateway = assert_keys_are_as_they_were(folder, &Redis::start(), &replica);
    assert!(gateway.status()["pools"]["small"]["replicas"].to_string().contains("drained"));
}

#[test]
fn its_state_in_redis_opens_whole() {
    let redis = Redis::start();
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    for line in stored("redis.jsonl").lines() {
        let words: Vec<String> = serde_json::from_str(line).unwrap();
        let arguments = Vec::from_iter(words[1..].iter().map(|word| as_of_today(word)));
        redis::cmd(&words[0]).arg(arguments).exec(&mut connection).unwrap();
    }
    let now: (u64, u64) = redis.run("TIME");
    redis.run::<()>(&format!("HSET expediter:v1:tenant:acme refilled {}000000", now.0));
    let gateway = assert_keys_are_as_they_were(tempfile::tempdir().unwrap(), &redis, &Mock::start());
    assert_eq!(gateway.get_as("live", "/v1/usage").json()["remaining"]["tokens"], 99_136);
}
