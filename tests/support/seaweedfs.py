"""A real S3 service. Import the fixture into a conftest, or use `SeaweedFS` itself."""

import json
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import pytest

from caisson_lib.base.guest_network import inside
from caisson_lib.settings.store import StoreSettings
from caisson_vmm.store.buckets.s3 import S3Bucket
from tests.support.conda import conda_bin
from tests.support.installation import wait_for

PACKAGE = "seaweedfs=4.18"
BUCKET = "caisson"
_PORTS = [f"{p}.port{kind}" for p in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class SeaweedFS:
    """Runs from `with` until the block ends: on loopback, or at `address` in `namespace`, a path.

    Give an installation `{"store": server.settings()}` as settings, and `server.env` as `env`.
    In a namespace, loopback must be up.
    """

    def __init__(self, namespace=None, address="127.0.0.1"):
        assert namespace or address == "127.0.0.1"
        self._namespace, self._address = namespace, address
        self._folder = Path(tempfile.mkdtemp(prefix="caisson-seaweedfs-"))
        self._enter = ["nsenter", f"--net={namespace}"] if namespace else []
        self._process = None
        self.env = {
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }
        with self._entered(), ExitStack() as stack:
            held = {
                name: stack.enter_context(socket.create_server((address, 0))) for name in _PORTS
            }
            self._ports = {name: each.getsockname()[1] for name, each in held.items()}
        self.endpoint = f"http://{address}:{self._ports['s3.port']}"

    def __enter__(self):
        key, secret = self.env.values()
        identity = {
            "name": "caisson",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def settings(self, **more):
        """A `[store]` table, with a new prefix each time."""
        url = f"s3://{BUCKET}/{secrets.token_hex(4)}"
        return {"url": url, "endpoint": self.endpoint, **more}

    def bucket(self, table):
        """The bucket that a `[store]` table names, for this process. Only on loopback."""
        settings = StoreSettings(**table)
        assert not self._namespace and settings.endpoint == self.endpoint
        return S3Bucket(settings, settings.timeout_seconds, self.env)

    def start(self):
        """Returns once it takes writes. It has the ports and the data that it had before."""
        options = {
            **self._ports,
            "dir": self._folder,
            "ip": self._address,
            "ip.bind": self._address,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 20000,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": self._folder / "filer.sock",
            "s3": "true",
            "s3.config": self._folder / "s3.json",
            "s3.localSocket": self._folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        weed = [conda_bin(PACKAGE) / "weed", f"-logdir={self._folder}", "server"]
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*self._enter, *weed, *(f"-{name}={value}" for name, value in options.items())],
                cwd=self._folder,
                env={"PATH": "/usr/bin:/bin", "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        # A new master takes one write, which makes the bucket, and then none for 15 s.
        for _ in range(2):
            wait_for(self._takes_writes, "SeaweedFS")

    def stop(self):
        """kill -9."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            # Where it puts these cannot be chosen.
            for port in self._ports.values():
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink(missing_ok=True)

    @contextmanager
    def stopped(self):
        """Connections are refused."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Connections are taken, and nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-3000:]
        request = f"""
            url {self.endpoint}/{BUCKET}/probe
            user {":".join(self.env.values())}
            aws-sigv4 aws:amz:us-east-1:s3
            header x-amz-content-sha256:UNSIGNED-PAYLOAD
            data {"x" * 4096}
        """
        curl = ["curl", "-q", "--silent", "--fail", "--noproxy", "*", "-X", "PUT", "--config", "-"]
        return subprocess.run([*self._enter, *curl], input=request.encode()).returncode == 0

    def _entered(self):
        return inside(self._namespace) if self._namespace else nullcontext()


@pytest.fixture(scope="session")
def seaweedfs(needs_download):
    with SeaweedFS() as server:
        yield server
