import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { existsSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";

import { GATED, background, call, eventually, sandbox, type Sandbox } from "./support.js";

const ACPX = join(import.meta.dirname, "../node_modules/.bin/acpx");

interface Run {
  /** Stdout and stderr so far. */
  shown(): string;
  done: Promise<string>;
}

function acpx(box: Sandbox, ...args: string[]): Run {
  const agent = ["--agent", box.command.join(" "), "--ttl", "1"];
  const child = execFile(ACPX, [...agent, ...args], { cwd: box.dir, env: box.env });
  child.stdin?.end();
  let shown = "";
  for (const stream of [child.stdout, child.stderr]) stream?.on("data", (text) => (shown += text));
  const done = new Promise<string>((resolve) => child.on("close", () => resolve(shown)));
  return { shown: () => shown, done };
}

function untilHeld(run: Run): Promise<unknown> {
  return eventually("the hold", () => run.shown().includes("Waiting for echo"));
}

test("a held turn ends with the job's result", async (t) => {
  const box = await sandbox(t);
  box.onEnd(box.openGate);
  const run = acpx(box, "--approve-all", "exec", background(GATED));
  await untilHeld(run);
  assert.doesNotMatch(run.shown(), /end_turn/);
  box.openGate();
  assert.match(await run.done, /heard: <job-notice>[^]*42 sheep\\n[^]*\[done\] end_turn/);
});

test("a refused call does not run, and a malformed prompt is an error", async (t) => {
  const box = await sandbox(t);
  const shown = await acpx(box, "--deny-all", "exec", call("shell", { command: "touch x" })).done;
  assert.match(shown, /the user refused/);
  assert(!existsSync(join(box.dir, "x")));
  const image = JSON.stringify([{ type: "image", mimeType: "image/png", data: "AAAA" }]);
  writeFileSync(join(box.dir, "prompt.json"), image);
  assert.match(await acpx(box, "exec", "--file", "prompt.json").done, /must be a PNG/);
});

test("of two sessions, one is cancelled during its hold, and later reloaded", async (t) => {
  const box = await sandbox(t);
  box.onEnd(box.openGate);
  for (const name of ["one", "two"]) await acpx(box, "sessions", "new", "--name", name).done;
  const held = acpx(box, "--approve-all", "prompt", "-s", "one", background(GATED));
  await untilHeld(held);
  assert.match(await acpx(box, "prompt", "-s", "two", "hello").done, /heard: hello/);
  await acpx(box, "cancel", "-s", "one").done;
  assert.match(await held.done, /\[done\] cancelled/);

  await eventually("the agents to exit", () => box.processes().length === 0);
  const recalled = await acpx(box, "prompt", "-s", "one", "recall").done;
  assert.match(recalled, /heard: call shell [^]*"state":"stopped"/);
});
