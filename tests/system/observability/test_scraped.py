"""Metrics, the dashboard and the alerts, in a real Prometheus."""

import json
import re

import httpx
import pytest

from caisson_host.installation.processes import SERVICES
from caisson_proto.api.v1.error_pb2 import ErrorReason
from tests.support.installation import wait_for
from tests.support.prometheus import MONITORING, promtool

OUTCOMES = {"ok", "abandoned"} | {
    name.removeprefix("ERROR_REASON_").lower() for name, _ in ErrorReason.items()
}
_GROUPING = re.compile(r"\b(?:by|on) ?\(([^)]*)\)")
# Any word that is not a function, a keyword or part of a duration is a metric's name.
_SELECTOR = re.compile(r"(?<![\w.])(?!(?:or|and|unless)\b)([a-z_]\w*)\b(?!\s*\()(\{[^}]*\})?")


def page(stage, service):
    port = stage.product.installation.settings.metrics.port_of(service)
    return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text


def becomes(stage, expression, wanted):
    wait_for(lambda: stage.prometheus.value(expression) == wanted, f"{expression} = {wanted}", 60)


def unknowns(prometheus, expression, template=""):
    """The metrics, labels and label values of a query, or of its legend, that nothing has."""
    missing, labels = [], set()
    for name, matchers in _SELECTOR.findall(_GROUPING.sub("", expression)):
        series = prometheus.series(name + matchers)
        if not series:
            missing.append(name + matchers)
        labels.update(*series)
        for label, values in re.findall(r'(\w+)(?:=~|!~|!=)"([\w|]+)"', matchers):
            known = {each.get(label) for each in prometheus.series(name)}
            missing += set(values.split("|")) - known - (OUTCOMES if label == "outcome" else set())
    groupings = [set(re.findall(r"\w+", each)) for each in _GROUPING.findall(expression)]
    shown = set(re.findall(r"(?:\{\{|\$labels\.)(\w+)", template))
    return [*missing, *set().union(*groupings) - labels, *shown - labels.intersection(*groupings)]


@pytest.fixture(scope="module")
def outage(stage):
    """What Prometheus saw while the vault was dead."""
    installation, prometheus = stage.product.installation, stage.prometheus

    def alerts():
        return {each["metric"]["alertname"] for each in prometheus.query("ALERTS")}

    with installation.entered():
        becomes(stage, 'sum(caisson_ready{job="caisson"})', 5)
        wait_for(lambda: "CaissonServiceMissing" not in alerts(), "calm", 60)
        before = alerts()
        with installation.killed("vault"):
            assert installation.http.get("/v1/keys").status_code == 503
            wait_for(lambda: "CaissonServiceMissing" in alerts(), "the alert", 60)
            during = alerts()
        wait_for(lambda: "CaissonServiceMissing" not in alerts(), "the alert to end", 60)
        # Each service is scraped at its own moment.
        becomes(stage, 'caisson_calls_total{component="api", outcome="unavailable"} > bool 0', 1)
    return before, during


def test_the_gauges_and_counters_tell_what_the_job_did(stage):
    becomes(stage, 'caisson_sandboxes{state="running"}', 1)
    becomes(stage, 'caisson_workers{state="online"}', 1)
    becomes(stage, "caisson_fleet_memory_reserved_bytes", 512 << 20)
    becomes(stage, "caisson_warm_machines", 1)
    becomes(stage, 'caisson_machines{state="running"}', 2)
    becomes(stage, "caisson_gateway_sandboxes", 2)
    becomes(stage, "sum(caisson_database_up)", 2)
    becomes(stage, "sum(caisson_census_ok)", 6)
    becomes(stage, "caisson_secret_uses_total", 1)
    becomes(stage, "caisson:fleet_load > bool 0", 1)
    becomes(stage, "caisson:workers_wanted", 1)
    becomes(stage, 'caisson_audit_records_total{kind="request", outcome="allowed"}', 1)
    becomes(stage, 'sum(caisson_audit_records_total{outcome="denied"}) > bool 0', 1)
    becomes(stage, 'caisson_calls_total{protocol="rest", method="CreateSandbox"}', 1)
    becomes(stage, 'caisson_calls_total{protocol="rest", outcome="unauthenticated"}', 1)
    life = "caisson_certificate_end_time_seconds - caisson_certificate_start_time_seconds"
    becomes(stage, life, 10 * 86400)


def test_a_claim_and_a_loss_are_counted(stage):
    becomes(stage, "caisson_warm_machines", 1)
    with stage.product.sandbox() as box:
        becomes(stage, 'caisson_steps_total{step="claim"}', 1)
        becomes(stage, 'caisson_steps_total{step="lose"}', 0)
        box.processes.start("sleep 1; echo c > /proc/sysrq-trigger", user="root")
        becomes(stage, 'caisson_steps_total{step="lose"}', 1)
        becomes(stage, 'caisson_sandboxes{state="lost"}', 1)


@pytest.mark.parametrize("service", SERVICES)
def test_each_page_is_well_formed_documented_and_free_of_users_words(stage, service):
    text = page(stage, service)
    promtool("check", "metrics", input=text)
    assert f'caisson_ready{{component="{service}"}} 1' in text
    private = [*stage.job.secrets, stage.job.box.id, "WATCHED", "api.test"]
    assert [each for each in private if each in text] == []
    manual = (MONITORING.parents[1] / "docs/operating/observability.md").read_text()
    names = re.findall(r"# TYPE (caisson_\w+)", text)
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_an_outage_raises_its_alerts(outage):
    before, during = outage
    assert during - before >= {"CaissonServiceMissing", "CaissonProcessDown"}


def test_every_alert_reads_series_that_exist(stage, outage):
    rules = {n: r for n, r in stage.prometheus.rules().items() if r["type"] == "alerting"}
    assert len(rules) == (MONITORING / "alerts.yml").read_text().count("- alert:")
    for name, rule in rules.items():
        assert rule["health"] == "ok", rule
        assert unknowns(stage.prometheus, rule["query"], str(rule["annotations"])) == [], name


def test_every_panel_reads_series_that_exist_and_has_something_to_show(stage, outage):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    for panel in (panel for panel in panels if panel["type"] != "row"):
        assert panel["targets"]
        for target in panel["targets"]:
            query = target["expr"].replace("$__rate_interval", "10m")
            assert unknowns(stage.prometheus, query, target.get("legendFormat", "")) == [], query
            assert stage.prometheus.query(query), query


@pytest.mark.parametrize(
    ("query", "legend", "mistake"),
    [
        ("caisson_ready or casson_ready", "", "casson_ready"),
        ('caisson_workers{state="up"} > 0', "", 'caisson_workers{state="up"}'),
        ('rate(caisson_calls_total{outcome=~"ok|fine"}[5m])', "", "fine"),
        ("sum by (service) (caisson_ready)", "", "service"),
        ("sum by (component) (caisson_ready)", "{{instance}}", "instance"),
    ],
)
def test_a_mistake_in_a_query_would_be_found(stage, outage, query, legend, mistake):
    assert unknowns(stage.prometheus, query, legend) == [mistake]


def test_without_the_database_a_page_says_so_and_drops_what_it_cannot_know(stage):
    assert "caisson_sandboxes{" in page(stage, "scheduler")
    with stage.product.installation.killed("postgres"):
        down = 'caisson_database_up{component="scheduler"} 0'
        text = wait_for(lambda: down in (text := page(stage, "scheduler")) and text, "the page", 60)
    assert 'caisson_census_ok{component="scheduler"} 0' in text
    assert "caisson_sandboxes{" not in text
