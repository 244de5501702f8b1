"""`console`."""

import html
import os
import sys
import tempfile
import webbrowser
from pathlib import Path

import click
import httpx

from caisson._connection import tls
from caisson._connection.endpoint import Endpoint, find_endpoint
from caisson._model.rest import decode_error
from caisson.cli import output
from caisson.errors import UnavailableError

_TIMEOUT_SECONDS = 40


@click.command()
@click.option("--print", "print_only", is_flag=True, help="Print the link, and open no browser.")
def console(print_only: bool) -> None:
    """Open the web console in a browser, signed in with your key.

    Also prints the link. It works once, within two minutes.
    """
    link = _sign_in_link(find_endpoint())
    output.print_line(link)
    if not print_only and not (_has_browser() and webbrowser.open(_page_to(link).as_uri())):
        output.note("Open this link in a browser. It works once, within two minutes.")


def _sign_in_link(endpoint: Endpoint) -> str:
    try:
        with httpx.Client(
            verify=tls.tls_context(endpoint), trust_env=not endpoint.is_local
        ) as http:
            response = http.post(
                f"{endpoint.url}/console/tickets",
                headers={"Authorization": f"Bearer {endpoint.api_key}"},
                timeout=_TIMEOUT_SECONDS,
                extensions=tls.extensions(endpoint),
            )
    except httpx.TransportError as error:
        raise UnavailableError(endpoint.unreachable(error)) from None
    try:
        # Browsers send a fragment to no server, so it is in no log.
        return f"{endpoint.named_url}/console/#ticket={response.json()['ticket']}"
    except (ValueError, KeyError, TypeError):
        trace_id = response.headers.get("X-Trace-Id", "")
        raise decode_error(response.status_code, response.content, trace_id) from None


def _has_browser() -> bool:
    """Without a display, `webbrowser` would start a text browser, which cannot run the console."""
    hints = ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")
    return sys.platform in ("darwin", "win32") or any(map(os.environ.get, hints))


def _page_to(link: str) -> Path:
    """A private file that leads to the link. Any user can read a browser's command line."""
    page = Path(click.get_app_dir("caisson")) / "open-console.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=page.parent, delete=False) as file:
        file.write(
            f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(link)}">'
        )
    return Path(file.name).replace(page)
