// Asks the gateway for its state every two seconds, and redraws.

import { batches } from "./batches.js";
import { el, patch } from "./dom.js";
import { cores, otherGateways } from "./gateway.js";
import { pools } from "./pools.js";
import { found, requests } from "./requests.js";
import { tenants } from "./tenants.js";

const INTERVAL_MS = 2000;
/** Longer than the gateway waits for a stuck shard, so that its own account of that gets through. */
const TIMEOUT_MS = 8000;
const SEARCH_TIMEOUT_MS = 70_000;

let isPaused = false;
let hasPrompted = false;
/** @type {Status | null} What is on show, which a pause keeps. */
let shown = null;
/** Only the latest search may show its result. */
let searches = 0;
/** @type {Element | null} A row of the latest requests that has the focus only because it was just closed. */
let closedRow = null;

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
  if (!response.ok) throw new Error(`HTTP ${response.status}: ${await causeIn(response)}`);
  return response.json();
}

/** @param {Response} response */
async function causeIn(response) {
  const isJson = response.headers.get("content-type") === "application/json";
  return isJson ? (await response.json()).error.message : (await response.text()).trim();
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
  shown = status;
  drawTenants();
  patch(find("#batches"), batches(status));
  find("#batches").toggleAttribute("hidden", !status.batches?.open);
  patch(find("#gateways"), otherGateways(status));
  find("#gateways").toggleAttribute("hidden", status.other_gateways.length === 0);
  patch(find("#cores"), cores(status));
  if (!isListInUse()) patch(find("#latest"), requests(latest));
}

function drawTenants() {
  if (!shown) return;
  const { caption, list } = tenants(shown, /** @type {HTMLInputElement} */ (find("#tenant")).value);
  find("#listed").textContent = caption;
  patch(find("#tenants"), list);
}

function isListInUse() {
  const focused = document.querySelector("#latest :focus-visible")?.parentElement;
  return document.querySelector("#latest [open]") !== null || (focused !== undefined && focused !== closedRow);
}

/**
 * Adds who filled the pool to a row that has been opened. That takes a search, so it is not asked for every row.
 * @param {HTMLDetailsElement} row
 */
async function addCrowd(row) {
  const route = row.dataset.crowd;
  if (!route || row.querySelector(".crowd")) return;
  const note = el("p.crowd", "Finding who filled the pool…");
  row.lastElementChild?.append(note);
  note.textContent = await get(route, SEARCH_TIMEOUT_MS).then(
    ({ story }) => story.join(" "),
    (error) => `Cannot tell who filled the pool (${error.message}).`,
  );
}

/** @param {HTMLInputElement} field */
async function search(field) {
  const id = field.value.trim();
  const number = ++searches;
  find("#found").replaceChildren(id && el("p.faint", "Searching…"));
  if (!id) return;
  const result = await get(`requests?${new URLSearchParams({ id })}`, SEARCH_TIMEOUT_MS).then(found, (error) => [
    el("p.trouble", `The search failed (${error.message}).`),
  ]);
  if (number === searches) find("#found").replaceChildren(...result);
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

const idField = /** @type {HTMLInputElement} */ (find("#id"));
idField.addEventListener("keydown", ({ key }) => key === "Enter" && search(idField));
idField.addEventListener("input", () => idField.value === "" && search(idField));
find("#tenant").addEventListener("input", drawTenants);

find("#latest").addEventListener("focusin", ({ target }) => {
  if (target instanceof Element && target.parentElement !== closedRow) closedRow = null;
});
// This event does not bubble, so it is caught on its way down.
find("main").addEventListener(
  "toggle",
  ({ target }) => {
    if (!(target instanceof HTMLDetailsElement)) return;
    if (target.open) addCrowd(target);
    else closedRow = target;
  },
  { capture: true },
);

for (;;) {
  await refresh().then(
    () => markStale(null),
    (error) => markStale(error.message),
  );
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
}
