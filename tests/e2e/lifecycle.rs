//! Reloads, drains, shutdown and upgrades.

use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use command_fds::{CommandFdExt, FdMapping};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::*;

/// A stream that has had its first token.
fn open_stream(gateway: &Gateway, mock: &Mock) -> (Connection, Message, Exchange) {
    let mut client = gateway.send_as("acme", CHAT, &chat(json!({"stream": true})));
    let mut exchange = mock.next().begin_stream();
    exchange.event(Exchange::token("a"));
    let head = client.head();
    (client, head, exchange)
}

fn finish((mut client, head, exchange): (Connection, Message, Exchange)) {
    exchange.end_stream(1, 1);
    assert_eq!(client.finish(head).events().last(), Some(&"[DONE]"));
}

#[test]
fn a_reload_changes_replicas_and_keys_but_resets_nothing() {
    let mocks = Mock::serving(2);
    let gateway = Gateway::start(&format!("{}{}", pool(&[&mocks[0].url]), tenant("acme", "max_in_flight = 1")));
    let stream = open_stream(&gateway, &mocks[0]);
    gateway.rewrite(&format!("{}{}{}", pool(&[&mocks[1].url]), tenant("acme", "max_in_flight = 1"), tenant("new", "")));
    gateway.signal(Signal::HUP);
    gateway.await_log("reloaded");

    gateway.send_as("acme", CHAT, &chat(json!({}))).reply().expect_error(429, "too_many_in_flight");
    let _client = gateway.send_as("new", CHAT, &chat(json!({})));
    let exchange = mocks[0].next();
    assert_eq!(exchange.replica(), mocks[1].url);
    assert_eq!(gateway.status()["pools"]["p"]["replicas"][0]["problems"], json!(["removed"]));
    finish(stream);
    gateway.await_status("/pools/p/replicas/0/name", &*mocks[1].url);
}

#[test]
fn a_request_that_is_still_uploading_survives_the_renaming_of_its_pool() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let wire = post_bytes(CHAT, "Expect: 100-continue\r\n", &chat(json!({})));
    let (head, body) = wire.split_at(wire.find('{').unwrap());
    let mut client = gateway.connect();
    client.send(head).head();
    gateway.rewrite(&pool(&[&mock.url]).replace("pools.p", "pools.renamed"));
    assert!(gateway.order(&["reload"]).0);
    client.send(body);
    mock.next().answer();
    assert_eq!(client.reply().status(), 200);
}

#[test]
fn a_bad_file_is_refused_and_the_old_one_stays() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    for (addition, cause) in
        [("alias = 1", "did you mean `aliases`"), ("aliases = ['x']\ntokenizer = './missing'", "./missing")]
    {
        gateway.rewrite(&format!("{}{addition}", pool(&[&mock.url])));
        let (succeeded, output) = gateway.order(&["reload"]);
        assert!(!succeeded && output.contains(cause), "{output}");
        assert_eq!(gateway.get("/v1/models").json()["data"].as_array().unwrap().len(), 1);
    }
    gateway.rewrite(&format!("{}[workers]\nthreads = 3", pool(&[&mock.url])));
    let (succeeded, output) = gateway.order(&["reload"]);
    assert!(succeeded && output.contains("needs a new process: workers"), "{output}");
}

