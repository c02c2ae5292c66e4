//! A call bound to the pool that is to serve it, and the other pools that it may move to.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use scheduler::Time;
use scheduler::adapters::Source;
use scheduler::demand::Demand;
use scheduler::request::Request;
use scheduler::retry::Failures;

use super::output_limit::OutputLimit;
use crate::api::call::{Call, Change, Replacement};
use crate::api::error::ApiError;
use crate::api::event::Usage;
use crate::api::opening;
use crate::api::route::Form;
use crate::api::service_tier;
use crate::buffers::Share;
use crate::prompt::Fallback;
use crate::reporting::record::Lack;
use crate::table::Table;
use crate::table::alias::Spares;
use crate::table::pool::{Model, Pool};
use crate::table::tenant::{Caller, Tenant};
use crate::table::tier::NamedTier;

/// vLLM's longest default timeout for fetching media, which it does before its engine has the request.
const MEDIA_FETCH: Duration = Duration::from_secs(30);

pub struct Order {
    pub call: Call,
    pub tenant: Arc<Tenant>,
    pub tier: Option<Arc<NamedTier>>,
    /// The client's header lines for the replica.
    pub headers: Vec<u8>,
    /// As in [`Request::session`].
    pub session: Option<u64>,
    pub model: Arc<Model>,
    pub demand: Arc<Demand>,
    /// Why the prompt's size is only an estimate.
    pub fallback: Option<Fallback>,
    /// How many times the engine prefills each prompt. The engine counts each only once.
    pub prefills: u32,
    pub(super) output_limit: OutputLimit,
    /// The alias's output limit.
    pub(super) default_limit: Option<u32>,
    /// Each pool that the order would have gone to, if that had been up, until the pool has been told.
    passed_over: Vec<Arc<Pool>>,
    pub(super) failures: Failures,
    pub recording_seconds: Option<u32>,
    pub(super) spares: Spares,
    /// The pools that the order has left since its account last noted it, and why.
    pub(super) moves: Vec<(Arc<str>, Lack)>,
    pub(super) changes: Vec<Change>,
    pub(super) replacements: Vec<Replacement>,
    /// Counts the prompt's hashes.
    pub(super) share: Share,
}

impl Order {
    /// Finds the call's pool. The order has no size until it is [bound](Self::bind).
    pub fn new(mut call: Call, table: &Table, caller: &Caller, share: Share, now: Time) -> Result<Box<Self>, ApiError> {
        let tenant = Arc::clone(&caller.tenant);
        let mut model = Arc::clone(table.resolve(call.fields().string("model")?.as_deref(), &tenant)?);
        let mut spares = Spares::default();
        let alias = table.aliases.get(&*model.name);
        if let Some(alias) = alias {
            call = call.with_defaults(&alias.defaults, &share, &table.limits)?;
            let conversation = if alias.sides.len() > 1 { opening::hash(&call, tenant.id.0) } else { 0 };
            let (side, others) = alias.choose(conversation, &tenant).expect("the name was resolved");
            model = side;
            spares = others;
            spares.retain(|spare| suits(spare, &call, caller));
        }
        let is_unsuited = alias.is_some() && !suits(&model, &call, caller);
        let demand = Arc::new(Demand { prompts: Vec::new(), choices: 1, output_limit: None });
        let mut order = Box::new(Self {
            call,
            tenant,
            tier: caller.tier.clone(),
            headers: Vec::new(),
            session: None,
            model,
            demand,
            fallback: None,
            prefills: 1,
            output_limit: OutputLimit::default(),
            default_limit: alias.and_then(|alias| alias.defaults.output_limit),
            passed_over: Vec::new(),
            failures: Failures::default(),
            recording_seconds: None,
            spares,
            moves: Vec::new(),
            changes: Vec::new(),
            replacements: Vec::new(),
            share,
        });
        if is_unsuited {
            order.move_on(Lack::Down, now);
        } else if alias.is_some() && !order.model.pool.is_up(now) {
            let own = Arc::clone(&order.model.pool);
            if order.move_on(Lack::Down, now) {
                order.passed_over.push(own);
            }
        }
        Ok(order)
    }

