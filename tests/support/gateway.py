"""A real netgw and vault on the small internet, with host processes standing in for guests."""

import os
import queue
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dns.message
import dns.query
import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass

from caisson_bench.harness.namespaces import Namespace
from caisson_bench.harness.process_tree import family, proportional_bytes
from caisson_lib.base.guest_network import GATEWAY_ADDRESS
from caisson_lib.base.home import Home
from caisson_lib.rpc.caller import METADATA_KEY
from caisson_lib.settings import Settings
from caisson_netgw.namespaces.cleanup import remove_all
from caisson_proto.api.v1 import audit_pb2, scope_pb2, secret_pb2
from caisson_proto.api.v1.caller_pb2 import Caller
from caisson_proto.api.v1.route_pb2 import ROLE_ADMIN
from caisson_proto.netgw.v1 import network_pb2
from caisson_proto.vault.v1 import gateway_pb2, grant_pb2
from tests.support.policies import policy
from tests.support.testbed import addresses
from tests.support.testbed.ledger import eventually
from tests.support.testbed.listening import Listening
from tests.support.testbed.web import server_context

PATIENCE = 60
_ADMIN = ((METADATA_KEY, Caller(key_id="key_root", role=ROLE_ADMIN).SerializeToString()),)


class Service:
    """One process. Each RPC is a method that takes its request's fields."""

    def __init__(self, name, home, namespace, env, *contracts):
        self.home = home
        self.log = home.path / f"{name}.log"
        self._name, self._namespace, self._env = name, namespace, env
        self._methods = {
            method.name: descriptor_pool.Default().FindMethodByName(method.full_name)
            for contract in contracts
            for service in contract.DESCRIPTOR.services_by_name.values()
            for method in service.methods
        }
        self.process = None

    def start(self, command=None, **env):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("CAISSON_")}
        env = inherited | self._env | env | {"CAISSON_HOME": str(self.home.path)}
        with self._namespace.entered(), self.log.open("ab") as log:
            command = command or [sys.executable, "-m", f"caisson_{self._name}"]
            self.process = subprocess.Popen(command, env=env, stderr=log)
        assert eventually(lambda: self.process.poll() is not None or self._accepts())
        assert self.process.poll() is None, self.log.read_text()
        self._channel = grpc.insecure_channel(
            self.home.socket(self._name), [("grpc.use_local_subchannel_pool", 1)]
        )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self._channel.close()

    @contextmanager
    def killed(self, **env):
        self.kill()
        try:
            yield
        finally:
            self.start(**env)

    def resident_bytes(self):
        """Of all of its processes, with what they share counted once."""
        return proportional_bytes(self.process.pid)

    def descriptors(self):
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in family(self.process.pid))

    def _accepts(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return not probe.connect_ex(self.home.socket(self._name).removeprefix("unix:"))

    def __getattr__(self, name):
        method = self._methods[name]
        request = GetMessageClass(method.input_type)
        make = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        rpc = make(
            f"/{method.containing_service.full_name}/{name}",
            request.SerializeToString,
            GetMessageClass(method.output_type).FromString,
        )
        return lambda **fields: rpc(request(**fields), timeout=PATIENCE, metadata=_ADMIN)


@contextmanager
def netgw_in(namespace, folder, **env):
    """Not yet started."""
    home = Home(folder)
    home.prepare()
    netgw = Service("netgw", home, namespace, env, network_pb2)
    try:
        yield netgw
    finally:
        netgw.kill()
        remove_all(Settings(home=home))
        shutil.rmtree(home.runtime)


class Rig:
    def __init__(self, internet, netgw, vault, listening):
        self.internet = internet
        self.netgw = netgw
        self.vault = vault
        self.root = netgw.home.path / "root.pem"
        self.root.write_bytes(vault.GetAuthority().root_pem)
        self._listening = listening
        self._ports = iter(range(9000, 10000))

    def scripted(self, *, tls=True, protocols=("http/1.1",)):
        """An origin at api.test whose connections the test itself takes up."""
        port, accepted = next(self._ports), queue.Queue()
        context = server_context(self.internet.web.certificate, protocols)

        def hand_over(connection):
            connection = connection.dup()
            connection.settimeout(PATIENCE)
            accepted.put(context.wrap_socket(connection, server_side=True) if tls else connection)

        with self.internet.hosts.entered():
            self._listening.tcp(addresses.API, port, hand_over)
        return port, lambda: accepted.get(timeout=PATIENCE)


@contextmanager
def running_rig(internet, folder, database_url):
    env = {
        "CAISSON_DATABASE_URL": database_url,
        "CAISSON_NETGW_ALLOW_PRIVATE": str(addresses.PUBLIC),
        "CAISSON_NETGW_RESOLVERS": str([addresses.RESOLVER]),
        "CAISSON_NETGW_HOSTS": f'{{"Pinned.wild.test." = "{addresses.CDN}"}}',
        "CAISSON_NETGW_UPSTREAM_CA": str(internet.web.authority.root),
        "CAISSON_NETGW_MAX_CONNECTIONS_PER_SANDBOX": "64",
        "CAISSON_NETGW_MAX_PROXIES_PER_TENANT": "2",
        # Spares are refilled in the background, which would upset counts of descriptors.
        "CAISSON_NETGW_SPARE_NAMESPACES": "0",
    }
    with ExitStack() as stack:
        netgw = stack.enter_context(netgw_in(internet.worker, folder, **env))
        contracts = (audit_pb2, scope_pb2, secret_pb2, gateway_pb2, grant_pb2)
        vault = Service("vault", netgw.home, internet.worker, env, *contracts)
        stack.callback(vault.kill)
        vault.start()
        netgw.start()
        yield Rig(internet, netgw, vault, stack.enter_context(Listening()))


class Guest:
    """A network, in a scope of its own unless told, whose secret is TOKEN."""

    def __init__(self, rig, *allow, deny=(), scope=None, secret=None, bound=True, **limits):
        self.rig = rig
        self.id = secrets.token_hex(8)
        self.scope = scope or self.id
        self.value = f"tok_{secrets.token_hex(12)}"
        self._secrets = ["TOKEN"] if secret else []
        if secret:
            binding = secret if isinstance(secret, dict) else {"hosts": [secret]}
            rig.vault.SetSecret(
                name="TOKEN", scope=self.scope, value=self.value, binding=binding, **limits
            )
        grant = self._grant(allow, deny)
        self.placeholder = grant.placeholders.get("TOKEN")
        created = rig.netgw.CreateNetwork(sandbox_id=self.id, grant=grant if bound else None)
        self.namespace = Namespace(Path(created.namespace_path))

    def _grant(self, allow, deny):
        return self.rig.vault.IssueGrant(
            sandbox_id=self.id,
            scope=self.scope,
            worker_id="local",
            policy=policy(*allow, deny=deny),
            secrets=self._secrets,
        ).grant

    def set_policy(self, *allow, deny=()):
        self.rig.netgw.BindNetwork(sandbox_id=self.id, grant=self._grant(allow, deny))

    def proxies(self):
        """The processes below the fork server that hold its DNS listener."""
        with self.namespace.entered():
            listeners = Path("/proc/thread-self/net/udp").read_text().splitlines()[1:]
        (inode,) = [line.split()[9] for line in listeners if line.split()[1].endswith(":0035")]
        below = family(self.rig.netgw.process.pid)[2:]
        return [pid for pid in below if f"socket:[{inode}]" in _open_files(pid)]

    def proxy_pid(self):
        self.query("wake.test")
        (pid,) = self.proxies()
        return pid

    def query(self, name, kind="A", server=GATEWAY_ADDRESS, send=dns.query.udp):
        with self.namespace.entered():
            return send(dns.message.make_query(name, kind), server, timeout=PATIENCE)

    def resolve(self, name):
        return self.query(name).answer[0][0].address

    def connect(self, name, port, address=None):
        address = address or self.resolve(name)
        with self.namespace.entered():
            return socket.create_connection((address, port), PATIENCE)

    def tls(self, name, port=443, *, address=None, protocols=("http/1.1",), root=None):
        context = ssl.create_default_context(cafile=root or self.rig.root)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(protocols)
        return context.wrap_socket(self.connect(name, port, address), server_hostname=name)

    def curl(self, url, *options, name=None, port=443, check=True):
        name = name or url.split("/")[2]
        pin = f"{name}:{port}:{self.resolve(name)}"
        command = ["curl", "-qsS", "--noproxy", "*", "--cacert", self.rig.root, "--resolve", pin]
        with self.namespace.entered():
            done = subprocess.run([*command, *options, url], capture_output=True, timeout=PATIENCE)
        assert not check or not done.returncode, done.stderr
        return done.stdout

    @property
    def bearer(self):
        return "-H", f"Authorization: Bearer {self.placeholder}"

    def records(self, **fields):
        pages = self.rig.vault.ReadAudit(sandbox_id=self.id)
        return [
            record
            for page in pages
            for record in page.records
            if all(getattr(record, name) == wanted for name, wanted in fields.items())
        ]

    def recorded(self, **fields):
        found = eventually(lambda: self.records(**fields), 20)
        assert found, self.records()
        return found


def _open_files(pid):
    files = []
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            files.append(os.readlink(descriptor))
    return files


def receive(connection, until):
    """Reads a number of bytes, or up to and including a marker."""
    data = b""
    while len(data) < until if isinstance(until, int) else not data.endswith(until):
        piece = connection.recv(until - len(data) if isinstance(until, int) else 1)
        assert piece, data
        data += piece
    return data


def remainder(connection):
    """All that comes before the connection ends, however it does."""
    data = b""
    try:
        while piece := connection.recv(65536):
            data += piece
    except (ConnectionError, ssl.SSLError):
        pass
    return data
