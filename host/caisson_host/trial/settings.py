"""Which of the user's settings the trial's installation takes."""

import json
from collections.abc import Mapping
from pathlib import Path

from caisson_host.trial.origin import ADDRESS, ALLOWED, FORBIDDEN
from caisson_lib.settings import Settings
from caisson_lib.settings.vmm import VmmSettings

# Those that say how VMs run. Nothing that names state or a peer is taken: a second scheduler on the
# user's database or bucket would take what it found there for garbage.
_TAKEN = {
    "vmm": set(VmmSettings.model_fields) - {"registry_mirror_logins"},
    "scheduler": {"default_cpus", "default_memory_mib", "default_disk_mib"},
    "netgw": {"stand_in_range", "max_connections_per_sandbox"},
}


def trial_settings(user: Settings, origin_root: Path) -> str:
    """The text of the settings file."""
    tables = user.model_dump(mode="json", include=_TAKEN, exclude_defaults=True)
    own: dict[str, dict[str, object]] = {
        "api": {"port": 0, "grpc_port": 0},
        "scheduler": {"pool_size": 0},
        "vmm": {
            "cache_dir": str(user.image_cache),
            # Snapshots may use half of a reserve, so the user's whole one stays free.
            "disk_reserve_mib": 2 * user.vmm.disk_reserve_mib,
        },
        "netgw": {
            "hosts": {ALLOWED: ADDRESS, FORBIDDEN: ADDRESS},
            "allow_private": [f"{ADDRESS}/32"],
            # Never asked, since the policy allows no other name.
            "resolvers": [ADDRESS],
            "upstream_ca": str(origin_root),
            "spare_namespaces": 0,
        },
    }
    return "".join(f"{name} = {_toml(tables.get(name, {}) | own[name])}\n" for name in own)


def untried(user: Settings) -> list[str]:
    """What this installation depends on, and the trial does not use."""
    used = {
        "database_url": user.database_url.get_secret_value(),
        "api.tls_cert": user.api.tls_cert,
        "store.url": user.store.url,
        "netgw.upstream_proxy": user.netgw.upstream_proxy.get_secret_value(),
        "the cluster": user.cluster.enabled,
    }
    return [name for name, value in used.items() if value]


def _toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(value[key])}" for key in value) + "}"
    # DEL is the one character that JSON leaves bare and TOML does not.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
