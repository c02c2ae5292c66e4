// The batches that this gateway is running.

import { el, meter, table } from "./dom.js";
import { count } from "./format.js";

/** @param {Status} status */
export function batches({ batches }) {
  if (!batches?.open) return [];
  const share = `this gateway runs ${count(batches.running.length)} of the ${count(batches.open)} that are open`;
  return [
    el("div.heading", el("h2", "Batches"), el("span.faint", share)),
    table(batches.running, [
      ["Batch", ({ id }) => id, "text"],
      ["Tenant", ({ tenant }) => tenant, "text"],
      ["Model", ({ model }) => model ?? "–", "text"],
      ["State", state, "text"],
      ["Lines done", progress],
      ["Failed", ({ failed }) => el(failed > 0 ? "span.trouble" : "span", count(failed))],
      ["In flight", ({ in_flight }) => count(in_flight)],
      ["Expires", ({ expires_at }) => new Date(expires_at * 1000).toLocaleString("en-GB")],
    ]),
  ];
}

/** @param {Batch} batch */
function state({ status, held_by }) {
  return held_by === null ? status.replace("_", " ") : el("span.trouble", `held by ${held_by}`);
}

/** @param {Batch} batch */
function progress({ completed, failed, total }) {
  if (total === 0) return "–";
  return meter(`${count(completed + failed)} of ${count(total)}`, (completed + failed) / total);
}
