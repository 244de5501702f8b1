import pytest

from caisson_lib.base.home import Home
from caisson_lib.settings import SettingsError, parse_settings


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ('resolvers = ["dns.example.com"]', "10.0.0.2:5353"),
        ('upstream_proxy = "socks5://me:hunter2@proxy"', "http://HOST:PORT"),
        ('stand_in_range = "127.0.0.0/8"', "outside"),
        ('allow_private = ["intranet"]', "allow_private"),
    ],
)
def test_a_bad_setting_says_how_to_write_it(tmp_path, line, advice):
    with pytest.raises(SettingsError, match=advice) as caught:
        parse_settings(Home(tmp_path), f"[netgw]\n{line}", {})
    assert "hunter2" not in str(caught.value)
