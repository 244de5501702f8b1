# Generated from _async/templates.py by tools/sync_sdk.py. Do not edit.
"""`client.templates`: the images that sandboxes start from."""

import logging
import sys
from collections.abc import Callable
from contextlib import closing

from caisson import _arguments
from caisson._convert import to_record
from caisson._sync import runtime
from caisson._sync.transport import Resource
from caisson._text import printable
from caisson.records import Template
from caisson.units import Size
from caisson_proto.api.v1 import template_pb2 as pb


class Templates(Resource):
    def prepare(
        self,
        name: str,
        *,
        cpus: int | None = None,
        memory: Size | None = None,
        disk: Size | None = None,
        on_progress: Callable[[str], object] | None = None,
    ) -> None:
        """Builds a template and boots it once in this shape, unless that has been done."""
        request = pb.PrepareTemplateRequest(name=name, shape=_arguments.shape(cpus, memory, disk))
        stream = self._transport.stream(request, pb.PrepareTemplateResponse, resumable=True)
        with closing(stream) as replies:
            for reply in replies:
                if reply.progress:
                    runtime.notify(on_progress or _show, printable(reply.progress))

    def list(self) -> list[Template]:
        reply = self._transport.call(pb.ListTemplatesRequest(), pb.ListTemplatesResponse)
        return [to_record(Template, template) for template in reply.templates]


def _show(line: str) -> None:
    if sys.stderr and sys.stderr.isatty():
        print(f"caisson: {line}", file=sys.stderr)
    else:
        logging.getLogger("caisson").info("%s", line)
