"""Each alert, in promtool: silent on a healthy half hour, and firing when one thing is changed.

The series here are made up. `tests/system/observability` checks the rules against real ones.
"""

import json
import re

import pytest

from caisson_host.installation.processes import SERVICES
from tests.support.prometheus import MONITORING, promtool

pytestmark = pytest.mark.download

CALLS = 'caisson_calls_total{component="api", protocol="%s", outcome="%s"}'
CREATES = 'caisson_step_seconds_bucket{component="scheduler", step="create", le="%s"}'
STARTED = 'process_start_time_seconds{component="api", job="caisson"}'
READY = 'caisson_ready{component="%s"}'
LOSSES = 'caisson_steps_total{step="lose", outcome="ok"}'
STORE = 'caisson_store_requests_total{outcome="%s"}'
# Each is a first value and what is added every minute. Many stop just short of their alert.
HEALTHY = {
    **{READY % name: "1+0" for name in SERVICES},
    'up{job="caisson"}': "1+0",
    'up{job="another"}': "0+0",
    STARTED: "5+0",
    "caisson_database_up": "1+0",
    "caisson_census_ok": "1+0",
    CALLS % ("rest", "ok"): "0+100",
    CALLS % ("rest", "unavailable"): "0+4",
    CALLS % ("rest", "not_found"): "0+50",
    CALLS % ("ingress", "unavailable"): "0+500",
    CREATES % "5.0": "0+95",
    CREATES % "10.0": "0+100",
    CREATES % "+Inf": "0+100",
    "caisson_oldest_operation_seconds": "800+0",
    'caisson_workers{state="online"}': "1+0",
    'caisson_workers{state="offline"}': "0+0",
    "caisson_unhealthy_workers": "0+0",
    "caisson_fleet_empty_room_bytes": "100+0",
    "caisson_fleet_room_bytes": "11+0",
    'caisson_queue_calls{waits_for="room"}': "0+0",
    'caisson_queue_calls{waits_for="quota"}': "50+0",
    "caisson_held_machines": "0+0",
    LOSSES: "40+0.2",
    "caisson_disk_free_bytes": "201+0",
    "caisson_disk_reserve_bytes": "100+0",
    STORE % "ok": "0+100",
    STORE % "store_unavailable": "0+5",
    "caisson_gateway_audit_backlog": "900+0",
    "caisson_gateway_proxy_failures_total": "0+0",
    "caisson_audit_alterations_total": "0+0",
    "caisson_certificate_start_time_seconds": "0+0",
    "caisson_certificate_end_time_seconds": "2400+0",
    "caisson_loop_lag_seconds_sum": "0+20",
    "caisson_loop_lag_seconds_count": "0+240",
}
TROUBLES = {
    "CaissonServiceMissing": {READY % "vault": None},
    "CaissonProcessDown": {'up{job="caisson"}': "0+0"},
    "CaissonProcessRestarting": {STARTED: "5+60"},
    "CaissonDatabaseUnreachable": {"caisson_database_up": "0+0"},
    "CaissonGaugesMissing": {"caisson_census_ok": "0+0"},
    "CaissonCallsFailing": {CALLS % ("rest", "unavailable"): "0+10"},
    "CaissonCreatesSlow": {CREATES % "5.0": "0+80"},
    "CaissonOperationStuck": {"caisson_oldest_operation_seconds": "0+60"},
    "CaissonNoWorker": {
        'caisson_workers{state="online"}': "0+0",
        "caisson_fleet_empty_room_bytes": "0+0",
    },
    "CaissonWorkerOffline": {'caisson_workers{state="offline"}': "1+0"},
    "CaissonWorkerUnhealthy": {"caisson_unhealthy_workers": "1+0"},
    "CaissonFleetNearlyFull": {"caisson_fleet_room_bytes": "9+0"},
    "CaissonCallsWaiting": {'caisson_queue_calls{waits_for="room"}': "1+0"},
    "CaissonMachinesHeld": {"caisson_held_machines": "1+0"},
    "CaissonSandboxesLost": {LOSSES: "0+1"},
    "CaissonDiskLow": {"caisson_disk_free_bytes": "199+0"},
    "CaissonStoreFailing": {STORE % "store_unavailable": "0+6"},
    "CaissonAuditBacklog": {"caisson_gateway_audit_backlog": "1024+0"},
    "CaissonProxyFailed": {"caisson_gateway_proxy_failures_total": "0+0x9 1+0"},
    "CaissonAuditLogAltered": {"caisson_audit_alterations_total": "0+0x9 1+0"},
    "CaissonCertificateExpiring": {"caisson_certificate_end_time_seconds": "1600+0"},
    "CaissonServiceOverloaded": {"caisson_loop_lag_seconds_sum": "0+30"},
}


def check_firing(folder, changes, alerts):
    series = [{"series": s, "values": f"{v}x30"} for s, v in (HEALTHY | changes).items() if v]
    firing = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    file = folder / "case.yml"
    file.write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": [case]}))
    promtool("test", "rules", file)


def test_the_configuration_is_valid_and_every_alert_has_a_case():
    promtool("check", "config", MONITORING / "prometheus.yml")
    alerts = re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text())
    assert alerts == list(TROUBLES)


def test_health_is_silent(tmp_path):
    check_firing(tmp_path, {}, [])


@pytest.mark.parametrize("alert", TROUBLES)
def test_a_trouble_fires_its_alert_and_no_other(tmp_path, alert):
    check_firing(tmp_path, TROUBLES[alert], [alert])


def test_no_series_at_all_is_a_trouble(tmp_path):
    check_firing(tmp_path, dict.fromkeys(HEALTHY), ["CaissonServiceMissing"])
