//! Whole runs against a scripted server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Barrier, Mutex};

use clap::Parser;
use serde_json::Value;

use super::*;

const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const USAGE: &str = "data: {\"usage\":{\"prompt_tokens\":40,\"completion_tokens\":2,\
                     \"prompt_tokens_details\":{\"cached_tokens\":10}}}\n\n";
const DONE: &str = "data: [DONE]\n\n";
const MODELS: &str = r#"{"data":[{"id":"tuned","parent":"base"},{"id":"base","parent":null}]}"#;

struct Server {
    url: String,
    /// The head and the body of each chat request.
    seen: Arc<Mutex<Vec<(String, Value)>>>,
}

fn reply(status: u16, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

fn success() -> String {
    reply(200, &[TOKEN, TOKEN, USAGE, DONE].concat())
}

impl Server {
    /// `script` gives the reply to the nth chat request. An empty one closes the connection.
    fn start(script: impl Fn(usize) -> String + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), seen: Arc::default() };
        let seen = Arc::clone(&server.seen);
        let serve_one = move |client: &mut BufReader<std::net::TcpStream>| {
            let lines = client.lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = lines.collect::<Vec<_>>().join("\n");
            if head.starts_with("GET /v1/models ") {
                return client.get_mut().write_all(reply(200, MODELS).as_bytes()).ok();
            }
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "))?.parse().unwrap();
            let body = serde_json::from_reader(client.take(length)).ok()?;
            let mut seen = seen.lock().unwrap();
            let serial = seen.len();
            seen.push((head, body));
            drop(seen);
            client.get_mut().write_all(Some(script(serial)).filter(|reply| !reply.is_empty())?.as_bytes()).ok()
        };
        thread::spawn(move || {
            thread::scope(|scope| {
                for mut client in listener.incoming().flatten().map(BufReader::new) {
                    let serve_one = &serve_one;
                    scope.spawn(move || while serve_one(&mut client).is_some() {});
                }
            });
        });
        server
    }

    /// Ten small requests.
    fn plan(&self, flags: &str) -> Plan {
        #[derive(Parser)]
        struct Command {
            #[command(flatten)]
            args: Args,
        }
        let line = format!("loadgen {} --rate 100 --even --duration 100ms --prompt-tokens 60 {flags}", self.url);
        Command::parse_from(line.split_whitespace()).args.plan(None).unwrap()
    }

    fn run(&self, flags: &str) -> Report {
        self.plan(flags).run(&Arc::default()).unwrap()
    }
}

fn errors(report: &Report) -> Vec<(&str, u64)> {
    report.errors.iter().map(|errors| (errors.cause.as_str(), errors.count)).collect()
}

#[test]
fn a_run_finds_the_model_sends_the_key_and_adds_up_the_usage() {
    let server = Server::start(|_| success());
    let report = server.run("--api-key sk-1 --output-tokens 2 --warm-up 50ms --ttft 1h --tpot 1h");
    assert_eq!(report.requests, Counts { offered: 10, completed: 10, in_time: 10 });
    assert_eq!((report.warm_up.completed, report.ttft_ms.unwrap().count), (5, 10));
    assert_eq!((report.tokens.output, report.cache_hit_share), (20, Some(0.25)));

    let (head, body) = &server.seen.lock().unwrap()[0];
    assert!(head.starts_with("POST /v1/chat/completions ") && head.contains("authorization: Bearer sk-1"), "{head}");
    assert_eq!((&body["model"], &body["max_tokens"]), (&"base".into(), &2.into()));
    assert_eq!((&body["messages"][0]["role"], &body["messages"][1]["role"]), (&"system".into(), &"user".into()));
}

#[test]
fn the_adapters_workload_asks_for_the_listed_adapters() {
    let server = Server::start(|_| success());
    assert_eq!(server.run("--workload adapters --ttft 0s").requests, Counts { offered: 10, completed: 10, in_time: 0 });
    assert!(server.seen.lock().unwrap().iter().all(|(_, body)| body["model"] == "tuned"));
}

