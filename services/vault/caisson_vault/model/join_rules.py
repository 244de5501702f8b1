"""Decides who becomes a worker."""

from dataclasses import dataclass, replace

from caisson_lib.base.errors import CaissonError, Reason

_NEW_TOKEN = "`caisson worker token` makes another."


@dataclass(frozen=True)
class Membership:
    name: str
    generation: int
    public_key: bytes
    token_id: str
    dismissed: bool = False


def decide_join(
    held: Membership | None, name: str, public_key: bytes, token_id: str, uses_left: int | None
) -> Membership:
    """What the name's record becomes. Any change spends a use. None is a token that has ended."""
    if uses_left is None:
        raise CaissonError(
            Reason.PERMISSION_DENIED, f"The join token has expired or was revoked. {_NEW_TOKEN}"
        )
    if held and not held.dismissed and held.public_key == public_key:
        joined = replace(held, token_id=token_id)
    else:
        joined = Membership(name, held.generation + 1 if held else 1, public_key, token_id)
    if joined != held and not uses_left:
        raise CaissonError(Reason.PERMISSION_DENIED, f"The join token is used up. {_NEW_TOKEN}")
    if held and not held.dismissed and held.public_key != public_key:
        raise CaissonError(
            Reason.ALREADY_EXISTS,
            f"Another host has joined as {name}. Set another vmm.worker_id, or, if that "
            f"host is gone, run `caisson worker rm {name}`.",
        )
    return joined


def require_member(held: Membership | None, name: str, generation: int) -> Membership:
    if held is None or held.dismissed or held.generation != generation:
        raise CaissonError(
            Reason.PERMISSION_DENIED,
            f"Worker {name} was removed from the cluster. It needs a new join token.",
        )
    return held