#[test]
fn the_other_replicas_keep_their_cache_affinity_through_a_reload() {
    let fleet = simulate(|settings| settings.replicas = 4);
    let gateway = Gateway::start(&pool(&fleet.urls()[..3]));
    let cached = |seed: u32| {
        let answer = gateway.post(COMPLETIONS, &json!({"prompt": vec![seed; 500], "max_tokens": 1})).json();
        answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    assert_eq!((0..8).map(cached).sum::<u64>(), 0);
    gateway.rewrite(&pool(&Vec::from_iter(fleet.urls().into_iter().rev())));
    assert!(gateway.order(&["reload"]).0);
    assert_eq!((0..8).map(cached).sum::<u64>(), 8 * 496);
}

#[test]
fn a_drain_reaches_every_gateway_waits_for_streams_and_outlasts_a_reload() {
    let mock = Mock::start();
    let gateways = [(); 2].map(|()| Gateway::start(&pool(&[&mock.url])));
    let stream = open_stream(&gateways[1], &mock);
    let drain = ["drain", &mock.url, "--wait", "--admin", &gateways[1].admin];
    let (succeeded, output) = gateways[0].order(&[&drain[..], &["--timeout", "1ms"]].concat());
    assert!(!succeeded && output.contains("1 sequences are still running"), "{output}");
    finish(stream);
    assert!(gateways[0].order(&drain).0);
    for gateway in &gateways {
        assert!(gateway.order(&["reload"]).0);
        gateway.post(CHAT, &chat(json!({}))).expect_error(503, "no_healthy_replica");
    }
    assert!(gateways[0].order(&["restore", &format!("{}/", mock.url)]).0);
    finish(open_stream(&gateways[0], &mock));
    assert!(gateways[0].order(&["drain", "http://typo:1"]).1.contains("there is no replica"));
}

#[test]
fn sigterm_fails_readiness_first_and_lets_streams_finish() {
    on_both_drivers(|shards| {
        let mock = Mock::start();
        let mut gateway =
            Gateway::start(&format!("drain_delay = '1h'\n{shards}{}[usage]\npath = 'usage'", pool(&[&mock.url])));
        let _idle = gateway.connect();
        gateway.signal(Signal::TERM);
        eventually("it is unready", || (gateway.get("/readyz").status() == 503).then_some(()));
        assert_eq!(gateway.admin_page("/readyz").status(), 503);
        let stream = open_stream(&gateway, &mock);
        assert_eq!(stream.1.header("connection"), Some("close"));

        // A second signal ends the delay.
        gateway.signal(Signal::TERM);
        eventually("it stops accepting", || TcpStream::connect(&gateway.address).err());
        finish(stream);
        assert!(gateway.await_exit().success());
        assert_eq!(gateway.records(1)[0]["outcome"], "completed");
    });
}

#[test]
fn at_the_drain_deadline_a_stream_gets_an_error_and_its_record() {
    let mock = Mock::start();
    let mut gateway = Gateway::start(&format!("drain_timeout = '10ms'\n{}[usage]\npath = 'usage'", pool(&[&mock.url])));
    let (mut client, head, _exchange) = open_stream(&gateway, &mock);
    gateway.signal(Signal::TERM);
    assert!(client.finish(head).events()[1].contains("shutting_down"));
    assert!(gateway.await_exit().success());
    assert_eq!(gateway.records(1)[0]["output_tokens"], 1);
}

#[test]
fn at_the_drain_deadline_an_upload_gets_an_error_and_its_record() {
    let mock = Mock::start();
    let mut gateway = Gateway::start(&format!("drain_timeout = '10ms'\n{}{JOURNAL}", pool(&[&mock.url])));
    let mut client = gateway.connect();
    client.send(format!("POST {CHAT} HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n"));
    assert_eq!(client.head().status(), 100);
    client.send("{");
    gateway.signal(Signal::TERM);
    client.reply().expect_error(503, "shutting_down");
    assert!(gateway.await_exit().success());
    assert_eq!(gateway.records(1)[0]["error_code"], "shutting_down");
}

/// Ends a process that the test did not start itself.
struct Successor(Pid);

impl Successor {
    fn of((succeeded, output): (bool, String)) -> Self {
        assert!(succeeded, "{output}");
        Self(output.split(' ').find_map(|word| Pid::from_raw(word.parse().ok()?)).unwrap())
    }
}

impl Drop for Successor {
    fn drop(&mut self) {
        let _ = kill_process(self.0, Signal::KILL);
    }
}

#[test]
fn an_upgrade_refuses_no_connection_and_keeps_the_journal_whole() {
    on_both_drivers(|shards| {
        let (mock, fleet) =
            (Mock::start(), simulate(|settings| (settings.replicas, settings.fixed_pace) = (2, Some(Duration::ZERO))));
        let busy_pool = format!("[pools.q]\nmodel = 'm'\naliases = ['busy']\nreplicas = {:?}\n", fleet.urls());
        let config = format!("{shards}{}owns_model = true\n{busy_pool}[usage]\npath = 'usage'", pool(&[&mock.url]));
        let mut gateway = Gateway::start(&config);
        let stream = open_stream(&gateway, &mock);
        assert!(gateway.order(&["drain", &fleet.urls()[0]]).0);

        gateway.rewrite("nonsense");
        let (succeeded, output) = gateway.order(&["upgrade"]);
        assert!(!succeeded && output.contains("line 4"), "{output}");
        gateway.rewrite(&config);

        let ask = || assert_eq!(gateway.post(CHAT, &chat(json!({"model": "busy", "max_tokens": 1}))).status(), 200);
        let is_over = AtomicBool::new(false);
        let (_successor, served) = std::thread::scope(|scope| {
            let traffic = scope.spawn(|| {
                let mut served = 0;
                while served < 100_000 && !is_over.load(Relaxed) {
                    ask();
                    served += 1;
                }
                served
            });
            let outcome = gateway.order(&["upgrade"]);
            is_over.store(true, Relaxed);
            (Successor::of(outcome), traffic.join().unwrap())
        });
        // The old process's stream is still on this replica.
        let (is_idle, output) = gateway.order(&["drain", &mock.url, "--wait", "--timeout", "1ms"]);
        assert!(!is_idle, "{output}");
        finish(stream);
        assert!(gateway.await_exit().success());
        assert_eq!(gateway.post(CHAT, &chat(json!({"model": "busy", "max_tokens": 1}))).status(), 200);
        assert_eq!(gateway.status()["pools"]["q"]["replicas"][0]["problems"], json!(["drained"]));
        assert!(gateway.records(served + 2).iter().all(|record| record["outcome"] == "completed"));
    });
}

#[test]
fn an_upgrade_closes_no_idle_connection_early() {
    let mock = Mock::start();
    let mut gateway = Gateway::start(&format!("[limits]\nidle_timeout = '15s'\n{}", pool(&[&mock.url])));
    let (mut idle, since) = (gateway.connect(), Instant::now());
    assert_eq!(idle.send("GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\n").reply().status(), 200);
    let _successor = Successor::of(gateway.order(&["upgrade"]));
    idle.expect_close();
    assert!(since.elapsed() >= Duration::from_secs(15));
    assert!(gateway.await_exit().success());
}

#[test]
fn a_key_that_has_gone_opens_no_connection_of_the_old_process() {
    let fleet = quick(1);
    let config = |names: &[&str]| {
        let tenants = String::from_iter(names.iter().map(|name| tenant(name, "")));
        format!("{STATE}{}{tenants}", pool(&fleet.urls()))
    };
    let gateway = Gateway::start(&config(&["kept", "until_upgrade", "until_reload"]));
    let [revoked, id] = gateway.add_key("--tenant kept");
    let models = |key: &str| format!("GET /v1/models HTTP/1.1\r\nHost: a\r\n{}\r\n", bearer(key));
    let mut idle = Vec::from_iter((0..200).map(|_| gateway.connect()));
    for connection in &mut idle {
        assert_eq!(connection.send(models("kept")).reply().status(), 200);
    }
    let mut await_on_old_process = |key: &str, status| {
        while idle.pop().expect("the old process has not changed").send(models(key)).reply().status() != status {
            std::thread::sleep(Duration::from_millis(100));
        }
    };

    gateway.rewrite(&config(&["kept", "until_reload"]));
    let _successor = gateway.upgrade();
    await_on_old_process("until_upgrade", 401);
    await_on_old_process("until_reload", 200);
    gateway.reload(&config(&["kept"]));
    await_on_old_process("until_reload", 401);

    let began = Instant::now();
    assert_eq!(gateway.call("DELETE", &format!("/keys/{id}"), "").status(), 200);
    assert!(began.elapsed() >= Duration::from_millis(300), "the old process was given no time to read the disk");
    await_on_old_process(&revoked, 401);
}

#[test]
fn an_upgrade_closes_no_admin_connection_before_its_first_request() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let _keeps_old_process = open_stream(&gateway, &mock);
    let mut probe = Connection::open(&gateway.admin);
    let _successor = gateway.upgrade();
    assert_eq!(probe.send("GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n").reply().status(), 200);
    probe.expect_close();
}

