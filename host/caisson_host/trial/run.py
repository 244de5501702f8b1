"""Starts the trial's installation, takes the steps in it, and removes it."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import replace
from io import StringIO

import click

from caisson import CaissonError, Client
from caisson_host.doctor.diagnosis import diagnose
from caisson_host.installation import processes
from caisson_host.installation.client_file import ClientFile
from caisson_host.installation.control import say
from caisson_host.installation.launch import Launch
from caisson_host.installation.log_files import log_path
from caisson_host.lifecycle.start import start
from caisson_host.trial.folder import Folder, inherited_variables
from caisson_host.trial.host_facts import host_facts
from caisson_host.trial.origin import serving
from caisson_host.trial.report import Report, StepResult, problem_lines
from caisson_host.trial.settings import trial_settings, untried
from caisson_host.trial.steps import STEPS, Steps, WrongResultError
from caisson_lib.base.home import Home
from caisson_lib.settings import Settings, load_settings

# A service that has died should fail the trial, not be waited for.
_RETRY_SECONDS = 5


def run_trial() -> Report:
    running = Launch.current(Home.from_environment())
    user = running.settings if running else load_settings()
    report = Report(host_facts(user), [each for each in diagnose() if each.status != "ok"])
    if unused := untried(user):
        report.facts["not tried"] = ", ".join(unused)
    folder = Folder(user.home)
    with ExitStack() as stack:
        steps: Steps

        def begin() -> None:
            nonlocal steps
            steps = _start(user, folder, report.facts, stack)

        run_step(report, "start", begin)
        for name in STEPS:
            timeout = user.vmm.boot_timeout_seconds + user.vmm.guest_timeout_seconds
            timeout += user.scheduler.build_timeout_seconds * (name == "template")
            if report.steps[-1].status == "ok":
                run_step(report, name, getattr(steps, name), timeout)
            else:
                report.steps.append(StepResult(name, "skipped"))
        if folder.is_claimed and any(step.status == "failed" for step in report.steps):
            _note_logs(report, folder.home)
    run_step(report, "clean up", folder.remove)
    return report


def run_step(report: Report, name: str, action: Callable[[], None], timeout: float = 0) -> None:
    """Runs one step, and notes how it went. With no `timeout`, it has limits of its own."""
    if sys.stderr.isatty():
        say(f"trial: {name}")
    began = time.monotonic()
    try:
        with _deadline(timeout):
            action()
        step = StepResult(name, "ok")
    except KeyboardInterrupt:
        step = StepResult(name, "interrupted")
    except (CaissonError, click.ClickException, WrongResultError, _StepTimeoutError) as error:
        step = StepResult(name, "failed", error=str(error))
    except Exception as error:
        step = StepResult(name, "failed", error=f"{type(error).__name__}: {error}")
    report.steps.append(replace(step, seconds=round(time.monotonic() - began, 2)))


class _StepTimeoutError(BaseException):
    """No Exception, which the SDK would take for a reason to retry."""


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise _StepTimeoutError(f"It did not end within {seconds:g} s.")

    before = signal.signal(signal.SIGALRM, expire)
    # It repeats, since the SDK calls the server again to undo a call that is cut short.
    signal.setitimer(signal.ITIMER_REAL, seconds, 5)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _start(user: Settings, folder: Folder, facts: dict[str, str], stack: ExitStack) -> Steps:
    folder.claim()
    origin = stack.enter_context(serving(folder.path))
    # What `up` says would pass for news of the user's own installation.
    with redirect_stderr(StringIO()):
        try:
            start(Launch(folder.home, trial_settings(user, origin.root), inherited_variables()))
        except click.ClickException as error:
            # The log will be gone, and the report quotes it.
            raise click.ClickException(error.message.partition("\nIts log is ")[0]) from None
    found = ClientFile.read(folder.home)
    assert found
    client = Client(found.url, found.api_key, timeout=0, retry_for=_RETRY_SECONDS)
    return Steps(stack.enter_context(client), origin, facts)


def _note_logs(report: Report, home: Home) -> None:
    for name in (processes.SUPERVISOR, processes.POSTGRES, *processes.SERVICES):
        with suppress(FileNotFoundError), log_path(home, name).open(errors="replace") as log:
            if lines := problem_lines(log):
                report.logs[name] = lines
