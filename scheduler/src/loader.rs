//! Which adapters to load on one engine and which to unload. The caller makes the HTTP calls.
//!
//! One call is in flight for each name, however many requests wait for it. vLLM knows an adapter by
//! name alone, so new weights are loaded only after the old ones are unloaded.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::Time;
use crate::adapters::{AdapterId, Residency, Source};
use crate::candidate::Candidate;

/// A configured adapter is unloaded once it has been without a slot for this long.
const IDLE: Duration = Duration::from_secs(600);

#[derive(Debug, PartialEq)]
pub enum Action<T> {
    /// Call the engine, then [`Loader::handle_done`]. "Already loaded" is success.
    Load(Source),
    /// Call the engine, then [`Loader::handle_done`]. "Not found" is success.
    Unload(Source),
    /// These requests may go on, or must try another engine.
    Resume { waiters: Vec<T>, is_loaded: bool },
}

/// `T` is whatever resumes a waiting request. Each holds a grant, so admission bounds their number.
pub struct Loader<T> {
    registered: BTreeMap<String, Registration>,
    calls: BTreeMap<String, Call<T>>,
    actions: VecDeque<Action<T>>,
}

struct Registration {
    source: Source,
    last_resident: Time,
}

struct Call<T> {
    purpose: Purpose,
    /// Each with the adapter that it wants.
    waiters: Vec<(Source, T)>,
}

enum Purpose {
    Load(Source),
    Unload,
}

impl<T> Default for Loader<T> {
    fn default() -> Self {
        Self { registered: BTreeMap::new(), calls: BTreeMap::new(), actions: VecDeque::new() }
    }
}

impl<T> Loader<T> {
    /// For [`Candidate::adapters`].
    pub fn registered(&self) -> Vec<AdapterId> {
        self.registered.values().map(|registration| registration.source.id()).collect()
    }

    /// The engine's own list of adapters, which other gateways change too.
    pub fn handle_listing(&mut self, listed: Vec<Source>, now: Time) {
        let earlier = std::mem::take(&mut self.registered);
        for source in listed {
            let last_resident = earlier.get(&source.name).map_or(now, |known| known.last_resident);
            self.registered.insert(source.name.clone(), Registration { source, last_resident });
        }
    }

    /// A request's grant said `must_load_adapter`, or the engine answered it with a 404.
    pub fn handle_need(&mut self, source: Source, waiter: T) {
        if !self.calls.contains_key(&source.name) {
            match self.registered.get(&source.name) {
                Some(known) if known.source != source => self.unload(known.source.clone()),
                _ => self.load(source.clone()),
            }
        }
        if let Some(call) = self.calls.get_mut(&source.name) {
            call.waiters.push((source, waiter));
        }
    }

    /// The call for `name` has ended.
    pub fn handle_done(&mut self, name: &str, succeeded: bool, now: Time) {
        let Some(Call { purpose, waiters }) = self.calls.remove(name) else { return };
        if !succeeded {
            let waiters = waiters.into_iter().map(|(_, waiter)| waiter).collect();
            self.resume(waiters, false);
            return;
        }
        let loaded = match purpose {
            Purpose::Load(source) => {
                self.registered.insert(name.to_owned(), Registration { source: source.clone(), last_resident: now });
                Some(source)
            }
            Purpose::Unload => {
                self.registered.remove(name);
                None
            }
        };
        let mut served = Vec::new();
        let mut unserved = Vec::new();
        for (wanted, waiter) in waiters {
            if loaded.as_ref() == Some(&wanted) {
                served.push(waiter);
            } else {
                unserved.push((wanted, waiter));
            }
        }
        self.resume(served, true);
        for (wanted, waiter) in unserved {
            self.handle_need(wanted, waiter);
        }
    }

    /// A scrape shows the adapter at work on some engine, perhaps for another gateway.
    pub fn handle_running(&mut self, name: &str, now: Time) {
        if let Some(registration) = self.registered.get_mut(name) {
            registration.last_resident = now;
        }
    }

