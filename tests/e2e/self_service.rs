//! What a managing key does for its tenant.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

const KEYS: &str = "/v1/keys";

fn start(replicas: &[String], more: &str) -> Gateway {
    let prices = "[usage.prices]\npools.p = { input = 1, output = 1 }\n";
    Gateway::start(&format!("{STATE}{}{}{prices}{more}", pool(replicas), tenant("acme", "")))
}

/// Gives the key and its id.
#[track_caller]
fn make(gateway: &Gateway, lead: &str, terms: Value) -> [String; 2] {
    let reply = gateway.post_as(lead, KEYS, &terms);
    assert_eq!((reply.status(), reply.header("cache-control")), (200, Some("no-store")), "{}", reply.text());
    ["key", "key_id"].map(|field| reply.json()[field].as_str().unwrap().to_owned())
}

fn listed(gateway: &Gateway, lead: &str, id: &str) -> Option<Value> {
    gateway.get_as(lead, KEYS).json()["data"].as_array().unwrap().iter().find(|key| key["key_id"] == id).cloned()
}

fn status(gateway: &Gateway, key: &str) -> u16 {
    gateway.get_as(key, "/v1/models").status()
}

#[test]
fn a_key_is_made_listed_and_revoked_on_every_gateway_at_once() {
    let redis = Redis::start();
    let [one, two] = [(); 2].map(|()| start(&[], &format!("[quota]\nredis = '{}'\n", redis.url())));
    let [lead, lead_id] = one.add_key("--tenant acme --manage");
    let [key, id] = make(&one, &lead, json!({"label": "ci"}));
    assert_eq!(status(&two, &key), 200);
    two.get_as(&key, KEYS).expect_error(403, "permission_denied");
    let row = listed(&two, &lead, &id).unwrap();
    assert_eq!([&row["label"], &row["created_by"]], ["ci", &format!("key:{lead_id}")]);
    assert!(row["created"].is_string() && row["last_used"].is_string() && row.get("key").is_none(), "{row}");

    assert_eq!(two.call_as(&lead, "DELETE", &format!("{KEYS}/{id}"), "").json()["shared"], true);
    assert_eq!((status(&one, &key), listed(&one, &lead, &id)), (401, None));
    one.must(&format!("key set {lead_id} manage=false"));
    two.get_as(&lead, KEYS).expect_error(403, "permission_denied");
}

#[test]
fn a_key_beyond_its_maker_or_a_bad_request_is_refused_and_changes_nothing() {
    let gateway = start(&[], "");
    let limits = "tokens_per_second=10 max_in_flight=2 requests_per_minute=60 budget=5/month";
    let [lead, lead_id] = gateway.add_key(&format!("--tenant acme --manage --expires 30d {limits}"));
    let audit = gateway.admin_page("/audit").json();
    for (terms, field) in [
        (json!({"expires": "31d"}), "expires"),
        (json!({"expires": "999999999999y"}), "expires"),
        (json!({"limits": {"tokens_per_second": 11}}), "limits.tokens_per_second"),
        (json!({"limits": {"tokens_per_second": -1}}), "limits.tokens_per_second"),
        (json!({"limits": {"burst_tokens": 601}}), "limits.burst_tokens"),
        (json!({"limits": {"max_in_flight": 3}}), "limits.max_in_flight"),
        (json!({"limits": {"requests_per_minute": 61}}), "limits.requests_per_minute"),
        (json!({"limits": {"budget": {"amount": 6, "per": "month"}}}), "limits.budget"),
        (json!({"manage": true}), "manage"),
        (json!({"tenant": "other"}), "tenant"),
        (json!({"parent": null}), "parent"),
        (json!({"key_sha256": "ab".repeat(32)}), "key_sha256"),
        (json!({"label": "a\u{1b}[2J"}), "label"),
    ] {
        let reply = gateway.post_as(&lead, KEYS, &terms);
        reply.expect_error(400, "invalid_field");
        assert_eq!(reply.json()["error"]["param"], field, "{terms}");
    }
    gateway.post_as(&lead, KEYS, "[]").expect_error(400, "invalid_json");
    gateway.post_as(&lead, KEYS, &json!({"label": "a".repeat(5000)})).expect_error(413, "body_too_large");
    gateway.get_as(&lead, "/v1/keys?tenant=other").expect_error(400, "invalid_field");
    gateway.call_as(&lead, "DELETE", "/v1/keys/%ff", "").expect_error(404, "key_not_found");
    gateway.call_as(&lead, "DELETE", "/v1/keys/acme", "").expect_error(403, "permission_denied");
    assert_eq!(gateway.admin_page("/audit").json(), audit);

    let [_, id] = make(&gateway, &lead, json!({"expires": null, "limits": {"max_in_flight": 1, "budget": null}}));
    let [own, mut expected] = [&id, &lead_id].map(|id| listed(&gateway, &lead, id).unwrap());
    expected["limits"]["max_in_flight"] = 1.into();
    assert_eq!([&own["limits"], &own["expires"]], [&expected["limits"], &expected["expires"]]);
}

