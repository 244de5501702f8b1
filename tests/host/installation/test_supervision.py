import socket
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from caisson_host.installation.log_files import rotate
from caisson_host.installation.ports import candidates, reserve
from caisson_host.installation.supervisor import restart_backoff

LOOPBACK = ip_address("127.0.0.1")


def test_restarts_slow_down_but_never_stop():
    pauses = [restart_backoff(lives) for lives in (0, 1, 2, 3, 10**6)]
    assert pauses == sorted(set(pauses))
    assert pauses[0] < 0.1
    assert pauses[-1] == 5


def test_a_log_is_bounded_while_its_writer_goes_on(tmp_path):
    path = tmp_path / "api.log"
    with path.open("ab", buffering=0) as writer:
        writer.write(b"a" * 10)
        rotate(path, limit=10)
        assert path.read_bytes() == b"a" * 10
        writer.write(b"b" * 15)
        rotate(path, limit=10)
        writer.write(b"c")
    assert path.read_bytes() == b"c"
    assert (tmp_path / "api.log.1").read_bytes() == b"a" * 5 + b"b" * 15


def test_only_a_port_that_nobody_named_has_alternatives():
    assert candidates(9000, named=True, previous=7000) == [9000]
    assert candidates(8470, named=False, previous=None) == [8470, 0]
    assert candidates(8470, named=False, previous=7000) == [7000, 8470, 0]
    assert candidates(0, named=True, previous=7000) == [7000, 0]


def test_a_port_in_use_is_passed_over():
    with socket.create_server(("127.0.0.1", 0)) as other, ExitStack() as held:
        taken = other.getsockname()[1]
        assert reserve(LOOPBACK, [taken, 0], held)[0] != taken
        with pytest.raises(OSError, match="in use"):
            reserve(LOOPBACK, [taken], held)


def test_a_reserved_port_is_kept_from_other_installations_but_not_from_the_api():
    with ExitStack() as held:
        port, _ = reserve(LOOPBACK, [0], held)
        assert reserve(LOOPBACK, [port, 0], held)[0] != port
        socket.create_server(("127.0.0.1", port)).close()
    with ExitStack() as held:
        assert reserve(LOOPBACK, [port], held)[0] == port
