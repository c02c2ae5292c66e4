//! The example files, and `expediter check`.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use expediter::config::Config;
use serde_json::json;

use crate::fleet::DEAD;
use crate::support::*;

fn example(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("configs").join(name)
}

#[test]
fn every_example_loads() {
    let files = std::fs::read_dir(example("")).unwrap().map(|file| file.unwrap().path());
    let examples: Vec<_> = files.filter(|path| path.extension().is_some_and(|extension| extension == "toml")).collect();
    assert!(examples.len() >= 4);
    for path in examples {
        // This one needs its files of secrets, and the module `production` runs it with them.
        if path.ends_with("production.toml") {
            continue;
        }
        Config::load(&path).unwrap().shards.settings(&[0]).unwrap();
    }
}

/// An unknown key's error lists the known ones, which is how this finds them.
#[test]
fn the_reference_has_every_key_with_its_true_default() {
    let reference = std::fs::read_to_string(example("reference.toml")).unwrap();
    let tables = [
        "server",
        "server.tls",
        "poller",
        "shards",
        "workers",
        "limits",
        "log",
        "pools.a",
        "pools.a.adapters.a",
        "tiers.a",
        "tenants.a",
        "quota",
        "quota.redis",
        "usage",
        "usage.ship",
        "batches",
        "sign_in",
    ];
    for table in tables {
        let error = toml::from_str::<Config>(&format!("[{table}]\nunknown = 1")).unwrap_err();
        let keys: Vec<_> = error.message().split('`').skip(3).step_by(2).collect();
        assert!(!keys.is_empty(), "{error}");
        for key in keys {
            let is_there = [format!("{key} = "), format!(".{key}]"), format!(".{key}.")]
                .iter()
                .any(|form| reference.contains(form));
            assert!(is_there, "[{table}] {key} is missing");
        }
    }
    let (written, default) = (Config::load(&example("reference.toml")).unwrap(), Config::default());
    assert_eq!((&written.server, &written.poller, &written.quota), (&default.server, &default.poller, &default.quota));
    assert_eq!(written.limits.limits(), default.limits.limits());
    assert_eq!(written.shards.settings(&[0]).unwrap(), default.shards.settings(&[0]).unwrap());
}

#[test]
fn the_simulator_stands_up_the_reference_fleet() {
    // Any port that is free on the addresses of the file will do.
    let port = std::net::TcpListener::bind("127.1.1.1:0").unwrap().local_addr().unwrap().port();
    let text = std::fs::read_to_string(example("reference-fleet.toml")).unwrap().replace(":8000", &format!(":{port}"));
    let text = text.replace("[server]", "[server]\nlisten = '127.0.0.1:0'\nadmin = '127.0.0.1:0'");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &text).unwrap();
    let mut sim = expediter()
        .args(["sim", "--config"])
        .arg(file.path())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(sim.stdout.take().unwrap()).lines();
    assert_eq!(lines.by_ref().take(64).count(), 64);

    let gateway = Gateway::start_exactly(&text, &mut expediter());
    eventually("all are up", || (gateway.metric("replica_up") == 64.0).then_some(()));
    for (model, served) in [("gpt-best", "meta-llama/Llama-3.1-70B-Instruct"), ("adapter-59", "adapter-59")] {
        assert_eq!(gateway.post(CHAT, &chat(json!({"model": model, "max_tokens": 2}))).json()["model"], served);
    }
    sim.kill().and_then(|()| sim.wait()).unwrap();
}

fn check(config: &str) -> (bool, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, Gateway::full_config(config)).unwrap();
    run(expediter().args(["check", "--config"]).arg(file.path()))
}

#[test]
fn check_passes_a_sound_fleet_and_notices_another_template() {
    let arguments = ["sim", "--model", "m", "--listen", "127.0.0.1:0", "--tokenizer", tokenizer_folder()];
    let mut sim = expediter().args(arguments).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(sim.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let sound = format!("{}tokenizer = '{}'\n", pool(&[line.rsplit(' ').next().unwrap()]), tokenizer_folder());
    let redis = Redis::start();

    let (passed, output) = check(&format!("{sound}adapters.a.path = '/a'\n[quota]\nredis = '{}'", redis.url()));
    for line in [
        "io_uring works",
        "ids for chat equal",
        "ids for text equal",
        "it reports cache hits",
        "it can load adapters",
        "runs scripts",
    ] {
        assert!(passed && output.contains(line), "{line}: {output}");
    }
    let (passed, output) = check(&format!("{sound}chat_template = '{{{{ messages[0].content }}}}'"));
    assert!(passed && output.contains("fix: set `chat_template`"), "{output}");
    sim.kill().and_then(|()| sim.wait()).unwrap();
}

#[test]
fn check_names_each_fault_and_its_fix() {
    let (other, locked) = (
        simulate(|settings| settings.model = "other".into()),
        simulate(|settings| settings.api_key = Some("k".into())),
    );
    let plain = simulate(|settings| (settings.no_cached_tokens, settings.block_size) = (true, 24));
    let urls = [vec![DEAD.to_owned()], other.urls(), locked.urls(), plain.urls()].concat();
    let (passed, output) =
        check(&format!("{}[workers]\ncpus = [1000]\n[quota]\nredis = 'redis://127.0.0.1:1'", pool(&urls)));
    for fix in [
        "start the replica",
        "--served-model-name",
        "`api_key_env`",
        "--enable-prompt-tokens-details",
        "--block-size",
        "cpuset",
        "HF_TOKEN",
        "ACL",
    ] {
        assert!(!passed && output.contains(fix), "{fix}: {output}");
    }
}

#[test]
fn check_offline_finds_what_serve_would_refuse_or_do_badly() {
    let usage = "[usage]\npath = 'u'\nship.redis = { url = '127.0.0.1:1', password_file = 'absent.txt' }";
    let config = Gateway::full_config(&format!("{}ca_file = 'absent.pem'\n{usage}", pool(&["https://127.0.0.1:1"])));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.replace("100ms", "10s")).unwrap();
    let (passed, output) = run(expediter().args(["check", "--offline", "--config"]).arg(file.path()));
    for finding in ["absent.pem", "absent.txt", "shorten `interval`"] {
        assert!(!passed && output.contains(finding), "{finding}: {output}");
    }
}

#[test]
fn man_pages_and_completions_cover_the_commands() {
    let folder = tempfile::tempdir().unwrap();
    assert!(run(expediter().arg("man").arg(folder.path())).0);
    assert!(std::fs::read_to_string(folder.path().join("expediter-drain.1")).unwrap().contains("wait"));
    assert!(run(expediter().args(["completions", "bash"])).1.contains("--replica"));
}
