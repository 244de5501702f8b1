"""Walks one URL through the gateway's decisions."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from caisson_lib.policy.addresses import vet_address
from caisson_lib.policy.bindings import SecretBinding
from caisson_lib.policy.cutoffs import format_time
from caisson_lib.policy.decisions import Decision, Egress, Handling
from caisson_lib.policy.error import PolicyError
from caisson_lib.policy.git_rules import whole_ref
from caisson_lib.policy.hosts import Host, parse_host, split_authority
from caisson_lib.policy.rules import parse_methods
from caisson_lib.policy.targets import WEB_SCHEMES, split_url
from caisson_proto.api.v1.advice_pb2 import ExplainPolicyResponse
from caisson_proto.api.v1.policy_pb2 import Policy
from caisson_proto.api.v1.secret_pb2 import Binding


class _Url(NamedTuple):
    http: bool
    tls: bool
    host: Host
    port: int
    target: str


def _parse_url(text: str) -> _Url:
    scheme, authority, rest = split_url(text.strip())
    scheme = scheme or "https"
    name, port = split_authority(authority.rpartition("@")[2])
    port = port or WEB_SCHEMES.get(scheme)
    if port is None:
        raise PolicyError("Give a URL such as https://example.com/path or tcp://example.com:5432.")
    target = rest.partition("#")[0].encode().decode("latin-1")
    if not target.startswith("/"):
        target = "/" + target
    return _Url(
        scheme in WEB_SCHEMES, WEB_SCHEMES.get(scheme) == 443, parse_host(name), port, target
    )


def _by_content(egress: Egress, url: _Url, method: str, push: str, now: float) -> Decision | None:
    """What the gateway goes on to do with a request that the rules allow."""
    asked = egress.git_request(url.host, method, url.target)
    if push and asked:
        return egress.push(url.host, url.port, asked.repository, whole_ref(push.strip()))
    if dated := egress.cutoff(url.host, now):
        last = format_time(dated.cutoff.last_second(now))
        return Decision(True, dated.rule, f"Allowed, but {dated} hides releases after {last}.")
    return None


def explain(
    text: str,
    method: str,
    policy: Policy,
    ceilings: Iterable[tuple[str, Policy]],
    secrets: Mapping[str, Binding | None],
    headers: Iterable[Binding] = (),
    *,
    push: str = "",
    now: float = 0,
) -> ExplainPolicyResponse:
    """A secret with no binding is one that does not exist, as after it is revoked.

    `headers` are the bindings of the policy's header set. With `push`, the URL is a
    repository's, and the request is a push of that ref.
    """
    url = _parse_url(text)
    if push:
        method = "POST"
        url = url._replace(target=url.target.partition("?")[0].rstrip("/") + "/git-receive-pack")
    (method,) = parse_methods([method or "GET"])
    egress = Egress(policy, ceilings)
    bindings = {name: SecretBinding(each) for name, each in secrets.items() if each is not None}
    decision = egress.connection(url.host, url.port)
    attached = (*bindings.values(), *map(SecretBinding, headers))
    bound = any(binding.covers_host(url.host, url.port) for binding in attached)
    inspected = decision.allowed and (
        decision.handling is Handling.INSPECT
        or (decision.handling is Handling.TUNNEL and bool(policy.record or policy.replay))
        or (decision.handling is Handling.TUNNEL and url.http and (bound or not url.tls))
    )
    if inspected and url.http:
        decision = egress.request(url.host, url.port, url.tls, method, url.target)
        if decision.allowed:
            decision = _by_content(egress, url, method, push, now) or decision
    elif inspected:
        reason = f"Only HTTP and HTTPS may go to {url.host}:{url.port}. Add a tcp:// rule."
        decision = decision._replace(allowed=False, reason=reason)
    answer = ExplainPolicyResponse(
        allowed=decision.allowed, rule=decision.rule, reason=decision.reason, inspected=inspected
    )
    if decision.allowed and url.host.address and vet_address(url.host.address):
        answer.reason += " The address is not public, so the operator's allow_private must list it."
    for name in secrets:
        objection: str | None
        if name not in bindings:
            objection = "No secret of this name is in the scope or above it."
        elif not decision.allowed:
            objection = "The request is refused."
        else:
            objection = bindings[name].objection(url.host, url.port, method, url.target)
        if not objection and not (url.tls and inspected):
            objection = "It goes only over HTTPS, and never under a tcp:// rule."
        reason = objection or "It is bound to this request."
        answer.secrets.add(
            name=name, usable=not objection, reason=reason, missing=name not in bindings
        )
    return answer
