import posixpath
import re
import unicodedata
from itertools import permutations
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caisson_lib.policy import Egress, SecretBinding, parse_host
from caisson_proto.api.v1.secret_pb2 import Binding
from tests.support.policies import policy, rule

HOST = parse_host("a.test")
ONLY_PUBLIC = Egress(policy(rule("a.test", paths=["/public/"])))
ALL_BUT_ADMIN = Egress(policy("a.test", deny=[rule("a.test", paths=["/admin"])]))
BOUND_TO_PUBLIC = SecretBinding(Binding(hosts=["a.test"], paths=["/public"]))


def allows(egress, target):
    return egress.request(HOST, 443, True, "GET", target).allowed


@pytest.mark.parametrize(
    "target",
    [
        *("/public", "/public/", "/public/a.b/.hidden/c..d", "/public?next=/../admin;%zz"),
        *("/public/a%20b/100%25", "/%70ublic/caf%C3%A9", "/public/caf\xc3\xa9"),
    ],
)
def test_plain_paths_pass(target):
    assert allows(ONLY_PUBLIC, target) and allows(ALL_BUT_ADMIN, target)
    assert BOUND_TO_PUBLIC.covers(HOST, 443, "GET", target)


@pytest.mark.parametrize(
    "target",
    [
        *("/public/../admin", "/public/%2e%2E/admin", "/public/.%2e/admin", "/./admin", "//admin"),
        *("/public/..%2fadmin", "/public/..\\admin", "/public/..%5cadmin", "/public/..;/admin"),
        *("/public/%252e%252e/admin", "/public/%c0%ae%c0%ae/admin", "/public/%u002e%u002e/admin"),
        *("/public/%EF%BC%8E%EF%BC%8E/admin", "/public/..%20/admin", "/admin;x", "/admin%00"),
        *("/admin#x", "/admin%3fx", "/ADMIN", "/%61dmin/", "/admin.", "/admin%20/x", "admin", "*"),
        "https://a.test/admin",
    ],
)
def test_tricks_pass_neither_an_allow_rule_nor_a_deny_rule(target):
    assert not allows(ONLY_PUBLIC, target) and not allows(ALL_BUT_ADMIN, target)
    assert not BOUND_TO_PUBLIC.covers(HOST, 443, "GET", target)
    assert allows(Egress(policy("a.test")), target)


def test_a_prefix_ends_at_a_segment():
    assert not allows(ONLY_PUBLIC, "/public-keys") and not allows(ONLY_PUBLIC, "/Public")
    assert allows(ALL_BUT_ADMIN, "/administrators")


HABITS = [
    unquote,
    lambda path: unquote(unquote(path)),
    lambda path: path.replace("\\", "/"),
    lambda path: re.sub(r";[^/]*", "", path),
    lambda path: re.split(r"[?#\0]", path)[0],
    lambda path: unicodedata.normalize("NFKC", path),
]


def readings(target):
    """Where servers with up to three of these habits, in any order, would go."""
    for count in range(4):
        for habits in permutations(HABITS, count):
            path = target
            for habit in habits:
                path = habit(path)
            yield posixpath.normpath("/" + path.lstrip("/")) + "/"


PIECES = "/ / /admin /public a .. . %2e %2f %5c \\ ; %3b %25 2e %00 # %3f %EF%BC%8E %EF%BC%8F"


@settings(max_examples=1000)
@given(st.sampled_from(["/", "/public/"]), st.lists(st.sampled_from(PIECES.split()), max_size=5))
def test_no_server_reads_an_allowed_path_as_a_forbidden_one(start, pieces):
    target = start + "".join(pieces)
    if allows(ONLY_PUBLIC, target):
        assert all(path.startswith("/public/") for path in readings(target))
    if allows(ALL_BUT_ADMIN, target):
        assert not any(path.startswith("/admin/") for path in readings(target))


@given(st.text(st.characters(max_codepoint=255)))
def test_any_bytes_get_a_decision(tail):
    assert not allows(ALL_BUT_ADMIN, "/admin/" + tail)
    assert not allows(ONLY_PUBLIC, "/private" + tail)
