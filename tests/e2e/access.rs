//! No damage, full disk or mishap of Redis lets in whoever should be out, or shuts out anyone else.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::{Value, json};
use shard::wire::digest::{hex, sha256};

use crate::support::*;

const NO_REPLICAS: [&str; 0] = [];

fn start(more: &str) -> Gateway {
    Gateway::start(&format!("{STATE}{}{more}", pool(&NO_REPLICAS)))
}

fn sharing(redis: &Redis) -> String {
    format!("[quota]\nredis = '{}'\n", redis.url())
}

fn digest(key: &str) -> String {
    hex(&sha256(key.as_bytes()))
}

fn id(key: &str) -> String {
    digest(key)[..12].to_owned()
}

/// Makes the tenant `acme`, and gives it these keys.
fn add_keys(gateway: &Gateway, keys: &[&str]) {
    gateway.must("tenant set acme");
    for key in keys {
        gateway.must(&format!("key add --tenant acme --sha256 {}", digest(key)));
    }
}

fn status(gateway: &Gateway, key: &str) -> u16 {
    gateway.get_as(key, "/v1/models").status()
}

fn listed(gateway: &Gateway, key: &str) -> Vec<Value> {
    let keys = gateway.admin_page("/keys").json()["keys"].take();
    keys.as_array().unwrap().iter().filter(|row| row["key_id"] == id(key)).cloned().collect()
}

fn state_file(gateway: &Gateway, suffix: &str) -> PathBuf {
    gateway.folder.path().join(format!("state/state.sqlite{suffix}"))
}

/// Kills the gateway, does `damage`, and starts it again.
fn restart_after(gateway: &mut Gateway, damage: impl FnOnce(&Gateway)) {
    gateway.signal(Signal::KILL);
    gateway.await_exit();
    damage(gateway);
    gateway.start_again(&mut expediter());
}

fn run_sql(gateway: &Gateway, statement: &str) {
    assert!(rusqlite::Connection::open(state_file(gateway, "")).unwrap().execute(statement, []).unwrap() > 0);
}

fn check(gateway: &Gateway) -> (bool, String) {
    run(expediter().args(["check", "--offline", "--config"]).arg(gateway.folder.path().join("expediter.toml")))
}

/// No file of the gateway's can then be written beyond its first byte.
fn fill_disk(gateway: &Gateway, is_full: bool) {
    let limit = Rlimit { current: is_full.then_some(1), maximum: None };
    prlimit(Some(Pid::from_child(&gateway.process)), Resource::Fsize, limit).unwrap();
}

#[test]
fn a_gateway_whose_state_is_emptied_or_has_no_readable_tenant_serves_nobody() {
    let damages: [fn(&Gateway); 4] = [
        |gateway| fs::write(state_file(gateway, ""), "").unwrap(),
        |gateway| fs::remove_dir_all(gateway.folder.path().join("state")).unwrap(),
        |gateway| run_sql(gateway, "DELETE FROM entries WHERE name = 'tenant:acme'"),
        |gateway| run_sql(gateway, "UPDATE entries SET value = '{' WHERE name = 'tenant:acme'"),
    ];
    for damage in damages {
        let mut gateway = start("");
        add_keys(&gateway, &["key"]);
        restart_after(&mut gateway, damage);
        assert_eq!(status(&gateway, "anyone"), 401);
        assert_ne!(status(&gateway, "key"), 200);
    }
}

#[test]
fn an_acknowledged_change_does_not_depend_on_the_write_ahead_log() {
    for kept_share in [0, 2] {
        let mut gateway = start("");
        add_keys(&gateway, &["live", "revoked"]);
        gateway.must(&format!("key revoke {}", id("revoked")));
        restart_after(&mut gateway, |gateway| {
            let log = fs::read(state_file(gateway, "-wal")).unwrap();
            fs::write(state_file(gateway, "-wal"), &log[..log.len() * kept_share / 4]).unwrap();
            fs::remove_file(state_file(gateway, "-shm")).unwrap();
        });
        assert_eq!(["live", "revoked", "anyone"].map(|key| status(&gateway, key)), [200, 401, 401]);
    }
}

