"""E2B's network options, as a policy, a header set and ingress."""

from collections.abc import Iterable
from ipaddress import IPv4Network, collapse_addresses, ip_network
from typing import Any

from pydantic import Field

from caisson_api.frontends.e2b.control import views
from caisson_api.frontends.e2b.errors import E2bError, unsupported
from caisson_api.frontends.e2b.routes import E2bContext, Fields, Routes
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.policy_pb2 import Policy, Rule
from caisson_proto.api.v1.secret_pb2 import AttachedHeader, CreateHeaderSetRequest

_ALL = IPv4Network("0.0.0.0/0")

routes = Routes()


class Transform(Fields):
    headers: dict[str, str] = Field(default_factory=dict)


class HostRule(Fields):
    transform: Transform = Transform()


class Outbound(Fields):
    allowOut: tuple[str, ...] = Field(default=(), max_length=1024)
    denyOut: tuple[str, ...] = Field(default=(), max_length=1024)
    rules: dict[str, tuple[HostRule, ...]] = Field(default_factory=dict)
    egressProxy: Any = None


class Network(Outbound):
    allowPublicTraffic: bool | None = None
    maskRequestHost: str = ""
    exposeLocalhostPorts: bool | None = None


class Update(Outbound):
    allow_internet_access: bool = True


def _network(text: str) -> Any:
    """None for a name. Like E2B, it ignores the host bits of a CIDR."""
    try:
        return ip_network(text.strip(), strict=False)
    except ValueError:
        return None


def policy_of(allow_out: Iterable[str], deny_out: Iterable[str], internet: bool) -> Policy:
    denied = [_network(text) for text in deny_out] + [_ALL] * (not internet)
    if None in denied:
        raise E2bError(400, "denyOut takes addresses and CIDRs. Put names in allowOut.")
    allow = []
    for text in map(str.strip, allow_out):
        # To Caisson a single word is a profile, and to E2B a host.
        name = f"{text}." if "." not in text and text != "*" else text
        allow.append(Rule(host=str(_network(text) or name)))
    # Closed, so that the names of other hosts do not even resolve.
    if _ALL in collapse_addresses(each for each in denied if each.version == 4):
        everything = any(rule.host == str(_ALL) for rule in allow)
        return Policy(allow=allow, open=everything)
    return Policy(open=True, allow=allow, deny=[Rule(host=str(each)) for each in denied])


def _headers(asked: Outbound) -> list[AttachedHeader]:
    headers = [
        AttachedHeader(host=host, name=name, value=value)
        for host, rules in asked.rules.items()
        for rule in rules
        for name, value in rule.transform.headers.items()
    ]
    if any("${e2b." in header.value for header in headers):
        raise unsupported(
            "${e2b.secrets} and ${e2b.identity} in a header", "Give the value itself."
        )
    return headers


async def stored_policy(
    ctx: E2bContext, asked: Outbound, internet: bool, scope: str = ""
) -> Policy:
    """Its headers go straight to the vault, and only their id goes further."""
    if asked.egressProxy is not None:
        raise unsupported("the option egressProxy", "The operator sets a proxy for the gateway.")
    policy = policy_of(asked.allowOut, asked.denyOut, internet)
    if headers := _headers(asked):
        key = ctx.request.headers.get("idempotency-key", "")
        request = CreateHeaderSetRequest(headers=headers, scope=scope, idempotency_key=key)
        policy.header_set = (await ctx.router.unary(request)).id
    return policy


def ingress_of(ctx: E2bContext, asked: Network) -> pb.Ingress:
    if asked.exposeLocalhostPorts is False:
        raise unsupported("exposeLocalhostPorts: false", "Ports are always reached on loopback.")
    public = asked.allowPublicTraffic
    return pb.Ingress(
        public=ctx.settings.e2b_public_ports if public is None else public,
        host_header=asked.maskRequestHost,
    )


def view(sandbox: pb.Sandbox) -> dict[str, Any]:
    """Without the headers, which no call returns."""
    policy, mask = sandbox.policy, sandbox.ingress.host_header
    network = {
        "allowOut": [rule.host.removesuffix("/32") for rule in policy.allow],
        "denyOut": [rule.host.removesuffix("/32") for rule in policy.deny]
        + [str(_ALL)] * (not policy.open),
        "allowPublicTraffic": sandbox.ingress.public,
    }
    return {
        "network": network | ({"maskRequestHost": mask} if mask else {}),
        "allowInternetAccess": policy.open or bool(policy.allow),
    }


@routes.on("PUT", "/sandboxes/{sandbox_id}/network")
async def update(ctx: E2bContext) -> None:
    asked, sandbox = await ctx.body(Update), await views.named_sandbox(ctx)
    policy = await stored_policy(ctx, asked, asked.allow_internet_access, sandbox.scope)
    await ctx.router.unary(pb.UpdateSandboxRequest(sandbox_id=sandbox.id, policy=policy))
