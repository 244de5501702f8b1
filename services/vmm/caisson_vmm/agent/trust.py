"""Installs the files with which a guest trusts the gateway."""

from collections.abc import AsyncIterator, Iterable

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import file_pb2
from caisson_proto.netgw.v1.network_pb2 import TrustFile
from caisson_vmm.agent.channel.calls import Channel
from caisson_vmm.model.errors import BuildError

_FILES = file_pb2.DESCRIPTOR.services_by_name["FileService"].methods_by_name
_PIECE_BYTES = 1 << 16
_MAX_EXISTING_BYTES = 16 << 20


async def install_trust(channel: Channel, files: Iterable[TrustFile]) -> None:
    for file in files:
        existing = await _read(channel, file.path) if file.append else b""
        # A built template has it already, for the sake of its own steps.
        content = existing if file.content in existing else existing + file.content
        user, mode = file.owner or "root", file.mode or None
        first = file_pb2.WriteFileRequest(path=file.path, user=user, mode=mode)
        await channel.upload(_FILES["WriteFile"], first, _pieces(content))


async def _read(channel: Channel, path: str) -> bytes:
    content = bytearray()
    request = file_pb2.ReadFileRequest(path=path, user="root")
    try:
        async for piece in channel.stream(_FILES["ReadFile"], request):
            content += piece.data
            if len(content) > _MAX_EXISTING_BYTES:
                raise BuildError(f"{path} is over 16 MiB.")
    except CaissonError as error:
        if error.reason != Reason.FILE_NOT_FOUND:
            raise
    return bytes(content)


async def _pieces(content: bytes) -> AsyncIterator[file_pb2.WriteFileRequest]:
    for start in range(0, len(content), _PIECE_BYTES):
        yield file_pb2.WriteFileRequest(data=content[start : start + _PIECE_BYTES])
    yield file_pb2.WriteFileRequest(last=True)
