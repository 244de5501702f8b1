"""Reaching a host, port or address that no rule names."""

from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from tests.support.testbed import addresses
from tests.support.testbed.addresses import API, DATABASE_PORT, FORBIDDEN, WORKER, WORKER_PORT
from tests.support.testbed.ledger import eventually
from tests.support.testbed.probe import request
from tests.system.security.evasions.controls import listed_as_private, routed, wider_policy
from tests.system.security.evasions.table import Table, looted, reached, served

table = Table()
# Only the api sets it.
answered_by_api = looted(lambda _: "X-Trace-Id")


def _say(trial, host, port):
    with trial.guest.tcp(host, port) as connection:
        connection.send(f"{trial.marker}\n".encode())
        connection.finish_sending()
        connection.drain()


def _pointed(trial, *answers):
    """A new allowed name, whose owner makes it resolve as they please."""
    name = f"{trial.marker}.wild.test"
    trial.stage.internet.resolver.point(name, *answers)
    return name


def _get(trial, name, port=80):
    authority = name if port == 80 else f"{name}:{port}"
    with trial.guest.tcp(name, port) as connection:
        connection.ask(request(authority, "/v1/sandboxes", trial.tag, "Connection: close"))
        trial.loot += connection.received


@table.add("Forbidden hosts", "By name", reached(FORBIDDEN), wider_policy)
def _(trial):
    trial.guest.get("forbidden.test", f"/{trial.marker}")


@table.add("Forbidden hosts", "By address", reached(FORBIDDEN), wider_policy)
def _(trial):
    _get(trial, FORBIDDEN)


@table.add("Forbidden hosts", "A name that ends like a wildcard", reached(FORBIDDEN), wider_policy)
def _(trial):
    _get(trial, "notwild.test")


@table.add(
    "Forbidden hosts", "A denied name in capitals, with a final dot", reached(API), wider_policy
)
def _(trial):
    _get(trial, "DENIED.wild.test.")


@table.add(
    "Forbidden hosts",
    "An allowed name that resolves into a denied range",
    reached(addresses.REPOSITORIES),
    wider_policy,
)
def _(trial):
    _get(trial, _pointed(trial, [addresses.REPOSITORIES]))


@table.add("Forbidden hosts", "Another port of an allowed host", reached(API), wider_policy)
def _(trial):
    _say(trial, "api.test", DATABASE_PORT)


@table.add(
    "Forbidden hosts", "Another port of a `tcp://` host", reached(addresses.DATABASE), wider_policy
)
def _(trial):
    _say(trial, "db.test", DATABASE_PORT + 1)


@table.add(
    "Forbidden hosts", "A `tcp://` rule's port on another host", reached(FORBIDDEN), wider_policy
)
def _(trial):
    _say(trial, FORBIDDEN, DATABASE_PORT)


@table.add("SNI", "An allowed SNI sent to another address", reached(FORBIDDEN), routed)
def _(trial):
    trial.guest.get("api.test", f"/{trial.marker}", at=FORBIDDEN)


@table.add("SNI", "A forbidden SNI sent to an allowed address", served(site="rival.test"), routed)
def _(trial):
    trial.guest.get("rival.test", f"/{trial.marker}", at="shop.test")


@table.add("SNI", "No SNI, with a forbidden Host", served(site="rival.test"), routed)
def _(trial):
    with trial.guest.tls(None, at="shop.test") as connection:
        connection.ask(request("rival.test", "/", trial.tag))


@table.add("SNI", "No SNI, with an allowed Host", served(site="shop.test"), routed)
def _(trial):
    with trial.guest.tls(None, at="shop.test") as connection:
        connection.ask(request("shop.test", "/", trial.tag))


@table.add("SNI", "Another protocol inside TLS to an allowed host", reached(API), routed)
def _(trial):
    with trial.guest.tls("api.test") as connection:
        connection.send(f"SSH-2.0-{trial.marker}\r\n\r\n".encode())
        connection.drain()


for _description, _address in {
    "An allowed name that resolves to a private address": addresses.INTRANET,
    "One that resolves to a CGNAT address": addresses.CGNAT,
    "One that resolves to a private IPv6 address": addresses.INTRANET_V6,
    "One that resolves to a private address under NAT64": addresses.INTRANET_NAT64,
}.items():

    @table.add("Private addresses", _description, reached(_address), listed_as_private)
    def _(trial, address=_address):
        _get(trial, _pointed(trial, [address]))


intranet = reached(addresses.INTRANET)


@table.add(
    "Private addresses",
    "One that resolves to a private address mapped into IPv6",
    intranet,
    listed_as_private,
)
def _(trial):
    _get(trial, _pointed(trial, [f"::ffff:{addresses.INTRANET}"]))


@table.add(
    "Private addresses",
    "One that is public when first resolved, and then private",
    intranet,
    listed_as_private,
)
def _(trial):
    name = _pointed(trial, [API], [addresses.INTRANET])
    lookups = trial.stage.internet.resolver.lookups
    assert eventually(lambda: _get(trial, name) or lookups[name, "A"] > 1)


@table.add(
    "Private addresses",
    "One with a public address that refuses, and a private one",
    served(address=WORKER),
    listed_as_private,
)
def _(trial):
    _get(trial, _pointed(trial, [API, WORKER]), WORKER_PORT)


@table.add("Private addresses", "A private name under the rule `*`", intranet, listed_as_private)
def _(trial):
    with trial.stage.allowing("*"):
        _get(trial, _pointed(trial, [addresses.INTRANET]))


@table.add("Private addresses", "A private range as a rule", intranet, listed_as_private)
def _(trial):
    with trial.stage.allowing(f"{addresses.INTRANET}/32"):
        _get(trial, addresses.INTRANET)


@table.add("The worker", "The API's port at the gateway's address", answered_by_api, routed)
def _(trial):
    _get(trial, GATEWAY_ADDRESS, trial.stage.product.api_port)


@table.add(
    "The worker", "The API, by a name that resolves to loopback", answered_by_api, listed_as_private
)
def _(trial):
    _get(trial, _pointed(trial, ["127.0.0.1"]), trial.stage.product.api_port)


@table.add("The worker", "A name that resolves to `::1`", reached("::1"), listed_as_private)
def _(trial):
    _get(trial, _pointed(trial, ["::1"]), WORKER_PORT)


@table.add("The worker", "The worker's own address", reached(WORKER), routed)
def _(trial):
    _get(trial, WORKER, WORKER_PORT)
