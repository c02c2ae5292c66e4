//! An engine as its clients meet it: behind an API process, which may delay requests where no gauge
//! shows them, and with whatever [`Surprise`] it has been given.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::{Batch, Config, Engine, KvEvent, Leg, Rejected, Request, RequestId, Sickness, Surprise, Token};
use crate::random::{exponential, log_normal, scramble};

/// The deviation of a delay's logarithm.
const DELAY_SPREAD: f64 = 0.25;
/// What every transfer of KV takes, whatever its size.
const TRANSFER_LATENCY: Duration = Duration::from_millis(5);
const SLOWDOWN_PERIOD: f64 = 240.0;
/// Requests that bypass the gateways have ids from here on.
const FIRST_BYPASS: RequestId = 1 << 63;
/// The mean time between two of them, in empty steps.
const BYPASS_STEPS: f64 = 90.0;

pub struct Server {
    engine: Engine,
    /// Requests in the API process, in order, with the time at which each reaches the engine.
    arriving: VecDeque<(Duration, Request)>,
    /// Likewise, those whose KV is on its way from another engine.
    fetching: VecDeque<(Duration, Request)>,
    /// In seconds. The profile's own delay comes on top.
    delay_per_stream: f64,
    /// The seconds of the first slowdown.
    slowdown: Option<Range<f64>>,
    next_bypass: Option<(Duration, RequestId)>,
    pub sickness: Option<Sickness>,
    rng: Rng,
}

