// The live page in Chromium, on a gateway with 64 simulated replicas. The tests share it, and run in order.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch } from "./browser.js";
import { chat, digest, PATIENCE_MS, Rig } from "./rig.js";

const TOKEN = "the-admin-token-of-this-test";
const MARKUP = "<img/src=x/onerror=alert(1)>&amp;";

const rig = new Rig();
const gateway = await rig.serve(`
admin_token_file = '${rig.write("token", TOKEN)}'
[pools.fast]
${await rig.simulate("quick", 40, "--fixed-pace=0", "--kv-tokens=50000")}
[pools.slow]
${await rig.simulate("sluggish", 16, "--fixed-pace=300ms", "--kv-tokens=50000")}
[pools.'${MARKUP}']
${await rig.simulate(MARKUP, 8, "--fixed-pace=0", "--kv-tokens=50000")}
[tiers.patient]
ttft = '5m'
tpot = '5m'
[tenants.'${MARKUP}']
key_sha256 = '${digest("patient")}'
tier = 'patient'
[tenants.plain]
key_sha256 = '${digest("plain")}'
[batches]
path = 'batches'
max_in_flight = 1
[usage.costs.pools.slow]
hourly = 1000
target = 9`);

const browser = await launch();
const page = await browser.newPage({ httpCredentials: { username: "anyone", password: TOKEN } });
page.setDefaultTimeout(PATIENCE_MS);
/** @type {string[]} */
const complaints = [];
page.on("console", (message) => complaints.push(message.text()));
page.on("pageerror", (error) => complaints.push(error.message));
page.on("request", (request) => request.url().startsWith(gateway.admin) || complaints.push(request.url()));
after(async () => {
  await browser.close();
  rig.stop();
});

/** @param {string} name */
const pool = (name) => page.locator(".pool", { has: page.getByRole("heading", { name, exact: true }) });

test("the page and its data need the admin token", async () => {
  for (const path of ["/", "/page/main.js", "/history"]) assert.equal((await fetch(gateway.admin + path)).status, 401);
});

test("an idle gateway claims nothing", async () => {
  const response = await page.goto(gateway.admin);
  assert.match(response?.headers()["content-security-policy"] ?? "", /default-src 'none'; script-src 'self';/);
  await page.getByText("No traffic lately").waitFor();
  assert.equal(await page.locator(".target.met").count(), 0);
});

test("each pool is held to its targets, and a miss has a reason", async () => {
  assert.equal(await chat(gateway.url, "quick", { authorization: "Bearer patient" }), 200);
  assert.equal(await chat(gateway.url, "sluggish", { authorization: "Bearer plain" }), 200);
  assert.match(await pool("slow").locator(".target.tpot.missed").innerText(), /under 50 ms · default/);
  assert.match(await pool("slow").locator(".why", { hasText: "TPOT:" }).innerText(), /have no tier/);
  assert.match(await pool("slow").locator(".why", { hasText: "Cost:" }).innerText(), /takes 30864 output tokens/);
  assert.match(await pool("fast").locator(".target.tpot.met").innerText(), /patient/);
  assert.match(await page.title(), /targets? missed, in 1 of 3 pools/);
});

test("names and request ids stay text", async () => {
  assert.equal(await chat(gateway.url, MARKUP, { authorization: "Bearer patient", "x-request-id": MARKUP }), 200);
  const request = page.locator(".request", { hasText: `Request ${MARKUP}` });
  await request.locator("summary").click();
  assert.match(await request.innerText(), /It completed in/);
  await pool(MARKUP).waitFor();
  await page.locator("#tenants").getByText(MARKUP).waitFor();
  assert.equal(await page.locator("main img").count(), 0);
});

test("a table stays open while a drained replica shows up in it", async () => {
  await pool("fast").locator("summary").click();
  const replica = await pool("fast").locator("td").first().innerText();
  const headers = { authorization: `Bearer ${TOKEN}`, "x-expediter-order": "1" };
  assert.ok((await fetch(`${gateway.admin}/drain?replica=http://${replica}`, { method: "POST", headers })).ok);
  await pool("fast").locator("td", { hasText: "drained" }).waitFor();
  assert.equal(await page.locator(".replica.out").count(), 1);
  await pool("fast").locator("summary").click();
});

test("a running batch shows its progress, and its tenant's name as text", async () => {
  /** @type {(path: string, body: FormData | string) => Promise<{id: string}>} */
  const post = async (path, body) =>
    (await fetch(gateway.url + path, { method: "POST", headers: { authorization: "Bearer patient" }, body })).json();
  const url = "/v1/completions";
  const lines = [1, 1000].map((tokens) => {
    const body = { model: "sluggish", prompt: "Hello", max_tokens: tokens };
    return JSON.stringify({ custom_id: String(tokens), method: "POST", url, body });
  });
  const form = new FormData();
  form.set("purpose", "batch");
  form.set("file", new Blob([lines.join("\n")]));
  const file = await post("/v1/files", form);
  const order = { input_file_id: file.id, endpoint: url, completion_window: "24h" };
  const batch = await post("/v1/batches", JSON.stringify(order));
  const row = page.locator("#batches tr", { hasText: batch.id }).filter({ hasText: "1 of 2" });
  assert.equal(await row.locator("[data-label=Tenant]").textContent(), MARKUP);
});

test("64 replicas fit a desktop and a phone, in light and in dark", async () => {
  assert.equal(await page.locator(".replica").count(), 64);
  const backgrounds = new Set();
  for (const [width, colorScheme] of /** @type {const} */ ([
    [390, "dark"],
    [1280, "light"],
  ])) {
    await page.setViewportSize({ width, height: 800 });
    await page.emulateMedia({ colorScheme });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
    backgrounds.add(await page.evaluate(() => getComputedStyle(document.body).backgroundColor));
  }
  assert.equal(backgrounds.size, 2);
  assert.ok(((await page.locator("#pools").boundingBox())?.height ?? Infinity) < 1080);
});

test("nothing was fetched from elsewhere, blocked or thrown", () => assert.deepEqual(complaints, []));

test("old figures are marked as old when the gateway goes, even on a paused page", async () => {
  await page.getByRole("button", { name: "Pause" }).click();
  gateway.child.kill("SIGKILL");
  await page.getByText("No contact").waitFor();
  assert.equal(await page.locator("main.stale .replica").count(), 64);
});
