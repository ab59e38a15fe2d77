import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, mkdtempSync, readFileSync, readdirSync } from "node:fs";
import { realpathSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import type { TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

/** Shell text that says it has started, and waits until the test opens the gate. */
export const GATED = "echo > started; until [ -e gate ]; do sleep 0.02; done; echo 42 sheep";

/** A prompt that makes the model call a tool. */
export function call(tool: string, input: object): string {
  return `call ${tool} ${JSON.stringify(input)}`;
}

export function background(command: string): string {
  return call("shell", { command, background: true });
}

/** A scratch home and working directory, and a model on loopback, until the test ends. */
export interface Sandbox {
  dir: string;
  /** The binary that `SCOPETREE` names, and the arguments that serve ACP with that model. */
  command: [string, ...string[]];
  env: Record<string, string>;
  /** Runs `end` before the test waits for the processes to go. */
  onEnd(end: () => unknown): void;
  openGate(): void;
  untilStarted(): Promise<unknown>;
  /** The ids of the live processes that were started in it. */
  processes(): string[];
}

export async function sandbox(test: TestContext): Promise<Sandbox> {
  const binary = process.env.SCOPETREE;
  assert(binary, "set SCOPETREE to the path of the binary");
  const dir = realpathSync(mkdtempSync(join(tmpdir(), "acp-")));
  const model = createServer(async (request, response) => {
    const { messages } = (await json(request)) as { messages: Message[] };
    if (textOf(messages.at(-1)) === "fail") {
      response.writeHead(400).end(JSON.stringify({ error: { message: "out of paper" } }));
      return;
    }
    const delta = reply(messages);
    const finish_reason = "content" in delta ? "stop" : "tool_calls";
    const chunk = { id: "1", model: "mock", choices: [{ index: 0, delta, finish_reason }] };
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.end(`data: ${JSON.stringify(chunk)}\n\ndata: [DONE]\n\n`);
  });
  await once(model.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(model.address() as AddressInfo).port}/v1/`;
  const processes = (): string[] =>
    readdirSync("/proc").filter((pid) => environment(pid).includes(`HOME=${dir}`));
  const endings: (() => unknown)[] = [];
  test.after(async () => {
    for (const end of endings) await end();
    model.close().closeAllConnections();
    await eventually("the sandbox to empty", () => processes().length === 0);
    rmSync(dir, { recursive: true });
  });
  return {
    dir,
    command: [binary, "acp", "--model", "openai::mock", "--base-url", url],
    env: { HOME: dir, PATH: process.env.PATH ?? "", OPENAI_API_KEY: "dummy" },
    onEnd: (end) => void endings.push(end),
    openGate: () => writeFileSync(join(dir, "gate"), ""),
    untilStarted: () => eventually("the command", () => existsSync(join(dir, "started"))),
    processes,
  };
}

export async function eventually<T>(what: string, probe: () => T): Promise<NonNullable<T>> {
  const deadline = Date.now() + 60_000;
  let found = probe();
  for (; !found; found = probe()) {
    assert(Date.now() < deadline, `gave up waiting for ${what}`);
    await sleep(20);
  }
  return found;
}

interface Message {
  role: string;
  content: string | { type: string; text?: string }[] | null;
}

function textOf(message: Message | undefined): string {
  const content = message?.content ?? "";
  if (typeof content === "string") return content;
  return content.map((part) => part.text ?? `[${part.type}]`).join("");
}

/** Makes the call that a prompt asks for, lists the prompts on `recall`, and echoes the rest. */
function reply(messages: Message[]): { content: string } | { tool_calls: object[] } {
  const last = textOf(messages.at(-1));
  const [, name, input] = /^call (\S+) (.*)$/m.exec(last) ?? [];
  if (name) {
    // Some servers give every call the same id.
    const id = "call_0";
    return {
      tool_calls: [{ index: 0, id, type: "function", function: { name, arguments: input } }],
    };
  }
  const prompts = messages.filter((message) => message.role === "user").map(textOf);
  return { content: `heard: ${last.endsWith("recall") ? prompts.join(" | ") : last}` };
}

function environment(pid: string): string[] {
  try {
    return readFileSync(`/proc/${pid}/environ`, "utf8").split("\0");
  } catch {
    return [];
  }
}
