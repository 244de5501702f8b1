"""Mirrors and their logins."""

from pathlib import Path

import pytest

from caisson_lib.base.home import Home
from caisson_lib.settings import SettingsError, parse_settings

MIRROR = 'registry_mirrors = {"docker.io" = "mirror.test"}\n'


def parsed(text, **environment):
    return parse_settings(Home(Path("/data")), f"[vmm]\n{text}", environment).vmm


@pytest.mark.parametrize(
    "mirror", ["mirror.test", "[fd00::1]:5000", "mirror.test:5000/a/hub-cache"]
)
def test_a_mirror_is_a_host_and_maybe_a_path(mirror):
    for written in (mirror, f"https://{mirror}/"):
        settings = parsed(f'registry_mirrors = {{"docker.io" = "{written}"}}')
        assert settings.registry_mirrors == {"docker.io": mirror}


def test_each_can_be_a_table_of_its_own():
    tables = '[vmm.registry_mirrors]\n"a.test" = "m.test"\n'
    tables += '[vmm.registry_mirror_logins]\n"a.test" = "/f"'
    assert parsed(tables).registry_mirror_logins.keys() == {"a.test"}


def test_a_login_can_come_from_a_variable_and_is_not_shown():
    settings = parsed(MIRROR, CAISSON_VMM_REGISTRY_MIRROR_LOGINS='{"docker.io" = "me:hunter2"}')
    assert settings.registry_mirror_logins["docker.io"].get_secret_value() == "me:hunter2"
    assert "hunter2" not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ('registry_mirrors = {"docker.io" = "me:hunter2@mirror.test"}', "registry_mirror_logins"),
        ('registry_mirrors = {"docker.io" = "http://mirror.test"}', "HOST"),
        ('registry_mirrors = {"docker.io" = "mirror.test/../x"}', "HOST"),
        (MIRROR + 'registry_mirror_logins = {"docker.io" = "hunter2"}', "USER:PASSWORD"),
        (MIRROR + 'registry_mirror_logins = {"mirror.test" = "me:hunter2"}', "the same key"),
    ],
)
def test_a_mistake_is_explained_without_the_password(text, fix):
    with pytest.raises(SettingsError, match=fix) as raised:
        parsed(text)
    assert "hunter2" not in str(raised.value)