#[test]
fn a_drain_waits_for_a_stream_from_two_upgrades_ago() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let stream = open_stream(&gateway, &mock);
    let _successors = [(); 2].map(|()| Successor::of(gateway.order(&["upgrade"])));
    let (is_idle, output) = gateway.order(&["drain", &mock.url, "--wait", "--timeout", "1s"]);
    assert!(!is_idle && output.contains("still running"), "{output}");
    finish(stream);
    assert!(gateway.order(&["drain", &mock.url, "--wait", "--timeout", "1m"]).0);
}

/// systemd kills a main process that is not its own child, instead of waiting for it to drain.
#[test]
fn a_successor_is_not_the_child_of_its_predecessor() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let stream = open_stream(&gateway, &mock);
    let (succeeded, output) = gateway.order(&["upgrade"]);
    let predecessor = output.rsplit(' ').find(|word| word.parse::<u32>().is_ok()).unwrap().to_owned();
    let successor = Successor::of((succeeded, output));
    let status = std::fs::read_to_string(format!("/proc/{}/status", successor.0.as_raw_pid())).unwrap();
    assert_ne!(status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap().trim(), predecessor);
    finish(stream);
}

#[test]
fn process_1_refuses_an_upgrade() {
    let mut command = command("unshare");
    command.args(["--map-root-user", "--pid", "--kill-child", env!("CARGO_BIN_EXE_expediter")]);
    let gateway = Gateway::start_with(&pool(&[Mock::start().url]), &mut command);
    let (succeeded, output) = gateway.order(&["upgrade"]);
    assert!(!succeeded && output.contains("this is process 1"), "{output}");
}

