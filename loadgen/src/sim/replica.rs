//! One replica's state, and the generation that a request holds on it.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::mpsc::UnboundedReceiver;

use super::adapters::{Adapter, Adapters};
use super::completion::{Completion, Output};
use super::driver::Driver;
use super::error::ApiError;
use super::fields::Fields;
use super::kv_events::Publisher;
use super::pace::Pace;
use super::transfer::Leases;
use super::words::Vocabulary;
use super::{Settings, unix_time};
use crate::engine::{Leg, RequestId, Sickness, Stats};

pub(super) struct Replica {
    pub settings: Settings,
    pub vocabulary: Vocabulary,
    pub adapters: RefCell<Adapters>,
    /// What `/kv_event_sources` says of the publisher, if there is one.
    pub kv_source: Option<Value>,
    pub start_time: f64,
    pub leases: Leases,
    /// `None` at a fixed pace.
    pub driver: Option<Driver>,
    /// What an engine would report, when there is none.
    paced: RefCell<Stats>,
    /// The choices of all live [`Generation`]s.
    sequences: Cell<usize>,
    sickness: Cell<Option<Sickness>>,
    /// Decides which answers end early.
    pub rng: RefCell<fastrand::Rng>,
}

/// A request's sequences. Dropping it aborts those that have not finished.
pub(super) struct Generation {
    replica: Rc<Replica>,
    pub completion: Rc<Completion>,
    source: Source,
}

enum Source {
    /// The channel never holds more than the answer's tokens, and closes after the last.
    Engine {
        ids: Range<RequestId>,
        outputs: UnboundedReceiver<Output>,
    },
    Paced(Pace),
}

impl Replica {
    pub fn new(settings: Settings, vocabulary: Vocabulary, adapters: Adapters, kv_source: Option<Value>) -> Self {
        let replica = Self {
            sickness: Cell::new(None),
            rng: RefCell::new(fastrand::Rng::with_seed(settings.seed)),
            driver: settings.fixed_pace.is_none().then(|| Driver::new(settings.engine(), vocabulary.clone())),
            settings,
            vocabulary,
            adapters: RefCell::new(adapters),
            kv_source,
            start_time: unix_time(),
            leases: Leases::default(),
            paced: RefCell::default(),
            sequences: Cell::new(0),
        };
        replica.set_sickness(replica.settings.sick);
        replica
    }

    pub fn sickness(&self) -> Option<Sickness> {
        self.sickness.get()
    }

    pub fn set_sickness(&self, sickness: Option<Sickness>) {
        self.sickness.set(sickness);
        if let Some(driver) = &self.driver {
            driver.set_sickness(sickness);
        }
    }

    /// Says whether the prefill was still there.
    pub fn end_lease(&self, name: &str) -> bool {
        let Some(id) = self.leases.take(name) else { return false };
        if let Some(driver) = &self.driver {
            driver.end_lease(id);
        }
        true
    }

    /// Runs the engine, if there is one.
    pub async fn run(&self, publisher: Option<Publisher>) {
        if let Some(driver) = &self.driver {
            driver.run(publisher).await;
        }
    }

    pub fn stats(&self) -> Stats {
        let paced = || Stats { running: self.sequences.get(), ..*self.paced.borrow() };
        self.driver.as_ref().map_or_else(paced, Driver::stats)
    }

    /// The adapter that a request's `model` names, or `None` for the base model.
    pub fn resolve(&self, fields: &Fields<'_>) -> Result<Option<Arc<Adapter>>, ApiError> {
        let base = &self.settings.model;
        let Some(name) = fields.typed::<String>("model")?.filter(|name| !name.is_empty() && name != base) else {
            return Ok(None);
        };
        self.adapters.borrow().find(&name).map(Some).ok_or_else(|| {
            ApiError::not_found(format!("The model `{name}` does not exist. Valid aliases: {base}.")).at("model")
        })
    }

    pub fn generate(self: &Rc<Self>, completion: Completion) -> Result<Generation, ApiError> {
        let sequences = self.sequences.get() + completion.choices();
        if sequences > self.settings.max_queued {
            return Err(ApiError::busy());
        }
        self.sequences.set(sequences);
        let completion = Rc::new(completion);
        let source = match &self.driver {
            Some(driver) => {
                let (ids, outputs) = driver.submit(&completion);
                Source::Engine { ids, outputs }
            }
            None => {
                let slowed = |time: Duration| time.mul_f64(Sickness::slowness(self.sickness()));
                Source::Paced(Pace::new(
                    slowed(if completion.leg == Leg::Decode { Duration::ZERO } else { self.settings.ttft }),
                    slowed(self.settings.fixed_pace.unwrap_or_default()),
                ))
            }
        };
        Ok(Generation { replica: self.clone(), completion, source })
    }
}

impl Generation {
    pub fn first_id(&self) -> RequestId {
        if let Source::Engine { ids, .. } = &self.source { ids.start } else { 0 }
    }

    /// The next token of any choice, or `None` when all have ended.
    pub fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<Option<Output>> {
        let output = match &mut self.source {
            Source::Engine { outputs, .. } => return outputs.poll_recv(cx),
            Source::Paced(pace) => ready!(pace.poll_output(&self.completion, cx)),
        };
        if let Some(Output { choice, index, .. }) = output {
            let prompt = self.completion.prompt_of(choice);
            let mut stats = self.replica.paced.borrow_mut();
            stats.generation_tokens += 1;
            stats.prompt_tokens += if index == 0 { prompt.tokens as u64 } else { 0 };
            stats.finished += u64::from(index + 1 == prompt.output_tokens);
        }
        Poll::Ready(output)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.replica.sequences.update(|sequences| sequences - self.completion.choices());
        match &self.source {
            Source::Engine { ids, .. } => {
                if let Some(driver) = &self.replica.driver {
                    driver.abort(ids.clone());
                }
            }
            Source::Paced(pace) => self.replica.paced.borrow_mut().aborted += pace.unfinished(&self.completion) as u64,
        }
    }
}
