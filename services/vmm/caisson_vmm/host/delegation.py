"""Where in the cgroup tree the VMs go, and what cgroup v2 asks of the cgroups above them.

    caisson.service       or the root, where no unit is delegated to us
      services            made by systemd from 254 on, for DelegateSubgroup=
      init                made here, for processes that would otherwise be in the inner cgroup
      caisson             one cgroup for each VM is below this

A v2 cgroup other than the host's root cannot both hold processes and give its children controllers.
"""

import errno
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("memory", "cpu", "pids")
VMS = "caisson"
# A unit gives its own name here if it lets VMs outlive its main process. Delegate= alone does not
# say that: a container's scope and a user's manager have it too.
UNIT_VARIABLE = "DELEGATED_UNIT"
_SUBGROUP = "services"
_LEAF = "init"
_TIMEOUT_SECONDS = 30


def unified() -> bool:
    return (ROOT / "cgroup.controllers").exists()


def parse_membership(text: str) -> dict[str, PurePosixPath]:
    """A process's cgroup for each v1 controller, and for v2 under the empty name."""
    lines = (line.split(":", 2) for line in text.split("\n") if line)
    return {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}


def unit_cgroup(own: PurePosixPath, unit: str) -> PurePosixPath | None:
    """The named unit's cgroup, if a process in `own` is inside it."""
    if not unit or ".." in own.parts:
        return None
    return next((each for each in (own, *own.parents) if each.name == unit), None)


def choose_parents(
    membership: Mapping[str, PurePosixPath], is_unified: bool, unit: str
) -> list[PurePosixPath]:
    """The cgroups that VMs go below, relative to ROOT.

    Outside a unit, v2 uses the root. That outlasts a login session or a pod's container, and in a
    private cgroup namespace it is the container's own cgroup.
    """
    if is_unified:
        base = unit_cgroup(membership[""], unit) or PurePosixPath("/")
        return [base.relative_to("/") / VMS]
    return [name / membership[name].relative_to("/") for name in CONTROLLERS]


def _membership() -> dict[str, PurePosixPath]:
    return parse_membership(os.fsdecode(Path("/proc/self/cgroup").read_bytes()))


def parent_cgroups() -> list[Path]:
    membership = _membership()
    if unified():
        return [ROOT / choose_parents(membership, True, os.environ.get(UNIT_VARIABLE, ""))[0]]
    if missing := [name for name in CONTROLLERS if name not in membership]:
        raise _lacks(ROOT, missing)
    # In a container, each hierarchy is mounted from the container's own cgroup down.
    return [
        ROOT / path if (ROOT / path).is_dir() else ROOT / path.parts[0]
        for path in choose_parents(membership, False, "")
    ]


def members(cgroup: Path) -> list[int]:
    """Without the processes of other pid namespaces, which v2 lists as 0."""
    try:
        return [int(pid) for pid in (cgroup / "cgroup.procs").read_text().split() if pid != "0"]
    except FileNotFoundError:
        return []


def enable_controllers(cgroup: Path) -> None:
    """For the children of a v2 cgroup."""
    control = cgroup / "cgroup.subtree_control"
    if set(CONTROLLERS) <= set(control.read_text().split()):
        return
    offered = (cgroup / "cgroup.controllers").read_text().split()
    if missing := [name for name in CONTROLLERS if name not in offered]:
        raise _lacks(cgroup, missing)
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        try:
            control.write_text(" ".join(f"+{name}" for name in CONTROLLERS))
            return
        except OSError as error:
            if error.errno != errno.EBUSY or time.monotonic() > deadline:
                raise
        # A process may fork while the others are moved, hence the loop.
        _move_to_leaf(cgroup)


def _lacks(cgroup: Path, controllers: list[str]) -> OSError:
    return OSError(f"{cgroup} has no controller for {' or '.join(controllers)}")


def _move_to_leaf(cgroup: Path) -> None:
    if "0" in (cgroup / "cgroup.procs").read_text().split():
        raise OSError(f"{cgroup} holds processes of another pid namespace")
    (cgroup / _LEAF).mkdir(exist_ok=True)
    for pid in members(cgroup):
        with suppress(ProcessLookupError):
            (cgroup / _LEAF / "cgroup.procs").write_text(str(pid))


def reset_unit(unit: str) -> bool:
    """Ends all of this process's unit but its VMs, and leaves it so that systemd can start it.

    False if this process is not in that unit.
    """
    hierarchy = "" if unified() else "pids"
    found = unit_cgroup(_membership()[hierarchy], unit)
    if not found:
        return False
    cgroup = ROOT / hierarchy / found.relative_to("/")
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        left = {pid for name in ("", _SUBGROUP, _LEAF) for pid in members(cgroup / name)}
        if not (left := left - {os.getpid()}):
            break
        for pid in left:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    if unified() and not (cgroup / _SUBGROUP).exists():
        # An older systemd starts the next process in the unit's own cgroup. Until that process has
        # adopted the VMs, they have only the unit's limits.
        for each in (cgroup / VMS, cgroup):
            with suppress(FileNotFoundError):
                off = " ".join(f"-{name}" for name in CONTROLLERS)
                (each / "cgroup.subtree_control").write_text(off)
    return True
