// Servers from the official SDK run as plugins over streamable HTTP.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { test, type TestContext } from "node:test";

import { NodeStreamableHTTPServerTransport, toNodeHandler } from "@modelcontextprotocol/node";
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";

import { eventually, start, type Scopetree } from "./support.js";

type Handle = (request: IncomingMessage, response: ServerResponse) => Promise<void>;

/** Serves `handle` behind the token that `start` puts in `OPENAI_API_KEY`, and connects to it. */
async function connect(t: TestContext, handle: Handle): Promise<Scopetree> {
  const server = createServer((request, response) => {
    if (request.headers.authorization === "Bearer dummy") void handle(request, response);
    else response.writeHead(401).end();
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/mcp`;
  const entry = `id = "mcp"\nname = "web"\nurl = "${url}"\ntoken_env = "OPENAI_API_KEY"`;
  const scopetree = await start(t, `[[plugin]]\n${entry}\n`);
  t.after(() => server.close().closeAllConnections());
  return scopetree;
}

function serverWith(tools: string[]): McpServer {
  const server = new McpServer({ name: "web", version: "1" }, { instructions: "Speak up." });
  tools.forEach((name) => addTool(server, name));
  return server;
}

function addTool(server: McpServer, name: string): void {
  server.registerTool(name, { inputSchema: z.object({ word: z.string() }) }, ({ word }) => ({
    content: [{ type: "text", text: `${name} ${word}` }],
  }));
}

async function shout({ call }: Scopetree, tool: string): Promise<string | undefined> {
  return (await call(`web__${tool}`, { word: "größe" })).text;
}

for (const legacy of ["reject", "stateless"] as const) {
  test(`protocol 2026-07-28, with older ones set to ${legacy}`, async (t) => {
    const tools = ["echo"];
    const handler = createMcpHandler(() => serverWith(tools), { legacy });
    const scopetree = await connect(t, toNodeHandler(handler));
    t.after(() => handler.close());
    assert.match(scopetree.client.getInstructions() ?? "", /Speak up/);
    assert.equal(await shout(scopetree, "echo"), "echo größe");
    for (const name of ["second", "third"]) {
      tools.push(name);
      handler.notify.toolsChanged();
      await eventually("the new tool", () => shout(scopetree, name));
    }
  });
}

test("the initialize handshake, with sessions that change and expire", async (t) => {
  const sessions = new Map<string, NodeStreamableHTTPServerTransport>();
  let server = serverWith([]);
  let tools = ["echo"];
  let listeners = 0;
  const scopetree = await connect(t, async (request, response) => {
    const id = request.headers["mcp-session-id"];
    if (typeof id === "string") {
      if (request.method === "GET") listeners++;
      return (
        sessions.get(id)?.handleRequest(request, response) ?? void response.writeHead(404).end()
      );
    }
    const transport: NodeStreamableHTTPServerTransport = new NodeStreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => void sessions.set(id, transport),
      onsessionclosed: (id) => void sessions.delete(id),
    });
    server = serverWith(tools);
    await server.connect(transport);
    await transport.handleRequest(request, response);
  });
  await eventually("its stream", () => listeners);
  assert.equal(await shout(scopetree, "echo"), "echo größe");
  addTool(server, "second");
  await eventually("the new tool", () => shout(scopetree, "second"));

  sessions.clear();
  tools = ["echo", "third"];
  assert.equal(await shout(scopetree, "echo"), "echo größe");
  await eventually("the new session's tool", () => shout(scopetree, "third"));
  scopetree.configure("");
  await eventually("the session's end", () => sessions.size === 0);
});
