"""Real clients' installs from the test bed, as root. Each puts what it gets under /opt/got."""

from contextlib import contextmanager

from tests.support.testbed.packages import APT_SOURCE

ALLOW = ["pypi", "npm", "apt", "git.test"]
INSTALLS = {
    "pip": "pip install -q --no-compile --disable-pip-version-check --target /opt/got/pip tinypip",
    "uv": "uv pip install -q --python /usr/bin/python3 --target /opt/got/uv tinyuv",
    "npm": "npm install --silent --prefix /opt/got/npm tinynpm",
    "apt": f"""rm -f /etc/apt/sources.list.d/*; echo '{APT_SOURCE}' > /etc/apt/sources.list
        apt-get -qq update --error-on=any; apt-get -qq install -y tinyapt > /dev/null
        cp /usr/bin/tinyapt /opt/got""",
    "git": "git clone -q https://x:$GIT@git.test/repo /opt/got/git; rm -r /opt/got/git/.git",
}
FILES = {
    "pip": "pip/tinypip.py",
    "uv": "uv/tinyuv.py",
    "npm": "npm/node_modules/tinynpm/index.js",
    "apt": "tinyapt",
    "git": "git/README",
}


def script(clients):
    """It prints a digest of each file."""
    digests = "cd /opt/got; find . -type f ! -name uv_cache.json | sort | xargs sha256sum"
    return "\n".join(["set -e; mkdir -p /opt/got", *map(INSTALLS.get, clients), digests])


@contextmanager
def hosts_away(internet):
    """They and the resolver answer no packet, and none may be sent to them."""
    rules = """table inet away {
        chain inbound {
            type filter hook input priority 0;
            meta l4proto udp counter drop
            tcp flags syn counter drop
            meta l4proto tcp reject with tcp reset
        }
    }"""
    internet.hosts.run("nft", "-f", "-", script=rules)
    try:
        yield
        counted = internet.hosts.run("nft", "list", "table", "inet", "away")
        assert counted.count("counter packets 0 ") == 2, counted
    finally:
        internet.hosts.run("nft", "delete", "table", "inet", "away")
