"""Asks the vault for a new token. The token itself comes with the effective policy."""

from caisson_lib.base.errors import CaissonError
from caisson_netgw.policy.refusal import failed, vault_unavailable
from caisson_netgw.policy.secret import Secret
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1.gateway_pb2 import RenewTokenRequest


async def renew_token(vault: VaultClient, sandbox_id: str, secret: Secret) -> None:
    request = RenewTokenRequest(
        worker_id=vault.worker_id, sandbox_id=sandbox_id, name=secret.name, rejected=secret.rejected
    )
    secret.rejected = False
    try:
        answer = await vault.stub.RenewToken(request)
    except CaissonError:
        raise vault_unavailable() from None
    if answer.error:
        raise failed(f"The vault has no token for {secret.name}. {answer.error}")
