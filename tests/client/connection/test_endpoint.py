import json

import httpx
import pytest

from caisson import Client, Sandbox, errors
from caisson._connection.endpoint import Endpoint, find_endpoint

LOCAL = "http://127.0.0.1:1"


@pytest.fixture
def client_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CAISSON_HOME", str(tmp_path))
    monkeypatch.delenv("CAISSON_URL", raising=False)
    monkeypatch.delenv("CAISSON_API_KEY", raising=False)
    path = tmp_path / "client.json"
    path.write_text(json.dumps({"version": 1, "url": LOCAL, "api_key": "root-key"}))
    return path


def test_arguments_come_first_then_the_environment_then_the_file(client_file, monkeypatch):
    assert find_endpoint() == Endpoint(LOCAL, "root-key")
    monkeypatch.setenv("CAISSON_API_KEY", " own-key\r\n")
    assert find_endpoint() == Endpoint(LOCAL, "own-key")
    monkeypatch.setenv("CAISSON_URL", "HTTPS://caisson.example/ ")
    assert find_endpoint() == Endpoint("https://caisson.example", "own-key")
    assert find_endpoint(LOCAL, "given") == Endpoint(LOCAL, "given")
    assert "own-key" not in repr(find_endpoint()) + repr(Client())


def test_the_files_key_goes_to_no_other_url(client_file, monkeypatch):
    with pytest.raises(errors.UnauthenticatedError):
        find_endpoint("http://127.0.0.1:2")
    monkeypatch.setenv("CAISSON_URL", "http://127.0.0.1:2")
    with pytest.raises(errors.UnauthenticatedError, match="CAISSON_API_KEY"):
        find_endpoint()


def test_a_proxy_never_sees_a_call_to_loopback(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    Sandbox.connect("box1", client=Client())
    assert server.received[0].target == "/v1/sandboxes/box1"
    Sandbox.connect("box1", client=Client("http://caisson.test", allow_http=True))
    assert server.received[1].target == "http://caisson.test/v1/sandboxes/box1"


def test_a_key_leaves_this_machine_in_the_clear_only_if_that_is_asked_for(monkeypatch):
    for host in ("localhost", "127.0.0.2", "[::1]", "0.0.0.0"):
        assert find_endpoint(f"http://{host}:1", "key").is_local
    for host in ("caisson.test", "localhost.test", "198.51.100.7"):
        monkeypatch.setenv("CAISSON_ALLOW_HTTP", "0")
        with pytest.raises(errors.InvalidArgumentError, match="CAISSON_ALLOW_HTTP"):
            find_endpoint(f"HTTP://{host}", "key")
        monkeypatch.setenv("CAISSON_ALLOW_HTTP", " True")
        assert not find_endpoint(f"http://{host}", "key").is_local


def test_the_server_name_belongs_to_the_variables_url(monkeypatch):
    monkeypatch.setenv("CAISSON_URL", "https://127.0.0.1:1/prefix")
    monkeypatch.setenv("CAISSON_TLS_SERVER_NAME", "API.test ")
    assert find_endpoint(api_key="key").named_url == "https://api.test:1/prefix"
    assert find_endpoint("https://other.test", "key").server_name == ""


def test_an_authority_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "empty").touch()
    for name in ("empty", "absent"):
        client = Client("https://127.0.0.1:1", "key", ca_cert=tmp_path / name)
        with pytest.raises(errors.InvalidArgumentError, match=f"{name} .CAISSON_CA_CERT"):
            Sandbox.connect("box1", client=client)


@pytest.mark.parametrize(
    "url", ["localhost:8470", "ftp://a", "http://a:x", "http://u:p@a", "http://"]
)
def test_a_bad_url_is_named(url):
    with pytest.raises(errors.InvalidArgumentError, match="CAISSON_URL"):
        find_endpoint(url, "key")


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1}', '{"version": 2}'])
def test_a_damaged_file_is_named(client_file, text):
    client_file.write_text(text)
    with pytest.raises(errors.InvalidArgumentError, match=r"client\.json"):
        find_endpoint()


def test_no_installation_says_how_to_start_one(client_file):
    client_file.unlink()
    with pytest.raises(errors.UnavailableError, match="caisson up"):
        find_endpoint()


def test_a_connection_that_timed_out_says_so():
    endpoint = Endpoint(LOCAL, "key")
    assert f"{LOCAL} (timed out)" in endpoint.unreachable(httpx.ConnectTimeout(""))
    assert f"{LOCAL} (refused)" in endpoint.unreachable(httpx.ConnectError("refused"))
