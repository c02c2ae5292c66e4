//! Holds a request to its caller's limits, each as early as it can be judged.
//!
//! A limit refuses only a request that draws on it. Counting tokens takes a slot and nothing else.

use std::time::{Duration, Instant, SystemTime};

use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::route::{Form, Route};
use crate::io::runtime;
use crate::limits::allowance::{Allowance, Holdings};
use crate::limits::meter::{Pledge, Shortage};
use crate::limits::money::Money;
use crate::relay::Order;
use crate::table::Table;
use crate::table::pool::Model;
use crate::table::tenant::{Caller, Tenant};

/// Most of what requests reserve of a budget comes back, and the other gateways hear of it within half a second.
const MAX_BUDGET_WAIT: Duration = Duration::from_secs(3);
const BUDGET_INTERVAL: Duration = Duration::from_millis(50);

/// What can be judged before the body is read.
pub async fn check_head(caller: &Caller, table: &Table, route: &Route) -> Result<Holdings, ApiError> {
    caller.tenant.check_not_paused()?;
    let mut holdings = Holdings::default();
    for allowance in caller.allowances() {
        if allowance.is_spent() && every_model_costs_money(caller, table, route) {
            return Err(allowance.explain_shortage(Shortage::Spent));
        }
        allowance.check_slots()?;
        if route.form.is_some() {
            allowance.count_request(&mut holdings).await?;
        }
    }
    Ok(holdings)
}

/// A refusal from the head counts against the tenant's last pool, so a tenant that has had none is given one.
pub fn note_first_pool(tenant: &Tenant, table: &Table) {
    if tenant.state.last_pool.load().is_none()
        && let Some(model) = table.open_to(tenant).next()
    {
        tenant.state.note_pool(&model.pool.name);
    }
}

/// What can be judged once the model is known, before the prompt is tokenized.
pub fn check_model(caller: &Caller, model: &Model, route: &Route) -> Result<(), ApiError> {
    if let Some(spent) = caller.allowances().find(|allowance| allowance.is_spent())
        && costs_money(caller, model, route)
    {
        return Err(spent.explain_shortage(Shortage::Spent));
    }
    Ok(())
}

/// Takes the money, the tokens and the slots. Dropping the future leaks nothing.
pub async fn reserve(caller: &Caller, order: &Order, holdings: &mut Holdings) -> Result<(), ApiError> {
    let has_budget = caller.allowances().any(|allowance| allowance.budget.is_some());
    if has_budget && order.call.route.form.is_some() {
        holdings.pledges = Box::pin(await_pledges(caller, order)).await?;
    }
    let cost = order.cost();
    for allowance in caller.allowances() {
        allowance.reserve(cost, order.model.pool.weights.token_weight, holdings).await?;
    }
    Ok(())
}

fn every_model_costs_money(caller: &Caller, table: &Table, route: &Route) -> bool {
    table.open_to(&caller.tenant).all(|model| costs_money(caller, model, route))
}

fn costs_money(caller: &Caller, model: &Model, route: &Route) -> bool {
    let least = match route.form {
        None => return false,
        Some(Form::Audio) => Usage { audio_seconds: Some(1), ..Usage::default() },
        Some(_) => Usage { input_tokens: 1, output_tokens: route.generates().into(), ..Usage::default() },
    };
    model.price(caller, least, SystemTime::now()).is_some_and(|price| price > Money(0))
}

async fn await_pledges(caller: &Caller, order: &Order) -> Result<Vec<Pledge>, ApiError> {
    let Some(most) = order.model.price(caller, order.most(), SystemTime::now()) else {
        let pool = &order.model.pool.name;
        let message = format!("A budget applies to this key, and the operator has set no price for the pool `{pool}`.");
        return Err(ApiError::new(Code::PriceMissing, message));
    };
    if most == Money(0) {
        return Ok(Vec::new());
    }
    let deadline = Instant::now() + MAX_BUDGET_WAIT;
    loop {
        let (allowance, shortage) = match pledge(caller, most) {
            Ok(pledges) => return Ok(pledges),
            Err(refusal) => refusal,
        };
        let may_pass = matches!(shortage, Shortage::Reserved | Shortage::Unheard);
        if !may_pass || Instant::now() >= deadline {
            return Err(allowance.explain_shortage(shortage));
        }
        runtime::sleep(BUDGET_INTERVAL).await;
    }
}

/// Reserves `most` of every budget, or of none, and then says which one is short.
fn pledge(caller: &Caller, most: Money) -> Result<Vec<Pledge>, (&Allowance, Shortage)> {
    let mut pledges = Vec::new();
    for allowance in caller.allowances() {
        if let Some(budget) = allowance.budget {
            let pledge = allowance.meter.pledge(budget, most).map_err(|shortage| (allowance, shortage))?;
            pledges.push(pledge);
        }
    }
    Ok(pledges)
}
