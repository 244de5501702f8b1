"""`caisson ls`, against the least that a Python program needs to ask the same question."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import median

from caisson import Client
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import timed

_BASELINE = "Python and one request"
# What the installed `caisson` script does.
_LS = "import sys; from caisson.cli import main; sys.argv[1:] = ['ls']; main()"
_ONE_REQUEST = """
import http.client, os, ssl, urllib.parse
scheme, _, rest = os.environ["CAISSON_URL"].partition("://")
host, slash, prefix = rest.partition("/")
server = http.client.HTTPConnection(host)
if scheme == "https":
    context = ssl.create_default_context(cafile=os.environ["CAISSON_CA_CERT"] or None)
    name = os.environ["CAISSON_TLS_SERVER_NAME"] or server.host
    server.port = urllib.parse.urlsplit(os.environ["CAISSON_URL"]).port or 443
    server.connect()
    server.sock = context.wrap_socket(server.sock, server_hostname=name)
headers = {"Authorization": "Bearer " + os.environ["CAISSON_API_KEY"]}
server.request("GET", slash + prefix + "/v1/sandboxes", headers=headers)
response = server.getresponse()
response.read()
assert response.status == 200, response.status
"""


def measure(client: Client, samples: int) -> list[Figure]:
    note(f"startup: {samples} samples")
    endpoint = client._transport.endpoint
    with tempfile.TemporaryDirectory() as bytecode:
        # Both sides start from compiled modules, as after an install, whatever this shell says.
        env = os.environ | {
            "CAISSON_URL": endpoint.url,
            "CAISSON_API_KEY": endpoint.api_key,
            "CAISSON_CA_CERT": endpoint.ca_cert,
            "CAISSON_TLS_SERVER_NAME": endpoint.server_name,
            "PYTHONPYCACHEPREFIX": bytecode,
            "PYTHONDONTWRITEBYTECODE": "",
        }
        _, *rounds = (
            [_cost(program, env) for program in (_LS, _ONE_REQUEST, "")] for _ in range(samples + 1)
        )
    (ls, ls_cpu), (request, request_cpu), (empty, _) = map(_medians, zip(*rounds, strict=True))
    return [
        Figure("caisson ls, p50", ls, "ms", _BASELINE, request, at_most=3),
        Figure("caisson ls, CPU time, p50", ls_cpu, "ms", _BASELINE, request_cpu, at_most=3),
        Figure("an empty Python start, p50", empty, "ms"),
    ]


def _medians(costs: Sequence[tuple[float, float]]) -> tuple[float, float]:
    return median(wall for wall, _ in costs), median(cpu for _, cpu in costs)


def _cost(program: str, env: Mapping[str, str]) -> tuple[float, float]:
    """Milliseconds on the clock, and of the processor."""
    argv = [sys.executable, "-P", "-c", program]
    before = _childrens_cpu_ms()
    wall, result = timed(partial(subprocess.run, argv, env=env, capture_output=True, text=True))
    if result.returncode:
        raise RuntimeError(f"Listing the sandboxes failed: {result.stderr.strip()}")
    return wall, _childrens_cpu_ms() - before


def _childrens_cpu_ms() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1000