    /// Unloads idle adapters; call it at each poll. Only configured ones, which can be loaded again.
    pub fn handle_tick(&mut self, engines: &[&Candidate], configured: &[Source], now: Time) {
        let mut idle = Vec::new();
        for (name, Registration { source, last_resident }) in &mut self.registered {
            let has_it_resident = |candidate: &&Candidate| {
                candidate.engine.slots.residency(source.id(), candidate.adapter_slots) == Residency::Resident
            };
            if engines.iter().any(has_it_resident) {
                *last_resident = now;
                continue;
            }
            let is_idle = now.saturating_sub(*last_resident) >= IDLE && !self.calls.contains_key(name);
            if is_idle && configured.iter().any(|known| known.name == *name) {
                // Should the call fail, the next one is as far off.
                *last_resident = now;
                idle.push(source.clone());
            }
        }
        for source in idle {
            self.unload(source);
        }
    }

    /// Call it until it returns `None` after each `handle_*`.
    pub fn poll_action(&mut self) -> Option<Action<T>> {
        self.actions.pop_front()
    }

    fn resume(&mut self, waiters: Vec<T>, is_loaded: bool) {
        if !waiters.is_empty() {
            self.actions.push_back(Action::Resume { waiters, is_loaded });
        }
    }

    fn load(&mut self, source: Source) {
        self.calls.insert(source.name.clone(), Call { purpose: Purpose::Load(source.clone()), waiters: Vec::new() });
        self.actions.push_back(Action::Load(source));
    }

    fn unload(&mut self, source: Source) {
        self.calls.insert(source.name.clone(), Call { purpose: Purpose::Unload, waiters: Vec::new() });
        self.actions.push_back(Action::Unload(source));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{fleet, ms};

    fn source(name: &str, path: &str) -> Source {
        Source { name: name.into(), path: path.into() }
    }

    fn actions(loader: &mut Loader<u32>) -> Vec<Action<u32>> {
        std::iter::from_fn(|| loader.poll_action()).collect()
    }

    #[test]
    fn many_requests_cause_one_load() {
        let mut loader = Loader::default();
        for waiter in 0..3 {
            loader.handle_need(source("a", "/1"), waiter);
        }
        assert_eq!(actions(&mut loader), [Action::Load(source("a", "/1"))]);
        loader.handle_done("a", true, ms(0));
        assert_eq!(actions(&mut loader), [Action::Resume { waiters: vec![0, 1, 2], is_loaded: true }]);
        assert_eq!(loader.registered(), [source("a", "/1").id()]);
    }

    #[test]
    fn a_changed_path_unloads_the_old_weights_first() {
        let mut loader = Loader::default();
        loader.handle_listing(vec![source("a", "/1")], ms(0));
        loader.handle_need(source("a", "/2"), 7);
        assert_eq!(actions(&mut loader), [Action::Unload(source("a", "/1"))]);
        loader.handle_done("a", true, ms(0));
        assert_eq!(actions(&mut loader), [Action::Load(source("a", "/2"))]);
        loader.handle_done("a", true, ms(0));
        assert_eq!(actions(&mut loader), [Action::Resume { waiters: vec![7], is_loaded: true }]);
    }

    #[test]
    fn old_weights_that_cannot_be_unloaded_are_not_served() {
        let mut loader = Loader::default();
        loader.handle_listing(vec![source("a", "/1")], ms(0));
        loader.handle_need(source("a", "/2"), 7);
        loader.handle_done("a", false, ms(0));
        assert_eq!(actions(&mut loader)[1..], [Action::Resume { waiters: vec![7], is_loaded: false }]);
    }

    #[test]
    fn only_a_configured_adapter_that_lost_its_slot_is_unloaded() {
        let candidate = fleet(1).remove(0);
        let mut loader = Loader::default();
        let listed = ["resident", "idle", "static"].map(|name| source(name, "/"));
        candidate.engine.slots.note_running(listed[0].id(), None);
        loader.handle_listing(listed.to_vec(), ms(0));
        loader.handle_tick(&[&candidate], &listed[..2], IDLE - ms(1));
        assert_eq!(actions(&mut loader), []);
        loader.handle_tick(&[&candidate], &listed[..2], IDLE);
        assert_eq!(actions(&mut loader), [Action::Unload(listed[1].clone())]);
    }
}
