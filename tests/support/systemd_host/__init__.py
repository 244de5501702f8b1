"""Debian 13 with systemd and cgroup v2, as an emulated host with working KVM and no network."""

# In the order in which they run.
FILES = ("tests/system/systemd/one_machine.py", "tests/system/systemd/cluster_units.py")
