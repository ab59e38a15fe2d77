// `scopetree acp` behind the official SDK's client.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { PassThrough, Readable, Writable } from "node:stream";

import * as acp from "@agentclientprotocol/sdk";

import { eventually, type Sandbox } from "./support.js";

type Choose = (request: acp.RequestPermissionRequest) => string | Promise<string>;

export class Editor {
  readonly updates: acp.SessionNotification[] = [];
  readonly questions: acp.RequestPermissionRequest[] = [];
  readonly process;
  readonly agent: acp.ClientContext;
  /** Gives the id of the option to answer a permission request with. */
  choose: Choose = () => "allow";

  private constructor(
    private readonly box: Sandbox,
    flags: string[],
  ) {
    const [binary, ...args] = box.command;
    this.process = spawn(binary, [...args, ...flags], {
      env: box.env,
      stdio: ["pipe", "pipe", "inherit"],
    });
    box.onEnd(() => this.process.stdin.end());
    const output = Readable.toWeb(
      this.process.stdout.pipe(new PassThrough()),
    ) as ReadableStream<Uint8Array>;
    this.agent = acp
      .client({ name: "test" })
      .onNotification("session/update", ({ params }) => void this.updates.push(params))
      .onRequest("session/request_permission", async ({ params }) => {
        this.questions.push(params);
        return { outcome: { outcome: "selected", optionId: await this.choose(params) } };
      })
      .connect(acp.ndJsonStream(Writable.toWeb(this.process.stdin), output)).agent;
  }

  static async start(box: Sandbox, ...flags: string[]): Promise<Editor> {
    const editor = new Editor(box, flags);
    await editor.agent.request("initialize", { protocolVersion: acp.PROTOCOL_VERSION });
    return editor;
  }

  async open(mcpServers: acp.McpServer[] = []): Promise<string> {
    return (await this.agent.request("session/new", { cwd: this.box.dir, mcpServers })).sessionId;
  }

  async load(sessionId: string): Promise<void> {
    await this.agent.request("session/load", { sessionId, cwd: this.box.dir, mcpServers: [] });
  }

  prompt(
    sessionId: string,
    text: string,
    ...more: acp.ContentBlock[]
  ): Promise<acp.PromptResponse> {
    const prompt: acp.ContentBlock[] = [{ type: "text", text }, ...more];
    return this.agent.request("session/prompt", { sessionId, prompt });
  }

  stopReading(): void {
    this.process.stdout.unpipe().pause();
  }

  /** Closes stdin, and gives the exit code. */
  async leave(): Promise<unknown> {
    this.process.stdin.end();
    return (await once(this.process, "exit"))[0];
  }

  updatesOf(sessionId: string): acp.SessionUpdate[] {
    return this.updates.filter((one) => one.sessionId === sessionId).map((one) => one.update);
  }

  /** All that the agent has said in a session. */
  said(sessionId: string): string {
    const text = (update: acp.SessionUpdate): string =>
      update.sessionUpdate === "agent_message_chunk" && update.content.type === "text"
        ? update.content.text
        : "";
    return this.updatesOf(sessionId).map(text).join("");
  }

  /** A session's tool calls, with their updates applied. */
  calls(sessionId: string): acp.ToolCallUpdate[] {
    const calls = new Map<string, acp.ToolCallUpdate>();
    for (const update of this.updatesOf(sessionId)) {
      if (update.sessionUpdate === "tool_call" || update.sessionUpdate === "tool_call_update") {
        calls.set(update.toolCallId, { ...calls.get(update.toolCallId), ...update });
      }
    }
    return [...calls.values()];
  }

  untilHeld(sessionId: string): Promise<acp.ToolCallUpdate> {
    const isHold = (call: acp.ToolCallUpdate): boolean =>
      call.status === "in_progress" && !!call.title?.startsWith("Waiting for ");
    return eventually("the hold", () => this.calls(sessionId).find(isHold));
  }
}
