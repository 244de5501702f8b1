"""JoinService and MembershipService."""

import secrets
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.cluster.certificates import ClusterAuthority, new_key, public_key_of
from caisson_lib.cluster.credentials import Credentials, read_authority
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.cluster.join_token import encode_token
from caisson_lib.rpc.caller import require_root
from caisson_lib.rpc.mtls_server import peer_identity
from caisson_lib.settings.cluster import ClusterSettings
from caisson_proto.api.v1.join_pb2 import CreateJoinTokenRequest, CreateJoinTokenResponse
from caisson_proto.vault.v1 import membership_pb2 as pb
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.db import members
from caisson_vault.model.join_rules import Membership, decide_join, require_member

_TOKEN_SECONDS = 3600
# How long another replica may go on trusting a worker that was dismissed.
_TRUST_SECONDS = 1


def _own_authority(settings: ClusterSettings) -> ClusterAuthority | None:
    if not (folder := settings.tls_dir):
        return None
    try:
        return read_authority(folder)
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"The vault cannot use the cluster's authority in {folder}: {error}. "
            "Set cluster.tls_dir to the folder `vault` from `caisson cluster init`."
        ) from None


class MembershipServicer:
    def __init__(self, db: AuditedDatabase, settings: ClusterSettings) -> None:
        self._db = db
        self._authority = _own_authority(settings)
        self._lifetime = timedelta(seconds=settings.certificate_seconds)
        self._trusted_until: dict[Identity, float] = {}

    async def vet(self, identity: Identity) -> None:
        now = time.monotonic()
        if identity.kind is Kind.WORKER and self._trusted_until.get(identity, 0) <= now:
            self._trusted_until.pop(identity, None)
            await self._member(identity)
            self._trusted_until[identity] = now + _TRUST_SECONDS

    async def CreateJoinToken(self, request: CreateJoinTokenRequest) -> CreateJoinTokenResponse:
        require_root("let a worker join")
        authority, key, token_id = self._signer(), new_key(), secrets.token_hex(10)
        uses = request.uses or 1
        lifetime = timedelta(seconds=request.expires_in_seconds or _TOKEN_SECONDS)
        expires = datetime.now(UTC) + lifetime
        certificate = authority.certify(Identity(Kind.JOIN, token_id), public_key_of(key), lifetime)
        async with self._db.transaction() as tx:
            await members.add_token(tx.connection, token_id, uses, expires, request.revoke_earlier)
            detail = f"uses: {uses}" + "; earlier tokens revoked" * request.revoke_earlier
            tx.record("join_token.create", "", token_id, detail)
        token = encode_token(Credentials(authority.certificate, certificate, key))
        response = CreateJoinTokenResponse(token=token, uses=uses)
        response.expire_time.FromDatetime(expires)
        return response

    async def Join(self, request: pb.JoinRequest) -> pb.JoinResponse:
        name, token_id = request.worker_id, peer_identity(Kind.JOIN).name
        async with self._db.transaction() as tx:
            held = await members.get(tx.connection, name)
            uses = await members.uses_left(tx.connection, token_id)
            joined = decide_join(held, name, request.public_key, token_id, uses)
            certificate = self._certify(joined)
            if joined != held:
                await members.spend(tx.connection, token_id)
                await members.put(tx.connection, joined)
                tx.record("worker.join", "", name, f"with token {token_id}")
        return pb.JoinResponse(certificate=certificate)

    async def Renew(self, request: pb.RenewRequest) -> pb.RenewResponse:
        member = await self._member(peer_identity(Kind.WORKER))
        return pb.RenewResponse(certificate=self._certify(member))

    async def Dismiss(self, request: pb.DismissRequest) -> pb.DismissResponse:
        async with self._db.transaction() as tx:
            held = await members.get(tx.connection, request.worker_id)
            if held and not held.dismissed:
                await members.put(tx.connection, replace(held, dismissed=True))
                tx.record("worker.remove", "", held.name)
        self._trusted_until.clear()
        return pb.DismissResponse(generation=held.generation if held else 0)

    async def _member(self, identity: Identity) -> Membership:
        held = await self._db.query(members.get, identity.name)
        return require_member(held, identity.name, identity.generation)

    def _signer(self) -> ClusterAuthority:
        if self._authority is None:
            raise CaissonError(
                Reason.WRONG_STATE,
                "This installation is one host, which no worker can join. "
                "See docs/operating/cluster.md.",
            )
        return self._authority

    def _certify(self, member: Membership) -> bytes:
        identity = Identity(Kind.WORKER, member.name, member.generation)
        try:
            return self._signer().certify(identity, member.public_key, self._lifetime)
        except ValueError:
            raise CaissonError(
                Reason.INVALID_ARGUMENT, "public_key: give a P-256 key as PEM."
            ) from None
