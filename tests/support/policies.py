"""Policies and requests from a world small enough that random ones often meet."""

from hypothesis import strategies as st

from caisson_proto.api.v1.policy_pb2 import Policy, Rule

NAMES = ["a.test", "b.test", "x.a.test", "y.x.a.test", "xa.test"]
PORTS = [80, 443, 8443]
METHODS = ["GET", "POST", "PUT"]
PATHS = ["/", "/a", "/a/b", "/ab", "/b"]


def rule(host, methods=(), paths=()):
    return Rule(host=host, methods=methods, paths=paths)


def policy(*allow, deny=()):
    def rules(entries):
        return [rule(entry) if isinstance(entry, str) else entry for entry in entries]

    return Policy(allow=rules(allow), deny=rules(deny))


_names = st.sampled_from([*NAMES, "*.a.test", "*.x.a.test", "*.test"])
_with_port = st.builds("{}:{}".format, _names, st.sampled_from(PORTS))
rules = st.one_of(
    st.builds(rule, _names | st.just("*") | _with_port | _with_port.map("tcp://".__add__)),
    st.builds(
        rule,
        _names | st.just("*") | _with_port,
        st.lists(st.sampled_from(METHODS), max_size=2),
        st.lists(st.sampled_from(PATHS), max_size=2),
    ),
)
policies = st.builds(Policy, allow=st.lists(rules, max_size=4), deny=st.lists(rules, max_size=2))

EVERY_REQUEST = [
    (name, port, tls, method, path)
    for name in NAMES
    for port in PORTS
    for tls in (True, False)
    for method in METHODS
    for path in PATHS
]
