"""`template`."""

import click

from caisson._sync.client import Client
from caisson.cli import options, output
from caisson.records import Shape


@click.group()
def template() -> None:
    """List and build the images that sandboxes start from."""


def _shape(shape: Shape) -> str:
    return f"{shape.cpus} cpu/{output.size_text(shape.memory_mib << 20)}"


@template.command()
@output.json_option
def ls(as_json: bool) -> None:
    """List templates, and the shapes in which each is ready to start."""
    templates = Client.default().templates.list()
    if as_json:
        output.print_json(templates)
        return
    rows = (
        [each.name, ", ".join(map(_shape, each.prepared_shapes)), each.description]
        for each in templates
    )
    output.print_table(["NAME", "PREPARED", "DESCRIPTION"], rows)


@template.command()
@click.argument("name")
@options.shape
def prepare(name: str, cpus: int | None, memory: int | None, disk: int | None) -> None:
    """Build a template now, rather than on its first use."""
    Client.default().templates.prepare(
        name, cpus=cpus, memory=memory, disk=disk, on_progress=output.note
    )