#[test]
fn a_damaged_entry_is_named_and_shuts_out_only_its_own_key() {
    let mut gateway = start("");
    add_keys(&gateway, &["sound", "cut", "binary"]);
    restart_after(&mut gateway, |gateway| {
        run_sql(gateway, &format!("UPDATE entries SET value = substr(value, 9) WHERE name = 'key:{}'", id("cut")));
        run_sql(
            gateway,
            &format!("UPDATE entries SET value = x'ff00', stamp = 'x' WHERE name = 'key:{}'", id("binary")),
        );
    });
    assert_eq!(status(&gateway, "sound"), 200);
    for key in ["cut", "binary"] {
        gateway.get_as(key, "/v1/models").expect_error(503, "key_blocked");
        let finding = format!("the entry `key:{}` in {} is damaged", id(key), state_file(&gateway, "").display());
        gateway.await_log(&finding);
        let (is_fine, output) = check(&gateway);
        assert!(!is_fine && output.contains(&finding), "{output}");
        assert_eq!(listed(&gateway, key)[0]["state"], "blocked");
        assert_eq!(gateway.metric("state_healthy"), 0.0);
        gateway.must(&format!("key revoke {}", id(key)));
        assert_eq!(status(&gateway, key), 401);
    }
    assert_eq!(gateway.metric("state_healthy"), 1.0);
}

#[test]
fn a_damaged_entry_is_mended_from_redis() {
    let redis = Redis::start();
    let mut gateway = start(&sharing(&redis));
    add_keys(&gateway, &["key"]);
    restart_after(&mut gateway, |gateway| run_sql(gateway, "UPDATE entries SET value = '{' WHERE name LIKE 'key:%'"));
    assert_eq!(status(&gateway, "key"), 200);
    eventually("the file is mended", || check(&gateway).0.then_some(()));
}

#[test]
fn a_change_is_refused_while_the_state_folder_is_gone_and_a_new_file_is_filled() {
    let mut gateway = start("");
    add_keys(&gateway, &["key"]);
    fs::remove_dir_all(gateway.folder.path().join("state")).unwrap();
    gateway.call("POST", "/keys", &json!({"tenant": "acme"})).expect_error(503, "state_unavailable");
    assert_eq!(gateway.admin_page("/keys").json()["keys"].as_array().unwrap().len(), 1);
    eventually("it says so", || (gateway.metric("state_healthy") == 0.0).then_some(()));

    fs::create_dir(gateway.folder.path().join("state")).unwrap();
    fs::write(state_file(&gateway, ""), "").unwrap();
    eventually("it has recovered", || (gateway.metric("state_healthy") == 1.0).then_some(()));
    gateway.restart(Signal::KILL);
    assert_eq!(status(&gateway, "key"), 200);
}

#[test]
fn a_revocation_holds_whatever_the_disk_does_and_is_stored_once_it_can_be() {
    let mut redis = Redis::start();
    let [a, mut b] = [(); 2].map(|()| start(&sharing(&redis)));
    add_keys(&a, &["first", "second", "third"]);
    fill_disk(&b, true);
    assert_eq!(a.call("DELETE", &format!("/keys/{}", id("first")), "").json()["shared"], true);
    let refusal = b.call("DELETE", &format!("/keys/{}", id("second")), "");
    refusal.expect_error(503, "state_unavailable");
    assert!(refusal.text().contains("in force on every gateway, but is not on this one's disk"), "{}", refusal.text());
    b.call("POST", "/keys", &json!({"tenant": "acme"})).expect_error(503, "state_unavailable");
    let statuses = |gateway: &Gateway| ["first", "second", "third"].map(|key| status(gateway, key));
    assert_eq!([statuses(&a), statuses(&b)], [[401, 401, 200]; 2]);

    eventually("it says so", || (b.metric("state_healthy") == 0.0).then_some(()));
    fill_disk(&b, false);
    eventually("it has recovered", || (b.metric("state_healthy") == 1.0).then_some(()));
    redis.kill();
    b.restart(Signal::KILL);
    assert_eq!(statuses(&b), [401, 401, 200]);
}

