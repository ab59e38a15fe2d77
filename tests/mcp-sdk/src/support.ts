import assert from "node:assert/strict";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import {
  Client,
  type CallToolRequestOptions,
  type ClientOptions,
} from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { z } from "zod";

const Reply = z.looseObject({
  job: z.string().optional(),
  text: z.string().optional(),
  error: z.object({ code: z.string(), message: z.string() }).optional(),
  notices: z.array(z.looseObject({ job: z.string(), state: z.string(), text: z.string() })),
});

export interface Scopetree {
  client: Client;
  dir: string;
  pid: number;
  configure(config: string): void;
  call(
    name: string,
    input: Record<string, unknown>,
    options?: CallToolRequestOptions,
  ): Promise<z.infer<typeof Reply>>;
}

/** Starts the binary that `SCOPETREE` names, with a scratch home, until the test ends. */
export async function start(
  test: TestContext,
  config: string,
  options: ClientOptions = {},
  flags: string[] = [],
): Promise<Scopetree> {
  const command = process.env.SCOPETREE;
  assert(command, "set SCOPETREE to the path of the binary");
  const dir = mkdtempSync(join(tmpdir(), "scopetree-sdk-"));
  const configure = (text: string): void => writeFileSync(join(dir, "config.toml"), text);
  configure(config);
  const transport = new StdioClientTransport({
    command,
    args: [
      "mcp",
      ...flags,
      "--state",
      join(dir, "state"),
      "--config",
      join(dir, "config.toml"),
      "--cwd",
      dir,
    ],
    env: { HOME: dir, ANTHROPIC_API_KEY: "dummy", OPENAI_API_KEY: "dummy" },
  });
  const client = new Client({ name: "test", version: "1" }, options);
  const errors: Error[] = [];
  client.onerror = (error) => errors.push(error);
  test.after(async () => {
    await client.close();
    rmSync(dir, { recursive: true });
    assert.deepEqual(errors, []);
  });
  await client.connect(transport);
  assert(transport.pid);
  const call: Scopetree["call"] = async (name, input, options) => {
    const result = await client.callTool({ name, arguments: input }, options);
    const reply = Reply.parse(result.structuredContent);
    assert.equal(result.isError, reply.error !== undefined);
    return reply;
  };
  return { client, dir, pid: transport.pid, configure, call };
}

/** Polls until `probe` gives something. */
export async function eventually<T>(
  what: string,
  probe: () => T | Promise<T>,
): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + 60_000; Date.now() < deadline; await sleep(20)) {
    const value = await probe();
    if (value) return value;
  }
  assert.fail(`gave up waiting for ${what}`);
}

/** The number in a file, once it is written. */
export function numberIn(path: string): Promise<number> {
  return eventually(path, () => Number(read(path)));
}

export function isGone(pid: number): boolean {
  return !/\) [^Z]/.test(read(`/proc/${pid}/stat`));
}

function read(path: string): string {
  try {
    return readFileSync(path, "utf8");
  } catch {
    return "";
  }
}
