"""What the supervisor gives the control services, which then change to users of their own."""

import json
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from caisson_lib.base.files import write_atomically
from caisson_lib.base.home import ISOLATE, ISOLATED, ROOT, Home

# Each service's callers. The worker's services and the host's commands call as root.
_CALLERS = {
    "api": (ROOT,),
    "scheduler": (ROOT, "api"),
    "vault": (ROOT, "api", "scheduler"),
    "vmm": ("api", "scheduler"),
}
_COMMON = ("log_level", "otlp_endpoint", "trace_sample_ratio", "metrics")
_SETTINGS = {
    "api": (*_COMMON, "api"),
    "scheduler": (*_COMMON, "scheduler", "database_url"),
    # It reaches token servers as netgw reaches any host.
    "vault": (*_COMMON, "vault", "netgw", "database_url"),
}
_VARIABLES = re.compile(
    r"CAISSON_(HOME|RUNTIME_DIR|TEST_.*)|HOME|LANG|LD_LIBRARY_PATH|LOGNAME|PATH|TZ|USER"
    r"|(GRPC_|LC_|MALLOC_|OPENSSL_|OTEL_|PYTHON|SSL_CERT_).*"
)
_PROXIES = ("grpc_proxy", "http_proxy", "https_proxy", "no_grpc_proxy", "no_proxy")


def make_socket_folders(home: Home) -> None:
    for callee, callers in _CALLERS.items():
        for caller in callers:
            folder = home.socket_folder(callee, caller)
            folder.mkdir(parents=True, exist_ok=True)
            os.chown(folder, *(home.uid(n) if n in ISOLATED else 0 for n in (callee, caller)))
            folder.chmod(0o750)


def environment_for(home: Home, service: str, environment: Mapping[str, str]) -> dict[str, str]:
    """With a settings file of its own, so that no other's password is ever in its memory."""
    text = Path(environment["CAISSON_CONFIG"]).read_text(encoding="utf-8-sig")
    own_text, variables = share_of(service, text, environment)
    path = home.runtime / f"{service}.toml"
    write_atomically(path, own_text.encode(), durable=False)
    return variables | {"CAISSON_CONFIG": str(path), ISOLATE: "1"}


def share_of(service: str, text: str, environment: Mapping[str, str]) -> tuple[str, dict[str, str]]:
    """The part of the settings file and of the variables that is for this service."""
    document, names = tomllib.loads(text), set(_SETTINGS[service])

    def is_set(key: str) -> bool:
        table, _, name = key.rpartition(".")
        written = document.get(key) or document.get(table, {}).get(name, "")
        return bool((environment.get(_variable(key), "") + written).strip())

    has_own_login = service == "vault" and is_set("vault.database_url")
    if has_own_login:
        names.remove("database_url")
    prefixes = tuple(map(_variable, names))
    has_database = has_own_login or ("database_url" in names and is_set("database_url"))
    variables = {
        name: value
        for name, value in environment.items()
        if _VARIABLES.fullmatch(name)
        or (name.startswith(prefixes) and name != "CAISSON_API_KEY")
        or (name.startswith("PG") and has_database)
        or (name in _PROXIES and is_set("otlp_endpoint"))
    }
    own = {key: value for key, value in document.items() if key.partition(".")[0] in names}
    return "".join(f'"{key}" = {_as_toml(value)}\n' for key, value in own.items()), variables


def _variable(key: str) -> str:
    return f"CAISSON_{key.replace('.', '_').upper()}"


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_toml(k)} = {_as_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
