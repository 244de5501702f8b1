"""Offers the tools over MCP."""

import asyncio
import inspect
import itertools
from importlib.metadata import version
from typing import Any, cast

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, Tool, ToolAnnotations

from caisson._mcp.excerpt import Excerpt
from caisson._mcp.jobs import Jobs
from caisson._mcp.replies import reply
from caisson._mcp.session import McpSession
from caisson._mcp.tools import Tools
from caisson.errors import CaissonError

_INSTRUCTIONS = (
    "These tools work in Linux microVMs, apart from the user's machine and its files. Begin with "
    "create_sandbox, and pass its handle to the other tools. A sandbox is deleted after a day "
    "without a call, and when the connection closes."
)
_PROGRESS_SECONDS = 5


class Server(MCPServer[Any]):
    def __init__(
        self,
        session: McpSession,
        policy_instructions: str,
        max_output: int,
        max_wait: float | None,
        *,
        online: bool,
    ) -> None:
        super().__init__(
            "caisson",
            version=version("caisson"),
            instructions=f"{_INSTRUCTIONS} {policy_instructions}",
            log_level=None,
        )
        self._session = session
        self._max_output = max_output
        self._jobs = Jobs(session, max_wait)
        tools = Tools(session, max_output)
        runs = ToolAnnotations(destructive_hint=True, open_world_hint=online)
        reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
        adds = ToolAnnotations(destructive_hint=False, open_world_hint=False)
        changes = ToolAnnotations(destructive_hint=True, open_world_hint=False)
        offered: dict[Any, ToolAnnotations] = {
            tools.create_sandbox: adds,
            tools.run_command: runs,
            tools.run_code: runs,
            self._jobs.wait: reads,
            self._jobs.stop: changes,
            tools.read_file: reads,
            tools.write_file: changes,
            tools.edit_file: changes,
            tools.list_files: reads,
            tools.snapshot: changes,
            tools.rollback: changes,
            tools.fork: adds,
            tools.list_sandboxes: reads,
            tools.delete_sandbox: changes,
        }
        self._arguments = {each.__name__: inspect.signature(each).parameters for each in offered}
        for tool, hints in offered.items():
            # Not every client shows its model the instructions.
            description = (inspect.getdoc(tool) or "") + f"\n\n{policy_instructions}" * (
                hints is runs
            )
            self.add_tool(tool, description=description, annotations=hints)

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema["additionalProperties"] = False
        return tools

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        known = self._arguments.get(name)
        # A model must not think that an argument had an effect when it had none.
        if known is not None and (unknown := sorted(arguments.keys() - known)):
            takes = ", ".join(known) or "none"
            return self._refusal(f"{name} has no argument {unknown[0]!r}. It takes: {takes}.")
        call = self._call(name, arguments, context)
        progress = self._session.start(_report_progress(context))
        try:
            return await (call if name in ("wait", "stop") else self._jobs.run(call))
        finally:
            progress.cancel()

    async def _call(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None
    ) -> CallToolResult:
        try:
            return cast(CallToolResult, await super().call_tool(name, arguments, context))
        except ToolError as error:
            if isinstance(error.__cause__, CaissonError):
                return self._refusal(str(error.__cause__))
            raise

    def _refusal(self, message: str) -> CallToolResult:
        return reply(Excerpt(self._max_output, message).text(self._max_output), failed=True)


async def _report_progress(context: Context[Any, Any] | None) -> None:
    for waited in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
        await asyncio.sleep(_PROGRESS_SECONDS)
        if context:
            await context.report_progress(waited)