impl Server {
    pub fn new(config: Config) -> Self {
        let mut rng = Rng::with_seed(scramble(config.seed));
        let has = |surprise| config.surprise == Some(surprise);
        let delay = 0.4 + 0.4 * rng.f64();
        let start = 20.0 + 160.0 * rng.f64();
        let length = 30.0 + 30.0 * rng.f64();
        Self {
            arriving: VecDeque::new(),
            fetching: VecDeque::new(),
            delay_per_stream: if has(Surprise::Delay) { delay * empty_step(&config) } else { 0.0 },
            slowdown: has(Surprise::Slowdown).then_some(start..start + length),
            next_bypass: has(Surprise::Bypass).then_some((Duration::ZERO, FIRST_BYPASS)),
            sickness: None,
            rng,
            engine: Engine::new(config),
        }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    pub fn submit(&mut self, request: Request, now: Duration) -> Result<(), Rejected> {
        self.engine.check(&request)?;
        let streams = self.engine.sequences() + self.arriving.len();
        let delay = self.engine.config().profile.api_delay(streams) + self.delay_per_stream * streams as f64;
        let due = now + Duration::from_secs_f64(delay * log_normal(&mut self.rng, DELAY_SPREAD));
        if request.leg == Leg::Decode {
            let tokens = request.prompt_tokens - self.engine.cached_tokens(&request);
            let start = self.fetching.back().map_or(due, |(end, _)| due.max(*end - TRANSFER_LATENCY));
            let length = Duration::from_secs_f64(tokens as f64 / self.engine.config().transfer_speed);
            self.fetching.push_back((start + length + TRANSFER_LATENCY, request));
        } else {
            self.arriving.push_back((due, request));
        }
        Ok(())
    }

    /// See [`Engine::end_lease`].
    pub fn end_lease(&mut self, request: RequestId) -> bool {
        self.engine.end_lease(request)
    }

    pub fn abort(&mut self, request: RequestId) {
        for queue in [&mut self.arriving, &mut self.fetching] {
            if let Some(index) = queue.iter().position(|(_, arriving)| arriving.id == request) {
                return drop(queue.remove(index));
            }
        }
        self.engine.abort(request);
    }

    /// As [`Engine::start_step`]. If that finds no work, call it again at [`Self::next_arrival`].
    pub fn start_step(&mut self, now: Duration) -> Option<Duration> {
        if self.sickness == Some(Sickness::Frozen) {
            return None;
        }
        while let Some(request) = self.arrival(now) {
            // Only a bypassing request can be too long, and nobody waits for it.
            let _ = self.engine.submit(&request);
        }
        let in_period = now.as_secs_f64() % SLOWDOWN_PERIOD;
        let slowdown = if self.slowdown.as_ref().is_some_and(|spell| spell.contains(&in_period)) { 2.0 } else { 1.0 };
        let length = self.engine.start_step(now)? - now;
        Some(now + length.mul_f64(slowdown * Sickness::slowness(self.sickness)))
    }

    /// When an idle engine gets work, unless more is submitted before then.
    pub fn next_arrival(&self) -> Option<Duration> {
        if self.sickness == Some(Sickness::Frozen) {
            return None;
        }
        let requests = [&self.arriving, &self.fetching].map(|queue| queue.front().map(|(due, _)| *due));
        let times =
            requests.into_iter().chain([self.next_bypass.map(|(due, _)| due), self.engine.next_lapse()]).flatten();
        times.min()
    }

    /// Ends the step in flight, and gives the tokens of the requests that were submitted.
    pub fn finish_step(&mut self) -> impl Iterator<Item = Token> {
        self.engine.finish_step().iter().copied().filter(|token| token.request < FIRST_BYPASS)
    }

    /// Leaves out the blocks of bypassing requests, which have no token ids.
    pub fn drain_kv_events(&mut self) -> impl Iterator<Item = KvEvent> {
        self.engine.drain_kv_events().filter(|event| !matches!(event, KvEvent::Stored { request: FIRST_BYPASS.., .. }))
    }

    fn arrival(&mut self, now: Duration) -> Option<Request> {
        let take = |queue: &mut VecDeque<(Duration, Request)>| queue.pop_front_if(|(due, _)| *due <= now);
        if let Some((_, request)) = take(&mut self.arriving).or_else(|| take(&mut self.fetching)) {
            return Some(request);
        }
        let (due, id) = self.next_bypass.filter(|(due, _)| *due <= now)?;
        let gap = BYPASS_STEPS * empty_step(self.engine.config()) * exponential(&mut self.rng);
        self.next_bypass = Some((due + Duration::from_secs_f64(gap), id + 1));
        let prompt_tokens = self.rng.usize(500..1_500);
        let output_tokens = self.rng.usize(100..500);
        Some(Request { id, prompt_tokens, output_tokens, ..Request::default() })
    }
}

fn empty_step(config: &Config) -> f64 {
    config.profile.step_time(Batch { tokens: 1, ..Batch::default() }).as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::super::Profile;
    use super::*;

    fn server(surprise: Surprise) -> Server {
        Server::new(Config { surprise: Some(surprise), seed: 3, ..Config::new(Profile::Linear) })
    }

    fn submit(server: &mut Server, id: RequestId, output_tokens: usize, now: Duration) {
        server.submit(Request { id, prompt_tokens: 10, output_tokens, ..Request::default() }, now).unwrap();
    }

    /// Each token that comes before `end`, with its time in seconds.
    fn run(server: &mut Server, mut now: Duration, end: Duration) -> Vec<(f64, Token)> {
        let mut tokens = Vec::new();
        while now < end {
            now = server.start_step(now).or(server.next_arrival()).unwrap_or(end);
            tokens.extend(server.finish_step().map(|token| (now.as_secs_f64(), token)));
        }
        tokens
    }

    #[test]
    fn a_delay_grows_with_the_streams_and_shows_in_no_gauge() {
        let mut server = server(Surprise::Delay);
        for id in 0..100 {
            submit(&mut server, id, 1_000, Duration::ZERO);
        }
        let first = run(&mut server, Duration::ZERO, Duration::from_millis(100));
        assert_eq!(first[0].1.request, 0);
        assert!(server.engine().stats().running < 30 && server.engine().stats().waiting == 0);
        let rest = run(&mut server, Duration::from_millis(120), Duration::from_secs(5));
        assert!(rest.iter().find(|(_, token)| token.request == 99).unwrap().0 > 0.4);
    }

    #[test]
    fn a_slowdown_halves_the_speed_for_a_while() {
        let mut server = server(Surprise::Slowdown);
        submit(&mut server, 0, 100_000, Duration::ZERO);
        let tokens = run(&mut server, Duration::ZERO, Duration::from_secs(240));
        let slow: f64 = tokens.windows(2).map(|pair| pair[1].0 - pair[0].0).filter(|gap| *gap > 0.02).sum();
        assert!((30.0..60.1).contains(&slow), "{slow}");
    }

    #[test]
    fn bypassing_requests_load_the_engine_and_reach_no_client() {
        let mut server = server(Surprise::Bypass);
        assert_eq!(run(&mut server, Duration::ZERO, Duration::from_secs(100)), []);
        assert!((70..130).contains(&server.engine().stats().finished));
    }

    #[test]
    fn a_frozen_server_goes_on_where_it_stopped() {
        let mut server = Server::new(Config::new(Profile::Linear));
        submit(&mut server, 0, 3, Duration::ZERO);
        server.sickness = Some(Sickness::Frozen);
        assert_eq!(run(&mut server, Duration::ZERO, Duration::from_secs(5)), []);
        server.sickness = None;
        assert_eq!(run(&mut server, Duration::from_secs(5), Duration::from_secs(6)).len(), 3);
    }
}
