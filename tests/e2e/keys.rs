//! Keys and tenants at run time, on one gateway and on several.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::batches::client::{BATCHES, Client, chats};
use crate::support::*;

fn start(replicas: &[String], more: &str) -> Gateway {
    Gateway::start(&format!("{STATE}{}{}{more}", pool(replicas), tenant("filed", "")))
}

fn status(gateway: &Gateway, key: &str) -> u16 {
    gateway.get_as(key, "/v1/models").status()
}

#[test]
fn a_key_works_at_once_outlasts_a_crash_and_is_stored_only_as_a_digest() {
    let mut gateway = start(&[], "");
    gateway.must("tenant set acme max_in_flight=3");
    let ([key, id], [other, _]) = (gateway.add_key("--tenant acme --label laptop"), gateway.add_key("--tenant filed"));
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
    let [key, _] = gateway.add_key("--tenant acme");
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
        (gateway.add_key("--tenant acme requests_per_minute=1"), gateway.add_key("--tenant acme"));
    let send = |key: &str| gateway.post_as(key, CHAT, &chat(json!({"max_tokens": 1})));
    assert_eq!(send(&tight).header("x-ratelimit-remaining-requests"), Some("0"));
    assert!(send(&tight).text().contains("this key's own"));
    assert_eq!([(); 3].map(|()| send(&plain).status()), [200, 200, 429]);

    let [brief, _] = gateway.add_key("--tenant acme --expires 2s");
    eventually("the key expires", || gateway.get_as(&brief, "/v1/models").text().contains("has expired").then_some(()));
    assert!(gateway.must("key list").contains("expired"));
}

