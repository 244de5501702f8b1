"""Tokens that name one sandbox or volume and the key that fetched them, with a MAC of both.

They are derived, so none is stored. Each works for as long as its subject and its key last.
"""

import hmac
from enum import StrEnum, auto
from typing import NamedTuple

_VERSION = "2"
_MAC_BYTES = 20


class Purpose(StrEnum):
    # A sandbox's commands and files.
    ACCESS = auto()
    # A sandbox's ports.
    TRAFFIC = auto()
    # One port of a sandbox, until a time.
    LINK = auto()
    # A volume's contents.
    VOLUME = auto()
    # One upload for a template's builds, until a time.
    UPLOAD = auto()


class Claim(NamedTuple):
    subject: str
    key_id: str


def derive(key: bytes, purpose: Purpose, claim: Claim) -> str:
    text = f"{claim.subject}~{claim.key_id}"
    mac = hmac.digest(key, f"{_VERSION}\0{purpose}\0{text}".encode(), "sha256")
    return f"{text}_{_VERSION}{mac[:_MAC_BYTES].hex()}"


def claim_of(key: bytes, purpose: Purpose, token: str) -> Claim | None:
    subject, _, key_id = token.rpartition("_")[0].rpartition("~")
    claim = Claim(subject, key_id)
    genuine = token.isascii() and hmac.compare_digest(derive(key, purpose, claim), token)
    return claim if genuine and subject else None
