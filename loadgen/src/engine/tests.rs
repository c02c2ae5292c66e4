use std::collections::HashMap;

use super::*;

fn engine(blocks: usize, block_size: usize) -> Engine {
    Engine::new(Config { kv_tokens: blocks * block_size, block_size, ..Config::new(Profile::Linear) })
}

fn request(id: RequestId, prompt_tokens: usize, output_tokens: usize, block_contents: &[u64]) -> Request {
    Request { id, prompt_tokens, output_tokens, block_contents: block_contents.to_vec(), ..Request::default() }
}

fn step(engine: &mut Engine) -> Vec<Token> {
    engine.start_step(Duration::ZERO).expect("the engine has work");
    engine.finish_step().to_vec()
}

fn run(engine: &mut Engine) -> Vec<Token> {
    std::iter::from_fn(|| engine.start_step(Duration::ZERO).map(|_| engine.finish_step().to_vec())).flatten().collect()
}

fn cached_tokens(engine: &mut Engine, request: Request) -> usize {
    engine.submit(&request).unwrap();
    run(engine)[0].cached_tokens
}

fn owners(tokens: &[Token]) -> Vec<RequestId> {
    tokens.iter().map(|token| token.request).collect()
}

#[test]
fn only_full_blocks_hit_and_the_last_token_is_recomputed() {
    let mut engine = engine(100, 32);
    assert_eq!(cached_tokens(&mut engine, request(1, 70, 1, &[7, 8])), 0);
    assert_eq!(cached_tokens(&mut engine, request(2, 70, 1, &[7, 8])), 64);
    assert_eq!(cached_tokens(&mut engine, request(3, 64, 1, &[7, 8])), 32);
    assert_eq!(cached_tokens(&mut engine, request(4, 70, 1, &[8, 8])), 0);
    assert_eq!((engine.stats().prefix_queries, engine.stats().prefix_hits), (274, 96));
}

#[test]
fn generated_tokens_are_cached() {
    let mut engine = engine(100, 4);
    let contents = block_contents(&(0..20).collect::<Vec<_>>(), 4);
    cached_tokens(&mut engine, request(1, 3, 10, &contents));
    assert_eq!(cached_tokens(&mut engine, request(2, 20, 1, &contents)), 12);
}

#[test]
fn adapters_and_salts_have_caches_of_their_own() {
    let mut engine = engine(100, 4);
    let keys = [(None, None), (Some(0), None), (None, Some(0)), (Some(0), Some(0)), (Some(1), None)];
    for (id, (adapter, salt)) in (0..).zip(keys.iter().chain(&keys).copied()) {
        let expected = if id < keys.len() as u64 { 0 } else { 8 };
        assert_eq!(cached_tokens(&mut engine, Request { adapter, salt, ..request(id, 9, 1, &[1, 2]) }), expected);
    }
}

#[test]
fn eviction_takes_the_tail_of_the_oldest_prefix() {
    let mut engine = engine(8, 4);
    cached_tokens(&mut engine, request(1, 13, 1, &[1, 2, 3]));
    cached_tokens(&mut engine, request(2, 13, 1, &[4, 5, 6]));
    cached_tokens(&mut engine, request(3, 9, 1, &[7, 8]));
    assert_eq!(cached_tokens(&mut engine, request(4, 13, 1, &[4, 5, 6])), 12);
    assert_eq!(cached_tokens(&mut engine, request(5, 13, 1, &[1, 2, 3])), 8);
}

#[test]
fn a_long_prefill_is_chunked_and_slows_the_decoding_sequences() {
    let mut engine = engine(1000, 16);
    engine.submit(&request(1, 100, 10, &[])).unwrap();
    step(&mut engine);
    engine.submit(&request(2, 5000, 1, &[])).unwrap();
    let end = engine.start_step(Duration::from_secs(1));
    assert_eq!(end, Some(Duration::from_micros(1_000_000 + 11_000 + 80 * 2048 + 8)));
    assert_eq!(owners(engine.finish_step()), [1]);
    assert_eq!(owners(&step(&mut engine)), [1]);
    assert_eq!(owners(&step(&mut engine)), [1, 2]);
}

#[test]
fn gauges_and_aborts_wait_for_the_end_of_the_step() {
    let mut engine = engine(10, 4);
    engine.submit(&request(1, 8, 10, &[])).unwrap();
    engine.start_step(Duration::ZERO).unwrap();
    assert_eq!(*engine.stats(), Stats::default());
    assert_eq!(engine.start_step(Duration::ZERO), None);
    engine.finish_step();
    engine.start_step(Duration::ZERO).unwrap();
    engine.abort(1);
    assert_eq!((engine.stats().running, engine.stats().kv_usage), (1, 0.2));
    assert_eq!(engine.finish_step(), []);
    assert_eq!((engine.stats().running, engine.stats().kv_usage, engine.stats().aborted), (0, 0.0, 1));
}

#[test]
fn a_newcomer_that_does_not_fit_waits_and_holds_up_the_queue() {
    let mut engine = engine(10, 4);
    for (id, prompt_tokens) in [(1, 24), (2, 24), (3, 1)] {
        engine.submit(&request(id, prompt_tokens, 2, &[])).unwrap();
    }
    assert_eq!(owners(&run(&mut engine)), [1, 1, 2, 3, 2, 3]);
    assert_eq!(engine.stats().preemptions, 0);
}

#[test]
fn the_newest_sequence_is_preempted_and_resumes_where_it_stopped() {
    let mut engine = engine(4, 4);
    engine.submit(&request(1, 7, 5, &[])).unwrap();
    engine.submit(&request(2, 7, 5, &[])).unwrap();
    let tokens = run(&mut engine);
    assert_eq!(owners(&tokens), [1, 2, 1, 2, 1, 1, 1, 2, 2, 2]);
    assert_eq!((tokens[7].index, tokens[7].cached_tokens), (2, 0));
    assert_eq!((engine.stats().preemptions, engine.stats().prompt_tokens), (1, 14));
}

