// An MCP server for a client to bring along.

import { McpServer } from "@modelcontextprotocol/server";
import { serveStdio } from "@modelcontextprotocol/server/stdio";

serveStdio(() => {
  const server = new McpServer({ name: "sample", version: "1" });
  const text = `I am ${process.env.WHO}`;
  server.registerTool("who", {}, () => ({ content: [{ type: "text", text }] }));
  return server;
});
