"""Rules as people write them, read into one form."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from caisson_lib.policy.error import PolicyError, quoted
from caisson_lib.policy.paths import Segments, format_path, parse_prefix
from caisson_lib.policy.profiles import PROFILES
from caisson_lib.policy.targets import Target, parse_target
from caisson_proto.api.v1 import policy_pb2

# Each sandbox's gateway holds its policy and ceilings in memory.
MAX_POLICY_BYTES = 128 << 10
EVERYWHERE = [policy_pb2.Rule(host=host) for host in ("*", "0.0.0.0/0")]
_METHOD = re.compile(r"[A-Za-z][A-Za-z_-]{0,31}")
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_RECORDING = re.compile(r"[a-z0-9._-]{1,63}")


@dataclass(frozen=True, slots=True)
class Rule:
    """Empty `methods` or `paths` cover all."""

    target: Target
    methods: frozenset[str] = frozenset()
    paths: tuple[Segments, ...] = ()
    profile: str = ""

    @property
    def narrow(self) -> bool:
        return bool(self.methods or self.paths)

    def to_proto(self) -> policy_pb2.Rule:
        return policy_pb2.Rule(
            host=str(self.target), methods=sorted(self.methods), paths=map(format_path, self.paths)
        )

    def __str__(self) -> str:
        paths = [format_path(path) for path in self.paths[:4]] + ["..."] * (len(self.paths) > 4)
        words = [str(self.target), ",".join(sorted(self.methods)), *paths]
        text = " ".join(filter(None, words))
        return f"{self.profile} ({text})" if self.profile else text


def parse_methods(methods: Iterable[str]) -> frozenset[str]:
    parsed = set()
    for method in methods:
        if not _METHOD.fullmatch(method.strip()):
            raise PolicyError(
                f"{quoted(method)} is not an HTTP method. Give each on its own, such as GET, or "
                "none to cover all."
            )
        parsed.add(method.strip().upper())
    return frozenset(parsed)


def parse_prefixes(paths: Iterable[str]) -> tuple[Segments, ...]:
    prefixes = tuple(dict.fromkeys(map(parse_prefix, paths)))
    return () if () in prefixes else prefixes


def _profile_name(rule: policy_pb2.Rule) -> str | None:
    word = rule.host.strip().lower()
    if not _WORD.fullmatch(word):
        return None
    if word not in PROFILES:
        near = difflib.get_close_matches(word[:64], PROFILES, n=1, cutoff=0.5)
        raise PolicyError(
            f"{quoted(word)} is not a profile. "
            + (f"Did you mean {near[0]}? " if near else "")
            + f"The profiles are {', '.join(PROFILES)}. For a host of that name, add a final dot."
        )
    if rule.methods or rule.paths:
        raise PolicyError(f"The profile {word} takes no methods or paths. Name its hosts instead.")
    return word


def _parse_rule(rule: policy_pb2.Rule, profile: str = "") -> Rule:
    target = parse_target(rule.host)
    parsed = Rule(target, parse_methods(rule.methods), parse_prefixes(rule.paths), profile)
    if target.opaque and parsed.narrow:
        raise PolicyError(
            f"{target} is opaque TCP, where the gateway sees no method or path. Remove them, or "
            "name the host without tcp://."
        )
    return parsed


def parse_rules(rules: Iterable[policy_pb2.Rule], *, deny: bool) -> list[Rule]:
    """Profiles are expanded. To deny one is to deny its hosts altogether."""
    parsed = []
    for rule in rules:
        if profile := _profile_name(rule):
            for member in PROFILES[profile]:
                parsed.append(
                    _parse_rule(policy_pb2.Rule(host=member.host) if deny else member, profile)
                )
        else:
            parsed.append(_parse_rule(rule))
    return list(dict.fromkeys(parsed))


def _normalised(rules: Iterable[policy_pb2.Rule]) -> list[policy_pb2.Rule]:
    unique = {}
    for rule in rules:
        profile = _profile_name(rule)
        normal = policy_pb2.Rule(host=profile) if profile else _parse_rule(rule).to_proto()
        unique[normal.SerializeToString()] = normal
    return list(unique.values())


def parse_recording_name(text: str) -> str:
    name = text.strip().lower()
    # Dots alone would not survive as a segment of a URL.
    if not text.isascii() or not _RECORDING.fullmatch(name) or not name.strip("."):
        raise PolicyError(
            f"{quoted(text)} cannot name a recording. Use 1 to 63 letters, digits, '.', '_' and "
            "'-', such as deps-v1."
        )
    return name


def normalise_policy(policy: policy_pb2.Policy) -> policy_pb2.Policy:
    """The same policy in its one spelling. Profiles stay as names."""
    if policy.ByteSize() > MAX_POLICY_BYTES:
        raise PolicyError("The rules total more than 128 KiB. Use wildcards and shorter paths.")
    return policy_pb2.Policy(
        allow=_normalised(policy.allow),
        deny=_normalised(policy.deny),
        open=policy.open,
        header_set=policy.header_set,
        record=policy.record and parse_recording_name(policy.record),
        replay=policy.replay and parse_recording_name(policy.replay),
    )


def allowed_rules(policy: policy_pb2.Policy) -> list[policy_pb2.Rule]:
    return [*policy.allow, *(EVERYWHERE if policy.open else ())]
