"""What a change set, in a line for its audit record."""

from collections.abc import Iterable

from caisson_proto.api.v1.policy_pb2 import Policy, Rule
from caisson_proto.api.v1.scope_pb2 import Scope
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_vault.model.limits import budget_of


def _rules(rules: Iterable[Rule]) -> str:
    return ", ".join(" ".join([rule.host, *rule.methods, *rule.paths]) for rule in rules)


def summarise_policy(policy: Policy) -> str:
    allow = f"allow {_rules(policy.allow) or 'nothing'}"
    if policy.open:
        allow = f"open; {allow}" if policy.allow else "open"
    rest = {"deny": _rules(policy.deny), "record": policy.record, "replay": policy.replay}
    return "; ".join([allow, *(f"{word} {value}" for word, value in rest.items() if value)])


def summarise_binding(binding: Binding) -> str:
    header = [f"in {binding.header.partition(':')[0]}"] if binding.header else []
    places = [*(f"in ?{name}=" for name in binding.in_query), *(f"in {p}" for p in binding.in_path)]
    kind = [f"as {binding.kind}"] * bool(binding.kind)
    options = [f"{name}={value}" for name, value in sorted(binding.options.items())]
    guests = ["with guests' credentials"] * binding.allow_guest_credentials
    where = [*binding.hosts, *binding.methods, *binding.paths]
    return " ".join(["for", *where, *header, *places, *kind, *options, *guests])


def summarise_limit(rate: str, budget: int | None) -> str:
    return f"rate {rate or 'none'}, budget {'none' if budget is None else budget}"


def summarise_scope(scope: Scope) -> str:
    ceiling = summarise_policy(scope.ceiling) if scope.HasField("ceiling") else "none"
    limits = (
        f"{limit.secret or 'all secrets'}{' per sandbox' * limit.per_sandbox}: "
        + summarise_limit(limit.rate, budget_of(limit))
        for limit in scope.limits
    )
    api_rate = [f"API rate: {scope.api_rate}"] * bool(scope.api_rate)
    return "; ".join([*api_rate, *limits, f"ceiling: {ceiling}"])
