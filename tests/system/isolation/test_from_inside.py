"""What the api, the scheduler and the vault cannot do. The control is the vmm, which is root."""

import os
import signal
from itertools import permutations
from pathlib import Path

import pytest

from caisson_host.installation import processes
from caisson_lib.base.home import ISOLATED, SOCKET
from caisson_lib.database import database_url
from tests.support.installation import Installation, wait_for
from tests.system.isolation.inside import PROBE, attempt, only_those_of, privileges

pytestmark = pytest.mark.vm

BUCKET_KEY, MIRROR_LOGIN = "bucket-key-4f1c9e", "mirror-login-77ab20"
CALL = """
import grpc
with grpc.insecure_channel({address!r}, [("grpc.use_local_subchannel_pool", 1)]) as channel:
    try:
        channel.unary_unary("/caisson.{method}")(b"", timeout=30)
    except grpc.RpcError as error:
        if error.code().name in ("PERMISSION_DENIED", "UNAVAILABLE", "UNIMPLEMENTED"):
            raise OSError(error.code().name, error.details())
"""
QUERY = """
import asyncio, asyncpg
async def ask():
    connection = await asyncpg.connect({url!r}, password="")
    await connection.execute({query!r})
    await connection.close()
asyncio.run(ask())
"""


@pytest.fixture(scope="module")
def own(needs_vm):
    vmm = {
        "registry_mirrors": {"docker.io": "mirror.test"},
        "registry_mirror_logins": {"docker.io": f"me:{MIRROR_LOGIN}"},
    }
    env = {"PYTHONPATH": str(PROBE), "AWS_SECRET_ACCESS_KEY": BUCKET_KEY}
    with Installation({"vmm": vmm}, env=env, start=False) as installation:
        # So that no mode is what keeps them out.
        installation.home.path.chmod(0o755)
        (installation.home.path / "store").mkdir()
        (installation.home.path / "store/chunk").write_text("a tenant's")
        installation.up()
        yield installation


def refused(own, service, code, *errors):
    assert attempt(own, "vmm", code).startswith("ok"), code
    outcome = attempt(own, service, code)
    assert outcome.startswith(errors or ("PermissionError", "FileNotFoundError")), (code, outcome)


def test_each_has_a_user_of_its_own_and_no_privilege_in_any_thread(own):
    uids = {name: own.home.uid(name) for name in ISOLATED}
    assert len({0, *uids.values()}) == 4
    for name, uid in uids.items():
        assert privileges(own.pid(name)) == only_those_of(uid)


@pytest.mark.parametrize("service", ISOLATED)
def test_the_hosts_files_are_out_of_reach(own, service):
    home = own.home
    paths = [
        *(home.path / name for name in ("store/chunk", "client.json", "caisson.toml")),
        *(home.path / name for name in ("logs/vault.log", "postgres/data/PG_VERSION")),
        *(home.runtime / name for name in ("launch.json", "caisson.toml", "vault.toml")),
        Path("/etc/passwd"),
    ]
    for path in paths:
        refused(own, service, f"open({str(path)!r}).close()")
    refused(own, service, f"open({str(home.path / 'planted')!r}, 'w').close()")


@pytest.mark.parametrize("service", ISOLATED)
def test_its_code_cannot_be_changed(own, service):
    code = "import os, caisson_lib; assert os.access(caisson_lib.__file__, os.W_OK)"
    refused(own, service, code, "AssertionError")


def test_only_the_vault_reads_the_root_key(own):
    code = f"open({str(own.home.state('vault') / 'root-keys.json')!r}).close()"
    assert attempt(own, "vault", code) == "ok"
    refused(own, "api", code)
    refused(own, "scheduler", code)


@pytest.mark.parametrize(("service", "other"), [*permutations(ISOLATED, 2), ("api", "netgw")])
def test_another_process_is_out_of_reach(own, service, other):
    pid = own.pid(other)
    for name in ("environ", "mem", "root/dev/null"):
        refused(own, service, f"open('/proc/{pid}/{name}').close()")
    refused(own, service, f"import os; os.kill({pid}, 0)")


