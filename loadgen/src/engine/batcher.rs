//! What runs in each step, after vLLM's `v1/core/sched/scheduler.py`: first the running sequences,
//! oldest first, then waiting ones while the step's token budget and the memory last.

use std::collections::VecDeque;
use std::time::Duration;

use super::adapters::AdapterSlots;
use super::memory::{Memory, Sequence};
use super::{AdapterId, Batch, Config, KvEvent, Leg, Rejected, Request, RequestId, Stats, Token};

/// Assumed: 26 GB/s, at the 128 KiB that a token of an 8B model takes. Other sequences go on meanwhile.
const HOST_LOAD_PER_TOKEN: Duration = Duration::from_micros(5);

/// One simulated engine. Its queue is unbounded, as vLLM's is: the caller limits what it submits.
pub struct Engine {
    config: Config,
    memory: Memory,
    adapters: AdapterSlots,
    /// In the order of admission.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// Finished prefills, with the time at which each lapses, soonest first.
    leases: VecDeque<(Duration, Sequence)>,
    /// Nobody waiting can start before a sequence comes or goes, so steps need not search the queue.
    stalled: bool,
    /// The end of the step in flight.
    stepping: Option<Duration>,
    /// To be applied when the step in flight ends.
    aborts: Vec<RequestId>,
    output: Vec<Token>,
    counting: Stats,
    published: Stats,
}

