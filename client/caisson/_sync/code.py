# Generated from _async/code.py by tools/sync_sdk.py. Do not edit.
"""A sandbox's Jupyter kernels."""

from caisson._model.convert import to_record
from caisson._sync.transport import SandboxResource
from caisson.records.code import CodeContext
from caisson_proto.api.v1 import code_pb2 as pb


class Contexts(SandboxResource):
    """`box.contexts`. Each is a kernel with variables of its own, for `box.run_code`."""

    def create(self, *, language: str | None = None, cwd: str | None = None) -> CodeContext:
        request = pb.CreateContextRequest(
            sandbox_id=self._id, language=language or "", cwd=cwd or ""
        )
        reply = self._transport.call(request, pb.CreateContextResponse)
        return to_record(CodeContext, reply.context)

    def restart(self, context: str | CodeContext = "python") -> None:
        """Ends its cell and forgets its variables."""
        request = pb.RestartContextRequest(sandbox_id=self._id, context_id=context_id(context))
        self._transport.call(request, pb.RestartContextResponse)

    def delete(self, context: str | CodeContext) -> None:
        request = pb.DeleteContextRequest(sandbox_id=self._id, context_id=context_id(context))
        self._transport.call(request, pb.DeleteContextResponse)

    def list(self) -> list[CodeContext]:
        request = pb.ListContextsRequest(sandbox_id=self._id)
        reply = self._transport.call(request, pb.ListContextsResponse)
        return [to_record(CodeContext, each) for each in reply.contexts]


def context_id(context: str | CodeContext) -> str:
    return context.id if isinstance(context, CodeContext) else context
