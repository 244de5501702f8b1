import json
import stat
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import pytest

from caisson._connection.endpoint import find_endpoint
from caisson_host.doctor.tls import certificate_finding, checked_key_pair, tls_findings
from caisson_host.installation.client_file import ClientFile
from caisson_host.installation.client_variables import client_variables
from caisson_host.installation.local_client import local_client
from caisson_host.model.certificate_names import covers_names_below, server_name
from caisson_host.trial.certificates import Authority
from caisson_lib.base.home import Home
from caisson_lib.settings import CLIENT_VARIABLES
from caisson_lib.settings.api import ApiSettings


@pytest.fixture
def api(tmp_path):
    authority = Authority(tmp_path, "authority")
    both = authority.issue(["api.example.com"])
    return ApiSettings(host="::", tls_cert=both, tls_key=both, tls_ca=authority.root)


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in CLIENT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CAISSON_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Home(tmp_path)


@pytest.mark.parametrize(
    ("names", "address", "chosen"),
    [
        ("a.test 127.0.0.1", "127.0.0.1", ""),
        ("a.test localhost", "::1", "localhost"),
        ("localhost a.test b.test", "10.0.0.1", "a.test"),
        ("*.a.test b.test", "127.0.0.1", "b.test"),
        ("*.a.test", "127.0.0.1", "api.a.test"),
        ("10.0.0.1", "127.0.0.1", "10.0.0.1"),
    ],
)
def test_the_name_to_verify(names, address, chosen):
    assert server_name(names.split(), ip_address(address)) == chosen


def test_no_wildcard_covers_the_names_below_localhost():
    assert covers_names_below(["*.a.localhost"], "a.localhost")
    assert not covers_names_below(["*.localhost"], "localhost")


def test_client_json_without_tls_is_as_it_was_first_released(home):
    stored = {"version": 1, "url": "http://127.0.0.1:1", "grpc_address": "127.0.0.1:2"}
    stored["api_key"] = "key"
    local_client(ApiSettings(), None, (1, 2), "key").write(home)
    assert json.loads((home.path / "client.json").read_text()) == stored
    assert ClientFile.read(home) == ClientFile("http://127.0.0.1:1", "127.0.0.1:2", "key")


def test_the_sdk_finds_in_client_json_what_to_verify(api, home):
    local_client(api, checked_key_pair(api), (1, 2), "key").write(home)
    found = find_endpoint()
    assert (found.url, found.named_url) == ("https://[::1]:1", "https://api.example.com:1")
    assert found.ca_cert == str(api.tls_ca)


def test_env_shares_certificates_with_every_user_and_never_a_key(api, home):
    ClientFile("https://127.0.0.1:1", "127.0.0.1:2", "key", str(api.tls_cert)).write(home)
    assert "KEY" in api.tls_cert.read_text()
    variables = client_variables(home)
    own, bundle = (Path(variables[name]) for name in ("CAISSON_CA_CERT", "SSL_CERT_FILE"))
    assert own.read_text().count("BEGIN") == 1 < bundle.read_text().count("BEGIN")
    assert own.read_text() in bundle.read_text() and "PRIVATE KEY" not in bundle.read_text()
    assert all(path.stat().st_mode & stat.S_IROTH for path in (own, bundle, own.parent))


def test_doctor_watches_the_certificates_dates(api):
    leaf, minute = checked_key_pair(api).leaf, timedelta(minutes=1)
    begins, ends = leaf.not_valid_before_utc, leaf.not_valid_after_utc
    moments = (begins - minute, begins, ends - minute, ends)
    found = [certificate_finding(leaf, each).status for each in moments]
    assert found == ["failed", "ok", "warning", "failed"]


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({}, ["ok"]),
        ({"host": "0.0.0.0"}, ["failed"]),
        ({"host": "0.0.0.0", "behind_tls_proxy": True}, ["ok"]),
        ({"ingress_url": "http://a.test"}, ["ok", "warning"]),
    ],
)
def test_doctor_names_what_would_be_in_the_clear(settings, statuses):
    assert [each.status for each in tls_findings(ApiSettings(**settings))] == statuses
