// What belongs to no one pool: the gateway's tenants, its cores, and the other gateways.

import { el, meter, table } from "./dom.js";
import { count, millis, money, percent, plural, rate } from "./format.js";

const MAX_TENANTS = 100;

/** @param {Status} status */
export function tenants(status) {
  const all = Object.entries(status.tenants).map(([name, tenant]) => ({ name, ...tenant }));
  const unserved = (/** @type {Tenant} */ { recent }) => recent.requests.rejected + recent.requests.failed;
  all.sort((a, b) => unserved(b) - unserved(a) || b.recent.tokens_per_second - a.recent.tokens_per_second);
  const cut = all.length > MAX_TENANTS ? `${MAX_TENANTS} of ${count(all.length)}, ` : "";
  return [
    el("div.heading", el("h2", "Tenants"), el("span.faint", `${cut}the refused first, then the busiest`)),
    table(all.slice(0, MAX_TENANTS), [
      ["Tenant", ({ name }) => name, "text"],
      ["Refused", refusals, "text"],
      [
        "Failed",
        ({ recent: { requests } }) => el(requests.failed > 0 ? "span.trouble" : "span", count(requests.failed)),
      ],
      ["Of quota", ofQuota],
      [
        "Budget left",
        ({ budget }) => (budget ? `${money(budget.left)} of ${money(budget.amount)} a ${budget.per}` : "–"),
      ],
      ["In flight", ({ in_flight, max_in_flight: most }) => count(in_flight) + (most ? ` of ${count(most)}` : "")],
      ["Tokens/s", ({ recent }) => rate(recent.tokens_per_second)],
      ["Tier", ({ tier }) => tier ?? "–", "text"],
    ]),
  ];
}

/** @param {Tenant} tenant */
function refusals({ recent }) {
  const parts = Object.entries(recent.refusals);
  const others = parts.reduce((rest, [, number]) => rest - number, recent.requests.rejected);
  if (others > 0) parts.push(["no limit of its own", others]);
  const text = parts.map(([limit, number]) => `${count(number)} by ${limit}`).join(", ");
  return text ? el("span.trouble", text) : "0";
}

/**
 * A quota counts tokens at their pool's weight.
 * @param {Tenant} tenant
 */
function ofQuota({ recent, tokens_per_second: quota }) {
  if (quota === null) return "no limit";
  return meter(percent(recent.charged_tokens_per_second / quota), recent.charged_tokens_per_second / quota);
}

/** @param {Status} status */
export function cores({ shards, recent }) {
  const { p50, p99 } = recent.overhead_ms;
  const overhead = el("span", "overhead ", el("b", millis(p50)), " p50, ", el("b", millis(p99)), " p99");
  return [
    el("div.heading", el("h2", "Cores"), el("div.facts.faint", overhead)),
    table(shards, [
      ["Shard", ({ cpu }) => `CPU ${cpu}`, "text"],
      ["Driver", ({ driver }) => driver, "text"],
      ["Busy", ({ recent }) => meter(percent(recent.cpu_share), recent.cpu_share)],
      ["Connections", ({ connections }) => count(connections)],
      ["Events/s", ({ recent }) => rate(recent.events_per_second)],
      ["Loop delay p99", ({ recent }) => millis(recent.loop_delay_ms.p99)],
    ]),
  ];
}

/** @param {Status} status */
export function otherGateways({ other_gateways: gateways }) {
  if (gateways.length === 0) return [];
  return [
    el("div.heading", el("h2", "Other gateways"), el("span.faint", "what each has on this gateway's replicas")),
    table(gateways, [
      ["Gateway", ({ name }) => name, "text"],
      ["State", condition, "text"],
      ["Pools", ({ pools }) => Object.keys(pools).join(", ") || "–", "text"],
      ["Sequences", (gateway) => count(total(gateway, "sequences"))],
      ["Pending prefill", (gateway) => plural(total(gateway, "prefill_tokens"), "token")],
    ]),
  ];
}

/**
 * @param {OtherGateway} gateway
 * @param {keyof Load} figure
 */
function total({ pools }, figure) {
  return Object.values(pools).reduce((sum, pool) => sum + pool.load[figure], 0);
}

/** @param {OtherGateway} gateway */
function condition({ is_understood, pools }) {
  if (!is_understood) return el("span.trouble", "of a release that this one cannot hear");
  if (Object.values(pools).some((pool) => pool.is_overloaded)) return el("span.trouble", "refusing for overload");
  return Object.values(pools).some((pool) => pool.has_waiters) ? "has requests queued" : "serving";
}
