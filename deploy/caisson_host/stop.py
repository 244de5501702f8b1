"""`caisson down`: suspends the sandboxes, stops every process and removes what they held."""

import contextlib
import shutil

import click
import grpc

import caisson_netgw.cleanup
import caisson_vmm.cleanup
from caisson_host import health, processes
from caisson_host.control import in_control, ready_mark, say
from caisson_host.launch import Launch
from caisson_lib.home import Home
from caisson_proto.scheduler.v1.fleet_pb2 import QuiesceRequest
from caisson_proto.scheduler.v1.fleet_pb2_grpc import FleetServiceStub

_SUSPEND_SECONDS = 3600.0
_FORCED_SUSPEND_SECONDS = 120.0
_RESTART_SECONDS = 60.0


def stop(home: Home, force: bool) -> None:
    if not home.runtime.exists():
        say(f"Caisson is not running for {home.path}.")
        return
    home.prepare()
    with in_control(home):
        launch = Launch.current(home)
        if launch is None and not force:
            if not home.runtime.exists():
                return
            raise click.ClickException(
                "These services were not started by `caisson up`. Stop them as they were started, "
                "then run `caisson down --force` to remove their VMs."
            )
        if problems := _suspend_sandboxes(home, force):
            _report(home, problems, force)
        ready_mark(home).unlink(missing_ok=True)
        processes.stop(home, processes.SUPERVISOR)
        processes.stop_services(home)
        settings = (launch or Launch.requested()).settings
        with contextlib.chdir(home.path):
            caisson_vmm.cleanup.remove_all(settings)
            caisson_netgw.cleanup.remove_all(settings)
        shutil.rmtree(home.runtime)
    say("Caisson has stopped.")


def _suspend_sandboxes(home: Home, force: bool) -> list[str]:
    """What could not be suspended, and why."""
    with health.connect(home, "scheduler") as channel:
        try:
            if processes.find(home, processes.SUPERVISOR) and not force:
                grpc.channel_ready_future(channel).result(_RESTART_SECONDS)
            timeout = _FORCED_SUSPEND_SECONDS if force else _SUSPEND_SECONDS
            failures = FleetServiceStub(channel).Quiesce(QuiesceRequest(), timeout=timeout).failures
        except (grpc.RpcError, grpc.FutureTimeoutError) as error:
            if not any(home.state("vmm").glob("machines/*")):
                return []
            lost = not isinstance(error, grpc.RpcError) or not health.is_serving(home, "scheduler")
            cause = "the scheduler does not answer" if lost else error.details()
            return [f"No sandbox can be suspended: {cause}"]
    return [f"Sandbox {name} was not suspended: {why}" for name, why in sorted(failures.items())]


def _report(home: Home, problems: list[str], force: bool) -> None:
    if force:
        say("\n".join([*problems, "Stopping anyway. What was not suspended is lost."]))
        return
    if processes.find(home, processes.SUPERVISOR):
        # A quiesced scheduler takes no work until its next start.
        processes.stop(home, "scheduler")
        fix = "Caisson stays up. Remove the cause and try again"
    else:
        fix = "Nothing was stopped. Run `caisson up --detach` and try again"
    raise click.ClickException(
        "\n".join([*problems, f"{fix}, or lose those sandboxes with `caisson down --force`."])
    )
