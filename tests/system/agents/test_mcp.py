"""`caisson mcp`, as MCP's official client uses it."""

import base64
import os
import re
import signal
import struct

import pytest

from tests.support.installation import wait_for
from tests.support.size import only_full, size
from tests.support.testbed import git
from tests.system.agents.model import connected, text_of

pytestmark = pytest.mark.slow

MAX_OUTPUT = 4000
CLONE = 'git clone -q "https://x:$GIT_TOKEN@git.test/repo" clone && cat clone/README'


@pytest.fixture(scope="module")
def policy_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("mcp") / "policy.toml"
    path.write_text('allow = ["api.test"]\n')
    return path


@pytest.fixture(scope="module")
def model(product, policy_file):
    rights = ("--policy", policy_file, "--allow", "git.test", "--secret", "GIT_TOKEN")
    limits = ("--max-output", MAX_OUTPUT, "--max-sandboxes", 3, "--max-wait", "10m")
    # The default, which has Jupyter, takes minutes to boot under emulation.
    template = size(usual=("--template", "base"), full=())
    with connected(product, *rights, *limits, *template) as shared:
        # Before any sandbox exists, so that every sandbox is made after the edit.
        policy_file.write_text('allow = ["api.test", "docs.test"]\n')
        yield shared


def test_the_tools_say_what_is_allowed_and_take_no_rights(model):
    tools = model.tools()
    for text in (model.client.instructions, tools["run_command"].description):
        assert "only api.test, git.test." in text and "$GIT_TOKEN" in text
    assert {name for tool in tools.values() for name in tool.input_schema["properties"]} == {
        *("command", "cwd", "code", "timeout_seconds", "sandbox", "snapshot", "name", "count"),
        *("path", "first_line", "content", "encoding", "old_text", "new_text", "depth", "job"),
    }
    reading = {name for name, tool in tools.items() if tool.annotations.read_only_hint}
    assert reading == {"read_file", "list_files", "list_sandboxes", "wait"}


def test_commands(model):
    assert (
        model.run("pwd; printf '\\033[31mred\\033[0m\\n1%%\\r100%%\\n'") == "/home/user\nred\n100%"
    )
    failure = model.refusal("run_command", command="pwd; echo no >&2; exit 3", cwd="/etc")
    assert failure == "/etc\n[stderr]\nno\n[Exit code 3]"
    assert "timeout" in model.refusal("run_command", command="sleep 600", timeout_seconds=1)
    model.run("sleep 601 >log 2>&1 &")
    assert model.run("pgrep -cfx 'sleep 601'") == "1"


def test_long_output_keeps_its_start_its_end_and_the_errors(model):
    output = model.run("echo needle >&2; seq 200000")
    assert len(output) < MAX_OUTPUT + 100
    head, lines, tail = re.fullmatch(
        r"(.*)\[\.\.\. \d+ characters in (\d+) lines left out \.\.\.\](.*)\[stderr\]\nneedle",
        output,
        re.S,
    ).groups()
    head, tail = ([int(word) for word in part.split()] for part in (head, tail))
    assert head + list(range(head[-1] + 1, tail[0])) + tail == list(range(1, 200001))
    assert len(head) + int(lines) + len(tail) == 200000


def test_a_long_call_reports_progress_and_cancelling_kills_its_command(model):
    reports = []

    async def note(progress, *_):
        reports.append(progress)

    call = model.start("run_command", note, command="sleep 602", timeout_seconds=900)
    count = "pgrep -cfx 'sleep 602' || true"
    wait_for(lambda: reports and model.run(count) == "1", "progress")
    call.cancel()
    wait_for(lambda: model.run(count) == "0", "the command to end", 120)


@only_full
def test_cells_keep_variables_and_report_errors(model):
    assert model.says("run_code", code="x = 6") == "[No output]"
    assert model.says("run_code", code="print('so'); x * 7") == "so\n[result]\n42"
    error = model.refusal("run_code", code="1 / 0")
    assert "ZeroDivisionError" in error and "\x1b" not in error
    stuck = model.refusal("run_code", code="import time; time.sleep(600)", timeout_seconds=2)
    assert "timeout" in stuck


