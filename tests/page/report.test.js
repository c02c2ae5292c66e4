// The load generator's HTML report, on a desktop and on a phone.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { after, test } from "node:test";
import { launch, see } from "./browser.js";
import { BINARY, Rig } from "./rig.js";

const rig = new Rig();
const browser = await launch();
after(async () => {
  await browser.close();
  rig.stop();
});

test("the report shows all that its JSON says, and its chart has the target of its text", async () => {
  const pool = await rig.simulate("m", 1, "--fixed-pace=0", "--ttft=400ms");
  const url = /http:[^"]+/.exec(pool)?.[0] ?? "";
  const file = `${rig.folder}/report.html`;
  const flags = "--rate 10 --even --duration 500ms --prompt-tokens 9000 --output-tokens 3 --json --html".split(" ");
  const report = JSON.parse(execFileSync(BINARY, ["loadgen", url, ...flags, file], { encoding: "utf8" }));
  const page = await browser.newPage();
  await page.goto(`file://${file}`);

  assert.ok((await see(page.locator(".verdict"))).endsWith(report.verdict.text));
  const facts = await see(page.locator("dl"));
  for (const fact of [report.started, url, report.workload, "TTFT 900 ms"]) assert.ok(facts.includes(fact), fact);
  const longest = page.locator("tr", { hasText: "TTFT" }).locator("[data-label=max]");
  assert.equal(await see(longest), report.ttft_ms.max.toFixed(2));
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 390);

  // The last black line is a tick below the zero, and the top of the distribution gives the scale.
  const chart = page.locator("figure", { hasText: "TTFT" }).first();
  const heights = async (/** @type {string} */ colour) => {
    const points = (await chart.locator(`polyline[stroke="${colour}"]`).last().getAttribute("points")) ?? "";
    return points
      .trim()
      .split(" ")
      .map((point) => Number(point.split(",")[1]));
  };
  const [axis, times, target] = await Promise.all([heights("#000000"), heights("#4A7DE8"), heights("#8892A0")]);
  const zero = Math.min(...axis) - 1;
  const targetMs = (report.ttft_ms.max * (zero - Math.min(...target))) / (zero - Math.min(...times));
  assert.ok(targetMs > 800 && targetMs < 1000, String(targetMs));
});
