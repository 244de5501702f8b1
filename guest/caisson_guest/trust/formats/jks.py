"""Java's older key store. A store that is damaged, or has another password, is a ValueError."""

import codecs

# hashlib would load OpenSSL, which the agent would then keep locked in memory.
from _sha1 import sha1  # type: ignore[import-not-found]
from collections.abc import Callable, Mapping

MAGIC = b"\xfe\xed\xfe\xed\0\0\0\2"
DEFAULT_PASSWORD = "changeit"
_PRIVATE_KEY, _TRUSTED_CERTIFICATE = 1, 2
_DIGEST_BYTES = 20


class _Reader:
    def __init__(self, content: bytes) -> None:
        self.content, self.at = content, len(MAGIC)

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.content):
            raise ValueError("the store is cut short")
        return self.content[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def field(self, length_size: int) -> bytes:
        return self.take(self.number(length_size))

    def certificate(self) -> bytes:
        self.field(2)  # Its type.
        return self.field(4)


def new(certificates: Mapping[bytes, bytes]) -> bytes:
    """A store that trusts these, by alias."""
    return _store([_entry(*each) for each in certificates.items()], DEFAULT_PASSWORD)


def edited(
    content: bytes,
    drop: Callable[[bytes, bytes], bool],
    add: Mapping[bytes, bytes],
    password: str = DEFAULT_PASSWORD,
) -> bytes:
    """`drop` is asked with the alias and the certificate of each trusted entry."""
    body = content[:-_DIGEST_BYTES]
    if not body.startswith(MAGIC) or content[-_DIGEST_BYTES:] != _digest(body, password):
        raise ValueError("the store is damaged, or has another password")
    reader, entries = _Reader(body), []
    for _ in range(reader.number(4)):
        start, kind, alias, _date = reader.at, reader.number(4), reader.field(2), reader.take(8)
        if kind == _PRIVATE_KEY:
            reader.field(4)
            for _ in range(reader.number(4)):
                reader.certificate()
        elif kind != _TRUSTED_CERTIFICATE:
            raise ValueError("the store has an entry of an unknown kind")
        elif drop(alias, reader.certificate()):
            continue
        entries.append(body[start : reader.at])
    return _store(entries + [_entry(*each) for each in add.items()], password)


def _entry(alias: bytes, certificate: bytes) -> bytes:
    head = _TRUSTED_CERTIFICATE.to_bytes(4) + len(alias).to_bytes(2) + alias + bytes(8)
    return head + b"\0\5X.509" + len(certificate).to_bytes(4) + certificate


def _store(entries: list[bytes], password: str) -> bytes:
    body = MAGIC + len(entries).to_bytes(4) + b"".join(entries)
    return body + _digest(body, password)


def _digest(body: bytes, password: str) -> bytes:
    secret = codecs.utf_16_be_encode(password, "replace")[0]
    digest: bytes = sha1(secret + b"Mighty Aphrodite" + body).digest()
    return digest
