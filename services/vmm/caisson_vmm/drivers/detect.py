"""This host's CPU, kernel and KVM. No guest is started to find out: a broken KVM can hang it."""

import hashlib
import os
from pathlib import Path

from caisson_lib.model.platforms import version_numbers
from caisson_lib.settings.vmm import VmmSettings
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


def host_kernel() -> str:
    """Without the patch level, which adds nothing to what KVM offers a guest."""
    return "{}.{}".format(*version_numbers(os.uname().release))


def host_cpu() -> dict[str, str]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    fields = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in fields}


def host_cpu_name() -> str:
    """Differs between CPUs that cannot stand in for each other under a running guest."""
    cpu = host_cpu()
    model = f"{cpu['vendor_id']} family {cpu['cpu family']} model {cpu['model']}"
    # Linux's own flags come and go with kernel updates; these are the ones that programs pick by.
    prefixes = ("sse", "ssse", "avx", "amx", "bmi", "fma", "aes", "sha", "xsave", "pku")
    features = sorted(flag for flag in cpu["flags"].split() if flag.startswith(prefixes))
    return f"{model} features {hashlib.sha256(' '.join(features).encode()).hexdigest()[:8]}"
