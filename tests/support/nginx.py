"""Debian's nginx, running the configuration that docs/operating/tls.md gives."""

import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from caisson_bench.harness.processes import listens, serving

PAGE = Path(__file__).parents[2] / "docs/operating/tls.md"
_SPOOLS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


def documented():
    (configuration,) = re.findall(r"```nginx\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return configuration


@contextmanager
def nginx(namespace, configuration, key_pair, port=443):
    """Gives the folder of its logs. Only that folder's path differs from the configuration."""
    assert shutil.which("nginx"), "Run `apt-get install nginx`."
    with tempfile.TemporaryDirectory(prefix="nginx-") as name:
        folder = Path(name)
        (folder / "caisson").mkdir()
        for each in ("fullchain.pem", "privkey.pem"):
            shutil.copy(key_pair, folder / "caisson" / each)
        (folder / "site.conf").write_text(configuration.replace("/var/log/nginx", name))
        spools = "".join(f"{each}_temp_path {folder / each};" for each in _SPOOLS)
        (folder / "nginx.conf").write_text(
            f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}"
            f"http {{ access_log off; {spools} include site.conf; }}"
        )
        argv = ["nginx", "-e", "stderr", "-c", folder / "nginx.conf"]
        ready = lambda: listens(namespace, "127.0.0.1", port)  # noqa: E731
        with serving(namespace, argv, log=folder / "error.log", ready=ready):
            yield folder
