"""Runs beside one version of E2B's SDK, and calls the functions that tests send it.

It imports nothing of Caisson's. Requests and answers are pickles, on stdin and stdout.
"""

import ast
import asyncio
import importlib
import os
import pickle
import sys
import time
import traceback
from contextlib import suppress
from importlib.metadata import version

import e2b
from _pytest.assertion.rewrite import rewrite_asserts


class Sdk:
    """The `e2b` package. In its async form, `Sandbox` is `AsyncSandbox`, and so on."""

    def __init__(self, is_async):
        self.is_async = is_async
        self.is_old = version("e2b") == "2.21.1"
        self.sleep = asyncio.sleep if is_async else time.sleep

    def __getattr__(self, name):
        package = e2b
        if name == "CodeSandbox":
            package, name = importlib.import_module("e2b_code_interpreter"), "Sandbox"
        if self.is_async:
            with suppress(AttributeError):
                return getattr(package, f"Async{name}")
        return getattr(package, name)


class WithoutAsync(ast.NodeTransformer):
    def generic_visit(self, node):
        node = super().generic_visit(node)
        if isinstance(node, ast.Await):
            return node.value
        if isinstance(node, ast.comprehension):
            node.is_async = 0
        if isinstance(node, ast.AsyncFunctionDef | ast.AsyncFor | ast.AsyncWith):
            return getattr(ast, type(node).__name__.removeprefix("Async"))(**vars(node))
        return node


def call(loop, is_async, name, definitions, modules, values, arguments, keywords):
    scope = values | {alias: importlib.import_module(real) for alias, real in modules.items()}
    for filename, definition in definitions:
        tree = ast.Module([definition], [])
        if not is_async:
            tree = WithoutAsync().visit(tree)
        rewrite_asserts(tree, b"")
        exec(compile(tree, filename, "exec"), scope)
    result = scope[name](Sdk(is_async), *arguments, **keywords)
    return loop.run(result) if asyncio.iscoroutine(result) else result


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with asyncio.Runner() as loop:
        while sys.stdin.buffer.peek(1):
            request = pickle.load(sys.stdin.buffer)
            try:
                answer = pickle.dumps((call(loop, **request), None))
            except BaseException:
                answer = pickle.dumps((None, traceback.format_exc()))
            answers.write(answer)
            answers.flush()


main()
