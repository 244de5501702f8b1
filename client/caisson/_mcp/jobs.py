"""Tool calls that take longer than a client waits. They go on, and the model asks again."""

import asyncio
import secrets
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mcp.types import CallToolResult

from caisson import errors
from caisson._mcp.replies import reply
from caisson._mcp.session import McpSession

MAX_FINISHED = 100


@dataclass
class _Job:
    task: asyncio.Task[CallToolResult] = field(init=False)
    # Only commands and cells have it, and only they can be stopped.
    output: Callable[[], str] | None = None


_CURRENT = ContextVar[_Job]("job")


def set_partial_output(output: Callable[[], str]) -> None:
    """Says how to get the output so far of the tool call that is being made."""
    _CURRENT.get(_Job()).output = output


class Jobs:
    def __init__(self, session: McpSession, wait_seconds: float | None) -> None:
        self._session = session
        self._wait_seconds = wait_seconds
        self._jobs: dict[str, _Job] = {}
        self._done: list[str] = []

    async def run(self, call: Coroutine[Any, Any, CallToolResult]) -> CallToolResult:
        # MCP's library cancels at every await, which would stop the SDK from killing a command.
        # A task of its own is cancelled once.
        job = _Job()
        token = _CURRENT.set(job)
        job.task = self._session.start(call)
        _CURRENT.reset(token)
        try:
            await asyncio.wait([job.task], timeout=self._wait_seconds)
        except asyncio.CancelledError:
            job.task.cancel()
            raise
        if job.task.done():
            return job.task.result()
        handle = f"job-{secrets.token_hex(16)}"
        self._jobs[handle] = job
        job.task.add_done_callback(lambda _: self._finished(handle))
        return self._reply(handle, job)

    async def wait(self, job: str) -> CallToolResult:
        """Wait for a call that was still running, and get its result or its output so far."""
        found = self._find(job)
        await asyncio.wait([found.task], timeout=self._wait_seconds)
        return self._reply(job.strip(), found)

    async def stop(self, job: str) -> CallToolResult:
        """Kill a command, or interrupt a cell, that was still running. No other call stops."""
        found = self._find(job)
        if found.output and not found.task.cancelling():
            found.task.cancel()
        return await self.wait(job)

    def _reply(self, handle: str, job: _Job) -> CallToolResult:
        if job.task.cancelled():
            note = "[Stopped]"
        elif job.task.done():
            return job.task.result()
        else:
            note = f"[Still running. Call wait with job={handle} for the result.]"
        return reply("\n".join(filter(None, (job.output and job.output(), note))))

    def _find(self, handle: str) -> _Job:
        if job := self._jobs.get(handle.strip()):
            return job
        raise errors.NotFoundError(
            f"There is no such job. The results of the last {MAX_FINISHED} are kept."
        )

    def _finished(self, handle: str) -> None:
        """A result is kept even once it is read, since that reply may not have arrived."""
        self._done.append(handle)
        if len(self._done) > MAX_FINISHED:
            del self._jobs[self._done.pop(0)]