@only_full
def test_cancelling_interrupts_a_cell(model):
    code = "import time; y = 5; open('begun', 'w').close(); time.sleep(600); y = 0"
    call = model.start("run_code", code=code, timeout_seconds=900)
    wait_for(lambda: "begun" in model.says("list_files"), "the cell to begin")
    call.cancel()
    assert model.says("run_code", code="print(y)") == "5"


@only_full
def test_a_chart_is_an_image(model):
    code = """
import matplotlib.pyplot as plt
plt.figure(figsize=(4, 3), dpi=50).gca().plot([1, 4, 9])
plt.savefig("chart.png"); plt.savefig("chart.jpg"); plt.show()
"""
    (shown,) = model.reply("run_code", code=code, timeout_seconds=600).content
    assert shown.mime_type == "image/png" and base64.b64decode(shown.data).startswith(b"\x89PNG")
    (saved,) = model.reply("read_file", path="chart.png").content
    assert struct.unpack_from(">II", base64.b64decode(saved.data), 16) == (200, 150)
    assert model.reply("read_file", path="chart.jpg").content[0].mime_type == "image/jpeg"
    model.run("head -c 500 chart.png >cut.png")
    assert "not a whole PNG" in model.refusal("read_file", path="cut.png")


def test_files(model):
    path = "notes/a.txt"
    model.says("write_file", path=path, content="één\ntwo\nthree\n")
    edits = [
        model.start("edit_file", path=path, old_text=old, new_text=new)
        for old, new in (("two", "2"), ("three", "3"))
    ]
    assert [text_of(edit.result()) for edit in edits] == ["Edited."] * 2
    assert "2 times" in model.refusal("edit_file", path=path, old_text="é", new_text="e")
    assert "0 times" in model.refusal("edit_file", path=path, old_text="two", new_text="")
    assert model.says("read_file", path=path) == "één\n2\n3\n"

    model.says("write_file", path="notes/b", content="AAH/", encoding="base64")
    assert model.run("od -An -tx1 notes/b") == "00 01 ff"
    assert "not text" in model.refusal("read_file", path="notes/b")
    assert "base64" in model.refusal("write_file", path="c", content="?", encoding="base64")
    assert "missing" in model.refusal("read_file", path="missing")
    listing = model.says("list_files", path="notes").splitlines()
    assert listing == ["/home/user/notes/a.txt  10 bytes", "/home/user/notes/b  3 bytes"]


def test_a_long_file_is_read_in_pages(model):
    model.run("seq 2000 >numbers")
    text = model.says("read_file", path="numbers")
    assert len(text) < MAX_OUTPUT + 100
    while more := re.search(r"\[There is more\. Go on with first_line=(\d+)\.\]$", text):
        text = text[: more.start()] + model.says(
            "read_file", path="numbers", first_line=int(more[1])
        )
    assert text.split() == [str(number) for number in range(1, 2001)]


@only_full
def test_forks_and_snapshots(model):
    model.says("run_code", code="state = 'first'")
    model.says("snapshot", name="start")
    (fork,) = re.findall(r"box-\w+", model.says("fork"))
    model.says("run_code", code="state += ', forked'", sandbox=fork)
    model.says("snapshot", name="better", sandbox=fork)
    assert model.says("run_code", code="print(state)") == "first"
    listing = rf"box-\w+ \(snapshots: start\)\n{fork} \(snapshots: better\)"
    assert re.fullmatch(listing, model.says("list_sandboxes"))
    assert "limit is 3" in model.refusal("fork", count=2)

    copy, main = model.sandboxes()
    assert (copy.info.policy, copy.info.secrets) == (main.info.policy, main.info.secrets)

    model.says("rollback", snapshot="better")
    model.says("delete_sandbox", sandbox=fork)
    assert model.says("run_code", code="print(state)") == "first, forked"
    assert "There are: start." in model.refusal("rollback", snapshot="better")
    assert [box.id for box in model.sandboxes()] == [main.id]


