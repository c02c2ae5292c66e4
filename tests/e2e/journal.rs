//! The usage journal of a running gateway: on disk, through failures, and shipped to Redis.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// The key is `test`.
const TENANT: &str = "key_sha256 = ['9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08']";

/// A replica and a journal that outlive their gateways.
struct Site {
    mock: Mock,
    folder: TempDir,
}

impl Site {
    fn new() -> Self {
        Self { mock: Mock::start(), folder: TempDir::new().unwrap() }
    }

    fn journal(&self) -> PathBuf {
        self.folder.path().join("usage")
    }

    /// `usage` goes on with the `[usage]` table.
    fn start(&self, usage: &str) -> Gateway {
        self.start_for("acme", usage)
    }

    fn start_for(&self, tenant: &str, usage: &str) -> Gateway {
        let (pool, path) = (pool(&[&self.mock.url]), self.journal());
        Gateway::start(&format!("{pool}[tenants.{tenant}]\n{TENANT}\n[usage]\npath = {path:?}\n{usage}"))
    }

    /// Gives the requests' ids.
    fn complete(&self, gateway: &Gateway, requests: usize) -> BTreeSet<String> {
        let complete = |_| {
            let mut client = send(gateway, "", &chat(json!({})));
            self.mock.next().answer();
            let reply = client.reply();
            assert_eq!(reply.status(), 200);
            reply.header("x-request-id").unwrap().to_owned()
        };
        (0..requests).map(complete).collect()
    }

    fn segments(&self) -> Vec<PathBuf> {
        let paths = fs::read_dir(self.journal()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| path.is_file()).collect()
    }

