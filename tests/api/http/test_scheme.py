import pytest
from starlette.requests import Request

from caisson_api.http.scheme import client_scheme
from caisson_lib.settings.api import ApiSettings

PROXIED = {"behind_tls_proxy": True}


@pytest.mark.parametrize(
    ("settings", "host", "forwarded", "scheme"),
    [
        ({}, "a.test", "", "http"),
        ({}, "a.test", "HTTPS, http", "https"),
        ({}, "a.test", "javascript", "http"),
        ({"tls_cert": "c", "tls_key": "k"}, "a.test", "http", "https"),
        (PROXIED, "a.test", "", "https"),
        (PROXIED, "a.test:8470", "", "http"),
        (PROXIED, "127.0.0.1:9000", "", "http"),
    ],
)
def test_a_url_leads_back_as_the_client_came(settings, host, forwarded, scheme):
    headers = [(b"host", host.encode()), (b"x-forwarded-proto", forwarded.encode())]
    request = Request({"type": "http", "path": "/", "headers": headers})
    assert client_scheme(request, ApiSettings(**settings)) == scheme
