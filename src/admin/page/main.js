// Asks the gateway for its state every two seconds, and redraws.

import { batches } from "./batches.js";
import { el, patch } from "./dom.js";
import { cores, otherGateways, tenants } from "./gateway.js";
import { pools } from "./pools.js";
import { found, requests } from "./requests.js";

const INTERVAL_MS = 2000;
/** Longer than the gateway waits for a stuck shard, so that its own account of that gets through. */
const TIMEOUT_MS = 8000;
const SEARCH_TIMEOUT_MS = 70_000;

let isPaused = false;
let hasPrompted = false;

/** @param {string} selector */
function find(selector) {
  const element = document.querySelector(selector);
  if (!element) throw new Error(`the page has no ${selector}`);
  return element;
}

/** @param {string} route */
async function get(route, timeoutMs = TIMEOUT_MS) {
  // A relative address would inherit a password in the page's own, which fetch refuses.
  const url = new URL(route, location.origin + location.pathname);
  const headers = { "x-expediter-no-prompt": "1" };
  const response = await fetch(url, { cache: "no-store", headers, signal: AbortSignal.timeout(timeoutMs) });
  if (response.status === 401 && !hasPrompted) {
    hasPrompted = true;
    // Without that header, the browser asks for the new token and remembers it. The next poll tells how that went.
    fetch(url, { cache: "no-store" }).catch(() => {});
  }
  if (!response.ok) throw new Error(`HTTP ${response.status}: ${(await response.text()).trim()}`);
  return response.json();
}

/** @param {{state: Verdict["state"], text: string}} headline */
function announce({ state, text }) {
  document.title = `${text} · Expediter`;
  patch(find("#summary"), [el(`span.pill.${state}`, text)]);
}

async function refresh() {
  /** @type {[Status, Trends, Ended[]]} */
  const [status, trends, latest] = await Promise.all([get("status"), get("history"), get("requests?limit=15")]);
  hasPrompted = false;
  // The header tells the truth even while the rest is paused.
  announce(status.summary);
  if (isPaused) return;
  const about = [status.name, `v${status.version}`, `last ${Math.round(status.recent.seconds)} s`];
  find("#about").textContent = [...about, new Date().toLocaleTimeString("en-GB")].filter(Boolean).join(" · ");
  const notices = status.summary.troubles.map((line) => el("p.notice", line));
  patch(find("#notices"), notices);
  patch(find("#pools"), pools(status, trends));
  patch(find("#tenants"), tenants(status));
  patch(find("#batches"), batches(status));
  find("#batches").toggleAttribute("hidden", !status.batches?.open);
  patch(find("#gateways"), otherGateways(status));
  find("#gateways").toggleAttribute("hidden", status.other_gateways.length === 0);
  patch(find("#cores"), cores(status));
  if (!document.querySelector("#latest:focus-within, #latest [open]")) patch(find("#latest"), requests(latest));
}

/** @param {HTMLInputElement} field */
async function search(field) {
  const id = field.value.trim();
  find("#found").replaceChildren(id && el("p.faint", "Searching…"));
  if (!id) return;
  const result = await get(`requests?${new URLSearchParams({ id })}`, SEARCH_TIMEOUT_MS).then(found, (error) => [
    el("p.trouble", `The search failed (${error.message}).`),
  ]);
  if (field.value.trim() === id) find("#found").replaceChildren(...result);
}

/** @param {string | null} cause Why what is shown is old, if it is. */
function markStale(cause) {
  find("main").classList.toggle("stale", cause !== null);
  find("#lost").toggleAttribute("hidden", cause === null);
  if (cause === null) return;
  find("#lost").textContent = `Cannot read the gateway (${cause}). These figures are old. Trying again.`;
  announce({ state: "missed", text: "No contact" });
}

find("#pause").addEventListener("click", () => {
  isPaused = !isPaused;
  find("#pause").setAttribute("aria-pressed", String(isPaused));
  find("#pause").textContent = isPaused ? "Resume" : "Pause";
});

find("#id").addEventListener("change", ({ target }) => target instanceof HTMLInputElement && search(target));

for (;;) {
  await refresh().then(
    () => markStale(null),
    (error) => markStale(error.message),
  );
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
