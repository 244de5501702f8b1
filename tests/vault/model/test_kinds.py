"""What an admin may give for each kind, and what a token server may answer."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1.secret_pb2 import Binding
from caisson_vault.model.credentials import Credential, decode_credential
from caisson_vault.model.kinds import parse_binding, parse_stored_value
from caisson_vault.model.token_requests import read_answer
from tests.support.testbed.token_server import TokenServer

KINDS = ["aws", "oauth-client", "oauth-refresh", "github-app", "google"]
OAUTH = {"token_url": "https://login.test/token", "client_id": "me"}


def fields(kind, text):
    return decode_credential(parse_stored_value(Binding(kind=kind), text)).fields


@pytest.mark.parametrize(
    "text",
    [
        '{"Version": 1, "AccessKeyId": "ID", "SecretAccessKey": "k/+=", "SessionToken": "t"}',
        '{"Credentials": {"AccessKeyId": "ID", "SecretAccessKey": "k/+=", "SessionToken": "t"}}',
        "\ufeff[default]\r\naws_access_key_id = ID\r\n\r\naws_secret_access_key=k/+= \r\n"
        "aws_session_token = t",
        "export AWS_ACCESS_KEY_ID='ID'\nAWS_SECRET_ACCESS_KEY=\"k/+=\"\nAWS_SESSION_TOKEN=t\n",
    ],
)
def test_an_aws_key_is_read_as_aws_s_tools_write_it(text):
    wanted = {"access_key_id": "ID", "secret_access_key": "k/+=", "session_token": "t"}
    assert fields("aws", text) == wanted


def test_bare_values_and_a_key_with_crlf():
    assert fields("oauth-client", " abc= \n") == {"client_secret": "abc="}
    assert fields("oauth-refresh", "1//x") == {"refresh_token": "1//x"}
    assert len(fields("oauth-refresh", "refresh_token=a\nCLIENT_SECRET=b")) == 2
    pem, _ = TokenServer("").secret("github-app")
    assert fields("github-app", pem.replace("\n", " \r\n\r\n"))


@pytest.mark.parametrize(
    ("kind", "text", "words"),
    [
        ("aws", "hunter2", "no access_key_id"),
        ("aws", "aws_access_key_id=a\naws_access_key_id=hunter2", "twice"),
        ("aws", '{"AccessKeyId": "a", "SecretAccessKey": "hunter2\\nx"}', "one line"),
        ("aws", '{"hunter2', "not valid JSON"),
        ("oauth-client", "", "empty"),
        ("oauth-refresh", '{"client_secret": "hunter2"}', "no refresh_token"),
        ("github-app", "hunter2", "must be RSA"),
        ("google", "hunter2", "JSON key file"),
        ("google", "hunter2" * 3000, "longer"),
    ],
)
def test_a_bad_value_is_explained_and_not_repeated(kind, text, words):
    with pytest.raises(CaissonError, match=words) as caught:
        fields(kind, text)
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    ("given_", "words"),
    [
        ({"kind": "hunter2"}, "choose aws"),
        ({"options": OAUTH}, "Only a secret with a kind"),
        ({"kind": "aws", "header": "X-Key"}, "never sent"),
        ({"kind": "oauth-client"}, "token_url"),
        ({"kind": "oauth-client", "options": OAUTH | {"client_secret": "hunter2"}}, "takes only"),
        *(
            ({"kind": "oauth-client", "options": OAUTH | {"token_url": url}}, "https://")
            for url in ("http://a.test/", "https://me:hunter2@a.test/", "https://a.test:x/")
        ),
        ({"in_query": ["key=hunter2"]}, "only the name"),
        *(({"in_path": [path]}, "ending in") for path in ("/bothunter2", "{}", "/../{}", "/{}/x")),
    ],
)
def test_a_bad_binding_is_explained_and_not_repeated(given_, words):
    with pytest.raises(CaissonError, match=words) as caught:
        parse_binding(Binding(hosts=["a.test"], **given_))
    assert "hunter2" not in caught.value.message


def test_a_binding_has_one_spelling():
    options = {" Token-URL ": " HTTPS://login.test/t ", "CLIENT_ID": "me"}
    loose = Binding(hosts=["a.test"], kind=" OAuth-Client", options=options, in_query=["?key="])
    binding = parse_binding(loose)
    assert (binding.kind, binding.in_query) == ("oauth-client", ["key"])
    assert set(binding.options) == set(OAUTH) and parse_binding(binding) == binding


NAMES = st.sampled_from(
    [
        *("access_token", "token", "refresh_token", "expires_in", "expires_at", "error"),
        *("Credentials", "client_secret", "client_email", "private_key", "AccessKeyId"),
    ]
)
LEAVES = st.none() | st.floats() | st.integers() | st.text() | st.just("a-good-token")
DOCUMENTS = st.dictionaries(NAMES, LEAVES | st.sampled_from([[], {}, {"error": 1}]))


@given(st.sampled_from(KINDS), DOCUMENTS.map(json.dumps) | st.text())
def test_any_value_is_read_or_refused(kind, text):
    with suppress(CaissonError):
        assert all(fields(kind, text).values())


@given(st.sampled_from(KINDS[1:]), st.sampled_from([200, 201, 302, 400]), DOCUMENTS)
def test_any_answer_gives_a_token_that_a_header_can_carry_or_an_error(kind, status, answer):
    old = Credential({"refresh_token": "first"})
    new, error = read_answer(kind, old, status, json.dumps(answer).encode(), 1000)
    assert new.fields["refresh_token"] in ("first", answer.get("refresh_token"))
    assert bool(error) != bool(new.token) and (new.token.isascii() and new.token.isprintable())
    assert error or 1000 < new.renew_time < new.expire_time <= 1000 + 86400