    /// Whole lines only.
    fn records(&self) -> Vec<Value> {
        let texts: Vec<_> = self.segments().iter().map(|path| fs::read_to_string(path).unwrap()).collect();
        let lines = texts.iter().flat_map(|text| text.split_inclusive('\n')).filter(|line| line.ends_with('\n'));
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    fn await_records(&self, count: usize) {
        eventually(&format!("{count} records are written"), || (self.records().len() == count).then_some(()));
    }

    fn report(&self) -> Value {
        let output = expediter().args(["usage", "--format", "json", "--by", "tenant"]).arg(self.journal()).output();
        serde_json::from_slice(&output.unwrap().stdout).unwrap()
    }

    /// A file in the folder's place, which stops even root from writing.
    fn block_journal(&self) {
        fs::remove_dir(self.journal()).unwrap();
        fs::write(self.journal(), "").unwrap();
    }
}

fn send(gateway: &Gateway, headers: &str, body: &(impl ToString + ?Sized)) -> Connection {
    let mut client = gateway.connect();
    client.send(post_bytes(CHAT, &format!("Authorization: Bearer test\r\n{headers}"), body));
    client
}

/// Returns whether it exited cleanly.
fn terminate(gateway: &mut Gateway) -> bool {
    kill_process(Pid::from_child(&gateway.process), Signal::TERM).unwrap();
    eventually("the gateway exits", || gateway.process.try_wait().unwrap()).success()
}

fn ship_to(redis: &str) -> String {
    format!("[usage.ship]\nredis = {redis}\n")
}

/// The `request_id` of each entry of the stream, sorted. A node that does not hold the stream has none.
fn shipped(redis: &Redis) -> Vec<String> {
    let entries: Vec<(String, [String; 4])> = redis.try_run("XRANGE expediter:usage - +").unwrap_or_default();
    let request_id = |(_, fields): (String, [String; 4])| {
        let record: Value = serde_json::from_str(&fields[3]).unwrap();
        assert_eq!(fields[..3], ["id", record["id"].as_str().unwrap(), "record"]);
        record["request_id"].as_str().unwrap().to_owned()
    };
    let mut request_ids: Vec<_> = entries.into_iter().map(request_id).collect();
    request_ids.sort();
    request_ids
}

#[track_caller]
fn await_shipped(nodes: &[&Redis], expected: &BTreeSet<String>) {
    let holds_all = |node: &&Redis| BTreeSet::from_iter(shipped(node)).is_superset(expected);
    eventually("the records are shipped", || nodes.iter().any(holds_all).then_some(()));
}

#[test]
fn requests_served_while_redis_is_down_are_shipped_once_after_a_restart() {
    let (site, mut redis) = (Site::new(), Redis::start());
    let usage = ship_to(&format!("'{}'", redis.url()));
    redis.kill();
    let mut gateway = site.start(&usage);
    let mut expected = site.complete(&gateway, 100);
    gateway.await_log("cannot ship usage");
    assert!(terminate(&mut gateway));
    assert_eq!(site.records().len(), 100);

    redis.restart();
    for _ in 0..2 {
        let mut gateway = site.start(&usage);
        expected.extend(site.complete(&gateway, 1));
        await_shipped(&[&redis], &expected);
        assert!(terminate(&mut gateway));
    }
    assert_eq!(shipped(&redis), Vec::from_iter(expected));
    assert_eq!(site.report()["records"]["counted"], 102);
}

#[test]
fn records_that_redis_refuses_are_sent_again() {
    let (site, redis) = (Site::new(), Redis::start());
    let gateway = site.start(&ship_to(&format!("'{}'", redis.url())));
    redis.run::<()>("CONFIG SET maxmemory 1");
    let expected = site.complete(&gateway, 5);
    gateway.await_log("cannot ship usage");
    redis.run::<()>("CONFIG SET maxmemory 0");
    await_shipped(&[&redis], &expected);
    gateway.await_log("usage is being shipped again");
}

#[test]
fn two_processes_share_a_folder_and_the_survivor_ships_for_both() {
    let (site, redis) = (Site::new(), Redis::start());
    let usage = ship_to(&format!("'{}'", redis.url()));
    let mut old = site.start(&usage);
    let mut expected = site.complete(&old, 10);
    await_shipped(&[&redis], &expected);
    let new = site.start(&usage);
    for gateway in [&new, &old, &new] {
        expected.extend(site.complete(gateway, 10));
    }
    assert!(terminate(&mut old));
    expected.extend(site.complete(&new, 10));
    await_shipped(&[&redis], &expected);
    assert_eq!((shipped(&redis).len(), site.records().len()), (50, 50));
}

#[test]
fn shipping_follows_a_sentinel_failover() {
    let (site, mut primary) = (Site::new(), Redis::start());
    let replica = primary.start_replica();
    let sentinel = primary.start_sentinel();
    let gateway = site.start(&ship_to(&format!("{{ sentinels = ['{}'], primary = 'main' }}", sentinel.url())));
    await_shipped(&[&replica], &site.complete(&gateway, 3));
    primary.kill();
    await_shipped(&[&replica], &site.complete(&gateway, 3));
}

#[test]
fn a_cluster_takes_the_stream() {
    let (site, nodes) = (Site::new(), Redis::start_cluster(&Security::default()));
    let gateway = site.start(&(ship_to(&format!("{{ cluster = ['{}'] }}", nodes[0].url())) + "max_entries = 1000\n"));
    await_shipped(&nodes.each_ref(), &site.complete(&gateway, 3));
}

#[test]
fn a_line_torn_by_a_crash_costs_no_other_record() {
    let site = Site::new();
    let gateway = site.start("");
    site.complete(&gateway, 3);
    site.await_records(3);
    drop(gateway);
    let segment = fs::File::options().write(true).open(&site.segments()[0]).unwrap();
    segment.set_len(segment.metadata().unwrap().len() - 100).unwrap();

    let redis = Redis::start();
    let gateway = site.start(&ship_to(&format!("'{}'", redis.url())));
    await_shipped(&[&redis], &site.complete(&gateway, 2));
    let records = &site.report()["records"];
    assert_eq!((&records["counted"], &records["torn"], shipped(&redis).len()), (&json!(4), &json!(1), 4));
}

#[test]
fn an_unwritable_journal_refuses_requests_until_it_recovers() {
    let site = Site::new();
    let gateway = site.start("");
    site.block_journal();
    site.complete(&gateway, 1);
    gateway.await_log("usage cannot be recorded");
    send(&gateway, "", &chat(json!({}))).reply().expect_error(503, "journal_unavailable");
    assert!(site.mock.is_untouched());

    fs::remove_file(site.journal()).unwrap();
    gateway.await_log("usage is being recorded again");
    site.complete(&gateway, 1);
    site.await_records(2);
}

#[test]
fn records_that_the_disk_never_takes_end_in_the_log() {
    let site = Site::new();
    let mut gateway = site.start("on_failure = 'serve'");
    site.block_journal();
    site.complete(&gateway, 1);
    gateway.await_log("usage cannot be recorded");
    site.complete(&gateway, 2);
    assert!(!terminate(&mut gateway));
    gateway.await_log("3 usage records are in the log");
    fs::remove_file(site.journal()).unwrap();
    let log = gateway.log();
    let lines = log.split_inclusive('\n').filter(|line| line.starts_with(r#"{"v":"#));
    fs::write(site.journal(), String::from_iter(lines)).unwrap();
    assert_eq!(site.report()["records"]["counted"], 3);
}

#[test]
fn a_gateway_that_is_stopping_waits_for_room_on_the_disk() {
    let site = Site::new();
    let mut gateway = site.start("on_failure = 'serve'");
    site.block_journal();
    site.complete(&gateway, 3);
    gateway.signal(Signal::TERM);
    gateway.await_log("waiting for the usage journal");
    fs::remove_file(site.journal()).unwrap();
    assert!(gateway.await_exit().success());
    assert_eq!(site.records().len(), 3);
}

#[test]
fn a_limit_on_the_size_of_files_is_like_a_full_disk() {
    let site = Site::new();
    let gateway = site.start("");
    let limit_to = |current| {
        let process = Some(Pid::from_child(&gateway.process));
        prlimit(process, Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    };
    limit_to(Some(100));
    site.complete(&gateway, 1);
    gateway.await_status("/journal/healthy", false);
    send(&gateway, "", &chat(json!({}))).reply().expect_error(503, "journal_unavailable");
    assert_eq!([gateway.get("/readyz").status(), gateway.admin_page("/readyz").status()], [503; 2]);
    assert_eq!(gateway.get_as("test", "/v1/models").status(), 200);
    limit_to(None);
    site.await_records(1);
    gateway.await_ready();
    assert_eq!(site.segments().len(), 1);
}

#[test]
fn odd_strings_leave_every_record_readable() {
    let site = Site::new();
    let gateway = site.start_for(r#""caf\u00e9 \"1\" \\""#, "");
    site.complete(&gateway, 1);
    for model in [r"a\u0000b", r"a\nb", r"\ud800"] {
        let body = chat(json!({"model": "MODEL"})).to_string().replace("MODEL", model);
        assert!(send(&gateway, "X-Request-Id: \"\\u0000\\\r\n", &body).reply().status() >= 400);
    }
    site.complete(&gateway, 1);
    site.await_records(5);
    let totals = &site.report()["totals"][0];
    assert_eq!(totals["tenant"], r#"café "1" \"#);
    assert_eq!(
        (&totals["completed"], &totals["rejected"], &totals["input_tokens"]),
        (&json!(2), &json!(3), &json!(14))
    );
}

#[test]
fn a_flood_of_refusals_takes_few_records_and_is_counted_in_full() {
    let site = Site::new();
    let mut gateway = site.start("");
    let mut client = gateway.connect();
    for number in 0..2_000 {
        let request = chat(json!({"model": format!("unknown-{number}")}));
        assert_eq!(client.send(post_bytes(CHAT, &bearer("test"), &request)).reply().status(), 404);
    }
    assert!(terminate(&mut gateway));
    assert!((101..200).contains(&site.records().len()), "{}", site.records().len());
    let report = site.report();
    assert_eq!([&report["totals"][0]["rejected"], &report["records"]["duplicates"]], [2_000, 0]);
}

impl Site {
    /// Writes a segment of one record that closed so many days ago, and gives its path.
    fn write_old_segment(&self, days: u64) -> PathBuf {
        let closed = std::time::SystemTime::now() - std::time::Duration::from_secs(days * 86_400 + 60);
        let time = jiff::Timestamp::try_from(closed).unwrap();
        let path = self.journal().join(format!("{}-old-00000000.jsonl", time.strftime("%Y%m%dT%H%M%S%.3fZ")));
        let record = json!({
            "v": 1, "id": format!("old-{days}"), "time": time, "tenant": "acme", "pool": "p",
            "outcome": "completed", "input_tokens": 1, "output_tokens": 0,
        });
        fs::create_dir_all(self.journal()).unwrap();
        fs::write(&path, format!("{record}\n")).unwrap();
        fs::File::open(&path).unwrap().set_modified(closed).unwrap();
        path
    }
}

fn await_compressed(segment: &std::path::Path) {
    let is_replaced = || segment.with_extension("jsonl.zst").exists() && !segment.exists();
    eventually("the segment is compressed", || is_replaced().then_some(()));
}

#[test]
fn segments_are_compressed_after_a_day_and_never_deleted_by_default() {
    let site = Site::new();
    let [ancient, yesterdays, todays] = [900, 1, 0].map(|days| site.write_old_segment(days));
    let before = site.report();
    let gateway = site.start("");
    await_compressed(&ancient);
    await_compressed(&yesterdays);
    assert!(todays.exists());
    assert_eq!(site.report(), before);
    assert_eq!(gateway.admin_page("/requests?id=old-1").text().matches(r#""id":"old-1""#).count(), 1);
    assert!(gateway.metric("journal_bytes") > 0.0);
    assert!((1.0..=gateway.metric("journal_disk_bytes")).contains(&gateway.metric("journal_disk_free_bytes")));
}

#[test]
fn keep_deletes_old_segments_but_only_once_they_are_shipped() {
    let mut redis = Redis::start();
    redis.kill();
    let site = Site::new();
    let [expired, kept] = [40, 20].map(|days| site.write_old_segment(days));
    let foreign = site.journal().join("rescued.jsonl");
    fs::write(&foreign, "").unwrap();
    let settings = format!("keep = '30d'\n[usage.ship]\nredis = '{}'\n", redis.url());
    let mut gateway = site.start(&settings);
    await_compressed(&expired);
    await_compressed(&kept);

    redis.restart();
    gateway.await_status("/journal/shipped", 2);
    gateway.restart(Signal::TERM);
    eventually("the old one is deleted", || (!expired.with_extension("jsonl.zst").exists()).then_some(()));
    assert!(kept.with_extension("jsonl.zst").exists() && foreign.exists());
    assert_eq!(redis.run::<u32>("XLEN expediter:usage"), 2);
}
