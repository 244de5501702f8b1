"""What `caisson doctor` says of one member of a cluster."""

import asyncio
import os
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from grpc_health.v1 import health_pb2, health_pb2_grpc

from caisson_host.doctor.database import database_finding
from caisson_host.doctor.requirements import requirements
from caisson_host.doctor.tls import tls_findings
from caisson_host.installation import health
from caisson_host.model.findings import Finding, check
from caisson_host.services.root_key import root_key_finding
from caisson_host.services.store import store_findings
from caisson_host.services.vmm import check_can_join, choose_driver
from caisson_lib.base.errors import CaissonError
from caisson_lib.cluster.credentials import Credentials
from caisson_lib.cluster.identity import Identity, Kind
from caisson_lib.cluster.lease import LeaseFile
from caisson_lib.rpc.channels import ChannelTls
from caisson_lib.rpc.dial import dial
from caisson_lib.rpc.transport import worker_folder
from caisson_lib.settings import Settings, SettingsError

ANSWER_SECONDS = 5.0


def cluster_findings(settings: Settings) -> Iterator[Finding]:
    cluster = settings.cluster
    if cluster.tls_dir:
        fix = "Run `caisson cluster init`, and give this service its folder."
        if held := (yield from _certificate(cluster.tls_dir, fix)):
            yield _service(settings, held.info.identity.kind)
            yield from _peers(settings, held)
            if held.info.identity.kind is Kind.API:
                yield from tls_findings(settings.api)
            if held.info.identity.kind is Kind.VAULT:
                yield root_key_finding(settings)
        if url := settings.database_url.get_secret_value():
            yield database_finding(url)
    elif cluster.join_token_file or os.path.exists(worker_folder(settings)):
        yield from _worker(settings)
    else:
        fix = "Set cluster.tls_dir for a control service, or cluster.join_token_file for a worker."
        yield Finding("cluster", "failed", "the settings name no member", fix)


def _worker(settings: Settings) -> Iterator[Finding]:
    yield from requirements(settings)
    if os.geteuid() != 0:
        return
    with suppress(SettingsError):  # The finding `driver` has said so.
        try:
            check_can_join(settings, choose_driver(settings.vmm).emulated)
        except SystemExit as refusal:
            yield Finding("cluster", "failed", "this host cannot be a worker", str(refusal))
    if settings.store.url:
        yield from store_findings(settings)
    yield from (_service(settings, name) for name in ("netgw", "vmm"))
    fix = "Put a token from `caisson worker token` in cluster.join_token_file."
    if held := (yield from _certificate(worker_folder(settings), fix)):
        yield from _peers(settings, held)
        fix = "See the vmm's log, and `caisson worker ls`."
        yield check("lease", LeaseFile(settings.home).holds(), "holds", "has lapsed", fix)


def _certificate(folder: Path, fix: str) -> Generator[Finding, None, Credentials | None]:
    """Returns it, if it can be used."""
    try:
        held = Credentials.read(folder)
    except (OSError, ValueError) as error:
        yield Finding("certificate", "failed", f"cannot be used: {error}", fix)
        return None
    name, expires = held.info.identity.host_name, held.info.expires
    end, valid = f"{datetime.fromtimestamp(expires, UTC):%Y-%m-%d %H:%M} UTC", time.time() < expires
    yield check("certificate", valid, f"{name}, until {end}", f"expired at {end}", fix)
    return held if valid else None


def _service(settings: Settings, name: str) -> Finding:
    return check(
        name,
        health.is_serving(settings.home, name),
        "serving",
        f"does not answer in {settings.home.runtime}",
        "See its log. This command needs its user, CAISSON_HOME and CAISSON_RUNTIME_DIR.",
    )


def _peers(settings: Settings, held: Credentials) -> Iterator[Finding]:
    callees = {Kind.VAULT: (), Kind.SCHEDULER: (Kind.VAULT,)}
    for kind in callees.get(held.info.identity.kind, (Kind.SCHEDULER, Kind.VAULT)):
        target = settings.cluster.target(kind)
        yield check(
            f"cluster.{kind}",
            asyncio.run(_answers(target, kind, held)),
            f"a replica answers at {target}",
            f"no replica answers at {target}",
            "Check that one runs, that its port is open, and that it has the same authority.",
        )


async def _answers(target: str, kind: Kind, held: Credentials) -> bool:
    tls = ChannelTls(lambda: held, Identity(kind).host_name, replicated=True)
    async with dial(target, kind, tls) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            answer = await stub.Check(health_pb2.HealthCheckRequest(), timeout=ANSWER_SECONDS)
        except CaissonError:
            return False
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)
