"""How a command is started: its group, its login shell, its size and its memory."""

import signal
import time

from caisson_lib.base.errors import Reason
from tests.support.guest import collect, read_until, refused
from tests.support.installation import wait_for

PATH = "/opt/it's mine:/usr/bin:/bin"


def test_setsid_is_waited_for_signalled_and_timed_out(guest):
    outcome = guest.run(["setsid", "sh", "-c", "sleep 0.3; echo hi; exit 3"])
    assert (outcome.stdout, outcome.exit.code) == (b"hi\n", 3)
    events = guest.events(["setsid", "sh", "-c", "echo ready; sleep 1000"])
    pid = next(events).started
    read_until(events, b"ready")
    guest.call("SignalProcess", pid=pid, signal=signal.SIGTERM)
    assert collect(events).exit.signal == signal.SIGTERM
    assert guest.run(["setsid", "sleep", "1000"], timeout_ms=300).exit.timed_out


def test_kill_0_reaches_the_commands_own_processes_alone(guest):
    bystander = guest.start(["sleep", "1000"])
    assert guest.sh("sleep 1000 & trap '' TERM; kill 0; wait $!; echo $?") == "143"
    assert not guest.process(bystander).HasField("exit")
    guest.kill(bystander)


def test_a_login_shell_keeps_the_given_path(guest):
    assert guest.sh(["bash", "-lc", 'echo "$PATH"'], env={"PATH": PATH}) == PATH
    assert guest.sh("sh -lc 'echo \"$PATH\"'", env={"PATH": PATH}, user="root") == PATH
    size = {"columns": 200, "rows": 30}
    typed = guest.sh(["bash", "-lic", 'echo "<$PATH>"'], env={"PATH": PATH}, terminal=size)
    assert f"<{PATH}>" in typed
    assert guest.sh(["bash", "-lc", "echo $PATH"]).startswith("/home/user/.local/bin:")
    assert "/opt" not in guest.sh("sudo -i printenv PATH", env={"PATH": PATH})


def test_a_login_shell_keeps_whatever_the_profile_sets_and_scripts_can_add_to_it(guest):
    original = guest.read("/etc/profile")
    guest.write("/etc/profile", b"export PAGER=less\n" + original, user="root")
    guest.write("/etc/profile.d/tool.sh", b"PATH=/tool:$PATH\n", user="root")
    try:
        said = guest.sh(["sh", "-lc", 'echo "$PAGER $PATH"'], env={"PAGER": "cat", "PATH": PATH})
        assert said == f"cat /tool:{PATH}"
    finally:
        guest.write("/etc/profile", original, user="root")
        guest.call("RemoveFile", path="/etc/profile.d/tool.sh", user="root")


def test_a_long_script_runs_with_its_input_and_too_long_a_one_is_refused(guest):
    script = f"wc -c <<'END'\n{'x' * 140_000}\nEND\ncat"
    pid = guest.start(["/bin/bash", "-c", script], open_stdin=True)
    guest.call("SendInput", pid=pid, data=b"typed", close=True)
    assert collect(guest.attach(pid)).stdout == b"140001\ntyped"
    with refused(Reason.INVALID_ARGUMENT, "together they may take"):
        guest.run("#" * 3_000_000)


def test_a_kill_for_memory_marks_its_own_command_whatever_its_status(guest):
    bystander = guest.start("cat; kill -9 $$", open_stdin=True)
    ended = guest.run("tail /dev/zero | cat").exit
    assert (ended.code, ended.out_of_memory) == (0, True)
    guest.call("SendInput", pid=bystander, close=True)
    assert not collect(guest.attach(bystander)).exit.out_of_memory
    assert not guest.run("true").exit.out_of_memory


def test_work_in_a_cgroup_that_is_no_commands_is_use(fresh):
    def idle_seconds():
        return fresh.worker.status(fresh.ref).idle_seconds

    # A fifth of a CPU is too little for the whole guest's figure to tell.
    setup = "cd /sys/fs/cgroup; mkdir own; echo 20000 > own/cpu.max; echo $$ > own/cgroup.procs"
    fresh.sh(f"sh -ec '{setup}; while :; do :; done' >/dev/null 2>&1 &", user="root")
    time.sleep(5)
    assert idle_seconds() == 0
    fresh.sh("echo 1 > /sys/fs/cgroup/own/cgroup.kill", user="root")
    wait_for(lambda: idle_seconds() > 1, "idleness")
