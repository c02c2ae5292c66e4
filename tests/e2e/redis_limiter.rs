//! Limiters that share a real Redis, while it stalls, restarts and fails over.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use expediter::tenants::quota::{Quotas, Removal};
use scheduler::quota::BucketKind::{Requests, Tokens};
use scheduler::quota::{Contract, Cost, Denial};
use shard::limits::quota::{Quota, Reservation};
use tokio::runtime::Builder;

use crate::support::{Redis, Security, eventually};

/// No test lasts long enough to refill a token.
const CONTRACT: Contract = Contract {
    tokens_per_second: Some(1e-6),
    burst_tokens: Some(1_000),
    max_in_flight: Some(4),
    requests_per_minute: None,
};

/// One gateway's limiter, with the tenant `acme`.
struct Limiter {
    quotas: Quotas,
    acme: Arc<Quota>,
}

impl Limiter {
    /// `config` is the `[quota]` table.
    fn start(config: &str) -> Self {
        let timeout = if config.contains("timeout") { "" } else { "timeout = '20s'" };
        let quotas = Quotas::start(&toml::from_str(&format!("{config}\n{timeout}")).unwrap(), 1).unwrap();
        Self { acme: quotas.named("tenant:acme", CONTRACT), quotas }
    }

    fn connected<const COUNT: usize>(config: &str) -> [Self; COUNT] {
        let limiters = [(); COUNT].map(|()| Self::start(config));
        for limiter in &limiters {
            limiter.await_degraded(false);
        }
        limiters
    }

    fn reserve(&self, tokens: u64) -> Result<Reservation, Denial> {
        block_on(self.acme.reserve(Tokens, Cost { tokens, certain_tokens: tokens, sequences: 1 }))
    }

    /// The tokens and slots that are left.
    fn remaining(&self) -> Option<(u64, u64)> {
        let standing = block_on(self.acme.reserve(Tokens, Cost::NOTHING)).ok()?.standing();
        Some((standing.tokens?.remaining_tokens, standing.slots?.remaining))
    }

    #[track_caller]
    fn await_remaining(&self, tokens: u64, slots: u64) {
        let is_so = || !self.is_degraded() && self.remaining() == Some((tokens, slots)) && !self.is_degraded();
        eventually(&format!("Redis has {tokens} tokens and {slots} slots"), || is_so().then_some(()));
    }

    fn is_degraded(&self) -> bool {
        self.quotas.status().unwrap().is_degraded
    }

    #[track_caller]
    fn await_degraded(&self, expected: bool) {
        eventually(&format!("is_degraded is {expected}"), || (self.is_degraded() == expected).then_some(()));
    }

    fn await_gateways(&self, count: u64) {
        eventually("the gateways are counted", || (self.quotas.status()?.gateways == count).then_some(()));
    }
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

fn table(redis: &Redis, rest: &str) -> String {
    format!("redis = '{}'\n{rest}", redis.url())
}

#[test]
fn a_settle_is_seen_by_the_next_reserve_even_when_the_script_is_gone() {
    let redis = Redis::start();
    let [limiter] = Limiter::connected(&table(&redis, "prefix = 'blue'"));
    for _ in 0..100 {
        let everything = limiter.reserve(900).unwrap();
        redis.run::<()>("SCRIPT FLUSH");
        everything.settle(1);
    }
    assert_eq!((limiter.remaining(), limiter.quotas.status().unwrap().errors), (Some((900, 4)), 0));
    assert_eq!(redis.run::<u64>("EXISTS blue:v1:tenant:acme blue:v1:gateways"), 2);
}

#[test]
fn a_call_that_times_out_is_charged_once_and_the_next_does_not_wait() {
    let redis = Redis::start();
    let [limiter, other] = Limiter::connected(&table(&redis, "timeout = '2s'\ngateways = 2"));
    limiter.reserve(100).unwrap().settle(100);
    limiter.await_remaining(900, 4);

    redis.freeze();
    let first = limiter.reserve(300).unwrap();
    assert!(limiter.is_degraded());
    assert!(matches!(limiter.reserve(300), Err(Denial::Tokens { .. })), "its share was 450");
    let second = limiter.reserve(100).unwrap();
    assert!(matches!(limiter.reserve(1), Err(Denial::InFlight { .. })), "its share is two slots");
    redis.thaw();

    other.await_remaining(500, 2);
    first.settle(50);
    drop(second);
    other.await_remaining(850, 4);
}

#[test]
fn a_call_that_times_out_and_is_refused_costs_nothing() {
    let redis = Redis::start();
    let [limiter] = Limiter::connected(&table(&redis, "timeout = '2s'\nwhen_down = 'refuse'"));
    limiter.await_remaining(1_000, 4);
    redis.freeze();
    assert!(matches!(limiter.reserve(300), Err(Denial::Unavailable)));
    let unlimited = limiter.quotas.named("tenant:free", Contract::default());
    assert!(block_on(unlimited.reserve(Tokens, Cost { tokens: 1, certain_tokens: 1, sequences: 1 })).is_ok());
    redis.thaw();
    limiter.await_remaining(1_000, 4);
}

/// Relays one connection, and gives its URL. While the flag is set, each reply is late by `delay`.
fn distant(redis: &Redis, delay: Duration) -> (String, Arc<AtomicBool>) {
    let (listener, is_slow) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<AtomicBool>::default());
    let handle = (format!("redis://{}", listener.local_addr().unwrap()), Arc::clone(&is_slow));
    let server = TcpStream::connect(("127.0.0.1", redis.port)).unwrap();
    thread::spawn(move || {
        let (client, (sender, replies)) = (listener.accept().unwrap().0, mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &client, &mut &server));
            scope.spawn(|| {
                let (sender, mut bytes) = (sender, [0; 4096]);
                while let Ok(length @ 1..) = (&server).read(&mut bytes) {
                    let due = Instant::now() + delay * u32::from(is_slow.load(Relaxed));
                    let _ = sender.send((due, bytes[..length].to_vec()));
                }
            });
            for (due, reply) in replies {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = (&client).write_all(&reply);
            }
        });
    });
    handle
}

