"""Real vault replicas on one database, called as the api, the scheduler and a gateway would."""

import asyncio
import os
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import asyncpg
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass

from caisson_lib.base.errors import CaissonError
from caisson_lib.base.home import Home
from caisson_lib.rpc.caller import CALLER
from caisson_lib.rpc.dial import dial, opened
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import audit_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_vault.main import running
from tests.support.policies import policy

HOST = "api.example.com"
VALUE = "hunter2-the-real-value"
_METHODS = {
    method.name: method
    for name in (
        *(f"api.v1.{name}" for name in ("Key", "Scope", "Secret", "Audit", "Policy")),
        *(f"vault.v1.{name}" for name in ("Authentication", "Grant", "Gateway", "DataKey")),
    )
    for method in descriptor_pool.Default().FindServiceByName(f"caisson.{name}Service").methods
}


@contextmanager
def refused(reason, match=None):
    with pytest.raises(CaissonError, match=match) as caught:
        yield caught
    assert caught.value.reason == reason, caught.value.message


class Vault:
    """Each RPC is a method that takes its request's fields."""

    def __init__(self, channel, caller=None, home=None, process=None):
        self.home = home
        self.process = process
        self._channel = channel
        self._caller = caller or Caller(key_id="key_root", role=ROLE_ADMIN)

    def admin_of(self, scope, key_id="key_tenant"):
        return Vault(self._channel, Caller(key_id=key_id, scope=scope, role=ROLE_ADMIN))

    def __getattr__(self, name):
        method = _METHODS[name]
        request = GetMessageClass(method.input_type)
        make = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        rpc = make(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=request.SerializeToString,
            response_deserializer=GetMessageClass(method.output_type).FromString,
        )

        def call(**fields):
            async def unary():
                CALLER.set(self._caller)
                return await rpc(request(**fields))

            CALLER.set(self._caller)
            return opened(rpc(request(**fields))) if method.server_streaming else unary()

        return call

    async def secret(self, name="TOKEN", value=VALUE, **fields):
        fields.setdefault("binding", {"hosts": [HOST]})
        return (await self.SetSecret(name=name, value=value, **fields)).secret

    async def grant(self, sandbox_id="box", secrets=("TOKEN",), **fields):
        fields = {"worker_id": "w1", "policy": policy(HOST), **fields}
        return (await self.IssueGrant(sandbox_id=sandbox_id, secrets=secrets, **fields)).grant

    async def held(self, sandbox_id="box", worker_id="w1"):
        rights = await self.GetRights(sandbox_id=sandbox_id, worker_id=worker_id)
        return {secret.name: secret for secret in rights.secrets}

    async def use_of(self, sandbox_id="box", names=("TOKEN",)):
        held = await self.held(sandbox_id)
        record = request_record(sandbox_id, secrets=names)
        return {"record": record, "revisions": [held[name].revision for name in names]}

    async def spend(self, *uses, worker_id="w1"):
        """A refusal or None for each use."""
        response = await self.RecordEgress(worker_id=worker_id, uses=uses)
        refusals = {refusal.index: refusal for refusal in response.refusals}
        return [refusals.get(index) for index in range(len(uses))]

    async def log(self, *records):
        await self.RecordEgress(worker_id="w1", records=records)

    async def records(self, **fields):
        async with self.ReadAudit(**fields) as pages:
            return [record async for page in pages for record in page.records]

    async def trimmed(self, enough):
        """The records, once the vault has removed enough of them."""
        async with asyncio.timeout(30):
            while not enough(await self.records()):
                await asyncio.sleep(0.05)
        return await self.records()


def request_record(sandbox_id="box", **fields):
    usual = {
        "kind": audit_pb2.AUDIT_KIND_REQUEST,
        "outcome": audit_pb2.AUDIT_OUTCOME_ALLOWED,
        "protocol": "https",
        "host": HOST,
        "port": 443,
        "method": "GET",
        "path": "/",
    }
    return audit_pb2.AuditRecord(sandbox_id=sandbox_id, **usual | fields)


class Replicas:
    def __init__(self, folder, database_url):
        self.folder = folder
        self.database_url = database_url
        self.key_file = folder / "root-keys.json"

    @contextmanager
    def _home(self, name):
        home = Home(self.folder / name)
        home.prepare()
        try:
            yield home
        finally:
            shutil.rmtree(home.runtime)

    @asynccontextmanager
    async def start(self, name="a", cluster=None, netgw=None, **vault):
        """A replica in this process."""
        async with AsyncExitStack() as stack:
            home = stack.enter_context(self._home(name))
            vault = {"root_key_file": self.key_file, **vault}
            settings = Settings(
                home=home,
                database_url=self.database_url,
                vault=vault,
                cluster=cluster or {},
                netgw=netgw or {},
            )
            await stack.enter_async_context(running(settings))
            channel = await stack.enter_async_context(dial(home.socket("vault"), "vault"))
            yield Vault(channel, home=home)

    @asynccontextmanager
    async def spawn(self, name="a", **variables):
        """A replica in a process of its own, with failpoints, which ends in `kill -9`."""
        with self._home(name) as home:
            env = {k: v for k, v in os.environ.items() if not k.startswith("CAISSON_")} | {
                "CAISSON_HOME": str(home.path),
                "CAISSON_DATABASE_URL": self.database_url,
                "CAISSON_VAULT_ROOT_KEY_FILE": str(self.key_file),
                "CAISSON_TEST_FAILPOINTS": str(self.folder),
            }
            process = subprocess.Popen([sys.executable, "-m", "caisson_vault"], env=env | variables)
            try:
                while not (home.runtime / "vault.sock").exists():
                    assert process.poll() is None
                    await asyncio.sleep(0.05)
                async with dial(home.socket("vault"), "vault") as channel:
                    try:
                        yield Vault(channel, home=home, process=process)
                    finally:
                        process.kill()
            finally:
                process.kill()
                process.wait()

    @asynccontextmanager
    async def connected(self):
        """Goes behind the vault's back."""
        connection = await asyncpg.connect(
            self.database_url, server_settings={"search_path": "vault"}
        )
        try:
            yield connection
        finally:
            await connection.close()

    async def sql(self, query, *arguments):
        async with self.connected() as connection:
            return await connection.fetch(query, *arguments)

    async def waiting(self, event="Lock"):
        """How many sessions wait for it."""
        query = """
            SELECT FROM pg_stat_activity
            WHERE datname = current_database() AND $1 IN (wait_event_type, wait_event)
        """
        return len(await self.sql(query, event))

    async def until_waiting(self, sessions=1, event="Lock"):
        async with asyncio.timeout(30):
            while await self.waiting(event) < sessions:
                await asyncio.sleep(0.01)

    async def dump(self):
        """Every row, as text, with bytes in hex."""
        tables = await self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'vault'")
        union = " UNION ALL ".join(f"SELECT t::text FROM {name} t" for (name,) in tables)
        return "\n".join(row[0] for row in await self.sql(union))
