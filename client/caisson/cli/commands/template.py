"""`template`."""

import getpass
import sys
from typing import Any

import click

from caisson._sync.client import Client
from caisson.cli import options, output
from caisson.records import Shape, Template

_FILE = click.Path(exists=True, dir_okay=False)


@click.group()
def template() -> None:
    """Build, list and delete the templates that sandboxes start from."""


def _shape(shape: Shape) -> str:
    return f"{shape.cpus} cpu/{output.size_text(shape.memory_mib << 20)}"


def _description(each: Template) -> str:
    shared = ", shared" if each.shared else ""
    return each.description or f"{each.id} in scope {each.scope or '/'}{shared}"


def _docker_logins(asked: dict[str, Any]) -> dict[str, tuple[str, str]]:
    from caisson._dockerfile import sources
    from caisson._inputs.docker_logins import docker_logins

    texts = [asked["image"] or "", *dict(asked["build_args"] or {}).values()]
    if path := sources.locate(asked["context"], asked["dockerfile"]):
        texts.append(sources.read(path).decode(errors="replace"))
    return {each.registry: (each.username, each.password) for each in docker_logins(texts)}


@template.command()
@click.argument("name")
@click.argument("context", required=False, type=click.Path(exists=True, file_okay=False))
@click.option("-f", "--file", "dockerfile", type=_FILE, help="A Dockerfile by another name.")
@options.build_args
@click.option("--target", metavar="STAGE", default="", help="Build this stage, not the last.")
@click.option("--image", metavar="IMAGE", help="Start from an OCI image in a registry.")
@click.option("--archive", type=_FILE, help="Start from an OCI or `docker save` archive.")
@click.option("--from", "template", metavar="TEMPLATE", help="Start from another template.")
@click.option("--snapshot", metavar="SNAPSHOT", help="Start from a snapshot's files.")
@click.option("--username", metavar="NAME", help="Log in to the registry; the password is stdin.")
@click.option("--start", metavar="COMMAND", help="Have this running in each new sandbox.")
@click.option("--ready", metavar="COMMAND", help="Succeeds once the template is ready for use.")
@click.option("-t", "--tag", "tags", metavar="TAG", multiple=True, help="Tag it (default).")
@options.shape
@options.network
@options.recordings
@click.option(
    "--secret", "secrets", metavar="NAME", multiple=True, help="Grant the steps a secret."
)
@options.scope
@click.option("--shared/--no-shared", default=None, help="Let the scopes below use it.")
@click.option("--no-cache", is_flag=True, help="Run every step again.")
@click.option("-d", "--detach", is_flag=True, help="Do not wait for it.")
def build(username: str | None, detach: bool, scope: str | None, **asked: Any) -> None:
    """Build a template from the Dockerfile in CONTEXT, an OCI image or a snapshot."""
    login = None
    if username is not None:
        password = getpass.getpass() if sys.stdin.isatty() else sys.stdin.read().rstrip("\r\n")
        login = username, password
    built = Client.default().templates.build(
        login=login,
        logins=_docker_logins(asked),
        scope=scope or "",
        wait=not detach,
        on_log=lambda line: output.note(str(line)),
        **asked,
    )
    output.print_line(built.id)


@template.command()
@click.argument("name", required=False, default="")
@output.json_option
def builds(name: str, as_json: bool) -> None:
    """List builds, newest first."""
    found = Client.default().builds.list(name)
    if as_json:
        output.print_json(found)
        return
    rows = (
        [b.id, b.template, ", ".join(b.tags), b.state, output.age_text(b.create_time)]
        for b in found
    )
    output.print_table(["ID", "TEMPLATE", "TAGS", "STATE", "AGE"], rows)


@template.command()
@click.argument("build_id", metavar="BUILD")
def logs(build_id: str) -> None:
    """Follow a build's log to its end. Fails if the build does."""
    Client.default().builds.wait(build_id, on_log=lambda line: output.print_line(str(line)))


@template.command()
@click.argument("build_id", metavar="BUILD")
def cancel(build_id: str) -> None:
    """Stop a build."""
    Client.default().builds.cancel(build_id)


@template.command()
@click.argument("name", metavar="NAME[:TAG]")
@click.argument("tags", metavar="TAG...", nargs=-1, required=True)
def tag(name: str, tags: tuple[str, ...]) -> None:
    """Move tags to a build. NAME alone stands for the tag `default`."""
    Client.default().templates.tag(name, tags)


@template.command()
@click.argument("names", metavar="NAME[:TAG]...", nargs=-1, required=True)
def rm(names: tuple[str, ...]) -> None:
    """Delete templates, or only the tags named. Their sandboxes and snapshots go on."""
    templates = Client.default().templates
    for each in names:
        name, colon, tag = each.partition(":")
        if colon:
            templates.untag(templates.get(each).id, tag)
        else:
            templates.delete(name)


@template.command()
@output.json_option
def ls(as_json: bool) -> None:
    """List templates, and the shapes in which each is ready to start."""
    templates = Client.default().templates.list()
    if as_json:
        output.print_json(templates)
        return
    rows = (
        [
            each.name,
            ", ".join(tag.name for tag in each.tags),
            ", ".join(map(_shape, each.prepared_shapes)),
            _description(each),
        ]
        for each in templates
    )
    output.print_table(["NAME", "TAGS", "PREPARED", "DESCRIPTION"], rows)


@template.command()
@click.argument("name")
@options.shape
def prepare(name: str, cpus: int | None, memory: int | None, disk: int | None) -> None:
    """Build a template now, rather than on its first use."""
    Client.default().templates.prepare(
        name, cpus=cpus, memory=memory, disk=disk, on_progress=output.note
    )
