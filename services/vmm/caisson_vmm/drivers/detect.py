"""Whether this host has KVM. No guest is started to find out: a broken KVM can hang a host."""

import os

from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.drivers.base import host_cpu
from caisson_vmm.model.driver_choice import DriverChoice, decide_driver


def kvm_problem() -> str:
    """Why KVM cannot be used, or nothing if it can."""
    # Some hosts offer a /dev/kvm that opens without either flag; stock guests die on it.
    if not {"vmx", "svm"} & set(host_cpu()["flags"].split()):
        return "the CPU has neither vmx nor svm"
    try:
        os.close(os.open("/dev/kvm", os.O_RDWR))
    except OSError as error:
        return f"/dev/kvm cannot be opened ({error.strerror})"
    return ""


def choose_driver(settings: VmmSettings) -> DriverChoice:
    return decide_driver(settings.driver, kvm_problem())
