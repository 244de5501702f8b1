"""One request and its response: check, connect, inject, record, relay and redact, in that order."""

import asyncio
import re
import time
from contextlib import suppress
from functools import partial

from caisson_lib.policy import Decision, Host
from caisson_netgw.policy import guest_credentials, request_checks
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import Refusal, denied, failed, malformed, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_netgw.protocols.http import Body, GuestSide, HttpRequest, HttpResponse, OriginSide
from caisson_netgw.protocols.http1 import Http1Guest, Http1Origin, NoResponse
from caisson_netgw.protocols.http2 import StreamReset
from caisson_netgw.protocols.syntax import BadMessage
from caisson_netgw.proxy import replies, tunnel
from caisson_netgw.proxy.aws_signing import SignedBody
from caisson_netgw.proxy.interceptors import interceptors_for
from caisson_netgw.proxy.interceptors.interface import Exchange, Forward, Interceptor
from caisson_netgw.proxy.session import HostPolicy, HttpSession
from caisson_netgw.secrets import hints
from caisson_netgw.secrets.aws.requests import (
    BLANK_SIGNATURE,
    check_signing,
    hidden_in_response,
    signing_for,
)
from caisson_netgw.secrets.inject import asks_for, inject
from caisson_netgw.secrets.redact.ranges import AskAgain
from caisson_netgw.secrets.redact.response import ResponseRedactor
from caisson_netgw.vault_client.tokens import renew_token
from caisson_proto.api.v1 import audit_pb2

