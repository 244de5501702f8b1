from datetime import datetime

import pytest

from caisson_lib.policy import Egress, Handling, Host, PolicyError, check_ceiling, normalise_policy
from caisson_lib.policy.explain import explain
from caisson_lib.policy.registry_routes import Resource, registry_request
from tests.support.policies import policy

NOW = datetime.fromisoformat("2026-06-15T12:00Z").timestamp()


@pytest.mark.parametrize(
    ("written", "normal", "last"),
    [
        (" PyPI @ 2026-03-01 ", "pypi@2026-03-01", "2026-03-01T23:59:59Z"),
        ("pypi@2026-03-01t01:00+02:00", "pypi@2026-02-28T23:00:00Z", "2026-02-28T23:00:00Z"),
        ("pypi@07D", "pypi@7d", "2026-06-08T12:00:00Z"),
        ("pypi@36h", "pypi@36h", "2026-06-14T00:00:00Z"),
    ],
)
def test_a_cutoff_has_one_spelling_and_explain_gives_its_time(written, normal, last):
    assert normalise_policy(policy(written)) == normalise_policy(policy(normal)) == policy(normal)
    answer = explain("pypi.org/simple/a/", "GET", policy(normal), [], {}, now=NOW)
    assert answer.allowed and answer.reason.endswith(f"hides releases after {last}.")


@pytest.mark.parametrize(
    ("rules", "hint"),
    [
        *((policy(f"npm@{when}"), "such as 12h") for when in ("", "7", "0d", "1m", "2026-02-30")),
        (policy("npm@2026-03-01T12:00"), "such as 2026-03-01T12:00Z"),
        (policy("apt@7d"), "Only pypi and npm"),
        (policy("npm", deny=["npm@7d"]), "allow npm@DATE"),
        (policy("hunter2@a.test"), "no user name"),
    ],
)
def test_a_bad_cutoff_says_how_to_write_it(rules, hint):
    with pytest.raises(PolicyError) as raised:
        normalise_policy(rules)
    assert hint in raised.value.message and "hunter2" not in raised.value.message


def test_the_earliest_cutoff_holds_whichever_rule_allows():
    own, ceilings = policy("*", "pypi", "npm@1d"), [("a", policy("*", "pypi@2w", "npm@7d"))]
    check_ceiling(own, ceilings)
    egress = Egress(own, ceilings)
    for name, rule in (("pypi.org", "pypi@2w"), ("registry.yarnpkg.com", "npm@7d")):
        assert egress.cutoff(Host(name), NOW).rule == rule
        assert egress.connection(Host(name), 8443).handling is Handling.INSPECT
    assert egress.cutoff(Host("nodejs.org"), NOW) is None
    assert not egress.request(Host("pypi.org"), 443, True, "GET", "/rss/updates.xml").allowed


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/JSONStream?write=true", (Resource.NPM_PACKAGE, "JSONStream", "", "")),
        ("/@a/b", (Resource.NPM_PACKAGE, "@a/b", "", "")),
        ("/%40a%2Fb/1.0.0-rc.1", (Resource.NPM_PACKAGE, "@a/b", "1.0.0-rc.1", "")),
        ("/@a%2fb/-/b-1.0.0.tgz", (Resource.NPM_FILE, "@a/b", "", "/@a/b/-/b-1.0.0.tgz")),
        ("/-/npm/v1/attestations/@a%2fb@1.0.0", (Resource.OTHER, "", "", "")),
        *((each, None) for each in ("/-/v1/search", "/-/all", "//a", "/a/-/a.tgz?x", "/a/../b")),
        *((each, None) for each in ("/-/ping/../../a", "/a/-/a.tgz/", "/a%0a", "/a/-/a.tgz;x")),
    ],
)
def test_npms_routes(target, expected):
    assert registry_request("registry.npmjs.org", "GET", target) == expected
