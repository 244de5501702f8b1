"""Rewrites objects of version 1 as version 2. These functions block.

The new manifest takes the place of the old in one write, once all that it names is stored. So an
object is whole at every moment, and what an interrupted upgrade leaves behind is only garbage.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import compress

from caisson_lib.base.errors import CaissonError
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.buckets.base import Bucket
from caisson_vmm.store.disk_set import batches
from caisson_vmm.store.gc.marks import object_ids
from caisson_vmm.store.images import id_from_plain, is_shared
from caisson_vmm.store.keys import SHARED
from caisson_vmm.store.manifests import (
    CONTENT,
    FORMAT_VERSION,
    IMAGE_PREFIX,
    PLAIN_VERSION,
    image_object,
    is_plain,
    object_key,
)
from caisson_vmm.store.objects import Objects
from caisson_vmm.store.parallel import in_parallel
from caisson_vmm.store.verify import Verifier, problem_of


def upgrade(objects: Objects, verifier: Verifier, object_id: str) -> int:
    """Gives the bytes that it added to the store."""
    with closing(objects.writer()) as writer:
        if (old := objects.manifest(object_id)).format_version != PLAIN_VERSION:
            return 0
        key, new = objects.keys.for_object(object_id), Manifest()
        new.CopyFrom(old)
        new.format_version, new.key_id = FORMAT_VERSION, key.id
        if key.owner == SHARED:  # Of the scheduler's objects, only the root scope's templates are.
            new.spec.shared_template = True
        for name in list(old.spec.images):
            image = objects.image(old, name)
            image_id = new.spec.images[name] = id_from_plain(old.spec.images[name], image)
            image_key = objects.keys.shared() if is_shared(old.spec, name) else key
            new.image_objects[name] = image_object(image_key, image_id)
            if not _has_image(objects, verifier, new, name):
                writer.add(new.image_objects[name], Manifest(files={CONTENT: image}), image_key)
        writer.add(object_id, new, key)
        writer.commit()
        return writer.added_bytes


def is_still_plain(bucket: Bucket, object_id: str) -> bool:
    """It needs no key. An object that is gone, or whose manifest cannot be read, is not."""
    try:
        return is_plain(object_id, bucket.get(object_key(object_id)))
    except (CorruptError, CaissonError, OSError) as error:
        problem_of(error)
        return False


def plain_ids(bucket: Bucket) -> Iterator[str]:
    """But for images, which go once no snapshot names them."""
    for batch in batches((i for i in object_ids(bucket) if not i.startswith(IMAGE_PREFIX)), 256):
        yield from compress(batch, in_parallel(partial(is_still_plain, bucket), batch))


def _has_image(objects: Objects, verifier: Verifier, manifest: Manifest, name: str) -> bool:
    """A damaged one must not take the place of a plain one that is whole."""
    if not objects.keep_image(manifest.image_objects[name]):
        return False
    with suppress(CorruptError):
        verifier.check_image(manifest, name)
        return True
    return False
