"""`caisson down`: suspends the sandboxes, stops every process and removes what they held."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import click
import grpc

from caisson_host.installation import health, processes
from caisson_host.installation.control import ready_mark, say, start_stop_lock
from caisson_host.installation.launch import Launch
from caisson_host.lifecycle.start import start
from caisson_host.services import netgw, vmm
from caisson_lib.base.home import Home
from caisson_proto.scheduler.v1.fleet_pb2 import QuiesceRequest
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub

_SUSPEND_SECONDS = 3600.0
_FORCED_SUSPEND_SECONDS = 120.0
_RESTART_SECONDS = 60.0
_ADVICE = "Remove the cause and try again, or lose those sandboxes with `caisson down --force`."


def stop(home: Home, force: bool) -> None:
    if not home.runtime.exists():
        say(f"Caisson is not running for {home.path}.")
        return
    home.prepare()
    if not force:
        _recover(home)
    with start_stop_lock(home):
        launch = Launch.current(home)
        if launch is None and not force:
            if not home.runtime.exists():
                return
            raise click.ClickException(
                "These services were not started by `caisson up`. Stop them as they were started, "
                "then run `caisson down --force` to remove their VMs."
            )
        with _quiescing(home):
            if problems := _suspend_sandboxes(home, force):
                _report(problems, force)
        processes.stop(home, processes.SUPERVISOR)
        processes.stop_services(home)
        settings = (launch or Launch.requested()).settings
        vmm.remove_all(settings)
        netgw.remove_all(settings)
        shutil.rmtree(home.runtime)
    say("Caisson has stopped.")


@contextmanager
def _quiescing(home: Home) -> Iterator[None]:
    """A quiesced scheduler takes no work until it has been started again.

    If the block fails or is interrupted, that is done here. If this process is killed, the next
    `up` does it, on finding no mark.
    """
    ready_mark(home).unlink(missing_ok=True)
    try:
        yield
    except BaseException:
        if processes.find(home, processes.SUPERVISOR):
            processes.stop(home, "scheduler")
            ready_mark(home).touch()
            say("Caisson stays up.")
        raise


def _has_vms(home: Home) -> bool:
    return any(vmm.machines_folder(home).glob("*"))


def _recover(home: Home) -> None:
    """VMs that outlived the supervisor can be suspended only by services that work."""
    launch = Launch.current(home)
    if launch and _has_vms(home) and not processes.find(home, processes.SUPERVISOR):
        say("Starting the services again, to suspend the sandboxes.")
        try:
            start(launch)
        except click.ClickException as error:
            raise click.ClickException(f"{error.message}\n{_ADVICE}") from None


def _suspend_sandboxes(home: Home, force: bool) -> list[str]:
    """What could not be suspended, and why."""
    if _has_vms(home):
        say("Suspending the sandboxes.")
    with health.connect(home, "scheduler") as channel:
        try:
            if processes.find(home, processes.SUPERVISOR) and not force:
                grpc.channel_ready_future(channel).result(_RESTART_SECONDS)
            timeout = _FORCED_SUSPEND_SECONDS if force else _SUSPEND_SECONDS
            failures = FleetServiceStub(channel).Quiesce(QuiesceRequest(), timeout=timeout).failures
        except (grpc.RpcError, grpc.FutureTimeoutError) as error:
            if not _has_vms(home):
                return []
            if isinstance(error, grpc.RpcError) and health.is_serving(home, "scheduler"):
                return [f"The sandboxes were not all suspended: {error.details()}"]
            return ["No sandbox can be suspended, since the scheduler does not answer."]
    return [f"Sandbox {name} was not suspended: {why}" for name, why in sorted(failures.items())]


def _report(problems: list[str], force: bool) -> None:
    if not force:
        raise click.ClickException("\n".join([*problems, _ADVICE]))
    say("\n".join([*problems, "Stopping anyway. What was not suspended is lost."]))
