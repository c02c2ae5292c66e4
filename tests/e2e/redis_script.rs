//! The Redis script beside the in-process limiter, on a clock that the test sets.

use std::time::Duration;

use expediter::tenants::quota::books::{BucketBooks, BucketReply, BucketReport, BucketVerdict, TENANT_SCRIPT};
use fastrand::Rng;
use redis::{Commands, RedisResult, Script};
use scheduler::Time;
use scheduler::quota::{BucketLimits, Cost, Denial, Hold, Limiter};

use crate::support::Redis;

const LEASE: Duration = Duration::from_secs(600);
const LIMITS: BucketLimits =
    BucketLimits { tokens_per_second: Some(0.0), burst_tokens: Some(1_000), max_in_flight: Some(4) };
const HOLD: Hold = Hold { tokens: 300, sequences: 2 };

struct Server {
    connection: redis::Connection,
    script: Script,
    now: Time,
    redis: Redis,
}

impl Server {
    fn start() -> Self {
        let redis = Redis::start();
        let connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
        let script = Script::new(&TENANT_SCRIPT.replace("redis.call('TIME')", "{ 0, redis.call('GET', 'now') }"));
        Self { connection, script, now: Time::from_secs(1_800_000_000), redis }
    }

    fn run(&mut self, report: &BucketReport) -> RedisResult<BucketReply> {
        () = self.connection.set("now", self.now.as_micros())?;
        self.script.key("tenant").arg(report).invoke(&mut self.connection)
    }
}

struct Gateway {
    name: &'static str,
    books: BucketBooks,
    held: Vec<Hold>,
}

impl Gateway {
    fn new(name: &'static str, limits: BucketLimits) -> Self {
        Self { name, books: BucketBooks::new(limits, Time::ZERO), held: Vec::new() }
    }

    fn report<'a>(&mut self, requests: &'a [Hold], now: Time) -> BucketReport<'a> {
        self.books.report(self.name, LEASE, self.held.iter().map(|hold| hold.sequences).sum(), requests, now)
    }

    fn call(&mut self, server: &mut Server, requests: &[Hold]) -> Vec<BucketVerdict> {
        let reply = server.run(&self.report(requests, server.now)).unwrap();
        let verdicts = self.books.confirm(requests, reply, server.now);
        self.held.extend(verdicts.iter().flatten().map(|(hold, _)| hold));
        verdicts
    }

    /// The tokens and slots that are left.
    fn remaining(&mut self, server: &mut Server) -> (u64, u64) {
        let (_, standing) = self.call(server, &[Hold { tokens: 0, sequences: 0 }])[0].unwrap();
        (standing.tokens.unwrap().remaining_tokens, standing.slots.unwrap().remaining)
    }
}

fn any_limits(random: &mut Rng) -> BucketLimits {
    let has_bucket = random.u8(..6) > 0;
    BucketLimits {
        tokens_per_second: has_bucket.then(|| f64::from(random.u32(..2_000)) / 4.0),
        burst_tokens: has_bucket.then(|| random.u64(1..2_000)),
        max_in_flight: (random.u8(..6) > 0).then(|| random.u64(1..12)),
    }
}

fn any_cost(random: &mut Rng) -> Cost {
    let tokens = random.u64(..800);
    Cost { tokens, certain_tokens: random.u64(..=tokens), sequences: random.u64(1..4) }
}

