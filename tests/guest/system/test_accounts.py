import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.model.errors import AgentError
from caisson_guest.system.accounts import Accounts

ACCOUNTS = Accounts("\n# note\nuser:x:1000:1000::/home/user:\r\n", "sudo:x:27:other,user\r\n")


def test_an_account_is_found_by_default_name_or_uid():
    user = ACCOUNTS.find("")
    assert user == ACCOUNTS.find("user") == ACCOUNTS.find("1000")
    assert (user.groups, user.shell) == ((1000, 27), "/bin/sh")
    with pytest.raises(AgentError, match="no user '7'"):
        ACCOUNTS.find("7")


def test_a_group_after_the_name_replaces_the_accounts_own():
    assert ACCOUNTS.find("user:sudo")[1:4] == (1000, 27, (27,))
    assert ACCOUNTS.find("1000:5")[1:4] == (1000, 5, (5,))
    with pytest.raises(AgentError, match="no group 'staff'"):
        ACCOUNTS.find("user:staff")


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
