"""One request and its response: check, connect, inject, record, relay and scrub, in that order."""

import asyncio
import re
from contextlib import suppress

from caisson_lib.policy import Decision, Host
from caisson_netgw.policy import request_checks
from caisson_netgw.policy.effective import Rights
from caisson_netgw.policy.refusal import Refusal, denied, failed, malformed, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http1 import Http1Guest, Http1Origin, NoResponse
from caisson_netgw.protocols.http2_connection import StreamReset
from caisson_netgw.protocols.messages import Body, GuestSide, OriginSide, Request, Response
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy import replies, tunnel
from caisson_netgw.proxy.session import Session
from caisson_netgw.secrets.inject import inject
from caisson_netgw.secrets.redact.response import Shield
from caisson_proto.api.v1 import audit_pb2

_TRACE_PARENT = re.compile(rb"00-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_PATH = re.compile(r"(?:[A-Za-z]+://[^/?#]*)?([^?#]{0,512})")
_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")
_STALE_RETRIES = 3


class GuestGone(ConnectionError):
    """The guest broke off its own request."""


class Exchange:
    def __init__(self, session: Session, guest: GuestSide, request: Request) -> None:
        self._session = session
        self._sandbox = session.sandbox
        self._guest = guest
        self._request = request
        self._method = request.method.decode()
        self._target = request.target.decode("latin-1")
        self._secrets: list[Secret] = []
        self._shield: Shield | None = None
        path = _PATH.match(self._target)
        parent = _TRACE_PARENT.fullmatch(request.values.get(b"traceparent", b""))
        self._record = audit_pb2.AuditRecord(
            kind=audit_pb2.AUDIT_KIND_REQUEST,
            protocol=session.record.protocol,
            host=session.record.host,
            port=session.port,
            method=self._method[:32],
            path=path[1] if path else "",
            trace_id=parent[1].decode() if parent else session.record.trace_id,
        )

    async def run(self) -> None:
        """Raises OSError if the guest's connection or stream must be reset."""
        self._session.requests += 1
        try:
            self._admit()
            with self._sandbox.holding(self._check, self._record), self._sandbox.use.request():
                await self._forward()
            return
        except Refusal as raised:
            refusal = raised
        except BadMessage as error:
            refusal = failed(f"The host's response {error}.")
        except OSError as error:
            # What a client would have met without the gateway, it knows best how to handle.
            passed_on = isinstance(error, GuestGone | StreamReset) or (
                isinstance(error, NoResponse) and not self._session.http2
            )
            if passed_on or self._guest.answered:
                raise
            refusal = failed("The host ended the connection before its response was complete.")
        finally:
            if self._shield:
                self._shield.close()
        self._sandbox.trail.refuse(self._record, refusal)
        if self._guest.answered:
            raise ConnectionAbortedError(refusal.message)
        await replies.refuse(self._guest, self._request, refusal)

    def _admit(self) -> None:
        session, request = self._session, self._request
        self._host: Host = session.host_for(request)
        self._record.host = self._host.text
        request_checks.check_target(request, self._host, session.port, session.tls)
        request_checks.check_authority(request.values.get(b"host"), self._host, session.port)
        request_checks.check_framing(request)
        request_checks.limit_upgrade(request)
        self._target = request.target.decode("latin-1")
        self._record.rule = self._decide(self._sandbox.rights).rule[:512]

    def _decide(self, rights: Rights) -> Decision:
        session = self._session
        return rights.request(self._host, session.port, session.tls, self._method, self._target)

    def _check(self, rights: Rights) -> None:
        self._decide(rights)
        held = {secret.name: secret for secret in rights.secrets}
        for secret in self._secrets:
            if secret.name not in held or not self._may_carry(held[secret.name]):
                raise denied(Decision(False, "", f"The secret {secret.name} was withdrawn."))

    def _may_carry(self, secret: Secret) -> bool:
        port, tls = self._session.port, self._session.tls
        return request_checks.may_carry(secret, self._host, port, tls, self._method, self._target)

    async def _forward(self) -> None:
        self._screen()
        # A budget is not spent on a host that cannot be reached.
        await self._session.origin.connect()
        outgoing = await self._authorise()
        try:
            await self._relay(outgoing)
        except NoResponse:
            if self._secrets or outgoing.has_body or outgoing.method not in _REPEATABLE:
                raise
            await self._relay(outgoing)

    def _screen(self) -> Rights:
        terms = self._session.terms(self._host)
        if terms.narrows:
            request_checks.check_overrides(self._request)
        if terms.scrubs and not self._shield:
            self._shield = Shield(self._sandbox.needles, self._sandbox.share, self._request)
        return terms.rights

    async def _authorise(self) -> Request:
        """Records the request, and returns it with its secrets once the vault lets them go."""
        sandbox = self._sandbox
        for _ in range(_STALE_RETRIES):
            rights = self._screen()
            if rights.revoked and (
                name := request_checks.revoked_secret(self._request, rights.revoked)
            ):
                self._record.secrets[:] = [name]
                raise denied(Decision(False, "", f"The secret {name} was revoked."))
            covering = [secret for secret in rights.secrets if self._may_carry(secret)]
            outgoing, secrets = inject(self._request, covering, sandbox.needles)
            if not secrets:
                self._record.ClearField("secrets")
                await sandbox.trail.allow(self._record)
                return outgoing
            if await sandbox.trail.use(self._record, secrets):
                self._secrets = secrets
                if sandbox.rights is not rights:
                    self._check(sandbox.rights)
                return outgoing
            await sandbox.refreshed()
        raise vault_unavailable()

    async def _relay(self, request: Request) -> None:
        origin = await self._session.origin.take()
        upload = None
        try:
            origin.send(request)
            if request.has_body:
                upload = asyncio.create_task(self._sandbox.share.metered(self._upload(origin)))
            else:
                with suppress(ConnectionError):  # Reading the response tells what went wrong.
                    await origin.finish([])
            response = await self._final_response(origin)
            if response.status == 101:
                await self._switch(origin, response)
                return
            await self._download(origin, response)
            if upload and self._guest.reusable:
                await upload
        finally:
            if upload:
                upload.cancel()
            self._session.origin.give_back(origin)
            if upload and not upload.done():
                await asyncio.wait([upload])

    async def _upload(self, origin: OriginSide) -> None:
        guest = self._guest
        try:
            listening = True
            with suppress(OSError):
                origin.flush()
            while data := await guest.read():
                # A host may answer and close early. The guest is still owed that answer.
                try:
                    if listening:
                        await origin.write(data)
                except OSError:
                    listening = False
            request_checks.check_trailers(guest.trailers)
            if listening:
                with suppress(OSError):
                    await origin.finish(guest.trailers)
        except Refusal as refusal:
            origin.interrupt(refusal)
        except BadMessage as error:
            origin.interrupt(malformed(f"The request {error}."))
        except OSError:
            origin.interrupt(GuestGone())

    async def _final_response(self, origin: OriginSide) -> Response:
        while True:
            response = await origin.response()
            if self._shield:
                self._shield.head(response)
            if response.status >= 200 or response.status == 101:
                return response
            if self._request.version != b"1.0":
                self._guest.respond(response)
                await self._guest.drain()

    async def _download(self, origin: OriginSide, response: Response) -> None:
        guest = self._guest
        body: Body = await self._shield.body(response, origin) if self._shield else origin
        guest.respond(response)
        if not response.has_body:
            await guest.finish([])
            return
        if not body.ready or response.length is None:
            guest.flush()
        while data := await body.read():
            await guest.write(data)
        await guest.finish(body.trailers)

    async def _switch(self, origin: OriginSide, response: Response) -> None:
        request_checks.check_switch(self._request, response)
        guest = self._guest
        assert isinstance(guest, Http1Guest) and isinstance(origin, Http1Origin)
        filters = [self._shield.frames(response)] if self._shield else []
        guest.respond(response)
        await guest.finish([])
        with self._sandbox.use.tunnel(upgraded=True):
            await tunnel.join(guest.stream, origin.stream, self._sandbox.use, filters)
