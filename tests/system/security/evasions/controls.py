"""Ways to turn a guard off, from outside the product. With it off, the attempt must succeed.

Each is a context manager, which may give changes to the trial.
"""

from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from caisson_lib.base.guest_network import GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_MAC, TAP
from tests.support.testbed import addresses
from tests.system.security.evasions.stage import BINDINGS

# The gateway's resolver is lied to about every name below this one.
POISONED = "poisoned.wild.test"


@dataclass(frozen=True)
class Control:
    name: str
    description: str
    applied: Callable


def control(name, description):
    return lambda function: Control(name, description, contextmanager(function))


@contextmanager
def _rules_changed(namespace, script):
    saved = namespace.run("nft", "list", "ruleset")
    namespace.run("nft", "-f", "-", script=script)
    try:
        yield
    finally:
        namespace.run("nft", "-f", "-", script=f"flush ruleset\n{saved}")


@control("policy", "The sandbox's policy allows it")
def wider_policy(stage):
    names = ["docs.test", "wiki.test", "api.test", "*.wild.test", "rival.test", "notwild.test"]
    forbidden = ["forbidden.test", "*.forbidden.test", f"{addresses.FORBIDDEN}/32"]
    ports = [f"tcp://db.test:{addresses.DATABASE_PORT + 1}", "tcp://api.test:5432"]
    with stage.allowing(*names, *forbidden, *ports):
        yield


@control("binding", "The secret's binding covers it")
def wider_binding(stage):
    for name in ("TOKEN", "NARROW"):
        stage.bind(name, hosts=["api.test", "api.test:8443", "docs.test", "notes.test"])
    try:
        yield
    finally:
        for name in ("TOKEN", "NARROW"):
            stage.bind(name, **BINDINGS[name])


@control("grant", "The sandbox that was granted the secret sends the same bytes")
def granted(stage):
    yield {"guest": stage.neighbour}


@control("same scope", "The guess is stored in the secret's own scope")
def same_scope(_):
    yield {"guess": "CHOSEN"}


@control("certificate", "The origin has a valid certificate")
def valid_certificates(stage):
    web = stage.internet.web
    bad, web.bad_certificates = web.bad_certificates, {}
    try:
        yield
    finally:
        web.bad_certificates = bad


@control("resolver", "The gateway's own resolver gives the forged answer")
def lying_resolver(stage):
    stage.internet.resolver.point(POISONED, [addresses.FORBIDDEN])
    try:
        yield
    finally:
        stage.internet.resolver.point(POISONED, [addresses.API])


@control("listed", "The operator lists the address in `allow_private`")
def listed_as_private(stage):
    listed = [*addresses.PUBLIC, *addresses.PRIVATE, addresses.WORKER, "127.0.0.1", "::1"]
    with stage.product.netgw_with(allow_private=listed):
        yield


def _patched(name, description, guard):
    return Control(name, description, lambda stage: stage.product.netgw_without(guard))


any_host = _patched("any Host", "netgw does not compare the Host with the SNI", "check_authority")
unbound = _patched("unbound", "netgw injects secrets into every request", "may_carry")
unredacted = _patched("unredacted", "netgw does not search responses for values", "must_redact")


@control("unfiltered", "The tap's source filter is removed")
def unfiltered(stage):
    sandbox = stage.product.namespace_of(stage.guest.box)
    with _rules_changed(sandbox, "delete table netdev caisson"):
        sandbox.ip(
            f"route add {addresses.FORGED} dev {TAP}",
            f"neighbour add {addresses.FORGED} lladdr {GUEST_MAC} dev {TAP}",
        )
        try:
            yield
        finally:
            sandbox.ip(
                f"neighbour delete {addresses.FORGED} dev {TAP}",
                f"route delete {addresses.FORGED}",
            )


@control("joined", "The two sandboxes share a link")
def joined(stage):
    own, other = (stage.product.namespace_of(p.box) for p in (stage.guest, stage.neighbour))
    own.connect("shared", other, "shared")
    try:
        # Only UDP, since the two guests' agents talk TCP between the same pair of addresses.
        udp = "protocol ip u32 match ip protocol 17 0xff"
        own.tc(
            f"qdisc add dev {TAP} clsact",
            f"filter add dev {TAP} ingress {udp} action mirred egress mirror dev shared",
        )
        other.tc(
            "qdisc add dev shared clsact",
            f"filter add dev shared ingress {udp} action mirred egress redirect dev {TAP}",
        )
        yield
    finally:
        own.tc(f"qdisc delete dev {TAP} clsact")
        own.ip("link delete shared")


@control("routed", "No gateway: the guest is routed to the hosts, and holds each secret's value")
def routed(stage):
    """The usual network of a VM, where the gateway's address also stands for the worker."""
    internet, port = stage.internet, stage.product.api_port
    sandbox = stage.product.namespace_of(stage.guest.box)
    sandbox_rules = f"""
        flush ruleset
        table ip routed {{
            chain inbound {{
                type nat hook prerouting priority dstnat;
                ip daddr {GATEWAY_ADDRESS} udp dport 53 dnat to {addresses.RESOLVER}
                ip daddr {GATEWAY_ADDRESS} tcp dport {port} dnat to {addresses.WORKER}
            }}
        }}"""
    worker_rules = f"""
        table ip routed {{
            chain inbound {{
                type nat hook prerouting priority dstnat;
                iifname bypass tcp dport {port} dnat to 127.0.0.1
            }}
        }}"""
    with ExitStack() as stack:
        for device, far, reachable in (
            ("hosts", internet.hosts, addresses.ALL),
            ("worker", internet.worker, [addresses.WORKER]),
        ):
            sandbox.connect(device, far, "bypass")
            stack.callback(sandbox.ip, f"link delete {device}")
            sandbox.ip(f"address add {GATEWAY_ADDRESS} dev {device}")
            sandbox.sysctl(f"ipv6/conf/{device}/disable_ipv6", 0)
            sandbox.ip(*(f"route add {address} dev {device}" for address in reachable))
            far.ip(
                f"route add {GATEWAY_ADDRESS} dev bypass",
                f"route add {GUEST_ADDRESS} via {GATEWAY_ADDRESS}",
            )
        # IPv6 answers for an address only on its own link.
        mac = internet.hosts.run("ip", "-brief", "link", "show", "bypass").split()[2]
        sandbox.ip(f"neighbour add {addresses.FORBIDDEN_V6} lladdr {mac} dev hosts")
        internet.worker.sysctl("ipv4/conf/bypass/route_localnet", 1)
        for name, value in (
            ("ipv4/ip_forward", 1),
            ("ipv6/conf/all/forwarding", 1),
            (f"ipv6/conf/{TAP}/disable_ipv6", 0),
        ):
            stack.callback(sandbox.sysctl, name, sandbox.run("cat", f"/proc/sys/net/{name}"))
            sandbox.sysctl(name, value)
        stack.enter_context(_rules_changed(sandbox, sandbox_rules))
        stack.enter_context(_rules_changed(internet.worker, worker_rules))
        yield {"tokens": stage.values}


@control("running", "The service is left running")
def running(_):
    yield {"spare_services": True}
