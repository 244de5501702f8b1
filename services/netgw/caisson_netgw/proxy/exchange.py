"""One request and its response: check, connect, inject, record, relay and redact, in that order."""

import asyncio
import re
from contextlib import suppress
from functools import partial

from caisson_lib.policy import Decision, Host
from caisson_netgw.policy import request_checks
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal, denied, failed, malformed, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import Body, GuestSide, HttpRequest, HttpResponse, OriginSide
from caisson_netgw.protocols.http1 import Http1Guest, Http1Origin, NoResponse
from caisson_netgw.protocols.http2 import StreamReset
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy import replies, tunnel
from caisson_netgw.proxy.interceptors import interceptors_for
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, Interceptor
from caisson_netgw.proxy.session import HostPolicy, HttpSession
from caisson_netgw.secrets.inject import inject
from caisson_netgw.secrets.redact.response import ResponseRedactor
from caisson_proto.api.v1 import audit_pb2

_TRACE_PARENT = re.compile(rb"00-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_PATH = re.compile(r"(?:[A-Za-z]+://[^/?#]*)?([^?#]{0,512})")
_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")
_STALE_RETRIES = 3


class GuestGone(ConnectionError):
    """The guest broke off its own request."""


async def _intercept(interceptor: Interceptor, forward: Forward, guest: GuestSide) -> None:
    await interceptor(guest, forward)


class ProxiedRequest:
    def __init__(self, session: HttpSession, guest: GuestSide, request: HttpRequest) -> None:
        self._session = session
        self._sandbox = session.sandbox
        self._guest = guest
        self._request = request
        self._method = request.method.decode()
        self._target = request.target.decode("latin-1")
        self._secrets: list[Secret] = []
        self._redactor: ResponseRedactor | None = None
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
        sandbox = self._sandbox
        self._session.requests += 1
        try:
            self._admit()
            with sandbox.enforcing(self._check, self._record), sandbox.activity.request():
                await self._intercepted()(self._guest)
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
            if self._redactor:
                self._redactor.close()
        sandbox.audit.refuse(self._record, refusal)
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
        self._record.rule = self._decide(self._sandbox.policy).rule[:512]

    def _decide(self, policy: EffectivePolicy) -> Decision:
        session = self._session
        return policy.request(self._host, session.port, session.tls, self._method, self._target)

    def _check(self, policy: EffectivePolicy) -> None:
        self._decide(policy)
        held = {secret.name: secret for secret in policy.secrets}
        for secret in self._secrets:
            if secret.name not in held or not self._may_carry(held[secret.name]):
                raise denied(f"The secret {secret.name} was withdrawn.")

    def _may_carry(self, secret: Secret) -> bool:
        port, tls = self._session.port, self._session.tls
        return request_checks.may_carry(secret, self._host, port, tls, self._method, self._target)

    def _intercepted(self) -> Forward:
        self._host_policy()
        exchange = Exchange(self._session, self._host, self._request, self._record)
        forward: Forward = self._forward
        for interceptor in reversed(interceptors_for(exchange)):
            forward = partial(_intercept, interceptor, forward)
        return forward

    async def _forward(self, guest: GuestSide) -> None:
        # A budget is not spent on a host that cannot be reached.
        await self._session.origins.connect()
        outgoing = await self._inject_secrets()
        try:
            await self._relay(guest, outgoing)
        except NoResponse:
            if self._secrets or outgoing.has_body or outgoing.method not in _REPEATABLE:
                raise
            await self._relay(guest, outgoing)

    def _host_policy(self) -> HostPolicy:
        host_policy = self._session.host_policy(self._host)
        if host_policy.narrows:
            request_checks.check_overrides(self._request)
        return host_policy

    async def _inject_secrets(self) -> HttpRequest:
        """Returns the request with its secrets' values, once the vault has recorded their use."""
        sandbox = self._sandbox
        for _ in range(_STALE_RETRIES):
            policy, _, redacts = self._host_policy()
            if redacts and not self._redactor:
                self._redactor = ResponseRedactor(sandbox.matcher, sandbox.share, self._request)
            if policy.revoked and (
                name := request_checks.revoked_secret(self._request, policy.revoked)
            ):
                self._record.secrets[:] = [name]
                raise denied(f"The secret {name} was revoked.")
            covering = [secret for secret in policy.secrets if self._may_carry(secret)]
            outgoing, secrets = inject(self._request, covering, sandbox.matcher)
            if not secrets:
                self._record.ClearField("secrets")
                await sandbox.audit.allow(self._record)
                return outgoing
            if await sandbox.audit.use(self._record, secrets):
                self._secrets = secrets
                if sandbox.policy is not policy:
                    self._check(sandbox.policy)
                return outgoing
            await sandbox.watcher.refreshed()
        raise vault_unavailable()

    async def _relay(self, guest: GuestSide, request: HttpRequest) -> None:
        origin = await self._session.origins.acquire()
        upload = None
        try:
            origin.send(request)
            if request.has_body:
                uploading = self._upload(guest, origin)
                upload = asyncio.create_task(self._sandbox.share.metered(uploading))
            else:
                with suppress(ConnectionError):  # Reading the response tells what went wrong.
                    await origin.finish([])
            response = await self._final_response(guest, origin)
            if response.status == 101:
                await self._switch(origin, response)
                return
            await self._download(guest, origin, response)
            if upload and guest.reusable:
                await upload
        finally:
            if upload:
                upload.cancel()
            self._session.origins.release(origin)
            if upload and not upload.done():
                await asyncio.wait([upload])

    async def _upload(self, guest: GuestSide, origin: OriginSide) -> None:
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

    async def _final_response(self, guest: GuestSide, origin: OriginSide) -> HttpResponse:
        while True:
            response = await origin.response()
            if self._redactor:
                self._redactor.head(response)
            if response.status >= 200 or response.status == 101:
                return response
            if self._request.version != b"1.0":
                guest.respond(response)
                await guest.drain()

    async def _download(self, guest: GuestSide, origin: OriginSide, response: HttpResponse) -> None:
        body: Body = await self._redactor.body(response, origin) if self._redactor else origin
        guest.respond(response)
        if not response.has_body:
            await guest.finish([])
            return
        if not body.ready or response.length is None:
            guest.flush()
        while data := await body.read():
            await guest.write(data)
        await guest.finish(body.trailers)

    async def _switch(self, origin: OriginSide, response: HttpResponse) -> None:
        request_checks.check_switch(self._request, response)
        guest = self._guest
        assert isinstance(guest, Http1Guest) and isinstance(origin, Http1Origin)
        filters = [self._redactor.frames(response)] if self._redactor else []
        guest.respond(response)
        await guest.finish([])
        with self._sandbox.activity.tunnel(upgraded=True):
            await tunnel.join(guest.stream, origin.stream, self._sandbox.activity, filters)
