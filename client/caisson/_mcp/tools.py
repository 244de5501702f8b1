"""The tools. Their docstrings and argument descriptions are what the model reads."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, Literal
from weakref import WeakValueDictionary

from mcp.types import CallToolResult
from pydantic import Field

from caisson import errors
from caisson._async.sandbox import AsyncSandbox
from caisson._mcp import images, jobs, replies
from caisson._mcp.excerpt import Excerpt
from caisson._mcp.page import Page
from caisson._mcp.replies import reply
from caisson._mcp.session import McpSession

# A guest is trusted neither to answer nor to keep a timeout. This leaves time to wake it.
_GRACE_SECONDS = 120
_MAX_SECONDS = 3600
_MAX_EDITED_BYTES = 16 << 20
_TEXT_SAMPLE_BYTES = 8192
_BE_EXACT = "Include more of the text around it"

_Sandbox = Annotated[str, Field(max_length=64, description="A handle from create_sandbox or fork.")]
_Snapshot = Annotated[str, Field(pattern=r"^[\w .-]{1,64}$", description="The snapshot's name.")]
_Path = Annotated[str, Field(description="In the sandbox: absolute, or from the home folder.")]
_Timeout = Annotated[
    int, Field(ge=1, le=_MAX_SECONDS, description="It is stopped after this long.")
]


class Tools:
    def __init__(self, session: McpSession, max_output: int) -> None:
        self._session = session
        self._limit = max_output
        self._editing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def create_sandbox(self) -> CallToolResult:
        """Start a Linux sandbox, and get the handle that the other tools take as `sandbox`.

        Keep using it for the whole conversation. It is deleted after a day without a call.
        """
        return reply(f"Made {await self._session.create()}.")

    async def run_command(
        self,
        sandbox: _Sandbox,
        command: str,
        cwd: Annotated[str, Field(description="By default the home folder.")] = "",
        timeout_seconds: _Timeout = _MAX_SECONDS,
    ) -> CallToolResult:
        """Run a shell command in a Linux sandbox, and get its output and exit code.

        Each call is a new shell with no stdin; files and background processes last. Start a server
        with `COMMAND >log 2>&1 &`. A slow command goes on as a job, for the tool wait. The middle
        of long output is left out, so redirect it to a file if you need all of it.
        """
        stdout, stderr = self._streams()
        async with self._inside(sandbox, timeout_seconds) as box:
            result = await box.run(
                command,
                cwd=cwd,
                timeout=timeout_seconds,
                on_stdout=stdout.add,
                on_stderr=stderr.add,
                max_output=self._limit,
            )
        return replies.of_command(result, stdout, stderr, self._limit)

    async def run_code(
        self, sandbox: _Sandbox, code: str, timeout_seconds: _Timeout = _MAX_SECONDS
    ) -> CallToolResult:
        """Run Python as a Jupyter cell, and get what it prints, its last value and its charts.

        Variables last from call to call. Figures from matplotlib come back as images. Cells run as
        root, so install what they import with `%pip install`.
        """
        stdout, stderr = self._streams()
        async with self._inside(sandbox, timeout_seconds) as box:
            cell = await box.run_code(
                code, timeout=timeout_seconds, on_stdout=stdout.add, on_stderr=stderr.add
            )
        return replies.of_cell(cell, stdout, stderr, self._limit)

    async def read_file(
        self,
        sandbox: _Sandbox,
        path: _Path,
        first_line: Annotated[int, Field(ge=1, le=10**9)] = 1,
    ) -> CallToolResult:
        """Read a text file in the sandbox, a page at a time, or look at a PNG or JPEG there."""
        start, page = bytearray(), Page(first_line, self._limit)
        async with self._inside(sandbox) as box, aclosing(box.files.stream(path)) as chunks:
            async for chunk in chunks:
                if len(start) <= images.MAX_BYTES:
                    start += chunk
                page.add(chunk)
                wanted = images.MAX_BYTES if images.is_image(start) else _TEXT_SAMPLE_BYTES
                if len(start) > wanted and (page.is_full or _is_binary(start)):
                    break
        if images.is_image(start):
            try:
                return CallToolResult(content=[replies.image(bytes(start))])
            except ValueError as error:
                return reply(f"The image cannot be shown: {error}.", failed=True)
        if _is_binary(start):
            return reply("It is not text, a PNG or a JPEG. Examine it with a command.", failed=True)
        return reply(page.text() if start else "[The file is empty.]")

    async def write_file(
        self,
        sandbox: _Sandbox,
        path: _Path,
        content: str,
        encoding: Literal["text", "base64"] = "text",
    ) -> CallToolResult:
        """Make or replace a file in the sandbox, and the folders above it."""
        try:
            is_text = encoding == "text"
            data = content.encode() if is_text else _from_base64(content)
        except ValueError as error:
            return reply(f"The content is not valid {encoding}: {error}.", failed=True)
        async with self._inside(sandbox) as box, self._write_lock(box):
            await box.files.write(path, data)
        return reply(f"Wrote {len(data)} bytes.")

    async def edit_file(
        self,
        sandbox: _Sandbox,
        path: _Path,
        old_text: Annotated[str, Field(min_length=1, description="It must occur exactly once.")],
        new_text: str,
    ) -> CallToolResult:
        """Replace one piece of a file in the sandbox, and leave the rest as it is."""
        async with self._inside(sandbox) as box, self._write_lock(box):
            try:
                before = await box.files.read(path, max_size=_MAX_EDITED_BYTES)
            except errors.LimitExceededError:
                return reply(f"It is over {_MAX_EDITED_BYTES >> 20} MiB. Use sed.", failed=True)
            old = old_text.encode()
            if (count := before.count(old)) != 1:
                fix = _BE_EXACT if count else "Read the file again"
                return reply(f"old_text occurs {count} times. {fix}.", failed=True)
            if before.find(old) != before.rfind(old):
                return reply(f"old_text occurs in places that overlap. {_BE_EXACT}.", failed=True)
            await box.files.write(path, before.replace(old, new_text.encode()))
        return reply("Edited.")

    async def list_files(
        self,
        sandbox: _Sandbox,
        path: _Path = ".",
        depth: Annotated[int, Field(ge=1, le=4, description="How many levels down.")] = 1,
    ) -> CallToolResult:
        """List a folder in the sandbox."""
        async with self._inside(sandbox) as box:
            return replies.of_folder(await box.files.list(path, depth=depth), self._limit)

    async def snapshot(self, sandbox: _Sandbox, name: _Snapshot) -> CallToolResult:
        """Save a sandbox's files, variables and processes, to come back to with rollback.

        A name that is in use is replaced. The snapshot lasts as long as that sandbox.
        """
        async with self._session.using(sandbox):
            await self._session.snapshot(sandbox, name)
        return reply(f"Saved {sandbox} as {name!r}.")

    async def rollback(self, sandbox: _Sandbox, snapshot: _Snapshot) -> CallToolResult:
        """Take a sandbox to a snapshot, its own or a fork's. What it holds now is lost."""
        async with self._session.using(sandbox):
            await self._session.rollback(sandbox, snapshot)
        return reply(f"{sandbox} is as it was at {snapshot!r}.")

    async def fork(
        self, sandbox: _Sandbox, count: Annotated[int, Field(ge=1, le=100)] = 1
    ) -> CallToolResult:
        """Copy a sandbox, with its files, variables and processes, to try several things at once.

        Each copy is independent. Pass its handle as `sandbox` to the other tools.
        """
        async with self._session.using(sandbox):
            return reply(f"Made {', '.join(await self._session.fork(sandbox, count))}.")

    async def list_sandboxes(self, sandbox: _Sandbox) -> CallToolResult:
        """List a sandbox and those that are related to it by forks, with their snapshots."""
        lines = [
            f"{name} (snapshots: {', '.join(snapshots) or 'none'})"
            for name, snapshots in (await self._session.contents(sandbox)).items()
        ]
        return reply("\n".join(lines) or "None. Use create_sandbox.")

    async def delete_sandbox(self, sandbox: _Sandbox) -> CallToolResult:
        """Delete a sandbox and its snapshots."""
        await self._session.delete(sandbox)
        return reply(f"Deleted {sandbox}.")

    def _streams(self) -> tuple[Excerpt, Excerpt]:
        stdout, stderr = Excerpt(self._limit), Excerpt(self._limit)
        jobs.set_partial_output(lambda: replies.so_far(stdout, stderr, self._limit))
        return stdout, stderr

    def _write_lock(self, box: AsyncSandbox) -> asyncio.Lock:
        """Models call tools side by side, and two edits of one file must both count.

        Each sandbox has its own, or a stuck one would make the others seem stuck too.
        """
        return self._editing.setdefault(box.id, asyncio.Lock())

    @asynccontextmanager
    async def _inside(self, name: str, seconds: int = 0) -> AsyncGenerator[AsyncSandbox, None]:
        async with self._session.using(name) as box:
            try:
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    yield box
            except TimeoutError:
                raise errors.DeadlineExceededError(
                    f"Sandbox {name!r} did not finish in time. If it is stuck, roll it back or "
                    "delete it."
                ) from None


def _is_binary(start: bytearray) -> bool:
    return b"\0" in start[:_TEXT_SAMPLE_BYTES]


def _from_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)
