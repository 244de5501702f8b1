import pytest

from caisson_api.frontends.e2b.envd.connect import _explain
from caisson_api.frontends.e2b.errors import error_response
from caisson_lib.base.errors import CaissonError, Reason
from caisson_vmm.agent.channel.replies import _CLAIMABLE


@pytest.mark.parametrize("reason", [*sorted(_CLAIMABLE), Reason.RATE_LIMITED])
def test_no_error_of_a_guest_passes_for_a_rate_limit(reason):
    error, is_one = CaissonError(reason, "why"), reason == Reason.RATE_LIMITED
    assert (_explain(error)["code"] == "resource_exhausted") == is_one
    assert (error_response(error).status_code == 429) == is_one
