"""The `[vmm]` table."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr, ValidationInfo, field_validator

from caisson_lib.settings.section import Section

_MIRROR = re.compile(
    r"(?:[A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?(?:/[a-z0-9][\w.-]*)*", re.ASCII
)


class VmmSettings(Section):
    driver: Literal["auto", "firecracker", "qemu"] = "auto"
    # Under emulation, a program at a new address is translated anew, so ASLR slows every command.
    aslr_in_emulation: bool = True
    worker_id: str = Field(default="local", pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")
    # Zero takes the host's own figure.
    cpus: int = Field(default=0, ge=0)
    memory_mib: int = Field(default=0, ge=0)
    # Sandboxes' sizes may add up to this many times that, while they really use less than it.
    memory_overcommit: float = Field(default=4, ge=1, le=64)
    # A sandbox that has been idle for this long drops its page cache. Zero is never.
    drop_cache_seconds: float = Field(default=30, ge=0)
    max_sandboxes: int = Field(default=256, ge=1, le=4096)
    max_disk_mib: int = Field(default=262144, ge=64)
    # With less than this free, no sandbox starts, and the one filling the disk is paused.
    # Snapshots are stored and unpacked until half of it is left.
    disk_reserve_mib: int = Field(default=512, ge=0)
    # For each sandbox, reads and writes together. Zero is no limit.
    disk_mib_per_second: int = Field(default=800, ge=0, le=100_000)
    disk_operations_per_second: int = Field(default=20_000, ge=0, le=10_000_000)
    # How much of one drive's writes may wait in the host's page cache. Zero is no limit.
    disk_dirty_mib: int = Field(default=16, ge=0, le=65536)
    # Kernels, templates and downloads. Installations on one host can share it.
    cache_dir: Path | None = None
    # A folder with `firecracker` and `jailer`, in place of the pinned official release.
    firecracker_dir: Path | None = None
    debian_mirror: str = "http://deb.debian.org/debian"
    debian_security_mirror: str = "http://deb.debian.org/debian-security"
    # By registry: the mirror to ask first, as HOST[:PORT][/PATH].
    registry_mirrors: dict[str, str] = Field(default_factory=dict)
    # By registry: its mirror's USER:PASSWORD, or the path of a file that holds that.
    registry_mirror_logins: dict[str, SecretStr] = Field(default_factory=dict)
    # The sparse disk of a built template. It also bounds an upload, and an unpacked OCI image.
    template_disk_mib: int = Field(default=16384, ge=64, le=1 << 20)
    # Uploads, layers and steps' results are kept until unused for this long, or past this size.
    build_cache_days: float = Field(default=14, gt=0)
    build_cache_mib: int = Field(default=32768, ge=0)
    # How long a guest may take over a boot, and over any other answer that the vmm needs.
    boot_timeout_seconds: float = Field(default=180, gt=0)
    guest_timeout_seconds: float = Field(default=60, gt=0)

    @field_validator("disk_mib_per_second", "disk_operations_per_second")
    @classmethod
    def _check_disk_limit(cls, limit: int, info: ValidationInfo) -> int:
        least = 4 if info.field_name == "disk_mib_per_second" else 100
        if 0 < limit < least:
            raise ValueError(f"a guest needs at least {least} to answer in time. 0 is no limit")
        return limit

    @field_validator("registry_mirrors")
    @classmethod
    def _check_mirrors(cls, mirrors: dict[str, str]) -> dict[str, str]:
        mirrors = {
            name: each.removeprefix("https://").rstrip("/") for name, each in mirrors.items()
        }
        if not all(map(_MIRROR.fullmatch, mirrors.values())):
            raise ValueError(
                "write each as HOST[:PORT][/PATH], and put a login in vmm.registry_mirror_logins"
            )
        return mirrors

    @field_validator("registry_mirror_logins")
    @classmethod
    def _check_mirror_logins(
        cls, logins: dict[str, SecretStr], info: ValidationInfo
    ) -> dict[str, SecretStr]:
        if not logins.keys() <= info.data.get("registry_mirrors", logins).keys():
            raise ValueError("give each the same key as its mirror has in vmm.registry_mirrors")
        if not all(re.match("/|[^:]+:.", each.get_secret_value()) for each in logins.values()):
            raise ValueError("write each as USER:PASSWORD, or as the absolute path of a file")
        return logins

    @property
    def keep_free_bytes(self) -> int:
        """Half of the reserve may go on saving sandboxes, which is how their disks are freed."""
        return (self.disk_reserve_mib << 20) // 2
