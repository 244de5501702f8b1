"""The store's keys, for tests that run no scheduler."""

import hashlib
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import grpc

from caisson_lib.base.errors import TRAILER, CaissonError, Reason
from caisson_lib.model.key_ids import SHARED_TENANT, key_id, split_key_id
from caisson_lib.model.scopes import tenant_of
from caisson_proto.scheduler.v1 import fleet_pb2
from caisson_proto.vault.v1.data_key_pb2 import GetDataKeyRequest
from caisson_proto.vault.v1.data_key_pb2_grpc import DataKeyServiceStub
from caisson_vmm.model.errors import CorruptError
from caisson_vmm.store.cache import ChunkCache
from caisson_vmm.store.keys import KEY_ID_BYTES, OWNER_BYTES, SHARED, Key
from caisson_vmm.store.local import LocalObjects

# Beyond any that a real vault makes, so that the two never give one id different secrets.
STAND_IN_VERSION = 1 << 20


def owner_of(tenant):
    return hashlib.sha256(tenant.encode()).digest()[:OWNER_BYTES]


class FixedKeys:
    """Implements `Keys`. Every instance, in every process, has the same secret for an id.

    A test may set `tenant`, `plain`, `version` (to rotate) and `down`, and add owners to `erased`.
    """

    def __init__(self, tenant="a", plain=True, version=1):
        self.tenant, self.plain, self.version = tenant, plain, version
        self.down = False
        self.erased = set()
        # By the method's name.
        self.calls = Counter()

    def for_object(self, object_id):
        return self._key("for_object", key_id(owner_of(self.tenant), self.version))

    def for_builds(self, scope):
        owner = owner_of(tenant_of(scope)) if scope else SHARED
        return self._key("for_builds", key_id(owner, self.version))

    def shared(self):
        return self._key("shared", key_id(SHARED, self.version))

    def by_id(self, wanted):
        key = self._key("by_id", wanted)
        if len(wanted) != KEY_ID_BYTES or key.owner in self.erased:
            raise CorruptError("its key was erased")
        return key

    def may_be_plain(self, object_id):
        self._count("may_be_plain")
        return self.plain

    def _count(self, method):
        self.calls[method] += 1
        if self.down:
            raise CaissonError(Reason.STORE_UNAVAILABLE, "The store's key cannot be had.")

    def _key(self, method, wanted):
        self._count(method)
        return Key(wanted, hashlib.sha256(b"a test's key" + wanted).digest())


def key_from_vault(home, wanted):
    """A version of the shared key, or of the root scope's."""
    tenant = SHARED_TENANT if wanted.startswith(SHARED) else ""
    request = GetDataKeyRequest(tenant=tenant, key_id=wanted)
    try:
        with grpc.insecure_channel(home.socket("vault")) as channel:
            return Key(wanted, DataKeyServiceStub(channel).GetDataKey(request).secret)
    except grpc.RpcError as error:
        raise CorruptError(error.details()) from None


class VaultKeys:
    """Enough of `Keys` to read what an installation has stored for its root scope."""

    def __init__(self, home):
        self.by_id = partial(key_from_vault, home)


def put_images(store, images, key):
    """Stores files, by their images' ids, in a local store's folder."""
    with tempfile.TemporaryDirectory() as cache:
        objects = LocalObjects(store, FixedKeys(), ChunkCache(Path(cache), 0))
        objects.keys.by_id = {key.id: key}.get
        for image_id, path in images.items():
            objects.put_image(image_id, path, key)


@contextmanager
def stand_in_key_service(home):
    """Serves the `FixedKeys` that it gives on the scheduler's socket, to any worker.

    It asks the vault for those of the shared key and the root scope that the real scheduler made.
    """
    keys = FixedKeys(version=STAND_IN_VERSION)
    # The vault knows none of these, and a build cache is named under its owner's first version.
    builders = set()

    def get_key(request):
        purpose = request.WhichOneof("purpose")
        if purpose == "key_id":
            owner, version = split_key_id(request.key_id)
            is_real = version < STAND_IN_VERSION and owner not in builders - {SHARED}
            key = key_from_vault(home, request.key_id) if is_real else keys.by_id(request.key_id)
        elif purpose == "object_id":
            key = keys.for_object(request.object_id)
        elif request.shared:
            key = keys.shared()
        else:
            key = keys.for_builds(request.build_scope)
            builders.add(key.owner)
        return fleet_pb2.GetStoreKeyResponse(key_id=key.id, secret=key.secret)

    def may_be_plain(request):
        return fleet_pb2.MayBePlainResponse(plain=keys.may_be_plain(request.object_id))

    handlers = {
        "GetStoreKey": _handler(get_key, fleet_pb2.GetStoreKeyRequest),
        "MayBePlain": _handler(may_be_plain, fleet_pb2.MayBePlainRequest),
    }
    service = fleet_pb2.DESCRIPTOR.services_by_name["FleetService"].full_name
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler(service, handlers)]
    )
    server.add_insecure_port(home.socket("scheduler"))
    server.start()
    try:
        yield keys
    finally:
        server.stop(0).wait()


def _handler(answer, request_type):
    def handle(request, context):
        try:
            return answer(request)
        except CorruptError as error:
            refusal = CaissonError(Reason.NOT_FOUND, str(error))
        except CaissonError as error:
            refusal = error
        context.set_trailing_metadata([(TRAILER, refusal.to_proto().SerializeToString())])
        return context.abort(refusal.code, refusal.message)

    return grpc.unary_unary_rpc_method_handler(
        handle, request_type.FromString, lambda response: response.SerializeToString()
    )
