import json
import logging
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from caisson_lib.base.errors import CaissonError, Reason
from caisson_lib.base.home import Home
from caisson_lib.observability.instrument import INTERNAL, ServedCall, Step
from caisson_lib.observability.logs import JsonFormatter
from caisson_lib.observability.traceparent import SpanContext, parse_parent
from caisson_lib.observability.tracing import current_span_context, current_trace_id
from caisson_lib.service.telemetry import exported_traces
from caisson_lib.settings import SettingsError, parse_settings
from tests.support.collector import tap

TRACE, SPAN = "ab" * 16, "cd" * 8
HOME = Home(Path("/nowhere"))


def hexadecimal(digits):
    return st.integers(1, 16**digits - 1).map(lambda number: f"{number:0{digits}x}")


@contextmanager
def exporting(ratio=1):
    """The tap has every span once the block has ended."""
    with tap() as sent:
        text = f"otlp_endpoint = '{sent.endpoint}'\ntrace_sample_ratio = {ratio}"
        with exported_traces("api", parse_settings(HOME, text, {})):
            yield sent


@given(st.builds(SpanContext, hexadecimal(32), hexadecimal(16), st.booleans()))
def test_a_header_means_the_same_here_and_to_opentelemetry(position):
    assert parse_parent(position.header) == position
    context = TraceContextTextMapPropagator().extract({"traceparent": position.header})
    read = trace.get_current_span(context).get_span_context()
    assert (f"{read.trace_id:032x}", f"{read.span_id:016x}", read.trace_flags.sampled) == position


@given(st.integers(0, 55), st.text(max_size=3))
def test_a_damaged_header_gives_well_formed_ids_or_none(at, text):
    header = SpanContext(TRACE, SPAN, True).header
    if found := parse_parent(header[:at] + text + header[at + 1 :]):
        assert len(bytes.fromhex(found.trace_id)) == 16
        assert len(bytes.fromhex(found.span_id)) == 8


def test_versions_and_empty_ids():
    assert parse_parent(f"01-{TRACE}-{SPAN}-03-more") == (TRACE, SPAN, True)
    assert parse_parent(f"00-{TRACE}-{SPAN}-01-more") is None
    assert parse_parent(f"ff-{TRACE}-{SPAN}-01") is None
    assert parse_parent(f"00-{'0' * 32}-{SPAN}-01") is None
    assert parse_parent(f"00-{TRACE}-{'0' * 16}-01") is None


def test_with_no_export_a_log_line_still_has_its_calls_own_trace_id():
    def logged():
        return json.loads(JsonFormatter("api").format(logging.makeLogRecord({}))).get("trace_id")

    with ServedCall("rest", "a", {}):
        first = logged()
    with ServedCall("rest", "a", {"traceparent": "nonsense"}):
        second = logged()
    with ServedCall("rest", "a", {"traceparent": f"00-{TRACE}-{SPAN}-01"}), Step("b", "box"):
        assert logged() == TRACE
        assert current_span_context().header == f"00-{TRACE}-{SPAN}-01"
    assert len({first, second}) == 2
    assert len(first) == 32
    assert logged() is None


@pytest.mark.parametrize(("endpoint", "loaded"), [("", False), ("http://127.0.0.1:1", True)])
def test_the_sdk_is_loaded_only_for_an_endpoint(endpoint, loaded):
    program = f"""if True:
        import sys, caisson_api.main, caisson_lib.service.process
        from caisson_lib.service.telemetry import Settings, exported_traces
        settings = Settings.model_construct(otlp_endpoint={endpoint!r})
        with exported_traces("api", settings):
            print("opentelemetry.sdk" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{loaded}\n"


@pytest.mark.parametrize(
    ("ratio", "protocol", "flags", "exported"),
    [
        (1, "rest", None, True),
        (0, "rest", None, False),
        (1, INTERNAL, None, False),
        (0, INTERNAL, "01", True),
        (1, "rest", "00", False),
    ],
)
def test_a_trace_is_exported_whole_or_not_at_all(ratio, protocol, flags, exported):
    headers = {"traceparent": f"00-{TRACE}-{SPAN}-{flags}"} if flags else {}
    with exporting(ratio) as sent, ServedCall(protocol, "call", headers), Step("step", "box"):
        trace_id = current_trace_id()
    assert [span.name for span in sent.spans(trace_id)] == ["step", "call"] * exported
    assert len(sent.spans()) == 2 * exported


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (CaissonError(Reason.NOT_FOUND, "hunter2"), "not_found"),
        (CaissonError(9999, "hunter2"), "unspecified"),
        (ValueError("hunter2"), "internal"),
    ],
)
def test_a_failure_leaves_its_kind_in_a_span_and_not_its_words(error, outcome):
    headers = {"traceparent": f"00-{TRACE}-{SPAN}-01", "tracestate": "a=hunter2"}
    with exporting() as sent, suppress(type(error)), ServedCall("rest", "call", headers):
        raise error
    (span,) = sent.spans()
    assert (span.failed, span.attributes["caisson.outcome"]) == (True, outcome)
    assert outcome.encode() in sent.raw
    assert b"hunter2" not in sent.raw


def test_a_silent_collector_stops_neither_calls_nor_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        program = f"""if True:
            from caisson_lib.observability.instrument import Step
            from caisson_lib.service.telemetry import Settings, exported_traces
            endpoint = "http://127.0.0.1:{silent.getsockname()[1]}"
            settings = Settings.model_construct(otlp_endpoint=endpoint)
            with exported_traces("api", settings):
                for _ in range(5000):
                    with Step("step", "box"):
                        pass"""
        # The exporter itself would wait for longer than the test does.
        env = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600"}
        ended = subprocess.run(
            [sys.executable, "-c", program], env=env, timeout=120, capture_output=True
        )
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("endpoint", ["http://host:4318/v1/traces", "https://me:hunter2@host"])
def test_an_endpoint_with_a_path_or_a_login_is_refused(endpoint):
    with pytest.raises(SettingsError, match="http://HOST:4317") as refusal:
        parse_settings(HOME, f"otlp_endpoint = '{endpoint}'", {})
    assert "hunter2" not in str(refusal.value)
