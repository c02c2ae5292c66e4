//! A fleet that changes by itself, and what outlasts the gateway's own changes.

use std::io::Write;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

struct Rig {
    gateway: Gateway,
    file: PathBuf,
    _folder: tempfile::TempDir,
}

impl Rig {
    fn start(listed: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("replicas.txt");
        std::fs::write(&file, listed).unwrap();
        let config = format!("[pools.p]\nmodel = 'm'\nreplicas_file = {file:?}\n[tiers.default]\nmax_queue = '1m'\n");
        Self { gateway: Gateway::start(&config), file, _folder: folder }
    }

    fn names(&self) -> Vec<String> {
        let replicas = self.gateway.status()["pools"]["p"]["replicas"].as_array().unwrap().clone();
        replicas.iter().filter(|it| it["healthy"] == true).map(|it| it["name"].as_str().unwrap().to_owned()).collect()
    }

    #[track_caller]
    fn await_names(&self, urls: &[&String]) {
        let is_exact = |names: Vec<String>| names.len() == urls.len() && urls.iter().all(|url| names.contains(url));
        eventually("the pool has just those", || is_exact(self.names()).then_some(()));
    }
}

#[test]
fn an_empty_pool_asks_for_a_replica_and_one_that_leaves_finishes_its_stream() {
    let (mock, rig) = (Mock::start(), Rig::start(""));
    assert_eq!(rig.gateway.metric("replicas_wanted"), 0.0);
    let mut client = rig.gateway.send(CHAT, &chat(json!({"stream": true})));
    eventually("a replica is wanted", || (rig.gateway.metric("replicas_wanted") == 1.0).then_some(()));
    assert_eq!(rig.gateway.metric("pool_load_ratio"), 1.0);

    std::fs::write(&rig.file, format!("\u{feff}{} zone=b\r\n", mock.url)).unwrap();
    let mut exchange = mock.next().begin_stream();
    exchange.event(Exchange::token("first"));
    assert_eq!(client.head().status(), 200);
    std::fs::write(rig.file.with_extension("new"), "")
        .and_then(|()| std::fs::rename(rig.file.with_extension("new"), &rig.file))
        .unwrap();
    rig.await_names(&[]);
    exchange.end_stream(1, 1);
    assert!(String::from_iter(std::iter::from_fn(|| client.chunk())).ends_with("data: [DONE]\n\n"));
}

#[test]
fn a_half_written_broken_or_missing_file_removes_nobody() {
    let mocks = Mock::serving(3);
    let [a, b, c] = [0, 1, 2].map(|index| &mocks[index].url);
    let rig = Rig::start(&format!("{a}\n{b}"));
    let await_problem =
        |words: &str| eventually(words, || rig.gateway.status()["summary"].to_string().contains(words).then_some(()));
    for (text, problem) in [(format!("{a}\n{}", &b[..b.len() - 1]), "cut short"), (format!("{a} rol=x\n"), "line 1")] {
        std::fs::write(&rig.file, text).unwrap();
        await_problem(problem);
        rig.gateway.must("reload");
        assert_eq!(rig.names().len(), 2);
    }
    std::fs::remove_file(&rig.file).unwrap();
    await_problem("missing");

    let mut writer = std::fs::File::create(&rig.file).unwrap();
    writeln!(writer, "{c}").unwrap();
    rig.await_names(&[a, b, c]);
    writeln!(writer, "{a}").unwrap();
    drop(writer);
    rig.await_names(&[a, c]);
}

#[test]
fn a_drain_outlasts_a_crash() {
    let fleet = quick(1);
    let mut gateway = Gateway::start(&format!("{STATE}allow_anonymous = true\n{}", pool(&fleet.urls())));
    for (order, status) in [("drain", 503), ("restore", 200)] {
        gateway.must(&format!("{order} {}", fleet.urls()[0]));
        gateway.restart(Signal::KILL);
        assert_eq!(gateway.post(CHAT, &chat(json!({"max_tokens": 1}))).status(), status);
    }
}

#[test]
fn an_upgrade_keeps_balances_prefixes_and_speeds() {
    let fleet = simulate(|settings| (settings.replicas, settings.profile) = (1, loadgen::engine::Profile::H200));
    let mut gateway =
        Gateway::start(&(pool(&fleet.urls()) + &tenant("a", "tokens_per_second = 0.001\nburst_tokens = 10_000")));
    let request = completion(0..1_025, json!({"stream": true, "max_tokens": 75, "ignore_eos": true}));
    assert_eq!(gateway.post_as("a", COMPLETIONS, &request).status(), 200);
    let step = |gateway: &Gateway| gateway.status()["pools"]["p"]["replicas"][0]["step_ms"].as_f64().unwrap();
    let learned = eventually("its speed is learned", || Some(step(&gateway)).filter(|ms| *ms != 11.0));

    let _successor = gateway.upgrade();
    gateway.await_exit();
    assert_eq!(gateway.get_as("a", "/v1/usage").json()["remaining"]["tokens"], 8_900);
    assert!((step(&gateway) / learned - 1.0).abs() < 0.2 && step(&gateway) != 11.0);
    assert_eq!(gateway.post_as("a", COMPLETIONS, &request).status(), 200);
    assert_eq!(gateway.metric(r#"cached_tokens_total{pool="p",kind="predicted""#), 1_024.0);
}

#[test]
fn an_upgrade_keeps_the_replicas_of_a_file_that_is_being_written() {
    let mocks = Mock::serving(2);
    let rig = Rig::start(&format!("{}\n{}\n", mocks[0].url, mocks[1].url));
    let mut writer = std::fs::File::create(&rig.file).unwrap();
    writeln!(writer, "{}", mocks[0].url).unwrap();
    let _successor = rig.gateway.upgrade();
    assert_eq!(rig.names().len(), 2);
}

#[test]
fn a_file_whose_read_hangs_holds_up_no_other_pool() {
    let [first, second] = [Mock::start(), Mock::start()];
    let folder = tempfile::tempdir().unwrap();
    let [hung, sound, pipe] = ["a", "p", "pipe"].map(|name| folder.path().join(name));
    std::fs::write(&hung, "").unwrap();
    std::fs::write(&sound, &first.url).unwrap();
    let config = format!(
        "[pools.a]\nmodel = 'a'\nreplicas_file = {hung:?}\n[pools.p]\nmodel = 'm'\nreplicas_file = {sound:?}\n"
    );
    let rig = Rig { gateway: Gateway::start(&config), file: sound, _folder: folder };
    assert!(run(command("mkfifo").arg(&pipe)).0);
    std::fs::rename(pipe, hung).unwrap();
    eventually("the hung read is named", || {
        rig.gateway.status()["summary"].to_string().contains("reading it").then_some(())
    });
    std::fs::write(&rig.file, format!("{}\n", second.url)).unwrap();
    rig.await_names(&[&second.url]);
}
