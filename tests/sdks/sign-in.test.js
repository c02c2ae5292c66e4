// Sign-in against a real OpenID Connect provider, with OpenAI's SDK taking its tokens as keys.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";
import Provider from "oidc-provider";
import OpenAI from "openai";

const PATIENCE_MS = 60_000;
const MIN_FETCH_PAUSE_MS = 3000;
const ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA"];

function signingKey(kid, type = "rsa", options = { modulusLength: 2048 }) {
  return { ...generateKeyPairSync(type, options).privateKey.export({ format: "jwk" }), kid };
}

/** The provider's keys are fixed when it starts, so a rotation starts another behind the same port. */
class Company {
  keyFetches = 0;

  async start(context, keys) {
    this.server = createServer((request, response) => {
      if (request.url === "/jwks") this.keyFetches += 1;
      this.handle(request, response);
    });
    await once(this.server.listen(0, "127.0.0.1"), "listening");
    context.after(() => this.stop());
    this.issuer = `http://127.0.0.1:${this.server.address().port}`;
    this.rotate(keys);
    return this;
  }

  /** The first key that fits signs. */
  rotate(keys) {
    const client = { client_id: "ada", client_secret: "secret", grant_types: ["client_credentials"] };
    const getResourceServerInfo = ({ oidc }, resource) => ({
      scope: "",
      audience: new URL(resource).pathname,
      accessTokenFormat: "jwt",
      jwt: { sign: { alg: oidc.body.alg } },
    });
    const provider = new Provider(this.issuer, {
      jwks: { keys },
      clients: [{ ...client, redirect_uris: [], response_types: [] }],
      features: {
        devInteractions: { enabled: false },
        clientCredentials: { enabled: true },
        resourceIndicators: { enabled: true, getResourceServerInfo },
      },
      extraTokenClaims: () => ({ team: "research" }),
      ttl: { ClientCredentials: 600 },
    });
    this.handle = provider.callback();
  }

  async token({ alg = "RS256", audience = "expediter" } = {}) {
    const reply = await fetch(`${this.issuer}/token`, {
      method: "POST",
      headers: { authorization: `Basic ${btoa("ada:secret")}` },
      body: new URLSearchParams({ grant_type: "client_credentials", resource: `urn:${audience}`, alg }),
    });
    const body = await reply.json();
    assert.ok(body.access_token, JSON.stringify(body));
    return body.access_token;
  }

  stop() {
    this.server.close();
    this.server.closeAllConnections();
  }
}

/** Starts the binary, and gives the address that ends its first line. */
async function launch(context, ...flags) {
  const options = { env: { HF_HUB_OFFLINE: "1" }, stdio: ["ignore", "pipe", "inherit"] };
  const child = spawn(process.env.EXPEDITER, flags, options);
  const exited = once(child, "exit");
  const kill = () => child.kill("SIGKILL") && exited;
  context.after(kill);
  const [line] = await once(createInterface(child.stdout), "line");
  return { url: line.split(" ").at(-1), kill };
}

/** Gives a function that starts a gateway, each time on the same files. */
async function prepare(context, company) {
  const replica = await launch(context, "sim", "--listen", "127.0.0.1:0", "--model", "m", "--fixed-pace", "0");
  const folder = mkdtempSync(join(tmpdir(), "sign-in-"));
  process.on("exit", () => rmSync(folder, { recursive: true }));
  const path = join(folder, "expediter.toml");
  writeFileSync(
    path,
    `server = { listen = "127.0.0.1:0", admin = "127.0.0.1:0", state = "state" }
     shards.max_backlog = "60s"
     poller.timeout = "10s"
     log.level = "error"
     pools.m = { model = "m", replicas = ["${replica.url}"] }
     sign_in = { issuer = "${company.issuer}", audience = "expediter", tenant_claim = "team" }
     [tenants.research]`,
  );
  return () => launch(context, "serve", "--config", path);
}

async function ask(gateway, apiKey) {
  const client = new OpenAI({ baseURL: `${gateway.url}/v1`, apiKey, maxRetries: 0 });
  const messages = [{ role: "user", content: "Hello" }];
  const answer = await client.chat.completions.create({ model: "m", messages, max_tokens: 3 });
  assert.equal(answer.choices[0].message.content, " the river runs");
}

function withKid(token, kid) {
  const header = Buffer.from(JSON.stringify({ alg: "RS256", kid })).toString("base64url");
  return header + token.slice(token.indexOf("."));
}

test("tokens work through a rotation, an outage and a restart", { timeout: PATIENCE_MS }, async (context) => {
  const [old, present] = [signingKey("old"), signingKey("present")];
  const curves = ["P-256", "P-384"].map((namedCurve) => signingKey(namedCurve, "ec", { namedCurve }));
  const others = [...curves, signingKey("edwards", "ed25519", {})];
  const company = await new Company().start(context, [old, ...others]);
  const startGateway = await prepare(context, company);
  const began = Date.now();
  let gateway = await startGateway();

  for (const alg of ALGORITHMS) {
    const token = await company.token({ alg });
    await ask(gateway, token);
    const [header, , signature] = token.split(".");
    const [, otherClaims] = (await company.token({ alg })).split(".");
    await assert.rejects(ask(gateway, `${header}.${otherClaims}.${signature}`), /401 .* signature is not valid/);
  }
  await assert.rejects(ask(gateway, await company.token({ audience: "wiki" })), /401 .* audience/);
  const oldToken = await company.token();
  await ask(gateway, oldToken);

  // A new key is fetched when its first token comes, although forged tokens ask for fetches too.
  company.rotate([present, ...others]);
  const [token, unseen, afterRestart] = [await company.token(), await company.token(), await company.token()];
  const forge = (kid) => assert.rejects(ask(gateway, withKid(token, `${kid}`)), /401 .* present keys/);
  await Promise.all([...Array.from(Array(40).keys(), forge), ask(gateway, token)]);
  assert.ok(company.keyFetches <= 1 + (Date.now() - began) / MIN_FETCH_PAUSE_MS, `${company.keyFetches} fetches`);

  // The old key has been withdrawn, which ends even a token that was let in before.
  await assert.rejects(ask(gateway, oldToken), /401 .* present keys/);

  company.stop();
  await ask(gateway, token);
  await ask(gateway, unseen);

  await gateway.kill();
  gateway = await startGateway();
  await ask(gateway, afterRestart);
});
