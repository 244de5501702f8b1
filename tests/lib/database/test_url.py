from contextlib import suppress
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.database.url import DatabaseHost, UrlError, parse_url

printable = st.text(min_size=1).filter(str.isprintable)
PROTECTING = (
    *("sslmode=verify-ca", "sslmode=require", "sslmode=prefer", "sslmode=no-verify"),
    *("sslmode=allow", "sslrootcert=ca.pem", "sslrootcert=system", "sslcrl=x.crl"),
    "channel_binding=require",
)


def hosts(rest, **environment):
    return list(parse_url(f"postgresql://{rest}", environment).hosts)


@pytest.mark.parametrize(
    ("rest", "mode"),
    [
        ("db.internal/x", "verify-full"),
        ("10.0.0.5/x", "verify-full"),
        ("localhost.example.com/x", "verify-full"),
        ("db/x?sslmode=require", "verify-full"),
        ("db/x?sslmode=require&sslrootcert=system", "verify-full"),
        ("db/x?sslmode=require&sslrootcert=ca.pem", "verify-ca"),
        ("db/x?sslmode=verify-ca&sslrootcert=ca.pem&channel_binding=require", "verify-full"),
        ("db/x?sslmode=disable", "disable"),
        ("db/x?sslmode=no-verify", "no-verify"),
        ("LocalHost/x", "prefer"),
        ("[::1]/x", "prefer"),
        ("127.0.0.1/x?sslmode=require", "no-verify"),
        ("127.0.0.1/x?sslrootcert=ca.pem", "verify-full"),
        ("/x?host=/run/postgresql&sslmode=require", "disable"),
    ],
)
def test_another_machine_is_verified_unless_the_url_says_otherwise(rest, mode):
    assert [host.sslmode for host in hosts(rest)] == [mode]


def test_each_host_has_its_own_port_and_mode():
    assert hosts("me@a,localhost:6432,[fd00::1]:7/x") == [
        DatabaseHost("a", 5432, "verify-full"),
        DatabaseHost("localhost", 6432, "prefer"),
        DatabaseHost("fd00::1", 7, "verify-full"),
    ]
    assert [host.port for host in hosts("/x?host=a,b&port=7")] == [7, 7]
    assert hosts("a/x", PGPORT="7", PGSSLMODE="disable", PGHOST="b") == [
        DatabaseHost("a", 7, "disable")
    ]


@pytest.mark.parametrize(
    "rest",
    [
        "sa%40project.iam@/app?host=/cloudsql/Project:region:instance",
        "sa@project.iam@%2Fcloudsql%2FProject%3Aregion%3Ainstance/app",
        "/app?host=/cloudsql/Project:region:instance&user=sa@project.iam",
    ],
)
def test_cloud_sqls_socket(rest):
    url = parse_url(f"postgresql://{rest}", {})
    assert url.hosts == (DatabaseHost("/cloudsql/Project:region:instance", 5432, "disable"),)
    assert url.parameters["user"] == "sa@project.iam"


def test_neons_pooler_is_passed_by_and_only_neons():
    query = "/x?sslmode=require&options=endpoint%3Dep-a-1-pooler&connect_timeout=10"
    url = parse_url(f"postgresql://ep-a-1-pooler.c-2.us-east-2.aws.neon.tech{query}", {})
    assert url.hosts[0].name == "ep-a-1.c-2.us-east-2.aws.neon.tech"
    assert (url.server_settings, url.connect_seconds) == ({"options": "endpoint=ep-a-1"}, 10)
    assert hosts("ep-a-1-pooler.not-neon.tech/x")[0].name == "ep-a-1-pooler.not-neon.tech"


@pytest.mark.parametrize(
    "query",
    [
        "require_auth=scram-sha-256",
        "requirepeer=postgres",
        "gssencmode=require",
        "sslcertmode=require",
        "sslmode=verify",
        "sslmode=verify-ca&sslrootcert=system",
        "sslrootcert=ca.pem&sslmode=prefer",
        "channel_binding=require&sslmode=disable",
        "sslkey=key.pem",
        "hostaddr=10.0.0.1",
        "target_session_attrs=standby",
        "connect_timeout=soon",
    ],
)
def test_what_cannot_be_obeyed_is_refused_by_name(query):
    with pytest.raises(UrlError, match=query.partition("=")[0]):
        hosts(f"db/x?{query}")


def test_a_variable_is_refused_as_its_parameter_is():
    with pytest.raises(UrlError, match="PGREQUIREAUTH"):
        hosts("db/x", PGREQUIREAUTH="scram-sha-256")


@given(st.sampled_from(["db", "localhost"]), st.lists(st.sampled_from(PROTECTING), max_size=4))
def test_a_parameter_that_asks_for_verification_gets_it_or_is_refused(host, parameters):
    with suppress(UrlError):
        (found,) = hosts(f"{host}/x?{'&'.join(parameters)}")
        if any(not each.startswith("sslmode") for each in parameters):
            assert found.sslmode.startswith("verify-")


@given(printable, printable, printable)
def test_any_encoded_login_is_read_back(user, password, database):
    name, secret, path = (quote(each, safe="") for each in (user, password, database))
    url = parse_url(f"postgres://{name}:{secret}@db/{path}", {})
    assert url.parameters == {"user": user, "password": password, "dbname": database, "host": "db"}


@given(st.lists(st.sampled_from([*"@/?#:&=,[]% 1", "hunter2"]), max_size=6).map("".join))
def test_a_password_that_is_not_encoded_ends_up_nowhere_else(password):
    try:
        url = parse_url(f"postgresql://me:{password}@db/x", {})
    except UrlError as error:
        assert "hunter2" not in str(error)
    else:
        assert url.hosts == (DatabaseHost("db", 5432, "verify-full"),)
        assert "hunter2" not in repr(url) and not url.server_settings


@given(st.text())
def test_any_text_is_read_or_refused(text):
    with suppress(UrlError):
        assert all(0 < host.port < 65536 for host in hosts(text))