_TRACE_PARENT = re.compile(rb"00-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_PATH = re.compile(r"(?:[A-Za-z]+://[^/?#]*)?([^?#]*)")
_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")
_STALE_RETRIES = 3
_COOKIES_DROPPED = "Its cookies were removed, as a secret is bound to this host."


class GuestGone(ConnectionError):
    """The guest broke off its own request."""


async def _intercept(interceptor: Interceptor, forward: Forward, guest: GuestSide) -> None:
    await interceptor(guest, forward)


async def _run(session: HttpSession, guest: GuestSide, request: HttpRequest) -> None:
    await ProxiedRequest(session, guest, request).run()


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
        self._signature = b""
        parent = _TRACE_PARENT.fullmatch(request.values.get(b"traceparent", b""))
        self._record = audit_pb2.AuditRecord(
            kind=audit_pb2.AUDIT_KIND_REQUEST,
            protocol=session.record.protocol,
            host=session.record.host,
            port=session.port,
            method=self._method[:32],
            path=self._recorded_path(),
            trace_id=parent[1].decode() if parent else session.record.trace_id,
        )

    def _recorded_path(self) -> str:
        found = _PATH.match(self._target)
        path = found[1] if found else ""
        if any(secret.binding.in_path for secret in self._sandbox.policy.secrets):
            # Someone may have put the value itself into the guest.
            path = self._sandbox.matcher.redact(path.encode("latin-1")).decode("latin-1")
        return path[:512]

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
        self._check_guest_credentials(self._host_policy().policy)
        exchange = Exchange(self._session, self._host, self._request, self._record, _run)
        forward: Forward = self._forward
        for interceptor in reversed(interceptors_for(exchange)):
            forward = partial(_intercept, interceptor, forward)
        return forward

    def _covering(self, policy: EffectivePolicy) -> list[Secret]:
        return [secret for secret in policy.secrets if self._may_carry(secret)]

    def _check_guest_credentials(self, policy: EffectivePolicy) -> None:
        if guards := guest_credentials.guarding(policy.secrets, self._host):
            exempt = {
                secret.binding.header[0].lower().encode()
                for secret in policy.secrets
                if secret.binding.header and self._may_carry(secret)
            }
            if self._sandbox.registry_logins.has_issued_token(self._host, self._request):
                exempt.add(b"authorization")
            held = {*(secret.placeholder for secret in policy.secrets), *policy.revoked.values()}
            guest_credentials.check(self._request, self._host, guards, held, exempt)
            if b"cookie" not in exempt and guest_credentials.drop_cookies(self._request, held):
                self._record.reason = _COOKIES_DROPPED

    async def _forward(self, guest: GuestSide) -> None:
        try:
            await self._forward_once(guest)
        except AskAgain:
            await self._forward_once(guest)

    async def _forward_once(self, guest: GuestSide) -> None:
        # A budget is not spent on a host that cannot be reached.
        await self._session.origins.connect()
        keys = [s for s in self._sandbox.policy.secrets if s.aws_key and self._may_carry(s)]
        if not (signing := signing_for(self._request, keys)):
            await self._send(guest, await self._inject_secrets())
            return
        check_signing(self._request, signing, self._host, self._session.port)
        with self._sandbox.held_bodies.hold() as hold:
            body = SignedBody(guest, hold)
            await body.prepare(self._request, signing.claim)
            outgoing = await self._inject_secrets(body)
            self._signature = body.signature
            await self._send(body, outgoing)

    async def _send(self, guest: GuestSide, outgoing: HttpRequest) -> None:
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

    async def _inject_secrets(self, to_sign: SignedBody | None = None) -> HttpRequest:
        """Returns the request with its secrets' values, once the vault has recorded their use."""
        sandbox = self._sandbox
        for _ in range(_STALE_RETRIES):
            await self._renew_tokens()
            policy, _, redacts = self._host_policy()
            if redacts and not self._redactor:
                margin = len(BLANK_SIGNATURE) if to_sign else 0
                self._redactor = ResponseRedactor(
                    sandbox.matcher, sandbox.share, self._request, margin
                )
            if policy.revoked and (
                name := request_checks.revoked_secret(self._request, policy.revoked)
            ):
                self._record.secrets[:] = [name]
                raise denied(f"The secret {name} was revoked.")
            covering = self._covering(policy)
            outgoing, secrets = inject(self._request, covering, sandbox.matcher)
            if to_sign:
                if not (signing := signing_for(self._request, covering)):
                    raise denied("The secret that signs this request was withdrawn.")
                check_signing(self._request, signing, self._host, self._session.port)
                outgoing, secrets = to_sign.sign(outgoing, signing), [*secrets, signing.secret]
            if any(secret.minted and not secret.value for secret in secrets):
                continue
            if policy.secrets and (
                hint := hints.head_hint(outgoing, policy.secrets, self._objection)
            ):
                self._record.reason = hint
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

    async def _renew_tokens(self) -> None:
        sandbox = self._sandbox
        for secret in sandbox.policy.secrets:
            due = secret.minted and secret.is_due(time.time())
            if due and self._may_carry(secret) and asks_for(self._request, secret):
                self._record.secrets[:] = [secret.name]
                await renew_token(sandbox.deps.vault, sandbox.id, secret)
                await sandbox.watcher.refreshed()

    def _objection(self, secret: Secret) -> str | None:
        if not self._session.tls:
            return "A secret goes only over HTTPS."
        target = secret.judged(self._target)
        return secret.binding.objection(self._host, self._session.port, self._method, target)

    def _note_hint(self, hint: str) -> None:
        """In a record of its own, since the request's was written before its body came."""
        record = audit_pb2.AuditRecord()
        record.CopyFrom(self._record)
        record.ClearField("secrets")
        record.outcome, record.reason = audit_pb2.AUDIT_OUTCOME_ALLOWED, hint
        self._sandbox.audit.note(record)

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
            if response.status == 401:
                for secret in self._secrets:
                    secret.rejected = True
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
            listening, watch = True, hints.BodyWatch(self._sandbox.policy.secrets)
            with suppress(OSError):
                origin.flush()
            while data := await guest.read():
                if hint := watch.feed(data):
                    self._note_hint(hint)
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
                if self._signature:
                    hidden = hidden_in_response(response.status, self._signature, self._secrets)
                    self._redactor.hide(hidden)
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
