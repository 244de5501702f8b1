"""Reads `database_url`, and decides how each of its hosts is to be trusted.

Parameters and `PG` variables have libpq's names. One that protects a connection is either obeyed or
refused. No message quotes a URL that did not parse, since any part of it may be the password.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address
from urllib.parse import unquote, unquote_plus

SYSTEM = "system"
VERIFYING = ("verify-ca", "verify-full")
_MODES = ("disable", "allow", "prefer", "no-verify", "require", *VERIFYING)

# Each parameter that is the client's, and its variable. Any other is a setting for the server.
_VARIABLES = {
    name: "PG" + name.replace("_", "").upper()
    for name in (
        *("host", "hostaddr", "port", "user", "password", "passfile", "service"),
        *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "sslcrldir", "sslnegotiation"),
        *("ssl_min_protocol_version", "ssl_max_protocol_version", "sslcertmode", "sslsni"),
        *("channel_binding", "require_auth", "requirepeer", "requiressl", "gssencmode"),
        *("krbsrvname", "gsslib", "target_session_attrs"),
    )
} | {"dbname": "PGDATABASE", "connect_timeout": "PGCONNECT_TIMEOUT", "sslpassword": ""}
# Caisson sets its own keepalives, and always seeks the one primary.
_IGNORED = (
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    *("load_balance_hosts", "sslcompression", "fallback_application_name"),
)
_TLS_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
_CHOICES = {
    "sslmode": _MODES,
    "sslnegotiation": ("postgres", "direct"),
    "ssl_min_protocol_version": _TLS_VERSIONS,
    "ssl_max_protocol_version": _TLS_VERSIONS,
    "channel_binding": ("disable", "prefer", "require"),
    "target_session_attrs": ("any", "primary", "read-write"),
    "gssencmode": ("disable", "prefer"),
    "gsslib": ("gssapi", "sspi"),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
}
_UNSUPPORTED = ("require_auth", "requirepeer", "requiressl", "service")
_URL = re.compile(r"postgres(?:ql)?://(?:([^/?#]*)@)?([^/?#@]*)(?:/([^?#@]*))?(?:\?([^#]*))?")
_HOST = re.compile(r"(?:\[([0-9A-Za-z:.%]+)\]|([^\[\]:\s]*))(?::([0-9]*))?")
# Neon's pooler is in transaction mode. The same name without the suffix is the database itself.
_NEON_POOLER = re.compile(r"^(ep-[a-z0-9-]+)-pooler(?=\..*\.neon\.tech$)")


class UrlError(Exception):
    """The message names the cause and the fix."""


@dataclass(frozen=True)
class DatabaseHost:
    # A name, an address, or the folder of a socket.
    name: str
    port: int
    # As it is applied, so never `require`.
    sslmode: str

    def __str__(self) -> str:
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"


@dataclass(frozen=True)
class DatabaseUrl:
    hosts: tuple[DatabaseHost, ...]
    # For each host.
    connect_seconds: int
    parameters: Mapping[str, str] = field(repr=False)
    server_settings: Mapping[str, str] = field(repr=False)
    # What the operator should know of how it was read.
    notes: tuple[str, ...]


def parse_url(text: str, environment: Mapping[str, str]) -> DatabaseUrl:
    written = _split(text.strip())
    settings = {name: written.pop(name) for name in written.keys() - _VARIABLES.keys()}
    given = {name: environment.get(variable, "") for name, variable in _VARIABLES.items()}
    given = {name: value for name, value in (given | written).items() if value}
    _check_choices(given)
    hosts, notes = [], []
    for name, port in _places(given):
        if (direct := _NEON_POOLER.sub(r"\1", name)) != name:
            notes.append(f"Using {direct}, since Neon's pooler cannot hold sessions.")
            if "options" in settings:
                settings["options"] = settings["options"].replace("-pooler", "")
        hosts.append(host := DatabaseHost(direct, port, _sslmode(direct, given)))
        if host.sslmode not in VERIFYING and not _is_local(direct):
            notes.append(
                f"With sslmode={host.sslmode}, nothing proves that {host} is the database."
            )
    if given.get("channel_binding") == "require":
        notes.append("The certificate and its name are verified in place of channel binding.")
    seconds = given.get("connect_timeout", "0")
    if not re.fullmatch(r"[0-9]{1,6}", seconds):
        raise UrlError("Write connect_timeout in database_url as a whole number of seconds.")
    usual = 20 if len(hosts) == 1 else 5
    return DatabaseUrl(tuple(hosts), int(seconds) or usual, given, settings, tuple(notes))


def _malformed() -> UrlError:
    return UrlError(
        "database_url is malformed. Write it as postgresql://USER:PASSWORD@HOST/DATABASE, and "
        "percent-encode any of @ / ? # % in the password."
    )


def _split(text: str) -> dict[str, str]:
    """All that the URL says, as parameters."""
    if not (parts := _URL.fullmatch(text)) or not unquote(text).isprintable():
        raise _malformed()
    login, hosts, database, query = parts.groups("")
    found = {}
    for pair in filter(None, query.split("&")):
        name, equals, value = pair.partition("=")
        # An @ here is most often the end of a password that has a ? in it.
        if not (equals and re.fullmatch(r"[A-Za-z_][\w.]*", name)) or (
            "@" in value and name not in ("user", "password")
        ):
            raise _malformed()
        name = "dbname" if name == "database" else name.lower()
        if name not in _IGNORED:
            found[name] = unquote_plus(value)
    user, _, password = login.partition(":")
    leading = {"user": unquote(user), "password": unquote(password), "dbname": unquote(database)}
    if not all(each := [_HOST.fullmatch(host) for host in hosts.split(",")]):
        raise _malformed()
    leading["host"] = ",".join(unquote(host[1] or host[2]) for host in each if host)
    leading["port"] = ",".join(host[3] or "" for host in each if host)
    if not leading["port"].strip(","):
        del leading["port"]
    return {name: value for name, value in (*found.items(), *leading.items()) if value}


def _check_choices(given: dict[str, str]) -> None:
    for name in given.keys() & _UNSUPPORTED:
        raise UrlError(
            f"Caisson cannot obey {name}. Remove it from database_url, or unset {_VARIABLES[name]}."
        )
    for name in given.keys() & _CHOICES.keys():
        spellings = {choice.lower(): choice for choice in _CHOICES[name]}
        given[name] = spellings.get(given[name].strip().lower(), "")
        if not given[name]:
            raise UrlError(
                f"Set {name} to one of {', '.join(_CHOICES[name])}, in database_url or "
                f"{_VARIABLES[name]}."
            )
    if "sslkey" in given and "sslcert" not in given:
        raise UrlError("database_url has sslkey but no sslcert. Give both.")


def _places(given: Mapping[str, str]) -> list[tuple[str, int]]:
    if "host" in given and "hostaddr" in given:
        raise UrlError("Caisson cannot use both a host and hostaddr. Keep one in database_url.")
    names = (given.get("host") or given.get("hostaddr") or "/var/run/postgresql").split(",")
    ports = [port or "5432" for port in given.get("port", "").split(",")]
    ports *= len(names) if len(ports) == 1 else 1
    if len(ports) != len(names) or not all(names):
        raise _malformed()
    if not all(re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536 for port in ports):
        raise _malformed()
    names = [name if name.startswith("/") else name.lower() for name in names]
    return list(zip(names, map(int, ports), strict=True))


def _is_local(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.startswith("/")


def _sslmode(name: str, given: Mapping[str, str]) -> str:
    mode, root = given.get("sslmode"), given.get("sslrootcert")
    if given.get("channel_binding") == "require":
        # asyncpg has no channel binding. Verifying the server also keeps out a man in the middle.
        if name.startswith("/") or mode in ("disable", "allow", "prefer", "no-verify"):
            raise UrlError(
                "Caisson meets channel_binding=require by verifying the server's certificate. "
                "Use TCP with sslmode=verify-full, or remove channel_binding from database_url."
            )
        return "verify-full"
    if name.startswith("/") or mode == "disable":
        return "disable"
    checks = [each for each in ("sslrootcert", "sslcrl", "sslcrldir") if each in given]
    has_own_root = root not in (None, SYSTEM)
    if mode == "require" and has_own_root:
        return "verify-ca"
    if mode in (None, "require"):
        if checks or not _is_local(name):
            return "verify-full"
        return "no-verify" if mode else "prefer"
    if mode == "verify-ca" and root == SYSTEM:
        raise UrlError(
            "With sslrootcert=system, sslmode=verify-ca would accept anyone's certificate. "
            "Use verify-full."
        )
    if mode not in VERIFYING and checks:
        raise UrlError(
            f"sslmode={mode} verifies nothing, yet {checks[0]} or {_VARIABLES[checks[0]]} is set. "
            "Use sslmode=verify-full in database_url."
        )
    return str(mode)
