"""Finds which host a guest's TCP connection is for, and hands it to a tunnel or to HTTP.

The address that the guest dialled is used only if a rule allows that address. Otherwise the host is
a name, from the stand-in, the SNI or the Host header, and the gateway resolves it for itself.
"""

import asyncio
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address

from caisson_lib.policy import Decision, Handling, Host, PolicyError, parse_host
from caisson_netgw.io.stream import Stream
from caisson_netgw.io.tls import Tls, TlsError
from caisson_netgw.policy.effective import Rights
from caisson_netgw.policy.refusal import Refusal, blocked, denied, failed
from caisson_netgw.protocols.sniff import Opening, Speaks, sniff
from caisson_netgw.proxy import tunnel
from caisson_netgw.proxy.http_server import serve_http
from caisson_netgw.proxy.route import Route
from caisson_netgw.proxy.session import Session
from caisson_netgw.sandbox.state import Sandbox, new_trace_id
from caisson_proto.api.v1 import audit_pb2

_WEB_PORTS = (80, 443)
# How long a guest has to say what it wants, and how long where silence is a protocol's way.
_OPENING_SECONDS = 120
_BRIEF_OPENING_SECONDS = 2
_GREETING_DELAY = 0.05


class Connection:
    def __init__(self, sandbox: Sandbox, stream: Stream, address: IPv4Address, port: int) -> None:
        self._sandbox = sandbox
        self._stream = stream
        self._address = address
        self._port = port
        self._record = audit_pb2.AuditRecord(
            kind=audit_pb2.AUDIT_KIND_CONNECTION,
            protocol="tcp",
            host=str(address),
            port=port,
            trace_id=new_trace_id(),
        )
        self._tunnel = ExitStack()
        self._upstream: tuple[Host, Stream] | None = None

    async def serve(self) -> None:
        """Raises if the guest should get a reset."""
        try:
            with self._tunnel:
                await self._route()
        except Refusal as refusal:
            self._sandbox.trail.refuse(self._record, refusal)
            raise

    async def _route(self) -> None:
        sandbox, port = self._sandbox, self._port
        dialled = await sandbox.dialled_host(self._address)
        handling = None
        if dialled:
            self._record.host = dialled.text
            handling = sandbox.rights.handling(dialled, port)
        any_protocol = handling is Handling.TUNNEL and port not in _WEB_PORTS
        if dialled and (
            handling is Handling.OPAQUE or (any_protocol and await self._is_greeted(dialled))
        ):
            return await self._pass_on(dialled)
        patient = port in _WEB_PORTS or not dialled or handling is Handling.INSPECT
        opening = await self._opening(patient=patient)
        if opening.speaks is Speaks.TLS:
            return await self._serve_tls(self._server_name(opening, dialled))
        if opening.speaks is not Speaks.OTHER:
            self._drop_tunnel()
            http2 = opening.speaks is Speaks.HTTP2
            session = Session(sandbox, self._record, None, http2=http2)
            return await serve_http(session, self._stream)
        if not dialled:
            raise blocked("unknown-address", "No name is known for this address. Resolve it again.")
        if any_protocol:
            return await self._pass_on(dialled)
        sandbox.rights.connection(dialled, port)
        if self._stream.ready and not await self._stream.read():
            return None  # It only checked that the port is open.
        raise denied(
            Decision(
                False,
                "",
                f"Only HTTP and HTTPS are allowed to {dialled}:{port}. "
                f"Other protocols need the rule tcp://{dialled}:{port}.",
            )
        )

    async def _is_greeted(self, host: Host) -> bool:
        """Whether the server speaks first, as in SSH, SMTP and MySQL."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_DELAY):
                await self._stream.wait_ready()
            return False
        upstream = await self._open_tunnel(host)
        return await tunnel.first_to_speak(self._stream, upstream) is upstream

    async def _opening(self, *, patient: bool) -> Opening:
        """Leaves the bytes that it reads in the stream."""
        data = b""
        try:
            async with asyncio.timeout(_OPENING_SECONDS if patient else _BRIEF_OPENING_SECONDS):
                while more := await self._stream.read():
                    data += more
                    if opening := sniff(data):
                        return opening
        except (TimeoutError, ConnectionError):
            pass
        finally:
            self._stream.unread(data)
        if data.startswith(b"\x16\x03"):
            raise blocked("strict-tls", "The TLS ClientHello was not finished.")
        return Opening(Speaks.OTHER)

    def _server_name(self, opening: Opening, dialled: Host | None) -> Host:
        self._record.protocol = "tls"
        if opening.server_name is not None:
            try:
                return parse_host(opening.server_name[:1024])
            except PolicyError:
                raise blocked("strict-tls", "The TLS server name is not a host name.") from None
        if dialled and dialled.address is not None:
            # TLS has no way to name an address, so here the rule for the address decides.
            self._sandbox.rights.connection(dialled, self._port)
            return dialled
        raise blocked("no-sni", "TLS with no server name (SNI) is refused.")

    async def _serve_tls(self, host: Host) -> None:
        sandbox, stream = self._sandbox, self._stream
        self._record.host = host.text
        handling = sandbox.rights.handling(host, self._port)
        if handling in (Handling.OPAQUE, Handling.TUNNEL):
            return await self._pass_on(host)
        self._drop_tunnel()
        self._record.protocol = "https"
        session = None
        try:
            # A name that is not allowed gets a handshake too, so that a 403 can say why.
            await self._shake_hands(host)
            session = Session(sandbox, self._record, host, http2=stream.chose_http2)
            await serve_http(session, stream)
        finally:
            if handling is None and not (session and session.requests):
                sandbox.rights.connection(host, self._port)

    async def _shake_hands(self, host: Host) -> None:
        sandbox = self._sandbox
        context = await sandbox.worker.certificates.context(host, sandbox.new_certificates)
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                await self._stream.start_tls(Tls.with_guest(context))
        except TlsError as error:
            # Nothing has been sent but an alert, which a reset might overtake.
            with suppress(OSError):
                await self._stream.send_end()
            raise failed(
                f"The TLS handshake with the guest failed ({error}). Its client may pin "
                "certificates, or have a trust store of its own."
            ) from None

    async def _pass_on(self, host: Host) -> None:
        if self._upstream and self._upstream[0] == host:
            upstream = self._upstream[1]
        else:
            self._drop_tunnel()
            upstream = await self._open_tunnel(host)
        with self._sandbox.use.tunnel(upgraded=False):
            await tunnel.join(self._stream, upstream, self._sandbox.use)
        upstream.close()

    async def _open_tunnel(self, host: Host) -> Stream:
        sandbox = self._sandbox
        route = Route(sandbox, host, self._port)

        def check(rights: Rights) -> None:
            route.check(rights)
            if rights.handling(host, self._port) is Handling.INSPECT:
                raise denied(Decision(False, "", f"Requests to {host} must now be inspected."))

        check(sandbox.rights)
        self._tunnel.enter_context(sandbox.holding(check, self._record))
        self._record.rule = sandbox.rights.connection(host, self._port).rule[:512]
        upstream = await route.dial()
        self._tunnel.callback(upstream.close, reset=True)
        self._upstream = host, upstream
        allowed = audit_pb2.AuditRecord()
        allowed.CopyFrom(self._record)
        await sandbox.trail.allow(allowed)
        return upstream

    def _drop_tunnel(self) -> None:
        self._tunnel.close()
        self._upstream = None
