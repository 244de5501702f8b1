"""The keys that the store encrypts with, and how a worker asks for one."""

from dataclasses import dataclass, field
from typing import Protocol

# A key's id is its owner's tag and then its version. A tenant's tag is random, and never changes.
OWNER_BYTES = 8
KEY_ID_BYTES = OWNER_BYTES + 4
# The owner of built-in images, and of the templates that the root scope gives to all tenants.
SHARED = bytes(OWNER_BYTES)


@dataclass(frozen=True)
class Key:
    id: bytes
    secret: bytes = field(repr=False)

    @property
    def owner(self) -> bytes:
        return self.id[:OWNER_BYTES]


class Keys(Protocol):
    """Methods block, and are safe in any thread but the event loop's.

    They raise STORE_UNAVAILABLE if no answer can be had, or the key is refused for now.
    """

    def for_object(self, object_id: str) -> Key:
        """To write a snapshot or a volume's revision that the scheduler has asked for."""

    def for_builds(self, scope: str) -> Key:
        """To write a scope's templates, uploads and build cache."""

    def shared(self) -> Key:
        """To write what all tenants may read."""

    def by_id(self, key_id: bytes) -> Key:
        """To read. Raises CorruptError for a key that was erased, or never was."""

    def may_be_plain(self, object_id: str) -> bool:
        """Whether an earlier release wrote this object, and it has not been rewritten since."""
