"""What the `docker` template adds to `base`: Debian's Docker, and how it starts without systemd."""

import json

from caisson_guest import containers
from caisson_guest.model import paths
from caisson_proto.api.v1.process_pb2 import Command
from caisson_proto.vmm.v1.storage_pb2 import Startup

PACKAGES = ("docker.io", "docker-cli", "docker-buildx", "docker-compose")

_START_PATH = "/usr/local/sbin/start-docker"
_EXPORT_PATH = "export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"
_CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
_DAEMON = {
    "containerd": _CONTAINERD_SOCKET,
    # overlay2 cannot keep its layers on the sandbox's root, which is overlayfs itself.
    "data-root": f"{paths.DISK}/docker",
    "storage-driver": "overlay2",
    # So that containers share the commands' memory limit, and are frozen with them.
    "cgroup-parent": "/commands/docker",
}
_CONTAINERD = f"""\
version = 2
root = "{paths.DISK}/containerd"
disabled_plugins = ["io.containerd.grpc.v1.cri"]
"""
_START = f"""\
#!/bin/sh -e
# Runs dockerd in the foreground, after containerd, for which dockerd itself waits too briefly.
{_EXPORT_PATH}
# As systemd's units have it: a container that runs out of memory must not end the daemons.
echo -500 > /proc/self/oom_score_adj
# Where `service docker` looks for the daemon.
echo $$ > /run/docker-ssd.pid
if ! pidof -q containerd; then
    rm -f {_CONTAINERD_SOCKET}
    containerd --log-level warn &
    until [ -S {_CONTAINERD_SOCKET} ]; do
        kill -0 $!
        sleep 0.2
    done
fi
exec dockerd "$@"
"""
SCRIPT = f"""
usermod --append --groups docker user
mkdir -p /etc/docker
cat > /etc/docker/daemon.json <<'END'
{json.dumps(_DAEMON, indent=2)}
END
cat > /etc/containerd/config.toml <<'END'
{_CONTAINERD}END
cat > {_START_PATH} <<'END'
{_START}END
chmod 755 {_START_PATH}
# dockerd and containerd find this before Debian's runc, and containers then trust the gateway.
ln -s {containers.PROGRAM} /usr/local/sbin/runc
echo '{_EXPORT_PATH}' >> /etc/default/docker
"""
STARTUP = Startup(
    start=Command(argv=[_START_PATH], user="root"),
    # The socket is there long before the daemon answers, and the request waits until it does.
    ready=Command(
        argv=["curl", "-fsS", "--unix-socket", "/run/docker.sock", "http://docker/_ping"],
        user="root",
    ),
)
