//! Tells the log when a budget is nearly spent, and when it is spent.

use jiff::Timestamp;
use shard::limits::meter::{Meter, SpendingLimit};
use shard::limits::money::Money;

/// A budget is low with less than one part in this many left. The alert in `configs/alerts.yml` has the same.
const LOW_DIVISOR: u128 = 5;

/// What the log has been told. Another period or another budget is news again.
#[derive(Clone, Copy, PartialEq)]
pub struct BudgetWarning {
    budget: SpendingLimit,
    until: Timestamp,
    is_spent: bool,
}

/// `name` is the meter's, and `last` what was last said of it.
pub fn warn_if_low(name: &str, meter: &Meter, budget: SpendingLimit, last: &mut Option<BudgetWarning>) {
    let Some(period) = meter.period(budget.per) else { return };
    let left = meter.left_of(budget);
    if left.0.saturating_mul(LOW_DIVISOR) >= budget.amount.0 {
        return;
    }
    let warning = BudgetWarning { budget, until: period.to, is_spent: left == Money(0) };
    if last.replace(warning) == Some(warning) {
        return;
    }
    let message = if warning.is_spent { "a budget is spent" } else { "a budget is nearly spent" };
    tracing::warn!(of = name, budget = %budget.amount, %left, until = %period.to, "{message}");
}
