"""A join token is a short-lived certificate with its key and its authority.

So a new worker can tell the real vault from another, and no port takes a call without mutual TLS.
"""

import base64
import json

from caisson_lib.cluster.certificates import key_matches
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.cluster.identity import Kind

_PREFIX = "caisson_join1_"


def encode_token(credentials: Credentials) -> str:
    parts = (credentials.authority, credentials.certificate, credentials.key)
    return (
        _PREFIX
        + base64.urlsafe_b64encode(json.dumps([p.decode() for p in parts]).encode()).decode()
    )


def decode_token(text: str) -> Credentials:
    """White space is dropped, since a token is long enough to be wrapped on its way."""
    text = "".join(text.split())
    try:
        parts = json.loads(base64.urlsafe_b64decode(text.removeprefix(_PREFIX)))
        token = Credentials(*map(str.encode, parts))
        if token.info.identity.kind is Kind.JOIN and key_matches(token.certificate, token.key):
            return token
    except (ValueError, TypeError):
        pass
    raise ValueError("it is not a whole join token")
