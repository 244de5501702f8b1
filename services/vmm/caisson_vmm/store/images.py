"""Whose key a snapshot's images are stored under."""

import re

from caisson_proto.vmm.v1.storage_pb2 import MachineSpec
from caisson_vmm.host import layout
from caisson_vmm.store.manifests import IMAGE_PREFIX

# A built template's image is named after its object, whose id is shorter than a digest.
_BUILT_IN = re.compile(rf"{IMAGE_PREFIX}[0-9a-f]{{64}}")


def is_shared(spec: MachineSpec, name: str) -> bool:
    """A base's memory has what its template has, and nothing of any sandbox's."""
    if name not in (layout.TEMPLATE, layout.BASE_MEMORY):
        return True
    return spec.shared_template or bool(_BUILT_IN.fullmatch(spec.images[layout.TEMPLATE]))
