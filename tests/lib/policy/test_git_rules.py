from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_lib.policy import Egress, Handling, Host, PolicyError, check_ceiling, normalise_policy
from caisson_lib.policy.explain import explain
from caisson_lib.policy.git_rules import lenient
from caisson_proto.api.v1.policy_pb2 import Policy
from tests.support.policies import policy, rule

AGENT = "git:github.com/acme/app?push=agent/*"


def allows(rules, line, ceilings=()):
    method, url = line.split()
    return explain(url, method, rules, ceilings, {}).allowed


def pushes(rules, url, ref, ceilings=()):
    return explain(url, "", rules, ceilings, {}, push=ref).allowed


@pytest.mark.parametrize(
    ("written", "normal"),
    [
        (" GIT:https://GitHub.com/Acme/App.git/ ", "git:github.com/acme/app"),
        ("git:git.test:8443/Team/*/App", "git:git.test:8443/Team/*/App"),
        ("git:a.test/My%20Team/x", "git:a.test/My%20Team/x"),
        (
            "git:a.test/x?push=refs/tags/v*&PUSH= refs/heads/b",
            "git:a.test/x?push=b&push=refs/tags/v*",
        ),
        ("git:a.test/x?push=refs/heads/refs/x", "git:a.test/x?push=refs/heads/refs/x"),
        ("git:8443", "git:8443"),
    ],
)
def test_a_git_rule_has_one_spelling(written, normal):
    assert normalise_policy(policy(written)) == normalise_policy(policy(normal)) == policy(normal)


@pytest.mark.parametrize(
    ("rules", "hint"),
    [
        (policy("git:github.com/acme"), "git:github.com/OWNER/NAME"),
        (policy("git:github.com/acme/app-*"), "a lone *"),
        (policy("git:a.test"), "is not a repository"),
        (policy("git:a.test/x#main"), "'#'"),
        (policy("git:*.test/x"), "names one host"),
        (policy("git:git@github.com:acme/app"), "over HTTPS"),
        (policy("git:https://me:hunter2@a.test/x"), "no user"),
        (policy("git:https://me:hunter2/x@a.test/x"), "no user"),
        (policy("git:a.test/x?branch=main"), "only push=REF"),
        (policy("git:a.test/x?push=a,b"), "For several"),
        (policy("git:a.test/x?push=*/wip"), "at its end"),
        (policy(rule("git:a.test/x", ["GET"])), "takes no methods"),
        (policy("github", deny=["git:github.com/acme/app"]), "allow the rest"),
        (Policy(open=True, allow=[rule(AGENT)]), "An open policy"),
    ],
)
def test_a_bad_git_rule_says_how_to_write_it(rules, hint):
    with pytest.raises(PolicyError) as raised:
        normalise_policy(rules)
    assert hint in raised.value.message and "hunter2" not in raised.value.message


@given(
    st.lists(st.sampled_from([*"/*?&=.%:@ a", "push=", ".git", "%2A", "%20", "refs/"]), max_size=9)
)
def test_whatever_is_accepted_reads_back_the_same(pieces):
    try:
        normal = normalise_policy(policy("git:a.test/a" + "".join(pieces)))
    except PolicyError:
        return
    assert normalise_policy(normal) == normal


