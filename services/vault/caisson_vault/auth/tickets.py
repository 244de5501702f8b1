"""Tickets, which carry an API key to a browser in a link that works once.

The key is stored sealed under the ticket, and the ticket only as a digest. So neither the database
nor a spent link gives the key, and every replica agrees on which tickets are spent.
"""

import hmac
import secrets
from base64 import urlsafe_b64encode

from cryptography.fernet import Fernet

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.database import Database
from caisson_vault.db import tickets

LIFETIME_SECONDS = 120
MAX_PER_KEY = 16


def _derive(ticket: str, purpose: bytes) -> bytes:
    return hmac.digest(ticket.encode(), purpose, "sha256")


def _sealer(ticket: str) -> Fernet:
    return Fernet(urlsafe_b64encode(_derive(ticket, b"seal")))


async def issue_ticket(database: Database, key_id: str, key: str) -> str:
    ticket = secrets.token_hex(20)
    digest, sealed = _derive(ticket, b"find"), _sealer(ticket).encrypt(key.encode())
    async with database.connection() as connection:
        await tickets.insert(connection, digest, key_id, sealed, LIFETIME_SECONDS)
        await tickets.prune(connection, key_id, MAX_PER_KEY)
    return ticket


async def redeem_ticket(database: Database, ticket: str) -> str:
    """Gives the key."""
    sealed = await database.query(tickets.take, _derive(ticket, b"find"))
    if sealed is None:
        raise CaissonError(
            Reason.UNAUTHENTICATED,
            "This link has been used or has expired. `caisson console` gives another.",
        )
    return _sealer(ticket).decrypt(sealed).decode()
