// The page is never green while clients suffer, and its answers are in sight on a desktop and on a phone.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer as createHttpServer } from "node:http";
import { createServer } from "node:net";
import { after, test } from "node:test";
import { launch, see } from "./browser.js";
import { chat, digest, eventually, PATIENCE_MS, Rig } from "./rig.js";

const TOKEN = "the-admin-token-of-this-test";
const LONG_NAME = "a-tenant-whose-name-has-forty-eight-characters-x";
const QUICK = ["--fixed-pace=0", "--kv-tokens=50000"];

const rig = new Rig();
const browser = await launch();
after(async () => {
  await browser.close();
  rig.stop();
});

/** @param {string} name */
const tenant = (name, keys = "") => `[tenants.${name}]\nkey_sha256 = '${digest(name)}'\n${keys}\n`;
/** @param {string} name */
const as = (name) => ({ authorization: `Bearer ${name}` });

/** @param {{admin: string}} gateway */
async function open({ admin }) {
  const page = await browser.newPage({ httpCredentials: { username: "anyone", password: TOKEN } });
  page.setDefaultTimeout(PATIENCE_MS);
  await page.goto(admin);
  return page;
}

test("clients that all time out turn the page red", async () => {
  const pool = await rig.simulate("m", 1, "--fixed-pace=0", "--ttft=60s", "--kv-tokens=50000");
  const gateway = await rig.serve(`[pools.p]\n${pool}\n${tenant("t")}`);
  const page = await open(gateway);
  const impatient = () => assert.rejects(chat(gateway.url, "m", as("t"), { signal: AbortSignal.timeout(2000) }));
  await Promise.all(Array.from({ length: 8 }, impatient));
  await see(page.locator("#summary .missed"));
  assert.match(await see(page.locator(".why", { hasText: "TTFT" })), /8 of 8/);
  await page.close();
});

test("each tier has its own verdict, and TTFT is what clients saw", async () => {
  const pool = await rig.simulate("m", 1, "--fixed-pace=1100ms", "--ttft=1500ms", "--kv-tokens=50000");
  const tiers = ["a", "b"].map((name) => `[tiers.${name}]\nttft = '5m'\ntpot = '${name === "a" ? "1s" : "5m"}'\n`);
  const tenants = tenant("a", "tier = 'a'") + tenant("b", "tier = 'b'") + tenant("c");
  const gateway = await rig.serve(`[pools.p]\n${pool}\n${tiers.join("")}${tenants}`);
  const page = await open(gateway);
  await Promise.all([..."abc"].map((name) => chat(gateway.url, "m", as(name), { sentences: 2500 })));
  await see(page.locator(".why", { hasText: "TPOT, a:" }));
  await see(page.locator(".why", { hasText: "TPOT:" }));
  assert.equal(await page.locator(".why", { hasText: "TPOT, b:" }).count(), 0);
  assert.match(await see(page.locator(".ttft .value")), /^\d[.\d]* s$/);
  await page.close();
});

test("refused tenants come first, each with its limit, and a quota is weighted", async () => {
  const crowd = Array.from({ length: 120 }, (_, index) => tenant(`a${index}`)).join("");
  const limited =
    tenant(LONG_NAME, "requests_per_minute = 1") + tenant("z", "tokens_per_second = 10\nburst_tokens = 4000");
  const pool = await rig.simulate("m", 1, ...QUICK);
  const gateway = await rig.serve(`[pools.p]\ntoken_weight = 10\n${pool}\n${crowd}${limited}`);
  const page = await open(gateway);
  for (const name of [LONG_NAME, "z"]) {
    await eventually(`${name} is refused`, async () => (await chat(gateway.url, "m", as(name))) === 429);
  }
  await see(page.locator("#tenants tbody tr:nth-child(-n+2) td", { hasText: "by requests_per_minute" }));
  const row = page.locator("#tenants tbody tr:nth-child(-n+2)", { hasText: "by tokens_per_second" });
  const [tokens, share] = [row.locator("[data-label='Tokens/s']"), row.locator("[data-label='Of quota']")];
  await see(share);
  await page.getByRole("button", { name: "Pause" }).click();
  const ratio = Number.parseFloat(await see(share)) / 100 / (Number.parseFloat(await see(tokens)) / 10);
  assert.ok(ratio > 9 && ratio < 11, String(ratio));
  await see(page.locator("#tenants td", { hasText: LONG_NAME }));
  await page.close();
});

