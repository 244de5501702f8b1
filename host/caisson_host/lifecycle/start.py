"""`caisson up`: starts the supervisor, and waits until the installation takes calls."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import click
import grpc

from caisson_host.doctor.lost_sandboxes import lost_findings
from caisson_host.doctor.requirements import EMULATION_WARNING, unmet_requirements
from caisson_host.doctor.tls import checked_key_pair, tls_findings
from caisson_host.installation import health, ports, processes
from caisson_host.installation.client_file import ClientFile
from caisson_host.installation.control import ready_mark, say, start_stop_lock
from caisson_host.installation.launch import Launch
from caisson_host.installation.local_client import local_client
from caisson_host.installation.log_files import last_line, log_path, open_log
from caisson_host.installation.supervisor import failures_path
from caisson_host.services.root_key import require_root_key
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings, SettingsError
from caisson_lib.settings.api import authority
from caisson_proto.api.v1.worker_pb2 import Worker
from caisson_proto.vault.v1.authentication_pb2 import AuthenticateRequest, IssueRootKeyRequest
from caisson_proto.vault.v1.authentication_pb2_grpc import AuthenticationServiceStub

T = TypeVar("T")

_CHILDREN = (processes.POSTGRES, *processes.SERVICES)
_FAILURES_ALLOWED = 1
_PROGRESS_SECONDS = 30.0
_GIVE_UP_SECONDS = 900.0


def start(launch: Launch, insist: bool = False) -> subprocess.Popen[bytes] | None:
    """Gives the supervisor, or None if one ran already. `insist` refuses other settings."""
    home = launch.home
    if launch.settings.cluster.enabled:
        raise click.ClickException(
            "These settings are a cluster's. Run each of its services with `caisson serve`."
        )
    if unmet := unmet_requirements(launch.settings):
        raise click.ClickException("\n".join(["Caisson cannot start here.", *unmet]))
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with start_stop_lock(home):
        began, supervisor = time.time(), None
        for name in _CHILDREN:
            failures_path(home, name).unlink(missing_ok=True)
        current = Launch.current(home) if processes.find(home, processes.SUPERVISOR) else None
        if current is None:
            supervisor = _launch(launch)
        elif current.settings != launch.settings and insist:
            raise click.ClickException(
                f"Caisson already runs for {home.path} with other settings. "
                "Run `caisson down` first; sandboxes are suspended and come back."
            )
        elif not ready_mark(home).exists():
            # A `caisson down` may have been killed after it quiesced the scheduler.
            processes.stop(home, "scheduler")
        try:
            worker, client = _wait_until_ready((current or launch).settings, began)
        except BaseException:
            if supervisor:
                processes.stop(home, processes.SUPERVISOR)
            raise
        ready_mark(home).touch()
    state = "running" if supervisor else "already running"
    url = client.endpoint.named_url
    say(f"Caisson is {state} at {url} (gRPC {client.grpc_address}), in {home.path}.")
    if current and current.settings != launch.settings:
        say("It keeps the settings that it was started with until `caisson down`.")
    say(f"Driver: {worker.driver} ({worker.driver_reason}).")
    if worker.emulated:
        say(f"Warning: {EMULATION_WARNING}")
    for finding in (*tls_findings((current or launch).settings.api, client), *lost_findings(home)):
        if finding.status != "ok":
            say(f"Warning: {finding.name}: {finding.detail}. {finding.fix}")
    return supervisor


def _launch(launch: Launch) -> subprocess.Popen[bytes]:
    home, settings = launch.home, launch.settings
    pair = checked_key_pair(settings.api)
    require_root_key(settings)
    # A killed supervisor leaves its services running. They go; the VMs stay, to be adopted.
    processes.stop_services(home)
    ready_mark(home).unlink(missing_ok=True)
    with ExitStack() as held:
        (port, grpc_port), descriptors = _reserve_ports(settings, held)
        home.prepare()
        launch.save()
        # Written before the start, so that a later `up` finds the ports if this one is killed.
        old = ClientFile.read(home)
        local_client(settings.api, pair, (port, grpc_port), old.api_key if old else "").write(home)
        chosen = {"CAISSON_API_PORT": str(port), "CAISSON_API_GRPC_PORT": str(grpc_port)}
        names = processes.SERVICES if settings.database_url.get_secret_value() else _CHILDREN
        output = held.enter_context(open_log(home, processes.SUPERVISOR))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "caisson_host.installation.supervisor", *names],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=home.path,
            env=launch.environment() | chosen,
            umask=0o022,
            pass_fds=descriptors,
            start_new_session=True,
            preexec_fn=partial(processes.record_self, home, processes.SUPERVISOR),
        )


def _reserve_ports(settings: Settings, held: ExitStack) -> tuple[list[int], list[int]]:
    api, client = settings.api, ClientFile.read(settings.home)
    keys = ("port", "grpc_port")
    previous = dict(zip(keys, client.ports(), strict=True)) if client else {}
    chosen, descriptors = {}, []
    # Named ports first, lest the other's default take one.
    for key in sorted(keys, key=lambda key: key not in api.model_fields_set):
        wanted = getattr(api, key)
        choices = ports.candidates(wanted, key in api.model_fields_set, previous.get(key))
        try:
            chosen[key], holders = ports.reserve(api.host, choices, held)
        except OSError as error:
            raise click.ClickException(
                f"Cannot listen on {authority(api.host, wanted)}: {error.strerror}. "
                f"Choose another api.{key} or api.host, or stop what uses it."
            ) from None
        descriptors += holders
    return [chosen[key] for key in keys], descriptors


def _wait_until_ready(settings: Settings, began: float) -> tuple[Worker, ClientFile]:
    home = settings.home
    for name in reversed(processes.SERVICES):
        _wait(home, name, partial(health.is_serving, home, name))
    since = 0 if ready_mark(home).exists() else began
    worker = _wait(home, "vmm", lambda: health.reported_worker(home, settings.worker_id, since))
    client = ClientFile.read(home)
    if client is None:
        raise click.ClickException(
            f"{home.path}/client.json is gone. Run `caisson down`, then `caisson up`."
        )
    key = _wait(home, "vault", lambda: _working_key(home, client.api_key))
    fresh = replace(client, api_key=key)
    # A renewal may have changed the certificate's names. The api keeps off a bad one by itself.
    with suppress(SettingsError):
        fresh = local_client(settings.api, checked_key_pair(settings.api), client.ports(), key)
    if fresh != client:
        fresh.write(home)
    return worker, fresh


def _working_key(home: Home, key: str) -> str | None:
    with health.connect(home, "vault") as channel:
        vault = AuthenticationServiceStub(channel)
        try:
            try:
                vault.Authenticate(AuthenticateRequest(key=key), timeout=health.TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                    raise
                return vault.IssueRootKey(IssueRootKeyRequest(), timeout=health.TIMEOUT_SECONDS).key
        except grpc.RpcError:
            return None
    return key


def _wait(home: Home, service: str, probe: Callable[[], T | None]) -> T:
    began = reported = time.monotonic()
    while not (result := probe()):
        if not processes.find(home, processes.SUPERVISOR):
            raise _failed(home, processes.SUPERVISOR)
        for name in _CHILDREN:
            path = failures_path(home, name)
            if path.exists() and os.path.getsize(path) > _FAILURES_ALLOWED:
                raise _failed(home, name)
        if time.monotonic() - began > _GIVE_UP_SECONDS:
            raise _failed(home, service)
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            say(f"Still waiting for {service}. {last_line(home, service)}")
            reported = time.monotonic()
        # On a slow host the probes would take the processor from what they wait for.
        time.sleep(min(max(0.1, (time.monotonic() - began) / 20), 3))
    return result


def _failed(home: Home, name: str) -> click.ClickException:
    return click.ClickException(
        f"{name} did not start: {last_line(home, name)}\nIts log is {log_path(home, name)}."
    )
