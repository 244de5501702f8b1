"""What a guest may say. Anything else is a ProtocolError."""

from typing import Any

from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from caisson_guest.model import errors
from caisson_guest.rpc import wire
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import code_pb2, error_pb2, file_pb2, process_pb2

# Reasons that concern only the call. Others would make the api or a client retry, wake a sandbox,
# or distrust its key, on a guest's word.
_CLAIMABLE = frozenset(
    {
        Reason.PERMISSION_DENIED,
        Reason.INVALID_ARGUMENT,
        Reason.UNKNOWN_USER,
        Reason.FILE_NOT_FOUND,
        Reason.PROCESS_NOT_FOUND,
        Reason.ALREADY_EXISTS,
        Reason.WRONG_STATE,
        Reason.DISK_FULL,
        Reason.LIMIT_EXCEEDED,
        Reason.PORT_CLOSED,
        Reason.CONTEXT_NOT_FOUND,
    }
)
_WITH_EVENT = (
    process_pb2.StartProcessResponse,
    process_pb2.AttachProcessResponse,
    process_pb2.ReadLogResponse,
)
_MAX_ERROR_BYTES = 8192
_MAX_LISTED_ARGUMENTS = 32 * 1024
# The years 1 to 9999. A Timestamp outside them cannot be written as JSON.
_SECONDS = range(-62_135_596_800, 253_402_300_800)
_NANOS = range(1_000_000_000)


def parse_response(method: MethodDescriptor, payload: bytes) -> Any:
    response = _parse(GetMessageClass(method.output_type), payload)
    if not _is_plausible(response):
        raise wire.ProtocolError(f"it sent an impossible {method.output_type.name}")
    return response


def parse_error(payload: bytes) -> CaissonError:
    if len(payload) > _MAX_ERROR_BYTES:
        raise wire.ProtocolError(f"it sent an error of {len(payload)} bytes")
    error = _parse(error_pb2.Error, payload)
    text = error.message[: errors.MAX_MESSAGE_CHARACTERS]
    message = "".join(character if character.isprintable() else "?" for character in text)
    if error.reason == Reason.INTERNAL:
        # The agent's own failure, which is not the host's.
        return CaissonError(Reason.GUEST_FAULT, message)
    if error.reason not in _CLAIMABLE:
        raise wire.ProtocolError(f"it claimed error reason {error.reason}")
    return CaissonError(error.reason, message)


def _parse(kind: type[Message], payload: bytes) -> Any:
    try:
        message = kind.FromString(payload)
    except DecodeError:
        raise wire.ProtocolError(f"it sent a malformed {kind.DESCRIPTOR.name}") from None
    # They would be relayed, and a newer client might give them a meaning.
    message.DiscardUnknownFields()
    return message


def _is_plausible(response: Message) -> bool:
    """Bounds the work that a small message can cause further on."""
    if isinstance(response, _WITH_EVENT):
        return response.event.WhichOneof("event") is not None
    if isinstance(response, process_pb2.ListProcessesResponse):
        return (
            len(response.processes) <= wire.MAX_BATCH_ITEMS
            and sum(len(each.argv) + len(each.env) for each in response.processes)
            <= _MAX_LISTED_ARGUMENTS
        )
    if isinstance(response, code_pb2.RunCodeResponse):
        known = response.WhichOneof("event") is not None
        return known and len(response.result.data) <= wire.MAX_BATCH_ITEMS
    if isinstance(response, code_pb2.ListContextsResponse):
        return len(response.contexts) <= wire.MAX_BATCH_ITEMS
    if isinstance(response, file_pb2.ListFilesResponse):
        return len(response.entries) <= wire.MAX_BATCH_ITEMS and all(
            map(_has_valid_time, response.entries)
        )
    if isinstance(response, file_pb2.PollWatcherResponse):
        changes = response.changes
        return len(changes) <= wire.MAX_BATCH_ITEMS and all(map(_is_plausible, changes))
    info = getattr(response, "info", None)
    return info is None or _has_valid_time(info)


def _has_valid_time(info: file_pb2.FileInfo) -> bool:
    times = (info.modify_time, info.access_time, info.change_time)
    return all(time.seconds in _SECONDS and time.nanos in _NANOS for time in times)
