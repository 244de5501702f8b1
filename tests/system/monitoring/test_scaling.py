"""The rules that size a node group, in promtool. `tests/system/observability` has real series."""

import json

import pytest

from tests.support.prometheus import MONITORING, promtool

pytestmark = pytest.mark.download


@pytest.mark.parametrize(
    ("workers", "room", "for_room", "for_quota", "wanted"),
    [
        (4, 400, 0, 0, 1),
        (4, 100, 0, 0, 4),
        (4, 60, 0, 0, 5),
        (4, 0, 300, 0, 9),
        (4, 100, 0, 900, 4),
        (0, 0, 0, 0, 1),
    ],
)
def test_workers_wanted(tmp_path, workers, room, for_room, for_quota, wanted):
    """Each worker has room for 100, and two schedulers report the same fleet."""
    values = {
        "caisson_serving_workers{%s}": workers,
        "caisson_fleet_empty_room_bytes{%s}": 100 * workers,
        "caisson_fleet_room_bytes{%s}": room,
        'caisson_queue_memory_bytes{%s, waits_for="room"}': for_room,
        'caisson_queue_memory_bytes{%s, waits_for="quota"}': for_quota,
    }
    series = [
        {"series": name % f'instance="{replica}"', "values": f"{value}+0x5"}
        for name, value in values.items()
        for replica in "ab"
    ]
    name = "caisson:workers_wanted"
    check = {"expr": name, "eval_time": "5m", "exp_samples": [{"labels": name, "value": wanted}]}
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    file = tmp_path / "case.yml"
    file.write_text(json.dumps({"rule_files": [str(MONITORING / "scaling.yml")], "tests": [case]}))
    promtool("test", "rules", file)
