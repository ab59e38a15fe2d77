import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { test } from "node:test";

import type * as acp from "@agentclientprotocol/sdk";

import { Editor } from "./editor.js";
import { GATED, background, call, eventually, sandbox } from "./support.js";

const PNG =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";

function outcome(response: acp.PromptResponse): { released: string; abandoned: string[] } {
  return response._meta?.scopetree as ReturnType<typeof outcome>;
}

test("a turn stays open while its job runs, and another session goes on meanwhile", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box, "--allow", "shell");
  const [held, other] = await Promise.all([editor.open(), editor.open()]);
  let hasEnded = false;
  const turn = editor.prompt(held, background(GATED)).finally(() => (hasEnded = true));
  assert.match((await editor.untilHeld(held)).title ?? "", /until \[ -e gate \]/);

  assert.equal((await editor.prompt(other, "hello")).stopReason, "end_turn");
  assert.equal(editor.said(other), "heard: hello");
  await assert.rejects(editor.prompt(held, "too soon"), /is answering a prompt/);
  assert(!hasEnded);

  box.openGate();
  const response = await turn;
  assert.deepEqual([response.stopReason, outcome(response).released], ["end_turn", "settled"]);
  assert.match(editor.said(held), /<job-notice>[^]*42 sheep\\n/);
  const statuses = editor.calls(held).map((call) => call.status);
  assert.deepEqual(statuses, ["completed", "completed", "completed"]);
});

test("a call waits for permission, and `always` covers only its commands", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box);
  const id = await editor.open();
  const run = async (command: string, option: string): Promise<void> => {
    editor.choose = ({ toolCall }) => {
      assert.equal(editor.calls(id).at(-1)?.toolCallId, toolCall.toolCallId);
      return option;
    };
    await editor.prompt(id, call("shell", { command }));
  };
  await run("touch refused", "reject");
  await run("touch allowed", "allow");
  await run("echo one", "always");
  await run("echo two", "reject");
  await run("touch later", "no such option");

  const asked = editor.questions.map((question) => question.toolCall.title);
  assert.deepEqual(asked, ["touch refused", "touch allowed", "echo one", "touch later"]);
  const made = ["refused", "allowed", "later"].filter((name) => existsSync(join(box.dir, name)));
  assert.deepEqual(made, ["allowed"]);
  const statuses = editor.calls(id).map((call) => call.status);
  assert.deepEqual(statuses, ["failed", "completed", "completed", "completed", "failed"]);
});

test("a cancel during a hold stops the job, and the next prompt hears of that", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box, "--allow", "shell");
  const sessionId = await editor.open();
  const turn = editor.prompt(sessionId, background(GATED));
  await Promise.all([editor.untilHeld(sessionId), box.untilStarted()]);
  await editor.agent.notify("session/cancel", { sessionId });

  const response = await turn;
  assert.deepEqual([response.stopReason, outcome(response).abandoned.length], ["cancelled", 1]);
  assert.deepEqual(box.processes(), [String(editor.process.pid)]);
  assert(editor.calls(sessionId).every((call) => call.status !== "in_progress"));
  assert.equal((await editor.prompt(sessionId, "and now?")).stopReason, "end_turn");
  assert.match(editor.said(sessionId), /"state":"stopped"[^]*and now\?/);
});

test("a cancel ends a question, and a command that shows its output", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box);
  const sessionId = await editor.open();
  const cancel = async (command: string, isReady: () => unknown): Promise<void> => {
    const turn = editor.prompt(sessionId, call("shell", { command }));
    await eventually(command, isReady);
    await editor.agent.notify("session/cancel", { sessionId });
    assert.equal((await turn).stopReason, "cancelled");
    assert.equal(editor.calls(sessionId).at(-1)?.status, "failed");
  };
  await cancel(`expr 600 + 7; ${GATED}`, () =>
    JSON.stringify(editor.updates).includes("\\n607\\n"),
  );
  editor.choose = () => new Promise(() => {});
  await cancel("true", () => editor.questions.length === 2);
});

test("the ceiling, a limit and a model's error each say so", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box, "--allow", "shell", "--ceiling", "0");
  const id = await editor.open();
  assert.equal(outcome(await editor.prompt(id, background(GATED))).released, "ceiling");
  assert.match(editor.said(id), /> This answer is not final: the ceiling ran out/);
  await assert.rejects(editor.prompt(await editor.open(), "fail"), /out of paper/);

  const limited = await Editor.start(box, "--max-turns", "1");
  const response = await limited.prompt(await limited.open(), call("job_list", {}));
  assert.equal(response.stopReason, "max_turn_requests");
});