READS = [
    "GET github.com/acme/app.git/info/refs?service=git-upload-pack",
    "POST github.com/ACME/App/git-upload-pack",
    "GET github.com/acme/app/archive/refs/tags/v1.zip",
    "POST github.com/acme/app.git/info/lfs/objects/batch",
    "GET codeload.github.com/acme/app/zip/main",
    "HEAD raw.githubusercontent.com/acme/app/main/README",
    "GET media.githubusercontent.com/media/acme/app/main/large",
    "GET api.github.com/repos/acme/app/pulls?state=open",
    "GET git.test/acme/app.git/objects/info/packs",
    "GET git.test/acme/app?go-get=1",
    "GET git.test/api/v3/repos/acme/app/contents/a",
    "GET github.com/acme/app/releases/download/tool%2Fv1/tool.tgz",
    "GET api.github.com/repos/acme/app/contents/src%2fa?ref=agent%2Fa",
    "GET git.test/api/v3/repos/acme/app/git/ref/heads%2Fagent%2Fa",
    "GET raw.githubusercontent.com/acme/app/agent%2Fa/README",
]
WRITES = [
    "GET github.com/acme/app/info/refs?service=git-receive-pack",
    "POST git.test/acme/app.git/git-receive-pack",
    "POST api.github.com/repos/acme/app/pulls",
    "POST git.test/api/v3/repos/acme/app/issues/7/comments",
    "POST lfs.github.com/acme/app/objects/0a/verify",
    "PUT git.test/acme/app.git/gitlab-lfs/objects/0a/12",
]
NEVER = [
    *(
        f"{method} {api}/{route}"
        for api in ("api.github.com/repos/acme/app", "git.test/api/v3/repos/acme/app")
        for method, route in [
            *product(["POST"], ["git/refs", "merges", "merge-upstream", "releases", "forks"]),
            *product(["POST"], ["pulls/1/reviews", "pulls?_method=PUT", "branches/a/rename"]),
            *product(["POST"], ["contents/git-upload-pack", "contents/pulls", "dispatches"]),
            *product(["PUT"], ["contents/a", "pulls/1/merge", "pulls/1/update-branch"]),
            *product(["PATCH", "DELETE"], ["", "git/refs/heads/main", "pulls/1"]),
        ]
    ),
    "POST api.github.com/graphql",
    "POST git.test/api/graphql",
    "GET api.github.com/repositories/1",
    "GET api.github.com/repos/acme/app/..%2F..%2Frival%2Fapp",
    "GET api.github.com/repos/acme/app/a%2F%2e%2e%2f..%2F..%2Frival/app",
    "GET api.github.com/repos/acme/app%2Fa/b",
    "GET git.test/api/v3/repos/acme%2Fapp/a/b",
    "GET github.com/acme/app%2Fa/b",
    "GET media.githubusercontent.com/media/acme%2Fapp/a/b",
    "GET git.test/acme/app/info%2Frefs?service=git-upload-pack",
    "POST api.github.com/repos/acme/app/issues%2F7%2Fcomments",
    "GET api.github.com/search/code?q=password",
    "POST uploads.github.com/repos/acme/app/releases/1/assets",
    "POST github.com/acme/app/tree-save/main/README",
    "POST github.com/acme/app/git-receive-pack?x",
    "GET git.test/acme/app/inner.git/info/refs?service=git-upload-pack",
    "GET git.test/acme/app?url=rival/app",
    "GET git.test/api/v4/projects/1",
    "GET raw.git.test/acme/app/main/README",
    "GET new-service.github.com/acme/app",
    "GET tcp://github.com:22",
    "GET tcp://ssh.github.com:443",
]
BROAD = ["*", "github", "git.test", "*.github.com", "tcp://github.com:22", "tcp://git.test:443"]


@pytest.mark.parametrize("line", READS + WRITES + NEVER)
@pytest.mark.parametrize("in_ceiling", [False, True])
def test_a_git_rule_allows_only_the_routes_that_it_knows(line, in_ceiling):
    def under(repository):
        rules = policy(*BROAD, *(f"git:{s}/{repository}" for s in ("github.com", "git.test")))
        return allows(policy("*"), line, [("a", rules)]) if in_ceiling else allows(rules, line)

    assert allows(policy(*BROAD), line)
    assert under("acme/app") == under("acme/*") == (line in READS)
    assert under("acme/app?push=a") == (line not in NEVER)
    assert not under("acme/ap?push=a") and not under("rival/*?push=a")


def test_only_on_github_does_a_repositorys_case_make_no_difference():
    assert not allows(policy("git:git.test/acme/app"), "GET git.test/acme/App")


def test_a_precise_rule_counts_beside_a_git_rule():
    paths = ["/repos/acme/app/pulls", "/repos/acme/app/labels", "/graphql", "/search"]
    rules = policy(AGENT, "docs.github.com", rule("api.github.com", ["GET", "POST", "PUT"], paths))
    assert allows(rules, "POST api.github.com/repos/acme/app/labels")
    assert allows(rules, "GET api.github.com/search/issues")
    assert allows(rules, "GET docs.github.com/en")
    assert not allows(rules, "PUT api.github.com/repos/acme/app/pulls/1/merge")
    assert not allows(rules, "POST api.github.com/graphql")
    rules = policy(rule("api.github.com", ["GET"], ["/search"]), AGENT)
    assert allows(rules, "GET api.github.com/repos/acme/app/contents/a%2Fb")
    endpoint = "/rival/app/git-receive-pack"
    rules = policy(AGENT, rule("github.com", ["POST"], [endpoint]))
    assert not allows(rules, f"POST github.com{endpoint}")


