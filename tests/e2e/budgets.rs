//! Budgets, tenants' own figures, and the bills that they must agree with.

use std::io::Read;
use std::time::Duration;

use loadgen::engine::Sickness;
use rustix::process::Signal;
use serde_json::{Value, json};
use shard::limits::money::Money;

use crate::support::*;

/// Each request of [`spend`] costs 0.07.
fn config(replicas: &[String], more: &str) -> String {
    let prices = "[usage.prices]\npools.p = { input = 1, output = 1 }\ntenants.acme.pools.p = { input = 1000, output = 10_000 }\n";
    format!(
        "{STATE}{}{}{JOURNAL}{prices}{more}",
        pool(replicas),
        tenant("acme", "budget = { amount = 1, per = 'month' }")
    )
}

fn spend(gateway: &Gateway, user: &str) -> Message {
    gateway.post_as("acme", COMPLETIONS, &completion(0..50, json!({"user": user})))
}

fn usage(gateway: &Gateway) -> Value {
    gateway.get_as("acme", "/v1/usage").json()
}

fn report(gateway: &Gateway, flags: &str) -> Value {
    let mut command = expediter();
    command.args(["usage", "--format", "json", "--config"]).arg(gateway.folder.path().join("expediter.toml"));
    serde_json::from_str(&run(command.args(flags.split_whitespace())).1).unwrap()
}

#[test]
fn the_spend_at_the_cap_is_the_bill_across_a_restart_and_an_upgrade() {
    let fleet = quick(1);
    let mut gateway = Gateway::start(&config(&fleet.urls(), ""));
    for _ in 0..5 {
        assert_eq!(spend(&gateway, "ann").status(), 200);
    }
    gateway.restart(Signal::TERM);
    for _ in 0..5 {
        assert_eq!(spend(&gateway, "bob").status(), 200);
    }
    let _successor = gateway.upgrade();
    gateway.await_exit();
    eventually("the successor knows the spend", || (usage(&gateway)["spend"] == "0.70").then_some(()));
    for _ in 0..5 {
        assert_eq!(spend(&gateway, "bob").status(), 200);
    }

    let refusal = spend(&gateway, "bob");
    refusal.expect_error(429, "insufficient_quota");
    assert_eq!(
        (&refusal.json()["error"]["type"], refusal.header("x-should-retry")),
        (&json!("insufficient_quota"), Some("false"))
    );
    let figures = usage(&gateway);
    assert_eq!(
        [&figures["spend"], &figures["remaining"]["budget"], &figures["input_tokens"]],
        [&json!("1.05"), &json!("0.00"), &json!(750)]
    );
    eventually("all is recorded", || (report(&gateway, "--by tenant")["totals"][0]["amount"] == "1.05").then_some(()));
    let bill = &report(&gateway, &format!("--month {}", &figures["period"]["from"].as_str().unwrap()[..7]))["bills"][0];
    assert_eq!(
        [&bill["amount"], &bill["from"], &bill["to"]],
        [&figures["spend"], &figures["period"]["from"], &figures["period"]["to"]]
    );
    let by_user = &report(&gateway, "--by key,user")["totals"];
    assert_eq!(
        [&by_user[1]["user"], &by_user[1]["amount"], &by_user[2]["key"]],
        [&json!("ann"), &json!("0.35"), &figures["key_id"]]
    );
}

#[test]
fn gateways_share_a_budget_through_a_redis_that_forgets() {
    let (fleet, mut redis) = (quick(1), Redis::start());
    let gateways =
        [(); 2].map(|()| Gateway::start(&config(&fleet.urls(), &format!("[quota]\nredis = '{}'\n", redis.url()))));
    let agree =
        |spent: &str| eventually("both agree", || gateways.iter().all(|it| usage(it)["spend"] == spent).then_some(()));
    for turn in 0..10 {
        assert_eq!(spend(&gateways[turn % 2], "").status(), 200);
    }
    agree("0.70");
    redis.restart();
    eventually("both are back", || gateways.iter().all(|it| it.metric("state_healthy") == 1.0).then_some(()));
    for _ in 0..5 {
        assert_eq!(spend(&gateways[0], "").status(), 200);
    }
    agree("1.05");
    spend(&gateways[1], "").expect_error(429, "insufficient_quota");
}

/// Each request for one token costs 1.00.
fn by_the_request(replicas: &[String], amount: u32, more: &str) -> String {
    let tenant = tenant("acme", &format!("budget = {{ amount = {amount}, per = 'month' }}"));
    format!(
        "{STATE}{}{tenant}{JOURNAL}[usage.prices]\npools.p = {{ input = 0, output = 1_000_000 }}\n{more}",
        pool(replicas)
    )
}

