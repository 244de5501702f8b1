"""What every installation would otherwise make for itself, made once and kept in the cache.

A base holds the installation's certificate authority, so installations can share bases only if
they share that. The seed therefore has a vault's keys and database as its first start leaves them,
the bases that were booted under them, and a store with those bases' images under the shared key.
"""

import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from caisson_host.installation import health, postgres
from caisson_lib.base.home import Home
from caisson_lib.model.key_ids import SHARED_OWNER, SHARED_TENANT, key_id
from caisson_proto.vault.v1.data_key_pb2 import MakeDataKeyRequest
from caisson_proto.vault.v1.data_key_pb2_grpc import DataKeyServiceStub
from caisson_proto.vmm.v1.storage_pb2 import BaseRecord
from caisson_vmm.host import layout
from caisson_vmm.host.sparse import clone, share
from tests.support.keys import key_from_vault, put_images
from tests.support.postgres import Postgres

_CHECKOUT = Path(__file__).parents[2]
# All that has a hand in a seed. Should the images or the driver change, the vmm drops the base.
_SOURCES = (
    *("guest", "lib", "services/netgw", "services/vault", "services/vmm"),
    *("host/caisson_host/installation/postgres.py", "tests/support/seed.py"),
)
_UNUSED_SECONDS = 3600
_SHARED_KEY = key_id(SHARED_OWNER, 1)


class Seed:
    def __init__(self, cache_dir):
        self._all = cache_dir / "seeds"
        self._folder = self._all / _digest()

    def plant(self, home, shape):
        """Fills a new home, with the base of this shape if there is one yet."""
        with self._locked():
            if not (self._folder / "home").exists():
                self._remove_unused()
                _start_a_vault(self._folder / "home")
            _copy(self._folder / "home", home.path)
            for base in self._bases(shape).glob("[!.]*"):
                _copy_base(base, home.state("vmm") / "bases" / base.name)
                _copy(self._folder / "store", home.path / "store", "--no-preserve=timestamps")

    def keep_base(self, home, shape):
        """Keeps the one base that this home has, unless it came from here."""
        with self._locked():
            records = (home.state("vmm") / "bases").glob(f"*/{layout.RECORD}")
            (base,) = (record.parent for record in records)
            kept = self._bases(shape)
            if (kept / base.name).exists():
                return
            record = BaseRecord.FromString((base / layout.RECORD).read_bytes())
            images = {image_id: base / name for name, image_id in record.spec.images.items()}
            put_images(self._folder / "store", images, key_from_vault(home, _SHARED_KEY))
            shutil.rmtree(kept, ignore_errors=True)
            _copy_base(base, kept / ".draft")
            (kept / ".draft").rename(kept / base.name)

    def _bases(self, shape):
        return self._folder / f"base-{shape.cpus}-{shape.memory_mib}-{shape.disk_mib}"

    @contextmanager
    def _locked(self):
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.utime(self._folder)
        with open(self._folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _remove_unused(self):
        for folder in self._all.iterdir():
            if time.time() - folder.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(folder, ignore_errors=True)


@cache
def _digest():
    digest = hashlib.sha256(bytes(postgres.programs(Home(_CHECKOUT))))
    for source in (_CHECKOUT / name for name in _SOURCES):
        for path in [source] if source.is_file() else sorted(source.rglob("*")):
            if path.suffix in (".py", ".sql"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _start_a_vault(target):
    """It issues no API key and meets no worker, so each installation has its own of both."""
    with Postgres() as server:
        server.stop_syncing()
        env = {name: value for name, value in os.environ.items() if "CAISSON_" not in name}
        env["CAISSON_HOME"] = str(server.home.path)
        with subprocess.Popen([sys.executable, "-P", "-m", "caisson_vault"], env=env) as vault:
            try:
                while not health.is_serving(server.home, "vault"):
                    assert vault.poll() is None, "The vault did not start."
                    time.sleep(0.2)
                with health.connect(server.home, "vault") as channel:
                    request = MakeDataKeyRequest(tenant=SHARED_TENANT, key_id=_SHARED_KEY)
                    DataKeyServiceStub(channel).MakeDataKey(request)
            finally:
                vault.terminate()
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        draft = target.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        for service in ("postgres", "vault"):
            _copy(server.home.state(service), draft / service)
        draft.rename(target)


def _copy(source, target, *options):
    subprocess.run(["cp", "-aT", "--reflink=auto", *options, source, target], check=True)


def _copy_base(source, target):
    target.mkdir(parents=True)
    for path in source.iterdir():
        own = path.name in (layout.DISK, layout.RECORD, layout.STATE)
        (clone if own else share)(path, target / path.name)
