"""A repository's content, from its mirror or else from its registry, with retries."""

import asyncio
import hashlib
import io
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import IO, TypeVar

from caisson_lib.base.errors import CaissonError
from caisson_vmm.builds.oci.image_spec import Descriptor, has_digest
from caisson_vmm.builds.oci.reference import Reference
from caisson_vmm.builds.oci.remote_endpoint import RemoteEndpoint
from caisson_vmm.builds.oci.retries import PullError, next_pause
from caisson_vmm.builds.oci.transfer import Transfer
from caisson_vmm.builds.scratch import Scratch
from caisson_vmm.model.errors import BuildError

T = TypeVar("T")


class Repository:
    def __init__(
        self, name: str, endpoints: Sequence[RemoteEndpoint], say: Callable[[str], None]
    ) -> None:
        self._name = name
        self._endpoints = list(endpoints)
        self._say = say

    async def resolve(self, reference: Reference) -> tuple[str, bytes | None]:
        """The digest, and the document too if HEAD would not give that."""
        path = f"manifests/{reference.version}"

        async def attempt(endpoint: RemoteEndpoint) -> tuple[str, bytes | None]:
            try:
                async with endpoint.request("HEAD", path, str(reference)) as reply:
                    await reply.document()  # Or the connection would not be used again.
                if reference.pinned or reply.head.digest:
                    return reference.version if reference.pinned else reply.head.digest, None
            except PullError as error:
                if error.status not in (405, 501):
                    raise
            document = await _manifest(endpoint, reference.version, str(reference))
            digest = f"sha256:{hashlib.sha256(document).hexdigest()}"
            return reference.version if reference.pinned else digest, document

        return await self._ask(attempt)

    async def offers(self, path: str) -> bool:
        """Whether this build may pull `manifests/DIGEST` or `blobs/DIGEST` from here."""

        async def attempt(endpoint: RemoteEndpoint) -> None:
            async with endpoint.request("HEAD", path, self._name) as reply:
                await reply.document()

        try:
            await self._ask(attempt)
        except CaissonError:
            return False
        return True

    async def manifest(self, digest: str) -> bytes:
        return await self._ask(lambda each: _manifest(each, digest, f"{self._name}@{digest}"))

    async def download(self, descriptor: Descriptor, file: IO[bytes], scratch: Scratch) -> None:
        transfer = Transfer(descriptor, file, scratch)
        try:
            await self._ask(transfer.attempt, lambda: transfer.progress, f"{descriptor.title}: ")
        except CaissonError as error:
            message = f"{descriptor.title} of {self._name} cannot be pulled. {error.message}"
            raise CaissonError(error.reason, message) from None

    async def _ask(
        self,
        attempt: Callable[[RemoteEndpoint], Awaitable[T]],
        progress: Callable[[], int] = lambda: 0,
        label: str = "",
    ) -> T:
        """As in containerd, any failure of a mirror leads on to the registry without a pause.

        An endpoint is asked again for as long as its failures may pass.
        """
        errors: dict[RemoteEndpoint, CaissonError] = {}
        left, pauses = list(self._endpoints), 0
        while True:
            for endpoint in left:
                before = progress()
                try:
                    result = await attempt(endpoint)
                except CaissonError as error:
                    errors[endpoint] = error
                else:
                    # So a mirror that is down costs its timeout once, and not for each layer.
                    self._endpoints.sort(key=lambda each: each is not endpoint)
                    return result
                if progress() > before and _transient(errors[endpoint]):
                    pauses = 0
                    break
                if endpoint is not left[-1]:
                    self._say(f"{label}{errors[endpoint].message} Asking {left[-1].host}.")
            last = errors[endpoint]
            left = [each for each in left if each not in errors or _transient(errors[each])]
            waits = [passing.wait for each in left if (passing := _transient(errors.get(each)))]
            pause = next_pause(pauses, max(waits), random.random()) if waits else None
            if pause is None:
                raise _gave_up(list(errors.values()), bool(waits))
            self._say(f"{label}{last.message} Trying again in {pause:.1f} s.")
            await asyncio.sleep(pause)
            pauses += 1


async def _manifest(endpoint: RemoteEndpoint, version: str, what: str) -> bytes:
    async with endpoint.request("GET", f"manifests/{version}", what) as reply:
        document = await reply.document()
    if ":" in version and not has_digest(io.BytesIO(document), version):
        raise PullError(f"What {endpoint.host} sent for {what} does not match its digest.")
    return document


def _transient(error: CaissonError | None) -> PullError | None:
    return error if isinstance(error, PullError) and error.transient else None


def _gave_up(errors: Sequence[CaissonError], retried: bool) -> CaissonError:
    if len(errors) == 1 and not retried:
        return errors[0]
    causes = " ".join(error.message for error in errors)
    return BuildError(causes + (" Retries did not help. Build again later." if retried else ""))
