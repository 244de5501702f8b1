"""Runs a test's code under one of E2B's SDKs, inside an installation's network namespace.

The code is written once, as an `async def` whose first argument stands for the `e2b` package. For
a sync client its `async` and `await` are dropped. The modules, functions and plain values that it
names go along with it; Caisson's own modules cannot. Arguments and results are pickled.
"""

import ast
import inspect
import json
import os
import pickle
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from caisson_host.installation.client_file import ClientFile
from tests.support.e2b_clients import environments
from tests.support.installation import PATIENCE


def _launch(installation, argv, env=None, **options):
    # With an incomplete environment the SDKs would call E2B's cloud.
    assert installation.namespace, "E2B's clients run only where there is no route out"
    variables = ClientFile.read(installation.home).variables()
    own = {name: value for name, value in variables.items() if name.startswith("E2B_")}
    with installation.entered():
        return subprocess.Popen(
            argv,
            env={"PATH": os.environ["PATH"], **own, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **options,
        )


def _parcel(function):
    """The function and all that it names, in the form that child.py takes."""
    definitions, modules, values = {}, {}, {}

    def add(each):
        lines, first = inspect.getsourcelines(each)
        # Under an `if`, indented code parses with its strings and columns as they are.
        source = "".join(lines)
        nested = source[0].isspace()
        tree = ast.increment_lineno(ast.parse("if 1:\n" * nested + source), first - 1 - nested)
        definition = tree.body[0].body[0] if nested else tree.body[0]
        definition.decorator_list = []
        definitions[each.__name__] = (inspect.getsourcefile(each), definition)
        known = each.__globals__ | inspect.getclosurevars(each).nonlocals
        names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
        for name in (names - set(each.__code__.co_varnames)) & known.keys():
            value = known[name]
            if inspect.ismodule(value):
                modules[name] = value.__name__
            elif not (inspect.isfunction(value) and "/tests/" in value.__code__.co_filename):
                values[name] = value
            elif name not in definitions:
                add(value)

    add(function)
    return {
        "name": function.__name__,
        "definitions": list(definitions.values()),
        "modules": modules,
        "values": values,
    }


class Interpreter:
    """One process for one version of the SDK. It starts when it is first needed."""

    def __init__(self, installation, version, env=None):
        self._env = env or {}
        self._installation = installation
        self._version = version
        self._process = None

    def call(self, request):
        if self._process is None:
            argv = [sys.executable, "-S", "-P", Path(__file__).with_name("child.py")]
            packages = environments.python_packages(self._version)
            env = self._env | {"PYTHONPATH": str(packages)}
            self._process = _launch(self._installation, argv, env)
        message = pickle.dumps(request)
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except BaseException:
            self.close()
            raise

    def close(self):
        if process := self._process:
            self._process = None
            with process:
                process.kill()


@dataclass(frozen=True)
class PythonClient:
    interpreter: Interpreter
    is_old: bool
    is_async: bool

    def run(self, function, *arguments, **keywords):
        request = {"is_async": self.is_async, "arguments": arguments, "keywords": keywords}
        result, failure = self.interpreter.call(request | _parcel(function))
        if failure:
            pytest.fail(failure, pytrace=False)
        return result


def scenario(function):
    """Makes a test that runs whole under each `client`. Its other arguments are fixtures."""
    _, *fixtures = inspect.signature(function).parameters.values()

    def test(client, **values):
        client.run(function, **values)

    client = inspect.Parameter("client", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([client, *fixtures])
    test.__name__ = function.__name__
    test.__dict__.update(function.__dict__)
    return test


def run_javascript(installation, source, env=None, **values):
    """Runs a module that has `assert`, `e2b` and `values` at hand, and gives what it printed."""
    head = [
        "import assert from 'node:assert/strict';",
        "import * as e2b from 'e2b';",
        *(f"const {name} = {json.dumps(value)};" for name, value in values.items()),
    ]
    argv = [environments.node(), "--input-type=module"]
    options = {"cwd": environments.npm_project(), "stderr": subprocess.PIPE, "text": True}
    ended = _finish(
        _launch(installation, argv, env, **options), "".join(head) + textwrap.dedent(source)
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def run_command_line(installation, folder, *arguments, input="", env=None, check=True):
    """Runs `e2b` with `folder` as its home too, so that it finds nobody's login."""
    argv = [environments.node(), environments.npm_project() / "node_modules/.bin/e2b", *arguments]
    # Apart from `e2b auth`, the check for updates is all that it sends elsewhere.
    env = {"HOME": str(folder), "NO_UPDATE_NOTIFIER": "1", **(env or {})}
    options = {"cwd": folder, "stderr": subprocess.PIPE, "text": True}
    ended = _finish(_launch(installation, argv, env, **options), input)
    assert not check or ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def _finish(process, input):
    with process:
        try:
            out, errors = process.communicate(input, PATIENCE)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, errors)
