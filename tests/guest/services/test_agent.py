"""What a command finds around it."""

from caisson_lib.base.errors import Reason
from tests.support.guest import Guest, collect, read_until, refused


def test_it_looks_like_an_ordinary_machine(guest):
    script = """
        set -e
        id -un; pwd; sudo id -un; stat -c %a /tmp /dev/shm
        getent hosts $(uname -n) | cut -d' ' -f1; cat /etc/hostname /etc/resolv.conf
        unshare --user --map-root-user --mount id -u
        echo out > /dev/stdout; ls /proc/$$/fd
    """
    outcome = guest.run(script)
    assert (outcome.exit.code, outcome.stderr) == (0, b"")
    assert outcome.stdout.decode().split() == [
        *("user", "/home/user", "root", "1777", "1777", "127.0.1.1", guest.ref.sandbox_id),
        *("nameserver", "169.254.100.1", "0", "out", "0", "1", "2"),
    ]


def test_a_command_inherits_none_of_the_agents_powers_or_signal_state(guest):
    lines = guest.sh(["cat", "/proc/self/status"]).splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    assert len(set(status["Uid"])) == len(set(status["Gid"])) == 1 and status["Uid"][0] != "0"
    assert int(status["CapPrm"][0], 16) == int(status["SigBlk"][0], 16) == 0
    # Signals 32 and 33 are libc's own.
    assert int(status["SigIgn"][0], 16) & ~(0b11 << 31) == 0


def test_a_folder_of_the_template_can_be_renamed(guest):
    guest.call("MoveFile", path="/usr/share/perl5", destination="/usr/share/moved", user="root")
    assert guest.list("/usr/share/moved")


def test_the_agent_serves_only_the_host(guest):
    # Were this accepted, it would replace the host's connection and so end this very call.
    script = "exec 3<>/dev/tcp/169.254.100.2/49982; cat <&3; echo closed"
    assert guest.sh(["bash", "-c", script]) == "closed"


def test_signals_and_orphans_do_not_trouble_init(guest):
    guest.sh("for s in INT TERM HUP STOP KILL; do kill -s $s 1; done", user="root")
    guest.sh("for i in 1 2 3; do (true &); done; sleep 0.2")
    assert ") Z " not in guest.sh("cat /proc/[0-9]*/stat; true")


def test_a_warmup_leaves_no_trace(worker):
    with worker.machine(binding=None) as ref:
        pooled = Guest(worker, ref)
        assert not pooled.call("ListProcesses").processes
        assert not pooled.list("/dev/shm")


def test_forks_of_a_running_process_share_no_random_bytes(worker, fresh):
    script = "echo ready; read _; head -c 16 /dev/urandom | od -An -tx1"
    events = fresh.events(script, open_stdin=True)
    pid = next(events).started
    read_until(events, b"ready")
    fresh.sh("echo 10.0.0.1 mine >> /etc/hosts", user="root")
    snapshot = worker.snapshot(fresh.ref)
    outputs = set()
    for _ in range(2):
        with worker.machine(snapshot_id=snapshot) as ref:
            fork = Guest(worker, ref)
            fork.call("SendInput", pid=pid, data=b"\n")
            outputs.add(collect(fork.attach(pid)).stdout)
            hosts = fork.read("/etc/hosts").decode().split()
            assert {"mine", ref.sandbox_id} <= set(hosts) and fresh.ref.sandbox_id not in hosts
    assert len(outputs) == 2 and all(output.startswith(b"ready\n ") for output in outputs)


def test_a_fresh_volume_is_empty_and_the_users(worker):
    worker.call("FormatVolume", revision_id="freshvolume", size_mib=32)
    volumes = [{"path": "/home/user/new/data", "revision_id": "freshvolume"}]
    with worker.machine(volumes=volumes) as ref:
        guest = Guest(worker, ref)
        assert guest.list("new/data") == []
        guest.write("new/folder/file", b"crossed")
        guest.call("MoveFile", path="new/folder", destination="new/data/folder")
        assert guest.read("new/data/folder/file") == b"crossed"
        with refused(Reason.FILE_NOT_FOUND):
            guest.list("new/folder")
