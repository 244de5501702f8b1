"""Tells the model what the operator has allowed, so that it need not find out by failing."""

from collections.abc import Sequence

from caisson_proto.api.v1.policy_pb2 import Policy, Rule

_MAX_RULES = 40


def policy_instructions(policy: Policy, secrets: Sequence[str]) -> str:
    if policy.allow:
        denied = f", except {_rules(policy.deny)}" * bool(policy.deny)
        sentences = [f"The network reaches only {_rules(policy.allow)}{denied}."]
    else:
        sentences = ["There is no network."]
    if secrets:
        sentences.append(
            f"Credentials: {', '.join(f'${name}' for name in secrets)}. Each variable holds a "
            "placeholder. Use it as the real value, which is put in on the way to its own hosts."
        )
    return " ".join([*sentences, "Only the operator can change this."])


def _rules(rules: Sequence[Rule]) -> str:
    shown = [" ".join([rule.host, *rule.methods, *rule.paths]) for rule in rules[:_MAX_RULES]]
    return ", ".join(shown) + f" and {len(rules) - _MAX_RULES} more" * (len(rules) > _MAX_RULES)
