//! One bill for all gateways, and each tenant's view of its own part.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Signal;
use serde_json::{Value, json};
use shard::limits::money::Money;
use tempfile::TempDir;

use crate::support::*;

const ROLL: &str = "expediter:v1:bills:gateways";
const PRICES: &str = "[usage.prices]
pools.p = { input = 1000, output = 10_000 }
tiers.flex.pools.p = { input = 100, output = 2_500 }
";
const PAST: &str = "2025-11";
const SEGMENT: &str = "20251118T110000.000Z-old-00000001.jsonl";

/// Gateways with a disk each, and a host for billing that has only the file.
struct Site {
    gateways: Vec<Gateway>,
    office: TempDir,
    redis: Redis,
    fleet: loadgen::sim::Fleet,
}

impl Site {
    /// They log in with the documented ACL.
    fn start(names: &[&str]) -> Self {
        let (redis, fleet) = (Redis::start(), quick(1));
        let acl = include_str!("../../docs/redis.md").lines().find(|line| line.starts_with("ACL SETUSER"));
        redis.run::<()>(acl.unwrap());
        let quota = format!("[quota]\nredis = '{}'\n", redis.url().replace("://", "://expediter:PASSWORD@"));
        let billing = format!("{JOURNAL}{PRICES}{quota}");
        let tenants = tenant("acme", "") + &tenant("zed", "");
        let start =
            |name| Gateway::start(&format!("name = '{name}'\n{STATE}{}{tenants}{billing}", pool(&fleet.urls())));
        let gateways = names.iter().map(start).collect();
        let office = TempDir::new().unwrap();
        fs::write(office.path().join("expediter.toml"), billing).unwrap();
        let site = Self { gateways, office, redis, fleet };
        site.await_listed(names.len());
        site
    }

    fn await_listed(&self, count: usize) {
        let is_listed = || self.redis.run::<usize>(&format!("HLEN {ROLL}")) == count;
        let members = |key| self.redis.run::<BTreeSet<String>>(&format!("ZRANGE expediter:v1:{key} 0 -1"));
        let has_processes = || members("gateways").is_subset(&members("bills:processes"));
        eventually("the gateways are listed", || (is_listed() && has_processes()).then_some(()));
    }

    /// Gives whether it succeeded, its output and its complaints.
    fn usage(&self, arguments: &str) -> (bool, String, String) {
        usage_in(self.office.path(), arguments)
    }

    #[track_caller]
    fn bill(&self, arguments: &str) -> Value {
        let (is_done, report, complaint) = self.usage(&format!("--format json {arguments}"));
        assert!(is_done, "{complaint}");
        serde_json::from_str(&report).unwrap()
    }

    fn stop(&mut self, index: usize) {
        self.gateways[index].signal(Signal::TERM);
        assert!(self.gateways[index].await_exit().success());
    }
}

