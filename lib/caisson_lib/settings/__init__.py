"""Settings: one TOML file, overridden by `CAISSON_*` variables.

The file is `$CAISSON_CONFIG`, or else `caisson.toml` in the data directory. `port` under `[api]`
is also `CAISSON_API_PORT`. A list or table in a variable is written as in TOML.
"""

import difflib
import os
import re
import socket
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, SecretStr, ValidationError, field_validator

from caisson_lib.base.home import Home
from caisson_lib.settings.api import ApiSettings
from caisson_lib.settings.cluster import ClusterSettings
from caisson_lib.settings.metrics import MetricsSettings
from caisson_lib.settings.netgw import NetgwSettings
from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_lib.settings.section import Section
from caisson_lib.settings.store import StoreSettings
from caisson_lib.settings.vault import DatabaseSetting, VaultSettings
from caisson_lib.settings.vmm import VmmSettings
from caisson_lib.settings.worker_name import persistent_name

CLIENT_VARIABLES = (
    "CAISSON_URL",
    "CAISSON_API_KEY",
    "CAISSON_CA_CERT",
    "CAISSON_TLS_SERVER_NAME",
    "CAISSON_ALLOW_HTTP",
)
_NOT_SETTINGS = ("CAISSON_HOME", "CAISSON_CONFIG", "CAISSON_RUNTIME_DIR", *CLIENT_VARIABLES)


class SettingsError(Exception):
    """The message names the file or variable, the key and the fix."""


class Settings(Section):
    home: Home
    database_url: DatabaseSetting = SecretStr("")
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    otlp_endpoint: str = ""
    trace_sample_ratio: float = Field(default=1, ge=0, le=1)
    metrics: MetricsSettings = Field(default_factory=MetricsSettings)
    api: ApiSettings = Field(default_factory=ApiSettings)
    scheduler: SchedulerSettings = Field(default_factory=SchedulerSettings)
    vmm: VmmSettings = Field(default_factory=VmmSettings)
    store: StoreSettings = Field(default_factory=StoreSettings)
    netgw: NetgwSettings = Field(default_factory=NetgwSettings)
    vault: VaultSettings = Field(default_factory=VaultSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)

    def outside_database(self, service: str) -> str:
        """Its URL, or nothing if the service uses the private PostgreSQL."""
        own = self.vault.database_url if service == "vault" else None
        return (own or self.database_url).get_secret_value()

    @property
    def worker_id(self) -> str:
        if self.cluster.enabled and "worker_id" not in self.vmm.model_fields_set:
            return socket.gethostname().partition(".")[0].lower()
        return self.vmm.worker_id

    @field_validator("otlp_endpoint")
    @classmethod
    def _check_otlp_endpoint(cls, endpoint: str) -> str:
        endpoint = endpoint.removesuffix("/")
        if "@" in endpoint or re.match(r"(?i)https?://[^/]*/", endpoint):
            raise ValueError(
                "write the collector's gRPC address with no login or path, as in http://HOST:4317"
            )
        return endpoint

    @property
    def image_cache(self) -> Path:
        return self.vmm.cache_dir or self.home.path / "cache"


def known_keys() -> list[str]:
    keys = []
    for name, field in Settings.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += [f"{name}.{key}" for key in field.annotation.model_fields]
        elif name != "home":
            keys.append(name)
    return keys


def _unknown(kind: str, name: str, known: Iterable[str]) -> SettingsError:
    spellings = {each.lower(): each for each in known}
    nearest = difflib.get_close_matches(name.lower(), spellings, n=1, cutoff=0)[0]
    return SettingsError(f"Unknown {kind} {name}. Did you mean {spellings[nearest]}?")


def _from_file(text: str, source: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{source} is not valid TOML: {error}.") from None
    values = {}
    for name, value in document.items():
        if isinstance(value, dict):
            values.update({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            values[name] = value
    known = known_keys()
    for key in values:
        if key not in known:
            if (name := key.partition(".")[2]) in known:
                raise SettingsError(f"In {source}, move {name} above the first [table].")
            raise _unknown(f"setting in {source}:", key, known)
    return values


def _from_variables(environment: Mapping[str, str]) -> dict[str, Any]:
    keys = {f"CAISSON_{key.replace('.', '_').upper()}": key for key in known_keys()}
    values: dict[str, Any] = {}
    for name, text in environment.items():
        if not name.startswith("CAISSON_") or name.startswith("CAISSON_TEST_"):
            continue
        if name in _NOT_SETTINGS:
            continue
        if name not in keys:
            raise _unknown("variable", name, [*keys, *_NOT_SETTINGS])
        # Compose files and CI systems pass on a variable that is not set as an empty one.
        if not text.strip():
            continue
        values[keys[name]] = text
        if text.lstrip().startswith(("[", "{")):
            try:
                values[keys[name]] = tomllib.loads(f"value = {text}")["value"]
            except tomllib.TOMLDecodeError as error:
                raise SettingsError(f"{name} is not a valid TOML list or table: {error}.") from None
    return values


def parse_settings(
    home: Home, text: str, environment: Mapping[str, str], source: str = "caisson.toml"
) -> Settings:
    tree: dict[str, Any] = {"home": home}
    for key, value in (_from_file(text, source) | _from_variables(environment)).items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return Settings.model_validate(tree, context=home.path)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, each['loc']))}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
        raise SettingsError(
            f"Bad setting in {source} or a CAISSON_ variable. {'; '.join(problems)}."
        ) from None


def load_settings() -> Settings:
    home = Home.from_environment()
    named = os.environ.get("CAISSON_CONFIG")
    path = Path(named) if named else home.path / "caisson.toml"
    try:
        text = path.read_text(encoding="utf-8-sig") if named or path.exists() else ""
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    return _with_persistent_name(parse_settings(home, text, os.environ, str(path)))


def _with_persistent_name(settings: Settings) -> Settings:
    if not settings.cluster.worker_prefix:
        return settings
    if "worker_id" in settings.vmm.model_fields_set:
        raise SettingsError("Set vmm.worker_id or cluster.worker_prefix, not both.")
    path = settings.home.state("identity") / "name"
    try:
        name = persistent_name(path, settings.cluster.worker_prefix)
    except OSError as error:
        raise SettingsError(
            f"Cannot keep this worker's name in {path}: {error.strerror}. Run this as root."
        ) from None
    return settings.model_copy(update={"vmm": settings.vmm.model_copy(update={"worker_id": name})})
