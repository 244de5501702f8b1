"""Small files for tests of the store."""

import random

from caisson_vmm.model.pages import PAGE, SEGMENT
from caisson_vmm.store.delta import Delta


def noise(path, seed, size=SEGMENT + PAGE):
    path.write_bytes(random.Random(seed).randbytes(size))
    return {"f": Delta.of_file(path)}


def read_back(store, object_id, target):
    target.unlink(missing_ok=True)
    store.unpack(store.manifest(object_id).files["f"], target)
    return target.read_bytes()


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]
