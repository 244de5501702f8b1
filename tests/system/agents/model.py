"""MCP's official client, connected to a real `caisson mcp`, behind blocking calls."""

import re
import secrets
from contextlib import contextmanager
from functools import partial

import mcp
from anyio.from_thread import start_blocking_portal

from caisson import Sandbox


def text_of(reply):
    return "\n".join(block.text for block in reply.content if block.type == "text")


class Model:
    def __init__(self, product, portal, client, label):
        self._product, self._portal, self._label = product, portal, label
        self.client = client
        self._sandbox = ""

    def create(self):
        """Later calls go to this sandbox, unless they name another."""
        self._sandbox = re.search(r"box-\w+", self.says("create_sandbox"))[0]
        return self._sandbox

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self.client.list_tools).tools}

    def start(self, tool, on_progress=None, **arguments):
        """A future of the reply. Cancelling it cancels the request."""
        if tool not in ("create_sandbox", "wait", "stop"):
            arguments = {"sandbox": self._sandbox or self.create(), **arguments}
        call = partial(self.client.call_tool, tool, arguments, progress_callback=on_progress)
        return self._portal.start_task_soon(call)

    def reply(self, tool, **arguments):
        reply = self.start(tool, **arguments).result()
        while job := re.search(r"Still running.*(job-\w+)", text_of(reply)):
            reply = self.start("wait", job=job[1]).result()
        return reply

    def says(self, tool, **arguments):
        reply = self.reply(tool, **arguments)
        assert not reply.is_error, text_of(reply)
        return text_of(reply)

    def refusal(self, tool, **arguments):
        reply = self.reply(tool, **arguments)
        assert reply.is_error, text_of(reply)
        return text_of(reply)

    def run(self, command, **arguments):
        output = self.says("run_command", command=command, **arguments)
        return output.removesuffix("[Exit code 0]").strip()

    def sandboxes(self):
        """As the operator sees them, newest first."""
        return Sandbox.list(labels={"test": self._label}, client=self._product.client)


@contextmanager
def connected(product, *options, mode="auto", launcher=()):
    label = secrets.token_hex(4)
    command, *arguments = (
        *launcher,
        *product.installation.argv("mcp", "--label", f"test={label}", *options),
    )
    key = product.cli("key", "create", label, "--role", "use").stdout.strip()
    env = {"CAISSON_URL": product.installation.url, "CAISSON_API_KEY": key}
    server = mcp.StdioServerParameters(command=command, args=arguments, env=env)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(mcp.Client(server, mode=mode)) as client,
    ):
        yield Model(product, portal, client, label)