/// Two gateways take turns, and some replies are lost. Time moves in 64ths of a second, which keeps
/// the floating point exact.
#[test]
fn both_limiters_give_the_same_answers_to_the_same_operations() {
    let mut server = Server::start();
    let mut kinds = std::collections::HashSet::new();
    for seed in 0..20 {
        let random = &mut Rng::with_seed(seed);
        let mut limits = any_limits(random);
        let limiter = Limiter::new(limits);
        // It counts from its last contract, and Redis's clock from 1970.
        limiter.amend(limits, server.now);
        let mut gateways = ["a", "b"].map(|name| Gateway::new(name, limits));
        server.redis.run::<()>("FLUSHALL");
        gateways[0].call(&mut server, &[]);

        for step in 0..200 {
            server.now += Duration::from_micros(15_625) * random.u32(..64);
            let now = server.now;
            if random.u8(..25) == 0 {
                limits = any_limits(random);
                limiter.amend(limits, now);
                for gateway in &mut gateways {
                    gateway.books.amend(limits, now);
                }
            }
            let gateway = &mut gateways[random.usize(..2)];
            if !gateway.held.is_empty() && random.u8(..5) > 0 {
                let (hold, used) = (gateway.held.swap_remove(random.usize(..gateway.held.len())), random.u64(..600));
                limiter.settle(hold, used, now);
                gateway.books.settle(hold.tokens, used, now);
            }
            if random.u8(..5) == 0 {
                let unanswered: Vec<_> = limits.hold_for(any_cost(random)).into_iter().collect();
                server.run(&gateway.report(&unanswered, now)).unwrap();
            }

            let costs: Vec<_> = (0..random.u8(..3)).map(|_| any_cost(random)).collect();
            let holds: Vec<_> = costs.iter().flat_map(|&cost| limits.hold_for(cost)).collect();
            let mut from_redis = gateway.call(&mut server, &holds).into_iter();
            for cost in costs {
                let shared = limits.hold_for(cost).and_then(|_| from_redis.next().unwrap());
                assert_eq!(shared, limiter.reserve(cost, now), "seed {seed}, step {step}");
                kinds.insert(shared.err().as_ref().map(std::mem::discriminant::<Denial>));
            }
        }
    }
    assert_eq!(kinds.len(), 5, "admission and all four refusals should occur");
}

#[test]
fn a_call_that_arrives_after_its_successor_does_nothing() {
    let (server, mut gateway) = (&mut Server::start(), Gateway::new("a", LIMITS));
    let late = gateway.report(&[HOLD], server.now);
    gateway.call(server, &[]);
    assert_eq!(server.run(&late).unwrap_err().code(), Some("STALE"));
    assert_eq!(Gateway::new("b", LIMITS).remaining(server), (1_000, 4));
}

#[test]
fn a_call_that_runs_twice_charges_once() {
    let (server, mut gateway) = (&mut Server::start(), Gateway::new("a", LIMITS));
    let report = gateway.report(&[HOLD], server.now);
    assert_eq!(server.run(&report).unwrap(), server.run(&report).unwrap());
    assert_eq!(Gateway::new("b", LIMITS).remaining(server), (700, 2));
}

#[test]
fn a_silent_gateway_loses_its_slots_and_later_its_record() {
    let server = &mut Server::start();
    let [mut silent, mut busy] = ["silent", "busy"].map(|name| Gateway::new(name, LIMITS));
    silent.call(server, &[HOLD]);
    for (wait, slots, has_record) in [(LEASE / 2, 2, true), (LEASE / 2, 4, true), (LEASE * 7, 4, false)] {
        server.now += wait;
        assert_eq!(busy.remaining(server), (700, slots));
        assert_eq!(server.redis.run::<bool>("HEXISTS tenant gateway:silent"), has_record);
    }
}

#[test]
fn a_key_lives_until_its_bucket_is_full() {
    let server = &mut Server::start();
    Gateway::new("a", BucketLimits { tokens_per_second: Some(0.001), ..LIMITS }).call(server, &[HOLD]);
    assert!((299_000..=300_000).contains(&server.redis.run::<u64>("TTL tenant")));
}

/// What one release stores must open in every later one, so this hash is never to be edited.
#[test]
fn a_hash_in_the_first_format_is_understood() {
    let server = &mut Server::start();
    let fields = [
        ("tokens", "-50.5"),
        ("refilled", "1799999998000000"),
        ("rate", "100"),
        ("burst", "1000"),
        ("gateway:00c0ffee00c0ffee", "7 300 3 1800000013000000"),
    ];
    () = server.connection.hset_multiple("tenant", &fields).unwrap();
    assert_eq!(Gateway::new("a", LIMITS).remaining(server), (149, 1));
}