#[test]
fn a_gateway_starts_and_upgrades_from_what_is_stored_on_a_full_disk() {
    let mut gateway = start("");
    add_keys(&gateway, &["live", "revoked"]);
    gateway.must(&format!("key revoke {}", id("revoked")));
    gateway.signal(Signal::TERM);
    gateway.await_exit();
    // The folder moves to a small file system of the process's own, which is then filled.
    let script = "cd \"$(dirname \"$3\")\" && mv state kept && mkdir state && mount -t tmpfs -o size=256k none state \
                  && cp kept/* state && { cat /dev/zero > state/filler; exec \"$0\" \"$@\"; }";
    let mut confined = command("unshare");
    confined.args(["--map-root-user", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_expediter")]);
    gateway.start_again(&mut confined);
    let statuses = || ["live", "revoked", "anyone"].map(|key| status(&gateway, key));
    assert_eq!(statuses(), [200, 401, 401]);
    gateway.call("POST", "/keys", &json!({"tenant": "acme"})).expect_error(503, "state_unavailable");
    let _successor = gateway.upgrade();
    assert_eq!(statuses(), [200, 401, 401]);
}

#[test]
fn a_change_that_is_shared_is_in_force_on_every_live_gateway() {
    let redis = Redis::start();
    let mut gateways = Vec::from_iter((0..3).map(|_| start(&sharing(&redis))));
    gateways[0].must("tenant set acme");
    for round in 0..12 {
        match round {
            6 => redis.run::<()>("FLUSHALL"),
            9 => drop(gateways.pop()),
            _ => {}
        }
        let reply = gateways[round % 2].call("POST", "/keys", &json!({"tenant": "acme"})).json();
        let statuses = || Vec::from_iter(gateways.iter().map(|it| status(it, reply["key"].as_str().unwrap())));
        assert_eq!((&reply["shared"], statuses()), (&json!(true), vec![200; gateways.len()]));
        // The one that was killed might only be cut off, and so still take the key.
        let revoked = gateways[1].call("DELETE", &format!("/keys/{}", reply["key_id"].as_str().unwrap()), "");
        assert_eq!(revoked.json()["shared"], round < 9);
        assert_eq!(statuses(), vec![401; gateways.len()]);
    }
}

#[test]
fn a_revocation_gets_through_a_redis_that_has_lost_writes_and_kept_its_connections() {
    let redis = Redis::start();
    let [a, b] = [(); 2].map(|()| start(&sharing(&redis)));
    add_keys(&a, &["first"]);
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    let keys = ["entries", "changes"].map(|name| format!("expediter:v1:{{state}}:{name}"));
    let dumps: [Vec<u8>; 2] = keys.each_ref().map(|key| redis.run(&format!("DUMP {key}")));
    add_keys(&a, &["second", "third"]);
    let mut rollback = redis::pipe();
    for (key, dump) in keys.iter().zip(dumps) {
        rollback.cmd("RESTORE").arg(key).arg(0).arg(dump).arg("REPLACE");
    }
    rollback.atomic().exec(&mut connection).unwrap();

    a.must(&format!("key revoke {}", id("first")));
    assert_eq!(status(&b, "first"), 401);
    let newcomer = start(&sharing(&redis));
    assert_eq!(["first", "second", "third"].map(|key| status(&newcomer, key)), [401, 200, 200]);
}

#[test]
fn a_revocation_that_cannot_be_shared_fails_its_command_and_is_shared_later() {
    let mut redis = Redis::start();
    let [a, b] = [(); 2].map(|()| start(&sharing(&redis)));
    add_keys(&a, &["key"]);
    redis.kill();
    let (is_done, output) = a.order(&["key", "revoke", &id("key")]);
    assert!(!is_done && output.contains("the other gateways have not confirmed it"), "{output}");
    assert_eq!(status(&a, "key"), 401);
    redis.restart();
    eventually("the other has it", || (status(&b, "key") == 401).then_some(()));
}

#[test]
fn a_key_that_is_added_again_gets_the_new_expiry() {
    let gateway = start("");
    gateway.must("tenant set acme");
    for expiry in ["90d", "1s"] {
        gateway.must(&format!("key add --tenant acme --sha256 {} --expires {expiry}", digest("key")));
    }
    eventually("the key expires", || gateway.get_as("key", "/v1/models").text().contains("has expired").then_some(()));
}

#[test]
fn a_digest_has_one_owner_and_the_list_says_what_a_request_finds() {
    let mut gateway = start("");
    add_keys(&gateway, &["other", "sound"]);
    gateway.rewrite(&format!("{STATE}{}{}", pool(&NO_REPLICAS), tenant("other", "")));
    for (is_done, output) in [gateway.order(&["reload"]), gateway.order(&["upgrade"]), check(&gateway)] {
        assert!(!is_done && output.contains("it belongs to the tenant `acme`"), "{output}");
    }
    assert_eq!(gateway.get_as("other", "/v1/usage").json()["tenant"], "acme");

    gateway.restart(Signal::TERM);
    gateway.get_as("other", "/v1/models").expect_error(503, "key_blocked");
    assert_eq!(status(&gateway, "sound"), 200);
    let states = || Vec::from_iter(listed(&gateway, "other").iter().map(|row| row["state"].clone()));
    assert_eq!(states(), ["blocked"]);
    gateway.must(&format!("key revoke {}", id("other")));
    assert_eq!((status(&gateway, "other"), states()), (401, vec![json!("revoked")]));
}

#[test]
fn a_pool_with_no_price_is_refused_beforehand_and_after_a_restart_is_closed_only_to_budgets() {
    let fleet = quick(2);
    let urls = fleet.urls();
    let priced = format!("{STATE}{}owns_model = true\n[usage.prices]\npools.p = {{ input = 1 }}\n", pool(&urls[..1]));
    let mut gateway = Gateway::start(&priced);
    add_keys(&gateway, &["free"]);
    gateway.must(&format!("key add --tenant acme --sha256 {} budget=5/day", digest("capped")));
    gateway.must("tenant set team budget=5/month");
    gateway.must(&format!("key add --tenant team --sha256 {}", digest("team")));
    assert!(check(&gateway).0);

    gateway.rewrite(&format!("{priced}[pools.q]\nmodel = 'm'\naliases = ['new']\nreplicas = {:?}\n", &urls[1..]));
    for (is_done, output) in [gateway.order(&["reload"]), gateway.order(&["upgrade"]), check(&gateway)] {
        assert!(!is_done && output.contains("budget needs a price for the pool `q`"), "{output}");
    }

    gateway.restart(Signal::TERM);
    let send = |key: &str, model: &str| gateway.post_as(key, COMPLETIONS, &completion(0..9, json!({"model": model})));
    assert_eq!([send("team", "m"), send("capped", "m"), send("free", "new")].map(|reply| reply.status()), [200; 3]);
    for key in ["team", "capped"] {
        let refusal = send(key, "new");
        refusal.expect_error(503, "price_missing");
        assert!(refusal.text().contains("no price for the pool `q`"));
    }
    // What is wrong already stands in the way of no other change.
    gateway.must("reload");
    let _successor = gateway.upgrade();
}

#[test]
fn a_tenant_whose_tier_is_gone_is_told_so() {
    let mut gateway = start("[tiers.gold]\n");
    add_keys(&gateway, &["key"]);
    gateway.must("tenant set acme tier=gold");
    gateway.rewrite(&format!("{STATE}{}", pool(&NO_REPLICAS)));
    gateway.restart(Signal::TERM);
    let refusal = gateway.get_as("key", "/v1/models");
    refusal.expect_error(503, "key_blocked");
    assert!(refusal.text().contains("gold"), "{}", refusal.text());
    gateway.must("tenant set acme tier=");
    assert_eq!(status(&gateway, "key"), 200);
}

#[test]
fn a_new_gateway_is_not_ready_until_it_has_the_others_keys() {
    let mut redis = Redis::start();
    let first = start(&sharing(&redis));
    add_keys(&first, &["key"]);
    redis.kill();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("expediter.toml");
    fs::copy(first.folder.path().join("expediter.toml"), &path).unwrap();
    let second = Gateway::spawn(expediter().arg("serve").arg("--config").arg(path), folder);
    assert_eq!([first.get("/readyz").status(), second.get("/readyz").status()], [200, 503]);
    assert!(second.admin_page("/readyz").text().contains("state is empty"));
    redis.restart();
    eventually("it serves", || (second.get("/readyz").status() == 200 && status(&second, "key") == 200).then_some(()));
}