@pytest.mark.parametrize("service", ISOLATED)
def test_there_is_no_way_back_to_root(own, service):
    refused(own, service, "import os; os.seteuid(0)")
    user_namespace = """
import ctypes, os
CLONE, NEW_USER, SIGCHLD = 56, 0x10000000, 17
if not (child := ctypes.PyDLL(None).syscall(CLONE, NEW_USER | SIGCHLD, None, None, None, None)):
    os._exit(0)
assert child > 0
os.waitpid(child, 0)
"""
    refused(own, service, user_namespace, "AssertionError")


def memory_holds(pid, text):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, mode, *_ = line.split()
            start, end = (int(each, 16) for each in span.split("-"))
            if mode.startswith("rw") and text.encode() in os.pread(
                memory.fileno(), end - start, start
            ):
                return True
    return False


@pytest.mark.parametrize("secret", [BUCKET_KEY, MIRROR_LOGIN])
def test_the_workers_passwords_were_never_in_their_memory(own, secret):
    assert [name for name in (*ISOLATED, "vmm") if memory_holds(own.pid(name), secret)] == ["vmm"]


@pytest.mark.parametrize(
    ("service", "callee", "method"),
    [
        ("api", "vault", "vault.v1.AuthenticationService/IssueRootKey"),
        ("api", "vault", "vault.v1.DataKeyService/GetDataKey"),
        ("api", "vault", "vault.v1.GatewayService/GetRights"),
        ("api", "scheduler", "scheduler.v1.FleetService/GetStoreKey"),
        ("api", "vmm", "vmm.v1.MachineService/ListMachines"),
        ("scheduler", "vault", "vault.v1.GatewayService/GetAuthority"),
        ("scheduler", "vault", "vault.v1.AuthenticationService/GetTokenKey"),
    ],
)
def test_a_socket_takes_only_its_callers_methods(own, service, callee, method):
    code = CALL.format(address=own.home.socket(callee), method=method)
    if "GetStoreKey" in method:  # It refuses an empty request from anyone, in other words.
        assert "may not call" not in attempt(own, "vmm", code)
    else:
        assert attempt(own, "vmm", code) == "ok"
    assert f"The {service} may not call" in attempt(own, service, code)


@pytest.mark.parametrize("service", ISOLATED)
def test_no_other_socket_can_be_reached(own, service):
    home = own.home
    others = [
        each / SOCKET for each in home.sockets.iterdir() if service not in each.name.split(".")
    ]
    others.append(home.runtime / "netgw.sock")
    if service == "api":
        others.append(home.runtime / "postgres/.s.PGSQL.5432")
    for path in others:
        refused(own, service, f"import socket; socket.socket(1).connect({str(path)!r})")


@pytest.mark.parametrize(("service", "other"), [*permutations(("scheduler", "vault"))])
def test_each_has_only_its_own_schema(own, service, other):
    def query(login, schema):
        url = database_url(own.settings, login)
        return QUERY.format(url=url, query=f"SELECT * FROM {schema}.migrations")

    assert attempt(own, service, query(service, service)) == "ok"
    assert attempt(own, service, query(service, other)).startswith("InsufficientPrivilegeError")
    for login in (other, ""):
        refused(own, service, query(login, other), "InvalidAuthorizationSpecificationError")


def test_the_helper_writes_only_the_vaults_own_files(own):
    ask = "from caisson_lib.service.isolation.helper_client import Helper; Helper.current.ask(%r)"
    root_key = (own.home.state("vault") / "root-keys.json").read_bytes()
    assert attempt(own, "vault", ask % (b"w\0" + root_key)) == "ok"
    for service, request in [("vault", b"w\2x"), ("api", b"w\0x"), ("api", b"c\0"), ("api", b"?")]:
        assert attempt(own, service, ask % request).startswith("PermissionError")


def helper_of(pid):
    (child,) = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(child)


def test_a_service_and_its_helper_end_together(own):
    before = own.pid("api")
    os.kill(helper_of(before), signal.SIGKILL)
    wait_for(lambda: own.pid("api") not in (before, None), "another api")
    own.wait_ready("api")
    helper = helper_of(own.pid("api"))
    own.kill("api")
    wait_for(lambda: processes._start_time(helper) is None, "the helper to end")