#[test]
fn systemd_can_pass_the_socket_and_is_told_of_readiness() {
    let folder = tempfile::tempdir().unwrap();
    let manager = UnixDatagram::bind(folder.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let mut command = expediter();
    command.env("NOTIFY_SOCKET", folder.path().join("notify")).env("LISTEN_FDS", "1");
    command.fd_mappings(vec![FdMapping { parent_fd: listener.into(), child_fd: 3 }]).unwrap();
    let gateway = Gateway::start_with(&pool(&[Mock::start().url]), &mut command);
    assert_eq!((&gateway.address, gateway.get("/readyz").status()), (&address, 200));
    gateway.signal(Signal::TERM);
    for state in ["READY=1\n", "STOPPING=1\n"] {
        let mut message = [0; 64];
        let length = manager.recv(&mut message).unwrap();
        assert_eq!(&message[..length], state.as_bytes());
    }
}

#[test]
fn systemd_is_told_on_an_abstract_socket_too() {
    use std::os::linux::net::SocketAddrExt;
    let name = format!("expediter-test-{}", fastrand::u64(..));
    let address = std::os::unix::net::SocketAddr::from_abstract_name(&name).unwrap();
    let (manager, mut message) = (UnixDatagram::bind_addr(&address).unwrap(), [0; 64]);
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let _gateway =
        Gateway::start_with(&pool(&[Mock::start().url]), expediter().env("NOTIFY_SOCKET", format!("@{name}")));
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
}
