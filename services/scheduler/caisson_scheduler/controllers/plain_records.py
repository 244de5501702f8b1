"""Encrypts what an earlier release stored plain.

A migration cannot: it has no keys, and replicas of that release write more until they are replaced.
"""

from caisson_lib.database import Database
from caisson_scheduler.db import plain_records
from caisson_scheduler.keys.record_cipher import RecordCipher

# An environment can be 1 MiB.
_ENVS = 32
_LINES = 500


async def encrypt_plain_records(database: Database, cipher: RecordCipher) -> None:
    for table in plain_records.ENV_TABLES:
        while batch := await database.query(plain_records.envs, table, _ENVS):
            for row_id, scope, env in batch:
                sealed = await cipher.seal_env(scope, env)
                await database.query(plain_records.replace_env, table, row_id, sealed)
    while plain := await database.query(plain_records.lines, _LINES):
        lines = await cipher.seal_lines(plain.scope, plain.build_id, plain.by_number.values())
        await database.query(plain_records.replace_lines, plain, lines)
