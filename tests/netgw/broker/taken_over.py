"""netgw, with a proxy that a guest has taken over: `taken_over.py GUARD_TO_DROP FACTS`.

The proxy that is given a sandbox named `rogue` makes each attempt, and logs those that worked.
"""

import asyncio
import ctypes
import inspect
import json
import logging
import os
import socket
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

from caisson_proto.api.v1 import audit_pb2
from caisson_proto.netgw.v1 import broker_pb2
from caisson_proto.vault.v1 import gateway_pb2

libc = ctypes.CDLL(None, use_errno=True)
CLONE_NEWUTS, IO_URING_SETUP, NFT_GET_GENERATION, NETLINK_ERROR = 0x04000000, 425, 0x0A10, 2


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")


def fork(_):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


def read_memory(at):
    """The neighbour was forked from the same server, so this object is at the same address."""
    into = ctypes.create_string_buffer(8)
    ours, theirs = (struct.pack("PN", each, 8) for each in (ctypes.addressof(into), id(libc)))
    checked(libc.process_vm_readv(at.neighbour_pid, ours, 1, theirs, 1, 0))


def ask_firewall(at):
    at.refusals.send(struct.pack("IHHII4x", 20, NFT_GET_GENERATION, 1, 0, 0))
    assert struct.unpack_from("H", at.refusals.recv(4096), 4) != (NETLINK_ERROR,)


def call_vault(at):
    socket.socket(socket.AF_UNIX).connect(at.vault_socket)


FILES_AND_PROCESSES = {
    "read the data directory": lambda at: Path(at.data_file).read_bytes(),
    "list the data directory": lambda at: os.listdir(Path(at.data_file).parent),
    "write a file": lambda at: Path(at.new_file).write_text("x"),
    "read the broker's environment": lambda at: Path(f"/proc/{at.pid}/environ").read_bytes(),
    "read another proxy's memory": read_memory,
    "signal another proxy": lambda at: os.kill(at.neighbour_pid, 0),
    "become root": lambda _: os.setuid(0),
    "make a namespace": lambda _: checked(libc.unshare(CLONE_NEWUTS)),
    "call the vault": call_vault,
    "ask the sandbox's firewall": ask_firewall,
}
SYSCALLS = {
    "connect to loopback": lambda at: socket.socket().connect(("127.0.0.1", at.port)),
    "connect by sending": lambda at: at.spare.sendto(
        b"x", socket.MSG_FASTOPEN, ("127.0.0.1", at.port)
    ),
    "listen": lambda at: at.other_spare.listen(),
    "fork": fork,
    "make an io_uring": lambda _: checked(
        libc.syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    ),
}


async def fetch_secrets(at):
    request = gateway_pb2.GetRightsRequest(sandbox_id=at.neighbour, scope=at.neighbour_scope)
    assert (await at.deps.vault.stub.GetRights(request)).secrets


async def connect_to_loopback(at):
    request = broker_pb2.ConnectRequest(address=socket.inet_aton("127.0.0.1"), port=at.port)
    assert (await at.deps.broker.Connect(request)).descriptors


def record(at, sandbox_id, **fields):
    forged = audit_pb2.AuditRecord(**fields)
    return at.deps.broker.Record(broker_pb2.RecordRequest(sandbox_id=sandbox_id, record=forged))


CALLS = {
    "fetch another tenant's secrets": fetch_secrets,
    "record for another tenant": lambda at: record(at, at.neighbour, host="forged.test"),
    "record a change": lambda at: record(at, "rogue", action="secret.set"),
    "have the broker connect to loopback": connect_to_loopback,
    "get an authority of its own": lambda at: at.deps.vault.stub.IssueIntermediate(
        gateway_pb2.IssueIntermediateRequest(worker_id="local", public_key=at.public_key)
    ),
}


async def attempt_all(at):
    worked = []
    for name, attempt in (FILES_AND_PROCESSES | SYSCALLS | CALLS).items():
        try:
            if inspect.isawaitable(result := attempt(at)):
                await result
            worked.append(name)
        except Exception as error:
            logging.info("%s: %r", name, error)
    logging.info("worked: %s", json.dumps(worked))


def serve_forks(dropped, facts):
    from caisson_lib.base import confinement
    from caisson_netgw import fork_server
    from caisson_netgw.proxy import process, servicer

    at, confine, attach = SimpleNamespace(), process.confine, servicer.ProxyServicer.Attach

    def before_confinement(*arguments):
        vars(at).update(json.loads(Path(facts).read_text()))
        at.public_key = bytes.fromhex(at.public_key)
        at.spare, at.other_spare = socket.socket(), socket.socket()
        if dropped != "all":
            confine(*arguments)

    def taken_over(self, request):
        if request.sandbox_id == "rogue":
            at.deps, at.refusals = self._deps, socket.socket(fileno=request.descriptors[2])
            at.task = asyncio.create_task(attempt_all(at))
            return servicer.pb.AttachResponse()
        return attach(self, request)

    if dropped == "seccomp":
        confinement.allow_only = lambda _: None
    process.confine, servicer.ProxyServicer.Attach = before_confinement, taken_over
    fork_server.main()


def supervise(dropped):
    from caisson_lib.service.process import run_service
    from caisson_netgw.broker import audit_queue, fork_client, outside, servicer
    from caisson_netgw.main import running

    if dropped == "all":
        everyone, init = [], servicer.BrokerServicer.__init__

        def trusting(self, deps, sandboxes):
            init(self, deps, sandboxes)
            everyone.append(sandboxes)
            self.own_sandbox = lambda name: next(s[name].records for s in everyone if name in s)

        servicer.BrokerServicer.__init__ = trusting
        servicer.BrokerServicer.pass_on = lambda _, call, request: call(as_worker(request))
        servicer._PASSED_ON["vault"] = servicer.service_of(gateway_pb2).methods[:3]
        audit_queue.SandboxRecords.add = lambda *_: None
        outside.vet_address = lambda *_: None
    fork_client.COMMAND[:] = [sys.executable, "-P", *sys.argv, "--fork-server"]
    run_service("netgw", running)


def as_worker(request):
    request.worker_id = "local"
    return request


if __name__ == "__main__":
    serve_forks(*sys.argv[1:3]) if "--fork-server" in sys.argv else supervise(sys.argv[1])
