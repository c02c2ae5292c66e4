import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { chromium } from "playwright-core";

const OFFLINE = ["gpu", "quic", "background-networking", "component-update", "sync"].map((part) => `--disable-${part}`);

export function launch() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();
  return chromium.launch({ executablePath, args: OFFLINE });
}

/**
 * Waits for something, and checks that it needs no scrolling sideways at either width.
 * @param {import("playwright-core").Locator} locator
 */
export async function see(locator) {
  for (const width of [1280, 390]) {
    await locator.page().setViewportSize({ width, height: 800 });
    const box = await locator.boundingBox();
    assert.ok(box && box.x >= 0 && box.x + box.width <= width, `${locator} at ${width} px: ${JSON.stringify(box)}`);
    assert.ok(await locator.evaluate((element) => element.scrollWidth <= element.clientWidth + 1));
  }
  return locator.innerText();
}
