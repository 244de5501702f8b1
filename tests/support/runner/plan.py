"""Divides a run into parts, each a process, and says which may start."""

import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import emulated_host, systemd_host
from tests.support.needs import NEEDS

LANES = 3
BASIC_END_TO_END = "tests/system/e2e/test_public_api.py"
_CHECKS = {
    "ruff": ["ruff", "check"],
    "format": ["ruff", "format", "--check"],
    "imports": ["lint-imports"],
    "protos": ["python", "tools/protos.py", "check"],
    "sync-sdk": ["python", "tools/sync_sdk.py", "check"],
    "mypy": ["mypy"],
}
# So that no long one is left to run alone at the end. Those not named here follow them.
_LONGEST_FIRST = (
    *("system-e2e-vm", "system-e2b-vm", "system-templates-vm", "system-security-vm"),
    *("system-docker-vm", "guest-vm", "vmm-vm", "system-console-vm", "system-cluster-vm"),
    *("system-deploy-vm", "system-agents-vm", "system-trial-vm", "system-upgrade-vm"),
)
# Without these, a test that needs root and does not say so fails.
_UNPRIVILEGED = ["setpriv", "--bounding-set=-sys_admin,-net_admin,-setuid,-setgid"]


@dataclass
class Part:
    name: str
    argv: list
    # It runs VMs from the image cache, so it waits for the part `images`.
    vms: bool = False
    # Beside another part with VMs, one of the two would starve.
    crowded: bool = False
    # The name of a part that must end first.
    after: str = ""


def suite_of(file):
    """Each folder of tests/ and of tests/system/ is a suite, as is a file that is in neither."""
    return Path(*file.parts[: 3 if file.parts[1] == "system" else 2])


def plan(tests, paths, quick, full):
    """`tests` has the file and the needs of each test under `paths`. Parts start in this order."""
    checks = [Part(name, argv) for name, argv in _CHECKS.items()]
    suites = _suites([test for test in tests if not quick or test[1] == {"postgres"}], quick)
    if quick and any(file == Path(BASIC_END_TO_END) for file, _ in tests):
        suites.append(Part("system-e2e-vm", _pytest("not slow", [BASIC_END_TO_END]), vms=True))
    first, last = [], []
    if not quick and _reaches(paths, emulated_host.FILES):
        # It builds the one image that it needs, and its VMs have KVM or a core of their own.
        first.append(Part("firecracker", _module("emulated_host")))
    if any(part.vms for part in suites):
        first.append(Part("images", _module("build_images")))
    # Last, so that it is there to use a core while the last suites with VMs end.
    if plain := sorted({file for file, needs in tests if not needs}):
        unmarked = _pytest(f"not ({' or '.join(NEEDS)})", plain)
        suites.append(Part("unit", [*_UNPRIVILEGED, *unmarked]))
    if not quick and _reaches(paths, systemd_host.FILES) and (full or paths != [Path("tests")]):
        host = _module("systemd_host")
        last.append(Part("systemd", host, vms=True, crowded=True, after="firecracker"))
    return [*checks, *first, *suites, *last]


def next_part(waiting, running):
    """The first of those waiting that may start beside those running, if any."""
    # The build takes two, since most of the run waits for it.
    if len(running) + any(part.name == "images" for part in running) >= LANES:
        return None
    unfinished = {part.name for part in (*waiting, *running)}
    for index, part in enumerate(waiting):
        if part.crowded and any(other.vms for other in (*waiting[:index], *running)):
            continue
        # Sandboxes would starve the build.
        if part.vms and ("images" in unfinished or any(other.crowded for other in running)):
            continue
        if part.after not in unfinished:
            return part
    return None


def _suites(tests, quick):
    """A suite's tests with VMs are a part apart from its others, which wait for no image."""
    groups = {}
    for file, needs in tests:
        if needs:
            groups.setdefault((suite_of(file), "vm" in needs), set()).add(file)
    others = " or ".join(need for need in NEEDS if need != "postgres")
    without_vms = f"postgres and not ({others})" if quick else f"not vm and (postgres or {others})"
    parts = []
    for (suite, vms), files in groups.items():
        name = "-".join(suite.with_suffix("").parts[1:]) + "-vm" * vms
        argv = _pytest("vm" if vms else without_vms, sorted(files))
        parts.append(Part(name, argv, vms, crowded=vms and suite.name == "lifecycle"))
    return sorted(parts, key=_rank)


def _rank(part):
    known = part.name in _LONGEST_FIRST
    place = _LONGEST_FIRST.index(part.name) if known else len(_LONGEST_FIRST)
    # A crowded one runs while there are still parts without VMs to use the other core.
    return not part.crowded, place, not part.vms


def _reaches(paths, files):
    return any(Path(file).is_relative_to(path) for file in files for path in paths)


def _module(name):
    return [sys.executable, "-m", f"tests.support.{name}"]


def _pytest(markers, files):
    options = ["-q", "-ra", "--durations=15", "-p", "no:cacheprovider", "-m", markers]
    return ["pytest", *options, *files]
