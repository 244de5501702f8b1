"""An unchanged build, and one whose last step has changed, against the first."""

import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from statistics import median

from caisson import Client, Sandbox, errors
from caisson.cli.output import note
from caisson_bench.harness.figures import Figure
from caisson_bench.harness.sampling import settle, timed
from caisson_lib.settings import Settings

# It needs no registry and no network.
_DOCKERFILE = """\
FROM template:base
RUN python3 -m venv --without-pip /opt/venv
COPY version /
"""


def _sample(client: Client, folder: Path) -> list[float]:
    name = f"bench-{secrets.token_hex(4)}"
    (folder / "Dockerfile").write_text(_DOCKERFILE)
    times = []
    try:
        for version in (name, name, f"{name}, changed"):
            (folder / "version").write_text(version)
            settle(client)
            times.append(timed(lambda: client.templates.build(name, folder, on_log=bool))[0] / 1000)
    finally:
        with suppress(errors.TemplateNotFoundError):
            client.templates.delete(name)
    return times


def measure(client: Client, settings: Settings, samples: int) -> list[Figure]:
    with Sandbox.create(client=client, on_progress=note) as box:
        emulated = box.info.emulated
    found = []
    with tempfile.TemporaryDirectory() as folder:
        note("builds: preparing the builder")
        Path(folder, "Dockerfile").write_text("FROM scratch\nLABEL a=b\n")
        name = f"bench-{secrets.token_hex(4)}"
        client.templates.delete(client.templates.build(name, folder, on_log=bool).template_id)
        for sample in range(samples):
            note(f"builds: sample {sample + 1} of {samples}")
            found.append(_sample(client, Path(folder)))
    first, unchanged, changed = map(median, zip(*found, strict=True))
    baseline = "the first build"
    return [
        Figure("an unchanged build", unchanged, "s", baseline, first, 0.2, emulated=emulated),
        Figure("a build with one file changed", changed, "s", baseline, first, emulated=emulated),
    ]
