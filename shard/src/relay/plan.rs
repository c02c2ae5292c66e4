//! All that it takes to make another attempt, and whether to make one.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::engine::EngineId;
use scheduler::patience::ClientId;
use scheduler::request::{Request, Splitting, TenantId};
use scheduler::retry::{Failures, Fault};
use scheduler::router::{self, Obstacle, Refusal};

use super::order::Order;
use super::resume::Resume;
use super::split;
use super::stop::{fault_of, lack_of};
use crate::api::error::{ApiError, Code};
use crate::reporting::record::Lack;
use crate::table::pool::Pool;

/// How long a request with no TTFT target waits for its own pool, if it has another.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

/// Where a request goes after an attempt.
#[derive(Clone, Copy, PartialEq)]
pub enum Next {
    SamePool,
    OtherPool,
    Nowhere,
}

pub struct Plan {
    pub order: Box<Order>,
    pub request: Request,
    /// Why the last attempt failed.
    pub last_error: Option<ApiError>,
    /// Present from the first output on.
    pub resume: Option<Resume>,
}

impl Plan {
    /// The wait for a first token began `since` the request came, not when we had read it.
    pub fn new(mut order: Box<Order>, client: ClientId, since: Time) -> Box<Self> {
        let mut request = order.request(Arc::clone(&order.demand), since);
        request.awaits_engine = request.tier.max_queue.is_some() && !order.can_move(Lack::Down, since);
        if request.is_background() {
            request.can_always_stop = !request.is_streamed || Resume::if_sound(&order).is_some();
        }
        order.wake_passed_over(&request);
        let pool = &order.model.pool;
        pool.dispatch.scheduler.fit_to_client(&mut request, client, since);
        // A request that has failed earns no credit by moving.
        if order.failures == Failures::default() {
            pool.dispatch.retry_credit.note_request(request.tenant, pool.retry_policy);
        }
        if pool.dispatch.replicas.load().has_prefillers && split::is_safe(&order) {
            request.splitting = Splitting::WhereItPays;
        }
        Box::new(Self { order, request, last_error: None, resume: None })
    }

    /// What the queue is asked. With another pool to go to, the request keeps half its TTFT for that one.
    /// Background work is meant to wait, and a fallback may cost more.
    pub fn ticket(&self, now: Time) -> Box<Request> {
        let mut request = Box::new(self.request.clone());
        if self.resume.is_none() && !request.is_background() && self.order.can_move(Lack::Full, now) {
            let brief = self.brief_wait();
            request.tier.max_queue = Some(request.tier.max_queue.map_or(brief, |own| own.min(brief)));
        }
        request
    }

    fn brief_wait(&self) -> Duration {
        match self.request.tier.ttft {
            Some(own_target) if self.request.patience.is_none() => own_target / 2,
            _ => BRIEF_WAIT,
        }
    }

    /// The request has got a replica. If it would by now have moved to a pool that is down, that pool hears of it.
    pub fn note_wait(&mut self, waited: Duration, now: Time) {
        if waited > self.brief_wait() {
            self.order.pass_over_spares(Lack::Full, now);
            self.order.wake_passed_over(&self.request);
        }
    }

    /// Says whether the order has moved to another pool, to which it must then be bound.
    pub fn move_on(&mut self, lack: Lack, now: Time) -> bool {
        let has_moved = self.order.move_on(lack, now);
        self.order.wake_passed_over(&self.request);
        has_moved
    }

    /// Where to go after an attempt that gave the client nothing. Failures count across all of an alias's pools.
    pub fn retry(&mut self, error: &ApiError, failed: EngineId, patience: Duration, now: Time) -> Next {
        let fault = fault_of(error);
        self.request.retry(failed, patience, now);
        let Order { model, failures, tenant, .. } = &mut *self.order;
        let may_retry = failures.may_retry(fault, || spend_retry(&model.pool, tenant.id, now));
        // Two replicas that die under a request are more likely a dying pool than its doing.
        let has_outlived_pool = error.code == Code::ReplicaFailed && failures.has_just_broken_out();
        let is_last_attempt = !failures.has_attempts_left();
        if !may_retry {
            return if has_outlived_pool { Next::OtherPool } else { Next::Nowhere };
        }
        let can_move = self.resume.is_none() && lack_of(error).is_some_and(|lack| self.order.can_move(lack, now));
        if can_move && (is_last_attempt || !self.has_sound_engine(now)) { Next::OtherPool } else { Next::SamePool }
    }

