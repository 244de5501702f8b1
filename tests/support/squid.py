"""The host's packaged Squid, with its stock configuration, in a test namespace."""

import re
import secrets
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from caisson_bench.harness.processes import listens, serving
from tests.support.testbed import addresses

ADDRESS = addresses.NOTES
USER, PASSWORD = "worker", "p@ss/w:rd+4711"
# Each port is one site's proxy.
STOCK, BY_DOMAIN, GUARDED, UNMARKED = 3128, 3129, 3130, 3131

# Where the stock file has operators put their own rules.
_INCLUDE = re.compile(r"^include /etc/squid/conf\.d/.*$", re.MULTILINE)
_RULES = f"""
acl worker src {addresses.WORKER}
acl by_domain localport {BY_DOMAIN} {UNMARKED}
acl guarded localport {GUARDED}
acl unmarked localport {UNMARKED}
acl listed dstdomain -n api.test .wild.test deb.debian.org
acl login proxy_auth REQUIRED

# As docs/operating/proxy.md advises.
acl inside dst 0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12
acl inside dst 192.168.0.0/16 ::1 fc00::/7 fe80::/10
http_access deny guarded inside

http_access deny by_domain !login
http_access deny by_domain !listed
http_access allow worker
# Stands for proxies whose own pages cannot be told from a host's.
reply_header_access X-Squid-Error deny unmarked
"""


def url(port, password=None):
    login = f"{USER}:{quote(password, safe='')}@" if password else ""
    return f"http://{login}{ADDRESS}:{port}"


@dataclass(frozen=True)
class Squid:
    log: Path

    def asked(self, text):
        """Lines such as `403 CONNECT api.test:80`. A tunnel's is written when it ends."""
        return [line for line in self.log.read_text().splitlines() if text in line]


@contextmanager
def running_squid(namespace):
    with tempfile.TemporaryDirectory(prefix="caisson-squid-") as name:
        folder = Path(name)
        # Squid gives up root.
        folder.chmod(0o777)
        hashing = ["openssl", "passwd", "-apr1", "-stdin"]
        hashed = subprocess.check_output(hashing, input=PASSWORD, text=True)
        (folder / "logins").write_text(f"{USER}:{hashed}")
        stock, found = _INCLUDE.subn(_RULES, Path("/etc/squid/squid.conf").read_text())
        assert found == 1
        own = [
            *(f"http_port {port}" for port in (BY_DOMAIN, GUARDED, UNMARKED)),
            f"auth_param basic program /usr/lib/squid/basic_ncsa_auth {folder}/logins",
            f"dns_nameservers {addresses.RESOLVER}",
            "visible_hostname proxy.test",
            "pinger_enable off",
            # Error pages then quote the request. It is the default wherever Squid is not patched.
            "email_err_data on",
            "pid_filename none",
            "netdb_filename none",
            "logformat brief %>Hs %rm %ru",
            f"access_log stdio:{folder}/access.log brief",
            f"cache_log {folder}/cache.log",
        ]
        (folder / "squid.conf").write_text("\n".join([*own, stock]))
        # The name keeps its shared memory apart from any other Squid's.
        service = f"caisson{secrets.token_hex(4)}"
        with serving(
            namespace,
            ["/usr/sbin/squid", "-N", "-d1", "-n", service, "-f", folder / "squid.conf"],
            log=folder / "squid.log",
            ready=lambda: listens(namespace, ADDRESS, STOCK),
        ):
            yield Squid(folder / "access.log")
