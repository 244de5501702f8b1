"""Waiting for a quota, as users of the command line and the SDK meet it."""

import asyncio
import json
import signal
import subprocess
import uuid
from contextlib import contextmanager

from caisson import AsyncClient, AsyncSandbox, Client, Sandbox
from tests.support.installation import PATIENCE, wait_for

NEXT = "Waiting for the scope's quota; this call is next."


def test_calls_say_that_they_wait_and_one_that_is_interrupted_gives_up_its_place(installation):
    scope, client = f"t{uuid.uuid4().hex[:8]}", Client.default()
    client.scopes.create(scope)
    client.quotas.set(scope, cpus=1)

    @contextmanager
    def started(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        argv = installation.argv(*arguments)
        with subprocess.Popen(argv, env=installation.env, text=True, **pipes) as process:
            try:
                yield process
                process.wait(PATIENCE)
            finally:
                process.kill()

    async def create_behind(first, holder):
        said = asyncio.Queue()
        async with AsyncClient() as own, asyncio.timeout(PATIENCE):
            creation = asyncio.create_task(
                AsyncSandbox.create(scope=scope, wait="10m", on_progress=said.put, client=own)
            )
            assert await said.get() == "Waiting for the scope's quota, behind 1 other call."
            first.send_signal(signal.SIGINT)
            assert await said.get() == NEXT
            await asyncio.to_thread(holder.suspend)
            return (await creation).id

    with Sandbox.create(scope=scope) as holder:
        refused = installation.cli("create", "--scope", scope, "--wait", "off", check=False)
        assert "[quota_exceeded]" in refused.stderr and "Waiting" not in refused.stderr
        with started("create", "--scope", scope, "--wait", "10m") as first:
            assert first.stderr.readline() == f"caisson: {NEXT}\n"
            (call,) = json.loads(installation.cli("queue", "--json").stdout)
            assert (call["verb"], call["scope"], call["waits_for"]) == ("create", scope, "quota")
            assert scope in installation.cli("queue").stdout
            second = asyncio.run(create_behind(first, holder))
        assert first.returncode == 130

        with started("exec", holder.id, "echo", "awake") as wake:
            assert wake.stderr.readline() == f"caisson: {NEXT}\n"
            Sandbox.connect(second).delete()
            assert wake.stdout.read() == "awake\n"
    wait_for(lambda: not client.queue.list(), "an empty queue")
    assert client.quotas.usage(scope=scope).consumed.sandboxes_created == 2