fn usage_in(folder: &Path, arguments: &str) -> (bool, String, String) {
    let mut command = expediter();
    command.current_dir(folder).args(["usage", "--config", "expediter.toml"]).args(arguments.split_whitespace());
    let output = command.output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

fn journal_of(gateway: &Gateway) -> PathBuf {
    gateway.folder.path().join("usage")
}

fn copy_folder(from: &Path, to: &Path) {
    assert!(run(command("cp").arg("-a").arg(from).arg(to)).0);
}

fn spend(gateway: &Gateway, key: &str, tokens: u32) {
    assert_eq!(gateway.post_as(key, COMPLETIONS, &completion(0..tokens, json!({}))).status(), 200);
}

fn manager_of(gateway: &Gateway, tenant: &str) -> String {
    let made = gateway.call("POST", "/keys", &json!({"tenant": tenant, "manage": true})).json();
    made["key"].as_str().unwrap_or_else(|| panic!("{made}")).to_owned()
}

#[track_caller]
fn history(gateway: &Gateway, key: &str, query: &str) -> Value {
    let reply = gateway.get_as(key, &format!("/v1/usage?{query}"));
    assert_eq!(reply.status(), 200, "{}", reply.text());
    reply.json()
}

/// It costs 0.07.
fn past_record(id: u128, fields: Value) -> String {
    let mut record = json!({
        "v": 1, "id": format!("{id:032x}"), "time": "2025-11-18T11:00:00.000Z", "tenant": "acme", "key_id": "k1",
        "pool": "p", "model": "m", "outcome": "completed", "input_tokens": 50, "output_tokens": 2,
    });
    record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    format!("{record}\n")
}

fn sources(bill: &Value) -> Value {
    bill["gateways"].as_array().unwrap().iter().map(|part| json!([part["name"], part["source"]])).collect()
}

#[test]
fn a_months_bill_is_the_sum_of_three_journals_and_what_each_tenant_sees() {
    let site = Site::start(&["a", "b", "c"]);
    for (index, gateway) in (0..).zip(&site.gateways) {
        let id = 1_000 * (index + 1);
        let session = format!(r#"{{"device_id":"laptop","account_uuid":"","session_id":"{index}"}}"#);
        let lines = [
            past_record(id, json!({"user": session})),
            past_record(id + 1, json!({"tenant": "zed", "key_id": "k2", "input_tokens": 10 * index})),
            past_record(id + 2, json!({"time": "2025-11-30T23:59:59.999Z", "key_id": "k3", "model": "other"})),
            past_record(id + 3, json!({"time": "2025-12-01T00:00:00.000Z"})),
            // A batch's line that each gateway has run, for 0.01.
            past_record(7, json!({"agent": "batch_1", "tier": "flex"})),
        ];
        let name = SEGMENT.replace("old", &index.to_string());
        fs::write(journal_of(gateway).join(name), lines.concat()).unwrap();
    }
    // More than a mailbox holds at once, even compressed.
    let mut random = fastrand::Rng::with_seed(1);
    let mut noise = || String::from_iter(std::iter::repeat_with(|| random.alphanumeric()).take(100_000));
    let large: String = (0..40).map(|id| past_record(10_000 + id, json!({"tenant": "zed", "x": noise()}))).collect();
    let packed = zstd::encode_all(large.as_bytes(), 1).unwrap();
    fs::write(journal_of(&site.gateways[2]).join(format!("{SEGMENT}.zst")), packed).unwrap();

    let bill = site.bill(&format!("--month {PAST}"));
    let amounts = Value::from_iter(bill["bills"].as_array().unwrap().iter().map(|row| row["amount"].clone()));
    assert_eq!((&amounts, &bill["records"]["duplicates"]), (&json!(["0.43", "2.89"]), &json!(2)));
    let journals = Vec::from_iter(site.gateways.iter().map(|gateway| journal_of(gateway).display().to_string()));
    let from_files = site.bill(&format!("--month {PAST} --offline {}", journals.join(" ")));
    assert_eq!((&bill["totals"], &bill["bills"]), (&from_files["totals"], &from_files["bills"]));

    for (index, tenant) in ["acme", "zed"].into_iter().enumerate() {
        let key = manager_of(&site.gateways[0], tenant);
        for (gateway, by) in site.gateways.iter().cycle().zip(["key", "user", "model", "tier", "day"]) {
            let own = history(gateway, &key, &format!("month={PAST}&by={by}"));
            let billed =
                site.bill(&format!("--month {PAST} --tenant {tenant} --by {by} --offline {}", journals.join(" ")));
            assert_eq!((&own["data"], &own["complete"]), (&billed["totals"], &json!(true)), "{tenant} by {by}");
            assert_eq!(own["total"]["amount"], amounts[index]);
            if (tenant, by) == ("acme", "user") {
                assert_eq!((&own["data"][1]["user"], &own["data"][1]["requests"]), (&json!("laptop"), &json!(3)));
            }
        }
    }
}

#[test]
fn a_gateway_that_has_stopped_is_named_until_it_is_back_or_supplied_or_retired() {
    let mut site = Site::start(&["a", "b", "c"]);
    let key = manager_of(&site.gateways[0], "acme");
    for gateway in &site.gateways {
        spend(gateway, "acme", 50);
        gateway.records(1);
    }
    let stale = site.office.path().join("stale");
    copy_folder(&journal_of(&site.gateways[2]), &stale);
    spend(&site.gateways[2], "acme", 50);
    let month = format!("month={}", &site.gateways[2].records(2)[1]["time"].as_str().unwrap()[..7]);
    let bill = site.bill("");
    assert_eq!(sources(&bill), json!([["a", "gateway"], ["b", "gateway"], ["c", "gateway"]]));
    assert_eq!(bill["bills"][0]["amount"], "0.28");
    assert_eq!(history(&site.gateways[0], &key, &month)["total"]["amount"], "0.28");

    site.stop(2);
    let named = format!(r#"the gateway "c" ({}) is missing"#, bill["gateways"][2]["id"].as_str().unwrap());
    for arguments in ["", "stale", "--format csv"] {
        let (is_done, report, complaint) = site.usage(arguments);
        assert!(!is_done && complaint.contains(&named) && report.contains("INCOMPLETE"), "{report}{complaint}");
    }
    let own = history(&site.gateways[0], &key, &month);
    assert_eq!((&own["complete"], &own["total"]["amount"]), (&json!(false), &json!("0.14")));
    // It served in no other month, and its own host can still read its journal.
    site.bill(&format!("--month {PAST}"));
    assert!(usage_in(site.gateways[2].folder.path(), "").0);

    // Redis forgets it, but the others do not.
    let kept_roll = || fs::read_to_string(journal_of(&site.gateways[0]).join(".gateways-1.json")).unwrap_or_default();
    eventually("another gateway has heard of the stop", || kept_roll().contains("stopped").then_some(()));
    site.redis.run::<()>("FLUSHALL");
    site.redis.run::<()>("CLIENT KILL USER expediter");
    eventually("both are back", || (site.redis.run::<usize>("ZCARD expediter:v1:bills:processes") == 2).then_some(()));
    eventually("only that gateway is missing", || {
        let complaint = site.usage("").2;
        (complaint.contains(&named) && complaint.matches("INCOMPLETE").count() == 1).then_some(())
    });

    let supplied = site.bill(&format!("stale {}", journal_of(&site.gateways[2]).display()));
    assert_eq!((&supplied["bills"], &sources(&supplied)[2]), (&bill["bills"], &json!(["c", "copy"])));

    let retire = |index: usize| site.usage(&format!("--retire {}", bill["gateways"][index]["id"].as_str().unwrap()));
    assert!(retire(0).2.contains("is running"));
    assert!(retire(2).0);
    let without = site.bill("");
    assert_eq!((&without["complete"], &sources(&without)[2]), (&json!(false), &json!(["c", "retired"])));

    // A gateway that holds a copy answers for it, to tenants too. It counts once when the original is back.
    copy_folder(&journal_of(&site.gateways[2]), &journal_of(&site.gateways[1]).join("c"));
    for source in ["copy", "gateway"] {
        let whole =
            eventually("its part is there", || Some(site.bill("")).filter(|bill| sources(bill)[2][1] == source));
        assert_eq!((&whole["bills"], &whole["complete"]), (&bill["bills"], &json!(true)));
        let own = history(&site.gateways[0], &key, &month);
        assert_eq!((&own["complete"], &own["total"]["amount"]), (&json!(true), &json!("0.28")));
        if source == "copy" {
            site.gateways[2].start_again(&mut expediter());
        }
    }
}

#[test]
fn a_stale_copy_on_another_gateway_hides_nothing_from_a_tenant() {
    let site = Site::start(&["a", "b"]);
    let key = manager_of(&site.gateways[0], "acme");
    let spend_on_both = |count| {
        for gateway in &site.gateways {
            spend(gateway, "acme", 50);
            gateway.records(count);
        }
    };
    spend_on_both(1);
    for (from, to) in [(0, 1), (1, 0)] {
        copy_folder(&journal_of(&site.gateways[from]), &site.office.path().join(to.to_string()));
    }
    spend_on_both(2);
    for (index, gateway) in site.gateways.iter().enumerate() {
        copy_folder(&site.office.path().join(index.to_string()), &journal_of(gateway).join("other"));
    }
    let own = history(&site.gateways[0], &key, "by=day");
    assert_eq!((&own["total"]["requests"], &own["complete"]), (&json!(4), &json!(true)));
}

#[test]
fn a_gateway_keeps_its_place_through_an_upgrade_but_not_with_an_empty_disk() {
    let mut site = Site::start(&["a"]);
    spend(&site.gateways[0], "acme", 50);
    let successor = site.gateways[0].upgrade();
    site.gateways[0].await_exit();
    let bill = eventually("the successor is listed", || {
        let (is_done, report, _) = site.usage("--format json");
        is_done.then(|| serde_json::from_str::<Value>(&report).unwrap())
    });
    assert_eq!((sources(&bill), &bill["bills"][0]["amount"]), (json!([["a", "gateway"]]), &json!("0.07")));

    // It is killed, and a host of the same name takes its place.
    drop(successor);
    let saved = site.office.path().join("saved");
    fs::rename(journal_of(&site.gateways[0]), &saved).unwrap();
    site.gateways[0].start_again(&mut expediter());
    site.await_listed(2);
    let id = bill["gateways"][0]["id"].as_str().unwrap();
    let (is_done, _, complaint) = site.usage("");
    assert!(!is_done && complaint.contains(&format!("({id}) is missing: it does not answer")), "{complaint}");
}

#[test]
fn a_running_gateway_that_has_lost_a_segment_fails_the_bills_that_need_it() {
    let mut site = Site::start(&["a"]);
    let key = manager_of(&site.gateways[0], "acme");
    let segment = journal_of(&site.gateways[0]).join(SEGMENT.replace("old", "a"));
    fs::write(&segment, past_record(1, json!({}))).unwrap();
    site.stop(0);
    copy_folder(&journal_of(&site.gateways[0]), &site.office.path().join("backup"));
    fs::remove_file(segment).unwrap();
    site.gateways[0].start_again(&mut expediter());

    let month = format!("--month {PAST}");
    eventually("the loss is named", || site.usage(&month).2.contains("are gone from its journal").then_some(()));
    site.await_listed(1);
    assert!(!site.usage(&month).0);
    assert_eq!(history(&site.gateways[0], &key, &format!("month={PAST}"))["complete"], false);
    assert_eq!(site.bill(&format!("{month} backup"))["bills"][0]["amount"], "0.07");
    site.bill("--from 2025-11-19");
    site.bill("");
}

#[test]
fn a_bill_fails_if_it_cannot_know_every_gateway() {
    let mut site = Site::start(&["a"]);
    let key = manager_of(&site.gateways[0], "acme");
    spend(&site.gateways[0], "acme", 50);
    site.gateways[0].records(1);
    let unrecorded = Gateway::start(&format!("{}[quota]\nredis = '{}'\n", pool(&site.fleet.urls()), site.redis.url()));
    eventually("the bill fails", || {
        site.usage("").2.contains("keep no journal, or are of an earlier release: 1").then_some(())
    });
    drop(unrecorded);

    site.redis.kill();
    let (is_done, report, complaint) = usage_in(site.gateways[0].folder.path(), "");
    assert!(!is_done && report.contains("0.07") && complaint.contains("cannot connect"), "{report}{complaint}");
    assert!(!complaint.contains("PASSWORD"));
    assert!(usage_in(site.gateways[0].folder.path(), "--offline").0);
    let own = history(&site.gateways[0], &key, "by=model");
    assert_eq!((&own["complete"], &own["data"][0]["amount"]), (&json!(false), &json!("0.07")));
}

#[test]
fn a_lone_gateway_tells_a_managing_key_and_names_what_is_wrong_with_a_query() {
    let fleet = quick(1);
    let billing = format!("{JOURNAL}keep = '40d'\n{PRICES}");
    let gateway = Gateway::start(&format!("{STATE}{}{}{billing}", pool(&fleet.urls()), tenant("acme", "")));
    let key = manager_of(&gateway, "acme");
    gateway.get_as("acme", "/v1/usage?month=2025-11").expect_error(403, "permission_denied");
    assert_eq!(gateway.get_as("acme", "/v1/usage").json()["object"], "usage");
    for (query, param) in [
        ("month=2025-13", "month"),
        ("month=2025-11&month=2025-12", "month"),
        ("month=", "month"),
        ("by=tenant", "by"),
        ("by=key,%ff", "by"),
        ("tenant=zed", "tenant"),
    ] {
        let reply = gateway.get_as(&key, &format!("/v1/usage?{query}"));
        reply.expect_error(400, "invalid_field");
        assert_eq!(reply.json()["error"]["param"], param);
    }
    assert_eq!(history(&gateway, &key, &format!("month={PAST}"))["complete"], false);
    assert!(usage_in(gateway.folder.path(), &format!("--month {PAST}")).2.contains("longer ago than `keep`"));
    let empty = history(&gateway, &key, "by=day");
    assert_eq!(
        (&empty["data"], &empty["total"]["requests"], &empty["complete"]),
        (&json!([]), &json!(0), &json!(true))
    );

    for count in 1..=2 {
        spend(&gateway, "acme", 50);
        gateway.records(count);
        let amount = Money(count as u128 * "0.07".parse::<Money>().unwrap().0);
        assert_eq!(history(&gateway, &key, "by=key,day")["data"][0]["amount"], json!(amount));
    }
}
