from caisson_netgw.supervisor.outside import nameservers_in


def test_resolv_conf_is_read_as_people_write_it():
    text = (
        "# nameserver 192.0.2.9\r\n\r\nsearch corp\r\nnameserver\t192.0.2.1 # first\r\n"
        "  nameserver fe80::1%eth0\nnameserver bad\nnameserver\noptions ndots:5"
    )
    assert nameservers_in(text) == [("192.0.2.1", 53), ("fe80::1%eth0", 53)]