#[test]
fn a_redis_that_answers_every_call_in_time_is_never_down() {
    let redis = Redis::start();
    let (url, is_slow) = distant(&redis, Duration::from_secs(3));
    let [limiter] = Limiter::connected(&format!("redis = '{url}'\ntimeout = '5s'\nwhen_down = 'refuse'"));
    let first = limiter.reserve(300).unwrap();
    is_slow.store(true, Relaxed);
    first.settle(50);
    // The settle's call is out, so the next request waits for two.
    redis.await_text("HGET expediter:v1:tenant:acme tokens", "950");
    assert!(limiter.reserve(100).is_ok());
    assert_eq!(limiter.quotas.status().unwrap().errors, 0);
}

#[test]
fn a_redis_that_restarts_empty_learns_the_slots_again() {
    let mut redis = Redis::start();
    let [limiter, other] = Limiter::connected(&table(&redis, "lease = '10m'"));
    let stream = limiter.reserve(300).unwrap();
    redis.restart();
    other.await_remaining(1_000, 3);
    stream.settle(400);
    other.await_remaining(900, 4);
}

#[test]
fn an_old_snapshot_forgives_what_it_missed() {
    let mut redis = Redis::start();
    let [limiter] = Limiter::connected(&table(&redis, ""));
    let stream = limiter.reserve(100).unwrap();
    redis.run::<()>("SAVE");
    stream.settle(700);
    limiter.await_remaining(300, 4);
    redis.restart();
    limiter.await_remaining(900, 4);
}

#[test]
fn a_new_contract_counts_the_streams_that_began_without_one() {
    let redis = Redis::start();
    let [limiter, other] = Limiter::connected(&table(&redis, ""));
    limiter.quotas.named("tenant:acme", Contract::default());
    let stream = limiter.reserve(5_000).unwrap();
    assert!(Arc::ptr_eq(&limiter.quotas.named("tenant:acme", CONTRACT), &limiter.acme));
    other.await_remaining(1_000, 3);
    stream.settle(10);
    other.await_remaining(990, 4);
}

#[test]
fn a_gateway_that_stops_settles_every_tenant_and_leaves_the_count() {
    let redis = Redis::start();
    let [leaving, staying] = Limiter::connected(&table(&redis, ""));
    leaving.await_gateways(2);
    let cost = Cost { tokens: 300, certain_tokens: 300, sequences: 1 };
    let tenants: Vec<_> = (0..200).map(|number| leaving.quotas.named(&format!("tenant:{number}"), CONTRACT)).collect();
    let others = block_on(futures_util::future::join_all(tenants.iter().map(|tenant| tenant.reserve(Tokens, cost))));
    let last = leaving.reserve(300).unwrap();
    drop(others);
    last.settle(10);
    block_on(leaving.quotas.flush());
    drop(leaving);
    assert_eq!((staying.remaining(), redis.run("ZCARD expediter:v1:gateways")), (Some((990, 4)), 1));
}

