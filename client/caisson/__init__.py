"""Caisson: microVM sandboxes for AI agents.

from caisson import Sandbox

with Sandbox.create() as box:
    print(box.run("python3 -c 'print(6 * 7)'").stdout)
"""

import importlib
from typing import TYPE_CHECKING

from caisson import errors as errors
from caisson.errors import CaissonError as CaissonError
from caisson.errors import CommandError as CommandError

# Each name is imported when it is first asked for, so that the command line starts quickly.
_EXPORTS = {
    "caisson._async.client": ["AsyncClient"],
    "caisson._async.processes": ["AsyncProcess"],
    "caisson._async.sandbox": ["AsyncSandbox"],
    "caisson._sync.client": ["Client"],
    "caisson._sync.processes": ["Process"],
    "caisson._sync.sandbox": ["Sandbox"],
    "caisson.records.code": ["Execution"],
    "caisson.records.logs": ["Log"],
    "caisson.records": ["Result"],
    "caisson.records.vault": ["Limit"],
    "caisson_proto.api.v1.policy_pb2": ["Policy", "Rule"],
}

if TYPE_CHECKING:
    from caisson._async.client import AsyncClient as AsyncClient
    from caisson._async.processes import AsyncProcess as AsyncProcess
    from caisson._async.sandbox import AsyncSandbox as AsyncSandbox
    from caisson._sync.client import Client as Client
    from caisson._sync.processes import Process as Process
    from caisson._sync.sandbox import Sandbox as Sandbox
    from caisson.records import Result as Result
    from caisson.records.code import Execution as Execution
    from caisson.records.logs import Log as Log
    from caisson.records.vault import Limit as Limit
    from caisson_proto.api.v1.policy_pb2 import Policy as Policy
    from caisson_proto.api.v1.policy_pb2 import Rule as Rule
else:
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = ["CaissonError", "CommandError", "errors", *_MODULES]

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'caisson' has no attribute {name!r}")
        return getattr(importlib.import_module(_MODULES[name]), name)

    def __dir__():
        return __all__
