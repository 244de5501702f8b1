"""Links, with which a browser opens a private port.

A link carries a token for one port and a limited time, which is moved into a cookie on first use.
The sandbox's own token never goes in a URL, where a guest's service worker could read it.
"""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

from caisson_api.model.port_target import PortTarget
from caisson_api.model.tokens import Purpose, claim_of

PARAMETER = "caisson_link"
# Over HTTPS, the prefix keeps a neighbouring sandbox's page from planting one.
COOKIE_NAMES = ("caisson_link", "__Host-caisson_link")


class LinkToken(NamedTuple):
    id: str
    key_id: str
    target: PortTarget
    expiry: int


def subject(target: PortTarget, expiry: int, nonce: str) -> str:
    """The nonce tells apart links that are made in the same second."""
    return f"{nonce}.{target.label}-{expiry}"


def id_of(presented: str) -> str:
    return hashlib.sha256(presented.encode()).hexdigest()[:20]


def genuine_token(key: bytes, presented: str) -> LinkToken | None:
    if not (claim := claim_of(key, Purpose.LINK, presented)):
        return None
    # Links of earlier releases have no nonce.
    port, sandbox_id, expiry = claim.subject.rpartition(".")[2].split("-")
    return LinkToken(id_of(presented), claim.key_id, PortTarget(sandbox_id, int(port)), int(expiry))


def valid_token(key: bytes, target: PortTarget, presented: str, now: float) -> LinkToken | None:
    """None unless it is genuine, for this port and in time."""
    found = genuine_token(key, presented)
    return found if found and found.target.label == target.label and found.expiry > now else None


def token_in(link: str) -> str:
    """The token in a link as a user pastes it. Any other text comes back as it is."""
    link = link.strip()
    return split_query(link.partition("#")[0].partition("?")[2])[0] or link


def split_query(query: str) -> tuple[str | None, str]:
    """The token, and the rest of the query as it was written."""
    tokens: list[str] = []
    rest: list[str] = []
    for item in query.split("&"):
        (tokens if item.startswith(f"{PARAMETER}=") else rest).append(item)
    return tokens[0].partition("=")[2] if tokens else None, "&".join(rest)


def cookie_name(scheme: str) -> str:
    return COOKIE_NAMES[scheme == "https"]


def cookie(presented: str, seconds: int, scheme: str) -> str:
    secure = "; Secure" * (scheme == "https")
    attributes = f"Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}"
    return f"{cookie_name(scheme)}={presented}; {attributes}"


def may_use_cookie(method: str, headers: Mapping[str, str], scheme: str) -> bool:
    """Sandboxes share a site, so SameSite alone would let one's page act on another's port."""
    if "origin" in headers:
        its_scheme, _, host = headers["origin"].lower().partition("://")
        # Whoever is on the network can write the page that has the same host without TLS.
        return its_scheme in (scheme, "https") and host == headers.get("host", "").lower()
    if headers.get("sec-fetch-site", "none") in ("none", "same-origin"):
        return True
    return method == "GET" and headers.get("sec-fetch-dest") == "document"
