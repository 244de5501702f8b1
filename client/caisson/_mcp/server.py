"""Offers the tools over MCP."""

import asyncio
import inspect
import itertools
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, Tool, ToolAnnotations

from caisson._mcp.excerpt import Excerpt
from caisson._mcp.replies import said
from caisson._mcp.session import Session
from caisson._mcp.tools import Tools
from caisson.errors import CaissonError

_INSTRUCTIONS = (
    "These tools work in Linux microVMs, apart from the user's machine and its files. The sandbox "
    "`main` starts when it is first used. All are deleted when the connection closes."
)
_PROGRESS_SECONDS = 5


class Server(MCPServer[Any]):
    def __init__(self, session: Session, briefing: str, max_output: int, *, online: bool) -> None:
        super().__init__(
            "caisson",
            version=version("caisson"),
            instructions=f"{_INSTRUCTIONS} {briefing}",
            log_level=None,
        )
        self._session = session
        self._max_output = max_output
        tools = Tools(session, max_output)
        runs = ToolAnnotations(destructive_hint=True, open_world_hint=online)
        reads = ToolAnnotations(read_only_hint=True, open_world_hint=False)
        adds = ToolAnnotations(destructive_hint=False, open_world_hint=False)
        changes = ToolAnnotations(destructive_hint=True, open_world_hint=False)
        offered: dict[Any, ToolAnnotations] = {
            tools.run_command: runs,
            tools.run_code: runs,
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
            description = (inspect.getdoc(tool) or "") + f"\n\n{briefing}" * (hints is runs)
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
        # Ignoring a misspelt `sandbox` would change the wrong one.
        if known is not None and (unknown := sorted(arguments.keys() - known)):
            takes = ", ".join(known) or "none"
            return self._refusal(f"{name} has no argument {unknown[0]!r}. It takes: {takes}.")
        # MCP's library cancels at every await, which would stop the SDK from killing a command.
        # A task of its own is cancelled once.
        call = self._session.start(super().call_tool(name, arguments, context))
        try:
            for waited in itertools.count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
                await asyncio.wait([call], timeout=_PROGRESS_SECONDS)
                if call.done():
                    break
                if context:
                    await context.report_progress(waited)
            return call.result()
        except ToolError as error:
            if isinstance(error.__cause__, CaissonError):
                return self._refusal(str(error.__cause__))
            raise
        finally:
            call.cancel()

    def _refusal(self, message: str) -> CallToolResult:
        return said(Excerpt(self._max_output, message).text(self._max_output), failed=True)
