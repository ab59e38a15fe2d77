// A command that outlasts the official client's default timeout of 60 s.

import assert from "node:assert/strict";
import { describe, test } from "node:test";

import { start } from "./support.js";

const command = "sleep 70; echo built";

describe("a command of 70 s is seen through to its end", { concurrency: true }, () => {
  test("with --brief, no call times out", async (t) => {
    const { client } = await start(t, "", {}, ["--brief"]);
    const call = async (name: string, input: Record<string, unknown>): Promise<string> => {
      const [block] = (await client.callTool({ name, arguments: input })).content;
      assert(block?.type === "text");
      return block.text;
    };
    const job = /^\[(job_\w+) running/.exec(await call("shell", { command }))?.[1];
    assert.equal(await call("job_wait", { jobs: [job] }), "[completed]\nbuilt\n");
  });

  test("without it, the job outlives the call that times out", async (t) => {
    const { call } = await start(t, "");
    await assert.rejects(call("shell", { command }), /timed out/);
    const [update] = (await call("job_list", {})).updates as { job: string }[];
    const { jobs } = await call("job_wait", { jobs: [update?.job] });
    assert.equal((jobs as { text: string }[])[0]?.text, "built\n");
  });
});
