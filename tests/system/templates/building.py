"""Builds as the tests start them."""

from contextlib import contextmanager

import pytest

from caisson import Client, Sandbox, errors
from tests.support.installation import wait_for

CACHED = "Taken from the cache"


def build(client, name, *arguments, **options):
    """The lines of its log."""
    lines = []
    client.templates.build(name, *arguments, on_log=lines.append, **options)
    return lines


def failure(client, name, *arguments, **options):
    lines = []
    with pytest.raises(errors.TemplateBuildFailedError) as raised:
        client.templates.build(name, *arguments, on_log=lines.append, **options)
    return str(raised.value), lines


def cached_steps(lines):
    return [line.step for line in lines if line.text == CACHED]


def no_sandbox_is_left(product):
    wait_for(lambda: not Sandbox.list(client=product.client), "the build's sandbox to go")


@contextmanager
def client_in(product, scope, *options):
    product.client.scopes.create(scope)
    product.cli("scope", "set", scope, *options)
    key = product.client.keys.create(scope=scope, role="use")
    with Client(product.installation.url, key.token) as client:
        yield client