#[test]
fn a_quota_that_is_freed_leaves_its_last_settle_in_redis_and_comes_back_with_it() {
    let redis = Redis::start();
    let [Limiter { quotas, acme }] = Limiter::connected(&table(&redis, ""));
    let stream = block_on(acme.reserve(Tokens, Cost { tokens: 300, certain_tokens: 300, sequences: 1 })).unwrap();
    let old_quota = Arc::downgrade(&acme);
    drop(acme);
    quotas.release("tenant:acme", Removal::Reversible);
    block_on(quotas.free_released());
    // Its keeper holds it too, for a moment.
    eventually("the stream and the list keep it", || (old_quota.strong_count() == 2).then_some(()));
    stream.settle(100);
    eventually("the quota is freed", || {
        block_on(quotas.free_released());
        (old_quota.strong_count() == 0).then_some(())
    });

    let limiter = Limiter { acme: quotas.named("tenant:acme", CONTRACT), quotas };
    assert_eq!(limiter.remaining(), Some((900, 4)));
    assert_eq!(limiter.quotas.status().unwrap().errors, 0);
}

/// The names of the hashes are those of earlier releases, and in a Cluster they lie in different slots.
#[test]
fn gateways_count_requests_in_a_hash_of_its_own_even_in_a_cluster() {
    let nodes = Redis::start_cluster(&Security::default());
    let urls = nodes.each_ref().map(Redis::url);
    let limiters: [Limiter; 2] = Limiter::connected(&format!("redis = {{ cluster = {urls:?} }}"));
    let count = |limiter: &Limiter| {
        let quota = limiter.quotas.named("tenant:acme", Contract { requests_per_minute: Some(1), ..CONTRACT });
        block_on(quota.reserve(Requests, Cost::ONE_REQUEST))
    };
    count(&limiters[0]).unwrap().settle(1);
    limiters[0].reserve(300).unwrap().settle(100);
    assert!(matches!(count(&limiters[1]), Err(Denial::Tokens { .. })));
    limiters[1].await_remaining(900, 4);
    let burst = nodes.iter().find_map(|node| node.try_run::<u64>("HGET expediter:v1:requests:tenant:acme burst").ok());
    assert_eq!(burst, Some(1));
}

#[test]
fn balances_and_slots_survive_a_failover_by_sentinel() {
    let security = Security::strict();
    let mut primary = Redis::start_with(&security, "");
    let (replica, sentinel) = (primary.start_replica(), primary.start_sentinel());
    let (url, password, certificates) = (sentinel.url(), security.path("password"), security.certificate_keys());
    let [limiter, other] = Limiter::connected(&format!(
        "redis = {{ sentinels = ['{url}'], primary = 'main', password_file = '{password}', \
         sentinel_password_file = '{password}', {certificates} }}"
    ));
    let stream = limiter.reserve(300).unwrap();
    replica.await_text("HGET expediter:v1:tenant:acme tokens", "700");
    primary.kill();
    limiter.await_degraded(true);
    other.await_remaining(700, 3);
    stream.settle(100);
    other.await_remaining(900, 4);
}

#[test]
fn balances_and_slots_survive_a_failover_in_a_cluster() {
    let security = Security::default();
    let mut nodes = Redis::start_cluster(&security);
    let urls = nodes.each_ref().map(Redis::url);
    let [limiter, other] = Limiter::connected(&format!("redis = {{ cluster = {urls:?} }}"));
    let stream = limiter.reserve(300).unwrap();

    let owner = nodes.iter().position(|node| node.try_run::<u64>("EXISTS expediter:v1:tenant:acme").is_ok()).unwrap();
    let owner_id: String = nodes[owner].run("CLUSTER MYID");
    let heir = Redis::start_with(&security, "cluster-enabled yes");
    for node in &nodes {
        heir.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", node.port));
    }
    eventually("the new node has met the owner", || heir.try_run::<()>(&format!("CLUSTER REPLICATE {owner_id}")).ok());
    heir.await_text("INFO replication", "master_link_status:up");
    heir.await_text("CLUSTER INFO", "cluster_state:ok");
    for node in &nodes {
        node.await_text("CLUSTER NODES", &format!("slave {owner_id}"));
    }

    nodes[owner].kill();
    let during = limiter.reserve(100).unwrap();
    assert!(limiter.is_degraded());
    heir.run::<()>("CLUSTER FAILOVER TAKEOVER");
    other.await_remaining(600, 2);
    stream.settle(100);
    during.settle(100);
    other.await_remaining(800, 4);
}

#[test]
fn the_documented_acl_is_enough() {
    let commands = "+evalsha +eval +time +hgetall +hset +hdel +pexpire +expire +zadd +zremrangebyscore +zcard";
    let redis = Redis::start_with(&Security::default(), &format!("user gateway on >secret ~expediter:v1:* {commands}"));
    let [limiter] = Limiter::connected(&format!("redis = 'redis://gateway:secret@127.0.0.1:{}'", redis.port));
    limiter.reserve(300).unwrap().settle(100);
    assert_eq!((limiter.remaining(), limiter.quotas.status().unwrap().errors), (Some((900, 4)), 0));
}
