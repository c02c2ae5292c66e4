//! What reloads, `check` and `usage` tell an operator whose file is not what was meant.

use serde_json::json;

use crate::support::*;

fn check(gateway: &Gateway, flag: &str) -> String {
    run(expediter().args(["check", flag, "--config"]).arg(gateway.folder.path().join("expediter.toml"))).1
}

#[test]
fn losing_the_last_tenant_opens_no_door_even_across_an_upgrade() {
    let pool = pool(&[Mock::start().url]);
    let gateway = Gateway::start(&format!("{pool}{}", tenant("t", "")));
    let statuses = || [gateway.get("/v1/models").status(), gateway.get_as("t", "/v1/models").status()];
    assert!(gateway.reload(&pool).contains("nobody is let in"));
    assert_eq!(statuses(), [401, 401]);

    assert!(gateway.order(&["upgrade"]).0);
    let successor = eventually("the successor answers", || {
        gateway.status()["process_id"].as_i64().filter(|&id| id != i64::from(gateway.process.id()))
    });
    let after_upgrade = statuses();
    gateway.reload(&format!("allow_anonymous = true\n{pool}"));
    let after_opening = statuses();
    host::process::Process(successor as u32).signal(rustix::process::Signal::KILL).unwrap();
    assert_eq!([after_upgrade, after_opening], [[401, 401], [200, 200]]);
}

#[test]
fn a_pool_may_be_emptied_in_the_edit_that_revokes_a_key() {
    let gateway = Gateway::start(&[pool(&[Mock::start().url]), tenant("a", ""), tenant("b", "")].concat());
    let report = gateway.reload(&[pool(&[""; 0]), tenant("b", "")].concat());
    let file = gateway.folder.path().join("expediter.toml");
    let expected = format!("reloaded {}: changed pools.p.replicas; removed tenants.a\n", file.display());
    assert!(report.contains(&expected) && report.contains("[pools.p] has no replica in rotation"), "{report}");
    assert_eq!(["a", "b"].map(|key| gateway.post_as(key, CHAT, &chat(json!({}))).status()), [401, 503]);
}

#[test]
fn a_reload_says_when_nothing_changed_and_when_no_replica_serves_the_model() {
    let pool = pool(&[Mock::start().url]);
    let gateway = Gateway::start(&pool);
    assert!(gateway.reload(&pool).trim_end().ends_with("no setting has changed"));
    let report = gateway.reload(&pool.replace("'m'", "'other'"));
    assert!(report.contains("changed pools.p.model") && report.contains("it does not serve `other`"), "{report}");
}

#[test]
fn a_replica_that_was_drained_and_removed_serves_when_its_address_returns() {
    let (first, second) = (Mock::start(), Mock::start());
    let gateway = Gateway::start(&pool(&[&first.url, &second.url]));
    assert!(gateway.order(&["drain", &first.url]).0);
    gateway.reload(&format!("{}aliases = ['a']", pool(&[&first.url, &second.url])));
    assert_eq!(gateway.metric("replica_up"), 1.0);
    gateway.reload(&pool(&[&second.url]));
    gateway.reload(&pool(&[&first.url, &second.url]));
    assert_eq!(gateway.metric("replica_up"), 2.0);
}

#[test]
fn check_points_out_prices_that_would_leave_a_bill_blank_or_tiny() {
    let pools =
        "[pools.small]\nmodel = 'm'\naliases = ['fast']\nreplicas = []\n[pools.large]\nmodel = 'n'\nreplicas = []\n";
    let prices = "[usage.prices.pools]\nsmal = { input = 1 }\nfast = { input = 1 }\nlarge = { input = 1.5e-7 }\n";
    let output = check(&Gateway::start(&format!("{pools}{prices}")), "--offline");
    for finding in [
        "`smal`, which is no pool; did you mean `small`?",
        "`fast`, which is no pool, but a name of the pool `small`",
        "the pool `small` has no price",
        "0.00000015, which looks like one per token",
    ] {
        assert!(output.contains(finding), "{output}");
    }
}

#[test]
fn an_embedding_pool_needs_no_output_price_and_no_chat_template() {
    let (mock, folder) = (Mock::start(), tempfile::TempDir::new().unwrap());
    mock.set_page("/v1/embeddings", 405, "");
    std::fs::copy(format!("{}/tokenizer.json", tokenizer_folder()), folder.path().join("tokenizer.json")).unwrap();
    let config =
        format!("{}tokenizer = {:?}\n[usage.prices]\npools.p.input = 0.02\n", pool(&[&mock.url]), folder.path());
    let gateway = Gateway::start(&config);
    let output = std::thread::scope(|scope| {
        let check = scope.spawn(|| check(&gateway, "--no-inference"));
        mock.next().respond(404, "", "");
        check.join().unwrap()
    });
    assert!(output.contains("loads") && !output.contains("chat_template") && !output.contains("price"), "{output}");
}

#[test]
fn usage_names_the_tenant_that_was_probably_meant() {
    let gateway = Gateway::start(&[&pool(&[""; 0]), &tenant("team0", ""), JOURNAL].concat());
    gateway.post_as("team0", CHAT, "{}");
    gateway.records(1);
    let report = |name| run(expediter().args(["usage", "--tenant", name]).arg(gateway.folder.path().join("usage"))).1;
    assert!(report("Team0").contains("did you mean `team0`?") && !report("team0").contains("warning"));
}
