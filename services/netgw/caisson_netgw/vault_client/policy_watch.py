"""Fetches a sandbox's effective policy from the vault."""

import asyncio
import logging
from collections.abc import Callable

from caisson_lib.base.errors import CaissonError
from caisson_lib.policy.rules import allowed_rules
from caisson_netgw.policy.effective import EffectivePolicy
from caisson_netgw.policy.refusal import vault_unavailable
from caisson_netgw.vault_client import VaultClient
from caisson_proto.vault.v1 import gateway_pb2 as pb
from caisson_proto.vault.v1.grant_pb2 import Grant

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class PolicyWatcher:
    """Holds one sandbox's effective policy, and calls `enforce` with each new one."""

    def __init__(
        self, vault: VaultClient, sandbox_id: str, enforce: Callable[[EffectivePolicy], None]
    ) -> None:
        self.grant = Grant()
        self.policy = EffectivePolicy(self.grant, None)
        # Called when `waiting` may have changed.
        self.on_change: Callable[[], None] = lambda: None
        self._vault = vault
        self._id = sandbox_id
        self._enforce = enforce
        self._answer: pb.GetRightsResponse | None = None
        self._vault_failed = False
        self._fetcher: asyncio.Task[None] | None = None
        self._next_fetch: asyncio.Future[bool] | None = None

    @property
    def waiting(self) -> bool:
        """Whether the policy is on its way, so that traffic had better wait than be refused."""
        return not self.policy.known and not self._vault_failed

    def bind(self, grant: Grant) -> None:
        same_inputs = _fetch_inputs(grant) == _fetch_inputs(self.grant)
        answer = self._answer if same_inputs and allowed_rules(grant.policy) else None
        policy = EffectivePolicy(grant, answer)
        self.grant, self._answer, self._vault_failed = grant, answer, False
        self._apply(policy)
        self.refresh()

    def refresh(self) -> "asyncio.Future[bool]":
        """Fetches the policy again. The future tells whether a fetch begun after now worked."""
        if not self._next_fetch:
            self._next_fetch = asyncio.get_running_loop().create_future()
        if not self._fetcher or self._fetcher.done():
            self._fetcher = self._vault.tasks.spawn(self._fetch_while_asked())
        return self._next_fetch

    async def refreshed(self) -> None:
        if not await asyncio.shield(self.refresh()):
            raise vault_unavailable()

    def close(self) -> None:
        self.on_change = lambda: None
        if self._fetcher:
            self._fetcher.cancel()

    async def _fetch_while_asked(self) -> None:
        while self._next_fetch:
            fetch, self._next_fetch = self._next_fetch, None
            worked = await self._fetch()
            fetch.set_result(worked)
            if not worked:
                await asyncio.sleep(_RETRY_SECONDS)
                self.refresh()

    async def _fetch(self) -> bool:
        grant = self.grant
        if not allowed_rules(grant.policy):
            return True
        try:
            answer = await self._vault.stub.GetRights(pb.GetRightsRequest(sandbox_id=self._id))
            if grant is self.grant and answer != self._answer:
                self._apply(EffectivePolicy(grant, answer))
                self._answer = answer
        except CaissonError as error:
            if not self._vault_failed:
                log.warning(
                    "cannot get policy", extra={"sandbox": self._id, "error": error.message}
                )
            self._vault_failed = True
            self.on_change()
            return False
        self._vault_failed = False
        return True

    def _apply(self, policy: EffectivePolicy) -> None:
        self.policy = policy
        self._enforce(policy)
        self.on_change()


def _fetch_inputs(grant: Grant) -> object:
    """All of a grant that the vault's answer depends on."""
    return grant.scope, grant.placeholders, grant.policy.header_set
