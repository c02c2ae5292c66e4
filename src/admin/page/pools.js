// A card for each pool: its targets, a bar for each replica, and their table.

import { el, meter, sized, table, titled } from "./dom.js";
import { count, millis, percent, plural, rate, seconds, short } from "./format.js";
import { targets } from "./targets.js";

/** A larger fleet starts with its tables folded, so that its pools fit on a screen. */
const MAX_UNFOLDED_REPLICAS = 8;
/** The pending prefill that fills a replica's bar. */
const FULL_PREFILL_MS = 1000;
const MAX_NAMED_PROBLEMS = 4;
/** Of those that have one problem. */
const MAX_NAMED_REPLICAS = 3;

/**
 * @param {Status} status
 * @param {Trends} trends
 */
export function pools(status, trends) {
  const isSmall = Object.values(status.pools).flatMap((pool) => pool.replicas).length <= MAX_UNFOLDED_REPLICAS;
  return Object.entries(status.pools).map(([name, pool]) => {
    const history = trends.points.map((point) => point[name]);
    const details = el("details", legend(pool), replicaTable(worstFirst(pool.replicas)));
    details.toggleAttribute("open", isSmall);
    return el(
      "section.pool",
      el("div.heading", el("h2", name), el("span.faint", pool.model), traffic(pool)),
      targets(pool, history),
      el("div", ...problems(pool)),
      el("div.strip", ...pool.replicas.map((replica) => bar(replica, pool.headroom))),
      details,
    );
  });
}

/** @param {Pool} pool */
function traffic(pool) {
  const { recent, waiting, prefill, sessions } = pool;
  return el(
    "div.facts.faint",
    el("span", el("b", rate(recent.requests_per_second)), " requests/s"),
    el("span", el("b", rate(recent.output_tokens_per_second)), " tokens/s out"),
    el("span", el("b", percent(recent.cache_hit_share)), " cache hits"),
    el("span", el(waiting > 0 ? "b.trouble" : "b", count(waiting)), " queued"),
    el("span", el("b", millis(recent.queue_ms.p99)), " wait p99"),
    sessions.resident > 0 && el("span", el("b", count(sessions.resident)), " sessions resident"),
    sessions.waiting > 0 && el("span", el("b.trouble", count(sessions.waiting)), " sessions waiting"),
    load(pool, "load"),
    prefill && load(prefill, "prefill load"),
  );
}

/**
 * @param {Need} need
 * @param {string} label
 */
function load({ load_ratio: ratio, replicas_wanted: wanted }, label) {
  return el("span", el((ratio ?? 0) > 1 ? "b.trouble" : "b", percent(ratio)), ` ${label}, ${count(wanted)} wanted`);
}

/**
 * Replicas with the same problem share a line, so that many of one kind hide no other.
 * @param {Pool} pool
 */
function problems({ replicas, tokenizer }) {
  /** @type {Map<string, Replica[]>} */
  const groups = new Map();
  for (const replica of worstFirst(replicas).filter(isTroubled)) {
    groups.set(condition(replica), [...(groups.get(condition(replica)) ?? []), replica]);
  }
  /** @type {(state: string, subject: string, cause: string) => HTMLElement} */
  const line = (state, subject, cause) => el(`p.why.${state}`, el("b", `${subject}: `), cause);
  const lines = [...groups].slice(0, MAX_NAMED_PROBLEMS).map(([cause, group]) => {
    const names = group.slice(0, MAX_NAMED_REPLICAS).map((replica) => short(replica.name));
    const more = group.length > names.length ? ` and ${group.length - names.length} more` : "";
    return line(group[0]?.withdrawn ? "unknown" : "missed", names.join(", ") + more, cause);
  });
  const others = [...groups.values()].slice(MAX_NAMED_PROBLEMS).flat();
  if (others.length > 0) lines.push(line("unknown", `${others.length} more`, "see the table below"));
  if (tokenizer.cause) {
    lines.push(line("missed", "No tokenizer", `prompts are estimated from their bytes (${tokenizer.cause})`));
  }
  return lines;
}

/**
 * What an operator took out is the least of a pool's troubles.
 * @param {Replica[]} replicas
 */
