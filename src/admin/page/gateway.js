// What belongs to no one pool: the gateway's cores, and the other gateways.

import { el, meter, table } from "./dom.js";
import { count, millis, percent, plural, rate } from "./format.js";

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
