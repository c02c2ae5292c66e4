//! What an operator can tune, with the defaults.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Driver {
    IoUring,
    Epoll,
}

impl Driver {
    pub fn name(self) -> &'static str {
        match self {
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        }
    }
}

/// The settings of one shard.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct ShardSettings {
    pub cpu: usize,
    pub driver: Driver,
    pub ring_entries: u32,
    /// Every open connection holds one read buffer, so these two set the memory per stream.
    pub client_buffer: usize,
    pub replica_buffer: usize,
    pub max_connections: usize,
    /// Idle connections kept to each replica.
    pub max_idle_per_replica: usize,
    /// Larger bodies go to the worker pool. Hostile text costs up to 0.23 µs a byte to tokenize.
    pub max_inline_body: usize,
    /// How long a new request waits for a shard that is behind. After a quarter of this, its new text is estimated.
    #[serde(skip)]
    pub max_backlog: Duration,
    pub tcp_nodelay: bool,
    /// Costs no time if replicas set `TCP_NODELAY`, as vLLM's event loop does.
    pub delay_replica_acks: bool,
    #[serde(skip)]
    pub tcp_keepalive: Option<Duration>,
    /// Left to the kernel when absent.
    pub socket_receive_buffer: Option<usize>,
    pub socket_send_buffer: Option<usize>,
}

impl ShardSettings {
    pub fn new(cpu: usize) -> Self {
        Self {
            cpu,
            driver: Driver::IoUring,
            ring_entries: 4096,
            client_buffer: 2 * KIB,
            replica_buffer: 3 * KIB,
            max_connections: 50_000,
            max_idle_per_replica: 256,
            max_inline_body: 16 * KIB,
            max_backlog: Duration::from_millis(150),
            tcp_nodelay: true,
            delay_replica_acks: true,
            tcp_keepalive: Some(Duration::from_secs(60)),
            socket_receive_buffer: None,
            socket_send_buffer: None,
        }
    }
}

/// Bounds on sizes and waits, the same on every shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    pub max_head: usize,
    pub max_body: usize,
    pub max_json_depth: usize,
    /// The buffer limit: all request bodies and unstreamed answers together.
    pub max_buffered: usize,
    pub max_event: usize,
    /// An unstreamed answer, which is held until it is whole.
    pub max_answer: usize,
    /// Between requests on one connection.
    pub idle_timeout: Duration,
    pub head_timeout: Duration,
    pub body_timeout: Duration,
    /// For a client to take one write.
    pub write_timeout: Duration,
    pub connect_timeout: Duration,
    /// For a replica to send its next event. The wait for the first one grows with the prompt.
    pub silence_timeout: Duration,
    /// How long a committed stream may be quiet before the client gets a comment.
    pub keep_alive_interval: Duration,
    /// When a stream that has had no output gets its status line and comments all the same.
    pub begin_stream_after: Option<Duration>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_head: 64 * KIB,
            max_body: 64 * MIB,
            max_json_depth: 128,
            max_buffered: 2048 * MIB,
            max_event: 16 * MIB,
            max_answer: 128 * MIB,
            idle_timeout: Duration::from_secs(120),
            head_timeout: Duration::from_secs(10),
            body_timeout: Duration::from_secs(120),
            write_timeout: Duration::from_secs(60),
            connect_timeout: Duration::from_secs(3),
            silence_timeout: Duration::from_secs(120),
            keep_alive_interval: Duration::from_secs(15),
            begin_stream_after: None,
        }
    }
}
