import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.model.errors import AgentError
from caisson_guest.model.sizing import MIB, divide
from caisson_guest.services.processes.logs import MEMORY_LIMIT
from caisson_guest.services.processes.process import shorten
from caisson_guest.system.accounts import Accounts
from caisson_guest.system.after_restore import Drift, hosts_with
from caisson_proto.api.v1.process_pb2 import Process

SECOND = 10**9
ACCOUNTS = Accounts("\n# note\nuser:x:1000:1000::/home/user:\r\n", "sudo:x:27:other,user\r\n")


def test_an_account_is_found_by_default_name_or_uid():
    user = ACCOUNTS.find("")
    assert user == ACCOUNTS.find("user") == ACCOUNTS.find("1000")
    assert (user.groups, user.shell) == ((1000, 27), "/bin/sh")
    with pytest.raises(AgentError, match="no user '7'"):
        ACCOUNTS.find("7")


@given(st.text("ro:t0123²,\n\0-"), st.text("ro:t0123²,\n\0-"))
def test_root_is_found_whatever_the_files_hold(passwd, group):
    assert Accounts(passwd, group).find("0").uid == 0


@pytest.mark.parametrize(
    ("path", "absolute"),
    [
        ("a//b/./", "/home/user/a/b"),
        ("~", "/home/user"),
        ("~x", "/home/user/~x"),
        ("//", "/"),
        ("/link/../a", "/link/../a"),
    ],
)
def test_paths_start_at_home(path, absolute):
    assert ACCOUNTS.find("").resolve(path) == absolute


@given(st.binary(min_size=1))
def test_renaming_changes_only_the_machines_own_line(hosts):
    renamed = hosts_with(hosts_with(hosts, b"parent"), b"fork")
    assert renamed == hosts_with(hosts, b"fork")
    assert renamed.splitlines() == [*hosts.splitlines(), b"127.0.1.1\tfork"]


def test_slow_pings_do_not_turn_the_clock_back():
    drift = Drift()
    behind = [-5, -3, 0, -5, 2, -9, -7, -8]
    assert [drift.step(each * SECOND) // SECOND for each in behind] == [0, 0, 0, 0, 2, 0, 0, -7]


@given(st.lists(st.text()), st.integers(0, 300))
def test_a_shortened_command_fits(argv, limit):
    short = shorten(argv, limit)
    assert Process(argv=short).ByteSize() <= limit + 8
    assert short == argv or (short[-1].endswith("...") and short[:-1] == argv[: len(short) - 1])


@given(st.integers(32 * MIB, 2**40))
def test_commands_get_most_of_the_memory_but_never_the_agents(available):
    sizing = divide(available)
    assert available * 0.74 < sizing.command_memory_bytes < available - MEMORY_LIMIT
