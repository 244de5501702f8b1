"""What a proxy cannot read or do, tried from inside it."""

import json
import re
import socket
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from tests.netgw.broker import taken_over
from tests.support.memory import in_memory
from tests.support.testbed.ledger import eventually

EVERYTHING = {*taken_over.FILES_AND_PROCESSES, *taken_over.SYSCALLS, *taken_over.CALLS}


@pytest.mark.parametrize(
    ("dropped", "possible"),
    [("none", set()), ("seccomp", set(taken_over.SYSCALLS)), ("all", EVERYTHING)],
    ids=["confined", "control: no seccomp", "control: no guard"],
)
def test_what_a_proxy_that_was_taken_over_can_do(rig, guest, tmp_path, dropped, possible):
    netgw, facts = rig.netgw, tmp_path / "facts.json"
    key = ec.generate_private_key(ec.SECP256R1()).public_key()
    known = {"public_key": key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo).hex()}
    facts.write_text(json.dumps(known))
    with rig.internet.worker.entered():
        service = socket.create_server(("127.0.0.1", 0))
    with service, netgw.killed():
        netgw.start(command=[sys.executable, "-P", taken_over.__file__, dropped, facts])
        try:
            neighbour = guest("api.test", secret="api.test")
            neighbour.curl("https://api.test/")
            known |= {
                "data_file": str(rig.root),
                "new_file": str(tmp_path / "new"),
                "vault_socket": netgw.home.socket("vault").removeprefix("unix:"),
                "port": service.getsockname()[1],
                "pid": netgw.process.pid,
                "neighbour": neighbour.id,
                "neighbour_scope": neighbour.scope,
                "neighbour_pid": neighbour.proxy_pid(),
            }
            facts.write_text(json.dumps(known))
            start = netgw.log.stat().st_size
            grant = {"scope": "rogues", "policy": {"allow": [{"host": "api.test"}]}}
            netgw.CreateNetwork(sandbox_id="rogue", grant=grant)
            found = eventually(lambda: re.search(r'"worked: .*\]"', netgw.log.read_text()[start:]))
            log = netgw.log.read_text()[start:]
            assert found, log
            assert set(json.loads(json.loads(found[0]).removeprefix("worked: "))) == possible, log
        finally:
            netgw.kill()
    netgw.DeleteNetwork(sandbox_id="rogue")


def test_a_proxy_has_no_privilege_and_a_user_of_its_own(guest):
    first, second = guest("api.test"), guest("api.test")
    statuses = [Path(f"/proc/{box.proxy_pid()}/status").read_text() for box in (first, second)]
    users = [set(re.search(r"Uid:(.*)", status)[1].split()) for status in statuses]
    assert len(users[0]) == 1 and users[0].isdisjoint({"0", *users[1]})
    assert re.findall(r"Cap\w+:\s+(\w+)", statuses[0]) == ["0" * 16] * 5
    assert re.findall(r"(?:NoNewPrivs|Seccomp|Threads):\s+(\d+)", statuses[0]) == ["1", "1", "2"]
    held = [str(each.readlink()) for each in Path(f"/proc/{first.proxy_pid()}/fd").iterdir()]
    assert {each for each in held if each.startswith("/") or "io_uring" in each} == {"/dev/null"}


def test_a_proxys_memory_holds_only_its_own_tenants_secrets(rig, guest):
    first, second = (guest("api.test", secret="api.test") for _ in range(2))
    for box in (first, second):
        box.curl("https://api.test/", *box.bearer)
    variable = b"CAISSON_DATABASE_URL="
    needles = {first.value.encode(), second.value.encode(), variable}
    assert in_memory(second.proxy_pid(), needles) == {second.value.encode()}
    assert variable in in_memory(rig.netgw.process.pid, needles)


def test_the_root_process_loads_no_parser_of_traffic(rig, guest):
    box = guest("api.test")
    parsers = {"brotli", "zstandard", "hyperscan"}

    def loaded(pid):
        return {name for name in parsers if name in Path(f"/proc/{pid}/maps").read_text()}

    assert loaded(box.proxy_pid()) == parsers
    assert loaded(rig.netgw.process.pid) == set()