def test_the_secret_works_and_is_never_seen(model, product):
    assert model.run(CLONE) == git.README.strip()
    seen = model.run("echo $GIT_TOKEN; grep url clone/.git/config")
    assert seen.count(seen.split()[0]) == 2 and product.internet.git.token not in seen


def test_the_policy_is_the_one_from_the_start(model, product, policy_file):
    fetch = "curl -sS https://{}/from-a-model"
    assert model.run(fetch.format("api.test")) == "hello from api.test"
    assert "docs.test" in policy_file.read_text()
    model.refusal("run_command", command=fetch.format("docs.test"))
    widened = model.refusal("run_command", command=fetch.format("docs.test"), allow=["docs.test"])
    assert "no argument 'allow'" in widened
    assert [each.site for each in product.internet.ledger.marked("from-a-model")] == ["api.test"]

    # The control: the operator can.
    (main,) = model.sandboxes()
    main.set_policy(policy_file)
    try:
        assert model.run(fetch.format("docs.test")) == "hello from docs.test"
    finally:
        main.set_policy(allow=["api.test", "git.test"])


def test_ids_mean_nothing_to_the_tools(model, product):
    model.run("true")
    (main,) = model.sandboxes()
    snapshot = main.snapshot("operators", temporary=True)
    for name in (snapshot.id, snapshot.name):
        assert "No snapshot is named" in model.refusal("rollback", snapshot=name)
    assert "has that handle" in model.refusal("run_command", command="true", sandbox=main.id)
    assert "has that handle" in model.refusal("delete_sandbox", sandbox=main.id)
    # The control: the same key can use that id.
    assert product.cli("exec", main.id, "--", "echo", "in").stdout == "in\n"


def test_an_older_client_and_the_end_of_its_sandboxes(product):
    with connected(product, "--template", "base", "--max-wait", 1, mode="legacy") as model:
        assert "There is no network." in model.client.instructions
        assert not model.sandboxes()
        model.run("touch old")
        model.sandboxes()[0].delete()
        assert "has ended" in model.refusal("run_command", command="ls")
        model.create()
        assert model.run("sleep 2; ls") == ""
        slow = text_of(model.start("run_command", command="echo begun; sleep 603").result())
        job, count = re.search(r"job-\w+", slow)[0], "pgrep -cfx 'sleep 603' || true"
        wait_for(lambda: "begun" in text_of(model.start("wait", job=job).result()), "its output")
        wait_for(lambda: model.run(count) == "1", "the command")
        assert model.says("stop", job=job) == "begun\n[Stopped]"
        wait_for(lambda: model.run(count) == "0", "the command to end", 120)
        assert "ipykernel" in model.refusal("run_code", code="1")
        model.says("snapshot", name="kept")
        (box,) = model.sandboxes()
        assert product.client.snapshots.list(box.id)
    wait_for(lambda: not model.sandboxes(), "the sandbox to be deleted", 120)
    wait_for(lambda: not product.client.snapshots.list(box.id), "its snapshot to be deleted", 120)


def test_a_signal_deletes_the_sandboxes(product, tmp_path):
    launcher = ("sh", "-c", 'echo $$ >"$0"; exec "$@"', str(tmp_path / "pid"))
    with connected(product, "--template", "base", launcher=launcher) as model:
        model.start("run_command", command="sleep 600")
        wait_for(lambda: any(box.info.state == "running" for box in model.sandboxes()), "a sandbox")
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)
        wait_for(lambda: not model.sandboxes(), "the sandbox to be deleted", 120)


@pytest.mark.parametrize(
    ("options", "env", "cause"),
    [
        (("--secret", "UNSET"), {}, "UNSET"),
        (("--allow", "no host"), {}, "no host"),
        (("--template", "no-such"), {}, "no-such"),
        ((), {"CAISSON_API_KEY": "wrong"}, "key"),
    ],
)
def test_the_operators_mistake_stops_it_at_the_start(product, options, env, cause):
    result = product.cli("mcp", *options, env=env, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr and "Traceback" not in result.stderr
