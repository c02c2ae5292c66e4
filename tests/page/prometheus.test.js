// /metrics, the dashboard and the alert rules, with a real Prometheus that scrapes a gateway under simulated load.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { after, test } from "node:test";
import { chat, digest, eventually, Rig } from "./rig.js";

/** @param {string} path From the repository's root. */
const read = (path) => readFileSync(new URL(`../../${path}`, import.meta.url), "utf8");

const rig = new Rig();
after(() => rig.stop());
await rig.start(["redis-server", "--port", "0", "--unixsocket", "redis", "--save", ""], /(ready) to accept/i, 1);
const [noProvider] = /http:[^"]+/.exec(await rig.simulate("none", 1)) ?? [];
const gateway = await rig.serve(`
state = 'state'
[pools.'a "pool"']
${await rig.simulate("m", 2)}
[tiers.default]
ttft = '5m'
[tenants.'back\\slash']
key_sha256 = '${digest("key")}'
[quota]
redis = 'unix://${rig.folder}/redis'
[sign_in]
issuer = '${noProvider}'
audience = 'a'
tenant_claim = 't'
[batches]
path = 'batches'
[usage]
path = 'usage'
costs.pools.'a "pool"'.hourly = 5`);
const metrics = async () => (await fetch(`${gateway.admin}/metrics`)).text();

async function traffic() {
  assert.equal(await chat(gateway.url, "m", { authorization: "Bearer key" }), 200);
  assert.equal(await chat(gateway.url, "m", { authorization: "Bearer wrong" }), 401);
}

test("promtool finds no fault in /metrics", async () => {
  await traffic();
  const input = await metrics();
  assert.match(input, /^expediter_target_requests_total\{.*target="ttft",result="met",tier="default"\} 1$/m);
  execFileSync("promtool", ["check", "metrics"], { input });
});

test("the alerts use only metrics that exist, and the manual lists every metric and alert", async () => {
  const names = [...(await metrics()).matchAll(/^# TYPE expediter_(\w+)/gm)].map(([, name]) => name);
  const [rules, manual] = [read("configs/alerts.yml"), read("docs/monitoring.md")];
  const used = [...rules.matchAll(/(?<!:)expediter_(\w+?)(?:_bucket)?\b/g)].map(([, name]) => name);
  const alerts = [...rules.matchAll(/alert: (\w+)/g)].map(([, name]) => name);
  assert.ok(used.length > 0 && alerts.length > 0);
  const unknown = used.filter((name) => !names.includes(name));
  const undocumented = [...names, ...alerts].filter((name) => !manual.includes(`\`${name}\``));
  assert.deepEqual({ unknown, undocumented }, { unknown: [], undocumented: [] });
});

test("every query of the dashboard gives a number", async () => {
  const job = { job_name: "expediter", static_configs: [{ targets: [new URL(gateway.admin).host] }] };
  rig.write("prometheus.yml", JSON.stringify({ global: { scrape_interval: "2s" }, scrape_configs: [job] }));
  const flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"];
  const { found } = await rig.start(["prometheus", ...flags], /"Listening on".* address=(\S+)/, 1);

  /** @type {{panels: {targets?: {expr: string}[]}[]}} */
  const dashboard = JSON.parse(read("configs/grafana.json"));
  const queries = dashboard.panels.flatMap((panel) => panel.targets ?? []).map(({ expr }) => expr);
  assert.ok(queries.length > 0);
  for (const template of queries) {
    const query = template.replaceAll("$pool", ".+").replaceAll("$__rate_interval", "1m");
    await eventually(`${query} gives a number`, async () => {
      const response = await fetch(`http://${found[0]}/api/v1/query?${new URLSearchParams({ query })}`);
      assert.notEqual(response.status, 400, query);
      /** @type {{value: [number, string]}[]} */
      const series = response.ok ? (await response.json()).data.result : [];
      return series.some(({ value }) => Number.isFinite(Number(value[1]))) || traffic();
    });
  }
});
