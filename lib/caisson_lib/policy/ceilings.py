"""Tells a user at once that a policy asks for more than a ceiling gives.

The gateway does not rely on this: it holds each connection and request against every ceiling.
"""

from collections.abc import Iterable
from itertools import product

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.policy.decisions import ceiling_name
from caisson_lib.policy.git_rules import GitRule
from caisson_lib.policy.paths import folded, is_below
from caisson_lib.policy.rules import Rule, parse_rules
from caisson_lib.policy.targets import Target
from caisson_proto.api.v1.policy_pb2 import Policy


class Ceiling:
    def __init__(self, scope: str, policy: Policy) -> None:
        self._name = ceiling_name(scope)
        self._allow = _by_name(parse_rules(policy.allow, deny=False))
        self._deny = _by_name(parse_rules(policy.deny, deny=True))

    def objection(self, rule: Rule) -> str | None:
        """Why the rule does not fit, if it does not. One that is only partly denied fits."""
        if rule.implied:
            return None
        for denial in _around(self._deny, rule.target):
            if _denies_all(denial, rule):
                return f"The rule '{rule}' is denied by '{denial}' in {self._name}."
        near = _around(self._allow, rule.target)
        if rule.git and any(outer.git for outer in near):
            near = [outer for outer in near if outer.git]
            if _allow_git(near, rule.git):
                return None
        elif any(_allow_all([o for o in near if not o.git], each) for each in _as_plain(rule)):
            return None
        offer = ", ".join(f"'{outer}'" for outer in near[:3])
        return f"The rule '{rule}' allows more than {self._name}" + (
            f", which has only {offer} there." if offer else "."
        )


def check_ceiling(
    policy: Policy, ceilings: Iterable[tuple[str, Policy]], held: Policy | None = None
) -> None:
    """Rules that are `held` already pass, or a tightened ceiling would block every other change."""
    kept = set(parse_rules(held.allow if held else [], deny=False))
    added = [rule for rule in parse_rules(policy.allow, deny=False) if rule not in kept]
    for scope, limit in ceilings:
        ceiling = Ceiling(scope, limit)
        for rule in added:
            if objection := ceiling.objection(rule):
                raise CaissonError(
                    Reason.POLICY_REFUSED,
                    f"{objection} Narrow the rule, or ask an admin above that scope to widen it.",
                )


def _by_name(rules: list[Rule]) -> dict[str, list[Rule]]:
    table: dict[str, list[Rule]] = {}
    for rule in rules:
        table.setdefault(rule.target.name, []).append(rule)
    return table


def _around(table: dict[str, list[Rule]], target: Target) -> list[Rule]:
    """The rules that cover all of the target's hosts."""
    labels = target.name.split(".") if target.name else []
    names = (".".join(labels[start:]) for start in range(len(labels) + 1))
    return [
        rule for name in names for rule in table.get(name, ()) if rule.target.has_hosts_of(target)
    ]


def _denies_all(denial: Rule, rule: Rule) -> bool:
    if denial.git:
        return (
            rule.git is not None
            and not denial.git.push
            and denial.target.port in (None, rule.target.port)
            and denial.git.may_have_repository(rule.git.lenient_repository)
        )
    prefixes = [folded(prefix) for prefix in denial.paths or [()]]
    return (
        denial.target.port in (None, rule.target.port)
        and (not denial.methods or frozenset() < rule.methods <= denial.methods)
        and all(any(is_below(folded(p), prefix) for prefix in prefixes) for p in rule.paths or [()])
    )


def _as_plain(rule: Rule) -> list[Rule]:
    """A git rule fits where any one of these does: with `.git` in its URL, or without."""
    if not rule.git:
        return [rule]
    *above, name = path = rule.git.repository
    paths = [path[: path.index("*")]] if "*" in path else [path, (*above, f"{name}.git")]
    return [Rule(rule.target, frozenset({"GET", "POST"}), (each,)) for each in paths]


def _allow_git(outers: list[Rule], git: GitRule) -> bool:
    port = git.server.port
    covering = [
        outer.git
        for outer in outers
        if outer.git
        and outer.target.port in (port, None if port in (80, 443) else port)
        and outer.git.has_repository(git.repository)
    ]
    return bool(covering) and all(any(c.has_ref(ref) for c in covering) for ref in git.push)


def _allow_all(outers: list[Rule], rule: Rule) -> bool:
    ports = (80, 443) if rule.target.web_only else (rule.target.port,)
    for port, method in product(ports, rule.methods or [None]):
        prefixes = {
            prefix
            for outer in outers
            if (port in (80, 443) if outer.target.web_only else outer.target.port in (None, port))
            and (not rule.target.opaque or outer.target.opaque or outer.target.everywhere)
            and (not outer.methods or method in outer.methods)
            for prefix in outer.paths or [()]
        }
        for path in rule.paths or [()]:
            if not any(path[:depth] in prefixes for depth in range(len(path) + 1)):
                return False
    return True
