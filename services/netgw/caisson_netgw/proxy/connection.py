"""Finds which host a guest's TCP connection is for, and hands it to a tunnel or to HTTP.

The address that the guest dialled is used only if a rule allows that address. Otherwise the host is
a name, from the fake IP, the SNI or the Host header, and the gateway resolves it for itself.
"""

import asyncio
from contextlib import ExitStack, suppress
from ipaddress import IPv4Address
from secrets import token_hex

from caisson_lib.policy import Handling, Host, PolicyError, parse_host
from caisson_netgw.io.stream import Stream
from caisson_netgw.io.tls import Tls, TlsError
from caisson_netgw.policy import recorded_requests
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal, blocked, denied, failed
from caisson_netgw.protocols.sniff import BadClientHello, SniffResult, WireProtocol, sniff
from caisson_netgw.proxy import tunnel
from caisson_netgw.proxy.http_server import serve_http
from caisson_netgw.proxy.route import Route
from caisson_netgw.proxy.session import HttpSession
from caisson_netgw.sandbox.state import SandboxState
from caisson_proto.api.v1 import audit_pb2

_WEB_PORTS = (80, 443)
# How long a guest has to say what it wants, and how long where a client may stay silent.
_SNIFF_SECONDS = 120
_BRIEF_SNIFF_SECONDS = 2
_GREETING_DELAY = 0.05


