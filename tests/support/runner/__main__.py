"""Runs the checks and the tests, a few parts at a time, and prints how each went."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support import emulated_host, systemd_host
from tests.support.runner import inventory
from tests.support.runner.plan import next_part, plan

LOGS = Path(".cache/test-logs").absolute()


def busy_seconds():
    """Processor time that the whole machine has used, since VMs are nobody's children."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def start(part):
    with open(LOGS / f"{part.name}.log", "wb") as log:
        # In a process group of its own, so that it is interrupted once, as its clean-up needs.
        return subprocess.Popen(
            part.argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
        )


def report(part, passed, seconds):
    """Prints a part's last line, after all that it wrote if it failed."""
    output = (LOGS / f"{part.name}.log").read_text(errors="replace").strip()
    last = output.rpartition("\n")[2]
    line = f"{'passed' if passed else 'FAILED'}  {part.name:24} {seconds:5.0f} s  {last}"
    print(line if passed else f"{output}\n{line}", flush=True)
    return line


def run(waiting):
    """Gives a line for each part."""
    running, lines = {}, []
    try:
        while waiting or running:
            while part := next_part(waiting, [part for part, _ in running.values()]):
                waiting.remove(part)
                running[start(part)] = part, time.monotonic()
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            for process in [each for each in running if each.poll() is not None]:
                part, began = running.pop(process)
                lines.append(report(part, process.returncode == 0, time.monotonic() - began))
    except KeyboardInterrupt:
        for process in running:
            os.killpg(process.pid, signal.SIGINT)
        for process in running:
            process.wait()
        raise SystemExit(130) from None
    return lines


def parse_arguments():
    parser = argparse.ArgumentParser(prog="sudo tests/run.sh")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--quick", action="store_true")
    size.add_argument("--full", action="store_true")
    parser.add_argument("--list", action="store_true", help="print the parts, and run none")
    parser.add_argument("paths", nargs="*", type=os.path.relpath, default=["tests"])
    arguments = parser.parse_args()
    arguments.paths = [Path(path) for path in arguments.paths]
    for path in arguments.paths:
        if not (path.exists() and path.is_relative_to("tests")):
            parser.error(f"{path} is no file or folder in tests/")
    return arguments


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if arguments.full:
        os.environ["TESTS_AT_FULL_SIZE"] = "1"
    began, busy = time.monotonic(), busy_seconds()
    elsewhere = {*map(Path, (*emulated_host.FILES, *systemd_host.FILES))}
    here = [path for path in arguments.paths if path not in elsewhere]
    tests = inventory.collect(here) if here else []
    if files := inventory.left_out(arguments.paths, {file for file, _ in tests}):
        raise SystemExit(
            f"Nothing would run the tests in {', '.join(map(str, files))}. Name a file test_*.py, "
            "or add it to FILES in tests/support/emulated_host or tests/support/systemd_host."
        )
    parts = plan(tests, arguments.paths, arguments.quick, arguments.full)
    if arguments.list:
        print(*(part.name for part in parts), sep="\n")
        return 0
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    lines = run(parts)
    seconds, busy = time.monotonic() - began, busy_seconds() - busy
    print(f"\nSummary after {seconds:.0f} s, and {busy:.0f} s of the machine's processor time.")
    print(f"The logs are in {LOGS}.", *sorted(lines, reverse=True), sep="\n")
    return any(line.startswith("FAILED") for line in lines)


sys.exit(main())