test("a new process loads a session with its prompts, images, calls and notices", async (t) => {
  const box = await sandbox(t);
  const first = await Editor.start(box, "--allow", "shell");
  const id = await first.open();
  const image = { type: "image", data: PNG, mimeType: "image/png" } as const;
  const file = { type: "resource", resource: { uri: "file:///a.txt", text: "apples" } } as const;
  await first.prompt(id, "look at ", file, image);
  assert(["apples", "[image_url]"].every((part) => first.said(id).includes(part)));
  const turn = first.prompt(id, background(GATED));
  await first.untilHeld(id);
  box.openGate();
  await turn;
  const second = await Editor.start(box);
  await assert.rejects(second.load(id), /is open in another host/);
  assert.equal(await first.leave(), 0);

  await second.open();
  const { sessions } = await second.agent.request("session/list", { cwd: box.dir });
  assert.deepEqual(
    sessions.map((session) => [session.sessionId, session.title?.slice(0, 7)]),
    [[id, "look at"]],
  );
  await second.load(id);
  const kinds = second.updatesOf(id).map((update) => update.sessionUpdate.split("_")[0]);
  assert.equal(kinds.join(" "), "user user agent user tool tool agent tool agent");
  assert(JSON.stringify(second.updates).includes(PNG));
  assert.equal(second.said(id), first.said(id));
  await second.prompt(id, "recall");
  assert.match(second.said(id), /look at .*[^]*\| recall$/);
});

test("each session gets its own MCP servers, which end with it", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box, "--allow", "all");
  const server = (who: string): acp.McpServer => ({
    name: "My Tools",
    command: process.execPath,
    args: [join(import.meta.dirname, "mcp-server.js")],
    env: [{ name: "WHO", value: who }],
  });
  const broken = { name: "broken", command: "/no/such/program", args: [], env: [] };
  const ids = [await editor.open([server("one")]), await editor.open([server("two"), broken])];
  for (const id of ids) await editor.prompt(id, call("My_Tools__who", {}));
  const [one, two] = ids.map((id) => editor.said(id));
  assert.equal(one, "heard: I am one");
  assert.match(two ?? "", /plugin `mcp:broken` failed[^]*I am two/);

  for (const sessionId of ids) await editor.agent.request("session/close", { sessionId });
  assert.deepEqual(box.processes(), [String(editor.process.pid)]);
  await assert.rejects(editor.prompt(ids[0] ?? "", "hello"), /is not open/);
});

test("an MCP server over HTTP gets the client's headers, and may fail alone", async (t) => {
  const tokens = new Set<string | undefined>();
  const http = createServer((request, response) => {
    tokens.add(request.headers.authorization);
    response.writeHead(401).end();
  });
  await once(http.listen(0, "127.0.0.1"), "listening");
  t.after(() => http.close());
  const url = `http://127.0.0.1:${(http.address() as AddressInfo).port}/mcp`;
  const headers = [{ name: "Authorization", value: "Bearer sesame" }];
  const editor = await Editor.start(await sandbox(t));
  const id = await editor.open([{ type: "http", name: "remote", url, headers }]);
  await editor.prompt(id, "hello");
  assert.deepEqual([...tokens], ["Bearer sesame"]);
  assert.match(editor.said(id), /refused the Authorization header[^]*heard: hello/);
});

for (const [how, code] of [["closing stdin", 0] as const, ["SIGTERM", 143] as const]) {
  test(`${how} during a hold leaves no process`, async (t) => {
    const box = await sandbox(t);
    const editor = await Editor.start(box, "--allow", "shell");
    const id = await editor.open();
    editor.prompt(id, background(`(setsid sleep 600 &); ${GATED}`)).catch(() => {});
    await Promise.all([editor.untilHeld(id), box.untilStarted()]);
    if (how === "SIGTERM") editor.process.kill();
    else editor.process.stdin.end();
    assert.equal((await once(editor.process, "exit"))[0], code);
    assert.deepEqual(box.processes(), []);
  });
}

