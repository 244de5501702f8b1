"""The MCP server's writes and edits, against a scripted server."""

import asyncio

import pytest

from caisson._async.client import AsyncClient
from caisson._mcp.session import McpSession
from caisson._mcp.tools import Tools

MAIN_FILE = "/v1/sandboxes/box1/files/content"
FORK_FILE = "/v1/sandboxes/box2/files/content"


@pytest.fixture
async def tools(server):
    server.on(f"PUT {MAIN_FILE}", server.reply())
    async with AsyncClient() as client:
        yield Tools(McpSession(client, {}, max_sandboxes=2), max_output=1000)


def handle_in(reply):
    return reply.content[0].text.split()[1].rstrip(".")


@pytest.fixture
async def main(tools):
    return handle_in(await tools.create_sandbox())


async def test_a_stuck_fork_holds_up_only_its_own_writes(server, tools, main):
    server.on("POST /v1/sandboxes/box1/fork", server.reply(sandboxes=[{"id": "box2"}]))
    server.on(f"PUT {FORK_FILE}", lambda _: server.over.wait())
    fork = handle_in(await tools.fork(main))
    stuck = [asyncio.create_task(tools.write_file(fork, "a", "x")) for _ in range(2)]
    try:
        async with asyncio.timeout(10):
            while not server.saw(f"PUT {FORK_FILE}"):
                await asyncio.sleep(0.01)
            assert not (await tools.write_file(main, "a", "x")).is_error
        assert len(server.saw(f"PUT {FORK_FILE}")) == 1
    finally:
        for task in stuck:
            task.cancel()
        await asyncio.wait(stuck)


async def test_an_edit_refuses_matches_that_overlap(server, tools, main):
    server.on(f"GET {MAIN_FILE}", server.raw(b"a\n}\n}\n}\n"))
    refusal = await tools.edit_file(main, "a", "}\n}\n", "!")
    assert refusal.is_error and "overlap" in refusal.content[0].text
    assert not (await tools.edit_file(main, "a", "a\n}\n}\n", "!")).is_error
    assert [each.body for each in server.saw(f"PUT {MAIN_FILE}")] == [b"!}\n"]