def test_a_host_with_git_rules_is_always_inspected():
    egress = Egress(policy("tcp://github.com:443"), [("a", policy("*", AGENT))])
    assert egress.connection(Host("github.com"), 443).handling is Handling.INSPECT
    assert egress.narrows(Host("github.com"), 443)


@pytest.mark.parametrize(
    ("ref", "allowed"),
    [
        *product(["agent/a", "refs/heads/agent/a/b", "refs/tags/v1"], [True]),
        *product(["agent", "agents/a", "Agent/a", "refs/tags/agent/a", "refs/tags/v12"], [False]),
        *product(["agent/keep", "agent/KEEP"], [False]),
    ],
)
def test_which_refs_may_be_pushed(ref, allowed):
    rules = policy(f"{AGENT}&push=refs/tags/v1", deny=["git:github.com/*/*?push=agent/keep"])
    assert pushes(rules, "github.com/acme/app.git", ref) == allowed


@pytest.mark.parametrize("name", ["payroll", "PayRoll.git", "payroll.git.git", "payroll.wiki.git"])
def test_a_denied_repository_is_denied_in_any_spelling(name):
    line = f"POST git.test/acme/{name}/git-upload-pack"
    assert allows(policy("git:git.test/acme/*"), line)
    assert not allows(policy("git:git.test/acme/*", deny=["git:git.test/acme/payroll"]), line)


def test_a_name_that_no_repository_can_have_is_refused():
    rules = policy("git:github.com/*/*")
    assert allows(rules, f"GET github.com/acme/{'a' * 100}.wiki.git")
    assert not allows(rules, f"GET github.com/acme/{'a' * 256}")


def test_a_name_of_many_suffixes_is_read_in_one_pass():
    """In the square of its length, this would take many minutes."""
    name = ".git" * 250_000
    assert lenient((f"{name}X", f"X.wiki{name}")) == (f"{name}x", "x")


def fits(inner, outer):
    try:
        check_ceiling(inner, [("a", outer)])
    except CaissonError:
        return False
    return True


_git_rules = st.builds(
    "git:a.test{}/{}/{}{}".format,
    st.sampled_from(["", ":443", ":8443"]),
    *[st.sampled_from("ab*")] * 2,
    st.sampled_from(["", "?push=x", "?push=x*", "?push=*", "?push=x&push=y"]),
)


@given(_git_rules, st.lists(_git_rules, min_size=1, max_size=3))
def test_a_rule_fits_a_ceiling_just_when_the_ceiling_takes_nothing_from_it(inner, outers):
    own, ceilings = policy(inner), [("a", policy("*", *outers))]
    servers = ["https://a.test", "http://a.test", "https://a.test:8443"]
    urls = [f"{server}/{a}/{b}" for server in servers for a, b in product("abc", repeat=2)]
    whole = all(
        allows(own, f"GET {url}", ceilings)
        and all(pushes(own, url, r) == pushes(own, url, r, ceilings) for r in ("x", "xx", "y", "z"))
        for url in urls
        if allows(own, f"GET {url}")
    )
    assert fits(own, ceilings[0][1]) == whole


@pytest.mark.parametrize(
    ("inner", "outer", "expected"),
    [
        (AGENT, policy("github"), True),
        (AGENT, policy(rule("github.com", paths=["/acme"])), True),
        (AGENT, policy(rule("github.com", ["GET"])), False),
        (AGENT, policy("pypi"), False),
        (AGENT, policy("git:github.com/*/*?push=*", deny=["git:github.com/acme/app"]), False),
        ("github.com", policy(AGENT), False),
    ],
)
def test_git_rules_under_other_ceilings(inner, outer, expected):
    assert fits(policy(inner), outer) == expected
