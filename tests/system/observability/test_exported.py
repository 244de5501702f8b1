"""Traces, as a real collector gets them."""

import itertools
import json
import re

from caisson_host.installation.processes import SERVICES
from tests.support.installation import wait_for

EVERYONE = {f"caisson-{name}" for name in SERVICES}


def whole_trace(stage, trace_id, root=""):
    """Its spans, once each has its parent, and the api's has come."""

    def arrived():
        spans = stage.sent.spans(trace_id)
        parents = {span.parent for span in spans} - {span.id for span in spans}
        return parents == {root} and spans

    return wait_for(arrived, "the spans", 60)


def create_trace(stage):
    create = stage.job.create
    wait_for(lambda: {s.service for s in stage.sent.spans(create)} == EVERYONE, "all five", 60)
    wait_for(lambda: "restore" in {s.name for s in stage.sent.spans(create)}, "the VM's start", 60)
    return whole_trace(stage, create)


def test_a_create_is_one_tree_through_all_five_services(stage):
    spans = {span.id: span for span in create_trace(stage)}
    (root,) = (span for span in spans.values() if not span.parent)
    assert (root.service, root.failed) == ("caisson-api", False)
    assert root.name == "caisson.api.v1.SandboxService/CreateSandbox"
    hops = {(spans[s.parent].service, s.service) for s in spans.values() if s.parent}
    wanted = [("api", "scheduler"), ("scheduler", "vault"), ("scheduler", "vmm"), ("vmm", "netgw")]
    assert hops >= {(f"caisson-{a}", f"caisson-{b}") for a, b in wanted}
    named = {s.name for s in spans.values() if stage.job.box.id in s.attributes.values()}
    assert named >= {"create", "restore"}


def test_the_collector_shows_that_trace_with_all_five_services(stage):
    create_trace(stage)
    screen, seen = stage.screen, set()
    # Down, and now and then back to the top, in case the screen was late for a row.
    keys = itertools.cycle(["\x1b[B"] * 60 + ["g"])

    def step_down():
        """Notes whose span is selected, and selects the next."""
        seen.update(re.findall(rf"(caisson-\w+) \({stage.job.create}\)", screen.text))
        screen.type(next(keys))
        return seen

    # The list has a row for each service of each trace, in order of arrival.
    wait_for(lambda: step_down() == EVERYONE, "the collector to show the trace", 120)


def test_a_call_joins_its_callers_trace(stage):
    trace_id, parent = "12" * 16, "34" * 8
    reply = stage.product.installation.http.get(
        f"/v1/sandboxes/{stage.job.box.id}/processes",
        headers={"traceparent": f"00-{trace_id}-{parent}-01"},
    )
    assert reply.raise_for_status().headers["x-trace-id"] == trace_id
    wait_for(lambda: "caisson-vmm" in {s.service for s in stage.sent.spans(trace_id)}, "vmm", 60)
    assert [s.service for s in whole_trace(stage, trace_id, parent) if s.parent == parent] == [
        "caisson-api"
    ]


def test_a_log_line_names_its_trace_and_its_span(stage):
    (root,) = (span for span in whole_trace(stage, stage.job.refused) if not span.parent)
    assert (root.failed, root.attributes["caisson.outcome"]) == (True, "file_not_found")
    lines = stage.product.installation.log("api").splitlines()
    (line,) = (json.loads(line) for line in lines if stage.job.refused in line)
    assert (line["span_id"], line["outcome"]) == (root.id, "file_not_found")


def test_polling_between_services_begins_no_trace(stage):
    heartbeats = 'sum(caisson_calls_total{method="Heartbeat"})'
    wait_for(lambda: stage.prometheus.value(heartbeats), "a heartbeat to be counted", 60)
    roots = [span for span in stage.sent.spans() if not span.parent]
    assert roots
    assert [s.name for s in roots if s.attributes.get("caisson.protocol") == "internal"] == []


def test_no_span_holds_a_secret_or_a_users_words(stage):
    def has_the_last_call():
        return any(s.attributes.get("caisson.protocol") == "ingress" for s in stage.sent.spans())

    wait_for(has_the_last_call, "the job's spans", 60)
    wait_for(lambda: b"/SetSecret" in stage.sent.raw, "the secret's span", 60)
    assert stage.job.box.id.encode() in stage.sent.raw
    assert [each for each in stage.job.secrets if each.encode() in stage.sent.raw] == []
