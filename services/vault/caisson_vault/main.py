"""Puts the vault together."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from google.protobuf.descriptor import ServiceDescriptor

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import database_url, open_database
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings
from caisson_lib.settings.vault import VaultSettings
from caisson_proto.api.v1 import advice_pb2, audit_pb2, join_pb2, key_pb2, scope_pb2, secret_pb2
from caisson_proto.vault.v1 import authentication_pb2, gateway_pb2, grant_pb2, membership_pb2
from caisson_vault.audit.checkpoint import Anchor
from caisson_vault.audit.compaction import Trimmer
from caisson_vault.audit.log import AuditLog
from caisson_vault.audit.reader import AuditReader
from caisson_vault.audit.retention import expire_records
from caisson_vault.auth.api_keys import Keys
from caisson_vault.auth.tickets import Tickets
from caisson_vault.crypto.ca import Authority
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.crypto.root_key_file import ROOT_KEYS
from caisson_vault.egress.writer import Recorder
from caisson_vault.grants.grants import Grants
from caisson_vault.grants.header_sets import erase_unused
from caisson_vault.grants.policy_tools import Advice
from caisson_vault.grants.watch import Changes
from caisson_vault.rpc import internal, public
from caisson_vault.rpc.membership import Members
from caisson_vault.secrets.root_key_rotation import finish_rotation
from caisson_vault.secrets.scopes import Scopes
from caisson_vault.secrets.secrets import Secrets
from caisson_vault.secrets.unseal import unlock

SCHEMA = "vault"
MIGRATIONS = Path(__file__).parent / "db/migrations"
TRIM_SECONDS = 5.0


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    transport, state = Transport(settings, "vault"), settings.home.state("vault")
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    shared_file = settings.vault.root_key_file
    keyring = Keyring(
        shared_file or (settings.cluster.tls_dir or state) / ROOT_KEYS,
        is_a_copy=settings.cluster.enabled and not shared_file,
    )
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(
            open_database(database_url(settings), SCHEMA, MIGRATIONS)
        )
        try:
            chain, authority, token_key = await unlock(database, keyring)
            log = AuditLog(database, chain, Anchor(state / "audit-anchor.json"))
            await finish_rotation(log, keyring)
        except CaissonError as error:
            raise SystemExit(f"The vault cannot start. {error.message}") from None
        stack.push_async_callback(log.anchor.save)
        tasks = await stack.enter_async_context(Tasks())
        tasks.every(1, log.anchor.save)
        tasks.every(3600, partial(erase_unused, log))
        if days := settings.vault.audit_retention_days:
            tasks.every(3600, partial(expire_records, log, days))
        if bound := settings.vault.max_audit_records:
            tasks.every(TRIM_SECONDS, Trimmer(log, bound).trim)
        members = Members(log, settings.cluster)
        servicers = _servicers(settings.vault, log, members, keyring, authority, token_key, tasks)
        await stack.enter_async_context(transport.serve(servicers, members.vet))
        yield


def _servicers(
    settings: VaultSettings,
    log: AuditLog,
    members: Members,
    keyring: Keyring,
    authority: Authority,
    token_key: bytes,
    tasks: Tasks,
) -> dict[ServiceDescriptor, object]:
    keys, grants, reader = Keys(log, settings.max_keys), Grants(log, keyring), AuditReader(log)
    scopes, secrets = Scopes(log, settings.max_scopes), Secrets(log, keyring, settings.max_secrets)
    changes, recorder = Changes(log.database), Recorder(log)
    tasks.every(0.25, changes.listen)
    tasks.every(3600, recorder.forget_old_spools)
    tasks.spawn(recorder.run())
    by_file = {
        key_pb2: public.KeyServicer(keys),
        scope_pb2: public.ScopeServicer(scopes),
        secret_pb2: public.SecretServicer(secrets, log, keyring, tasks),
        audit_pb2: public.AuditServicer(reader),
        advice_pb2: public.PolicyServicer(Advice(log.database, reader)),
        authentication_pb2: internal.AuthenticationServicer(
            keys, scopes, Tickets(log.database), log.database, token_key
        ),
        join_pb2: members,
        membership_pb2: members,
        grant_pb2: internal.GrantServicer(grants, log),
        gateway_pb2: internal.GatewayServicer(authority, log, grants, changes, recorder),
    }
    return {
        service: servicer
        for file, servicer in by_file.items()
        for service in file.DESCRIPTOR.services_by_name.values()
    }
