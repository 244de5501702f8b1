"""Rules such as `git:github.com/acme/app?push=agent/*`: a repository, and the refs to push."""

import re
from dataclasses import dataclass
from functools import cached_property

from caisson_lib.policy.error import PolicyError, quoted
from caisson_lib.policy.paths import AmbiguousPath, Segments, folded, format_path, parse_path
from caisson_lib.policy.targets import Target, parse_target, split_url

GITHUB = "github.com"
# `git:8443` is a host and its port, and `git://` is a protocol of its own.
_GIT_RULE = re.compile(r"git:(?!//|[0-9]+/?\Z)(.*)", re.IGNORECASE | re.DOTALL)
_BRANCHES = "refs/heads/"
_BAD_PATTERN = re.compile(r"[\x00-\x20\x7f~^:?\[\\,]|\*.|\.\.|//|/\.|@\{|[/.]\Z")
# Of a reversed name. A search for them at its end would take time in the square of its length.
_SUFFIXES = re.compile(r"\A(?:tig\.|ikiw\.)+")
_EXAMPLE = "git:github.com/acme/app?push=agent/*"


@dataclass(frozen=True)
class GitRule:
    server: Target
    # Without `.git`. A segment that is `*` stands for any one segment.
    repository: Segments
    # Whole refs, or their starts with a `*` after them.
    push: tuple[str, ...] = ()

    def has_repository(self, repository: Segments) -> bool:
        if self.server.name == GITHUB:
            repository = tuple(map(str.lower, repository))
        return len(repository) == len(self.repository) and _match(self.repository, repository)

    def has_ref(self, ref: str) -> bool:
        """`ref` may be a pattern itself."""
        return any(_has_ref(pattern, ref) for pattern in self.push)

    @cached_property
    def lenient_repository(self) -> Segments:
        return lenient(self.repository)

    def may_have_repository(self, other: Segments) -> bool:
        """For a deny rule: whether a `lenient` repository is this one, or a part of it."""
        return len(other) >= len(self.repository) and _match(self.lenient_repository, other)

    def may_have_ref(self, ref: str) -> bool:
        """For a deny rule, as a server may keep its refs in files whose names have no case."""
        return any(_has_ref(pattern.casefold(), ref.casefold()) for pattern in self.push)

    def __str__(self) -> str:
        path = format_path(self.repository).replace("%2A", "*")
        query = "&".join(f"push={_short(pattern)}" for pattern in self.push)
        return f"git:{self.server}{path}" + f"?{query}" * bool(query)


def lenient(repository: Segments) -> Segments:
    """What a lenient server might take it for."""
    return tuple(_SUFFIXES.sub("", segment[::-1])[::-1] for segment in folded(repository))


def _match(patterns: Segments, segments: Segments) -> bool:
    return all(pattern in ("*", each) for pattern, each in zip(patterns, segments, strict=False))


def _has_ref(pattern: str, ref: str) -> bool:
    return ref.startswith(pattern[:-1]) if pattern.endswith("*") else ref == pattern


def _short(pattern: str) -> str:
    branch = pattern.removeprefix(_BRANCHES)
    return pattern if branch.startswith("refs/") else branch


def whole_ref(name: str) -> str:
    """A name that does not start with `refs/` is a branch's."""
    return name if name.startswith("refs/") else _BRANCHES + name


def parse_git_rule(text: str) -> GitRule | None:
    """None if it is a rule of another kind."""
    if not (match := _GIT_RULE.fullmatch(text.strip())):
        return None
    scheme, authority, rest = split_url(match[1].strip())
    if scheme not in ("", "https", "http") or not authority or "@" in authority + rest[:1]:
        raise PolicyError(
            f"A git rule names a repository that is served over HTTPS, with no user: {_EXAMPLE}"
        )
    if "@" in rest and ":" in authority:
        parse_target(authority + rest)  # It may hold a password, which that does not repeat.
    server = parse_target(authority)
    if server.wildcard or server.network is not None:
        raise PolicyError(f"A git rule names one host, not {server}. Write it as {_EXAMPLE}")
    path, _, query = rest.partition("?")
    options = query.split("&") if query else []
    return GitRule(server, _repository(server, path), tuple(sorted(set(map(_pattern, options)))))


def _repository(server: Target, path: str) -> Segments:
    path = path.strip().removesuffix("/").removesuffix(".git")
    try:
        segments = parse_path((path or "/").encode().decode("latin-1"))
    except AmbiguousPath as error:
        raise PolicyError(
            f"The repository {quoted(path)} has {error.cause}. Write it as {_EXAMPLE}"
        ) from None
    if (
        not segments
        or path.endswith(("/", ".git"))
        or (server.name == GITHUB and len(segments) != 2)
        or any("*" in segment and segment != "*" for segment in segments)
    ):
        raise PolicyError(
            f"{quoted(path or '/')} is not a repository. Write git:{server}/OWNER/NAME, where "
            "OWNER or NAME may be a lone *."
        )
    return tuple(map(str.lower, segments)) if server.name == GITHUB else segments


def _pattern(option: str) -> str:
    key, _, name = (part.strip() for part in option.partition("="))
    if key.lower() != "push" or not name:
        raise PolicyError(f"A git rule takes only push=REF, not {quoted(option)}: {_EXAMPLE}")
    if _BAD_PATTERN.search(pattern := whole_ref(name)) or not pattern.isprintable():
        raise PolicyError(
            f"{quoted(name)} is not a branch or a ref, with an optional * at its end. For several, "
            "write ?push=agent/*&push=refs/tags/v*"
        )
    return pattern
