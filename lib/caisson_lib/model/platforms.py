"""Which workers can resume a snapshot's memory. The scheduler and the vmm go by the same rule."""

import re

from caisson_proto.vmm.v1.storage_pb2 import Platform

# Every version that a release of Caisson has pinned, oldest first. A worker fetches them as needed.
FIRECRACKER_VERSIONS = ("1.12.1", "1.16.1")

_DESCRIPTION = re.compile(r"(\S+) (\S+) on (.+?)(?:, Linux (\S+))?")


def version_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def loads(version: str, saved: str) -> bool:
    """Whether a VMM loads the state that another version of it saved.

    QEMU's microvm machine is unversioned, and Firecracker's state format changes with minor
    releases, so only a later patch of the same release is trusted to.
    """
    own, other = version_numbers(version), version_numbers(saved)
    return own[:2] == other[:2] and own >= other


def version_for(saved: Platform, here: Platform) -> str:
    """The version of its VMM with which a worker resumes a snapshot, or nothing if it has none."""
    versions = [here.version]
    if here.driver == "firecracker":
        # A worker knows only the pins up to its own.
        newest = version_numbers(here.version)
        versions += [each for each in FIRECRACKER_VERSIONS if version_numbers(each) <= newest]
    return next((version for version in versions if loads(version, saved.version)), "")


def incompatibility(saved: Platform, here: Platform) -> str:
    """Why a worker cannot resume a snapshot, or nothing if it can."""
    if saved.driver != here.driver:
        return f"it was taken with driver {saved.driver}, and this worker uses {here.driver}"
    if not version_for(saved, here):
        return (
            f"it needs {saved.driver} version {saved.version}, and this worker has {here.version}"
        )
    if saved.cpu != here.cpu:
        return f"it needs the CPU {saved.cpu}, and this worker has {here.cpu}"
    # An older KVM may lack registers and features that the guest is using.
    uses_kvm = not here.cpu.startswith("emulated")
    if uses_kvm and version_numbers(here.kernel) < version_numbers(saved.kernel):
        return (
            f"it was taken on a host with Linux {saved.kernel}, and this worker runs an older one"
        )
    return ""


def describe(platform: Platform) -> str:
    """As workers report it, and as the scheduler stores it."""
    kernel = f", Linux {platform.kernel}" if platform.kernel else ""
    return f"{platform.driver} {platform.version} on {platform.cpu}{kernel}"


def can_resume(saved: str, here: str) -> bool:
    """The same rule, for what `describe` gives."""
    if saved == here:
        return True
    old, new = _parse(saved), _parse(here)
    return old is not None and new is not None and not incompatibility(old, new)


def _parse(description: str) -> Platform | None:
    if not (found := _DESCRIPTION.fullmatch(description)):
        return None
    return Platform(driver=found[1], version=found[2], cpu=found[3], kernel=found[4])
