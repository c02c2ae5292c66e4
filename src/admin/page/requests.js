// Requests that have ended, each with the story that `expediter explain` tells.

import { el } from "./dom.js";
import { millis, plural, short } from "./format.js";

/**
 * @param {Ended[]} ended
 * @param {boolean} isDated Whether even today's requests show their date.
 */
export function requests(ended, isDated = false) {
  return ended.map((request) => {
    const { time, tenant, key_id, model, asked, outcome, tries = [], attempts, ttft_ms, story } = request;
    const isKeyToBlame = request.error_code === "invalid_api_key" || request.refused_by?.startsWith("key.");
    const summary = el(
      "summary",
      el("span.faint", when(new Date(time), isDated)),
      el("span", tenant ?? "no valid key", isKeyToBlame && key_id !== null ? `, key ${key_id}` : null),
      el("span", model ?? asked ?? "–"),
      el(outcome === "completed" ? "span" : "span.trouble", cause(request)),
      el("span.faint", ttft_ms !== null && `TTFT ${millis(ttft_ms)}`),
      el(
        "span",
        attempts > 1 && `${plural(attempts, "attempt")}: `,
        tries.map(({ replica }) => short(replica)).join(" → "),
      ),
    );
    const lines = story.map((line) => el("p", line));
    const row = el("details.request", summary, el("div", el("p.faint", `Request ${request.request_id}`), ...lines));
    if (request.held_up) row.dataset.crowd = `crowd?${new URLSearchParams(request.held_up)}`;
    return row;
  });
}

/**
 * @param {Date} time
 * @param {boolean} isDated
 */
function when(time, isDated) {
  const isToday = time.toDateString() === new Date().toDateString();
  // Swedish dates are ISO 8601's.
  return isDated || !isToday ? time.toLocaleString("sv") : time.toLocaleTimeString("en-GB");
}

/**
 * A limit's name or a key's flaw says more than its error's code.
 * @param {Ended} request
 */
function cause({ outcome, error_code, refused_by }) {
  return error_code === "overloaded" ? error_code : (refused_by ?? error_code ?? outcome);
}

/** @param {Ended[]} ended */
export function found(ended) {
  if (ended.length === 0) {
    return [el("p", "No request that has ended on this gateway has that id. `expediter explain` can ask several.")];
  }
  const rows = requests(ended, true);
  rows[0]?.toggleAttribute("open", true);
  return rows;
}
