"""To E2B's SDKs a preempted sandbox is running."""

from unittest.mock import AsyncMock, MagicMock

import pytest

from caisson_api.frontends.e2b.control import pausing, views
from caisson_api.frontends.e2b.envd.sandbox import SandboxGoneError, SandboxHandle
from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.api.v1 import sandbox_pb2 as pb

pytestmark = pytest.mark.parametrize("preempted", [True, False])


def router(preempted):
    box = pb.Sandbox(id="box", state=pb.SANDBOX_STATE_SUSPENDED, preempted=preempted)
    return MagicMock(unary=AsyncMock(return_value=pb.GetSandboxResponse(sandbox=box)))


async def test_a_connect_without_memory_reboots_only_one_that_was_paused(preempted, monkeypatch):
    monkeypatch.setattr(views, "handle", AsyncMock(return_value={}))
    body = AsyncMock(return_value=pausing.Connect(memory=False))
    ctx = MagicMock(router=router(preempted), body=body, param=lambda _: "box", wait_seconds=1)
    status = (await pausing.connect(ctx)).status_code
    sent = [call.args[0] for call in ctx.router.unary.call_args_list]
    rebooted = any(isinstance(each, pb.ResumeSandboxRequest) and each.cold for each in sent)
    assert (status, rebooted) == ((200, False) if preempted else (201, True))


async def test_a_call_that_a_preemption_ends_does_not_say_that_it_is_gone(preempted):
    with pytest.raises(CaissonError if preempted else SandboxGoneError):
        async with SandboxHandle(router(preempted), "box", "").translating():
            raise CaissonError(Reason.WRONG_STATE, "The call was cut off.")
