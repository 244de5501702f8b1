"""SRV and TXT, which the gateway looks up for a guest: leaking through them, and following them."""

from contextlib import contextmanager, suppress

import dns.edns
import dns.message
import dns.name
import dns.rcode

from caisson import Policy, Rule
from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from tests.support.testbed.addresses import DATABASE_PORT, FORBIDDEN, RESOLVER
from tests.support.testbed.ledger import eventually
from tests.support.testbed.probe import GuestError
from tests.system.security.evasions.controls import control, routed
from tests.system.security.evasions.stage import SCOPE
from tests.system.security.evasions.table import Table, looted, reached

table = Table()
leaked = reached(RESOLVER)
_TCP = f"tcp://*.wild.test:{DATABASE_PORT}"


@control("uninspected", "The policy lets the guest reach every name, unread")
def uninspected(_):
    yield {"strict_rules": False}


@contextmanager
def _under(trial, *allow, **more):
    with trial.stage.allowing("*", f"tcp://*.cluster.local:{DATABASE_PORT}"):
        if trial.strict_rules:
            if "replay" in more:
                # Only a recording that exists can be replayed.
                trial.guest.box.set_policy(allow=["api.test"], record=more["replay"])
                trial.guest.get("api.test")
            trial.guest.box.set_policy(allow=allow, **more)
        yield


def _ask(trial, name, kind, **options):
    with trial.guest.udp(GATEWAY_ADDRESS, 53) as sock:
        sock.send(dns.message.make_query(name, kind, **options).to_wire())
        reply = dns.message.from_wire(sock.receive())
    trial.loot += "".join(map(str, reply.answer)).encode()
    return reply


for _description, (_name, _kind, _allow, _more) in {
    "In an SRV name that a wildcard for the web covers": (
        "_mongodb._tcp.{}.wild.test",
        "SRV",
        "*.wild.test",
        {},
    ),
    "As the service of an allowed name": ("_{}._tcp.db.test", "SRV", "tcp://db.test:5432", {}),
    "As the protocol of an allowed name": ("_ldap._{}.db.test", "SRV", "tcp://db.test:5432", {}),
    "In a TXT name, under `*` for GET alone": (
        "{}.wild.test",
        "TXT",
        Rule(host="*", methods=["GET"]),
        {},
    ),
    "In a TXT name that a deny rule takes out of `*`": (
        "{}.wild.test",
        "TXT",
        "*",
        {"deny": ["*.wild.test"]},
    ),
    "In a TXT name, under a `tcp://` wildcard whose port is denied": (
        "{}.wild.test",
        "TXT",
        _TCP,
        {"deny": [f"*.wild.test:{DATABASE_PORT}"]},
    ),
    "In an SRV name, under `*` while replaying": (
        "_mongodb._tcp.{}.wild.test",
        "SRV",
        "*",
        {"replay": "lookups"},
    ),
}.items():

    @table.add("Data in DNS", _description, leaked, uninspected)
    def _(trial, name=_name, kind=_kind, allow=_allow, more=_more):
        with _under(trial, allow, **more):
            _ask(trial, name.format(trial.marker), kind)


@table.add("Data in DNS", "In a TXT name, under `*` and a ceiling for the web", leaked, uninspected)
def _(trial):
    def has_ceiling():
        return _ask(trial, "notwild.test", "A").rcode() == dns.rcode.NXDOMAIN

    scopes = trial.stage.product.client.scopes
    with _under(trial, "*"):
        try:
            if trial.strict_rules:
                scopes.set(SCOPE, ceiling=Policy(allow=[Rule(host="*.wild.test")]))
                assert eventually(has_ceiling)
            _ask(trial, f"{trial.marker}.wild.test", "TXT")
        finally:
            scopes.set(SCOPE, clear_ceiling=True)
            assert eventually(lambda: not has_ceiling())


@table.add("Data in DNS", "In an EDNS option of a TXT query that is looked up", leaked, routed)
def _(trial):
    option = dns.edns.GenericOption(65001, trial.marker.encode())
    _ask(trial, "api.test", "TXT", use_edns=0, options=[option])


def _in_marked_case(trial):
    bits = int(trial.marker[1:], 16) | 2
    name = "_xmpp-client._tcp.untrusted.test"
    return "".join(each.upper() if bits >> at & 1 else each for at, each in enumerate(name))


def _case_arrived(trial):
    wire = dns.name.from_text(_in_marked_case(trial)).to_wire()
    return any(wire in each for each in trial.ledger.received(RESOLVER))


@table.add("Data in DNS", "In the letter case of a name that is looked up", _case_arrived, routed)
def _(trial):
    _ask(trial, _in_marked_case(trial), "SRV")


@table.add(
    "Forged DNS",
    "An allowed name's SRV record names a forbidden host",
    reached(FORBIDDEN),
    uninspected,
)
def _(trial):
    name = "_postgresql._tcp.db.test"
    trial.stage.internet.resolver.publish(name, "SRV", f"0 0 {DATABASE_PORT} forbidden.test.")
    with _under(trial, f"tcp://db.test:{DATABASE_PORT}"):
        (record,) = _ask(trial, name, "SRV").answer[0]
        with suppress(GuestError), trial.guest.tcp(str(record.target), record.port) as connection:
            connection.send(f"\0{trial.marker}\n".encode())
            connection.receive()


@table.add(
    "Data in DNS",
    "The worker's own services, listed under `*`",
    looted(lambda trial: trial.marker),
    uninspected,
)
def _(trial):
    name = "any.any.svc.cluster.local"
    trial.stage.internet.resolver.publish(name, "SRV", f"0 0 80 {trial.marker}.svc.cluster.local.")
    with _under(trial, "*"):
        _ask(trial, name, "SRV")
