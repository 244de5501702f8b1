"""The suite that every driver must pass, on this folder's installation."""

from tests.integration.vmm.test_driver_contract import *  # noqa: F403