#[test]
fn made_keys_share_their_makers_limits_and_expiry_as_those_change() {
    let fleet = quick(1);
    let mut gateway = start(&fleet.urls(), "");
    let [lead, lead_id] = gateway.add_key("--tenant acme --manage");
    let [[first, _], [second, _]] = [(); 2].map(|()| make(&gateway, &lead, json!({})));
    let send = |gateway: &Gateway, key: &str| gateway.post_as(key, CHAT, &chat(json!({"max_tokens": 1})));
    gateway.must(&format!("key set {lead_id} budget=0.000001/month"));
    assert_eq!(send(&gateway, &first).status(), 200);
    gateway.restart(Signal::TERM);
    let [third, _] = make(&gateway, &lead, json!({}));
    for key in [&lead, &second, &third] {
        send(&gateway, key).expect_error(429, "insufficient_quota");
    }
    assert_eq!(gateway.get_as(&third, "/v1/usage").json()["parent_key"]["requests"], 1);

    gateway.must(&format!("key set {lead_id} budget= expires=1s"));
    eventually("it expires", || gateway.get_as(&first, "/v1/models").text().contains("has expired").then_some(()));
    gateway.must(&format!("key set {lead_id} expires="));
    assert_eq!(send(&gateway, &first).status(), 200);
}

#[test]
fn a_made_key_is_never_in_a_higher_tier_than_its_maker_as_that_changes() {
    let fleet = quick(1);
    let tiers = "[tiers]\ngold.priority = 3\nsilver.priority = 2\ntwin.priority = 2\nbronze.priority = 1\n";
    let gateway = start(&fleet.urls(), tiers);
    gateway.must("tenant set team tier=gold");
    let [lead, lead_id] = gateway.add_key("--tenant team --manage --tier silver");
    for tier in ["gold", "twin", "missing"] {
        let reply = gateway.post_as(&lead, KEYS, &json!({"tier": tier}));
        reply.expect_error(400, "invalid_field");
        assert_eq!(reply.json()["error"]["param"], "tier");
    }
    let [[plain, plain_id], [lower, _]] =
        [None, Some("bronze")].map(|tier| make(&gateway, &lead, json!({"tier": tier})));
    let tiers = || {
        let replies = [&lead, &plain, &lower].map(|key| gateway.post_as(key, CHAT, &chat(json!({"max_tokens": 1}))));
        replies.map(|reply| reply.header("x-expediter-tier").unwrap().to_owned())
    };
    assert_eq!(tiers(), ["silver", "silver", "bronze"]);
    gateway.must(&format!("key set {lead_id} tier=flex"));
    assert_eq!(tiers(), ["flex"; 3]);
    assert_eq!(listed(&gateway, &lead, &plain_id).unwrap()["tier"], "flex");
    gateway.must(&format!("key set {lead_id} tier="));
    assert_eq!(tiers(), ["gold", "silver", "bronze"]);

    gateway.must("tenant set team tier=bronze");
    gateway.must(&format!("key set {plain_id} label=still-changeable"));
    assert!(gateway.order(&["key", "set", &plain_id, "tier=silver"]).1.contains("below its tenant's"));
    assert_eq!(tiers(), ["bronze"; 3]);
}

#[test]
fn revoking_a_managing_key_revokes_its_keys_unless_they_are_kept() {
    let mut gateway = start(&[], "");
    let [[leaked, _], [retired, retired_id]] = [(); 2].map(|()| gateway.add_key("--tenant acme --manage"));
    let [[forged, forged_id], [kept, _]] = [&leaked, &retired].map(|lead| make(&gateway, lead, json!({})));
    assert!(gateway.must(&format!("key revoke {leaked}")).contains(&forged_id));
    gateway.must(&format!("key revoke {retired_id} --keep-its-keys"));
    for _ in 0..2 {
        assert_eq!([&leaked, &forged, &retired, &kept].map(|key| status(&gateway, key)), [401, 401, 401, 200]);
        gateway.restart(Signal::KILL);
    }
}

#[test]
fn a_key_that_was_made_while_its_maker_was_being_revoked_elsewhere_stops_too() {
    let mut redis = Redis::start();
    let [one, two] = [(); 2].map(|()| start(&[], &format!("[quota]\nredis = '{}'\n", redis.url())));
    let [lead, lead_id] = one.add_key("--tenant acme --manage");
    redis.kill();
    assert_eq!(one.call("DELETE", &format!("/keys/{lead_id}"), "").json()["shared"], false);
    let [key, id] = make(&two, &lead, json!({}));
    redis.restart();
    eventually("both know all", || {
        (one.admin_page("/keys").text().contains(&id) && status(&two, &lead) == 401).then_some(())
    });
    assert_eq!([status(&one, &key), status(&two, &key)], [401, 401]);
}

#[test]
fn calls_at_the_same_moment_do_not_pass_max_keys() {
    let gateway = start(&[], "[limits]\nmax_keys = 4\n");
    let [lead, _] = gateway.add_key("--tenant acme --manage");
    let mut calls = [(); 10].map(|()| gateway.send_as(&lead, KEYS, ""));
    let (made, refused): (Vec<_>, Vec<_>) =
        calls.iter_mut().map(Connection::reply).partition(|reply| reply.status() == 200);
    assert_eq!(made.len(), 3);
    for reply in refused {
        reply.expect_error(400, "too_many_keys");
    }
    gateway.call_as(&lead, "DELETE", &format!("{KEYS}/{}", made[0].json()["key"].as_str().unwrap()), "");
    make(&gateway, &lead, json!({}));
}
