import json
import time
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from caisson_host.model.findings import Finding
from caisson_host.trial.report import Report, StepResult, problem_lines, redact
from caisson_host.trial.run import run_step
from caisson_host.trial.settings import trial_settings, untried
from caisson_lib.base.home import Home
from caisson_lib.settings import parse_settings

USER = Home(Path("/data"))
WORKER = """
database_url = "postgresql://me:hunter2@db.test/caisson"
otlp_endpoint = "http://collector.test:4317"
metrics = {port = 9470}
store = {url = "s3://the-bucket"}
vault = {root_key_file = "keys.json"}
cluster = {scheduler = "control.test", vault = "control.test", join_token_file = "token"}
netgw = {upstream_proxy = "http://proxy.test:3128", allow_private = ["10.0.0.0/8"]}
scheduler = {default_memory_mib = 1024}
[vmm]
driver = "qemu"
firecracker_dir = "programs"
disk_reserve_mib = 100
registry_mirrors = {"docker.io" = "mirror.test"}
registry_mirror_logins = {"docker.io" = "me:hunter2"}
"""


def derived(user):
    text = trial_settings(user, Path("/root.pem"))
    return parse_settings(Home(Path("/elsewhere")), text, {})


def test_the_trial_takes_how_vms_run_and_no_state_or_peer():
    user = parse_settings(USER, WORKER, {})
    own, default = derived(user), parse_settings(USER, "", {})
    assert own.vmm == user.vmm.model_copy(
        update={
            "cache_dir": Path("/data/cache"),
            "disk_reserve_mib": 200,
            "registry_mirror_logins": {},
        }
    )
    assert own.vmm.keep_free_bytes == user.vmm.disk_reserve_mib << 20
    assert own.scheduler.default_memory_mib == 1024
    for name in ("database_url", "otlp_endpoint", "metrics", "store", "vault", "cluster"):
        assert getattr(own, name) == getattr(default, name) != getattr(user, name)
    assert not own.netgw.upstream_proxy and own.api.host.is_loopback
    assert list(map(str, own.netgw.allow_private)) == ["127.0.0.1/32"]
    assert untried(user) == ["database_url", "store.url", "netgw.upstream_proxy", "the cluster"]
    assert untried(default) == []


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
@example("a\x7f")
def test_any_data_directory_keeps_its_image_cache(name):
    user = parse_settings(Home(Path("/data", name)), "", {})
    assert derived(user).image_cache == user.image_cache


@given(st.text("abc:@%!$", min_size=1), st.text())
def test_no_login_key_or_control_character_is_reported(password, other):
    key = "0123456789abcdef" * 3
    leak = f"http://me:hunter2{password}@mirror.test/debian caisson_{key} \x1b[2J{other}"
    report = Report({"fact": leak}, [Finding("store", "failed", leak, leak)])
    report.steps.append(StepResult("start", "failed", 1, leak))
    report.logs["vmm"] = [leak]
    for text in (report.as_text(), report.as_json()):
        assert "hunter2" not in text and key not in text
        assert "http://***@mirror.test/debian" in text
    assert report.as_text().replace("\n", "").isprintable()
    assert json.loads(report.as_json())["facts"]["fact"] == redact(leak)


def test_a_log_is_cut_down_to_what_went_wrong():
    trace = "Traceback\n" + "  File\n    call()\n" * 50 + "OSError: full"
    entries = [
        {"level": "info", "message": "started"},
        {"time": 1, "level": "error", "message": "call failed", "exception": trace},
        {"time": 2, "level": "error", "message": "call failed", "exception": trace},
    ]
    plain = ["\n", "[1] LOG: ready\n", "  FROM pg_class\n", "7\n", "[1] FATAL: no space\n"]
    assert problem_lines([*map(json.dumps, entries), *plain]) == [
        "call failed exception=call() File call() OSError: full",
        "7",
        "[1] FATAL: no space",
    ]


@pytest.mark.parametrize("status", ["failed", "interrupted", "skipped"])
def test_it_passes_only_with_every_step_and_no_failed_finding(status):
    good, warning = [StepResult("start", "ok")], Finding("driver", "warning", "")
    assert Report({}, [warning], good).passed
    assert not Report({}, [Finding("store", "failed", "")], good).passed
    assert not Report({}, [], [*good, StepResult("fork", status)]).passed
    assert not Report({}, [], []).passed


# pytest-timeout's usual method needs the alarm too.
@pytest.mark.timeout(method="thread")
def test_a_step_that_hangs_and_retries_fails():
    def hang():
        while True:
            try:
                time.sleep(60)
            except Exception:
                continue

    report = Report({}, [])
    run_step(report, "resume", hang, timeout=0.05)
    assert [(s.status, s.error) for s in report.steps] == [
        ("failed", "It did not end within 0.05 s.")
    ]
