"""netgw with one guard taken out: `python -P unguarded_netgw.py GUARD`."""

import runpy
import sys
from pathlib import Path

_REPLACEMENTS = {
    "check_authority": lambda *_: None,
    "may_carry": lambda *_: True,
    "must_redact": lambda *_: False,
}


def supervise(name):
    from caisson_lib.service.process import run_service
    from caisson_netgw.broker import fork_client
    from caisson_netgw.main import running

    fork_client.COMMAND[:] = [sys.executable, "-P", __file__, name, "--fork-server"]
    run_service("netgw", running)


def serve_forks(name):
    from caisson_netgw import fork_server
    from caisson_netgw.policy import request_checks

    if name in _REPLACEMENTS:
        assert hasattr(request_checks, name), f"netgw has no check named {name}"
        setattr(request_checks, name, _REPLACEMENTS[name])
    else:  # A file beside this one, which patches netgw.
        runpy.run_path(str(Path(__file__).with_name(f"{name}.py")))
    fork_server.main()


if __name__ == "__main__":
    (serve_forks if "--fork-server" in sys.argv else supervise)(sys.argv[1])
