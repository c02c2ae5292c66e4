//! One DNS name that stands for a set of replicas.

use std::process::Command;

use rustix::fs::{CWD, Mode, OFlags};
use serde_json::json;
use tempfile::NamedTempFile;

use crate::support::*;

/// Two replicas on one port, and a hosts file in which `fleet.test` leads to some of them.
struct Set {
    _replicas: [loadgen::sim::Fleet; 2],
    port: String,
    hosts: NamedTempFile,
}

impl Set {
    fn start(members: &[u8]) -> Self {
        let first = simulate(|_| {});
        let port = first.urls()[0].rsplit(':').next().unwrap().to_owned();
        let second = simulate(|settings| settings.listen = format!("127.0.0.2:{port}").parse().unwrap());
        let set = Self { _replicas: [first, second], port, hosts: NamedTempFile::new().unwrap() };
        set.list(members);
        set
    }

    fn list(&self, members: &[u8]) {
        let lines = members.iter().map(|member| format!("127.0.0.{member} fleet.test\n"));
        std::fs::write(&self.hosts, String::from_iter(lines)).unwrap();
    }

    fn url(&self, member: u8) -> String {
        format!("http://127.0.0.{member}:{}", self.port)
    }

    fn name(&self) -> String {
        format!("http://fleet.test:{}", self.port)
    }

    fn pool(&self) -> String {
        format!("[pools.p]\nmodel = 'm'\nreplicas = [{{ url = '{}', all_addresses = true }}]\n", self.name())
    }

    /// The binary, with the hosts file for its own in a mount namespace.
    fn expediter(&self) -> Command {
        let mut command = command("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]);
        command.arg(self.hosts.path()).arg(env!("CARGO_BIN_EXE_expediter")).env("RESOLV_MULTI", "on");
        command
    }

    fn gateway(&self) -> Gateway {
        Gateway::start_exactly(&(Gateway::full_config(&self.pool()) + "dns_interval = '100ms'"), &mut self.expediter())
    }
}

#[test]
fn a_dns_name_stands_for_a_changing_set_of_replicas() {
    let set = Set::start(&[1]);
    let gateway = set.gateway();
    gateway.await_status("/pools/p/replicas/0/name", set.url(1));
    set.list(&[2]);
    gateway.await_status("/pools/p/replicas/0/name", set.url(2));
    assert_eq!(gateway.post(CHAT, &chat(json!({"max_tokens": 1}))).status(), 200);
}

#[test]
fn check_probes_every_address() {
    let (set, file) = (Set::start(&[1, 2]), NamedTempFile::new().unwrap());
    std::fs::write(&file, Gateway::full_config(&set.pool())).unwrap();
    let (_, output) = run(set.expediter().args(["check", "--config"]).arg(file.path()));
    assert!([1, 2].iter().all(|member| output.contains(&format!("Replica {}", set.url(*member)))), "{output}");
}

#[test]
fn a_restore_succeeds_only_if_the_replica_is_back() {
    let set = Set::start(&[1]);
    let gateway = set.gateway();
    assert!(gateway.order(&["drain", &set.name()]).0);
    let (succeeded, output) = gateway.order(&["restore", &set.url(1)]);
    assert!(!succeeded && output.contains(&set.name()), "{output}");
    assert!(gateway.order(&["drain", &set.url(1)]).0 && gateway.order(&["restore", &set.name()]).0);
    assert_eq!(gateway.metric("replica_up"), 1.0);
}

#[test]
fn the_name_is_followed_while_a_reload_waits_for_a_tokenizer() {
    let set = Set::start(&[1]);
    let gateway = set.gateway();
    // Reading a pipe takes as long as its writer likes.
    let pipe = gateway.folder.path().join("tokenizer.json");
    rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    gateway.rewrite(&format!("{}tokenizer = '.'", set.pool()));
    gateway.signal(rustix::process::Signal::HUP);
    let open = || rustix::fs::open(&pipe, OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).ok();
    let _writer = eventually("the tokenizer is being read", open);
    set.list(&[2]);
    gateway.await_status("/pools/p/replicas/0/name", set.url(2));
}
