"""A sandbox's Jupyter kernels."""

import math
from collections.abc import Callable, Mapping
from contextlib import aclosing

from caisson import errors
from caisson._async import runtime
from caisson._async.processes import OnOutput
from caisson._async.transport import AsyncTransport
from caisson._inputs import arguments
from caisson._model.cell import Cell
from caisson._model.convert import to_record
from caisson._model.units import Duration, seconds
from caisson.records.code import CodeContext, Display, Execution
from caisson_proto.api.v1 import code_pb2 as pb


class AsyncContexts:
    """`box.contexts`. Each is a kernel with variables of its own, for `box.run_code`."""

    def __init__(self, transport: AsyncTransport, sandbox_id: str) -> None:
        self._transport = transport
        self._id = sandbox_id

    async def create(self, *, language: str | None = None, cwd: str | None = None) -> CodeContext:
        request = pb.CreateContextRequest(
            sandbox_id=self._id, language=language or "", cwd=cwd or ""
        )
        reply = await self._transport.call(request, pb.CreateContextResponse)
        return to_record(CodeContext, reply.context)

    async def restart(self, context: str | CodeContext = "python") -> None:
        """Ends its cell and forgets its variables."""
        request = pb.RestartContextRequest(sandbox_id=self._id, context_id=_id_of(context))
        await self._transport.call(request, pb.RestartContextResponse)

    async def delete(self, context: str | CodeContext) -> None:
        request = pb.DeleteContextRequest(sandbox_id=self._id, context_id=_id_of(context))
        await self._transport.call(request, pb.DeleteContextResponse)

    async def list(self) -> list[CodeContext]:
        request = pb.ListContextsRequest(sandbox_id=self._id)
        reply = await self._transport.call(request, pb.ListContextsResponse)
        return [to_record(CodeContext, each) for each in reply.contexts]

    async def _run(
        self,
        code: str,
        context: str | CodeContext | None,
        language: str | None,
        env: Mapping[str, str] | None,
        timeout: Duration | None,
        on_stdout: OnOutput | None,
        on_stderr: OnOutput | None,
        on_result: Callable[[Display], object] | None,
        max_output: int,
    ) -> Execution:
        if not isinstance(code, str):
            raise errors.InvalidArgumentError(f"code must be text, not {type(code).__name__}.")
        request = pb.RunCodeRequest(
            sandbox_id=self._id,
            code=code,
            context_id=_id_of(context or ""),
            language=language or "",
            env=arguments.strings("env", env),
            timeout_ms=math.ceil(seconds(timeout or 0) * 1000),
        )
        cell = Cell(max_output)
        async with aclosing(self._transport.stream(request, pb.RunCodeResponse)) as events:
            async for event in events:
                if (result := cell.add(event)) and on_result:
                    await runtime.notify(on_result, result)
                for text, callback in ((event.stdout, on_stdout), (event.stderr, on_stderr)):
                    if text and callback:
                        await runtime.notify(callback, text)
        return cell.execution()


def _id_of(context: str | CodeContext) -> str:
    return context.id if isinstance(context, CodeContext) else context
