//! One engine as the gossip keeps it: what we last told of it, and what each other gateway did.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::bulletin::{EngineReport, SenderId};
use crate::Time;
use crate::adapters::{AdapterId, Slot};
use crate::background::BackgroundWeight;
use crate::candidate::Candidate;
use crate::engine::{Engine, Rotation};
use crate::ledger::Load;
use crate::prefix::PrefixMap;

/// Bounds what a report can claim to have sent since the one before.
const MAX_PREFILL_TOKENS: u64 = 1 << 24;
/// Keeps a sum of reports from overflowing.
const MAX_WEIGHT: u64 = 1 << 32;
/// Lateness is told in steps of this many milliseconds, so that not every tick is news.
const LATENESS_STEP_MS: u32 = 20;

/// Dropping this takes the other gateways' load off the engine.
pub(super) struct SharedEngine {
    engine: Arc<Engine>,
    pub prefixes: Arc<PrefixMap>,
    adapter_slots: Option<u32>,
    /// Whether another gateway has sent us its map.
    pub has_history: bool,
    told: Option<EngineReport>,
    /// Whether that report has been in only one bulletin.
    is_told_once: bool,
    heard: BTreeMap<SenderId, Heard>,
    /// The slots that we hold in the other gateways' names.
    held: Vec<(AdapterId, Slot)>,
}

struct Heard {
    report: EngineReport,
    at: Time,
}

impl SharedEngine {
    pub fn new(candidate: &Candidate) -> Self {
        Self {
            engine: Arc::clone(&candidate.engine),
            prefixes: Arc::clone(&candidate.prefixes),
            adapter_slots: candidate.adapter_slots,
            has_history: false,
            told: None,
            is_told_once: false,
            heard: BTreeMap::new(),
            held: Vec::new(),
        }
    }

    pub fn stands_for(&self, candidate: &Candidate) -> bool {
        self.engine.id == candidate.engine.id
            && Arc::ptr_eq(&self.prefixes, &candidate.prefixes)
            && self.adapter_slots == candidate.adapter_slots
    }

    /// `None` unless the bulletin `is_whole` or there is news. News is told twice, in case a bulletin is lost.
    pub fn report(&mut self, candidate: &Candidate, is_whole: bool, now: Time) -> Option<EngineReport> {
        let ledger = &self.engine.ledger;
        let load = ledger.load();
        let lateness_ms = (ledger.own_lateness(now) * 1e3) as u32;
        let report = EngineReport {
            key: candidate.key,
            load: load.into(),
            sent_prefill_tokens: ledger.sent_prefill_tokens(),
            background: ledger.own_background(),
            sent_background_tokens: ledger.sent_background_tokens(),
            limit: self.engine.weight_limits.by_queue.get(),
            lateness_ms: lateness_ms - lateness_ms % LATENESS_STEP_MS,
            rotation: candidate.rotation,
            adapters: if candidate.adapter_slots.is_some() && load.sequences > 0 {
                self.own_adapters()
            } else {
                Vec::new()
            },
            speed: None,
        };
        let is_news = self.told.as_ref() != Some(&report);
        let is_due = is_news || is_whole || self.is_told_once;
        self.is_told_once = is_news;
        if !is_due {
            return None;
        }
        self.told = Some(report.clone());
        let is_measured = is_whole && load.sequences > 0;
        Some(EngineReport { speed: is_measured.then_some(candidate.speed), ..report })
    }

    fn own_adapters(&self) -> Vec<(AdapterId, u16)> {
        let mut adapters = Vec::new();
        for (adapter, users) in self.engine.slots.in_use(self.adapter_slots) {
            let held = self.held.iter().find(|(held, _)| *held == adapter);
            let own_users = users.saturating_sub(held.map_or(0, |(_, slot)| slot.users));
            if own_users > 0 {
                adapters.push((adapter, own_users.try_into().unwrap_or(u16::MAX)));
            }
        }
        adapters
    }

