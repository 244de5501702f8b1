"""Serves one client on stdin and stdout, and cleans up however it leaves."""

import asyncio
import os
import signal
from collections.abc import Mapping
from typing import Any

from caisson import errors
from caisson._async.client import AsyncClient
from caisson._inputs import arguments
from caisson._mcp.instructions import policy_instructions
from caisson._mcp.server import Server
from caisson._mcp.session import McpSession

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP")


async def serve(
    options: Mapping[str, Any], max_sandboxes: int, max_output: int, max_wait: float | None
) -> None:
    """`options` are arguments of `AsyncSandbox.create`."""
    creation = dict(options)
    # Read once: a model with other tools might be able to edit the file.
    parts = ("policy", "allow", "deny", "record", "replay")
    policy = arguments.policy(*(creation.pop(name) for name in parts))
    secrets = creation["secrets"]
    async with AsyncClient() as client:
        # A bad key, rule, secret or template should stop the operator now, not the model later.
        explained = await client.policies.explain(
            "https://caisson.invalid", policy=policy, secrets=secrets, scope=creation["scope"]
        )
        for secret in explained.secrets:
            if secret.missing:
                raise errors.NotFoundError(
                    f"There is no secret {secret.name!r}. Store it with `caisson secret set`."
                )
        # Templates can be looked up by name only in the key's own scope.
        if not creation["scope"]:
            await _require_template(client, creation["template"])
        session = McpSession(client, creation | {"policy": policy}, max_sandboxes)
        server = Server(
            session,
            policy_instructions(policy, secrets),
            max_output,
            max_wait,
            online=bool(policy.allow),
        )
        serving, signalled = asyncio.create_task(server.run_stdio_async()), _next_stop_signal()
        endings: list[asyncio.Future[Any]] = [serving, signalled]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        serving.cancel()
        try:
            await session.close()
        finally:
            if not serving.done():
                # A thread is reading stdin, and nothing can interrupt it.
                os._exit(128 + signalled.result())
        if not serving.cancelled():
            serving.result()


async def _require_template(client: AsyncClient, name: str) -> None:
    try:
        await client.templates.get(name)
    except errors.TemplateNotFoundError:
        if not any(name in (each.id, each.name) for each in await client.snapshots.list()):
            raise


def _next_stop_signal() -> asyncio.Future[int]:
    """Later ones are ignored, since clients send SIGTERM while the clean-up is under way."""
    loop = asyncio.get_running_loop()
    first: asyncio.Future[int] = loop.create_future()

    def take(number: int) -> None:
        if not first.done():
            first.set_result(number)

    for name in _STOP_SIGNALS:
        if hasattr(signal, name):
            signal.signal(
                getattr(signal, name), lambda number, _: loop.call_soon_threadsafe(take, number)
            )
    return first