class GuestConnection:
    def __init__(
        self, sandbox: SandboxState, stream: Stream, address: IPv4Address, port: int
    ) -> None:
        self._sandbox = sandbox
        self._stream = stream
        self._address = address
        self._port = port
        self._record = audit_pb2.AuditRecord(
            kind=audit_pb2.AUDIT_KIND_CONNECTION,
            protocol="tcp",
            host=str(address),
            port=port,
            trace_id=token_hex(16),
        )
        self._tunnel = ExitStack()
        self._upstream: tuple[Host, Stream] | None = None

    async def serve(self) -> None:
        """Raises if the guest should get a reset."""
        try:
            with self._tunnel:
                await self._route()
        except Refusal as refusal:
            self._sandbox.audit.refuse(self._record, refusal)
            raise

    async def _route(self) -> None:
        sandbox, port = self._sandbox, self._port
        dialled = await sandbox.dialled_host(self._address)
        handling = None
        if dialled:
            self._record.host = dialled.text
            handling = sandbox.policy.handling(dialled, port)
        any_protocol = handling is Handling.TUNNEL and port not in _WEB_PORTS
        if dialled and (
            handling is Handling.OPAQUE
            or (any_protocol and await self._server_speaks_first(dialled))
        ):
            return await self._run_tunnel(dialled)
        long_wait = port in _WEB_PORTS or not dialled or handling is Handling.INSPECT
        sniffed = await self._sniff(long_wait=long_wait)
        if sniffed.protocol is WireProtocol.TLS:
            return await self._serve_tls(self._server_name(sniffed, dialled))
        if sniffed.protocol is not WireProtocol.OTHER:
            self._drop_tunnel()
            http2 = sniffed.protocol is WireProtocol.HTTP2
            session = HttpSession(sandbox, self._record, None, http2=http2)
            return await serve_http(session, self._stream)
        if not dialled:
            raise blocked("unknown-address", "No name is known for this address. Resolve it again.")
        if any_protocol:
            return await self._run_tunnel(dialled)
        sandbox.policy.connection(dialled, port)
        if self._stream.ready and not await self._stream.read():
            return None  # It only checked that the port is open.
        raise denied(
            f"Only HTTP and HTTPS are allowed to {dialled}:{port}. "
            f"Other protocols need the rule tcp://{dialled}:{port}."
        )

    async def _server_speaks_first(self, host: Host) -> bool:
        """Whether the server speaks first, as in SSH, SMTP and MySQL."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_DELAY):
                await self._stream.wait_ready()
            return False
        upstream = await self._open_tunnel(host)
        return await tunnel.first_to_speak(self._stream, upstream) is upstream

    async def _sniff(self, *, long_wait: bool) -> SniffResult:
        """Leaves the bytes that it reads in the stream."""
        data = b""
        try:
            async with asyncio.timeout(_SNIFF_SECONDS if long_wait else _BRIEF_SNIFF_SECONDS):
                while more := await self._stream.read():
                    data += more
                    if sniffed := sniff(data):
                        return sniffed
        except BadClientHello:
            message = "The TLS ClientHello is malformed, ambiguous or too long."
            raise blocked("strict-tls", message) from None
        except (TimeoutError, ConnectionError):
            pass
        finally:
            self._stream.unread(data)
        if data.startswith(b"\x16\x03"):
            raise blocked("strict-tls", "The TLS ClientHello was not finished.")
        return SniffResult(WireProtocol.OTHER)

    def _server_name(self, sniffed: SniffResult, dialled: Host | None) -> Host:
        self._record.protocol = "tls"
        if sniffed.server_name is not None:
            try:
                return parse_host(sniffed.server_name[:1024])
            except PolicyError:
                raise blocked("strict-tls", "The TLS server name is not a host name.") from None
        if dialled and dialled.address is not None:
            # TLS has no way to name an address, so here the rule for the address decides.
            self._sandbox.policy.connection(dialled, self._port)
            return dialled
        raise blocked("no-sni", "TLS with no server name (SNI) is refused.")

    async def _serve_tls(self, host: Host) -> None:
        sandbox, stream = self._sandbox, self._stream
        self._record.host = host.text
        handling = sandbox.policy.handling(host, self._port)
        if handling in (Handling.OPAQUE, Handling.TUNNEL):
            return await self._run_tunnel(host)
        self._drop_tunnel()
        self._record.protocol = "https"
        session = None
        try:
            # A name that is not allowed gets a handshake too, so that a 403 can say why.
            await self._handshake(host)
            session = HttpSession(sandbox, self._record, host, http2=stream.chose_http2)
            await serve_http(session, stream)
        finally:
            if handling is None and not (session and session.requests):
                sandbox.policy.connection(host, self._port)

    async def _handshake(self, host: Host) -> None:
        sandbox = self._sandbox
        context = await sandbox.deps.certificates.context(host, sandbox.new_certificates)
        try:
            async with asyncio.timeout(_SNIFF_SECONDS):
                await self._stream.start_tls(Tls.with_guest(context))
        except TlsError as error:
            # Nothing has been sent but an alert, which a reset might overtake.
            with suppress(OSError):
                await self._stream.send_end()
            raise failed(
                f"The TLS handshake with the guest failed ({error}). Its client may pin "
                "certificates, or have a trust store of its own."
            ) from None

    async def _run_tunnel(self, host: Host) -> None:
        if self._upstream and self._upstream[0] == host:
            upstream = self._upstream[1]
        else:
            self._drop_tunnel()
            upstream = await self._open_tunnel(host)
        with self._sandbox.activity.tunnel(upgraded=False):
            await tunnel.join(self._stream, upstream, self._sandbox.activity)
        upstream.close()

    async def _open_tunnel(self, host: Host) -> Stream:
        sandbox = self._sandbox
        route = Route(sandbox, host, self._port)

        def check(policy: EffectivePolicy) -> None:
            route.check(policy)
            recorded_requests.check_online(policy, "A tunnel")
            if policy.handling(host, self._port) is Handling.INSPECT:
                raise denied(f"Requests to {host} must now be inspected.")

        check(sandbox.policy)
        self._tunnel.enter_context(sandbox.enforcing(check, self._record))
        self._record.rule = sandbox.policy.connection(host, self._port).rule[:512]
        upstream = (await route.dial()).stream
        self._tunnel.callback(upstream.close, reset=True)
        self._upstream = host, upstream
        allowed = audit_pb2.AuditRecord()
        allowed.CopyFrom(self._record)
        await sandbox.audit.allow(allowed)
        return upstream

    def _drop_tunnel(self) -> None:
        self._tunnel.close()
        self._upstream = None
