from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.home import Home
from caisson_lib.settings import SettingsError, known_keys, load_settings, parse_settings

HOME = Home(Path("/nowhere"))
ROOT = Path(__file__).parents[3]


def test_a_variable_overrides_the_file_which_overrides_the_default():
    text = "[api]\nport = 1\ngrpc_port = 2"
    api = parse_settings(HOME, text, {"CAISSON_API_PORT": "3", "PORT": "4"}).api
    assert (str(api.host), api.port, api.grpc_port) == ("127.0.0.1", 3, 2)


def test_a_list_in_a_variable_is_toml():
    settings = parse_settings(HOME, "", {"CAISSON_NETGW_ALLOW_PRIVATE": '["10.0.0.0/8"]'})
    assert list(map(str, settings.netgw.allow_private)) == ["10.0.0.0/8"]


@pytest.mark.parametrize(
    ("text", "variables", "words"),
    [
        ("[api]\nprot = 1", {}, "Did you mean api.port?"),
        ("port = 1", {}, "Did you mean api.port?"),
        ("home = '/tmp'", {}, "Unknown setting"),
        ("", {"CAISSON_API_PROT": "1"}, "Did you mean CAISSON_API_PORT?"),
        ("", {"CAISSON_APIKEY": "1"}, "Did you mean CAISSON_API_KEY?"),
        ("[api]\nport = 70000", {}, "api.port: "),
        ("[API]\nPORT = 1", {}, "Did you mean api.port?"),
        ("[api]\nlog_level = 'info'", {}, "move log_level above the first [table]"),
        ("[api]\nport = true", {}, "api.port: write a number"),
        ("[vmm]\nboot_timeout_seconds = inf", {}, "finite"),
        ("", {"CAISSON_NETGW_RESOLVERS": "10.0.0.2"}, "netgw.resolvers: write a list"),
        ("database_url = 'db.internal:5432'", {}, "postgresql://"),
        ("[api\n", {}, "line 1"),
        ("", {"CAISSON_NETGW_ALLOW_PRIVATE": "[oops"}, "not a valid TOML list"),
    ],
)
def test_a_mistake_is_named(text, variables, words):
    with pytest.raises(SettingsError) as refusal:
        parse_settings(HOME, text, variables)
    assert words in str(refusal.value)


def test_the_database_password_is_never_shown():
    assert "hunter2" not in repr(parse_settings(HOME, 'database_url = "postgres://hunter2"', {}))
    for value in ('["hunter2"]', '"hunter2"'):
        with pytest.raises(SettingsError) as refusal:
            parse_settings(HOME, f"database_url = {value}", {})
        assert "hunter2" not in str(refusal.value)


def test_values_as_people_type_them_are_the_same_values():
    clean = "log_level = 'debug'\napi.host = '127.0.0.1'\napi.port = 9\nvmm.driver = 'qemu'"
    typed = "log_level = 'DEBUG '\napi.host = 'localhost'\napi.port = ' 9'\nvmm.cache_dir = ''"
    variables = {"CAISSON_VMM_DRIVER": "QEMU\r", "CAISSON_API_PORT": ""}
    assert parse_settings(HOME, typed, variables) == parse_settings(HOME, clean, {})


@pytest.mark.parametrize(
    ("typed", "meant"), [("images", "/nowhere/images"), ("~/a", "/me/a"), (" /a b ", "/a b")]
)
def test_a_path_starts_at_the_data_directory(typed, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/me")
    assert parse_settings(HOME, f"vmm.cache_dir = '{typed}'", {}).image_cache == Path(meant)


def test_a_file_saved_on_windows_reads_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("CAISSON_HOME", str(tmp_path))
    (tmp_path / "caisson.toml").write_bytes(b"\xef\xbb\xbf\r\n[api]\r\nport = 9\r\n")
    assert load_settings().api.port == 9


def test_a_named_file_must_exist(tmp_path, monkeypatch):
    monkeypatch.setenv("CAISSON_CONFIG", str(tmp_path / "absent.toml"))
    with pytest.raises(SettingsError, match=r"absent\.toml"):
        load_settings()


@given(st.sampled_from(known_keys()), st.text(max_size=20))
def test_any_value_is_accepted_or_refused_by_name(key, text):
    variable = f"CAISSON_{key.replace('.', '_').upper()}"
    try:
        assert parse_settings(HOME, "", {variable: text}).home == HOME
    except SettingsError as error:
        assert key in str(error) or variable in str(error)


def test_every_setting_is_in_the_manual():
    manual = (ROOT / "docs/operating/settings.md").read_text()
    assert [key for key in known_keys() if f"`{key}`" not in manual] == []