function worstFirst(replicas) {
  const severity = (/** @type {Replica} */ replica) => {
    if (replica.withdrawn) return 1;
    if (!replica.healthy) return 4;
    if (replica.rotation === "trial") return 3;
    return isTroubled(replica) || Object.keys(replica.recent.failures).length > 0 ? 2 : 0;
  };
  return [...replicas].sort((a, b) => severity(b) - severity(a));
}

/** @param {Replica} replica */
function pendingPrefill({ ledger, other_gateways }) {
  return ledger.prefill_tokens + other_gateways.prefill_tokens;
}

/** @param {Replica} replica */
function prefillMs(replica) {
  return (pendingPrefill(replica) * replica.prefill_us_per_token) / 1000;
}

/**
 * @param {Replica} replica
 * @param {number} headroom
 */
function bar(replica, headroom) {
  const kv = replica.reported?.kv_usage ?? null;
  const element = el(replica.healthy ? "div.replica" : "div.replica.out", el("i"));
  const lines = [
    `${short(replica.name)}: ${condition(replica)}`,
    `KV ${percent(kv)}, ${plural(replica.ledger.sequences + replica.other_gateways.sequences, "sequence")}`,
    `${millis(prefillMs(replica))} of prefill pending`,
  ];
  sized(element, { kv: kv ?? 0, ceiling: 1 - headroom, prefill: prefillMs(replica) / FULL_PREFILL_MS });
  return titled(element, lines.join("\n"));
}

/** @param {Pool} pool */
function legend({ replicas }) {
  const out = replicas.filter((replica) => !replica.healthy).length;
  return el(
    "summary.faint",
    plural(replicas.length, "replica"),
    el("span.key", "KV in use"),
    el("span.key.prefill", "pending prefill"),
    out > 0 && el("span.key.out", `${out} out of rotation`),
  );
}

/** @param {Replica} replica */
function failures({ recent }) {
  const kinds = Object.entries(recent.failures).map(([kind, times]) => `${count(times)} ${kind}`);
  return kinds.length > 0 ? el("span.trouble", kinds.join(", ")) : "0";
}

/** @param {Replica} replica */
function isTroubled({ problems, rotation }) {
  return problems.length > 0 || rotation === "trial";
}

/** @param {Replica} replica */
function condition({ problems, rotation, ramp, role, last_failure }) {
  if (problems.length > 0) return problems.join("; ");
  if (rotation === "trial") return last_failure ? `on trial, because it ${last_failure}` : "on trial";
  return ramp < 1 ? `warming up, at ${percent(ramp)}` : role === "prefill" ? "serving prefills" : "serving";
}

/** @param {Replica[]} replicas */
function replicaTable(replicas) {
  return table(replicas, [
    ["Replica", ({ name }) => short(name), "text"],
    ["Zone", ({ zone }) => zone ?? "–", "text"],
    [
      "State",
      (replica) => el(isTroubled(replica) && !replica.withdrawn ? "span.trouble" : "span", condition(replica)),
      "text",
    ],
    ["Failures lately", failures, "text"],
    ["Against peers", ({ slowness }) => `${slowness.toFixed(1)} × as slow`],
    ["KV in use", ({ reported }) => meter(percent(reported?.kv_usage), reported?.kv_usage ?? null)],
    ["Sequences", ({ ledger }) => count(ledger.sequences)],
    ["Other gateways'", ({ other_gateways }) => count(other_gateways.sequences)],
    ["Past the gateways", ({ foreign_sequences }) => count(foreign_sequences)],
    ["Engine queue", ({ reported }) => count(reported?.waiting)],
    ["Pending prefill", (replica) => plural(pendingPrefill(replica), "token")],
    ["Sessions", ({ sessions }) => count(sessions?.resident)],
    ["Prefixes survive", ({ sessions }) => seconds(sessions?.survival_seconds)],
    ["Cache hits", ({ recent }) => meter(percent(recent.cache_hit_share), recent.cache_hit_share)],
    ["Adapters", ({ adapters }) => (adapters.length > 0 ? `${adapters.length}: ${adapters.join(", ")}` : "–"), "text"],
  ]);
}