impl Engine {
    /// # Panics
    /// If a count in `config` is zero.
    pub fn new(config: Config) -> Self {
        let counts =
            [config.kv_tokens, config.block_size, config.max_step_tokens, config.max_running, config.max_loras];
        assert!(!counts.contains(&0), "an engine's limits must be at least 1: {config:?}");
        Self {
            memory: Memory::new(&config),
            adapters: AdapterSlots::new(config.max_loras),
            config,
            running: Vec::new(),
            waiting: VecDeque::new(),
            stalled: false,
            leases: VecDeque::new(),
            stepping: None,
            aborts: Vec::new(),
            output: Vec::new(),
            counting: Stats::default(),
            published: Stats::default(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn stats(&self) -> &Stats {
        &self.published
    }

    /// The adapters of the running sequences.
    pub fn running_adapters(&self) -> impl Iterator<Item = AdapterId> {
        self.adapters.in_use()
    }

    /// The cache's changes since the last call. They happen when a step starts, and vLLM publishes
    /// them when it ends.
    pub fn drain_kv_events(&mut self) -> impl Iterator<Item = KvEvent> {
        self.memory.events.iter_mut().flat_map(|events| events.drain(..))
    }

    /// Running and waiting, as of now.
    pub(super) fn sequences(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    /// Queues a request for the next step that has room.
    pub fn submit(&mut self, request: &Request) -> Result<(), Rejected> {
        self.check(request)?;
        self.waiting.push_back(self.memory.sequence(request));
        self.stalled = false;
        Ok(())
    }

    pub(super) fn check(&self, request: &Request) -> Result<(), Rejected> {
        if request.prompt_tokens == 0 || request.output_tokens == 0 {
            return Err(Rejected::Empty);
        }
        let tokens = request.prompt_tokens.saturating_add(request.output_tokens);
        let kv_tokens = self.memory.capacity_tokens();
        if tokens > kv_tokens {
            return Err(Rejected::TooLong { tokens, kv_tokens });
        }
        Ok(())
    }

    /// Drops a request, if it is still here. It gets no more tokens, but keeps its memory until the
    /// step in flight ends. Between steps, an abort counts as an empty step and moves the gauges.
    pub fn abort(&mut self, request: RequestId) {
        self.aborts.push(request);
        if self.stepping.is_none() {
            self.apply_aborts();
            self.publish();
        }
    }

    /// Frees a prefill's blocks, and says whether they were still there.
    pub fn end_lease(&mut self, request: RequestId) -> bool {
        let index = self.leases.iter().position(|(_, sequence)| sequence.id == request);
        let Some((_, mut sequence)) = index.and_then(|index| self.leases.remove(index)) else { return false };
        self.memory.release(&mut sequence);
        if let Some(adapter) = sequence.adapter {
            self.adapters.release(adapter);
        }
        self.stalled = false;
        self.publish();
        true
    }

    pub(super) fn next_lapse(&self) -> Option<Duration> {
        self.leases.front().map(|(until, _)| *until)
    }

    pub(super) fn cached_tokens(&self, request: &Request) -> usize {
        self.memory.cached_tokens(request)
    }

    /// Starts a step and returns the time at which to call [`Self::finish_step`]. Does nothing and
    /// returns `None` if there is no work, or if a step is already in flight.
    pub fn start_step(&mut self, now: Duration) -> Option<Duration> {
        while let Some(&(_, Sequence { id, .. })) = self.leases.front().filter(|(until, _)| *until <= now) {
            self.counting.lapsed_leases += 1;
            self.end_lease(id);
        }
        if self.stepping.is_some() || (self.running.is_empty() && self.waiting.is_empty()) {
            return None;
        }
        let Stats { preemptions, adapter_loads, .. } = self.counting;
        let mut batch = self.schedule_running(now);
        if self.counting.preemptions == preemptions && !self.stalled {
            self.schedule_waiting(&mut batch, now);
        }
        let loading = self.config.adapter_load_time * (self.counting.adapter_loads - adapter_loads) as u32;
        let length = self.config.profile.step_time(batch) + loading;
        self.counting.busy += length;
        self.stepping = Some(now + length);
        self.stepping
    }

    /// Ends the step in flight, if any, and returns its tokens.
    pub fn finish_step(&mut self) -> &[Token] {
        self.output.clear();
        let Some(now) = self.stepping.take() else { return &self.output };
        self.apply_aborts();
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.computed_tokens == sequence.tokens {
                if sequence.tokens == sequence.prompt_tokens {
                    self.counting.prompt_tokens += sequence.prompt_tokens as u64;
                }
                self.output.push(sequence.sample());
            }
            if sequence.tokens == sequence.final_tokens {
                match sequence.leg {
                    Leg::Prefill => self.leases.push_back((now + self.config.lease, self.running.remove(index))),
                    _ => drop(self.stop(index)),
                }
                self.counting.finished += 1;
            } else {
                index += 1;
            }
        }
        self.counting.generation_tokens += self.output.len() as u64;
        self.publish();
        &self.output
    }

    fn schedule_running(&mut self, now: Duration) -> Batch {
        let mut batch = Batch::default();
        let mut index = 0;
        while batch.tokens < self.config.max_step_tokens
            && let Some(sequence) = self.running.get_mut(index)
        {
            if sequence.loaded_at > now || schedule(sequence, &mut self.memory, &mut batch, self.config.max_step_tokens)
            {
                index += 1;
            } else {
                // Out of memory: the newest sequence, which may be this one, starts over later.
                let victim = self.stop(self.running.len() - 1);
                self.waiting.push_front(victim);
                self.counting.preemptions += 1;
            }
        }
        batch
    }

    fn schedule_waiting(&mut self, batch: &mut Batch, now: Duration) {
        let mut index = 0;
        while batch.tokens < self.config.max_step_tokens && self.running.len() < self.config.max_running {
            // A sequence that lacks an adapter slot is passed over. One that lacks memory is not.
            let has_slot = |sequence: &Sequence| sequence.adapter.is_none_or(|id| self.adapters.has_room_for(id));
            index += self.waiting.range(index..).take_while(|sequence| !has_slot(sequence)).count();
            if !self.waiting.get_mut(index).is_some_and(|sequence| self.memory.admit(sequence)) {
                self.stalled = true;
                return;
            }
            let mut sequence = self.waiting.remove(index).expect("it was just admitted");
            let loaded_tokens = self.memory.load(&mut sequence);
            if sequence.cached_tokens.is_none() {
                sequence.cached_tokens = Some(sequence.computed_tokens);
                self.counting.prefix_queries += sequence.prompt_tokens as u64;
                self.counting.prefix_hits += sequence.computed_tokens as u64;
                if sequence.leg == Leg::Decode {
                    let fetched = sequence.tokens - 1 - sequence.computed_tokens;
                    assert!(self.memory.extend(&mut sequence, fetched), "admission checks for room");
                    self.counting.fetched_tokens += fetched as u64;
                    // As in vLLM 0.26, which a gateway must not bill by.
                    sequence.cached_tokens = Some(sequence.computed_tokens);
                }
            }
            match sequence.adapter.map(|adapter| self.adapters.acquire(adapter)) {
                Some(true) => self.counting.adapter_hits += 1,
                Some(false) => self.counting.adapter_loads += 1,
                None => {}
            }
            if loaded_tokens > 0 {
                sequence.loaded_at = now + HOST_LOAD_PER_TOKEN * loaded_tokens as u32;
            } else {
                let fits = schedule(&mut sequence, &mut self.memory, batch, self.config.max_step_tokens);
                assert!(fits, "admission checks for room");
            }
            self.running.push(sequence);
        }
    }

    /// Takes a sequence out of the batch and frees what it holds.
    fn stop(&mut self, index: usize) -> Sequence {
        let mut sequence = self.running.remove(index);
        self.memory.release(&mut sequence);
        if let Some(adapter) = sequence.adapter {
            self.adapters.release(adapter);
        }
        self.stalled = false;
        sequence
    }

    fn apply_aborts(&mut self) {
        while let Some(id) = self.aborts.pop() {
            if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
                self.stop(index);
            } else if let Some(index) = self.waiting.iter().position(|sequence| sequence.id == id) {
                self.waiting.remove(index);
                self.stalled = false;
            } else {
                continue;
            }
            self.counting.aborted += 1;
        }
    }

    fn publish(&mut self) {
        let pool = &self.memory.pool;
        let kv_usage = (pool.capacity() - pool.free()) as f64 / pool.capacity().max(1) as f64;
        self.published = Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            leases: self.leases.len(),
            kv_usage,
            ..self.counting
        };
    }

    /// Checks the block accounting, and returns every cached hash.
    #[cfg(test)]
    pub(super) fn audit(&self) -> Vec<super::BlockHash> {
        assert!(self.waiting.iter().all(|sequence| sequence.blocks.is_empty()));
        for sequence in &self.running {
            assert_eq!(sequence.blocks.len(), sequence.computed_tokens.div_ceil(self.config.block_size));
        }
        self.memory.pool.audit(self.running.iter().flat_map(|sequence| sequence.blocks.iter().copied()))
    }
}

/// Adds as much of a sequence to the batch as the budget allows. False if memory is short.
#[inline]
fn schedule(sequence: &mut Sequence, memory: &mut Memory, batch: &mut Batch, max_step_tokens: usize) -> bool {
    let context = sequence.computed_tokens;
    let tokens = (sequence.tokens - context).min(max_step_tokens - batch.tokens);
    if !memory.extend(sequence, tokens) {
        return false;
    }
    batch.tokens += tokens;
    if tokens == 1 {
        batch.decode_context += context;
    } else {
        batch.prefill_pairs += tokens * context + tokens * (tokens + 1) / 2;
    }
    true
}
