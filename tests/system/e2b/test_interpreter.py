"""E2B's code interpreter, on the template that has a warm kernel."""

import base64

import pytest

from caisson import Sandbox, errors
from tests.support.e2b_clients.running import scenario
from tests.support.installation import wait_for
from tests.support.size import only_full

pytestmark = only_full

TEMPLATE = "code-interpreter-v1"
CHART = """
import matplotlib.pyplot as plt
plt.plot([1, 2, 3], [2, 4, 8], label="growth")
plt.title("Cells"); plt.xlabel("Time (s)")
plt.show()
"""


@pytest.fixture(scope="module", autouse=True)
def prepared(installation):
    """Under emulation its first boot outlasts any client's wait for a create."""
    installation.cli("template", "prepare", TEMPLATE)


@pytest.fixture(scope="module")
def code_id(installation):
    with installation.entered():
        created = installation.http.post(
            "/sandboxes", json={"templateID": TEMPLATE, "timeout": 900}
        )
    return created.raise_for_status().json()["sandboxID"]


@pytest.mark.clients("new-sync", "new-async")
@scenario
async def test_cells(e2b, code_id):
    box = await e2b.CodeSandbox.connect(code_id)
    first = await box.run_code("x = 6")
    second = await box.run_code("x * 7")
    assert (second.text, second.execution_count) == ("42", first.execution_count + 1)

    heard = []
    printed = await box.run_code(
        "import os, sys; print(os.environ['WHO']); print('oh', file=sys.stderr)",
        envs={"WHO": "é"},
        on_stdout=lambda message: heard.append(message.line),
    )
    assert ("".join(heard), "".join(printed.logs.stderr)) == ("é\n", "oh\n")
    assert (await box.run_code("'WHO' in os.environ")).text == "False"

    error = (await box.run_code("1 / 0")).error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error.traceback

    (table,) = (await box.run_code("import pandas; pandas.DataFrame({'a': [1.5, None]})")).results
    assert table.data == {"a": [1.5, None]} and "<table" in table.html

    (figure,) = (await box.run_code(CHART)).results
    assert base64.b64decode(figure.png).startswith(b"\x89PNG")
    chart = figure.chart
    assert (chart.type, chart.title, chart.x_unit) == ("line", "Cells", "s")
    assert [(e.label, e.points) for e in chart.elements] == [("growth", [(1, 2), (2, 4), (3, 8)])]

    with pytest.raises(e2b.TimeoutException):
        await box.run_code("import time; time.sleep(999)", timeout=1)
    assert (await box.run_code("x")).text == "6"
    assert (await box.run_code("echo $((6*7))", language="bash")).logs.stdout == ["42\n"]
    with pytest.raises(e2b.SandboxException, match="no kernel for the language 'java'"):
        await box.run_code("1", language="java")


@pytest.mark.clients("new-async")
@scenario
async def test_contexts(e2b, code_id):
    box = await e2b.CodeSandbox.connect(code_id)
    context = await box.create_code_context(cwd="/tmp")
    assert (await box.run_code("import os; y = os.getcwd(); y", context=context)).text == "/tmp"
    assert (await box.run_code("y")).error.name == "NameError"
    assert context.id in [each.id for each in await box.list_code_contexts()]
    await box.restart_code_context(context)
    assert (await box.run_code("y", context=context)).error.name == "NameError"
    await box.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        await box.run_code("1", context=context)


@pytest.mark.clients("new-sync")
@scenario
async def test_a_kernel_is_warm_but_its_own_and_outlives_a_pause(e2b):
    draw = "import random, numpy; kept = random.random(), numpy.random.rand(); list(kept)"
    async with await e2b.CodeSandbox.create() as one, await e2b.CodeSandbox.create() as two:
        # Its sockets are there before any cell has asked for it.
        await one.commands.run("ls /run/caisson-interpreter/kernel-*", user="root")
        ours, theirs = [(await box.run_code(draw)).results[0].json for box in (one, two)]
        assert len({*ours, *theirs}) == 4
        await one.pause()
        with pytest.raises(e2b.TimeoutException):
            await one.run_code("1")
        await one.connect()
        assert (await one.run_code("list(kept)")).results[0].json == ours


def test_javascript_cells(javascript, code_id):
    javascript(
        """
        const { Sandbox } = await import('@e2b/code-interpreter');
        const box = await Sandbox.connect(id);
        const run = await box.runCode('print("hi"); 6 * 7');
        assert.deepEqual([run.text, run.logs.stdout.join('')], ['42', 'hi\\n']);
        assert.equal((await box.runCode(chart)).results[0].chart.title, 'Cells');
        assert.equal((await box.runCode('nothing')).error.name, 'NameError');
        assert.equal((await box.listCodeContexts())[0].language, 'python');
        """,
        id=code_id,
        chart=CHART,
    )


def test_a_cell_needs_the_access_token(http, code_id):
    handle = http.post(f"/sandboxes/{code_id}/connect", json={}).json()
    access, traffic = handle["envdAccessToken"], handle["trafficAccessToken"]
    for headers in ({}, {"e2b-traffic-access-token": traffic}, {"x-access-token": traffic}):
        assert http.post("/execute", json={"code": "1"}, headers=headers).status_code == 401
    assert http.get("/contexts").status_code == 401
    assert http.post("/execute", json={"code": "1"}, headers={"x-access-token": access}).is_success


def test_the_native_sdk_runs_cells_too(product, http, code_id):
    box = Sandbox.connect(code_id, client=product.client)
    shown = []
    run = box.run_code(f"kept = 1; print('a' * 200_000){CHART}", on_result=shown.append)
    assert run.stdout == "a" * 200_000 + "\n" and shown == run.results
    assert shown[0].png.startswith(b"\x89PNG") and shown[0].chart["title"] == "Cells"
    assert box.run_code("while True: pass", timeout=1).error.timed_out
    assert box.run_code("kept").text == "1"
    assert box.run_code("import os; os._exit(1)").error.name == "DeadKernelError"
    assert box.run_code("kept").error.name == "NameError"
    with product.sandbox() as plain, pytest.raises(errors.WrongStateError, match=TEMPLATE):
        plain.run_code("1")


def test_what_a_thread_prints_after_its_cell_is_in_the_interpreters_log(product, http, code_id):
    box = Sandbox.connect(code_id, client=product.client)
    late = "open('/tmp/gate').read(); print('after', 'all', flush=True)"
    box.run(["mkfifo", "/tmp/gate"], check=True)
    box.run_code(f"import threading; threading.Thread(target=exec, args=[{late!r}, {{}}]).start()")
    box.run("echo > /tmp/gate", check=True)
    running = [box.processes.attach(each.pid) for each in box.processes.list() if not each.exit]
    wait_for(lambda: any("after all" in each.logs().stdout for each in running), "the late output")
