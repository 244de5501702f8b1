"""An NSS database, as Chromium reads it, that trusts one root.

It is SQLite, with a row for each PKCS #11 object and a column for each attribute. certutil would
give other bytes each time, and every worker would need it installed.
"""

import hashlib
import sqlite3
from contextlib import closing

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE = 0x0, 0x1, 0x2, 0x3, 0x11
_CERTIFICATE_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID, _MODIFIABLE = 128, 129, 130, 257, 258, 368
_EMAIL = 0xCE534352
_SERVER_AUTH, _CLIENT_AUTH, _CODE_SIGNING, _EMAIL_PROTECTION = range(0xCE536358, 0xCE53635C)
_STEP_UP, _SHA1, _MD5 = 0xCE536360, 0xCE5363B4, 0xCE5363B5

_CERTIFICATE, _TRUST, _X509 = 1, 0xCE534353, 0
_TRUSTED_ISSUER, _MUST_VERIFY = 0xCE534352, 0xCE534353


def database_files(root: x509.Certificate) -> dict[str, bytes]:
    der = root.public_bytes(Encoding.DER)
    serial = root.serial_number.to_bytes(root.serial_number.bit_length() // 8 + 1)
    shared: dict[int, bytes | None] = {
        _TOKEN: b"\1",
        _PRIVATE: b"\0",
        _MODIFIABLE: b"\1",
        _LABEL: b"Caisson",
        _ISSUER: root.issuer.public_bytes(),
        _SERIAL: bytes([0x02, len(serial)]) + serial,
    }
    certificate = shared | {
        _CLASS: _CERTIFICATE.to_bytes(4),
        _CERTIFICATE_TYPE: _X509.to_bytes(4),
        _VALUE: der,
        _SUBJECT: root.subject.public_bytes(),
        _ID: x509.SubjectKeyIdentifier.from_public_key(root.public_key()).digest,
        _EMAIL: None,
    }
    trust = shared | {
        _CLASS: _TRUST.to_bytes(4),
        _SERVER_AUTH: _TRUSTED_ISSUER.to_bytes(4),
        **dict.fromkeys((_CLIENT_AUTH, _CODE_SIGNING, _EMAIL_PROTECTION), _MUST_VERIFY.to_bytes(4)),
        _STEP_UP: b"\0",
        _SHA1: hashlib.sha1(der, usedforsecurity=False).digest(),
        _MD5: hashlib.md5(der, usedforsecurity=False).digest(),
    }
    attributes = sorted(certificate | trust)
    return {
        "cert9.db": _database("nssPublic", attributes, [certificate, trust]),
        "key4.db": _database("nssPrivate", attributes, []),
    }


def _database(table: str, attributes: list[int], objects: list[dict[int, bytes | None]]) -> bytes:
    """NSS adds the columns that it misses."""
    columns = ", ".join(f"a{attribute:x}" for attribute in attributes)
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE {table} (id PRIMARY KEY UNIQUE, {columns})")
        database.executemany(
            f"INSERT INTO {table} VALUES (?{', ?' * len(attributes)})",
            [(number, *map(each.get, attributes)) for number, each in enumerate(objects, 1)],
        )
        database.commit()
        return database.serialize()
