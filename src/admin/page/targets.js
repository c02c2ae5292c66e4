// A pool against its targets. The gateway judges; this only draws.

import { el, svg, table, titled } from "./dom.js";
import { count, millis, money, percent } from "./format.js";

/** @type {{name: TargetName, label: string, write: (value: Figure) => string, side: string}[]} */
const TARGETS = [
  { name: "ttft", label: "TTFT", write: millis, side: "under" },
  { name: "tpot", label: "TPOT", write: millis, side: "under" },
  { name: "occupancy", label: "KV occupancy", write: percent, side: "at peak, over" },
  { name: "cost", label: "Cost", write: money, side: "1M tokens out, under" },
  { name: "unserved", label: "Unserved", write: percent, side: "under" },
  { name: "limited", label: "Over a limit", write: percent, side: "under" },
];
const STATES = { met: "✓ met", missed: "✕ missed", spare: "off peak", unknown: "unknown" };
const [WIDTH, HEIGHT] = [88, 26];

/**
 * @param {Pool} pool
 * @param {(Shares | undefined)[]} history
 */
export function targets(pool, history) {
  const tiles = TARGETS.map(({ name, label, write, side }) => {
    const { state, value, target, is_reference, percentile, tier, why } = pool.targets[name];
    const source = is_reference ? "default" : tier;
    const goal = target === null ? "no target" : `${side} ${write(target)}${source ? ` · ${source}` : ""}`;
    const shares = history.map((point) => point?.[name] ?? null);
    const tile = el(
      `div.target.${name}.${state}`,
      el("div.line", el("h3", percentile ? `${label} p${percentile}` : label), el("span.state", STATES[state])),
      el("div.line", el("span.value", write(value)), trend(shares)),
      el("p.faint", state === "unknown" && why.length > 0 ? why.join(" ") : goal),
    );
    return titled(tile, why.join(" "));
  });
  return el("div", el("div.targets", ...tiles), pool.tiers.length > 1 && tiers(pool), ...reasons(pool));
}

/** @param {Pool} pool */
function tiers(pool) {
  const cell = (/** @type {Verdict} */ { state, value, target, late, judged }) =>
    el(
      `span.${state}`,
      el("span.state", STATES[state]),
      ` ${millis(value)}, target ${millis(target)}; ${count(late)} of ${count(judged)} late`,
    );
  const share = (/** @type {Verdict} */ { state, late, judged }) =>
    el(`span.${state}`, el("span.state", STATES[state]), ` ${count(late)} of ${count(judged)}`);
  return table(pool.tiers, [
    ["Tier", ({ name }) => name ?? "no tier", "text"],
    ["Share of tokens", (tier) => percent(tier.share)],
    ["TTFT p99", ({ ttft }) => cell(ttft), "text"],
    ["TPOT p95", ({ tpot }) => cell(tpot), "text"],
    ["Unserved", ({ unserved }) => share(unserved), "text"],
  ]);
}

/**
 * Each tier's latencies have their own causes.
 * @param {Pool} pool
 */
function reasons(pool) {
  return TARGETS.flatMap(({ name, label }) => {
    const verdicts = name === "ttft" || name === "tpot" ? pool.tiers.map((tier) => tier[name]) : [pool.targets[name]];
    return verdicts
      .filter(({ state }) => state === "missed")
      .map(({ tier, why }) =>
        el(`p.why.missed.${name}`, el("b", tier ? `${label}, ${tier}: ` : `${label}: `), why.join(" ")),
      );
  });
}

/** @param {Figure[]} shares Of the target, oldest first. */
function trend(shares) {
  const known = shares.filter((share) => share !== null);
  if (known.length < 2) return null;
  const top = Math.max(1.1, ...known);
  const y = (/** @type {number} */ share) => (HEIGHT * (1 - share / top)).toFixed(1);
  const steps = shares.map((share, index) => {
    const x = ((WIDTH * index) / (shares.length - 1)).toFixed(1);
    return share === null ? "" : `${typeof shares[index - 1] === "number" ? "L" : "M"}${x} ${y(share)}`;
  });
  return svg(
    "svg",
    { class: "trend", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-hidden": "true" },
    svg("line", { x1: 0, x2: WIDTH, y1: y(1), y2: y(1) }),
    svg("path", { d: steps.join("") }),
  );
}
