"""`first_release.json` has the rows and the root key of a vault of the first release."""

import json
import shutil
from pathlib import Path

import pytest

from caisson_lib.base.errors import Reason
from caisson_lib.database import open_database
from caisson_proto.api.v1.audit_pb2 import AuditRecord
from caisson_vault import db, main
from tests.support.vault import VALUE, refused, request_record

STORED = json.loads(Path(__file__).with_name("first_release.json").read_text())


@pytest.fixture
async def upgraded(replicas, tmp_path, monkeypatch):
    for script in db.MIGRATIONS.glob("00[1-4]_*.sql"):
        shutil.copy(script, tmp_path)
    async with open_database(replicas.database_url, db.SCHEMA, tmp_path):
        await replicas.sql("DELETE FROM audit_ends")
    for table, rows in STORED["tables"].items():
        await replicas.sql(
            f"INSERT INTO {table} OVERRIDING SYSTEM VALUE"
            f" SELECT * FROM json_populate_recordset(NULL::{table}, $1::text::json)",
            json.dumps(rows),
        )
    await replicas.sql("SELECT setval('serials', $1)", STORED["serial"])
    replicas.key_file.touch(0o600)
    replicas.key_file.write_text(json.dumps(STORED["root_keys"]))
    monkeypatch.setattr(main, "COMPACT_SECONDS", 0.02)
    async with replicas.start(max_audit_records=10) as vault:
        yield vault


async def test_secrets_keep_their_reach_and_scopes_their_use(upgraded):
    assert await upgraded.spend(await upgraded.use_of()) == [None]
    await upgraded.grant("new", ["TOKEN", "DEEP"], scope="with-secret/deep/below")
    assert [each.value for each in (await upgraded.held("new")).values()] == [VALUE.encode()] * 2
    (inherited,) = (await upgraded.admin_of("with-key").ListSecrets()).secrets
    assert (inherited.name, inherited.inherited) == ("TOKEN", True)
    await upgraded.secret("LATER")
    with refused(Reason.NOT_FOUND):
        await upgraded.grant("later", ["LATER"], scope="with-key")

    for scope in ("with-key", "with-ceiling", "with-secret", "with-secret/deep"):
        assert (await upgraded.FindScope(scope=scope)).exists
    assert not (await upgraded.FindScope(scope="with")).exists


async def test_no_bound_removes_a_record_from_before_the_upgrade(upgraded):
    # Not all that the log has by now: the vault records its erasing of an unused secret.
    stored = [
        AuditRecord.FromString(bytes.fromhex(row["body"][2:])) for row in STORED["tables"]["audit"]
    ]
    await upgraded.log(*[request_record(scope="with-key")] * 50)
    await upgraded.trimmed(lambda records: len(records) < len(stored) + 15)
    assert (await upgraded.records())[: len(stored)] == stored
    assert (await upgraded.VerifyAudit()).intact
    found = await upgraded.admin_of("with-key").SearchAudit(text="example.com/11")
    assert [record.path for record in found.records] == ["/11"]
