"""Which driver this machine gets. No guest is started to find out: a broken KVM can hang a host."""

import os
from dataclasses import dataclass

from caisson_lib.settings import SettingsError
from caisson_lib.settings.vmm import VmmSettings
from caisson_vmm.drivers.base import host_cpu


@dataclass(frozen=True)
class Choice:
    driver: str
    emulated: bool
    reason: str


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


def decide_driver(wanted: str, problem: str) -> Choice:
    if not problem:
        driver = "firecracker" if wanted == "auto" else wanted
        return Choice(driver, False, "KVM works" if wanted == "auto" else "set by vmm.driver")
    if wanted == "firecracker":
        raise SettingsError(
            f"vmm.driver is firecracker, which needs KVM, but {problem}. "
            'Turn on hardware virtualisation, or set driver = "auto".'
        )
    return Choice("qemu", True, f"no KVM: {problem}")


def choose_driver(settings: VmmSettings) -> Choice:
    return decide_driver(settings.driver, kvm_problem())
