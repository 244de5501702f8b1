"""A sandbox's Jupyter kernels."""

from caisson._async.transport import AsyncSandboxResource
from caisson._model.convert import to_record
from caisson.records.code import CodeContext
from caisson_proto.api.v1 import code_pb2 as pb


class AsyncContexts(AsyncSandboxResource):
    """`box.contexts`. Each is a kernel with variables of its own, for `box.run_code`."""

    async def create(self, *, language: str | None = None, cwd: str | None = None) -> CodeContext:
        request = pb.CreateContextRequest(
            sandbox_id=self._id, language=language or "", cwd=cwd or ""
        )
        reply = await self._transport.call(request, pb.CreateContextResponse)
        return to_record(CodeContext, reply.context)

    async def restart(self, context: str | CodeContext = "python") -> None:
        """Ends its cell and forgets its variables."""
        request = pb.RestartContextRequest(sandbox_id=self._id, context_id=context_id(context))
        await self._transport.call(request, pb.RestartContextResponse)

    async def delete(self, context: str | CodeContext) -> None:
        request = pb.DeleteContextRequest(sandbox_id=self._id, context_id=context_id(context))
        await self._transport.call(request, pb.DeleteContextResponse)

    async def list(self) -> list[CodeContext]:
        request = pb.ListContextsRequest(sandbox_id=self._id)
        reply = await self._transport.call(request, pb.ListContextsResponse)
        return [to_record(CodeContext, each) for each in reply.contexts]


def context_id(context: str | CodeContext) -> str:
    return context.id if isinstance(context, CodeContext) else context
