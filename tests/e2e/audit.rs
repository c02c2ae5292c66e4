//! Who changed what, and when.

use rustix::process::Signal;
use serde_json::{Value, json};
use shard::wire::digest::{hex, sha256};

use crate::support::*;

fn records(gateway: &Gateway, flags: &str) -> Vec<Value> {
    let reply: Value = serde_json::from_str(&gateway.must(&format!("audit --json{flags}"))).unwrap();
    reply["audit"].as_array().unwrap().clone()
}

fn deeds(records: &[Value]) -> Vec<String> {
    let text = |record: &Value, field: &str| record[field].as_str().unwrap_or("-").to_owned();
    let deed = |record| ["by", "address", "gateway", "action", "tenant"].map(|field| text(record, field)).join(" ");
    records.iter().map(deed).collect()
}

#[test]
fn each_change_and_order_is_recorded_once_on_every_gateway_and_outlasts_them_all() {
    let redis = Redis::start();
    let mock = Mock::start();
    let config = |name: &str| {
        let quota = format!("[quota]\nredis = '{}'\n", redis.url());
        format!("name = '{name}'\n{STATE}{}{quota}{}", pool(&[&mock.url]), admin("ada", "admin"))
    };
    let [mut one, two] = ["one", "two"].map(|name| Gateway::start(&config(name)));
    let started = jiff::Timestamp::now().as_millisecond();
    one.must("tenant set acme max_in_flight=1 --token ada");
    two.must("tenant set acme max_in_flight=2 --token ada");
    let [lead, lead_id] = one.add_key("--tenant acme --manage --token ada");
    let made = two.post_as(&lead, "/v1/keys", &json!({"label": "ci"})).json();
    one.must(&format!("key set {lead_id} label=lead --token ada"));
    for _ in 0..2 {
        one.must(&format!("key revoke {lead} --token ada"));
    }
    one.must("tenant remove acme --token ada");
    one.must(&format!("drain {} --wait --token ada", mock.url));
    one.must(&format!("restore {} --token ada", mock.url));
    one.must("reload --token ada");
    one.rewrite("password-in-the-wrong-place = 1");
    one.signal(Signal::HUP);

    let all =
        eventually("the last order arrives", || Some(records(&two, " --token ada")).filter(|all| all.len() >= 11));
    let by_lead = format!("key:{lead_id} 127.0.0.1 two key.add acme");
    let expected = [
        "admin:ada 127.0.0.1 one tenant.set acme",
        "admin:ada 127.0.0.1 two tenant.set acme",
        "admin:ada 127.0.0.1 one key.add acme",
        &by_lead,
        "admin:ada 127.0.0.1 one key.set acme",
        "admin:ada 127.0.0.1 one key.revoke acme",
        "admin:ada 127.0.0.1 one tenant.remove acme",
        "admin:ada 127.0.0.1 one drain -",
        "admin:ada 127.0.0.1 one restore -",
        "admin:ada 127.0.0.1 one reload -",
        "signal:SIGHUP - one reload -",
    ];
    assert_eq!(deeds(&all), expected);
    assert_eq!(all[1]["details"], json!({"from": {"max_in_flight": 1}, "to": {"max_in_flight": 2}}));
    assert_eq!([&all[3]["key_id"], &all[5]["details"]["revoked_keys"][0]], [&made["key_id"]; 2]);
    assert_eq!(all[10]["details"], json!({"refused": true}));
    let time: jiff::Timestamp = all[0]["time"].as_str().unwrap().parse().unwrap();
    assert!((started..=jiff::Timestamp::now().as_millisecond()).contains(&time.as_millisecond()));
    assert_eq!(records(&two, " --tenant acme --token ada"), all[..7]);

    let shown = format!("{}{}{}", two.must("audit --token ada"), one.log(), two.log());
    for secret in [&lead, made["key"].as_str().unwrap()] {
        assert!(!shown.contains(secret) && !shown.contains(&hex(&sha256(secret.as_bytes()))));
    }

    one.rewrite(&config("one"));
    one.signal(Signal::TERM);
    one.await_exit();
    drop((two, redis));
    one.start_again(&mut expediter());
    assert_eq!(records(&one, " --token ada"), all);
}

#[test]
fn the_records_of_gateways_without_redis_are_read_together_and_an_upgrade_is_among_them() {
    let start = |name| Gateway::start(&format!("name = '{name}'\n{STATE}{}", pool(&[""; 0])));
    let [one, two] = ["one", "two"].map(start);
    two.must("tenant set acme");
    let _successor = one.upgrade();
    let both = format!(" --admin {}", two.admin);
    let all = eventually("the upgrade is read", || Some(records(&one, &both)).filter(|all| all.len() == 2));
    assert_eq!(deeds(&all), ["anyone 127.0.0.1 two tenant.set acme", "anyone 127.0.0.1 one upgrade -"]);
}

#[test]
fn a_long_audit_is_read_whole_and_its_oldest_records_leave_the_disk_and_redis() {
    let redis = Redis::start();
    let mut gateway = Gateway::start(&format!("{STATE}{}[quota]\nredis = '{}'\n", pool(&[""; 0]), redis.url()));
    gateway.must("tenant set acme");
    let [lead, _] = gateway.add_key("--tenant acme --manage");
    gateway.signal(Signal::TERM);
    gateway.await_exit();
    let mut database = rusqlite::Connection::open(gateway.folder.path().join("state/state.sqlite")).unwrap();
    let filling = database.transaction().unwrap();
    let now = jiff::Timestamp::now().as_microsecond();
    for number in 0..1010 {
        let id = format!("{:017}-0", now + number);
        let record = json!({"id": id, "by": "key:1", "tenant": "acme", "details": number}).to_string();
        let insert = "INSERT INTO entries (name, stamp, value) VALUES (?1, 1, ?2)";
        filling.execute(insert, [format!("audit:{id}"), record]).unwrap();
    }
    filling.commit().unwrap();

    gateway.start_again(&mut expediter());
    eventually("the oldest have gone", || {
        let count = "SELECT count(*) FROM entries WHERE name LIKE 'audit:%'";
        let on_disk: u32 = database.query_row(count, [], |row| row.get(0)).unwrap();
        let names: Vec<String> = redis.run("HKEYS expediter:v1:{state}:entries");
        let in_redis = names.iter().filter(|name| name.starts_with("audit:")).count();
        (on_disk == 1002 && in_redis == 1002).then_some(())
    });
    let all = records(&gateway, "");
    assert_eq!((all.len(), &all[2]["details"], &all[1001]["details"]), (1002, &json!(10), &json!(1009)));
    let refusal = gateway.post_as(&lead, "/v1/keys", "");
    refusal.expect_error(400, "too_many_keys");
    assert!(refusal.text().contains("within 24 hours"));
}

#[test]
fn without_a_state_an_order_is_only_logged_and_the_command_says_so() {
    let gateway = Gateway::start(&pool(&[""; 0]));
    gateway.must("reload");
    gateway.await_log("an order was given");
    assert!(gateway.order(&["audit"]).1.contains("set `state` in [server]"));
}
