"""What a request to a git server does, and to which repository. One not known here is refused."""

import re
from enum import Enum, auto
from typing import NamedTuple

from caisson_lib.policy.git_rules import GITHUB
from caisson_lib.policy.paths import Segments, folded, parse_path

READ_METHODS = frozenset({"GET", "HEAD"})
# Names below a server's own at which GitHub, its Enterprise Server and GitLab serve repositories.
_LABELS = ("api", "uploads", "codeload", "raw", "media", "lfs", "www", "ssh", "altssh")
_API, _LFS = "api.github.com", "lfs.github.com"
# Hosts that only serve files, and the segments that come before a repository there.
_FILE_HOSTS = {
    "codeload.github.com": 0,
    "raw.githubusercontent.com": 0,
    "media.githubusercontent.com": 1,
    "patch-diff.githubusercontent.com": 1,
}
GITHUB_HOSTS = (_API, _LFS, *_FILE_HOSTS)
# These take only URLs that GitHub has signed, in answer to a request that was itself judged.
GITHUB_SIGNED_HOSTS = tuple(
    f"{label}.githubusercontent.com" for label in ("objects", "release-assets", "github-cloud")
)
GITHUB_DOMAINS = (".github.com", ".githubusercontent.com")


class Action(Enum):
    READ = auto()
    # Changes something but moves no ref, so any rule that allows a push allows it.
    WRITE = auto()
    # The body says which refs move.
    PUSH = auto()
    # The body says whether it reads or writes.
    LFS_BATCH = auto()


class GitRequest(NamedTuple):
    # Empty if it concerns none.
    repository: Segments
    action: Action

    @property
    def writes(self) -> bool:
        return self.action in (Action.WRITE, Action.PUSH)


# Matching can take time in the square of this.
_MAX_LINE = 4096
_MAX_NAME = 255
_ENCODED_SLASH = re.compile("%2[Ff]")
_DUMB = (
    r"HEAD|info/refs|objects/(info/(packs|alternates|http-alternates)"
    r"|[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]{40,64}\.(pack|idx))"
)
# Each is matched against `METHOD /path?query`, with GET for HEAD.
_GIT_ROUTES = [
    (re.compile(f"(?:{methods}) /(?P<repository>[^?]+?){rest}"), action)
    for methods, rest, action in (
        ("GET", r"/info/refs\?service=git-upload-pack", Action.READ),
        ("GET", r"/info/refs\?service=git-receive-pack", Action.WRITE),
        ("POST", r"/git-upload-pack", Action.READ),
        ("POST", r"/git-receive-pack", Action.PUSH),
        ("POST", r"\.git/info/lfs/objects/batch", Action.LFS_BATCH),
        ("GET", r"\.git/(info/lfs|gitlab-lfs)/.+", Action.READ),
        ("POST|PUT", r"\.git/(info/lfs|gitlab-lfs)/(objects|locks|verify)[^?]*", Action.WRITE),
        ("GET", f"/({_DUMB})", Action.READ),
        ("GET", r"(\?go-get=1)?", Action.READ),
    )
]
# All that may be written through GitHub's API. An approval is not here, as it can set off a merge,
# nor is a change to a pull request, whose base can be moved under one that merges by itself.
_API_WRITES = re.compile(
    r"POST (pulls(/[0-9]+/(comments(/[0-9]+/replies)?|requested_reviewers))?"
    r"|issues(/[0-9]+/comments)?)|PATCH issues/(comments/)?[0-9]+"
)


def hosts_of(server: str) -> list[str]:
    """The names at which a server's repositories may be found."""
    others = GITHUB_HOSTS if server == GITHUB else ()
    return [server, *(f"{label}.{server}" for label in _LABELS), *others]


def git_request(server: str, host: str, method: str, target: str) -> GitRequest | None:
    """`host` is the server's name or one of GitHub's others. Raises `AmbiguousPath`."""
    method = "GET" if method == "HEAD" else method
    if method == "GET":
        target = _with_plain_slashes(server, host, target)
    path, query = parse_path(target), target.partition("?")[2]
    if host == server:
        if path[:2] == ("api", "v3"):
            return _api_request(method, path[2:], query)
        found = _git_request(method, path, query)
        if server == GITHUB and method == "GET" and not (found and len(found.repository) == 2):
            return _within(path, Action.READ)  # Pages, archives and releases.
        return found
    if server != GITHUB:
        return None
    if host == _API:
        return _api_request(method, path, query)
    if host == _LFS and method == "POST" and path[2:3] + path[4:] == ("objects", "verify"):
        return _within(path, Action.WRITE)
    if host in _FILE_HOSTS and method == "GET":
        return _within(path[_FILE_HOSTS[host] :], Action.READ)
    return None


def may_move_any_ref(target: str) -> bool:
    """Whether its body could name any ref, so that no other kind of rule may allow it."""
    return any(
        segment.startswith(("git-receive-pack", "graphql"))
        for segment in folded(parse_path(target))[-1:]
    )


def _with_plain_slashes(server: str, host: str, target: str) -> str:
    """GitHub's clients encode those of a ref or a file. Either reading stays in the repository."""
    if target.startswith("/api/v3/") and host == server:
        before = 3
    elif server == GITHUB:
        before = 1 if host == _API else _FILE_HOSTS.get(host, 0)
    else:
        return target
    path, mark, query = target.partition("?")
    parts, depth = path.split("/"), 1 + before + 2
    below = (_ENCODED_SLASH.sub("/", part) for part in parts[depth:])
    return "/".join((*parts[:depth], *below)) + mark + query


def _git_request(method: str, path: Segments, query: str) -> GitRequest | None:
    line = f"{method} /{'/'.join(path)}" + f"?{query}" * bool(query)
    if len(line) > _MAX_LINE:
        return None
    for route, action in _GIT_ROUTES:
        if match := route.fullmatch(line):
            return _named(tuple(match["repository"].split("/")), action)
    return None


def _api_request(method: str, path: Segments, query: str) -> GitRequest | None:
    if method == "GET" and path in ((), ("user",), ("rate_limit",), ("meta",)):
        return GitRequest((), Action.READ)
    if path[:1] != ("repos",):
        return None
    if method == "GET":
        return _within(path[1:], Action.READ)
    if not query and _API_WRITES.fullmatch(f"{method} {'/'.join(path[3:])}"):
        return _within(path[1:], Action.WRITE)
    return None


def _within(path: Segments, action: Action) -> GitRequest | None:
    return _named(path[:2], action) if len(path) >= 2 else None


def _named(path: Segments, action: Action) -> GitRequest | None:
    name = path[-1].removesuffix(".git")
    possible = name and max(map(len, path)) <= _MAX_NAME
    return GitRequest((*path[:-1], name), action) if possible else None
