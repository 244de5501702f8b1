"""E2B's network options, build steps and cell events, as the core sees them."""

import json
from ipaddress import IPv4Address, ip_network
from types import SimpleNamespace

import pytest
from google.protobuf.timestamp_pb2 import Timestamp
from hypothesis import given
from hypothesis import strategies as st

from caisson_api.frontends.e2b.control.listing import Query
from caisson_api.frontends.e2b.control.network import Network, ingress_of, policy_of
from caisson_api.frontends.e2b.errors import E2bError
from caisson_api.frontends.e2b.interpreter import lines
from caisson_api.frontends.e2b.log_pages import Entry, LogQuery
from caisson_api.frontends.e2b.routes import parse_json
from caisson_api.frontends.e2b.templates.recipes import Start, Step, recipe_of
from caisson_guest.interpreter.events import events_of
from caisson_lib.policy import Egress, normalise_policy, parse_host
from caisson_lib.settings.api import ApiSettings
from caisson_proto.api.v1.code_pb2 import RunCodeResponse
from caisson_vmm.model.variables import expand
from tests.support.policies import policy

ADDRESSES = [IPv4Address(f"203.0.113.{last}") for last in (1, 2, 70, 200)]
networks = st.lists(
    st.builds("{}/{}".format, st.sampled_from(ADDRESSES), st.sampled_from([0, 1, 24, 26, 32])),
    max_size=3,
)


def within(address, texts):
    return any(address in ip_network(text, strict=False) for text in texts)


def reaches(egress, name, address):
    host = parse_host(name)
    return egress.connection(host, 443).allowed and egress.resolved(address, 443, host).allowed


@given(networks, networks, st.booleans())
def test_it_is_open_by_default_and_allow_wins(allow, deny, internet):
    made = normalise_policy(policy_of([*allow, "*.listed.test"], deny, internet))
    egress, capped = Egress(made), Egress(made, [("acme", policy("a.listed.test"))])
    for address in ADDRESSES:
        expected = within(address, allow) or (internet and not within(address, deny))
        assert reaches(egress, str(address), address) == expected
        assert reaches(egress, "other.test", address) == (expected and made.open)
        assert reaches(egress, "b.listed.test", address)
        assert reaches(capped, "a.listed.test", address)
        for name in (str(address), "other.test", "b.listed.test"):
            assert not reaches(capped, name, address)


def test_an_exception_does_not_reach_past_a_ceilings_denial():
    made = policy_of(["listed.test"], ["203.0.113.0/24"], internet=True)
    capped = Egress(made, [("acme", policy("*", deny=["203.0.113.1"]))])
    assert [reaches(capped, "listed.test", each) for each in ADDRESSES[:2]] == [False, True]


def test_a_word_is_a_host_and_a_name_cannot_be_denied():
    assert [rule.host for rule in policy_of([" pypi "], [], internet=False).allow] == ["pypi."]
    with pytest.raises(E2bError, match="Put names in allowOut"):
        policy_of([], ["example.com"], internet=True)


def steps(*given_steps):
    asked = parse_json(Start, json.dumps({"steps": given_steps}).encode())
    return recipe_of(asked, provisioned=True).steps


@pytest.mark.parametrize(
    ("pattern", "source"), [("a/b.txt", "a/b.txt"), ("*.txt", ""), ("src/**/x.py", "src")]
)
def test_a_pattern_copies_from_the_folder_that_it_starts_in(pattern, source):
    (step,) = steps({"type": "COPY", "args": [pattern, "/app", "", "0750"], "filesHash": "h"})
    assert (step.copy.source, step.copy.upload, step.copy.mode) == (source, "h", 0o750)


@given(
    st.sampled_from(["COPY", "ENV", "RUN", "USER", "WORKDIR", "ADD"]),
    st.lists(st.text(max_size=5), max_size=5),
)
def test_a_step_is_one_action_or_is_refused(kind, arguments):
    try:
        (step,) = steps({"type": kind, "args": arguments})
    except E2bError as error:
        assert error.status == 400
    else:
        assert (step.label, step.WhichOneof("action")) == ("1", kind.lower())


def shown(bundle):
    joiner = lines.LineEncoder()
    events = events_of("execute_result", {"data": bundle})
    *silent, last = [joiner.of(RunCodeResponse(**event), 0) for event in events]
    assert not any(silent) and last.count(b"\n") == 1
    return json.loads(last)


@given(st.text(max_size=3), st.integers(0, 70_000))
def test_a_result_in_pieces_arrives_as_one_line(text, times):
    line = shown({"text/html": text * times, "application/json": {"k": text}, "x/y": "z"})
    assert (line["html"], line["json"], line["extra"]) == (text * times, {"k": text}, {"x/y": "z"})


@pytest.mark.parametrize("document", ["{", "[" * 50_000, "1e999", "[\n" * 50_000])
def test_a_guests_bad_json_costs_only_that_form(document):
    line = shown({"application/vnd.caisson.table+json": document, "text/plain": "'a'"})
    assert (line["data"], line["text"]) == (None, "a")


def test_a_large_document_is_passed_on_without_being_parsed(monkeypatch):
    rows = [[n] for n in range(50_000)]
    monkeypatch.setattr(lines, "_checked", None)
    assert shown({"application/json": rows})["json"] == rows


def test_a_variable_keeps_its_backslashes():
    step = Step(type="ENV", args=("PATTERN", r"\d+\.\w $HOME \$HOME"))
    (made,) = recipe_of(Start(steps=[step]), provisioned=True).steps
    assert expand(made.env.variables["PATTERN"], {"HOME": "/h"}) == r"\d+\.\w /h $HOME"


def test_a_result_over_the_limit_is_not_held(monkeypatch):
    monkeypatch.setattr(lines, "MAX_RESULT_CHARACTERS", 100_000)
    line = shown({"image/png": "x" * 200_000})
    assert "png" not in line and "Write it to a file" in line["text"]


@pytest.mark.parametrize("time", ["0001-01-01T00:00:00+01:00", "9999-12-31T23:59:59-01:00"])
def test_a_start_that_no_timestamp_can_hold_is_refused(time):
    with pytest.raises(E2bError, match="startedAfter") as refusal:
        parse_json(Query, json.dumps({"startedAfter": time}).encode())
    assert refusal.value.status == 400


@pytest.mark.parametrize(
    ("settings", "unless_said"),
    [(ApiSettings(), False), (ApiSettings(e2b_public_ports=True), True)],
)
def test_the_operator_decides_whether_ports_are_public_unless_the_sandbox_says(
    settings, unless_said
):
    call = SimpleNamespace(settings=settings)
    assert ingress_of(call, Network()).public is unless_said
    for said in (False, True):
        assert ingress_of(call, Network(allowPublicTraffic=said)).public is said


@given(st.lists(st.integers(0, 5)), st.integers(0, 5), st.integers(0, 3))
def test_a_log_is_read_from_a_cursor_in_either_direction(times, cursor, limit):
    entries = [Entry(Timestamp(seconds=time), "info", str(time), {}) for time in sorted(times)]

    def read(**query):
        chosen = LogQuery(cursor=cursor * 1000, limit=limit, **query).select(entries)
        return [entry.time.seconds for entry in chosen]

    assert read() == sorted(time for time in times if time >= cursor)[:limit]
    earlier = sorted((time for time in times if time <= cursor), reverse=True)
    assert read(direction="backward", level="info") == earlier[:limit]
    assert read(search=str(cursor)) == [time for time in times if time == cursor][:limit]
    assert read(level="warn") == []
