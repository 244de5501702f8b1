from ipaddress import IPv4Network

from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.policy import Host
from caisson_netgw.sandbox.fake_ip import FakeIps, fake_ip

networks = st.sampled_from([IPv4Network("11.0.0.0/8"), IPv4Network("198.18.0.0/16")])
names = st.from_regex(r"[a-z]{1,12}\.test", fullmatch=True)


@given(names, networks)
def test_a_fake_ip_is_an_ordinary_address_that_leads_back_to_its_name(name, network):
    asked, listed = FakeIps(network), FakeIps(network)
    address, is_new = asked.assign(Host(name))
    assert address in network and address.packed[3] not in (0, 255)
    assert is_new and asked.assign(Host(name)) == (address, False)
    assert listed.name_at(address) is None
    listed.list_names([name])
    assert asked.name_at(address) == listed.name_at(address) == Host(name)


def test_fake_ips_never_change_and_their_table_is_bounded():
    network = IPv4Network("11.0.0.0/8")
    assert str(fake_ip("turn.wild.test", network)) == "11.69.9.94"
    table = FakeIps(network)
    given_out = [table.assign(Host(f"{number}.test"))[0] for number in range(3000)]
    assert table.name_at(given_out[0]) is None and table.name_at(given_out[-1])
