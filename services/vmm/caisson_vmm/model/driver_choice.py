"""Which driver a worker uses, given its settings and whether KVM works."""

from dataclasses import dataclass

from caisson_lib.settings import SettingsError


@dataclass(frozen=True)
class DriverChoice:
    driver: str
    emulated: bool
    reason: str


def decide_driver(wanted: str, problem: str) -> DriverChoice:
    if not problem:
        driver = "firecracker" if wanted == "auto" else wanted
        return DriverChoice(driver, False, "KVM works" if wanted == "auto" else "set by vmm.driver")
    if wanted == "firecracker":
        raise SettingsError(
            f"vmm.driver is firecracker, which needs KVM, but {problem}. "
            'Turn on hardware virtualisation, or set driver = "auto".'
        )
    return DriverChoice("qemu", True, f"no KVM: {problem}")
