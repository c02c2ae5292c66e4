//! Runs the binary.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use serde_json::Value;
use tempfile::TempDir;

use super::{Connection, Message, bearer, eventually, patiently, post_bytes};

pub fn expediter() -> Command {
    command(env!("CARGO_BIN_EXE_expediter"))
}

/// A program that is kept off the hub, and killed if the test's thread ends first.
pub fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("HF_HUB_OFFLINE", "1");
    // SAFETY: the closure makes one system call, and touches no memory or lock of the parent.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command
}

/// Runs a command to its end, and gives whether it succeeded and all that it printed.
pub fn run(command: &mut Command) -> (bool, String) {
    let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let Output { status, stdout, stderr } =
        patiently(&format!("{command:?} ends"), || child.wait_with_output()).unwrap();
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

/// Runs `test` with the `[shards]` table of two shards on each driver.
pub fn on_both_drivers(test: impl Fn(&str)) {
    let cpus = host::cpus::allowed();
    for driver in ["io_uring", "epoll"] {
        println!("on {driver}");
        test(&format!("[shards]\ncpus = {:?}\ndriver = '{driver}'\n", &cpus[..2]));
    }
}

pub struct Gateway {
    pub process: Child,
    pub address: String,
    pub admin: String,
    /// Holds `expediter.toml` and `log`.
    pub folder: TempDir,
}

impl Gateway {
    /// Starts a gateway on free ports, and waits until it is ready.
    pub fn start(config: &str) -> Self {
        Self::start_with(config, &mut expediter())
    }

    pub fn start_with(config: &str, command: &mut Command) -> Self {
        Self::start_exactly(&Self::full_config(config), command)
    }

    pub fn start_exactly(full_config: &str, command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("expediter.toml");
        fs::write(&path, full_config).unwrap();
        let gateway = Self::spawn(command.arg("serve").arg("--config").arg(path), folder);
        gateway.await_ready();
        gateway
    }

    /// Puts `config` after a `[server]` table, which it may go on with. Unless it has a `[shards]`
    /// table of its own, there are two shards. Unless it sets `max_backlog`, a busy host cannot make them shed.
    pub fn full_config(config: &str) -> String {
        let mut config = format!("{config}\n");
        if !config.contains("[shards]") {
            config += &format!("[shards]\ncpus = {:?}\n", &host::cpus::allowed()[..2]);
        }
        if !config.contains("max_backlog") {
            config = config.replace("[shards]\n", "[shards]\nmax_backlog = '60s'\n");
        }
        format!(
            "[server]\nlisten = '127.0.0.1:0'\nadmin = '127.0.0.1:0'\n{config}[poller]\ninterval = '100ms'\ntimeout = '10s'\n"
        )
    }

    pub fn spawn(command: &mut Command, folder: TempDir) -> Self {
        let log = folder.path().join("log");
        let mut process = command.stdout(Stdio::piped()).stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut stdout = process.stdout.take().unwrap();
        let (mut lines, stdout) = patiently("the gateway announces its ports", move || {
            let lines = Vec::from_iter(BufReader::new(&mut stdout).lines().take(2).map(Result::unwrap));
            (lines.into_iter(), stdout)
        });
        process.stdout = Some(stdout);
        let mut next_address = || {
            let line =
                lines.next().unwrap_or_else(|| panic!("it did not start: {}", fs::read_to_string(&log).unwrap()));
            line.split_once("://").unwrap().1.to_owned()
        };
        let (address, admin) = (next_address(), next_address());
        Self { process, address, admin, folder }
    }

    pub fn await_ready(&self) {
        eventually("the gateway is ready", || (self.admin_page("/readyz").status() == 200).then_some(()));
    }

    pub fn connect(&self) -> Connection {
        Connection::open(&self.address)
    }

    /// Sends a request, and leaves its reply to be read.
    pub fn send(&self, path: &str, body: &(impl ToString + ?Sized)) -> Connection {
        let mut connection = self.connect();
        connection.send(post_bytes(path, "", body));
        connection
    }

    pub fn send_as(&self, key: &str, path: &str, body: &(impl ToString + ?Sized)) -> Connection {
        let mut connection = self.connect();
        connection.send(post_bytes(path, &bearer(key), body));
        connection
    }

    pub fn post(&self, path: &str, body: &(impl ToString + ?Sized)) -> Message {
        self.send(path, body).reply()
    }

    pub fn post_as(&self, key: &str, path: &str, body: &(impl ToString + ?Sized)) -> Message {
        self.send_as(key, path, body).reply()
    }

    pub fn get_as(&self, key: &str, path: &str) -> Message {
        self.connect().send(format!("GET {path} HTTP/1.1\r\nHost: test\r\n{}\r\n", bearer(key))).reply()
    }

    pub fn get(&self, path: &str) -> Message {
        self.connect().send(format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n")).reply()
    }

    pub fn admin_page(&self, path: &str) -> Message {
        Connection::open(&self.admin).send(format!("GET {path} HTTP/1.1\r\nHost: {}\r\n\r\n", self.admin)).reply()
    }

    pub fn status(&self) -> Value {
        self.admin_page("/status").json()
    }

    /// Waits until `/status` holds `expected` at a JSON pointer.
    #[track_caller]
    pub fn await_status(&self, pointer: &str, expected: impl Into<Value>) {
        let expected = expected.into();
        eventually(&format!("{pointer} is {expected}"), || {
            (self.status().pointer(pointer) == Some(&expected)).then_some(())
        });
    }

    /// The sum of the samples that start with `series`, after the prefix `expediter_`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.admin_page("/metrics");
        let samples = page.text().lines().filter(|line| line.starts_with(&format!("expediter_{series}")));
        let values = samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("there is no series {series}"))
    }

    /// Waits until no connection is open and every ledger reads zero.
    pub fn await_idle(&self) {
        let gauges =
            ["shard_connections", "replica_sequences", "replica_pending_prefill_tokens", "replica_kv_promised_tokens"];
        eventually("every counter is zero", || gauges.iter().all(|gauge| self.metric(gauge) == 0.0).then_some(()));
    }

    /// Waits for exactly `count` records in the journal at `usage`.
    #[track_caller]
    pub fn records(&self, count: usize) -> Vec<Value> {
        let records = eventually(&format!("there are {count} records"), || {
            let files = fs::read_dir(self.folder.path().join("usage")).ok()?.map(|file| file.unwrap().path());
            let segments = files.filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
            let text: String = segments.map(|path| fs::read_to_string(path).unwrap()).collect();
            text.lines()
                .map(|line| serde_json::from_str(line).ok())
                .collect::<Option<Vec<_>>>()
                .filter(|records| records.len() >= count)
        });
        assert_eq!(records.len(), count);
        records
    }

    /// Replaces the file, without telling the gateway.
    pub fn rewrite(&self, config: &str) {
        fs::write(self.folder.path().join("expediter.toml"), Self::full_config(config)).unwrap();
    }

    /// Runs a command against this gateway's admin port.
    pub fn order(&self, arguments: &[&str]) -> (bool, String) {
        run(expediter().args(arguments).args(["--admin", &self.admin]))
    }

    /// Replaces the file and reloads it, which must succeed. Gives the report.
    #[track_caller]
    pub fn reload(&self, config: &str) -> String {
        self.rewrite(config);
        let (is_done, report) = self.order(&["reload"]);
        assert!(is_done, "{report}");
        report
    }

    /// Ends the process with `signal`, and starts another on the same files.
    pub fn restart(&mut self, signal: Signal) {
        self.signal(signal);
        self.await_exit();
        self.start_again(&mut expediter());
    }

    /// Starts another process on the files of one that has ended.
    pub fn start_again(&mut self, command: &mut Command) {
        let folder = std::mem::replace(&mut self.folder, TempDir::new().unwrap());
        fs::copy(folder.path().join("log"), self.folder.path().join("log")).unwrap();
        let path = folder.path().join("expediter.toml");
        *self = Self::spawn(command.arg("serve").arg("--config").arg(path), folder);
        self.await_ready();
    }

    /// The new process is no child of ours, and lives as long as the guard.
    pub fn upgrade(&self) -> impl Drop + use<> {
        struct Successor(Pid);
        impl Drop for Successor {
            fn drop(&mut self) {
                let _ = kill_process(self.0, Signal::KILL);
            }
        }
        let (is_done, report) = self.order(&["upgrade"]);
        assert!(is_done, "{report}");
        Successor(report.split(' ').find_map(|word| Pid::from_raw(word.parse().ok()?)).unwrap())
    }

    /// A request to the admin port's API.
    pub fn call(&self, method: &str, path: &str, body: &(impl ToString + ?Sized)) -> Message {
        let request = post_bytes(path, "X-Expediter-Order: 1\r\n", body).replacen("POST", method, 1);
        Connection::open(&self.admin).send(request.replacen("Host: test", "Host: localhost", 1)).reply()
    }

    /// Any request to the clients' port.
    pub fn call_as(&self, key: &str, method: &str, path: &str, body: &(impl ToString + ?Sized)) -> Message {
        self.connect().send(post_bytes(path, &bearer(key), body).replacen("POST", method, 1)).reply()
    }

    /// Gives the key and its id.
    #[track_caller]
    pub fn add_key(&self, flags: &str) -> [String; 2] {
        let output = self.must(&format!("key add --json {flags}"));
        let reply: Value = serde_json::from_str(output.lines().next().unwrap()).unwrap();
        ["key", "key_id"].map(|field| reply[field].as_str().unwrap_or_default().to_owned())
    }

    /// Runs a command that must succeed, and gives what it printed.
    #[track_caller]
    pub fn must(&self, arguments: &str) -> String {
        let (is_done, output) = self.order(&Vec::from_iter(arguments.split(' ')));
        assert!(is_done, "{output}");
        output
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn await_exit(&mut self) -> ExitStatus {
        eventually("the gateway exits", || self.process.try_wait().unwrap())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the log says {text}"), || self.log().contains(text).then_some(()));
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            println!("the gateway's log:\n{}", self.log());
        } else {
            assert!(!self.log().contains("\"panic\""), "{}", self.log());
        }
    }
}
