"""Gets this worker's certificate with a join token, and renews it."""

import asyncio
import logging
import time
from contextlib import AbstractAsyncContextManager

import grpc

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.files import write_atomically
from caisson_lib.cluster.certificates import new_key, public_key_of
from caisson_lib.cluster.credentials import KEY, Credentials
from caisson_lib.cluster.identity import NAME, Identity, Kind
from caisson_lib.cluster.join_token import decode_token
from caisson_lib.rpc.channels import ChannelTls
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.transport import worker_folder
from caisson_lib.settings import Settings
from caisson_proto.vault.v1.membership_pb2 import JoinRequest, RenewRequest
from caisson_proto.vault.v1.membership_pb2_grpc import MembershipServiceStub

log = logging.getLogger(__name__)

_VAULT = Identity(Kind.VAULT).host_name
_CALL_SECONDS = 10
_FIX = "Put a token from `caisson worker token` in the file that cluster.join_token_file names."


def check_can_join(settings: Settings, emulated: bool) -> None:
    if not NAME.fullmatch(settings.worker_id):
        raise SystemExit(
            f"{settings.worker_id!r} cannot name a worker. Set vmm.worker_id to at most 63 small "
            "letters, digits and hyphens."
        )
    if not settings.store.url:
        raise SystemExit("The workers of a cluster share a bucket. Set store.url.")
    if emulated and not settings.cluster.allow_emulation:
        raise SystemExit(
            "This host has no working KVM, and emulation is no supported security boundary. "
            "For a trial, set cluster.allow_emulation."
        )


class Enrolment:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._name = settings.worker_id
        self._folder = worker_folder(settings)
        # A start is also when a worker finds out that it was removed, and joins again.
        self._renewed = False

    async def begin(self) -> None:
        """Returns once there is a certificate, even an expired one: its VMs need their vmm."""
        while (held := self._held()) is None:
            try:
                await self._join()
            except CaissonError as error:
                if error.reason not in (Reason.UNAVAILABLE, Reason.DEADLINE_EXCEEDED):
                    raise SystemExit(f"This worker cannot join. {error.message}") from None
                log.warning("waiting to join", extra={"error": error.message})
                await asyncio.sleep(1)
        if (name := held.info.identity.name) != self._name:
            raise SystemExit(
                f"This host joined as {name}, not {self._name}. Set vmm.worker_id to {name}, "
                f"or run `caisson worker rm {name}` and remove {self._folder}."
            )

    async def renew_if_due(self) -> None:
        """Renews after a third of the certificate's lifetime, to leave the rest for an outage."""
        held, now = self._held(), time.time()
        if held is None or now >= held.info.expires:
            return await self._join()
        issued, expires = held.info.issued, held.info.expires
        if self._renewed and now < issued + (expires - issued) / 3:
            return None
        try:
            await self._renew(held)
        except CaissonError as error:
            if error.reason != Reason.PERMISSION_DENIED or self._renewed:
                raise
            await self._join()
        self._renewed = True
        return None

    def _held(self) -> Credentials | None:
        try:
            return Credentials.read(self._folder)
        except (OSError, ValueError):
            return None

    def _dial_vault(self, shown: Credentials) -> AbstractAsyncContextManager[grpc.aio.Channel]:
        tls = ChannelTls(lambda: shown, _VAULT, replicated=True)
        return dial(self._settings.cluster.target("vault"), "vault", tls)

    async def _renew(self, held: Credentials) -> None:
        async with self._dial_vault(held) as channel:
            request = RenewRequest(worker_id=self._name)
            answer = await MembershipServiceStub(channel).Renew(request, timeout=_CALL_SECONDS)
        Credentials(held.authority, answer.certificate, held.key).write(self._folder)

    async def _join(self) -> None:
        token, key = self._token(), self._key()
        async with self._dial_vault(token) as channel:
            request = JoinRequest(worker_id=self._name, public_key=public_key_of(key))
            answer = await MembershipServiceStub(channel).Join(request, timeout=_CALL_SECONDS)
        Credentials(token.authority, answer.certificate, key).write(self._folder)
        log.info("joined the cluster", extra={"worker": self._name})

    def _key(self) -> bytes:
        """Stored before it is sent, so that a join whose answer was lost can be repeated."""
        path = self._folder / KEY
        if not path.exists():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, new_key())
        return path.read_bytes()

    def _token(self) -> Credentials:
        if not (path := self._settings.cluster.join_token_file):
            raise CaissonError(Reason.UNAUTHENTICATED, f"It has no valid certificate. {_FIX}")
        try:
            token = decode_token(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise CaissonError(
                Reason.UNAUTHENTICATED, f"{path} is of no use: {error}. {_FIX}"
            ) from None
        if token.info.expires <= time.time():
            raise CaissonError(Reason.UNAUTHENTICATED, f"The token in {path} has expired. {_FIX}")
        return token
