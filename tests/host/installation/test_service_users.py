import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_host.installation.service_users import share_of

TEXT = """
database_url = "postgresql://common@db/caisson"
log_level = "debug"
[api]
port = 443
[netgw]
hosts = {"a.test" = "10.0.0.1"}
[store]
url = "s3://bucket"
"""
VARIABLES = {
    "AWS_SECRET_ACCESS_KEY": "x",
    "CAISSON_API_KEY": "x",
    "CAISSON_API_GRPC_PORT": "1",
    "CAISSON_VMM_DRIVER": "qemu",
    "GITHUB_TOKEN": "x",
    "PGPASSWORD": "x",
    "https_proxy": "http://me:x@proxy",
}


@pytest.mark.parametrize(
    ("service", "tables", "variables"),
    [
        ("api", {"log_level", "api"}, {"CAISSON_API_GRPC_PORT"}),
        ("scheduler", {"log_level", "database_url"}, {"PGPASSWORD"}),
        ("vault", {"log_level", "database_url", "netgw"}, {"PGPASSWORD"}),
    ],
)
def test_each_gets_only_its_own(service, tables, variables):
    text, kept = share_of(service, TEXT, VARIABLES)
    assert tomllib.loads(text) == {name: tomllib.loads(TEXT)[name] for name in tables}
    assert kept.keys() == variables


def test_with_a_login_each_neither_gets_the_others():
    variables = {"CAISSON_VAULT_DATABASE_URL": "postgresql://own@db/caisson"}
    for service, login, other in [("vault", "own@", "common@"), ("scheduler", "common@", "own@")]:
        given = str(share_of(service, TEXT, variables))
        assert login in given
        assert other not in given


@given(st.text(), st.floats(allow_nan=False, allow_infinity=False))
def test_values_come_through_as_they_were_written(text, number):
    escaped = "".join(f"\\U{ord(each):08x}" for each in text)
    written = f'[api]\n"{escaped}" = ["{escaped}", {number!r}, true]'
    assert tomllib.loads(share_of("api", written, {})[0]) == tomllib.loads(written)


def test_a_setting_whose_whole_name_is_quoted_is_not_lost():
    text = TEXT.replace("[api]", '"vault.database_url" = "postgresql://own@db/caisson"\n[api]')
    own = tomllib.loads(share_of("vault", text, {})[0])
    assert own.keys() == {"log_level", "netgw", "vault.database_url"}
    assert "own@" not in share_of("scheduler", text, {})[0]
