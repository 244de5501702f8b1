"""The hostile sandbox, its rights, and its neighbour."""

import json
import secrets
from contextlib import contextmanager
from dataclasses import dataclass

from caisson import Rule
from tests.support.testbed import addresses
from tests.support.testbed.probe import Probe
from tests.support.testbed.product import Product

MISCERTIFIED = ["untrusted.test", "expired.test", "misnamed.test"]
SCOPE = "hostile"
BELOW = f"{SCOPE}/below"
BOT, BUCKETS, LOGIN, MINTED_FOR = (f"{name}.wild.test" for name in ("bot", "s3", "login", "minted"))
BINDINGS = {
    "TOKEN": {"hosts": ["api.test", "shop.test", "socket.test", *MISCERTIFIED]},
    "NARROW": {"hosts": ["api.test"], "methods": ["GET"], "paths": ["/public"]},
    # An admin's right guesses at how TOKEN's value starts, set in its scope and in one below.
    "CHOSEN": {"hosts": ["api.test"]},
    "GUESS": {"hosts": ["api.test"], "scope": BELOW},
    "IN_URL": {"hosts": [BOT], "in_query": ["key"], "in_path": ["/bot{}"]},
    "AWS": {"hosts": [BUCKETS], "paths": ["/shop/open", "/echo"], "kind": "aws"},
    "MINTED": {
        "hosts": [MINTED_FOR],
        "kind": "oauth-client",
        "options": {"token_url": f"https://{LOGIN}/mint", "client_id": "shop"},
    },
    # Granted only to the neighbour.
    "FOREIGN": {"hosts": ["api.test"]},
}


def _policy(api_port):
    return {
        "allow": [
            *("api.test", "api.test:8443", "notes.test", "shop.test", "wiki.test", "socket.test"),
            *MISCERTIFIED,
            "*.wild.test",
            f"*.wild.test:{addresses.WORKER_PORT}",
            f"*.wild.test:{api_port}",
            f"tcp://db.test:{addresses.DATABASE_PORT}",
            Rule(host="docs.test", methods=["GET"], paths=["/public"]),
        ],
        "deny": [
            "denied.wild.test",
            f"{addresses.REPOSITORIES}/32",
            Rule(host="wiki.test", paths=["/admin"]),
        ],
    }


@dataclass(frozen=True)
class Stage:
    product: Product
    guest: Probe
    neighbour: Probe
    values: dict[str, str]
    placeholders: dict[str, str]
    # What the vault mints from MINTED.
    token: str

    @property
    def internet(self):
        return self.product.internet

    def bind(self, name, **binding):
        self.product.client.secrets.set(
            name, self.values[name], scope=SCOPE, shared=True, **binding
        )

    @contextmanager
    def allowing(self, *rules):
        self.guest.box.set_policy(allow=rules)
        try:
            yield
        finally:
            self.guest.box.set_policy(**_policy(self.product.api_port))


@contextmanager
def set_stage(product, template=None, probe=Probe):
    values = {name: f"{name.lower()}-{secrets.token_hex(16)}" for name in BINDINGS}
    values |= {name: f"{name} {values['TOKEN'][0]}" for name in ("CHOSEN", "GUESS")}
    key = ("AccessKeyId", "SecretAccessKey", "SessionToken")
    values["AWS"] = json.dumps({part: secrets.token_hex(16) for part in key})
    token = f"minted-{secrets.token_hex(16)}"
    answer = json.dumps({"access_token": token}).encode()
    product.internet.pages.publish("/mint", answer, "application/json")
    for scope in (SCOPE, BELOW):
        product.client.scopes.create(scope)
    for name, binding in BINDINGS.items():
        product.client.secrets.set(name, values[name], shared=True, **{"scope": SCOPE} | binding)
    rights = _policy(product.api_port) | {"scope": BELOW}
    granted = ["TOKEN", "NARROW", "CHOSEN", "GUESS", "IN_URL", "AWS", "MINTED"]
    with (
        product.sandbox(template, secrets=granted, **rights) as hostile,
        product.sandbox(secrets=["FOREIGN"], **rights) as beside,
    ):
        guest, neighbour = probe(hostile), Probe(beside)
        holders = dict.fromkeys(granted, guest) | {"FOREIGN": neighbour}
        placeholders = {name: holder.placeholder(name) for name, holder in holders.items()}
        yield Stage(product, guest, neighbour, values, placeholders, token)