/// Sends each gateway `count` requests at once, and gives how many each served.
fn rush(gateways: &[Gateway], count: usize) -> Vec<usize> {
    let request = completion(0..9, json!({"max_tokens": 1}));
    let open = |gateway: &Gateway| Vec::from_iter((0..count).map(|_| gateway.send_as("acme", COMPLETIONS, &request)));
    let served = |clients: Vec<Connection>| {
        let statuses = Vec::from_iter(clients.into_iter().map(|mut client| client.reply().status()));
        assert!(statuses.iter().all(|status| [200, 429].contains(status)), "{statuses:?}");
        statuses.iter().filter(|status| **status == 200).count()
    };
    Vec::from_iter(gateways.iter().map(open)).into_iter().map(served).collect()
}

#[test]
fn what_is_in_flight_is_reserved_and_the_last_cents_can_be_spent() {
    let fleet = simulate(|_| {});
    let gateway = [Gateway::start(&by_the_request(&fleet.urls(), 1, ""))];
    assert_eq!(rush(&gateway, 100), [1]);
    gateway[0].reload(&by_the_request(&fleet.urls(), 1, "").replace("amount = 1,", "amount = 1.01,"));
    assert_eq!(rush(&gateway, 100), [1]);
    assert_eq!(usage(&gateway[0])["spend"], "2.00");
}

#[test]
fn a_request_with_no_output_limit_reserves_its_whole_context_and_gives_back_the_rest() {
    let mock = Mock::start();
    let gateway = Gateway::start(&by_the_request(std::slice::from_ref(&mock.url), 4_000, ""));
    let mut first = gateway.send_as("acme", CHAT, &chat(json!({})));
    let exchange = mock.next();
    let refusal = gateway.post_as("acme", CHAT, &chat(json!({})));
    refusal.expect_error(429, "rate_limit_exceeded");
    assert!(refusal.header("retry-after").is_some() && refusal.text().contains("have reserved"), "{}", refusal.text());

    let mut waiting = gateway.send_as("acme", CHAT, &chat(json!({})));
    exchange.answer();
    mock.next().answer();
    assert_eq!([first.reply().status(), waiting.reply().status()], [200; 2]);
}

#[test]
fn each_gateway_keeps_to_its_share_while_redis_is_frozen() {
    let (fleet, redis) = (quick(1), Redis::start());
    let config = by_the_request(&fleet.urls(), 6, &format!("[quota]\nredis = '{}'\n", redis.url()));
    let mut gateways = [(); 3].map(|()| Gateway::start(&config));
    for gateway in &gateways {
        gateway.await_status("/redis/gateways", 3);
        let noted = || {
            let state = rusqlite::Connection::open(gateway.folder.path().join("state/state.sqlite")).unwrap();
            state.query_row("SELECT 1 FROM notes WHERE name = 'gateways' AND value = '3'", [], |_| Ok(())).ok()
        };
        eventually("the count is stored", noted);
    }
    redis.freeze();
    assert_eq!(rush(&gateways, 10), [2; 3]);
    gateways[0].restart(Signal::TERM);
    assert_eq!(rush(&gateways[..1], 10), [0]);
    redis.thaw();
    eventually("all agree", || gateways.iter().all(|gateway| usage(gateway)["spend"] == "6.00").then_some(()));
}

/// A request that ends in any way, on a gateway that may be stopping. None costs over 0.21.
fn send_at_random(address: &str, random: &mut fastrand::Rng) {
    let Ok(socket) = std::net::TcpStream::connect(address) else { return };
    let start = random.u32(..100_000);
    let fields = json!({"stream": random.bool(), "max_tokens": random.u32(1..=16), "ignore_eos": true});
    let request =
        post_bytes(COMPLETIONS, &(bearer("acme") + "Connection: close\r\n"), &completion(start..start + 50, fields));
    let patience = if random.u8(..4) == 0 { Duration::from_millis(random.u64(1..150)) } else { PATIENCE };
    socket.set_read_timeout(Some(patience)).unwrap();
    let _ = std::io::Write::write_all(&mut &socket, request.as_bytes());
    let _ = (&socket).read_to_end(&mut Vec::new());
}

