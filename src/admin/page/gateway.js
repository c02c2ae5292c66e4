// What belongs to no one pool: the summary, the gateway's own troubles, its tenants and its cores.

import { el, meter, table } from "./dom.js";
import { count, millis, percent, plural, rate } from "./format.js";
import { missed, TARGETS } from "./targets.js";

const MAX_TENANTS = 100;

/**
 * @param {Status} status
 * @returns {{state: Verdict["state"], text: string}}
 */
export function summary(status) {
  const pools = Object.values(status.pools);
  const misses = pools.map((pool) => missed(pool).length).filter((misses) => misses > 0);
  if (misses.length > 0) {
    const total = misses.reduce((sum, misses) => sum + misses);
    const where = pools.length > 1 ? `, in ${misses.length} of ${pools.length} pools` : "";
    return { state: "missed", text: `${plural(total, "target")} missed${where}` };
  }
  if (pools.every((pool) => pool.recent.requests_per_second === 0)) {
    return { state: "unknown", text: "No traffic lately" };
  }
  const isAllKnown = pools.every((pool) => TARGETS.every(({ name }) => pool.targets[name].state !== "unknown"));
  return { state: "met", text: isAllKnown ? "Every target met" : "No target missed" };
}

/** @param {Status} status */
export function notices({ ready, redis, journal, undiscovered_replicas }) {
  const lines = [
    !ready && "This gateway is not ready for traffic: /readyz says why.",
    redis?.is_degraded && "Redis is out of reach, so quotas are not being shared.",
    journal?.problem && `Usage journal: ${journal.problem}`,
    ...Object.entries(undiscovered_replicas).map(([url, cause]) => `${url} has not said what it serves: ${cause}`),
  ];
  return lines.flatMap((line) => (line ? [el("p.notice", line)] : []));
}

/** @param {Status} status */
export function tenants(status) {
  const all = Object.entries(status.tenants).map(([name, tenant]) => ({ name, ...tenant }));
  all.sort((a, b) => b.recent.tokens_per_second - a.recent.tokens_per_second);
  const note = all.length > MAX_TENANTS ? `the busiest ${MAX_TENANTS} of ${count(all.length)}` : "busiest first";
  const alarming = (/** @type {number} */ number) => el(number > 0 ? "span.trouble" : "span", count(number));
  const ofQuota = (/** @type {Tenant} */ { recent, tokens_per_second: quota }) =>
    quota === null ? "no limit" : meter(percent(recent.tokens_per_second / quota), recent.tokens_per_second / quota);
  return [
    el("div.heading", el("h2", "Tenants"), el("span.faint", note)),
    table(all.slice(0, MAX_TENANTS), [
      ["Tenant", ({ name }) => name, "text"],
      ["Tier", ({ tier }) => tier ?? "–", "text"],
      ["In flight", ({ in_flight, max_in_flight: most }) => count(in_flight) + (most ? ` of ${count(most)}` : "")],
      ["Tokens/s", ({ recent }) => rate(recent.tokens_per_second)],
      ["Of quota", ofQuota],
      ["Refused", ({ recent }) => alarming(recent.requests.rejected)],
      ["Failed", ({ recent }) => alarming(recent.requests.failed)],
    ]),
  ];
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
