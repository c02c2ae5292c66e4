// The tenants: what each has spent, what it may use, and what it has been refused.

import { el, meter, table, titled } from "./dom.js";
import { amount, count, percent, plural, rate } from "./format.js";

/** More rows would slow each redraw. The rest are found by the search. */
const MAX_ROWS = 100;
const PERIODS = { day: "today", month: "this month" };

/**
 * @param {Status} status
 * @param {string} search Part of a name or of a tier, in any case.
 */
export function tenants(status, search) {
  const all = Object.entries(status.tenants).map(([name, tenant]) => ({ name, ...tenant }));
  const wanted = search.trim().toLowerCase();
  const matching = all.filter(({ name, tier }) => [name, tier].some((text) => text?.toLowerCase().includes(wanted)));
  // A whole name comes first, or a short one could be lost among the longer ones that hold it.
  const isNamed = (/** @type {{name: string}} */ { name }) => Number(name.toLowerCase() === wanted);
  matching.sort((a, b) => isNamed(b) - isNamed(a) || byUrgency(a, b));
  const rows = matching.slice(0, MAX_ROWS);
  const part = rows.length < all.length ? `${count(rows.length)} of ` : "";
  const caption = `${part}${plural(all.length, "tenant")}: the refused first, then the busiest`;
  if (rows.length === 0) return { caption, list: [el("p.faint", "No tenant matches.")] };
  const list = table(rows, [
    ["Tenant", ({ name }) => name, "text"],
    ["Refused", refusals, "text"],
    ["Failed", ({ recent: { requests } }) => el(requests.failed > 0 ? "span.trouble" : "span", count(requests.failed))],
    ["Spent", spent, "text"],
    ["Limits", limits, "text"],
    ["Of quota", ofQuota],
    ["In flight", ({ in_flight, max_in_flight: most }) => count(in_flight) + (most ? ` of ${count(most)}` : "")],
    ["Tokens/s", ({ recent }) => rate(recent.tokens_per_second)],
    ["Tier", ({ tier }) => tier ?? "–", "text"],
  ]);
  return { caption, list: [list] };
}

/**
 * @param {Tenant} a
 * @param {Tenant} b
 */
function byUrgency(a, b) {
  return (
    unserved(b) - unserved(a) ||
    Number(isSpent(b)) - Number(isSpent(a)) ||
    b.recent.tokens_per_second - a.recent.tokens_per_second ||
    Number(b.spend.amount) - Number(a.spend.amount)
  );
}

/**
 * A request whose key was refused is not among the tenant's requests.
 * @param {Tenant} tenant
 */
function unserved({ recent: { requests, other_refusals } }) {
  const ofKeys = other_refusals.filter(({ key_id }) => key_id !== null);
  return ofKeys.reduce((sum, refusal) => sum + refusal.count, requests.rejected + requests.failed);
}

/** @param {Tenant} tenant */
function isSpent({ budget }) {
  return budget !== null && Number(budget.left) === 0;
}

/** @param {Tenant} tenant */
function refusals({ recent }) {
  const ofLimits = Object.entries(recent.refusals).map(([cause, count]) => ({ cause, key_id: null, count }));
  const kinds = [...ofLimits, ...recent.other_refusals].sort((a, b) => b.count - a.count);
  if (kinds.length === 0) return count(recent.requests.rejected);
  const parts = kinds.map((kind) => `${count(kind.count)} by ${kind.cause}${kind.key_id ? ` ${kind.key_id}` : ""}`);
  return el("span.trouble", parts.join(", "));
}

/** @param {Tenant} tenant */
function spent(tenant) {
  const { spend, budget } = tenant;
  const period = spend.per ? PERIODS[spend.per] : "since start-up";
  const text = `${amount(spend.amount)}${budget ? ` of ${budget.amount}` : ""} ${period}`;
  return titled(isSpent(tenant) ? el("span.trouble", `${text}, used up`) : el("span", text), spend.amount);
}

/** @param {Tenant} tenant */
function limits({ tokens_per_second, burst_tokens, requests_per_minute }) {
  const parts = [
    tokens_per_second !== null && `${tokens_per_second.toLocaleString("en")} tokens/s`,
    burst_tokens !== null && `burst ${count(burst_tokens)}`,
    requests_per_minute !== null && `${count(requests_per_minute)} requests/min`,
  ];
  return parts.filter(Boolean).join(", ") || "–";
}

/**
 * A quota counts tokens at their pool's weight.
 * @param {Tenant} tenant
 */
function ofQuota({ recent, tokens_per_second: quota }) {
  if (quota === null) return "–";
  return meter(percent(recent.charged_tokens_per_second / quota), recent.charged_tokens_per_second / quota);
}
