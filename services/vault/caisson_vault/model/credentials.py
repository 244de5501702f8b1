"""The stored value of a secret that has a kind, and the part of it that a gateway is given."""

import json
from dataclasses import asdict, dataclass, field

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_proto.vault.v1.gateway_pb2 import AwsKey, GrantedSecret, MintedToken

AWS = "aws"
OAUTH_CLIENT = "oauth-client"
OAUTH_REFRESH = "oauth-refresh"
GITHUB_APP = "github-app"
GOOGLE = "google"

_FORMAT = 1
_EARLY_SECONDS = 300
# A guest can provoke a 401 at will, and must not be able to mint at will.
_YOUNG_SECONDS = 60


@dataclass(frozen=True)
class Credential:
    fields: dict[str, str] = field(repr=False)
    token: str = field(default="", repr=False)
    previous: str = field(default="", repr=False)
    mint_time: float = 0
    expire_time: float = 0
    # Gateways redact the last two tokens, so a third waits until the first no longer works.
    previous_expire_time: float = 0

    @property
    def renew_time(self) -> float:
        early = min(_EARLY_SECONDS, (self.expire_time - self.mint_time) / 2)
        return max(self.expire_time - early, min(self.previous_expire_time, self.expire_time))

    def is_due(self, now: float, *, rejected: bool) -> bool:
        earliest = max(self.mint_time + _YOUNG_SECONDS, self.previous_expire_time)
        return now >= self.renew_time or (rejected and now >= earliest)

    def encode(self) -> bytes:
        return json.dumps({"format": _FORMAT, **asdict(self)}).encode()


def decode_credential(stored: bytes) -> Credential:
    parts = json.loads(stored)
    if parts.pop("format") != _FORMAT:
        raise CaissonError(Reason.UNAVAILABLE, "A newer vault stored the secret. Upgrade this one.")
    return Credential(**parts)


def sealing_context(binding: bytes) -> bytes:
    """A vault from before kinds cannot open these, and so cannot send one as a plain value."""
    return binding + b"\0credential" if Binding.FromString(binding).kind else binding


def token_url(binding: Binding, credential: Credential) -> str:
    """Empty for a kind that is not OAuth's."""
    return binding.options.get("token_url") or credential.fields.get("token_uri", "")


def reveal(granted: GrantedSecret, stored: bytes) -> None:
    """Fills in what a gateway needs. Nothing that tokens are minted with is among it."""
    if not granted.binding.kind:
        granted.value = stored
        return
    credential = decode_credential(stored)
    if granted.binding.kind == AWS:
        fields = credential.fields
        key = AwsKey(
            id=fields["access_key_id"],
            secret=fields["secret_access_key"],
            session_token=fields.get("session_token", ""),
        )
        granted.aws_key.CopyFrom(key)
        return
    granted.value = credential.token.encode()
    minted = MintedToken(
        renew_time=credential.renew_time,
        expire_time=credential.expire_time,
        previous=credential.previous.encode(),
        token_url=token_url(granted.binding, credential),
    )
    granted.minted.CopyFrom(minted)
    granted.binding.ClearField("options")


def aliases_of(name: str, binding: Binding) -> list[str]:
    """So a secret named AWS fills the two variables that AWS's clients read."""
    return [f"{name}_ACCESS_KEY_ID", f"{name}_SECRET_ACCESS_KEY"] if binding.kind == AWS else []