test("a bad request gets an error that names the cause", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box);
  const id = await editor.open();
  const image = (data: string) => ({ type: "image", data, mimeType: "image/png" }) as const;
  await assert.rejects(editor.prompt(id, " "), /the prompt is empty/);
  await assert.rejects(editor.prompt(id, "see", image("?")), /not base64/);
  await assert.rejects(editor.prompt(id, "see", image("AAAA")), /must be a PNG/);
  await assert.rejects(editor.prompt(id, "hear", { ...image(PNG), type: "audio" }), /only text/);
  await assert.rejects(editor.prompt(id, "x".repeat(9 << 20)), /limit of \d+ bytes in a prompt/);
  await assert.rejects(editor.load("ses_none"), /there is no session/);
  const relative = editor.agent.request("session/new", { cwd: ".", mcpServers: [] });
  await assert.rejects(relative, /not the absolute path/);
  assert.equal((await editor.prompt(id, "still here?")).stopReason, "end_turn");
});

test("a malformed line is answered, under its id if it has one", async (t) => {
  const box = await sandbox(t);
  const [binary, ...args] = box.command;
  const agent = spawn(binary, args, { env: box.env, stdio: ["pipe", "pipe", "inherit"] });
  box.onEnd(() => agent.stdin.end());
  const replies = createInterface(agent.stdout)[Symbol.asyncIterator]();
  const request = (id: number, method: string, params: string): string =>
    `{"jsonrpc":"2.0","id":${id},"method":"${method}","params":${params}}`;
  const cases: [string | Buffer, number | null, number | undefined][] = [
    [`\ufeff${request(1, "initialize", '{"protocolVersion":1}')}\r`, 1, undefined],
    ["\nnot json", null, -32700],
    [Buffer.from([0xff, 0xfe]), null, -32700],
    ["[]", null, -32600],
    [request(2, "no/such", "{}"), 2, -32601],
    [request(3, "session/new", '{"cwd":5}'), 3, -32602],
    [request(4, "session/new", '{"cwd":"\\ud83d"}'), 4, -32700],
    [request(5, "session/new", `[${"{},".repeat(800_000)}{}]`), 5, -32700],
    [request(6, "session/new", "[".repeat(100_000)), 6, -32700],
    [request(7, "session/new", `"${"x".repeat(33 << 20)}"`), 7, -32700],
    [request(8, "session/new", JSON.stringify({ cwd: box.dir, mcpServers: [] })), 8, undefined],
  ];
  for (const [line, id, code] of cases) {
    agent.stdin.write(line);
    agent.stdin.write("\n");
    const reply = JSON.parse((await replies.next()).value);
    assert.deepEqual([reply.id, reply.error?.code], [id, code], JSON.stringify(reply));
  }
});

test("a subagent's calls are shown and asked about, and its words come back as its answer", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box);
  const id = await editor.open();
  await editor.prompt(id, call("subagent", { prompt: call("shell", { command: "expr 600 + 7" }) }));
  const inner = editor.calls(id)[1];
  assert.deepEqual([inner?.title, inner?.status], ["(subagent) expr 600 + 7", "completed"]);
  assert.equal(editor.questions[0]?.toolCall.toolCallId, inner?.toolCallId);
  assert.match(editor.said(id), /^heard: (\[.*\]\n)?heard: 607/);
});

test("a service holds no turn, and its end is shown once between prompts", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box, "--allow", "shell");
  const id = await editor.open();
  await editor.prompt(id, call("shell", { command: GATED, background: true, kind: "service" }));
  box.openGate();
  await eventually("the notice's turn", () => editor.said(id).includes("</job-notice>"));
  await editor.prompt(id, "next");
  assert.equal(editor.said(id).match(/heard: /g)?.length, 3);
  assert.equal(editor.calls(id).length, 2);
});

test("a client that has stopped reading can still leave", async (t) => {
  const box = await sandbox(t);
  const editor = await Editor.start(box, "--allow", "shell");
  const id = await editor.open();
  await editor.prompt(id, call("shell", { command: GATED, background: true, kind: "service" }));
  editor.stopReading();
  // The call's update alone is more than a pipe holds.
  const command = `: ${"x".repeat(100_000)}; touch stalled; sleep 600`;
  editor.prompt(id, call("shell", { command })).catch(() => {});
  await eventually("the command", () => existsSync(join(box.dir, "stalled")));
  assert.equal(await editor.leave(), 0);
  assert.deepEqual(box.processes(), []);
});
