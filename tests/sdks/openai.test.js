// OpenAI's Node SDK, given only a base URL and a key. rig.py describes the two models.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import OpenAI from "openai";

const PATIENCE_MS = 60_000;
const ANSWER = " the river runs";
const messages = [{ role: "user", content: "Hello" }];
const note = { name: "note", parameters: { type: "object", properties: { text: { type: "string" } } } };

/**
 * Runs a test against a rig of its own.
 * @param {string} name
 * @param {(client: OpenAI, rig: {journal: string, stallingPid: number}) => Promise<void>} body
 */
function withRig(name, body) {
  test(name, { timeout: PATIENCE_MS }, async (context) => {
    const rigProcess = spawn("python3", ["rig.py"], { stdio: ["pipe", "pipe", "inherit"] });
    context.after(() => rigProcess.stdin.end());
    const rig = JSON.parse((await once(createInterface(rigProcess.stdout), "line"))[0]);
    await body(new OpenAI({ baseURL: `${rig.url}/v1`, apiKey: rig.key }), rig);
  });
}

/**
 * Waits for a usage record. It fails once the rig, and so the journal, is gone.
 * @param {{journal: string}} rig
 * @param {string} outcome
 */
async function record({ journal }, outcome) {
  for (;;) {
    const segments = readdirSync(journal).filter((name) => name.endsWith(".jsonl"));
    const lines = segments.flatMap((name) => readFileSync(join(journal, name), "utf8").split("\n").slice(0, -1));
    const found = lines.map((line) => JSON.parse(line)).find((row) => row.outcome === outcome);
    if (found) return found;
    await sleep(10);
  }
}

/** @param {AsyncIterable<any>} stream */
async function collect(stream) {
  const events = [];
  for await (const event of stream) events.push(event);
  return events;
}

const apis = {
  chat: {
    open: (client, model) => client.chat.completions.create({ model, messages, max_tokens: 3, stream: true }),
    text: (chunk) => chunk.choices[0].delta.content,
    async callTool(client, onDelta) {
      const tools = [{ type: "function", function: note }];
      const stream = client.chat.completions.stream({ model: "quick", messages, tools, tool_choice: "required" });
      stream.on("tool_calls.function.arguments.delta", (event) => onDelta(event.arguments_delta));
      return (await stream.finalMessage()).tool_calls[0].function;
    },
  },
  responses: {
    open: (client, model) => client.responses.create({ model, input: "Hello", max_output_tokens: 3, stream: true }),
    text: (event) => event.delta,
    async callTool(client, onDelta) {
      const tools = [{ type: "function", ...note }];
      const stream = client.responses.stream({ model: "quick", input: "Hello", tools, tool_choice: "required" });
      stream.on("response.function_call_arguments.delta", (event) => onDelta(event.delta));
      return (await stream.finalResponse()).output[0];
    },
  },
};

for (const [name, api] of Object.entries(apis)) {
  const ask = async (client) => (await collect(await api.open(client, "quick"))).map(api.text).join("");

  withRig(`${name}: streaming`, async (client, rig) => {
    assert.equal(await ask(client), ANSWER);
    assert.equal((await record(rig, "completed")).output_tokens, 3);
  });

  withRig(`${name}: tool-call deltas`, async (client) => {
    const deltas = [];
    const call = await api.callTool(client, (delta) => deltas.push(delta));
    assert.ok(deltas.length > 2);
    assert.deepEqual([call.name, call.arguments], ["note", deltas.join("")]);
    assert.ok(JSON.parse(call.arguments).text.startsWith(ANSWER));
  });

  withRig(`${name}: a broken stream throws`, async (client, rig) => {
    const stream = await api.open(client, "stalling");
    process.kill(rig.stallingPid, "SIGKILL");
    await assert.rejects(collect(stream), (error) => error instanceof OpenAI.APIError && error.code === "replica_failed");
  });

  withRig(`${name}: a 429 is retried`, async (client, rig) => {
    const holder = await api.open(client, "stalling");
    const answer = ask(client);
    assert.equal((await record(rig, "rejected")).status, 429);
    holder.controller.abort();
    assert.equal(await answer, ANSWER);
  });

  withRig(`${name}: aborting a stream cancels it`, async (client, rig) => {
    (await api.open(client, "stalling")).controller.abort();
    assert.equal((await record(rig, "cancelled")).model, "stalling");
  });
}

withRig("embeddings and models", async (client) => {
  const { data } = await client.embeddings.create({ model: "quick", input: "Hello", dimensions: 8 });
  assert.equal(data[0].embedding.length, 8);
  assert.equal((await client.models.retrieve("org/quick")).id, "org/quick");
});