    pub(super) fn can_move(&self, lack: Lack, now: Time) -> bool {
        self.spares.find(&self.model, lack, now).is_some()
    }

    /// Says whether there is another pool, to which the order must then be bound.
    pub(super) fn move_on(&mut self, lack: Lack, now: Time) -> bool {
        self.pass_over_spares(lack, now);
        let Some(next) = self.spares.find(&self.model, lack, now).cloned() else { return false };
        self.spares.remove(&next);
        let left = std::mem::replace(&mut self.model, next);
        self.moves.push((Arc::clone(&left.pool.name), lack));
        true
    }

    /// Notes the first pool that the order would move to, if that is down.
    pub(super) fn pass_over_spares(&mut self, lack: Lack, now: Time) {
        let first = self.spares.for_lack(&self.model, lack).next();
        if let Some(first) = first
            && !first.pool.is_up(now)
        {
            self.passed_over.push(Arc::clone(&first.pool));
        }
    }

    /// Counts the request in the demand of each pool that it passed over, so that one with no replica asks for some.
    pub(super) fn wake_passed_over(&mut self, request: &Request) {
        for pool in self.passed_over.drain(..) {
            pool.dispatch.scheduler.note_diversion(request);
        }
    }

    /// Whether a limit that we added was all that made the request too long, and has now been taken out.
    pub(super) fn withdraw_limit(&mut self) -> bool {
        // The Messages API requires a limit.
        if self.call.route.form == Some(Form::Messages) {
            return false;
        }
        self.output_limit.withdraw()
    }

    /// A request that only counts tokens needs none.
    pub(super) fn adapter(&self) -> Option<&Source> {
        match &self.model.adapter {
            Some(adapter) if self.call.route.form.is_some() => Some(&adapter.source),
            _ => None,
        }
    }

    pub fn is_flex(&self) -> bool {
        self.tier.as_ref().is_some_and(|tier| tier.is_flex())
    }

    /// Whether we must name the tier in the answer.
    pub(super) fn marks_tier(&self) -> bool {
        self.is_flex() && service_tier::needs_mark(&self.call)
    }

    /// What admission is asked.
    pub(super) fn request(&self, demand: Arc<Demand>, since: Time) -> Request {
        Request {
            tier: self.tier.as_ref().map(|tier| tier.rules).unwrap_or_default(),
            tenant: self.tenant.id,
            session: self.session,
            adapter: self.adapter().map(Source::id),
            is_streamed: self.call.is_streamed,
            hides_start: matches!(self.call.route.form, Some(Form::Responses | Form::Audio)) || self.call.has_grammar(),
            preparation: if self.fallback == Some(Fallback::Media) { MEDIA_FETCH } else { Duration::ZERO },
            // An engine may embed a long input in chunks.
            is_estimated: self.fallback.is_some() || !self.call.route.generates(),
            ..Request::new(demand, since)
        }
    }
}

/// Whether one of an alias's pools can serve such a call for this caller, whatever its size.
fn suits(model: &Model, call: &Call, caller: &Caller) -> bool {
    let Some(form) = call.route.form else { return true };
    let replicas = model.pool.dispatch.replicas.load();
    let is_of_kind = match (replicas.kind, form) {
        (None, _) | (Some("generate" | "transcribe"), Form::Audio) => true,
        (Some("transcribe"), _) | (_, Form::Audio) => false,
        (Some(kind), _) => (kind == "generate") == call.route.generates(),
    };
    let is_budgeted = caller.allowances().any(|allowance| allowance.budget.is_some());
    let lacks_price = is_budgeted && model.price(caller, Usage::default(), SystemTime::now()).is_none();
    let lacks_isolation = form == Form::Messages && replicas.ignores_messages_salt && !caller.tenant.shares_cache;
    is_of_kind && !lacks_price && !lacks_isolation
}
