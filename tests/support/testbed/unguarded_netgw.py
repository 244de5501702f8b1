"""netgw with one guard taken out: `python -P unguarded_netgw.py GUARD`."""

import sys

from caisson_lib.service.process import run_service
from caisson_netgw.main import running
from caisson_netgw.policy import request_checks

_REPLACEMENTS = {
    "check_authority": lambda *_: None,
    "may_carry": lambda *_: True,
    "must_redact": lambda *_: False,
}

if __name__ == "__main__":
    name = sys.argv[1]
    assert hasattr(request_checks, name), f"netgw has no check named {name}"
    setattr(request_checks, name, _REPLACEMENTS[name])
    run_service("netgw", running)
