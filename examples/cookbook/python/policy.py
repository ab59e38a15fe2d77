"""A scopetree plugin in Python: it refuses some commands, and hides keys from the model.

It needs the official MCP SDK (`pip install mcp`). With this config entry, saving the file
reloads it while the jobs run on:

    [[plugin]]
    id = "mcp"
    name = "policy"
    command = "python3"
    args = ["~/.config/scopetree/policy.py"]
    hooks = true
    watch = ["~/.config/scopetree/policy.py"]
"""

import json
import re
from typing import Any

import anyio
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server
from mcp.types import RequestParams

FORBIDDEN = ["git push"]
SECRET = re.compile(r"sk-[A-Za-z0-9_-]{8,}")


class Call(RequestParams):
    input: dict[str, Any]


class Result(RequestParams):
    output: dict[str, Any]


class Notice(RequestParams):
    text: str


async def before_call(_: ServerRequestContext[Any], params: Call) -> dict[str, Any]:
    for words in FORBIDDEN:
        if words in str(params.input.get("command", "")):
            return {"deny": f"the policy forbids `{words}`"}
    return {}


async def map_result(_: ServerRequestContext[Any], params: Result) -> dict[str, Any]:
    output = json.dumps(params.output)
    return {"output": json.loads(SECRET.sub("[secret]", output))}


async def map_notice(_: ServerRequestContext[Any], params: Notice) -> dict[str, Any]:
    return {"text": SECRET.sub("[secret]", params.text)}


async def main() -> None:
    server: Server[Any] = Server("policy")
    server.add_request_handler("scopetree/before_call", Call, before_call)
    server.add_request_handler("scopetree/map_result", Result, map_result)
    server.add_request_handler("scopetree/map_notice", Notice, map_notice)
    hooks = ["before_call", "map_result", "map_notice"]
    options = server.create_initialization_options(
        experimental_capabilities={"scopetree": {"hooks": hooks}}
    )
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, options)


if __name__ == "__main__":
    anyio.run(main)
