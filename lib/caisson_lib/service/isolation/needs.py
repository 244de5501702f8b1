"""What of the host a control service's settings and variables make it use."""

import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from caisson_lib.base.system_roots import root_folders
from caisson_lib.database.tls import USUAL_FILES
from caisson_lib.database.url import SYSTEM, UrlError, parse_url
from caisson_lib.settings import Settings

_IN_ETC = ("gai.conf", "host.conf", "hosts", "ld.so.cache", "nsswitch.conf", "resolv.conf")
_NAMES_A_FILE = re.compile(
    r"OTEL_EXPORTER_OTLP_.*(CERTIFICATE|CLIENT_KEY)|GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
)


@dataclass
class Needs:
    files: list[Path] = field(default_factory=list)
    # Of certificates or revocation lists.
    folders: list[Path] = field(default_factory=list)
    # An outside database's, which may let root in by its uid.
    sockets: list[str] = field(default_factory=list)
    ports: list[int] = field(default_factory=list)
    private_database: bool = False


def needs_of(service: str, settings: Settings, environment: Mapping[str, str]) -> Needs:
    needs = Needs(files=[Path("/etc", name) for name in _IN_ETC])
    needs.files += [Path(v) for k, v in environment.items() if v and _NAMES_A_FILE.fullmatch(k)]
    if settings.metrics.port:
        needs.ports.append(settings.metrics.port_of(service))
    if service == "api":
        needs.files += filter(None, (settings.api.tls_cert, settings.api.tls_key))
        needs.ports += settings.api.port, settings.api.grpc_port
        return needs
    trusted = ssl.get_default_verify_paths()
    needs.files += [Path(path) for path in (trusted.cafile, settings.netgw.upstream_ca) if path]
    needs.folders += root_folders()
    if url := settings.outside_database(service):
        # The service says what is wrong with it.
        with suppress(UrlError):
            _add_database(needs, url, environment)
    else:
        needs.private_database = True
    return needs


def _add_database(needs: Needs, text: str, environment: Mapping[str, str]) -> None:
    url, user_home = parse_url(text, environment), Path(environment["HOME"])
    usual = {name: f".postgresql/{file}" for name, file in USUAL_FILES.items()}
    for name, default in (usual | {"passfile": ".pgpass"}).items():
        given = url.parameters.get(name, SYSTEM)
        needs.files.append(user_home / default if given == SYSTEM else Path(given))
    if folder := url.parameters.get("sslcrldir"):
        needs.folders.append(Path(folder))
    local = (host for host in url.hosts if host.name.startswith("/"))
    needs.sockets += [str(Path(host.name, f".s.PGSQL.{host.port}")) for host in local]
