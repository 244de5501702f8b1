"""Whose key a snapshot's images are stored under, and the ids of those from version 1."""

import hashlib
import re

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec, StoredFile
from caisson_vmm.host import layout
from caisson_vmm.store.manifests import IMAGE_PREFIX

# A built template's image is named after its object, whose id is shorter than a digest.
_BUILT_IN = re.compile(rf"{IMAGE_PREFIX}[0-9a-f]{{64}}(-[0-9a-f]{{64}})?")


def id_from_plain(image_id: str, image: StoredFile) -> str:
    """Anyone can forge version 1, so such an image shares its id only with the same content.

    Its chunks are named by their SHA-256, and so the list of them stands for that content.
    """
    return f"{image_id}-{hashlib.sha256(image.SerializeToString(deterministic=True)).hexdigest()}"


def is_shared(spec: MachineSpec, name: str) -> bool:
    """A base's memory has what its template has, and nothing of any sandbox's."""
    if name not in (layout.TEMPLATE, layout.BASE_MEMORY):
        return True
    return spec.shared_template or bool(_BUILT_IN.fullmatch(spec.images[layout.TEMPLATE]))
