//! `expediter loadgen` through the binary, against simulated replicas.

use std::process::{Command, Stdio};
use std::time::Duration;

use loadgen::sim::{Fleet, Settings};
use loadgen::workload::{Prose, Role, Segment};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use shard::prompt::Tokenizer;
use tempfile::NamedTempFile;

use crate::support::{Connection, Mock, expediter, post_bytes};

const FIVE_REQUESTS: &str = "--rate 10 --even --duration 500ms --output-tokens 3";

fn instant() -> Settings {
    Settings { fixed_pace: Some(Duration::ZERO), ..Settings::default() }
}

fn fleet(settings: Settings) -> Fleet {
    Fleet::start(Settings { listen: "127.0.0.1:0".parse().unwrap(), ..settings }, None).unwrap()
}

fn loadgen(fleet: &Fleet, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_expediter"));
    command.arg("loadgen").args(fleet.urls()).args(flags.split_whitespace()).env_remove("OPENAI_API_KEY");
    command
}

fn report(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// What a command that fails prints, on both streams.
fn refusal(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    file
}

#[test]
fn the_table_shows_what_was_served() {
    let fleet = fleet(Settings { replicas: 2, model: "tiny".into(), ..instant() });
    let table = String::from_utf8(loadgen(&fleet, FIVE_REQUESTS).output().unwrap().stdout).unwrap();
    for fact in ["tiny", "5 offered, 5 completed", "3 out", "Errors      0", "\nTTFT ", "\nTPOT ", "\nGenerator "] {
        assert!(table.contains(fact), "no `{fact}` in {table}");
    }
}

#[test]
fn a_replayed_trace_hits_the_cache_where_its_blocks_repeat() {
    let trace = |second_block| {
        let line =
            |time, block| json!({"timestamp": time, "input_length": 512, "output_length": 2, "hash_ids": [block]});
        file(&format!("\u{feff}{}\r\n\r\n{}\r\n", line(0, 1), line(500, second_block)))
    };
    let fleet = fleet(Settings::default());
    let hits = |trace: NamedTempFile| {
        let report = report(loadgen(&fleet, "--trace").arg(trace.path()));
        assert_eq!((&report["requests"]["completed"], &report["offered_seconds"]), (&json!(2), &json!(0.5)));
        report["cache_hit_share"].as_f64().unwrap()
    };
    assert!(hits(trace(1)) > 0.45);
    assert!(hits(trace(2)) < 0.1);
}

#[test]
fn the_key_comes_from_the_environment_and_a_wrong_one_is_named() {
    let fleet = fleet(Settings { api_key: Some("sk-right".into()), model: "tiny".into(), ..instant() });
    assert_eq!(report(loadgen(&fleet, FIVE_REQUESTS).env("OPENAI_API_KEY", "sk-right"))["requests"]["completed"], 5);
    assert!(refusal(&mut loadgen(&fleet, FIVE_REQUESTS)).contains("GET /v1/models failed: HTTP 401"));
    let refused = refusal(loadgen(&fleet, FIVE_REQUESTS).args(["--model", "tiny", "--api-key", "sk-wrong"]));
    assert!(refused.contains("5  HTTP 401") && refused.contains("no request completed"), "{refused}");
    assert!(refused.contains("MISSED: ") && !refused.contains("bottleneck"), "{refused}");
}

#[test]
fn each_tenant_sends_its_own_key() {
    let fleet = fleet(Settings { api_key: Some("sk-right".into()), ..instant() });
    let keys = file("\u{feff}sk-right\r\n\r\nsk-wrong\r\n");
    let flags = "--workload tenants --rate 100 --even --duration 200ms --output-tokens 2 --seed 1 --api-keys";
    let report = report(loadgen(&fleet, flags).arg(keys.path()));
    let (first, second) = (&report["tenants"]["0"], &report["tenants"]["1"]);
    assert_eq!((&first["completed"], &second["completed"]), (&first["offered"], &json!(0)));
    assert_eq!(report["errors"][0]["count"], second["offered"]);
}

#[test]
fn keys_that_do_not_match_the_workload_get_a_warning() {
    let fleet = fleet(instant());
    let warning = |workload, keys| {
        let (mut command, keys) = (loadgen(&fleet, FIVE_REQUESTS), file(keys));
        let output = command.args(["--workload", workload, "--api-keys"]).arg(keys.path()).output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(warning("fixed", "a\nb").contains("only the first of --api-keys"));
    assert!(warning("tenants", "a").contains("will see one tenant"));
    assert!(!warning("tenants", "a\nb").contains("warning"));
}

#[test]
fn the_html_report_has_plots_and_keeps_the_models_name_as_text() {
    let (fleet, page) = (fleet(Settings { model: "<b>&".into(), ..instant() }), file("an older report"));
    report(loadgen(&fleet, FIVE_REQUESTS).arg("--html").arg(page.path()));
    let html = std::fs::read_to_string(page).unwrap();
    assert!(html.starts_with("<!doctype") && html.contains("&lt;b>&amp;") && html.contains("5 offered"), "{html}");
    let figures: Vec<_> = html.split("<figure>").skip(1).collect();
    assert!(figures.len() == 7 && figures.iter().all(|figure| figure.contains("stroke=\"#4A7DE8\"")), "{html}");
}

#[test]
fn a_report_says_what_was_run_and_gives_large_prompts_their_own_target() {
    let fleet = fleet(instant());
    let report = report(loadgen(&fleet, FIVE_REQUESTS).args(["--workload", "fixed", "--prompt-tokens", "9000"]));
    assert_eq!(report["ttft_allowed_ms"], json!([900.0, 900.0]));
    assert_eq!(report["urls"], json!([format!("{}/v1", fleet.urls()[0])]));
    assert_eq!(report["workload"], "fixed, prompts of 9000 tokens, answers of 3 tokens");
    report["started"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
}

#[test]
fn ctrl_c_is_told_of_in_a_run_and_in_a_sweep() {
    for flags in [&[][..], &["--sweep"]] {
        let mock = Mock::start();
        let mut command = expediter();
        command.args(["loadgen", &mock.url, "--duration", "1h", "--ttft", "0s"]).args(flags);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let _hanging = mock.next().begin_stream();
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        let text = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert!(
            text.contains("STOPPED: ") && text.contains("0.0% of") && text.contains("hung until the end"),
            "{text}"
        );
    }
}

#[test]
fn the_documented_curl_line_makes_a_replica_sick() {
    let line = include_str!("../../docs/measuring.md").lines().find(|line| line.starts_with("curl ")).unwrap();
    let fleet = fleet(Settings::default());
    let order = post_bytes(
        "/sim/sickness",
        "Content-Type: application/x-www-form-urlencoded\r\n",
        line.split('\'').nth(1).unwrap(),
    );
    assert_eq!(Connection::open(&fleet.urls()[0]["http://".len()..]).send(order).reply().status(), 200);
    assert!(refusal(&mut loadgen(&fleet, FIVE_REQUESTS)).contains("connection broke"));
}

#[test]
fn a_sweep_finds_the_rate_that_there_is_room_for() {
    // Two answers at a time, of half a second each, are four requests a second.
    let fleet = fleet(Settings { fixed_pace: Some(Duration::from_millis(250)), ..Settings::default() });
    let flags = "--sweep --rate 1 --even --duration 1s --prompt-tokens 20 --output-tokens 3 --max-connections 2 \
                 --ttft 1h --tpot 1h --html";
    let (page, cpu) = (file(""), host::cpus::allowed()[0].to_string());
    let sweep = report(loadgen(&fleet, flags).arg(page.path()).args(["--cpus", &cpu]));
    let [passing, failing] = ["highest_passing_rate", "lowest_failing_rate"].map(|key| sweep[key].as_f64().unwrap());
    assert!((2.0..=4.0).contains(&passing) && failing <= passing * 1.1, "{passing} and {failing}");
    assert!(std::fs::read_to_string(page).unwrap().contains("The load generator was the bottleneck"));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let fleet = fleet(instant());
    for (flags, cause) in [
        ("--rate 0", "above 0"),
        ("--rate NaN", "above 0"),
        ("--duration 0s", "more than zero"),
        ("--duration 9years", "at most a week"),
        ("--cpus 1023", "cannot run on CPU 1023"),
        ("--flood 10", "--workload tenants"),
        ("--workload adapters", "lists no adapters"),
        ("--html no/such/folder.html", "cannot write no/such/folder.html"),
        ("--sweep --in-time 0.99", "from 1 to 100"),
        ("--trace no-such.csv", "cannot read no-such.csv"),
        ("--trace Cargo.toml", "neither Mooncake's"),
    ] {
        let refused = refusal(&mut loadgen(&fleet, flags));
        assert!(refused.contains(cause), "{flags}: {refused}");
    }
}

#[test]
fn prose_has_its_size_exactly_with_a_real_tokenizer_and_nearly_without() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let folder =
        runtime.block_on(expediter::fleet::hub::tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct")).unwrap();
    let tokenizer = Tokenizer::load(&folder, None).unwrap();
    let count = |text: &str| tokenizer.encode(text).len();
    let size = |prose: &Prose, tokens: u32| {
        let mut text = String::new();
        prose.write(&[Segment { role: Role::User, content: tokens.into(), tokens }], &mut text);
        let text: String = serde_json::from_str(&format!("\"{text}\"")).unwrap();
        count(&text)
    };
    let calibrated = Prose::new(Some(&count));
    for tokens in (1..100).chain([300, 1_500, 8_000]) {
        assert_eq!(size(&calibrated, tokens), tokens as usize);
    }
    assert!(size(&Prose::new(None), 8_000).abs_diff(8_000) < 240);
}
