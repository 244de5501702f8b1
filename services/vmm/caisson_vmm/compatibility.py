"""Whether a worker can run a saved VM state."""

from caisson_proto.vmm.v1.storage_pb2 import Manifest, Platform
from caisson_vmm import layout


def incompatibility(snapshot: Manifest, here: Platform) -> str:
    """Why it cannot, or nothing if it can.

    QEMU's microvm machine is unversioned, and Firecracker's state format may change with any minor
    release, so neither is trusted to load another release's state.
    """
    saved = snapshot.blueprint.platform
    if layout.STATE not in snapshot.files:
        return "it holds only the disks of a VM that was lost"
    if saved.driver != here.driver:
        return f"it was taken with driver {saved.driver}, and this worker uses {here.driver}"
    if saved.version != here.version:
        return (
            f"it needs {saved.driver} version {saved.version}, and this worker has {here.version}"
        )
    if saved.cpu != here.cpu:
        return f"it needs the CPU {saved.cpu}, and this worker has {here.cpu}"
    return ""
