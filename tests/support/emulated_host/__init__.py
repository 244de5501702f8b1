"""A machine with working KVM, made by software emulation, in which Firecracker can be tested."""

# In the order in which they run, each with whether only `--full` runs it. The first forks, so it
# must run before any installation has been dialled.
FILES = {
    "tests/system/firecracker/cgroup_v2.py": False,
    "tests/system/firecracker/driver_contract.py": False,
    "tests/system/firecracker/disk_space.py": True,
    "tests/system/firecracker/balloon.py": True,
    "tests/system/firecracker/ledger.py": True,
    "tests/system/firecracker/resize.py": True,
    "tests/system/firecracker/whole_product.py": False,
    "tests/system/firecracker/limits.py": True,
    "tests/system/firecracker/upgrade.py": True,
}
