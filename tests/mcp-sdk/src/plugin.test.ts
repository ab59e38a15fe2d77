// A server from the official SDK runs as a plugin. `scopetree mcp` passes its tools on.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { fileURLToPath } from "node:url";

import { z } from "zod";

import { eventually, isGone, numberIn, start, type Scopetree } from "./support.js";

const About = z.object({ pids: z.array(z.number()), env: z.record(z.string(), z.string()) });

function entry(extra = ""): string {
  const script = fileURLToPath(new URL("server.js", import.meta.url));
  const [command, args] = [JSON.stringify(process.execPath), JSON.stringify([script])];
  return `[[plugin]]\nid = "mcp"\nname = "sdk"\ncommand = ${command}\nargs = ${args}\n${extra}\n`;
}

async function about({ call }: Scopetree): Promise<z.infer<typeof About>> {
  return About.parse(await call("sdk__about", {}));
}

test("its tools get valid names, and give results and errors", async (t) => {
  const { call, client } = await start(t, entry());
  const add = (await client.listTools()).tools.find((tool) => tool.description === "Adds.");
  assert(add);
  assert.match(add.name, /^sdk__math_add_[0-9a-f]{4}$/);
  assert.equal((await call(add.name, { a: 2, b: 3 })).text, "5");
  assert((await call(add.name, { a: "two" })).error);
  assert.deepEqual((await call("sdk__throw", {})).error, {
    code: "failed",
    message: "out of paper",
  });
});

test("it gets only the keys that its entry passes", async (t) => {
  const { env } = await about(await start(t, entry('pass_env = ["OPENAI_API_KEY"]')));
  assert.deepEqual([env.ANTHROPIC_API_KEY, env.OPENAI_API_KEY], [undefined, "dummy"]);
});

test("it is told of a cancellation", async (t) => {
  const { call, dir } = await start(t, entry());
  const abort = new AbortController();
  const reply = call("sdk__hang", {}, { signal: abort.signal });
  await numberIn(join(dir, "hanging"));
  abort.abort();
  await assert.rejects(reply);
  await numberIn(join(dir, "cancelled"));
});

test("a call that hangs is cancelled at its timeout", async (t) => {
  const { call } = await start(t, entry('call_timeout = "200ms"'));
  assert.match(
    (await call("sdk__hang", {})).error?.message ?? "",
    /no answer or progress for 200ms/,
  );
});

test("a crash is reported with its exit and stderr, and leaves nothing", async (t) => {
  const scopetree = await start(t, entry());
  const { pids } = await about(scopetree);
  const { error } = await scopetree.call("sdk__crash", {});
  assert.match(error?.message ?? "", /"sdk" has exited \(exit status: 7\).*last words/);
  await eventually("its helper to end", () => pids.every(isGone));
  await eventually("the restart", async () => !(await scopetree.call("sdk__about", {})).error);
});

for (const extra of ["", 'env = { ONLY_NEW = "1" }']) {
  test(`a new tool is offered, on ${extra ? "protocol 2026-07-28" : "an older one"}`, async (t) => {
    const { call } = await start(t, entry(extra));
    assert.equal((await call("sdk__grow", {})).text, "done");
    await eventually("the new tool", async () => (await call("sdk__grown", {})).text === "here");
  });
}

test("the official filesystem server's text comes once, and its image as an image", async (t) => {
  const path = "../node_modules/@modelcontextprotocol/server-filesystem/dist/index.js";
  const args = JSON.stringify([fileURLToPath(new URL(path, import.meta.url)), "."]);
  const command = JSON.stringify(process.execPath);
  const config = `[[plugin]]\nid = "mcp"\nname = "files"\ncommand = ${command}\nargs = ${args}`;
  const { client, dir } = await start(t, config, {}, ["--brief"]);
  const read = async (name: string, content: string, tool: string) => {
    writeFileSync(join(dir, name), content);
    return (await client.callTool({ name: tool, arguments: { path: join(dir, name) } })).content;
  };
  const text = await read("note.txt", "once", "files__read_text_file");
  assert.deepEqual(text, [{ type: "text", text: "once" }]);
  const [words, image] = await read("dot.gif", "GIF89a", "files__read_media_file");
  assert.deepEqual(image, { type: "image", data: "R0lGODlh", mimeType: "image/gif" });
  assert.doesNotMatch(JSON.stringify(words), /R0lGODlh/);
});

test("editing its entry restarts it, and leaves nothing", async (t) => {
  const scopetree = await start(t, entry());
  const before = await about(scopetree);
  scopetree.configure(entry('env = { EDITED = "yes" }'));
  await eventually("the restart", async () => (await about(scopetree)).env.EDITED);
  assert(before.pids.every(isGone));
});