test("a retried request is one row, which its id finds and the keyboard opens", async () => {
  const pool = await rig.simulate("m", 2, ...QUICK, "--sick=errors");
  const gateway = await rig.serve(`[pools.p]\n${pool}\n${tenant("t")}`);
  const page = await open(gateway);
  let sent = 0;
  const send = () => chat(gateway.url, "m", { ...as("t"), "x-request-id": `mine-${sent++}.` }, { sentences: sent });
  const retried = page.locator("#latest .request", { hasText: "2 attempts" }).first();
  await eventually("a request is retried", async () => (await send()) && (await retried.count()) > 0);
  await retried.locator("summary").focus();
  const id = /mine-\d+\./.exec((await retried.textContent()) ?? "")?.[0] ?? "";
  assert.equal(await page.locator("#latest .request", { hasText: id }).count(), 1);

  for (let more = 0; more < 20; more++) await send();
  for (let polls = 0; polls < 2; polls++) await page.waitForResponse(/requests\?limit/);
  await page.keyboard.press("Enter");
  assert.ok((await see(page.locator("#latest [open]"))).includes(id));

  await page.getByLabel("Request id").fill("mine-0.");
  await page.keyboard.press("Enter");
  assert.match(await see(page.locator("#found [open]")), /mine-0\..*because it was as good as any other/s);
  await page.getByLabel("Request id").fill("nobody's");
  await page.keyboard.press("Enter");
  await see(page.getByText("No request that has ended"));
  await page.close();
});

test("a dead replica and a Redis out of reach show in the header and the tab", async () => {
  const mute = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
  await once(mute, "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (mute.unref().address());
  const pool = (await rig.simulate("m", 1, ...QUICK)).replace("[", `["http://127.0.0.1:${port}", `);
  const gateway = await rig.serve(`[pools.p]\n${pool}\n${tenant("t")}[quota]\nredis = 'redis://127.0.0.1:${port}'`);
  const page = await open(gateway);
  await see(page.locator("#summary .missed", { hasText: /1 replica out.*Redis out of reach/ }));
  assert.match(await page.title(), /1 replica out.*Redis out of reach/);
  await page.close();
});

test("in a pool of 40, sleeping replicas are named before those that were drained", async () => {
  const pages = new Map([
    ["/v1/models", JSON.stringify({ data: [{ id: "m" }] })],
    ["/metrics", 'vllm:num_requests_running 0\nvllm:engine_sleep_state{sleep_state="awake"} 0\n'],
  ]);
  const sleeper = createHttpServer((request, reply) => reply.end(pages.get(request.url ?? ""))).listen(0, "127.0.0.1");
  await once(sleeper, "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (sleeper.unref().address());
  const pool = await rig.simulate("m", 39, ...QUICK);
  const gateway = await rig.serve(`[pools.p]\n${pool.replace("]", `, "http://127.0.0.1:${port}"]`)}`);
  for (const replica of pool.match(/http:[^"]+/g)?.slice(0, 6) ?? []) {
    await fetch(`${gateway.admin}/drain?replica=${replica}`, { method: "POST", headers: { "x-expediter-order": "1" } });
  }
  const page = await open(gateway);
  assert.equal(await see(page.locator(".why", { hasText: "asleep" })), `127.0.0.1:${port}: asleep`);
  assert.match((await page.locator(".why").allInnerTexts()).join("|"), /asleep\|.* and 3 more: drained(\||$)/);
  assert.equal(await page.locator("#pools td").first().textContent(), `127.0.0.1:${port}`);
  await page.close();
  sleeper.closeAllConnections();
});

test("a new admin token brings one prompt", async () => {
  const pool = await rig.simulate("m", 1, ...QUICK);
  const gateway = await rig.serve(
    `admin_token_file = '${rig.write("token", TOKEN)}'\n[pools.p]\n${pool}\n${tenant("t")}`,
  );
  const page = await open(gateway);
  await page.getByText("No traffic lately").waitFor();
  let prompts = 0;
  page.on("request", (request) => {
    if (request.resourceType() === "fetch" && !request.headers()["x-expediter-no-prompt"]) prompts++;
  });
  rig.write("token", `${TOKEN}-rotated`);
  gateway.child.kill("SIGHUP");
  await see(page.locator("#lost", { hasText: "admin token" }));
  for (let polls = 0; polls < 3; polls++) await page.waitForResponse(/status/);
  assert.equal(prompts, 1);
  await page.close();
});

test("the page lists another gateway, and its name stays text", async () => {
  const socket = `${rig.folder}/redis.sock`;
  await rig.start(["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""], /(ready) to accept/i, 1);
  const pool = await rig.simulate("m", 1, "--fixed-pace=0", "--ttft=60s", "--kv-tokens=50000");
  const config = `[pools.p]\n${pool}\n[quota]\nredis = 'redis+unix://${socket}'`;
  const gateway = await rig.serve(config);
  const other = await rig.serve(`name = '<b>other</b>'\n${config}`);
  const leaving = new AbortController();
  const request = assert.rejects(chat(other.url, "m", {}, { signal: leaving.signal }));
  const page = await open(gateway);
  await see(page.locator("#gateways td", { hasText: "<b>other</b>" }));
  await see(page.locator('#gateways td[data-label="Sequences"]', { hasText: "1" }));
  leaving.abort();
  await request;
  await page.close();
});
