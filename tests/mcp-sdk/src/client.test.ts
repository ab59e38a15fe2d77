// The official client drives `scopetree mcp`, with and without the `initialize` handshake.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import type { ClientOptions } from "@modelcontextprotocol/client";
import { AjvJsonSchemaValidator } from "@modelcontextprotocol/client/validators/ajv";

import { eventually, isGone, numberIn, start } from "./support.js";

const UNTIL_GO = "until [ -e go ]; do sleep 0.02; done";
const protocols: Record<string, ClientOptions> = {
  handshake: { versionNegotiation: { mode: "legacy" } },
  "2026-07-28": { versionNegotiation: { mode: { pin: "2026-07-28" } } },
};

for (const [protocol, options] of Object.entries(protocols)) {
  test(`${protocol}: lists tools whose schemas validate their arguments`, async (t) => {
    const { tools } = await (await start(t, "", options)).client.listTools();
    const names = ["job_input", "job_list", "job_output", "job_stop", "job_wait", "shell"];
    assert.deepEqual(tools.map((tool) => tool.name).sort(), names);
    const ajv = new AjvJsonSchemaValidator();
    const compile = (schema: object) => ajv.getValidator(schema);
    const shell = new Map(tools.map((tool) => [tool.name, compile(tool.inputSchema)])).get("shell");
    assert(shell?.({ command: "true", kind: "service", wait: 2, timeout: "1m" }).valid);
    assert(!shell?.({ command: "true", kind: "other" }).valid);
  });

  test(`${protocol}: runs a command, and refuses with a code`, async (t) => {
    const { call } = await start(t, "", options);
    const reply = await call("shell", { command: "echo größe; exit 3" });
    assert.deepEqual([reply.state, reply.exit_code, reply.text], ["failed", 3, "größe\n"]);
    assert.equal((await call("job_output", { job: "nope" })).error?.code, "unknown_job");
  });

  test(`${protocol}: hears of a background job once`, async (t) => {
    const { call, dir } = await start(t, "", options);
    const { job } = await call("shell", { command: `${UNTIL_GO}; echo done`, background: true });
    writeFileSync(join(dir, "go"), "");
    const notice = await eventually(
      "a notice",
      async () => (await call("job_list", {})).notices[0],
    );
    assert.deepEqual([notice.job, notice.state, notice.text], [job, "completed", "done\n"]);
    assert.deepEqual((await call("job_list", {})).notices, []);
  });

  test(`${protocol}: gets progress during a long call`, async (t) => {
    const { call, dir } = await start(t, "", options);
    const onprogress = (): void => writeFileSync(join(dir, "go"), "");
    assert.equal((await call("shell", { command: UNTIL_GO }, { onprogress })).state, "completed");
  });

  test(`${protocol}: an aborted call stops its command`, async (t) => {
    const { call, dir } = await start(t, "", options);
    const abort = new AbortController();
    const reply = call(
      "shell",
      { command: "echo $$ >pid; exec sleep 300" },
      { signal: abort.signal },
    );
    const pid = await numberIn(join(dir, "pid"));
    abort.abort();
    await assert.rejects(reply);
    await eventually("the command to end", () => isGone(pid));
  });

  test(`${protocol}: is told when the config changes the tools`, async (t) => {
    let names: string[] = [];
    const { client, configure } = await start(t, "", {
      ...options,
      listChanged: {
        tools: { onChanged: (_, tools) => (names = tools?.map((tool) => tool.name) ?? []) },
      },
    });
    assert.equal((await client.listTools()).tools.length, 6);
    configure('[[plugin]]\nid = "shell"\n');
    await eventually("the new list", () => names.join() === "shell");
  });

  test(`${protocol}: closing ends the server and its jobs`, async (t) => {
    const { call, client, dir, pid } = await start(t, "", options);
    await call("shell", { command: "setsid sleep 300 & echo $! >pid; wait", background: true });
    const job = await numberIn(join(dir, "pid"));
    await client.close();
    await eventually("both to end", () => isGone(pid) && isGone(job));
  });
}
