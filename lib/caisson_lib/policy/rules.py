"""Rules as people write them, read into one form."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from caisson_lib.policy.cutoffs import Cutoff, parse_cutoff
from caisson_lib.policy.error import PolicyError, quoted
from caisson_lib.policy.git_routes import GITHUB_HOSTS, GITHUB_SIGNED_HOSTS, READ_METHODS
from caisson_lib.policy.git_rules import GITHUB, GitRule, parse_git_rule
from caisson_lib.policy.paths import Segments, format_path, parse_prefix
from caisson_lib.policy.profiles import PROFILES
from caisson_lib.policy.registry_routes import REGISTRIES
from caisson_lib.policy.targets import Target, parse_target
from caisson_proto.api.v1 import policy_pb2

# Each sandbox's gateway holds its policy and ceilings in memory.
MAX_POLICY_BYTES = 128 << 10
EVERYWHERE = [policy_pb2.Rule(host=host) for host in ("*", "0.0.0.0/0")]
_METHOD = re.compile(r"[A-Za-z][A-Za-z_-]{0,31}")
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
_RECORDING = re.compile(r"[a-z0-9][a-z0-9._-]{0,62}")


@dataclass(frozen=True, slots=True)
class Rule:
    """Empty `methods` or `paths` cover all."""

    target: Target
    methods: frozenset[str] = frozenset()
    paths: tuple[Segments, ...] = ()
    profile: str = ""
    git: GitRule | None = None
    cutoff: Cutoff | None = None
    # It comes with a git rule for another host, and a ceiling need not allow it.
    implied: bool = False

    @property
    def narrow(self) -> bool:
        return bool(self.methods or self.paths or self.git)

    def to_proto(self) -> policy_pb2.Rule:
        return policy_pb2.Rule(
            host=str(self.target), methods=sorted(self.methods), paths=map(format_path, self.paths)
        )

    def __str__(self) -> str:
        if self.git:
            return str(self.git)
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


class _Profile(NamedTuple):
    name: str
    cutoff: Cutoff | None

    def __str__(self) -> str:
        return f"{self.name}@{self.cutoff.text}" if self.cutoff else self.name


def _parse_profile(rule: policy_pb2.Rule, *, deny: bool) -> _Profile | None:
    word, at, when = (part.strip() for part in rule.host.lower().partition("@"))
    # Any other word before an '@' is a user's name, or a password.
    if not _WORD.fullmatch(word) or (at and word not in PROFILES):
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
    if at and word not in REGISTRIES:
        raise PolicyError(f"Only {' and '.join(REGISTRIES)} take a date. Write {word} alone.")
    if at and deny:
        raise PolicyError(f"A deny rule takes no date. To hide new releases, allow {word}@DATE.")
    return _Profile(word, parse_cutoff(when) if at else None)


def _parse_git(rule: policy_pb2.Rule) -> GitRule | None:
    git = parse_git_rule(rule.host)
    if git and (rule.methods or rule.paths):
        raise PolicyError(f"{git} takes no methods or paths. Put those in a rule of their own.")
    return git


def _parse_rule(rule: policy_pb2.Rule, profile: str = "") -> Rule:
    target = parse_target(rule.host)
    parsed = Rule(target, parse_methods(rule.methods), parse_prefixes(rule.paths), profile)
    if target.opaque and parsed.narrow:
        raise PolicyError(
            f"{target} is opaque TCP, where the gateway sees no method or path. Remove them, or "
            "name the host without tcp://."
        )
    return parsed


def _profile_rules(profile: _Profile, *, deny: bool) -> Iterator[Rule]:
    for member in PROFILES[profile.name]:
        written = policy_pb2.Rule(host=member.host, paths=member.paths) if deny else member
        rule = _parse_rule(written, str(profile))
        dated = profile.cutoff and rule.target.name in REGISTRIES[profile.name]
        yield replace(rule, cutoff=profile.cutoff) if dated else rule


def _git_rules(git: GitRule, *, deny: bool) -> Iterator[Rule]:
    yield Rule(git.server, git=git)
    if git.server.name == GITHUB:
        yield from (Rule(Target(name), git=git, implied=True) for name in GITHUB_HOSTS)
        for name in () if deny else GITHUB_SIGNED_HOSTS:
            yield Rule(Target(name), READ_METHODS, profile=f"git:{GITHUB}", implied=True)


def parse_rules(rules: Iterable[policy_pb2.Rule], *, deny: bool) -> list[Rule]:
    """Profiles and git rules are expanded. To deny a profile is to deny it for every method."""
    parsed: list[Rule] = []
    for rule in rules:
        if profile := _parse_profile(rule, deny=deny):
            parsed += _profile_rules(profile, deny=deny)
        elif git := _parse_git(rule):
            parsed += _git_rules(git, deny=deny)
        else:
            parsed.append(_parse_rule(rule))
    return list(dict.fromkeys(parsed))


def _normalised(rules: Iterable[policy_pb2.Rule], *, deny: bool) -> list[policy_pb2.Rule]:
    unique = {}
    for rule in rules:
        named = _parse_profile(rule, deny=deny) or _parse_git(rule)
        normal = policy_pb2.Rule(host=str(named)) if named else _parse_rule(rule).to_proto()
        unique[normal.SerializeToString()] = normal
    return list(unique.values())


def _check_git_rules(policy: policy_pb2.Policy) -> None:
    allowed, denied = (
        {git.server.name for rule in rules if (git := _parse_git(rule))}
        for rules in (policy.allow, policy.deny)
    )
    if policy.open and (allowed or denied):
        raise PolicyError("An open policy cannot have git rules. Allow `*` in place of `open`.")
    if alone := denied - allowed:
        raise PolicyError(
            f"Once a git rule names {min(alone)}, only git rules allow anything there. Beside the "
            f"deny rule, allow the rest, as with git:{min(alone)}/*/*?push=*"
        )


def parse_recording_name(text: str) -> str:
    name = text.strip().lower()
    if not text.isascii() or not _RECORDING.fullmatch(name):
        raise PolicyError(
            f"{quoted(text)} cannot name a recording. Use 1 to 63 letters, digits, '.', '_' and "
            "'-', and start with a letter or a digit."
        )
    return name


def normalise_policy(policy: policy_pb2.Policy) -> policy_pb2.Policy:
    """The same policy in its one spelling. Profiles stay as names."""
    if policy.ByteSize() > MAX_POLICY_BYTES:
        raise PolicyError("The rules total more than 128 KiB. Use wildcards and shorter paths.")
    _check_git_rules(policy)
    return policy_pb2.Policy(
        allow=_normalised(policy.allow, deny=False),
        deny=_normalised(policy.deny, deny=True),
        open=policy.open,
        header_set=policy.header_set,
        record=policy.record and parse_recording_name(policy.record),
        replay=policy.replay and parse_recording_name(policy.replay),
    )


def allowed_rules(policy: policy_pb2.Policy) -> list[policy_pb2.Rule]:
    return [*policy.allow, *(EVERYWHERE if policy.open else ())]
