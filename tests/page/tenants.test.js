// The page's figures are the API's, for any of 300 tenants, on a desktop and on a phone. The tests share one gateway.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { launch, see } from "./browser.js";
import { chat, digest, PATIENCE_MS, Rig } from "./rig.js";

const SETTINGS = new Map([
  ["team-297", "budget = { amount = 500, per = 'month' }\ntokens_per_second = 1500\nrequests_per_minute = 600"],
  ["team-298", "budget = { amount = 0.01, per = 'day' }"],
  ["team-299", "tier = 'gold'\nmax_in_flight = 7"],
]);
const names = Array.from({ length: 300 }, (_, index) => `team-${index}`);

const rig = new Rig();
const quick = await rig.simulate("m", 1, "--fixed-pace=0", "--kv-tokens=50000");
const slow = await rig.simulate("slow", 1, "--fixed-pace=200ms", "--kv-tokens=50000");
const gateway = await rig.serve(`
state = 'state'
[pools.p]
${quick}
[pools.slow]
${slow}
[pools.dead]
model = 'dead'
replicas = []
[tiers.gold]
[usage]
path = 'usage'
[usage.prices.pools]
p = { input = 123.45, output = 600 }
slow = { input = 1, output = 1 }
dead = { input = 1, output = 1 }
${names.map((name) => `[tenants.${name}]\nkey_sha256 = '${digest(name)}'\n${SETTINGS.get(name) ?? ""}`).join("\n")}`);
const browser = await launch();
const page = await browser.newPage();
page.setDefaultTimeout(PATIENCE_MS);
after(async () => {
  await browser.close();
  rig.stop();
});

/** @param {string} key */
const as = (key) => ({ authorization: `Bearer ${key}` });
/** @param {string} key */
const usage = async (key) => (await fetch(`${gateway.url}/v1/usage`, { headers: as(key) })).json();
/** @type {(method: string, route: string, body?: object) => Promise<{key_id: string}>} */
const order = async (method, route, body = {}) => {
  const headers = { "x-expediter-order": "1" };
  return (await fetch(gateway.admin + route, { method, headers, body: JSON.stringify(body) })).json();
};

/**
 * Searches for a tenant, and gives a way to read its cells at both widths.
 * @param {string} name
 */
async function find(name) {
  await page.getByLabel("Find tenants").fill(name);
  const row = page.locator("#tenants tbody tr").first();
  assert.equal(await see(row.locator("[data-label=Tenant]")), name);
  return (/** @type {string} */ label) => see(row.locator(`[data-label="${label}"]`));
}

const { key_id: revoked } = await order("POST", "/keys", { tenant: "team-296", key_sha256: digest("leaked") });
await order("DELETE", `/keys/${revoked}`);
/** @type {[key: string, model: string, status: number][]} */
const traffic = [
  ["team-297", "m", 200],
  ["team-298", "m", 200],
  ["team-298", "m", 429],
  ["team-299", "m", 200],
  ["team-296", "gpt-9", 404],
  ["team-296", "dead", 503],
  ["leaked", "m", 401],
  ["leaked", "m", 401],
];
for (const [key, model, status] of traffic) assert.equal(await chat(gateway.url, model, as(key)), status);
await page.goto(gateway.admin);
await page.getByText("100 of 300 tenants").waitFor();

test("any tenant is found by its name or its tier, even on a paused page", async () => {
  await page.getByRole("button", { name: "Pause" }).click();
  for (const name of ["team-99", "team-2"]) await find(name);
  await page.getByLabel("Find tenants").fill(" GOLD");
  assert.deepEqual(await page.locator("#tenants [data-label=Tenant]").allTextContents(), ["team-299"]);
  await page.getByLabel("Find tenants").fill("nobody");
  await see(page.getByText("No tenant matches"));
  await page.getByRole("button", { name: "Resume" }).click();
});

test("a tenant's spend and limits are those of /v1/usage, and a spent budget is marked", async () => {
  /** @type {[name: string, ending: string][]} */
  const endings = [
    ["team-297", " of 500.00 this month"],
    ["team-298", " of 0.01 today, used up"],
    ["team-299", " this month"],
  ];
  for (const [name, ending] of endings) {
    const { spend, limits } = await usage(name);
    const cell = await find(name);
    const [shown = "", ...words] = (await cell("Spent")).split(" ");
    assert.ok(spend.startsWith(shown) && Number(shown) > 0.99 * Number(spend), `${shown} for ${spend}`);
    assert.equal(` ${words.join(" ")}`, ending);
    const expected = [limits.tokens_per_second, limits.burst_tokens, limits.requests_per_minute].filter(Boolean);
    assert.deepEqual(
      (await cell("Limits")).match(/\d[\d,]*\d/g)?.map((text) => Number(text.replaceAll(",", ""))) ?? [],
      expected,
    );
    assert.equal(await cell("In flight"), limits.max_in_flight ? `0 of ${limits.max_in_flight}` : "0");
  }
});

test("each refusal has its cause and its tenant, and a dead key its id", async () => {
  assert.equal(await (await find("team-298"))("Refused"), "1 by budget");
  const expected = `2 by revoked_key ${revoked}, 1 by model_not_found, 1 by no_healthy_replica`;
  assert.equal(await (await find("team-296"))("Refused"), expected);
  const row = page.locator("#latest summary", { hasText: "revoked_key" }).first();
  assert.match(await see(row), new RegExp(`team-296, key ${revoked}`));
  await page.getByLabel("Find tenants").fill("");
  const first = await page.locator("#tenants [data-label=Tenant]").allTextContents();
  assert.deepEqual(first.slice(0, 2), ["team-296", "team-298"]);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);
});

test("Enter searches again, and a late request is found with its date and with who filled its pool", async () => {
  await page.getByLabel("Request id").fill("late");
  await page.keyboard.press("Enter");
  await page.getByText("No request that has ended").waitFor();

  const leaving = new AbortController();
  const body = JSON.stringify({ model: "slow", prompt: "Hello", max_tokens: 3000, stream: true });
  const job = await fetch(`${gateway.url}/v1/completions`, {
    method: "POST",
    headers: as("team-7"),
    body,
    signal: leaving.signal,
  });
  assert.equal(await chat(gateway.url, "slow", { ...as("team-8"), "x-request-id": "late" }), 200);
  await page.keyboard.press("Enter");
  assert.match(await see(page.locator("#found summary")), /^\d{4}-\d\d-\d\d \d\d:\d\d/);
  await see(page.locator("#found .crowd", { hasText: "of team-7 (1 sequence)" }));
  leaving.abort();
  await assert.rejects(job.text());
});

test("the list of requests moves on once its row is closed", async () => {
  const row = page.locator("#latest summary").first();
  await row.click();
  await page.keyboard.press("Enter");
  assert.equal(await page.locator("#latest [open]").count(), 0);
  await chat(gateway.url, "m", as("team-123"));
  await page.locator("#latest summary", { hasText: "team-123" }).waitFor();
});