#[test]
fn bad_input_names_its_field_and_changes_nothing() {
    let gateway = start(&[], "[tiers.batch]\n");
    gateway.must("tenant set acme tier=batch");
    let key = format!("/keys/{}", gateway.add_key("--tenant acme")[1]);
    let everything = || ["/keys", "/tenants", "/audit"].map(|path| gateway.admin_page(path).json());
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
        ("DELETE", &format!("{key}?keep_its_keys=maybe"), json!({}), 400, "query"),
        ("PATCH", "/keys/nope", json!({}), 404, "key_id"),
        ("PATCH", &key, json!({"tenant": "filed"}), 400, "tenant"),
        ("PATCH", &key, json!({"label": "a", "expires": "soon"}), 400, "expires"),
        ("PATCH", &key, json!({"manage": "yes"}), 400, "manage"),
        ("PATCH", &key, json!({"limits": {"budget": {"amount": 5, "per": "day"}}}), 400, "limits.budget"),
        ("GET", "/audit?tenat=acme", json!({}), 400, "query"),
        ("GET", "/crowd?pool=p&at=never", json!({}), 400, "query"),
        ("GET", "/requests?limit=all", json!({}), 400, "query"),
        ("POST", "/drain", json!({}), 400, "query"),
        ("POST", "/drain?replica=http://127.0.0.1:1", json!({}), 404, "replica"),
        ("PATCH", "/tenants/acne", json!({"paused": true}), 404, "name"),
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

#[test]
fn a_key_is_changed_without_a_new_secret_and_only_as_far_as_is_said() {
    let fleet = quick(1);
    let gateway = start(&fleet.urls(), "");
    let [key, id] = gateway.add_key("--tenant filed --label old --expires 90d max_in_flight=2");
    let listed = || gateway.admin_page("/keys").json()["keys"][1].clone();
    let before = listed();
    gateway.must(&format!("key set {id} label=2027 requests_per_minute=1"));
    let after = listed();
    assert_eq!(after["label"], "2027");
    assert_eq!(after["limits"], json!({"max_in_flight": 2, "requests_per_minute": 1}));
    assert_eq!([&after["created"], &after["expires"]], [&before["created"], &before["expires"]]);
    let send = || gateway.post_as(&key, CHAT, &chat(json!({"max_tokens": 1}))).status();
    assert_eq!([send(), send()], [200, 429]);

    gateway.must(&format!("key set {id} requests_per_minute= expires="));
    assert_eq!((send(), &listed()["expires"]), (200, &Value::Null));
    gateway.must(&format!("key revoke {id}"));
    assert!(gateway.order(&["key", "set", &id, "expires=1d"]).1.contains("revoked, which is final"));
}

#[test]
fn a_keys_last_use_reaches_the_other_gateways_and_outlasts_a_restart() {
    let redis = Redis::start();
    let [mut one, other] = [(); 2].map(|()| start(&[], &format!("[quota]\nredis = '{}'\n", redis.url())));
    let [key, _] = one.add_key("--tenant filed");
    let last_uses = |gateway: &Gateway| {
        let keys = gateway.admin_page("/keys").json();
        [0, 1].map(|row| keys["keys"][row]["last_used"].as_str().map(|time| time.parse::<jiff::Timestamp>().unwrap()))
    };
    assert_eq!(last_uses(&one), [None, None]);
    let started = jiff::Timestamp::now().as_second();
    assert_eq!([status(&other, "filed"), status(&other, &key)], [200, 200]);
    let uses = eventually("both uses are known", || Some(last_uses(&one)).filter(|uses| !uses.contains(&None)));
    assert!(
        uses.iter().flatten().all(|time| (started..=jiff::Timestamp::now().as_second()).contains(&time.as_second()))
    );
    drop((other, redis));
    one.restart(Signal::TERM);
    assert_eq!(last_uses(&one), uses);
}

#[test]
fn a_leaked_key_is_revoked_by_its_secret_which_is_not_repeated() {
    let gateway = start(&[], "");
    let [key, id] = gateway.add_key("--tenant filed");
    assert_eq!(gateway.must(&format!("key revoke {key}")), format!("the key {id} is revoked\n"));
    assert_eq!(status(&gateway, &key), 401);
    let (is_done, output) = gateway.order(&["key", "revoke", "sk-of-elsewhere"]);
    assert!(!is_done && !output.contains("elsewhere"), "{output}");

    let [key, id] = gateway.add_key("--tenant filed");
    assert_eq!(gateway.call("DELETE", &format!("/keys/{key}"), "").json()["key_id"], id);
    assert_eq!(status(&gateway, &key), 401);
}

#[test]
fn setting_a_tenant_says_when_it_is_new() {
    let gateway = start(&[], "");
    assert_eq!(gateway.must("tenant set acme"), "the tenant acme is new, and has {}\n");
    assert_eq!(gateway.must("tenant set acme"), "the tenant acme has {}\n");
    let output = gateway.must("tenant set acne max_in_flight=1");
    assert!(output.contains("acne is new") && output.contains("if you meant `acme`"), "{output}");
}

#[test]
fn a_paused_tenant_can_only_look_and_revoke_and_its_batch_waits() {
    let fleet = quick(1);
    let gateway = start(&fleet.urls(), &format!("{JOURNAL}{BATCHES}"));
    gateway.must("tenant set acme max_in_flight=2");
    let [key, _] = gateway.add_key("--tenant acme --manage");
    let [_, spare] = gateway.add_key("--tenant acme");
    // One line at a time, of which the first waits for the replica.
    gateway.must(&format!("drain {}", fleet.urls()[0]));
    let client = Client { gateway: &gateway, key: &key };
    let batch = client.start(chats(3), json!({}));
    gateway.await_status("/pools/p/waiting", 1);

    gateway.must("tenant set acme paused=true");
    eventually("the batch waits", || gateway.status()["batches"].to_string().contains("tenant_paused").then_some(()));
    gateway.must(&format!("restore {}", fleet.urls()[0]));
    eventually("its first line ends", || (client.batch(&batch)["request_counts"]["completed"] == 1).then_some(()));
    let send = |key: &str| gateway.post_as(key, CHAT, &chat(json!({"max_tokens": 1})));
    send(&key).expect_error(403, "tenant_paused");
    assert_eq!(gateway.records(2)[1]["tenant"], "acme");
    for path in ["/v1/keys", "/v1/files", "/v1/batches"] {
        gateway.post_as(&key, path, "{}").expect_error(403, "tenant_paused");
    }
    assert_eq!([send("filed").status(), gateway.get_as(&key, "/v1/usage").status()], [200, 200]);
    assert_eq!(gateway.call_as(&key, "DELETE", &format!("/v1/keys/{spare}"), "").status(), 200);

    assert_eq!(gateway.must("tenant set acme paused=false"), "the tenant acme has {\"max_in_flight\":2}\n");
    assert_eq!(send(&key).status(), 200);
    eventually("the batch ends", || (client.batch(&batch)["request_counts"]["completed"] == 3).then_some(()));
    assert_eq!(gateway.metric("errors_total{code=\"tenant_paused\"}"), 4.0);
}
