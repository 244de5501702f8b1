from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.system.after_restore import hosts_with


@given(st.binary(min_size=1))
def test_renaming_changes_only_the_machines_own_line(hosts):
    renamed = hosts_with(hosts_with(hosts, b"parent"), b"fork")
    assert renamed == hosts_with(hosts, b"fork")
    assert renamed.splitlines() == [*hosts.splitlines(), b"127.0.1.1\tfork"]
