"""The gateway's own responses."""

from http import HTTPStatus
from urllib.parse import quote

from caisson_netgw.policy.refusal import Refusal
from caisson_netgw.protocols.http import GuestSide, HttpRequest, HttpResponse, field
from caisson_proto.api.v1 import audit_pb2

_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) != "%")
_GRPC_UNAVAILABLE = b"14"
_GRPC_STATUS = {400: b"3", 403: b"7", 429: b"8"}


async def refuse(guest: GuestSide, request: HttpRequest | None, refusal: Refusal) -> None:
    outcome = audit_pb2.AuditOutcome.Name(refusal.outcome).rpartition("_")[2].lower()
    fields = [field(b"Caisson-Outcome", outcome.encode())]
    if refusal.rule:
        fields.append(field(b"Caisson-Rule", quote(refusal.rule[:512], _PRINTABLE).encode()))
    if refusal.retry_after:
        fields.append(field(b"Retry-After", b"%d" % refusal.retry_after))
    # After a request that was not understood or not read, the next byte could be anything.
    if not request or request.has_body or refusal.outcome == audit_pb2.AUDIT_OUTCOME_BLOCKED:
        fields.append(field(b"Connection", b"close"))
    text = f"Caisson gateway: {refusal.message}"
    status = HTTPStatus(refusal.status)
    response = HttpResponse(status, b" " + status.phrase.encode(), b"1.1", fields)
    body = b""
    if request and _is_grpc(request):
        # A gRPC client shows its user the status message, and never the body.
        response.status = HTTPStatus.OK
        response.put(b"Content-Type", b"application/grpc")
        response.put(b"grpc-status", _GRPC_STATUS.get(status, _GRPC_UNAVAILABLE))
        response.put(b"grpc-message", quote(text, _PRINTABLE).encode())
    else:
        body = f"{text}\n".encode()
        response.put(b"Content-Type", b"text/plain; charset=utf-8")
        response.put(b"X-Content-Type-Options", b"nosniff")
        response.set_length(len(body))
        response.has_body = not request or request.method != b"HEAD"
    guest.respond(response)
    if response.has_body:
        await guest.write(body)
    await guest.finish([])


def _is_grpc(request: HttpRequest) -> bool:
    kind = request.values.get(b"content-type", b"").partition(b"+")[0]
    return request.version == b"2" and kind == b"application/grpc"
