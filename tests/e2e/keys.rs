//! Keys and tenants at run time, on one gateway and on several.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn start(replicas: &[String], more: &str) -> Gateway {
    Gateway::start(&format!("{STATE}{}{}{more}", pool(replicas), tenant("filed", "")))
}

fn add(gateway: &Gateway, flags: &str) -> [String; 2] {
    let reply: Value =
        serde_json::from_str(gateway.must(&format!("key add --json {flags}")).lines().next().unwrap()).unwrap();
    ["key", "key_id"].map(|field| reply[field].as_str().unwrap_or_default().to_owned())
}

fn status(gateway: &Gateway, key: &str) -> u16 {
    gateway.get_as(key, "/v1/models").status()
}

#[test]
fn a_key_works_at_once_outlasts_a_crash_and_is_stored_only_as_a_digest() {
    let mut gateway = start(&[], "");
    gateway.must("tenant set acme max_in_flight=3");
    let ([key, id], [other, _]) = (add(&gateway, "--tenant acme --label laptop"), add(&gateway, "--tenant filed"));
    assert_eq!([status(&gateway, &key), status(&gateway, &other), status(&gateway, "filed")], [200; 3]);
    let listed = gateway.must("key list --tenant acme");
    assert!(
        listed.contains(&id) && listed.contains("laptop") && !listed.contains(&key) && !listed.contains("filed"),
        "{listed}"
    );
    gateway.await_log("a key was added");
    assert!(!gateway.log().contains(&key));

    gateway.restart(Signal::KILL);
    assert_eq!(gateway.get_as(&key, "/v1/usage").json()["limits"]["max_in_flight"], 3);
    gateway.must(&format!("key revoke {id}"));
    assert_eq!([status(&gateway, &key), status(&gateway, &other)], [401, 200]);
    gateway.restart(Signal::KILL);
    assert_eq!([status(&gateway, &key), status(&gateway, &other)], [401, 200]);
    for file in std::fs::read_dir(gateway.folder.path().join("state")).unwrap() {
        assert!(!String::from_utf8_lossy(&std::fs::read(file.unwrap().path()).unwrap()).contains(&key[7..]));
    }
}

#[test]
fn a_removed_tenants_keys_do_not_come_back_with_its_name_and_the_door_stays_shut() {
    let mut gateway = Gateway::start(&format!("{STATE}{}", pool(&[""; 0])));
    assert_eq!(status(&gateway, "anyone"), 401);
    gateway.must("tenant set acme");
    let [key, _] = add(&gateway, "--tenant acme");
    gateway.must("tenant remove acme");
    gateway.restart(Signal::TERM);
    assert_eq!([status(&gateway, &key), status(&gateway, "anyone")], [401, 401]);
    gateway.must("tenant set acme");
    assert_eq!(status(&gateway, &key), 401);
}

#[test]
fn a_key_expires_and_has_its_own_limits_within_its_tiers() {
    let fleet = quick(1);
    let gateway = start(&fleet.urls(), "[tiers.small]\nrequests_per_minute = 3\n");
    gateway.must("tenant set acme tier=small");
    let ([tight, _], [plain, _]) =
        (add(&gateway, "--tenant acme requests_per_minute=1"), add(&gateway, "--tenant acme"));
    let send = |key: &str| gateway.post_as(key, CHAT, &chat(json!({"max_tokens": 1})));
    assert_eq!(send(&tight).header("x-ratelimit-remaining-requests"), Some("0"));
    assert!(send(&tight).text().contains("this key's own"));
    assert_eq!([(); 3].map(|()| send(&plain).status()), [200, 200, 429]);

    let [brief, _] = add(&gateway, "--tenant acme --expires 2s");
    eventually("the key expires", || gateway.get_as(&brief, "/v1/models").text().contains("has expired").then_some(()));
    assert!(gateway.must("key list").contains("expired"));
}

