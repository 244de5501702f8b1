"""What the store and the database show of a tenant's state, and the life of its key."""

import binascii
import json
import os
import pty
import re
import secrets
import subprocess
from contextlib import suppress

import grpc
import pytest
import zstandard

from caisson import Client, Sandbox, errors
from caisson_host.installation import health, postgres
from caisson_lib.database import database_url
from caisson_lib.model.key_ids import KEY_ID_BYTES
from caisson_proto.vault.v1.data_key_pb2 import GetDataKeyRequest
from caisson_proto.vault.v1.data_key_pb2_grpc import DataKeyServiceStub
from caisson_vmm.model.pages import SEGMENT
from caisson_vmm.store.cipher import decrypt
from caisson_vmm.store.keys import Key
from tests.support.installation import Installation, wait_for
from tests.support.size import only_full

pytestmark = only_full

PLACES = ("disk", "memory", "volume", "template", "env")
MARKERS = {place: secrets.token_hex(16) for place in (*PLACES, "label")}
MARKERS["log"] = "Building in sandbox"


@pytest.fixture(scope="module")
def own(needs_vm):
    with Installation() as installation:
        yield installation


def tenant_client(own, name):
    own.cli("scope", "create", name)
    with Client(own.url, own.api_key) as root:
        return Client(own.url, root.keys.create(scope=name, role="admin").token)


def found_in(contents):
    """The places whose marker shows as it is, or in a zstd frame."""
    found = set()
    for content in contents:
        forms = [content]
        if (start := content.find(zstandard.FRAME_HEADER)) >= 0:
            with suppress(zstandard.ZstdError):
                forms.append(
                    zstandard.ZstdDecompressor().stream_reader(content[start:]).read(SEGMENT)
                )
        found |= {place for place in MARKERS for form in forms if MARKERS[place].encode() in form}
    return found


def files_in(folder):
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            yield path.name, path.read_bytes()


def decrypted_chunks(own, tenant):
    """Those that the vault's keys of this tenant open."""
    keys = {}
    with health.connect(own.home, "vault") as channel:
        for name, stored in files_in(own.home.path / "store/v1/chunks"):
            if name.startswith("."):
                continue
            wanted = bytes.fromhex(name)[:KEY_ID_BYTES]
            if wanted not in keys:
                keys[wanted] = None
                with suppress(grpc.RpcError):
                    request = GetDataKeyRequest(tenant=tenant, key_id=wanted)
                    keys[wanted] = Key(
                        wanted, DataKeyServiceStub(channel).GetDataKey(request).secret
                    )
            if keys[wanted]:
                yield decrypt(keys[wanted], f"chunk {name}", stored)


def dump(own):
    """The dump, and each binary value in it."""
    command = [postgres.programs(own.home) / "pg_dump", database_url(own.settings)]
    text = subprocess.run(command, capture_output=True, check=True).stdout
    return [text, *map(binascii.unhexlify, re.findall(rb"\\x((?:[0-9a-f]{2})+)", text))]


def root_key_status(own):
    findings = json.loads(own.cli("doctor", "--json", check=False).stdout)
    return next(each["status"] for each in findings if each["name"] == "root key")


