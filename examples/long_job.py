"""Suspends a job halfway, and lets it finish later.

    python examples/long_job.py start     # prints the sandbox's id
    python examples/long_job.py finish ID

The job saves nothing of its own. Between the two it has no VM, and survives a reboot of the host.
"""

import argparse
import sys

from caisson import CaissonError, Sandbox

JOB = """
import time

total = 0
for step in range(1, 21):
    total += step * step
    print(f"step {step}: total {total}", flush=True)
    time.sleep(0.5)
"""


def start() -> None:
    # No `with` block, since it is to outlive this program. The lifetime still ends it.
    box = Sandbox.create(lifetime="7d")
    job = box.processes.start(["python3", "-c", JOB])
    seen = b""
    for chunk in job.output():
        seen += chunk.data
        if b"step 3:" in seen:
            break
    box.suspend()
    print(f"Suspended after:\n{seen.decode()}", end="", file=sys.stderr)
    print(box.id)


def finish(sandbox_id: str) -> None:
    box = Sandbox.connect(sandbox_id)
    print(f"The sandbox is {box.info.state}.")
    box.resume()
    (job,) = box.processes.list()
    # Its output is kept too, so this shows every step from the first.
    print(box.processes.attach(job.pid).wait(check=True).stdout, end="")
    box.delete()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Suspend a job, and finish it later.")
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("start")
    steps.add_parser("finish").add_argument("id")
    arguments = parser.parse_args()
    try:
        start() if arguments.step == "start" else finish(arguments.id)
    except CaissonError as error:
        sys.exit(str(error))
