//! Real `redis-server` processes: alone, watched by Sentinel, or as a Cluster.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use redis::{ClientTlsConfig, FromRedisValue, RedisResult, TlsCertificates};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use super::{PATIENCE, eventually};

/// A Cluster node's bus listens this far above its port.
const BUS_OFFSET: u16 = 10_000;

/// What servers ask of their clients: nothing, or a password and a certificate over TLS.
#[derive(Clone, Default)]
pub struct Security(Option<Arc<TempDir>>);

impl Security {
    pub const PASSWORD: &str = "opensesame";

    /// One self-signed certificate is the authority, the server's and the client's.
    pub fn strict() -> Self {
        let folder = TempDir::new().unwrap();
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        fs::write(folder.path().join("cert"), made.cert.pem()).unwrap();
        fs::write(folder.path().join("key"), made.signing_key.serialize_pem()).unwrap();
        fs::write(folder.path().join("password"), format!("{}\n", Self::PASSWORD)).unwrap();
        Self(Some(Arc::new(folder)))
    }

    pub fn path(&self, name: &str) -> String {
        self.0.as_ref().unwrap().path().join(name).display().to_string()
    }

    /// The keys of a gateway's `redis` table that name the certificates.
    pub fn certificate_keys(&self) -> String {
        let (cert, key) = (self.path("cert"), self.path("key"));
        format!("ca_file = '{cert}', cert_file = '{cert}', key_file = '{key}'")
    }

    fn directives(&self, port: u16) -> String {
        if self.0.is_none() {
            return format!("port {port}\n");
        }
        let (cert, key, password) = (self.path("cert"), self.path("key"), Self::PASSWORD);
        format!(
            "port 0\ntls-port {port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}\n\
             tls-replication yes\ntls-cluster yes\nrequirepass {password}\nmasterauth {password}\n"
        )
    }
}

/// One server. It saves nothing unless told to, and is killed when dropped or when the thread that
/// started it ends.
pub struct Redis {
    pub port: u16,
    process: Child,
    security: Security,
    folder: TempDir,
    _ports: [Socket; 2],
}

impl Redis {
    pub fn start() -> Self {
        Self::start_with(&Security::default(), "")
    }

    /// `directives` are lines of `redis.conf`.
    pub fn start_with(security: &Security, directives: &str) -> Self {
        let (port, _ports) = hold_ports();
        let folder = TempDir::new().unwrap();
        let common = if directives.contains("sentinel ") { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
        let config = format!("bind 127.0.0.1\nlogfile log\n{common}{}{directives}\n", security.directives(port));
        fs::write(folder.path().join("redis.conf"), config).unwrap();
        let redis = Self { port, process: spawn(&folder), security: security.clone(), folder, _ports };
        redis.await_ready();
        redis
    }

    /// A replica of this server, once it has caught up.
    pub fn start_replica(&self) -> Self {
        let replica = Self::start_with(&self.security, &format!("replicaof 127.0.0.1 {}", self.port));
        replica.await_text("INFO replication", "master_link_status:up");
        replica
    }

    /// A Sentinel that knows this server as `main`, once it has found a replica.
    pub fn start_sentinel(&self) -> Self {
        let port = self.port;
        let mut directives =
            format!("sentinel monitor main 127.0.0.1 {port} 1\nsentinel down-after-milliseconds main 2000\n");
        directives += "sentinel failover-timeout main 5000\n";
        if self.security.0.is_some() {
            directives += &format!("sentinel auth-pass main {}\n", Security::PASSWORD);
        }
        let sentinel = Self::start_with(&self.security, &directives);
        sentinel.await_text("INFO sentinel", "slaves=1");
        sentinel
    }

    /// Three primaries that share the slots.
    pub fn start_cluster(security: &Security) -> [Self; 3] {
        let nodes = [(); 3].map(|()| Self::start_with(security, "cluster-enabled yes"));
        for (index, node) in nodes.iter().enumerate() {
            let slots: Vec<_> = (index * 16_384 / 3..(index + 1) * 16_384 / 3).map(|slot| slot.to_string()).collect();
            node.run::<()>(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
            node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", nodes[(index + 1) % 3].port));
        }
        for node in &nodes {
            node.await_text("CLUSTER INFO", "cluster_state:ok");
        }
        nodes
    }

    pub fn url(&self) -> String {
        format!("{}://127.0.0.1:{}", if self.security.0.is_some() { "rediss" } else { "redis" }, self.port)
    }

    /// Runs a command whose words are separated by spaces.
    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    pub fn try_run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let words: Vec<_> = command.split(' ').collect();
        let mut connection = self.client()?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        redis::cmd(words[0]).arg(&words[1..]).query(&mut connection)
    }

    #[track_caller]
    pub fn await_text(&self, command: &str, text: &str) {
        let says_it = || self.try_run::<String>(command).ok().filter(|reply| reply.contains(text));
        eventually(&format!("{command} says {text}"), says_it);
    }

    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Starts again on the same port, with what it last saved.
    pub fn restart(&mut self) {
        self.kill();
        self.process = spawn(&self.folder);
        self.await_ready();
    }

    /// Its sockets stay open, and what is sent to them waits for [`Self::thaw`].
    pub fn freeze(&self) {
        kill_process(Pid::from_child(&self.process), Signal::STOP).unwrap();
    }

    pub fn thaw(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    fn await_ready(&self) {
        self.await_text("PING", "PONG");
    }

    fn client(&self) -> RedisResult<redis::Client> {
        if self.security.0.is_none() {
            return redis::Client::open(self.url());
        }
        let read = |name| fs::read(self.security.path(name)).unwrap();
        let client_tls = Some(ClientTlsConfig { client_cert: read("cert"), client_key: read("key") });
        let url = self.url().replace("://", &format!("://:{}@", Security::PASSWORD));
        #[allow(deprecated, reason = "ring is the gateway's own provider")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        redis::Client::build_with_tls(url, TlsCertificates { client_tls, root_cert: Some(read("cert")) })
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            println!("Redis's log:\n{}", fs::read_to_string(self.folder.path().join("log")).unwrap_or_default());
        }
    }
}

fn spawn(folder: &TempDir) -> Child {
    let config = folder.path().join("redis.conf");
    let mut command = Command::new("redis-server");
    command.current_dir(folder).arg(&config).stdout(Stdio::null());
    if fs::read_to_string(&config).unwrap().contains("sentinel monitor") {
        command.arg("--sentinel");
    }
    // SAFETY: the closure makes one system call, and touches no memory or lock of the parent.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command.spawn().expect("cannot run redis-server; scripts/test installs it")
}

/// Redis cannot ask the kernel for a port, so these sockets do. Bound but not listening, they let
/// Redis bind too, and keep the ports from other tests while it is down.
fn hold_ports() -> (u16, [Socket; 2]) {
    let hold = |port| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).ok()?;
        socket.set_reuse_address(true).unwrap();
        Some(socket)
    };
    eventually("two ports are free", || {
        let first = hold(0)?;
        let port = first.local_addr().unwrap().as_socket()?.port();
        Some((port, [first, hold(port.checked_add(BUS_OFFSET)?)?]))
    })
}
