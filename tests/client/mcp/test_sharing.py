"""Conversations that share an MCP server, and calls that outlast a client's wait."""

import re
import threading
from contextlib import asynccontextmanager
from types import SimpleNamespace

import mcp

from caisson._async.client import AsyncClient
from caisson._mcp.server import Server
from caisson._mcp.session import McpSession
from caisson._sync import lease_renewal

ONE, TWO = "/v1/sandboxes/box1", "/v1/sandboxes/box2"


@asynccontextmanager
async def connected(server, most=2, wait=60):
    server.on("POST /v1/sandboxes", server.sandbox(), server.sandbox(id="box2"))
    server.on(f"GET {TWO}", server.sandbox(id="box2"))
    async with AsyncClient() as client:
        session = McpSession(client, {}, most)
        async with mcp.Client(Server(session, "", 1000, wait, online=False)) as model:

            async def call(tool, **arguments):
                reply = await model.call_tool(tool, arguments)
                return "Error: " * reply.is_error + reply.content[0].text

            async def finish(reply):
                while job := re.search(r"job-\w+", reply):
                    reply = await call("wait", job=job[0])
                return reply

            async def create():
                return re.search(r"box-\w+", await finish(await call("create_sandbox")))[0]

            yield SimpleNamespace(call=call, finish=finish, create=create, session=session)


async def test_a_conversation_sees_nothing_of_anothers(server):
    server.on(f"POST {ONE}/snapshots", server.reply(snapshot={"id": "s", "sandbox_id": "box1"}))
    server.on(f"POST {ONE}/rollback", server.sandbox())
    async with connected(server) as model:
        mine, theirs = await model.create(), await model.create()
        await model.call("snapshot", sandbox=mine, name="plans")
        replies = [
            await model.call("run_command", command="ls"),
            await model.call("run_command", command="ls", sandbox="main"),
            await model.call("list_sandboxes"),
            await model.call("rollback", sandbox=theirs, snapshot="other"),
            await model.call("create_sandbox"),
            await model.call("wait", job="job-1"),
        ]
        assert all(reply.startswith("Error") for reply in replies)
        assert mine not in str(replies) and "plans" not in str(replies)
        assert await model.call("list_sandboxes", sandbox=theirs) == f"{theirs} (snapshots: none)"
        assert "No snapshot" in await model.call("rollback", sandbox=theirs, snapshot="plans")
        assert "as it was" in await model.call("rollback", sandbox=mine, snapshot="plans")


async def test_a_suspended_sandbox_makes_room_and_needs_room_to_wake(server, monkeypatch):
    monkeypatch.setattr(lease_renewal, "RENEWAL_SECONDS", 0)
    server.on(f"DELETE {TWO}", server.sandbox(id="box2"))
    server.on(f"POST {ONE}/resume", server.sandbox())
    server.on(f"PUT {ONE}/files/content", server.reply())
    async with connected(server, most=1) as model:
        write = {"sandbox": await model.create(), "path": "a", "content": "b"}
        assert "limit is 1" in await model.call("create_sandbox")
        server.on(f"GET {ONE}", server.sandbox(state="SANDBOX_STATE_SUSPENDED"))
        new = await model.create()
        assert "limit is 1" in await model.call("write_file", **write)
        await model.call("delete_sandbox", sandbox=new)
        assert await model.call("write_file", **write) == "Wrote 1 bytes."
    assert server.received[0].json["lease_seconds"] == 86400
    assert server.saw(f"PUT {ONE}/lease")[-1].json["seconds"] == 86400


async def test_a_slow_command_goes_on_and_its_result_is_kept(server):
    go_on = threading.Event()
    server.on(f"POST {ONE}/processes", server.process(b"one\n", go_on.wait, b"two\n", code=3))
    async with connected(server, wait=0.05) as model:
        try:
            reply = await model.call("run_command", sandbox=await model.create(), command="slow")
            job = re.search(r"job-\w+", reply)[0]
            while not reply.startswith("one\n[Still running"):
                reply = await model.call("wait", job=job)
        finally:
            go_on.set()
        assert await model.finish(reply) == "Error: one\ntwo\n[Exit code 3]"
        assert await model.call("stop", job=job) == "Error: one\ntwo\n[Exit code 3]"


async def test_closing_spares_a_fork_that_someone_else_made(server):
    listed = [{"id": "box1"}, {"id": "box2", "parent_id": "box1"}]
    server.on("GET /v1/sandboxes", server.reply(sandboxes=listed))
    async with connected(server) as model:
        await model.create()
        await model.session.close()
    assert [each.path for each in server.received if each.method == "DELETE"] == [ONE]


async def test_a_preempted_sandbox_keeps_its_place(server):
    async with connected(server, most=1) as model:
        await model.create()
        server.on(f"GET {ONE}", server.sandbox(state="SANDBOX_STATE_SUSPENDED", preempted=True))
        assert "limit is 1" in await model.call("create_sandbox")
