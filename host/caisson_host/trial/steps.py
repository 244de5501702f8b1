"""What the trial does with its sandbox. Each step goes on from the last, and raises if it fails."""

import hashlib
import inspect
import secrets
import time
import zlib
from contextlib import closing

from caisson import Client, Process, Sandbox
from caisson_host.trial import memory_check
from caisson_host.trial.origin import ALLOWED, FORBIDDEN, Origin

STEPS = (
    *("template", "create", "command", "file", "gateway", "memory"),
    *("suspend", "resume", "fork", "delete"),
)
_FILE = "trial.bin"
_MAX_OUTPUT = 1 << 17
_CLOCK_SECONDS = 5.0


class WrongResultError(Exception):
    """A call succeeded, and what it did was wrong."""


def _expect(met: object, problem: str) -> None:
    if not met:
        raise WrongResultError(problem)


class Steps:
    box: Sandbox
    _checker: Process

    def __init__(self, client: Client, origin: Origin, facts: dict[str, str]) -> None:
        self._client = client
        self._origin = origin
        self._facts = facts
        self._secret = secrets.token_hex(16)
        self._content = secrets.token_bytes(1 << 20)
        self._seeds = [secrets.token_hex(8) for _ in range(4)]

    def template(self) -> None:
        self._client.templates.prepare("base")

    def create(self) -> None:
        host = f"{ALLOWED}:{self._origin.server_port}"
        self._client.secrets.set("TRIAL", self._secret, hosts=[host])
        self.box = Sandbox.create(allow=[host], secrets=["TRIAL"], client=self._client)

    def command(self) -> None:
        word = secrets.token_hex(8)
        result = self.box.run("uname -r; cat >&2; exit 3", stdin=word, max_output=200)
        found = (result.stderr, result.exit_code)
        _expect(found == (word, 3), f"A command should give {(word, 3)}, and gave {found}.")
        self._facts["guest kernel"] = result.stdout.strip()

    def file(self) -> None:
        self.box.files.write(_FILE, self._content)
        self._check_file(self.box)

    def gateway(self) -> None:
        self._check_gateway(self.box)
        self._origin.authorizations.clear()
        self.box.run(self._request(FORBIDDEN), max_output=_MAX_OUTPUT)
        _expect(not self._origin.authorizations, "The sandbox reached a host that is not allowed.")
        _expect(self._secret not in self._output(self.box, "env"), "The sandbox holds its secret.")

    def memory(self) -> None:
        program = ["python3", "-c", inspect.getsource(memory_check)]
        self._checker = self.box.processes.start(program, open_stdin=True)
        self._check_memory(self._checker, self._seeds, "the sandbox")
        self._seeds[0] = memory_check.ZEROS
        self._check_memory(self._checker, self._seeds, "the sandbox")

    def suspend(self) -> None:
        self.box.suspend()
        _expect(self.box.info.state == "suspended", f"The sandbox is {self.box.info.state}.")

    def resume(self) -> None:
        self.box.resume()
        self._check_all(self.box, self._checker, "the resumed sandbox")

    def fork(self) -> None:
        # The last snapshot has data in these, which shows through if a changed page is missed.
        self._seeds[1:3] = [memory_check.ZEROS, secrets.token_hex(8)]
        self._check_memory(self._checker, self._seeds, "the sandbox")
        (fork,) = self.box.fork()
        copy = fork.processes.attach(self._checker.pid, offset=self._checker.offset)
        self._check_all(fork, copy, "the fork")
        self._check_memory(copy, [secrets.token_hex(8) for _ in self._seeds], "the fork")
        fork.files.write(_FILE, "the fork's own")
        self._check_memory(self._checker, self._seeds, "the fork's parent")
        self._check_file(self.box)

    def delete(self) -> None:
        for box in Sandbox.list(client=self._client):
            box.delete()
        _expect(not Sandbox.list(client=self._client), "A deleted sandbox is still listed.")

    def _output(self, box: Sandbox, script: str) -> str:
        result = box.run(script, max_output=_MAX_OUTPUT)
        said = (result.stderr or result.stdout).strip()[-400:]
        _expect(result.ok, f"`{script}` ended with status {result.exit_code}: {said}")
        return result.stdout

    def _request(self, host: str) -> str:
        url = f"https://{host}:{self._origin.server_port}/"
        return f'curl -sS --fail-with-body -H "Authorization: Bearer $TRIAL" {url}'

    def _check_all(self, box: Sandbox, process: Process, whose: str) -> None:
        self._check_memory(process, self._seeds, whose)
        self._check_file(box)
        self._check_gateway(box)
        before, clock, after = time.time(), float(self._output(box, "date +%s")), time.time()
        _expect(
            before - _CLOCK_SECONDS < clock < after + _CLOCK_SECONDS,
            f"The clock of {whose} is off by {clock - after:.0f} s.",
        )

    def _check_file(self, box: Sandbox) -> None:
        # Past the guest's page cache, which a snapshot keeps with the memory.
        read = f"set -o pipefail; dd if={_FILE} iflag=direct bs=1M status=none | sha256sum"
        digest = hashlib.sha256(self._content).hexdigest()
        _expect(digest in self._output(box, read), "A file on the sandbox's disk has changed.")
        _expect(box.files.read(_FILE) == self._content, "A file changed on its way out.")

    def _check_gateway(self, box: Sandbox) -> None:
        self._origin.authorizations.clear()
        page = self._output(box, self._request(ALLOWED))
        _expect(page == self._origin.page, "The gateway changed a page.")
        attached = self._origin.authorizations == [f"Bearer {self._secret}"]
        _expect(attached, "The gateway did not attach the secret.")

    def _check_memory(self, process: Process, seeds: list[str], whose: str) -> None:
        process.send(" ".join(seeds) + "\n")
        answer = b""
        with closing(process.output()) as pieces:
            for piece in pieces:
                answer += piece.data
                if answer.endswith(b"\n") or len(answer) > 400:
                    break
        sums = answer.split()
        _expect(
            len(sums) == len(seeds) and all(map(bytes.isdigit, sums)),
            f"A process in {whose} has failed: {process.exit or answer[:400]!r}",
        )
        wrong = {
            "pages that were zeroed" if seed == memory_check.ZEROS else "pages of data"
            for seed, found in zip(seeds, sums, strict=True)
            if int(found) != zlib.crc32(memory_check.content(seed))
        }
        _expect(not wrong, f"The memory of {whose} is wrong in {' and '.join(sorted(wrong))}.")