#[test]
fn bad_input_names_its_field_and_changes_nothing() {
    let gateway = start(&[], "[tiers.batch]\n");
    gateway.must("tenant set acme tier=batch");
    let everything = || [gateway.admin_page("/keys").json(), gateway.admin_page("/tenants").json()];
    let before = everything();
    for (method, path, body, status, field) in [
        ("POST", "/keys", json!({}), 400, "tenant"),
        ("POST", "/keys", json!([]), 400, "body"),
        ("POST", "/keys", json!({"tenant": "acne"}), 404, "tenant"),
        ("POST", "/keys", json!({"tenant": "acme", "lable": "a"}), 400, "lable"),
        ("POST", "/keys", json!({"tenant": "acme", "label": "a\nb"}), 400, "label"),
        ("POST", "/keys", json!({"tenant": "acme", "expires": "2001-01-01"}), 400, "expires"),
        ("POST", "/keys", json!({"tenant": "acme", "key_sha256": "sk-secret"}), 400, "key_sha256"),
        ("POST", "/keys", json!({"tenant": "acme", "limits": {"max_in_flight": 0}}), 400, "limits.max_in_flight"),
        ("DELETE", "/keys/nope", json!({}), 404, "key_id"),
        ("PATCH", "/tenants/acme", json!({"tier": "batc"}), 400, "tier"),
        ("PATCH", "/tenants/acme", json!({"tokens_per_second": -1}), 400, "tokens_per_second"),
        ("PATCH", "/tenants/acme", json!({"budget": {"amount": 5}}), 400, "budget.per"),
        ("PATCH", "/tenants/acme", json!({"budget": {"amount": 5, "per": "day"}}), 400, "budget"),
        ("PUT", "/tenants/filed", json!({}), 409, "name"),
        ("DELETE", "/tenants/nobody", json!({}), 404, "name"),
    ] {
        let reply = gateway.call(method, path, &body);
        assert_eq!((reply.status(), &reply.json()["error"]["param"]), (status, &json!(field)), "{}", reply.text());
    }
    assert_eq!(everything(), before);

    gateway.rewrite(&format!("{STATE}{}", pool(&[""; 0])));
    assert!(gateway.order(&["reload"]).1.contains("`acme`, which was set at run time, would be shut out"));
    let stateless = Gateway::start(&pool(&[""; 0]));
    assert!(stateless.order(&["tenant", "set", "acme"]).1.contains("set `state` in [server]"));
}

#[test]
fn no_acknowledged_change_is_lost_whatever_dies_and_whenever() {
    let (mut redis, mut random) = (Redis::start(), fastrand::Rng::with_seed(1));
    let mut gateways = [(); 2].map(|()| start(&[], &format!("[quota]\nredis = '{}'\n", redis.url())));
    let (mut live, mut revoked) = (Vec::<[String; 2]>::new(), Vec::new());
    for step in 0..60 {
        let gateway = &gateways[random.usize(..2)];
        if step % 3 < 2 {
            let reply = gateway.call("POST", "/keys", &json!({"tenant": "filed"})).json();
            live.push(["key", "key_id"].map(|field| reply[field].as_str().unwrap().to_owned()));
        } else if gateway.call("DELETE", &format!("/keys/{}", live[0][1]), "").status() == 200 {
            revoked.push(live.remove(0));
        }
        match random.u8(..16) {
            victim @ 0..2 => gateways[usize::from(victim)].restart(Signal::KILL),
            2 => redis.kill(),
            3..6 => redis.restart(),
            6 => drop(redis.try_run::<()>("FLUSHALL")),
            _ => {}
        }
    }
    redis.restart();
    let agrees = |gateway: &Gateway| {
        live.iter().all(|[key, _]| status(gateway, key) == 200)
            && revoked.iter().all(|[key, _]| status(gateway, key) == 401)
    };
    eventually("both agree", || gateways.iter().all(agrees).then_some(()));
    assert!(revoked.len() > 10);

    // A new gateway has everything before it takes its first request, from a Redis that was refilled.
    redis.run::<()>("FLUSHALL");
    eventually("Redis has every key", || (redis.run::<usize>("ZCARD expediter:v1:{state}:changes") > 40).then_some(()));
    assert!(agrees(&start(&[], &format!("[quota]\nredis = '{}'\n", redis.url()))));
}

#[test]
fn no_key_escapes_revocation_or_its_budget() {
    let fleet = quick(1);
    let priced = format!("{STATE}{}[usage.prices]\npools.p = {{ input = 1, output = 1 }}\n", pool(&fleet.urls()));
    let gateway = Gateway::start(&format!("{priced}{}", tenant("acme", "")));
    let digest = format!("{:064x}", 7);
    assert!(gateway.order(&["tenant", "set", "b", &format!("key_sha256={digest}")]).1.contains("key add --sha256"));

    let add = |limit: &str| gateway.order(&["key", "add", "--tenant", "acme", "--sha256", &digest, limit]).0;
    assert_eq!([add("budget=5/day"), add("budget=5/day"), add("budget=6/day")], [true, true, false]);
    gateway.rewrite(&format!("{STATE}{}{}", pool(&fleet.urls()), tenant("acme", "")));
    assert!(gateway.order(&["reload"]).1.contains("budget needs a price"));

    gateway.reload(&priced);
    assert!(gateway.must("tenant remove acme").contains("keys revoked: 1"));
}
