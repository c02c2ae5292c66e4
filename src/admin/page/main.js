// Asks the gateway for its state every two seconds, and redraws.

import { decisions } from "./decisions.js";
import { el, patch } from "./dom.js";
import { cores, notices, summary, tenants } from "./gateway.js";
import { pools } from "./pools.js";

const INTERVAL_MS = 2000;
/** Longer than the gateway waits for a stuck shard, so that its own account of that gets through. */
const TIMEOUT_MS = 8000;

let isPaused = false;

/** @param {string} selector */
function find(selector) {
  const element = document.querySelector(selector);
  if (!element) throw new Error(`the page has no ${selector}`);
  return element;
}

/** @param {string} route */
async function get(route) {
  // A relative address would inherit a password in the page's own, which fetch refuses.
  const url = new URL(route, location.origin + location.pathname);
  const response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}: ${(await response.text()).trim()}`);
  return response.json();
}

/** @param {{state: Verdict["state"], text: string}} headline */
function announce({ state, text }) {
  document.title = `${text} · Expediter`;
  patch(find("#summary"), [el(`span.pill.${state}`, text)]);
}

async function refresh() {
  /** @type {[Status, Trends, Decision[]]} */
  const [status, trends, recent] = await Promise.all([get("status"), get("history"), get("decisions?best=5")]);
  if (isPaused) return;
  announce(summary(status));
  const about = [status.name, `v${status.version}`, `last ${Math.round(status.recent.seconds)} s`];
  find("#about").textContent = [...about, new Date().toLocaleTimeString("en-GB")].filter(Boolean).join(" · ");
  patch(find("#notices"), notices(status));
  patch(find("#pools"), pools(status, trends));
  patch(find("#tenants"), tenants(status));
  patch(find("#cores"), cores(status));
  if (!document.querySelector(".decision[open]")) patch(find("#decisions"), decisions(recent));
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

for (;;) {
  if (!isPaused) {
    await refresh().then(
      () => markStale(null),
      (error) => markStale(error.message),
    );
  }
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
