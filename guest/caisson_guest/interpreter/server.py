"""Answers the agent's calls."""

import asyncio
import json
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from caisson_guest import interpreter
from caisson_guest.interpreter import RefusedError
from caisson_guest.interpreter.context import Cell, CodeContext
from caisson_guest.interpreter.fork_server import ForkServer

MAX_CONTEXTS = 64
_HOME = "/home/user"
_LANGUAGES = {"": "python", "python3": "python", "py": "python", "sh": "bash", "shell": "bash"}
# Leaves no name behind. The first figure and the first traceback each import a good deal.
_WARMUP = """
exec("import matplotlib.pyplot as plt; plt.plot([0, 1]); plt.show(); raise KeyError", {})
"""


async def serve(listener: socket.socket, fork_server: ForkServer) -> None:
    contexts = _Contexts(fork_server)
    default = contexts.default("python")
    server = await asyncio.start_unix_server(
        contexts.answer, sock=listener, limit=interpreter.MAX_REQUEST_BYTES
    )
    await default.prepare(_WARMUP)
    Path(interpreter.READY).touch()
    await server.serve_forever()


class _Contexts:
    def __init__(self, fork_server: ForkServer) -> None:
        self._fork_server = fork_server
        self._all: dict[str, CodeContext] = {}

    def default(self, language: str) -> CodeContext:
        return self._all.get(language) or self._add(language, language, "")

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        abandoned = asyncio.Event()

        async def watch() -> None:
            with suppress(ConnectionError):
                await reader.read(1)
            abandoned.set()

        async def write(line: object) -> None:
            if not writer.is_closing():
                writer.write(json.dumps(line).encode() + b"\n")
                with suppress(ConnectionError):
                    await writer.drain()

        with closing(writer), suppress(asyncio.IncompleteReadError):
            request = json.loads(await reader.readuntil())
            watcher = asyncio.create_task(watch())
            try:
                await self._perform(request, lambda reply: write({"reply": reply}), abandoned)
                await write({})
            except RefusedError as error:
                await write({"reason": error.reason, "message": str(error)})
            finally:
                watcher.cancel()

    async def _perform(
        self,
        request: dict[str, Any],
        reply: Callable[[dict[str, Any]], Awaitable[None]],
        abandoned: asyncio.Event,
    ) -> None:
        match request["method"]:
            case "RunCode":
                timeout = request["timeout_ms"] / 1000 or None
                code, env = request["code"], request["env"]
                cell = Cell(code, request["sandbox_id"], env, reply, timeout, abandoned)
                await self._chosen(request["context_id"], request["language"]).run(cell)
            case "CreateContext":
                context = await self._create(_language(request["language"]), request["cwd"])
                await reply({"context": context.fields})
            case "ListContexts":
                await reply({"contexts": [each.fields for each in self._all.values()]})
            case "RestartContext":
                await self._find(request["context_id"]).restart()
                await reply({})
            case "DeleteContext":
                self._remove(self._find(request["context_id"]))
                await reply({})

    def _chosen(self, context_id: str, language: str) -> CodeContext:
        if context_id and language:
            raise RefusedError("INVALID_ARGUMENT", "Give a context or a language, not both.")
        return self._find(context_id) if context_id else self.default(_language(language))

    def _find(self, context_id: str) -> CodeContext:
        if context_id not in self._all:
            raise RefusedError(
                "CONTEXT_NOT_FOUND", f"There is no context {context_id!r}. List the contexts."
            )
        return self._all[context_id]

    async def _create(self, language: str, cwd: str) -> CodeContext:
        if len(self._all) >= MAX_CONTEXTS:
            raise RefusedError(
                "LIMIT_EXCEEDED", f"The sandbox has {MAX_CONTEXTS} contexts. Delete one."
            )
        context = self._add(secrets.token_hex(8), language, cwd)
        try:
            await context.prepare()
        except RefusedError:
            self._remove(context)
            raise
        return context

    def _add(self, context_id: str, language: str, cwd: str) -> CodeContext:
        folder = os.path.normpath(os.path.join(_HOME if os.path.isdir(_HOME) else "/", cwd))
        if not os.path.isdir(folder):
            raise RefusedError("INVALID_ARGUMENT", f"There is no folder {folder}. Make it first.")
        self._all[context_id] = CodeContext(self._fork_server, context_id, language, folder)
        return self._all[context_id]

    def _remove(self, context: CodeContext) -> None:
        self._all.pop(context.id, None)
        context.close()


def _language(name: str) -> str:
    name = name.strip().lower()
    language = _LANGUAGES.get(name, name)
    if language not in _LANGUAGES.values():
        raise RefusedError(
            "INVALID_ARGUMENT",
            f"There is no kernel for the language {name!r}. Use python or bash, or run a command.",
        )
    return language
