"""`caisson bench`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeVar

import click

from caisson.cli.output import json_option, note, print_json, print_table
from caisson_bench.harness.figures import Figure

_F = TypeVar("_F", bound=Callable[..., None])

SUITES = (
    "create",
    "commands",
    "files",
    "idle",
    "burst",
    "crowd",
    "density",
    "state",
    "saves",
    "fetching",
    "pager",
    "neighbours",
    "builds",
    "templates",
    "gateway",
    "startup",
    "telemetry",
    "scale",
    "throughput",
    "vaults",
)


def _size(name: str, default: int, what: str, least: int = 1) -> Callable[[_F], _F]:
    text = f"For `templates`: {what}."
    kind = click.IntRange(least, 10_000)
    return click.option(name, type=kind, default=default, show_default=True, help=text)


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(SUITES, case_sensitive=False))
@click.option(
    "--samples",
    type=click.IntRange(1, 1000),
    help="How many to take of each figure, in place of each suite's own number.",
)
@_size("--templates", 50, "how many to build")
@_size("--dockerfiles", 10, "how many of them from a Dockerfile", least=0)
@_size("--image-mb", 500, "the size of their common image")
@_size("--added-mb", 5, "how much each adds")
@json_option
def bench(suites: Sequence[str], samples: int | None, as_json: bool, **template_sizes: int) -> None:
    """Measure this installation, each figure beside a baseline from the same run.

    Run it as root on an otherwise quiet worker. With no suite named, all are run. `scale` sets up
    a private cluster with simulated workers, and takes ten minutes and 5 GB in /var/tmp.
    `throughput` sets up such a cluster too, and `vaults` two vaults and a database.
    `fetching` sets up a private installation, and takes 10 GB there. So does `density`, which
    needs 16 GB of memory, and `neighbours`, which takes 8 GB.
    """
    try:
        from caisson_bench.suites import run
        from caisson_lib.settings import SettingsError
    except ImportError as error:
        raise click.ClickException(
            f"`caisson bench` needs the server ({error}). Install caisson[server] on Linux."
        ) from None
    if os.geteuid():
        raise click.ClickException(
            "The benchmarks start VMs and make namespaces, which needs root. Use sudo."
        )
    figures: list[Figure] = []
    try:
        for suite in dict.fromkeys(suites or SUITES):
            figures += run(suite, samples, **template_sizes)
    except (RuntimeError, SettingsError) as error:
        raise click.ClickException(str(error)) from None
    finally:
        # A suite that fails or is interrupted does not cost those before it.
        if figures:
            _report(figures, as_json)


def _report(figures: Sequence[Figure], as_json: bool) -> None:
    if as_json:
        print_json([asdict(f) | {"ratio": f.ratio, "met": f.met} for f in figures])
        return
    print_table(["MEASURE", "VALUE", "BASELINE", "RATIO", "TARGET"], map(_row, figures))
    if any(figure.emulated for figure in figures):
        note("* under software emulation")
    if any(figure.simulated for figure in figures):
        note("+ with simulated workers, which run no VM")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _row(figure: Figure) -> list[str]:
    baseline = ratio = target = ""
    if figure.baseline is not None and figure.ratio is not None:
        baseline = f"{_number(figure.baseline)} {figure.unit} ({figure.baseline_name})"
        ratio = f"{figure.ratio:.2f}"
    if figure.met is not None:
        bound = f">= {figure.at_least:g}" if figure.at_least else f"<= {figure.at_most:g}"
        target = f"{bound}, {'met' if figure.met else 'MISSED'}"
    name = figure.name + " *" * figure.emulated + " +" * figure.simulated
    return [name, f"{_number(figure.value)} {figure.unit}", baseline, ratio, target]
