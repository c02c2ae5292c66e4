//! `expediter verify` through the binary, at a low rate, and each way in which it fails.

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

/// Small enough for a debug build on a busy host. A test's own flags take the place of these.
const GENTLE: [(&str, &str); 8] = [
    ("--rate", "40"),
    ("--prompt-tokens", "120"),
    ("--token-rate", "200"),
    ("--stream-tokens", "10"),
    ("--duration", "1s"),
    ("--rounds", "1"),
    ("--replicas", "2"),
    ("--bound", "15s"),
];

fn verify(flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_expediter"));
    command.arg("verify").args(flags.split_whitespace());
    command.args(GENTLE.iter().filter(|(flag, _)| !flags.contains(flag)).flat_map(|(flag, value)| [flag, value]));
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// The JSON report, which the exit status must agree with.
fn report(command: &mut Command) -> Value {
    let output = command.arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", stderr(&output)));
    assert_eq!(report["passed"], output.status.success());
    report
}

#[track_caller]
fn assert_fails(command: &mut Command, reason: &str) {
    let report = report(command);
    assert!(report["passed"] == false && report["failures"].to_string().contains(reason), "{}", report["failures"]);
}

/// A file with one pool, whose table `rest` continues.
fn config(rest: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let pool = "[pools.small]\nmodel = 'HuggingFaceTB/SmolLM2-135M-Instruct'\nreplicas = ['http://127.0.0.1:1']";
    std::fs::write(&file, format!("{pool}\n{rest}")).unwrap();
    file
}

#[test]
fn both_phases_pass_with_a_real_tokenizer() {
    let report = report(&mut verify("--rounds 2"));
    assert_eq!(report["failures"], json!([]));
    assert_eq!(report["tokenizer"], "HuggingFaceTB/SmolLM2-135M-Instruct");
    for (phase, kind) in [(&report["phases"][0], "requests"), (&report["phases"][1], "streams")] {
        assert_eq!((&phase["workload"]["kind"], &phase["tokenizer_fallbacks"]), (&json!(kind), &json!({})));
        assert!(phase["cpu_us_per_token"].as_f64().unwrap() > 0.0);
        let round = &phase["rounds"][1];
        assert!(round["direct"]["completed"].as_u64().unwrap() > 5);
        assert_eq!(round["direct"]["completed"], round["gateway"]["completed"]);
    }
}

#[test]
fn estimates_pass_when_asked_for_and_the_text_states_the_workload() {
    let output = verify("--estimates").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{text}{}", stderr(&output));
    for fact in ["byte estimates", "Prompts of 120 tokens: 100 from one of 200", "Streams: 200 tokens a second", "PASS"]
    {
        assert!(text.contains(fact), "no `{fact}` in {text}");
    }
}

#[test]
fn the_html_report_plots_both_sides_of_both_phases() {
    let page = NamedTempFile::new().unwrap();
    report(verify("--estimates").arg("--html").arg(page.path()));
    let html = std::fs::read_to_string(page).unwrap();
    let figures: Vec<_> = html.split("<figure>").skip(1).collect();
    let has_both = |figure: &&str| ["#4A7DE8", "#DD8019"].iter().all(|side| figure.contains(side));
    assert!(html.contains("PASS") && figures.len() == 6 && figures.iter().all(has_both), "{html}");
}

#[test]
fn a_host_that_cannot_keep_time_without_the_gateway_gives_no_verdict() {
    for flags in ["--bound 1us", "--rate 1000000 --duration 2ms --bound 1ms"] {
        let output = verify(&format!("--estimates --no-streams --json {flags}")).output().unwrap();
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(!output.status.success() && stderr(&output).contains("no verdict"), "{}", stderr(&output));
        assert!(
            report["passed"] == false && report["no_verdict"][0].as_str().unwrap().contains("even with no gateway")
        );
    }
}

#[test]
fn a_failed_request_fails() {
    let file = config("[limits]\nmax_body = '2KiB'");
    let mut command = verify("--estimates --no-streams --prompt-tokens 2000");
    assert_fails(command.arg("--config").arg(file.path()), "requests failed (HTTP 413");
}

#[test]
fn a_fallback_to_estimates_fails() {
    let file = config("chat_template = \"{{ raise_exception('no') }}\"");
    assert_fails(verify("--no-streams").arg("--config").arg(file.path()), "fell back to byte estimates");
}

#[test]
fn a_missing_tokenizer_or_pool_is_an_error_that_shows_the_way_out() {
    let file = config("");
    for (flags, advice) in [("--tokenizer no/such", "--estimates"), ("--pool large", "it has small")] {
        let output = verify(flags).arg("--config").arg(file.path()).env("HF_HUB_OFFLINE", "1").output().unwrap();
        assert!(!output.status.success() && stderr(&output).contains(advice), "{}", stderr(&output));
    }
}

#[test]
fn the_ports_and_replicas_of_a_file_in_service_stay_untouched() {
    let in_service = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = in_service.local_addr().unwrap();
    let file = config(&format!(
        "[pools.other]\nmodel = 'm'\nreplicas = ['http://{address}']\n[server]\nlisten = '{address}'\nadmin = '{address}'"
    ));
    assert_eq!(report(verify("--estimates --no-streams").arg("--config").arg(file.path()))["failures"], json!([]));
    in_service.set_nonblocking(true).unwrap();
    assert_eq!(in_service.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn the_gateway_stays_on_its_cpu_and_no_child_outlives_a_kill() {
    let cpu = host::cpus::allowed()[0];
    let mut parent = verify(&format!("--estimates --rounds 100 --cpus {cpu}")).stderr(Stdio::piped()).spawn().unwrap();
    let first_round = BufReader::new(parent.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(first_round.contains("round 1 of"), "{first_round}");

    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let children = read(format!("/proc/{0}/task/{0}/children", parent.id()));
    let children: Vec<i32> = children.split_whitespace().map(|pid| pid.parse().unwrap()).collect();
    let gateway = children.iter().find(|pid| read(format!("/proc/{pid}/cmdline")).contains("\0serve\0")).unwrap();
    let threads = std::fs::read_dir(format!("/proc/{gateway}/task")).unwrap().flatten();
    let threads: Vec<String> = threads.map(|thread| read(format!("{}/status", thread.path().display()))).collect();
    let exits: Vec<_> =
        children.iter().map(|&pid| pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap()).collect();

    kill_process(Pid::from_child(&parent), Signal::KILL).unwrap();
    parent.wait().unwrap();
    assert_eq!(exits.len(), 2);
    for exit in &exits {
        let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
        assert_eq!(poll(&mut [PollFd::new(exit, PollFlags::IN)], Some(&patience)), Ok(1));
    }
    let confined = format!("Cpus_allowed_list:\t{cpu}\n");
    // A thread that has just ended has no status.
    for name in ["expediter", &format!("shard-{cpu}"), "worker-0"] {
        let status = threads.iter().find(|status| status.starts_with(&format!("Name:\t{name}\n"))).expect(name);
        assert!(status.contains(&confined), "{status}");
    }
}
