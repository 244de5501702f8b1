"""Docker's config.json, and credential helpers that are real programs."""

import base64
import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from caisson._inputs import docker_logins as module
from caisson._inputs.docker_logins import docker_logins
from caisson._inputs.registry_names import image_registries, named_among

HUB = "https://index.docker.io/v1/"
ECR = "123.dkr.ecr.eu-west-1.amazonaws.com"


def auth(pair):
    return {"auth": base64.b64encode(pair.encode()).decode()}


def found(*texts):
    return {each.registry: (each.username, each.password) for each in docker_logins(texts)}


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.delenv("DOCKER_AUTH_CONFIG", raising=False)
    return lambda **fields: (tmp_path / "config.json").write_text(json.dumps(fields))


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(name, script=None):
        """By default, its user is its name and its secret is what it was asked for."""
        answer = f"""[ "$*" = get ] && printf '{{"Username":"{name}","Secret":"%s"}}' "$(cat)" """
        path = tmp_path / f"docker-credential-{name}"
        path.write_text(f"#!/bin/sh\n{script or answer}\n")
        path.chmod(0o700)

    return install


def test_only_logins_that_are_named_are_given(config):
    hosts = (HUB, "ghcr.io", "quay.io", "team.test", "team.test:5000")
    config(auths={host: auth("me:a:b") for host in hosts})
    dockerfile = "FROM team.test:5000/app AS one\nFROM one\nCOPY --from=ghcr.io/a/b / /\n"
    assert found(dockerfile) == dict.fromkeys(["ghcr.io", "team.test:5000"], ("me", "a:b"))
    assert found("python:3.13").keys() == {"docker.io"}
    assert found("FROM notquay.io/a\nFROM quay.io.evil.test/a") == {}


def test_the_forms_of_an_entry(config):
    config(
        Auths={
            "https://url.test:5000/v2/": auth("me:url"),
            "https://both.test": auth("me:url"),
            "both.test": auth("me:exact"),
            "plain.test": {"Username": "me", "password": "plain"},
            "token.test": {**auth("0000:"), "identitytoken": "refresh"},
            "empty.test": {},
        }
    )
    hosts = ("url.test:5000", "both.test", "plain.test", "token.test", "empty.test")
    assert found(*(f"{host}/app" for host in hosts)) == {
        "url.test:5000": ("me", "url"),
        "both.test": ("me", "exact"),
        "plain.test": ("me", "plain"),
        "token.test": ("<token>", "refresh"),
    }


def test_the_default_place_is_in_the_home_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("DOCKER_CONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert found("app") == {} and not caplog.text
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(json.dumps({"auths": {HUB: auth("me:x")}}))
    assert found("app") == {"docker.io": ("me", "x")}


def test_the_variable_then_a_helper_then_the_store_then_the_file(config, helper, monkeypatch):
    helper("own"), helper("store")
    hosts = ("variable.test", "helper.test", "store.test", "file.test")
    config(
        auths={host: auth("file:x") for host in hosts},
        credHelpers={"variable.test": "own", "helper.test": "own", "file.test": ""},
        credsStore="store",
    )
    override = {"auths": {"variable.test": auth("variable:x")}}
    monkeypatch.setenv("DOCKER_AUTH_CONFIG", json.dumps(override))
    assert found("app", "unlisted.test/app", *(f"{host}/app" for host in hosts)) == {
        "variable.test": ("variable", "x"),
        "helper.test": ("own", "helper.test"),
        "store.test": ("store", "store.test"),
        "unlisted.test": ("store", "unlisted.test"),
        "docker.io": ("store", HUB),
        "file.test": ("file", "x"),
    }


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        (None, "docker-credential-broken cannot be run"),
        ("echo the session has expired; exit 1", "status 1: the session has expired"),
        ("""echo '{"Secret": "hunter2"}'; exit 3""", "status 3"),
        ("echo hunter2", "did not answer in JSON"),
        ("""printf '{"Username": "me", "Secret": "%020000d"}' 0""", "too long"),
        ("echo credentials not found in native keychain; exit 1", ""),
    ],
)
def test_a_broken_helper_is_a_warning_and_only_when_needed(config, helper, caplog, script, warning):
    if script:
        helper("broken", script)
    config(auths={HUB: auth("me:x")}, credHelpers={"ghcr.io": "broken"})
    assert found("app").keys() == {"docker.io"} and not caplog.text
    assert found("app", "ghcr.io/app").keys() == {"docker.io"}
    assert warning in caplog.text and ("ghcr.io" in caplog.text) == bool(warning)
    assert "hunter2" not in caplog.text


def test_a_helper_that_hangs_is_given_up(config, helper, caplog, monkeypatch):
    monkeypatch.setattr(module, "HELPER_SECONDS", 0.1)
    helper("stuck", "exec sleep 600")
    config(credsStore="stuck")
    assert found("app") == {} and "gave no answer" in caplog.text


def test_a_damaged_file_or_entry_is_a_warning(config, tmp_path, caplog):
    config(auths={HUB: {"auth": "hunter2"}})
    assert found("app") == {} and "docker login" in caplog.text
    (tmp_path / "config.json").write_text('{"auths": hunter2')
    assert found("app") == {} and "not valid JSON" in caplog.text
    assert "hunter2" not in caplog.text


KEYS = st.sampled_from(["auths", "auth", "identitytoken", "username", "password", HUB])
JSON = st.recursive(
    st.none() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(JSON, st.text())
def test_no_file_or_text_stops_a_build(config, entry, text):
    config(auths={HUB: entry})
    assert found("app", text).keys() <= {"docker.io"}


@pytest.mark.parametrize(
    ("text", "registries"),
    [
        ("team/app", {"docker.io"}),
        ("registry-1.docker.io/team/app", {"docker.io"}),
        ("BASE=localhost/app", {"localhost"}),
        ("\ufefffrom --platform=$P \\\n  GHCR.io/a as b\r\nFROM b\nCOPY --from=0 / /", {"ghcr.io"}),
        ("FROM scratch\nRUN --mount=from=busybox,dst=/b true", {"docker.io"}),
        ("FROM python AS python", {"docker.io"}),
        ("FROM template:base\nARG A=1.2\nRUN curl https://ghcr.io/x", set()),
        ("ARG BASE=ghcr.io/a\nFROM ${BASE}", {"ghcr.io", "docker.io"}),
        ("# syntax=docker/dockerfile:1\nFROM ghcr.io/a:$TAG", {"ghcr.io", "docker.io"}),
    ],
)
def test_where_an_image_may_be_named(text, registries):
    assert image_registries([text]) == registries


def test_a_registry_may_be_named_through_variables():
    known = [ECR, ECR.replace("123", "456"), "ghcr.io"]
    dockerfile = "ARG REGION=eu-west-1\nFROM $ACCOUNT.dkr.ecr.${REGION}.amazonaws.com/app"
    assert named_among(known, [dockerfile, "123"]) == {ECR}
    assert named_among(known, ["FROM ${REGISTRY:-ghcr.io}/app"]) == {"ghcr.io"}