#[test]
fn failures_are_counted_by_cause() {
    let report = Server::start(|serial| match serial {
        0 | 1 => reply(429, r#"{"error":{"message":"slow down"}}"#),
        2 => reply(200, TOKEN),
        3 => reply(200, &[TOKEN, "data: {\"error\":{}}\n\n", DONE].concat()),
        4 => String::new(),
        _ => success(),
    })
    .run("");
    assert_eq!(errors(&report), [("HTTP 429", 2), ("connection broke", 1), ("error event", 1), ("no [DONE]", 1)]);
    assert_eq!((report.requests.completed, report.errors[0].example.as_str()), (5, "slow down"));
}

#[test]
fn requests_leave_while_earlier_ones_wait_and_the_wait_is_timed() {
    let all_arrived = Barrier::new(10);
    let report = Server::start(move |_| {
        all_arrived.wait();
        success()
    })
    .run("");
    assert_eq!(report.requests.completed, 10);
    // The first was answered only after the last, which was due 90 ms later.
    assert!(report.ttft_ms.unwrap().max >= 90.0);
}

#[test]
fn a_silent_server_costs_bounded_time_and_connections() {
    let server = Server::start(|_| "HTTP/1.1 200 OK\r\n".to_owned());
    let plan = Plan { cpus: vec![cpus::allowed()[0]; 4], ..server.plan("--max-connections 3 --timeout 1s") };
    let report = plan.run(&Arc::default()).unwrap();
    assert_eq!(errors(&report), [("not sent: out of connections", 7), ("timed out", 3)]);
    assert_eq!(report.generator_bottleneck.unwrap(), "it could not send 7 requests");
}

#[test]
fn the_load_is_the_same_on_any_number_of_workers() {
    let bodies = |workers| {
        let server = Server::start(|_| success());
        Plan { cpus: vec![cpus::allowed()[0]; workers], ..server.plan("--seed 3") }.run(&Arc::default()).unwrap();
        server.seen.lock().unwrap().iter().map(|(_, body)| body.to_string()).collect::<std::collections::BTreeSet<_>>()
    };
    let alone = bodies(1);
    assert_eq!((alone.len(), &alone), (10, &bodies(3)));
}

#[test]
fn a_low_limit_on_prompts_leaves_each_its_own_question() {
    let requests = Server::start(|_| success()).plan("--max-prompt-tokens 30").workload.requests();
    for request in requests.take(10) {
        assert_eq!(Vec::from_iter(request.prompt.iter().map(|segment| segment.tokens)), [25, 5]);
    }
}

#[test]
fn a_stop_ends_a_long_run() {
    let progress = Arc::new(Progress::default());
    let stopper = Arc::clone(&progress);
    let server = Server::start(move |_| {
        stopper.stop();
        success()
    });
    let report = Plan { duration: Duration::MAX, ..server.plan("") }.run(&progress).unwrap();
    assert!(report.offered_seconds < 3_600.0);
}

#[test]
fn a_large_prompt_is_allowed_a_later_first_token() {
    let ms = Duration::from_millis;
    let goals = Goals { ttft: ms(400), tpot: ms(50) };
    assert_eq!([10, 4_000, 8_000].map(|tokens| goals.ttft_for(tokens)), [ms(400), ms(400), ms(800)]);
}

#[test]
fn a_stopped_run_says_what_was_open_and_counts_the_streams_that_hung() {
    for flags in ["", "--unstreamed --tpot 0s"] {
        let progress = Arc::new(Progress::default());
        let stopper = Arc::clone(&progress);
        let server = Server::start(move |serial| {
            if serial == 9 {
                stopper.stop();
            }
            format!("HTTP/1.1 200 OK\r\ncontent-length: 9999\r\n\r\n{TOKEN}")
        });
        let plan = Plan { cpus: vec![cpus::allowed()[0]], ..server.plan(&format!("--ttft 0s {flags}")) };
        let report = plan.run(&progress).unwrap();
        assert_eq!((report.open.requests, report.open.overdue), (10, 10));
        assert_eq!(report.requests, Counts { offered: 10, completed: 0, in_time: 0 });
        let text = report.to_string();
        assert!(
            text.contains("STOPPED: The run was stopped with 10 requests open, of which 10 were overdue"),
            "{text}"
        );
    }
}

#[test]
fn agents_whose_turns_hang_to_the_end_are_not_left_out() {
    let server = Server::start(|_| "HTTP/1.1 200 OK\r\n".to_owned());
    let recordings = crate::workload::Agents::synthetic_recordings().into();
    let agents = Some(Agents { recordings, count: 2, max_pause: Duration::ZERO, seed: 1 });
    let plan = Plan { agents, duration: Duration::from_secs(1), ..server.plan("--ttft 0s") };
    let report = plan.run(&Arc::default()).unwrap();
    assert_eq!((report.requests.offered, report.verdict.state), (2, State::Missed), "{report}");
}

#[test]
fn agents_that_are_refused_to_the_end_have_not_hung() {
    let refusal = reply(429, r#"{"error":{"message":"no budget"}}"#).replacen("\r\n", "\r\nRetry-After: 50\r\n", 1);
    let server = Server::start(move |_| refusal.clone());
    let recordings = crate::workload::Agents::synthetic_recordings().into();
    let agents = Some(Agents { recordings, count: 2, max_pause: Duration::ZERO, seed: 1 });
    let report = Plan { agents, duration: Duration::from_secs(4), ..server.plan("") }.run(&Arc::default()).unwrap();
    assert!(report.verdict.text.contains("2 failed (HTTP 429: no budget)"), "{report}");
    assert!(report.generator_cpu_share > 0.0);
}

#[test]
fn a_whole_answer_has_no_tpot() {
    let body = r#"{"choices":[{"message":{"content":"a"}}],"usage":{"prompt_tokens":5,"completion_tokens":9}}"#;
    let report = Server::start(|_| reply(200, body)).run("--unstreamed");
    assert!(report.requests.completed > 0 && report.tpot_ms.is_none(), "{report}");
}

#[test]
fn a_verdict_names_what_kept_requests_from_being_in_time() {
    let refusing = Server::start(|_| reply(429, r#"{"error":{"message":"slow down"}}"#));
    let serving = Server::start(|_| success());
    for (server, flags, words) in [
        (&refusing, "", "MISSED: 0.0% of 10 requests were in time, and 99% must be. 10 failed (HTTP 429: slow down)."),
        (&serving, "--ttft 0s", "10 had a late first token."),
        (&serving, "--ttft 1h --tpot 1h --in-time 100", "MET: 100.0% of 10 requests were in time, and 100% must be."),
    ] {
        let text = server.run(flags).to_string();
        assert!(text.ends_with(words), "{text}");
    }
}