    pub fn handle_report(&mut self, sender: SenderId, report: &EngineReport, now: Time) {
        let before = self.heard.insert(sender, Heard { report: report.clone(), at: now }).map(|heard| heard.report);
        self.publish();
        let pending = Load::from(report.load).prefill_tokens;
        match &before {
            Some(before) => {
                let sent =
                    report.sent_prefill_tokens.saturating_sub(before.sent_prefill_tokens).min(MAX_PREFILL_TOKENS);
                let done = (Load::from(before.load).prefill_tokens + sent).saturating_sub(pending);
                self.engine.ledger.note_others_prefill(sent, done, now);
                let background = report.sent_background_tokens.saturating_sub(before.sent_background_tokens);
                if background > 0 {
                    self.engine.ledger.note_background_prefill(background.min(MAX_PREFILL_TOKENS), now);
                }
            }
            None => self.engine.ledger.note_others_prefill(pending.min(MAX_PREFILL_TOKENS), 0, now),
        }
        // Each failed trial is an ejection too, and those of one gateway must not keep the engine from the rest.
        let was_in = before.is_none_or(|before| before.rotation == Rotation::In);
        if was_in && report.rotation == Rotation::Ejected {
            self.engine.hearsay.was_ejected.store(true, Relaxed);
        }
        if let Some(speed) = report.speed
            && speed.is_plausible()
        {
            self.engine.hearsay.speed.store(Some(Arc::new(speed)));
        }
    }

    /// Forgets the reports from before `oldest`.
    pub fn forget(&mut self, oldest: Time) {
        let reports = self.heard.len();
        self.heard.retain(|_, heard| heard.at >= oldest);
        if self.heard.len() < reports {
            self.publish();
        }
        if self.engine.ledger.others_load().sequences == 0 {
            self.engine.hearsay.speed.store(None);
        }
    }

    pub fn load_of(&self, sender: SenderId) -> Option<Load> {
        Some(self.heard.get(&sender)?.report.load.into())
    }

    fn publish(&mut self) {
        let mut load = Load::default();
        let mut background = BackgroundWeight::default();
        let mut lateness_ms = 0;
        let mut adapters = Vec::<(AdapterId, u32)>::new();
        for Heard { report, .. } in self.heard.values() {
            load = load + report.load.into();
            background.all += report.background.all.min(MAX_WEIGHT);
            background.fixed += report.background.fixed.min(MAX_WEIGHT);
            lateness_ms = lateness_ms.max(report.lateness_ms);
            for &(adapter, users) in &report.adapters {
                match adapters.iter_mut().find(|(known, _)| *known == adapter) {
                    Some((_, sum)) => *sum = sum.saturating_add(users.into()).min(u16::MAX.into()),
                    None => adapters.push((adapter, users.into())),
                }
            }
        }
        self.engine.ledger.set_others(load, lateness_ms.into());
        self.engine.ledger.set_others_background(background);
        self.pass_on_limit();
        self.hold_slots(adapters);
    }

    fn pass_on_limit(&self) {
        let limits = self.heard.values().filter_map(|heard| Some((heard.report.limit?, heard.at)));
        match limits.min_by_key(|(limit, _)| limit.weight) {
            Some((limit, heard_at)) => self.engine.weight_limits.by_others.set(limit, heard_at),
            None => self.engine.weight_limits.by_others.lift(),
        }
    }

    /// An adapter that stays in use keeps its slot throughout. One that finds none tries again with the next report.
    fn hold_slots(&mut self, mut adapters: Vec<(AdapterId, u32)>) {
        let slots = &self.engine.slots;
        for (adapter, slot) in std::mem::take(&mut self.held) {
            if let Some(index) = adapters.iter().position(|(wanted, _)| *wanted == adapter) {
                let (_, users) = adapters.swap_remove(index);
                if let Some(renewed) = slots.acquire(adapter, users, self.adapter_slots) {
                    self.held.push((adapter, renewed));
                }
            }
            slots.release(slot);
        }
        for (adapter, users) in adapters {
            if let Some(slot) = slots.acquire(adapter, users, self.adapter_slots) {
                self.held.push((adapter, slot));
            }
        }
    }
}

impl Drop for SharedEngine {
    fn drop(&mut self) {
        self.forget(Time::MAX);
    }
}
