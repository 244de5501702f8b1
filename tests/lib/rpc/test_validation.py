import re
from pathlib import Path

import pytest

from caisson_lib.base.errors import CaissonError
from caisson_lib.rpc.validation import PATTERNS, validate
from caisson_proto.api.v1.sandbox_pb2 import CreateSandboxRequest
from caisson_proto.api.v1.snapshot_pb2 import CreateSnapshotRequest

PROTOS = Path(__file__).parents[3] / "protos/caisson/api"


@pytest.mark.parametrize(
    ("message", "saying"),
    [
        (CreateSnapshotRequest(name="my snapshot"), "name: use up to 128 letters, digits"),
        (CreateSandboxRequest(env={"A=B": ""}), "env: a variable's name cannot"),
        (CreateSandboxRequest(ingress={"host_header": "a b"}), "host_header: give a host"),
    ],
)
def test_a_pattern_is_put_in_words(message, saying):
    with pytest.raises(CaissonError, match=saying):
        validate(message)


def test_every_public_pattern_has_its_words():
    text = "".join(path.read_text() for path in PROTOS.rglob("*.proto"))
    used = {each.replace("\\\\", "\\") for each in re.findall(r'pattern(?::| =) "(.*?)"', text)}
    assert used and used <= set(PATTERNS)
