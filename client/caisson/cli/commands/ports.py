"""`forward`, `url` and `link`."""

import errno
import time
from contextlib import ExitStack

import click

from caisson._sync.sandbox import Sandbox
from caisson.cli import options, output
from caisson.cli.batch import for_each
from caisson.errors import SandboxNotFoundError

_port = click.argument("port", type=click.IntRange(1, 65535))


@click.command()
@click.argument("sandbox_id", metavar="ID")
@_port
@click.option(
    "-p",
    "--local-port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Listen on this port. By default, PORT if it is free, and otherwise any.",
)
@click.option("--bind", default="127.0.0.1", metavar="ADDRESS", help="Listen on this address.")
def forward(sandbox_id: str, port: int, local_port: int | None, bind: str) -> None:
    """Carry TCP from this host to a sandbox's port, until interrupted.

    Prints the local address. Whoever can reach that needs no key.
    """
    box = Sandbox.connect(sandbox_id)
    if box.info.state == "deleted":
        raise SandboxNotFoundError(f"Sandbox {box.id} has been deleted.")
    with ExitStack() as stack:

        def listen(on: int) -> tuple[str, int]:
            forwarding = box.ports.forward(port, local_port=on, bind=bind, on_error=output.report)
            return stack.enter_context(forwarding)

        try:
            host, chosen = listen(port if local_port is None else local_port)
        except OSError as error:
            if local_port is not None or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
            host, chosen = listen(0)
        output.print_line(f"[{host}]:{chosen}" if ":" in host else f"{host}:{chosen}")
        while True:
            time.sleep(3600)


@click.command()
@click.argument("sandbox_id", metavar="ID")
@_port
@click.option("--lifetime", type=options.DURATION, default="1h", help="How long it works (1h).")
@output.json_option
def url(sandbox_id: str, port: int, lifetime: float, as_json: bool) -> None:
    """Print a link that opens a sandbox's web server in a browser.

    JSON also has the plain URL, and the token for programs.
    """
    box = Sandbox.connect(sandbox_id)
    access = box.ports.access(port, link_lifetime=lifetime)
    if as_json:
        output.print_json(access)
    else:
        output.print_line(access.url if box.info.ingress.public else access.link)


@click.group()
def link() -> None:
    """Manage the links that `caisson url` has given."""


@link.command()
@click.argument("sandbox_id", metavar="ID")
@output.json_option
def ls(sandbox_id: str, as_json: bool) -> None:
    """List a sandbox's links that have not expired, newest first."""
    links = Sandbox.connect(sandbox_id).ports.links()
    if as_json:
        output.print_json(links)
        return
    rows = []
    for each in links:
        ends = "revoked" if each.revoked else output.time_text(each.expire_time)
        rows.append([each.id, each.port, each.key_id, ends])
    output.print_table(["LINK", "PORT", "KEY", "ENDS"], rows)


@link.command()
@click.argument("sandbox_id", metavar="ID")
@click.argument("links", metavar="LINK...", nargs=-1, required=True)
def revoke(sandbox_id: str, links: tuple[str, ...]) -> None:
    """End links, with their cookies and connections. Give each one's id, or the whole link."""
    for_each(links, Sandbox.connect(sandbox_id).ports.revoke)