#[test]
fn under_random_concurrency_hang_ups_retries_and_restarts_the_spend_is_the_bill_and_barely_passes_the_budget() {
    let money = |text: &str| text.parse::<Money>().unwrap();
    for (seed, count) in [(1, 1), (2, 3)] {
        let mut random = fastrand::Rng::with_seed(seed);
        let (fleet, redis) = (simulate(|settings| settings.replicas = 3), Redis::start());
        let quota = if count > 1 { format!("[quota]\nredis = '{}'\n", redis.url()) } else { String::new() };
        let config = config(&fleet.urls(), &quota).replace("amount = 1,", "amount = 30,");
        let mut gateways = Vec::from_iter((0..count).map(|_| Gateway::start(&config)));
        let mut successors = Vec::new();
        let spent = |gateway: &Gateway| money(usage(gateway)["spend"].as_str().unwrap());
        while gateways.iter().any(|gateway| spent(gateway) < money("30")) {
            let addresses = Vec::from_iter(gateways.iter().map(|gateway| gateway.address.clone()));
            set_sickness(
                &fleet.urls()[0],
                *random.choice(&[None, Some(Sickness::Errors), Some(Sickness::Breaks)]).unwrap(),
            );
            std::thread::scope(|scope| {
                for _ in 0..random.usize(1..30) {
                    let (mut own, addresses) = (random.fork(), &addresses);
                    scope.spawn(move || {
                        for _ in 0..3 {
                            send_at_random(&addresses[own.usize(..count)], &mut own);
                        }
                    });
                }
                let gateway = &mut gateways[random.usize(..count)];
                match random.u8(..3) {
                    // A gateway that has been upgraded is no longer the test's child.
                    _ if gateway.process.try_wait().unwrap().is_some() => {}
                    0 if spent(gateway) > money("15") => {
                        successors.push(gateway.upgrade());
                        gateway.await_exit();
                    }
                    0 | 1 => gateway.restart(Signal::TERM),
                    _ => {}
                }
            });
        }
        let journals = String::from_iter(gateways.iter().map(|it| format!(" {}/usage", it.folder.path().display())));
        let total = eventually("every gateway's spend is the bill", || {
            let bill = money(report(&gateways[0], &format!("--by tenant{journals}"))["bills"][0]["amount"].as_str()?);
            gateways.iter().all(|gateway| spent(gateway) == bill).then_some(bill)
        });
        assert!(total.0 < money("30").0 + count as u128 * money("0.21").0, "seed {seed}: {total}");
    }
}

#[test]
fn a_price_changes_on_its_date_and_a_tenants_own_comes_first() {
    let folder = tempfile::tempdir().unwrap();
    let prices = "[usage.prices]\npools.p = { input = 1 }\ntenants.vip.pools.p = { input = 0.5 }\n\
                  [usage.prices.from.2026-11-15]\npools.p = { input = 2 }\n[usage.prices.from.2026-11-20.tenants.vip]\npools.p = { input = 0 }";
    let record = |(tenant, day)| {
        let id = format!("{tenant}{day}");
        json!({"v": 1, "id": id, "time": format!("2026-11-{day}T00:00:00Z"), "tenant": tenant, "pool": "p", "outcome": "completed", "input_tokens": 1_000_000, "output_tokens": 0})
    };
    let lines =
        ["all", "vip"].into_iter().flat_map(|tenant| [14, 15, 20].map(|day| format!("{}\n", record((tenant, day)))));
    std::fs::write(folder.path().join("a.jsonl"), String::from_iter(lines)).unwrap();
    std::fs::write(folder.path().join("a.toml"), prices).unwrap();
    let (_, output) = run(expediter()
        .current_dir(folder.path())
        .args("usage a.jsonl -c a.toml --by tenant --format json".split(' ')));
    let bills = &serde_json::from_str::<Value>(&output).expect(&output)["bills"];
    assert_eq!([&bills[0]["amount"], &bills[1]["amount"]], ["5.00", "1.00"]);
}

#[test]
fn the_log_warns_once_before_a_budget_runs_out_and_once_when_it_has() {
    let fleet = quick(1);
    let gateway = Gateway::start(&config(&fleet.urls(), ""));
    for _ in 0..12 {
        assert!(!gateway.log().contains("a budget is"));
        assert_eq!(spend(&gateway, "ann").status(), 200);
    }
    gateway.await_log("a budget is nearly spent");
    assert!(gateway.log().contains("tenant:acme") && gateway.log().contains("0.16"), "{}", gateway.log());
    for _ in 0..3 {
        assert_eq!(spend(&gateway, "ann").status(), 200);
    }
    gateway.await_log("a budget is spent");
    assert_eq!(gateway.log().matches("a budget is").count(), 2);
}