#[test]
fn a_request_without_an_adapter_slot_is_passed_over_and_then_pays_for_the_load() {
    let mut engine = Engine::new(Config { max_loras: 1, ..Config::new(Profile::Linear) });
    for (id, adapter) in [(1, Some(5)), (2, Some(6)), (3, Some(5)), (4, None)] {
        engine.submit(&Request { adapter, ..request(id, 100, 1, &[]) }).unwrap();
    }
    assert_eq!(owners(&step(&mut engine)), [1, 3, 4]);
    assert_eq!(engine.start_step(Duration::ZERO), Some(Duration::from_millis(11 + 8 + 50)));
    assert_eq!(engine.running_adapters().collect::<Vec<_>>(), [6]);
    engine.finish_step();
    engine.submit(&Request { adapter: Some(6), ..request(5, 100, 1, &[]) }).unwrap();
    assert_eq!(engine.start_step(Duration::ZERO), Some(Duration::from_millis(11 + 8)));
}

#[test]
fn impossible_requests_are_rejected() {
    let mut engine = engine(4, 4);
    assert_eq!(engine.submit(&request(1, 0, 1, &[])), Err(Rejected::Empty));
    assert_eq!(engine.submit(&request(2, 10, 7, &[])), Err(Rejected::TooLong { tokens: 17, kv_tokens: 16 }));
}

/// Random traffic on a small engine. After every step the blocks add up and the events describe the
/// cache, and in the end every request that was not aborted has had each of its tokens once.
#[test]
fn blocks_and_events_add_up_under_random_traffic() {
    let mut preemptions = 0;
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut engine = Engine::new(Config {
            kv_tokens: random.usize(64..160),
            block_size: random.usize(1..=8),
            max_step_tokens: random.usize(1..48),
            max_running: random.usize(1..12),
            max_loras: random.usize(1..3),
            kv_events: true,
            ..Config::new(Profile::Llama8b)
        });
        let mut expected: HashMap<RequestId, std::ops::Range<usize>> = HashMap::new();
        let mut mirror = Vec::new();
        for id in 0.. {
            if id < 150 && random.u8(..3) == 0 {
                let contents: Vec<_> = (0..random.usize(..12)).map(|_| random.u64(..5) / 4).collect();
                let request = request(id, random.usize(1..32), random.usize(1..24), &contents);
                expected.insert(id, 0..request.output_tokens);
                engine.submit(&Request { adapter: random.bool().then(|| random.u64(..3)), ..request }).unwrap();
            }
            if engine.start_step(Duration::ZERO).is_none() && id >= 150 {
                break;
            }
            if random.u8(..4) == 0 {
                let victim = random.u64(..=id);
                engine.abort(victim);
                expected.remove(&victim);
            }
            for token in engine.finish_step() {
                let left = expected.get_mut(&token.request).expect("an aborted request gets no token");
                assert_eq!((left.next(), token.last), (Some(token.index), left.start == left.end), "seed {seed}");
            }
            for event in engine.drain_kv_events() {
                match event {
                    KvEvent::Stored { hashes, .. } => mirror.extend(hashes),
                    KvEvent::Offloaded(_) | KvEvent::Dropped(_) => unreachable!("this engine has no host memory"),
                    KvEvent::Removed(hash) => {
                        mirror.swap_remove(mirror.iter().position(|&stored| stored == hash).expect("it was stored"));
                    }
                }
            }
            let mut cached = engine.audit();
            cached.sort_unstable();
            mirror.sort_unstable();
            assert_eq!(mirror, cached, "seed {seed}");
        }
        assert!(expected.values().all(|left| left.start == left.end), "seed {seed}");
        assert_eq!((engine.stats().kv_usage, engine.running_adapters().count()), (0.0, 0), "seed {seed}");
        preemptions += engine.stats().preemptions;
    }
    assert!(preemptions > 0, "the traffic never ran the engine out of memory");
}

#[test]
fn what_the_gpu_has_evicted_comes_back_from_host_memory_until_that_is_full_too() {
    let mut engine = Engine::new(Config { kv_tokens: 1_600, host_kv_tokens: 4_000, ..Config::new(Profile::H200) });
    let mut now = Duration::ZERO;
    let mut id = 0;
    let mut cached_tokens = |prompt: u64| {
        id += 1;
        let block_contents = vec![prompt; 80];
        engine
            .submit(&Request { id, prompt_tokens: 1_281, output_tokens: 1, block_contents, ..Request::default() })
            .unwrap();
        loop {
            now = engine.start_step(now).unwrap();
            if let [token] = engine.finish_step() {
                return token.cached_tokens;
            }
        }
    };
    assert_eq!([1, 2, 3, 1, 4, 5, 2].map(&mut cached_tokens), [0, 0, 0, 1_280, 0, 0, 0]);
}

/// vLLM 0.26 took these times to a first token on an idle H200.
#[test]
fn long_prefills_take_what_they_took_on_a_real_h200() {
    for (prompt_tokens, real_ms) in [(2_048, 57.0), (8_192, 225.0), (32_000, 1_245.0)] {
        let mut engine = Engine::new(Config::new(Profile::H200));
        engine.submit(&Request { id: 1, prompt_tokens, output_tokens: 1, ..Request::default() }).unwrap();
        let mut now = Duration::ZERO;
        while let Some(end) = engine.start_step(now) {
            now = end;
            engine.finish_step();
        }
        assert!((now.as_secs_f64() * 1e3 / real_ms - 1.0).abs() < 0.08, "{prompt_tokens}: {now:?}");
    }
}
