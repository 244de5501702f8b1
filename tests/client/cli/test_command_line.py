import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from caisson.cli import COMMANDS, caisson

ESCAPE = "a\x1b]0;title\x07\x9b2J\r\u202eb"


def invoke(*arguments):
    # With colour, click strips nothing, as on a terminal.
    return CliRunner().invoke(caisson, arguments, color=True, catch_exceptions=False)


def loaded_by(code):
    listing = "print(*filter(sys.modules.get, list(sys.modules)), file=sys.stderr)"
    script = f"import sys\ntry:\n {code}\nfinally:\n {listing}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return {name.partition(".")[0] for name in result.stderr.split()}


def test_the_client_needs_no_server_package(server):
    server.on("GET /v1/sandboxes", server.reply())
    modules = loaded_by("sys.argv[1:] = ['ls', '--json']; import caisson.cli; caisson.cli.main()")
    modules |= loaded_by("from caisson import *")
    assert "httpx" in modules
    assert not modules & {"grpc", "caisson_lib", "caisson_host", "pydantic"}


def test_help_loads_no_command():
    modules = loaded_by("sys.argv[1:] = ['--help']; import caisson.cli; caisson.cli.main()")
    assert not modules & {"httpx", "google"}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name):
    result = invoke(name, "--help")
    assert result.exit_code == 0 and f"caisson {name}" in result.output


def test_a_mistyped_command_gets_a_suggestion():
    assert "Did you mean 'suspend'?" in invoke("suspnd").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["create", "--memory", "lots"],
        ["create", "--lifetime", "soon"],
        ["create", "--env", "SURELY_NOT_SET_HERE"],
        ["create", "--volume", "name"],
        ["create", "--label", "key"],
        ["cp", "a", "b"],
        ["cp", "box1:a", "box1:b"],
        ["update", "box1"],
        ["fork", "box1", "-n", "101"],
        ["exec", "box1"],
        ["exec", "box1", "--usr", "root", "true"],
    ],
    ids=" ".join,
)
def test_bad_usage_calls_nothing(server, arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout, server.received) == (2, "", [])


def test_text_from_a_guest_cannot_steer_the_terminal(server):
    record = {"id": "box1", "state_reason": ESCAPE, "labels": {ESCAPE: ESCAPE}}
    server.on("GET /v1/sandboxes", server.reply(sandboxes=[record]))
    server.on("GET /v1/sandboxes/box1", server.reply(sandbox=record))
    server.on("GET /v1/events", server.stream({"event": {"detail": ESCAPE}}))
    server.on("DELETE /v1/sandboxes/box1", server.error("GUEST_FAULT", ESCAPE))
    for arguments in ("ls", "ls --json", "inspect box1", "events", "events --json", "rm box1"):
        shown = invoke(*arguments.split()).output_bytes.decode()
        assert "title" in shown and shown.replace("\n", "").isprintable(), arguments
    assert json.loads(invoke("inspect", "box1", "--json").stdout)["state_reason"] == ESCAPE


def test_rm_goes_on_past_a_failure(server):
    server.on("GET /v1/sandboxes/gone", server.error("SANDBOX_NOT_FOUND", "No sandbox gone."))
    result = invoke("rm", "gone", "box1")
    assert (result.exit_code, result.stderr) == (
        1,
        "caisson: No sandbox gone. [sandbox_not_found]\n",
    )
    assert server.saw("DELETE /v1/sandboxes/box1")


def test_a_guest_cannot_pass_off_256_as_success(server):
    server.on("POST /v1/sandboxes/box1/processes", server.process(code=256))
    assert invoke("exec", "-n", "box1", "--", "false").exit_code == 255


def test_running_out_of_memory_is_named(server):
    killed = {"event": {"exited": {"code": 137, "signal": 9, "out_of_memory": True}}}
    server.on("POST /v1/sandboxes/box1/processes", server.stream({"event": {"started": 7}}, killed))
    result = invoke("exec", "-n", "box1", "hog")
    assert result.exit_code == 137 and "--memory" in result.stderr


@pytest.mark.parametrize(
    "typed",
    [
        "-n -u root box1 -- grep -w -t x -- -h",
        "box1 -n --user root grep -w -t x -- -h",
        "-nuroot box1 grep -w -t x -- -h",
        "-n box1 --user=root -- grep -w -t x -- -h",
    ],
)
def test_exec_leaves_the_commands_options_to_the_command(server, typed):
    server.on("POST /v1/sandboxes/box1/processes", server.process())
    server.on("GET /v1/sandboxes/box1/processes/7/events", server.process())
    assert invoke("exec", *typed.split()).exit_code == 0
    (start,) = server.saw("POST /v1/sandboxes/box1/processes")
    assert start.json["command"] == {"argv": ["grep", "-w", "-t", "x", "--", "-h"], "user": "root"}


def test_cp_follows_no_link_that_it_was_not_told_of(server, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out").symlink_to("elsewhere")
    result = invoke("cp", "box1:out", str(tmp_path))
    assert result.exit_code == 1 and "is a link" in result.stderr


@pytest.mark.parametrize("command", ["create", "run", "mcp", "template build", "secret ls"])
def test_an_empty_scope_does_not_stand_for_the_keys_own(server, command):
    result = invoke(*command.split(), "--scope", "")
    assert result.exit_code == 2 and "it is empty" in result.output
    assert not server.received


def test_control_a_named_scope_is_sent(server):
    assert invoke("create", "--scope", "acme").exit_code == 0
    assert server.saw("POST /v1/sandboxes")[0].json["scope"] == "acme"
