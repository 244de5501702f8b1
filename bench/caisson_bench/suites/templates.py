"""The bytes of many templates that each add a little to one image, against the sum of the parts."""

import hashlib
import io
import json
import os
import secrets
import tarfile
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from caisson import Client, Sandbox, errors
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_lib.settings import Settings
from caisson_proto.api.v1 import build_pb2
from caisson_vmm.builds.cache import spent_uploads
from caisson_vmm.model.eviction import RARE_IDLE_SECONDS
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.chunks import CHUNKS, chunk_key
from caisson_vmm.store.manifests import OBJECTS, references
from caisson_vmm.store.open import open_bucket

_MB = 1_000_000
_FILE_BYTES = _MB // 4
# For the scheduler to choose its pools again, and the worker to look at its bases.
_SLACK_SECONDS = 80


@dataclass(frozen=True)
class Size:
    templates: int
    # How many of them come from a Dockerfile. The others come from a step.
    dockerfiles: int
    image_mb: int
    added_mb: int


def _names(megabytes: int) -> list[str]:
    return [f"{number // 100}/{number}" for number in range(megabytes * _MB // _FILE_BYTES)]


def _pack(archive: tarfile.TarFile, files: Iterable[tuple[str, bytes]]) -> None:
    for name, content in files:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


def _write_image(path: Path, megabytes: int) -> None:
    """As `docker save` would. Its bytes are random, so that compression gains nothing."""
    with tarfile.open(layer := path.with_name("layer"), "w") as archive:
        _pack(archive, ((f"image/{name}", os.urandom(_FILE_BYTES)) for name in _names(megabytes)))
    with layer.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    config = {"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": [f"sha256:{digest}"]}}
    documents = {"config": config, "manifest.json": [{"Config": "config", "Layers": ["layer"]}]}
    with tarfile.open(path, "w") as archive:
        archive.add(layer, "layer")
        _pack(archive, ((name, json.dumps(each).encode()) for name, each in documents.items()))
    layer.unlink()


def build_with_steps(client: Client, name: str, recipe: build_pb2.Recipe, files: bytes) -> None:
    """Adds a step that copies a tar archive to /task, as E2B's SDKs would. Ours has no steps."""
    call, upload = client._transport.call, hashlib.sha256(files).hexdigest()
    build = call(build_pb2.CreateBuildRequest(template=name), build_pb2.CreateBuildResponse).build
    client.templates._upload(build.template_id, upload, lambda: [files])
    recipe.steps.add(copy=build_pb2.CopyStep(upload=upload, destination="/task/"))
    starting = build_pb2.StartBuildRequest(build_id=build.id, recipe=recipe)
    call(starting, build_pb2.StartBuildResponse)
    client.builds.wait(build.id, on_log=bool)


def _build_task(client: Client, name: str, image: str, megabytes: int, dockerfile: bool) -> None:
    with tarfile.open(fileobj=(files := io.BytesIO()), mode="w") as archive:
        _pack(archive, ((each, os.urandom(_FILE_BYTES)) for each in _names(megabytes)))
    if not dockerfile:
        build_with_steps(client, name, build_pb2.Recipe(template=image), files.getvalue())
        return
    with tempfile.TemporaryDirectory() as folder:
        with tarfile.open(fileobj=io.BytesIO(files.getvalue())) as archive:
            archive.extractall(Path(folder, "task"))
        Path(folder, "Dockerfile").write_text(f"FROM template:{image}\nCOPY task /task\n")
        client.templates.build(name, folder, on_log=bool)


def _use(client: Client, template: str, folder: str, megabytes: int) -> bool:
    """Reads every file, so that the worker must have it. Says whether the VM was emulated."""
    with Sandbox.create(template, client=client) as box:
        if sum(len(box.files.read(f"{folder}/{x}")) for x in _names(megabytes)) != megabytes * _MB:
            raise RuntimeError(f"{template} lacks some of its files.")
        return box.info.emulated


def _stored(bucket: Bucket) -> tuple[dict[str, int], dict[str, int]]:
    """The size of each manifest and of each chunk that one names: spent uploads' apart."""
    sizes = {entry.key: entry.size for folder in (OBJECTS, CHUNKS) for entry in bucket.list(folder)}
    ids = {key.split("/")[1]: key for key in sizes if key.startswith(OBJECTS)}
    spent = spent_uploads(ids)
    kept: dict[str, int] = {}
    uploads: dict[str, int] = {}
    for object_id, key in ids.items():
        if stored := bucket.get(key):
            needed = [key, *map(chunk_key, references(object_id, stored).chunks)]
            (uploads if object_id in spent else kept).update((x, sizes.get(x, 0)) for x in needed)
    return kept, uploads


def _on_disk(root: Path) -> int:
    """As `du -x` counts."""
    device, sizes = root.stat().st_dev, {}
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not os.path.ismount(Path(folder, name))]
        for name in files:
            with suppress(FileNotFoundError):
                if (status := Path(folder, name).lstat()).st_dev == device:
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def measure(client: Client, settings: Settings, size: Size) -> list[Figure]:
    bucket, state = open_bucket(settings), settings.home.state("vmm")
    image = f"bench-{secrets.token_hex(4)}"

    def delete(name: str) -> None:
        with suppress(errors.TemplateNotFoundError):
            client.templates.delete(name)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        note("templates: preparing the builders")
        stack.callback(delete, image)
        _write_image(folder / "image.tar", 1)
        client.templates.build(image, archive=folder / "image.tar", on_log=bool)
        if size.dockerfiles:
            (folder / "Dockerfile").write_text("FROM scratch\nLABEL a=b\n")
            client.templates.build(image, folder, on_log=bool)
        delete(image)
        time.sleep(_SLACK_SECONDS)
        before, worker_before = _stored(bucket), _on_disk(state)

        note("templates: building the image")
        _write_image(folder / "image.tar", size.image_mb)
        client.templates.build(image, archive=folder / "image.tar", on_log=bool)
        emulated, most = _use(client, image, "/image", size.image_mb), 0
        for left in range(size.templates, 0, -1):
            note(f"templates: {left} left")
            stack.callback(delete, name := f"{image}-{left}")
            _build_task(client, name, image, size.added_mb, left <= size.dockerfiles)
            _use(client, name, "/task", size.added_mb)
            most = max(most, _on_disk(state) - worker_before)
        note("templates: waiting for the worker to drop idle bases")
        time.sleep(RARE_IDLE_SECONDS + _SLACK_SECONDS)
        worker = _on_disk(state) - worker_before
        known = before[0].keys() | before[1].keys()
        kept, uploads = (sum(each[key] for key in each.keys() - known) for each in _stored(bucket))

    parts = size.image_mb + size.templates * size.added_mb
    return [
        Figure(name, found / _MB, "MB", "the sum", parts, target, emulated=emulated)
        for name, found, target in [
            (f"{size.templates} templates in the store", kept, 1.2),
            ("the same with their uploads, for an hour", kept + uploads, None),
            (f"{size.templates} templates on the worker", worker, 1.2),
            ("the most between two of them", most, None),
        ]
    ]
