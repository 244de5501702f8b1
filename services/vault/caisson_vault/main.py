"""Puts the vault together."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.tasks import Tasks
from caisson_lib.database import database_url, open_database
from caisson_lib.rpc.serve import service_of
from caisson_lib.rpc.transport import Transport
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import advice_pb2, audit_pb2, join_pb2, key_pb2, scope_pb2, secret_pb2
from caisson_proto.vault.v1 import (
    authentication_pb2,
    data_key_pb2,
    gateway_pb2,
    grant_pb2,
    membership_pb2,
)
from caisson_vault.audit.checkpoint import Checkpoint
from caisson_vault.audit.compaction import AuditCompactor
from caisson_vault.audit.log import AuditLog
from caisson_vault.audit.reader import AuditReader
from caisson_vault.audit.retention import expire_records
from caisson_vault.audit.transaction import AuditedDatabase
from caisson_vault.auth.api_keys import ApiKeys
from caisson_vault.crypto.keyring import Keyring
from caisson_vault.crypto.root_key_file import root_key_path
from caisson_vault.db import MIGRATIONS, SCHEMA
from caisson_vault.egress.writer import EgressWriter
from caisson_vault.grants.grants import Grants
from caisson_vault.grants.header_sets import erase_unused
from caisson_vault.grants.watch import ChangeFeed
from caisson_vault.rpc import internal, public
from caisson_vault.rpc.membership import MembershipServicer
from caisson_vault.secrets.data_keys import DataKeys
from caisson_vault.secrets.minter import Minter
from caisson_vault.secrets.root_key_rotation import finish_rotation
from caisson_vault.secrets.scopes import Scopes
from caisson_vault.secrets.secrets import Secrets
from caisson_vault.secrets.unseal import unseal_keys

COMPACT_SECONDS = 5.0
FLUSH_SECONDS = 0.5
_ANCHOR = "audit-anchor.json"


def own_files(settings: Settings) -> list[Path]:
    return [root_key_path(settings), settings.home.state("vault") / _ANCHOR]


async def _flush_at_stop(db: AuditedDatabase) -> None:
    """If the database is away, the next vault to run does it."""
    with suppress(CaissonError, TimeoutError):
        async with asyncio.timeout(2):
            await db.flush()


@asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[None]:
    transport, state = Transport(settings, "vault"), settings.home.state("vault")
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_a_copy = settings.cluster.enabled and not settings.vault.root_key_file
    keyring = Keyring(root_key_path(settings), is_a_copy)
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(
            open_database(database_url(settings, "vault"), SCHEMA, MIGRATIONS)
        )
        try:
            chain, ca, token_key = await unseal_keys(database, keyring)
            log = AuditLog(chain, Checkpoint(state / _ANCHOR))
            db = AuditedDatabase(database, log)
            await finish_rotation(db, keyring)
        except CaissonError as error:
            raise SystemExit(f"The vault cannot start. {error.message}") from None
        stack.push_async_callback(log.checkpoint.save)
        stack.push_async_callback(_flush_at_stop, db)
        tasks = await stack.enter_async_context(Tasks())
        tasks.every(FLUSH_SECONDS, db.flush)
        tasks.every(1, log.checkpoint.save)
        tasks.every(3600, partial(erase_unused, db))
        if days := settings.vault.audit_retention_days:
            tasks.every(3600, partial(expire_records, db, days))
        if bound := settings.vault.max_audit_records:
            compactor = AuditCompactor(db, bound)
            await compactor.begin()
            tasks.every(COMPACT_SECONDS, compactor.compact)
        changes, writer = ChangeFeed(database), EgressWriter(db)
        tasks.every(0.25, changes.listen)
        tasks.every(3600, writer.forget_old_spools)
        tasks.spawn(writer.run())
        members, reader = MembershipServicer(db, settings.cluster), AuditReader(db)
        keys, scopes = ApiKeys(db, settings.vault.max_keys), Scopes(db, settings.vault.max_scopes)
        secrets, grants = Secrets(db, keyring, settings.vault.max_secrets), Grants(db, keyring)
        minter = await stack.enter_async_context(Minter(db, keyring, settings.netgw))
        by_file = {
            key_pb2: public.KeyServicer(keys),
            scope_pb2: public.ScopeServicer(scopes),
            secret_pb2: public.SecretServicer(secrets, db, keyring, tasks),
            audit_pb2: public.AuditServicer(reader),
            advice_pb2: public.PolicyServicer(database, reader),
            authentication_pb2: internal.AuthenticationServicer(keys, scopes, database, token_key),
            join_pb2: members,
            membership_pb2: members,
            data_key_pb2: internal.DataKeyServicer(DataKeys(db, keyring)),
            grant_pb2: internal.GrantServicer(grants, db),
            gateway_pb2: internal.GatewayServicer(ca, db, grants, changes, writer, minter),
        }
        servicers = {service_of(file): servicer for file, servicer in by_file.items()}
        await stack.enter_async_context(transport.serve(servicers, members.vet))
        yield