def test_a_tenants_state_is_unreadable_outlives_rotations_and_ends_with_its_key(own):
    client, m = tenant_client(own, "acme"), MARKERS
    with Sandbox.create(client=client) as source:
        source.files.write("template", m["template"])
        source.snapshot("source")
    lines = []
    client.templates.build("mine", snapshot="source", on_log=lines.append)
    client.snapshots.delete("source")
    client.volumes.create("work", size="64M")
    client.secrets.set("TOKEN", "value-of-the-token", hosts=["example.com"])
    options = {"env": {"E": m["env"]}, "labels": {"l": m["label"]}, "volumes": {"/data": "work"}}
    box = Sandbox.create("mine", client=client, **options)
    for path, place in (
        ("disk", "disk"),
        ("/dev/shm/memory", "memory"),
        ("/data/volume", "volume"),
    ):
        box.files.write(path, m[place])
    read = "cat disk /dev/shm/memory /data/volume template; echo $E"
    expected = "".join(m[place] for place in PLACES) + "\n"
    before = box.snapshot()

    with pytest.raises(errors.PermissionDeniedError):
        client.scopes.rotate_data_key("acme")
    chunk_names = {name for name, _ in files_in(own.home.path / "store/v1/chunks")}
    assert own.cli("scope", "rotate-data-key", "acme").stdout == "2\n"
    assert {name for name, _ in files_in(own.home.path / "store/v1/chunks")} <= chunk_names
    own.cli("scope", "rotate-data-key", "--shared")
    own.cli("secret", "rotate-root-key")
    box.suspend()
    own.down()
    own.up()
    assert box.run(read).stdout == expected
    box.rollback(before)
    for copy in (*box.fork(), box):
        assert copy.run(read).stdout == expected
        copy.suspend()

    assert found_in(content for _, content in files_in(own.home.path / "store")) == set()
    assert found_in(decrypted_chunks(own, "acme")) >= set(PLACES)
    assert found_in(dump(own)) == {"label"}
    assert any(m["log"] in line.text for line in lines)

    box.resume()
    cache = own.home.state("vmm") / "cache"
    assert found_in(content for _, content in files_in(cache))
    assert own.cli("scope", "erase", "acme", check=False).returncode == 2
    for typed, status in (("yes", 1), ("acme", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, f"{typed}\n".encode())
        with open(keyboard, "wb"), open(terminal, "rb") as stdin:
            argv = own.argv("scope", "erase", "acme")
            assert subprocess.run(argv, env=own.env, stdin=stdin).returncode == status
    assert not any(decrypted_chunks(own, "acme"))
    with pytest.raises(errors.UnauthenticatedError):
        client.volumes.list()
    with tenant_client(own, "acme") as successor:
        assert not (Sandbox.list(client=successor) or successor.snapshots.list())
        assert not (successor.volumes.list() or successor.secrets.list())
    client.close()
    store = own.home.path / "store/v1/objects"
    wait_for(lambda: not any(path.name.isalnum() for path in store.iterdir()), "the collector")

    def cached():
        # The build cache has this one until it expires, so its copy goes only once it is idle.
        return found_in(content for _, content in files_in(cache)) - {"template"}

    wait_for(lambda: not cached(), "the cache to empty", 90)


def test_a_tenant_uses_the_roots_template_from_a_warm_pool(own):
    with Client(own.url, own.api_key) as root, tenant_client(own, "rival") as client:
        with Sandbox.create(client=root) as source:
            source.files.write("note", "from the root")
            source.snapshot("common")
        root.templates.build("common-template", snapshot="common", shared=True)
        root.snapshots.delete("common")
        root.scopes.rotate_data_key(shared=True)

        def pooled():
            box = Sandbox.create("common-template", env={"A": "b"}, client=client)
            return box if box.info.from_pool else box.delete()

        box = wait_for(pooled, "a warm VM")
        box.suspend()
        root.templates.delete("common-template")
        assert box.run("cat note; echo $A").stdout == "from the rootb\n"
        box.delete()


def test_nothing_starts_without_the_root_key_and_its_saved_copy_brings_all_back(own, tmp_path):
    live, copy = own.home.state("vault") / "root-keys.json", tmp_path / "copy.json"
    box = own.cli("create", "--env", "A=kept").stdout.strip()
    assert root_key_status(own) == "warning"
    own.cli("root-key", "save", copy)
    assert root_key_status(own) == "ok"
    own.down()
    live.unlink()
    assert root_key_status(own) == "failed"
    assert "root key is missing" in own.cli("up", "--detach", check=False).stderr
    assert not live.exists()
    live.write_text(wrong := json.dumps({"version": 1, "keys": ["00" * 32]}))
    assert "needs root key" in own.cli("up", "--detach", check=False).stderr
    assert live.read_text() == wrong
    live.write_bytes(copy.read_bytes())
    own.up()
    assert own.cli("exec", box, "--", "printenv", "A").stdout == "kept\n"
