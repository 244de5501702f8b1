"""What the host's commands use of the vmm."""

from caisson_vmm.drivers.detect import choose_driver as choose_driver
from caisson_vmm.drivers.detect import host_cpu as host_cpu
from caisson_vmm.host.cgroup_probe import starts_wait_for_rcu as starts_wait_for_rcu
from caisson_vmm.host.cgroup_probe import try_cgroups as try_cgroups
from caisson_vmm.host.fuse import try_fuse as try_fuse
from caisson_vmm.host.layout import machines_folder as machines_folder
from caisson_vmm.images.debian import KEYRING as KEYRING
from caisson_vmm.images.firecracker import PINNED as PINNED
from caisson_vmm.worker.cleanup import remove_all as remove_all
from caisson_vmm.worker.join import check_can_join as check_can_join
