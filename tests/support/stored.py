"""Small files for tests of the store."""

import hashlib
import random
from contextlib import closing

import zstandard

from caisson_proto.vmm.v1.storage_pb2 import Manifest, Segment, StoredFile
from caisson_vmm.model.pages import PAGE, SEGMENT
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.chunks import chunk_key
from caisson_vmm.store.delta import Delta
from caisson_vmm.store.local import LocalObjects
from caisson_vmm.store.manifests import CONTENT, object_key
from tests.support.keys import FixedKeys

KEY = FixedKeys().for_object("")
GRACE = 3600


def local_store(folder, keys=None, keep_free=0):
    return LocalObjects(
        folder, keys or FixedKeys(), ChunkCache(folder / "cache", 1 << 30), keep_free
    )


def put_snapshot(store, object_id, files, image, key=KEY):
    """An object that names an image's object."""
    with closing(store.writer()) as writer:
        stored = {name: writer.put_file(delta, key) for name, delta in files.items()}
        writer.add(
            object_id, manifest := Manifest(files=stored, image_objects={"kernel": image}), key
        )
        writer.commit()
    return manifest


def put_plain(bucket, object_id, content, name=CONTENT, **fields):
    """Writes version 1, of content that is whole pages."""
    segments = []
    for index, start in enumerate(range(0, len(content), SEGMENT)):
        digest = hashlib.sha256(part := content[start : start + SEGMENT]).digest()
        bucket.put(chunk_key(digest), zstandard.compress(part))
        pages = ((1 << len(part) // PAGE) - 1).to_bytes(64, "little").rstrip(b"\0")
        segments.append(Segment(index=index, pages=pages, digest=digest))
    files = {name: StoredFile(size=len(content), segments=segments)}
    body = Manifest(format_version=1, files=files, **fields).SerializeToString()
    bucket.put(object_key(object_id), hashlib.sha256(body).digest() + body)


def noise(path, seed, size=SEGMENT + PAGE):
    path.write_bytes(random.Random(seed).randbytes(size))
    return {"f": Delta.of_file(path)}


def read_back(store, object_id, target, name="f"):
    target.unlink(missing_ok=True)
    store.unpack(store.manifest(object_id).files[name], target)
    return target.read_bytes()


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
