"""Freeing disk space and waiting for it, on this folder's installation."""

from tests.vmm.drivers.test_driver_contract import (  # noqa: F401
    test_deleted_files_give_their_space_back_and_are_not_stored,
)
from tests.vmm.machines.test_reclaim import (  # noqa: F401
    test_a_bystander_waits_only_while_the_disk_is_all_but_full,
    test_no_block_in_use_is_freed_even_if_the_vmm_dies,
    worker,
)