    /// Where to go from an engine that has lost the request or has stalled, if waiting there is not the best that is left.
    pub fn escape(&mut self, own: EngineId, is_lost: bool, patience: Duration, now: Time) -> Next {
        let can_move = self.resume.is_none() && self.order.can_move(Lack::Down, now);
        let has_other_engine = self.has_other_engine(own, now);
        let has_attempts_left = self.order.failures.has_attempts_left();
        // A second loss is more likely the pool's fault than chance.
        let is_first_failure = self.order.failures == Failures::default();
        let trusts_pool = has_other_engine && is_first_failure;
        let next = if can_move && !trusts_pool {
            Next::OtherPool
        } else if has_attempts_left && has_other_engine {
            self.request.retry(own, patience, now);
            Next::SamePool
        } else if has_attempts_left && is_lost {
            self.request.start_again(patience, now);
            Next::SamePool
        } else {
            return Next::Nowhere;
        };
        self.request.note_loss(!has_other_engine);
        // This only counts the loss, which needs no retry credit.
        self.order.failures.may_retry(Fault::Lost, || true);
        next
    }

    fn has_sound_engine(&self, now: Time) -> bool {
        let dispatch = &self.order.model.pool.dispatch;
        router::has_sound_engine(&dispatch.scheduler, &dispatch.replicas.load().candidates, &self.request, now)
    }

    pub fn has_other_engine(&self, own: EngineId, now: Time) -> bool {
        let dispatch = &self.order.model.pool.dispatch;
        router::has_other_engine(&dispatch.scheduler, &dispatch.replicas.load().candidates, &self.request, own, now)
    }

    /// Whether to go on elsewhere with a stream that broke after `sent_tokens`.
    pub fn resume(&mut self, sent_tokens: u64, broken: EngineId, patience: Duration, now: Time) -> bool {
        let can_go_on = self.resume.as_ref().is_some_and(Resume::can_go_on);
        if !can_go_on || !spend_retry(&self.order.model.pool, self.request.tenant, now) {
            return false;
        }
        self.ask_for_rest(sent_tokens, now);
        self.order.failures = Failures::default();
        self.request.retry(broken, patience, now);
        true
    }

    /// Makes the request one for what follows the `sent_tokens` of a stream that can go on.
    pub fn ask_for_rest(&mut self, sent_tokens: u64, now: Time) {
        let Some(resume) = &mut self.resume else { return };
        let Some(demand) = resume.go_on(&self.order, sent_tokens as u32) else { return };
        let Request { stops, can_always_stop, .. } = self.request;
        self.request = Request { stops, can_always_stop, ..self.order.request(Arc::new(demand), now) };
    }

    /// With nowhere else to go, a replica's own error says more than our refusal would.
    pub fn explain(&mut self, refusal: Refusal) -> ApiError {
        if let Some(error) = self.last_error.take() {
            return error;
        }
        let model = &self.order.model.name;
        match refusal {
            Refusal::Overloaded { retry_after, obstacle } => {
                ApiError::new(Code::Overloaded, format!("No replica of `{model}` can start this request in time."))
                    .with_check(obstacle.map_or("queue", Obstacle::name))
                    .with_retry_after(retry_after)
            }
            Refusal::NoHealthyReplica => {
                ApiError::new(Code::NoHealthyReplica, format!("No replica of `{model}` is healthy."))
                    .with_retry_after(Duration::from_secs(1))
            }
            Refusal::NeverFits { prompt_tokens, kv_tokens } => ApiError::new(
                Code::PromptTooLarge,
                format!(
                    "The prompt has {prompt_tokens} tokens, and no replica's KV cache holds more than {kv_tokens}."
                ),
            ),
        }
    }
}

fn spend_retry(pool: &Pool, tenant: TenantId, now: Time) -> bool {
    pool.dispatch.retry_credit.spend(tenant, pool.retry_policy, now)
}
