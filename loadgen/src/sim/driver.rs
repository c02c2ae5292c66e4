//! Runs the engine model in real time, and hands its tokens to the requests that wait for them.

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use ahash::AHashMap;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::completion::{Completion, Output};
use super::kv_events::{self, Publisher};
use super::unix_time;
use super::words::{Vocabulary, fingerprint};
use crate::engine::{self, AdapterId, KvEvent, RequestId, Server, Sickness, Stats};

/// vLLM keeps every `lora_requests_info` series for ever. We keep the latest ones.
const ADAPTER_SETS_KEPT: usize = 64;

pub(super) struct Driver {
    state: RefCell<State>,
    vocabulary: Vocabulary,
    /// Zero on the engine's clock.
    epoch: Instant,
    submitted: Notify,
}

struct State {
    server: Server,
    sequences: AHashMap<RequestId, Sequence>,
    next_id: RequestId,
    /// The later of the last step's end and the last arrival. Steps start from here and not from
    /// when the timer fired, so that its lateness does not add up.
    clock: Duration,
    running_adapters: BTreeSet<AdapterId>,
    /// Each set of adapters that ran together, as a comma list, and when it last began to.
    adapter_sets: VecDeque<(String, f64)>,
}

struct Sequence {
    completion: Rc<Completion>,
    choice: usize,
    outputs: UnboundedSender<Output>,
}

impl Driver {
    pub fn new(config: engine::Config, vocabulary: Vocabulary) -> Self {
        let state = State {
            server: Server::new(config),
            sequences: AHashMap::new(),
            next_id: 0,
            clock: Duration::ZERO,
            running_adapters: BTreeSet::new(),
            adapter_sets: VecDeque::from([(String::new(), unix_time())]),
        };
        Self { state: RefCell::new(state), vocabulary, epoch: Instant::now(), submitted: Notify::new() }
    }

    pub fn stats(&self) -> Stats {
        *self.state.borrow().server.engine().stats()
    }

    pub fn set_sickness(&self, sickness: Option<Sickness>) {
        let state = &mut *self.state.borrow_mut();
        state.server.sickness = sickness;
        state.clock = state.clock.max(self.epoch.elapsed());
        self.submitted.notify_one();
    }

    pub fn adapter_sets(&self) -> VecDeque<(String, f64)> {
        self.state.borrow().adapter_sets.clone()
    }

    /// Queues one sequence for each choice.
    pub fn submit(&self, completion: &Rc<Completion>) -> (Range<RequestId>, UnboundedReceiver<Output>) {
        let state = &mut *self.state.borrow_mut();
        let (sender, receiver) = unbounded_channel();
        let now = self.epoch.elapsed();
        let ids = state.next_id..state.next_id + completion.choices() as u64;
        for (choice, id) in ids.clone().enumerate() {
            let prompt = completion.prompt_of(choice);
            let sequence = Sequence { completion: completion.clone(), choice, outputs: sender.clone() };
            let tokens = self.token_ids(&sequence, 0..prompt.tokens + prompt.output_tokens);
            let request = engine::Request {
                id,
                prompt_tokens: prompt.tokens,
                output_tokens: prompt.output_tokens,
                block_contents: engine::block_contents(&tokens, state.server.engine().config().block_size),
                adapter: completion.adapter.as_ref().map(|adapter| adapter.id),
                salt: completion.salt.as_deref().map(fingerprint),
                leg: completion.leg,
            };
            state.server.submit(request, now).expect("a request fits the context, and the context fits the cache");
            state.sequences.insert(id, sequence);
        }
        state.next_id = ids.end;
        state.clock = state.clock.max(now);
        self.submitted.notify_one();
        (ids, receiver)
    }

    pub fn abort(&self, ids: Range<RequestId>) {
        let state = &mut *self.state.borrow_mut();
        for id in ids {
            if state.sequences.remove(&id).is_some() {
                state.server.abort(id);
            }
        }
    }

    pub fn end_lease(&self, id: RequestId) {
        self.state.borrow_mut().server.end_lease(id);
    }

    pub async fn run(&self, mut publisher: Option<Publisher>) {
        loop {
            let Some((end, events)) = self.start_step() else {
                self.state.borrow_mut().note_adapters();
                self.await_work().await;
                continue;
            };
            sleep_until(self.epoch + end).await;
            self.state.borrow_mut().finish_step(end);
            if let Some(publisher) = &mut publisher
                && !events.is_empty()
            {
                publisher.publish(events).await;
            }
        }
    }

    async fn await_work(&self) {
        let Some(due) = self.state.borrow().server.next_arrival() else { return self.submitted.notified().await };
        if timeout_at(self.epoch + due, self.submitted.notified()).await.is_err() {
            let clock = &mut self.state.borrow_mut().clock;
            *clock = due.max(*clock);
        }
    }

    /// Events are encoded at once, while the sequences that they describe are sure to exist.
    fn start_step(&self) -> Option<(Duration, Vec<rmpv::Value>)> {
        let State { server, sequences, clock, .. } = &mut *self.state.borrow_mut();
        let end = server.start_step(*clock)?;
        let block_size = server.engine().config().block_size;
        let events = server.drain_kv_events().map(|event| match event {
            KvEvent::Removed(hash) => kv_events::removed(hash),
            KvEvent::Offloaded(hashes) => kv_events::of_host("BlockStored", &hashes),
            KvEvent::Dropped(hashes) => kv_events::of_host("BlockRemoved", &hashes),
            KvEvent::Stored { request, first_block, parent, hashes } => {
                let sequence = &sequences[&request];
                let tokens =
                    self.token_ids(sequence, first_block * block_size..(first_block + hashes.len()) * block_size);
                kv_events::stored(&sequence.completion, parent, &hashes, &tokens)
            }
        });
        Some((end, events.collect()))
    }

    /// The ids at these positions of a sequence's prompt followed by its answer.
    fn token_ids(&self, sequence: &Sequence, positions: Range<usize>) -> Vec<u32> {
        let prompt = &sequence.completion.prompt_of(sequence.choice).ids;
        let answer = |position| self.vocabulary.answer_id(sequence.choice, position - prompt.len());
        positions.map(|position| prompt.get(position).copied().unwrap_or_else(|| answer(position))).collect()
    }
}

impl State {
    fn finish_step(&mut self, end: Duration) {
        self.clock = self.clock.max(end);
        for token in self.server.finish_step() {
            let Sequence { choice, ref outputs, .. } = self.sequences[&token.request];
            let output = Output { choice, index: token.index, cached_tokens: token.cached_tokens };
            outputs.send(output).expect("a request that leaves aborts its sequences");
            if token.last {
                self.sequences.remove(&token.request);
            }
        }
        self.note_adapters();
    }

    fn note_adapters(&mut self) {
        let running: BTreeSet<_> = self.server.engine().running_adapters().collect();
        if running == self.running_adapters {
            return;
        }
        let adapters = self.sequences.values().filter_map(|sequence| sequence.completion.adapter.as_deref());
        let names: BTreeSet<_> =
            adapters.filter(|adapter| running.contains(&adapter.id)).map(|adapter| adapter.name.as_str()).collect();
        let list = Vec::from_iter(names).join(",");
        self.adapter_sets.retain(|(earlier, _)| *earlier != list);
        self.adapter_sets.truncate(ADAPTER_SETS_KEPT - 1);
        self.adapter_sets.push_front((list, unix_time()));
        self.running_adapters = running;
    }
}
