// A server from the official SDK, for scopetree to run as a plugin.

import { spawn } from "node:child_process";
import { writeFileSync } from "node:fs";

import { McpServer, type CallToolResult } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";
import { z } from "zod";

const helper = spawn("sleep", ["300"], { detached: true, stdio: "ignore" });

function text(text: string): CallToolResult {
  return { content: [{ type: "text", text }] };
}

const legacy = process.env.ONLY_NEW ? "reject" : "serve";

function create(): McpServer {
  const server = new McpServer({ name: "sample", version: "1" });
  const inputSchema = z.object({ a: z.number(), b: z.number() });
  server.registerTool("math.add", { description: "Adds.", inputSchema }, ({ a, b }) =>
    text(`${a + b}`),
  );
  server.registerTool("about", {}, () => {
    const about = { pids: [process.pid, helper.pid], env: { ...process.env } };
    return { ...text(JSON.stringify(about)), structuredContent: about };
  });
  server.registerTool("throw", {}, () => {
    throw new Error("out of paper");
  });
  server.registerTool("hang", {}, (context) => {
    context.mcpReq.signal.addEventListener("abort", () => writeFileSync("cancelled", "1"));
    writeFileSync("hanging", "1");
    return new Promise<never>(() => {});
  });
  server.registerTool("crash", {}, () => {
    console.error("last words");
    process.exit(7);
  });
  server.registerTool("grow", {}, () => {
    server.registerTool("grown", {}, () => text("here"));
    return text("done");
  });
  return server;
}

serveStdio(create, { legacy });
