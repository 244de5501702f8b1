# Generated from _async/templates.py by tools/sync_sdk.py. Do not edit.
"""`client.templates`: what sandboxes start from."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial

from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson._model.units import Size
from caisson._sync import runtime
from caisson._sync.builds import Builds
from caisson._sync.progress import show
from caisson._sync.sources import chunks_of
from caisson._sync.transport import Resource
from caisson._text import printable
from caisson.errors import (
    CaissonError,
    InvalidArgumentError,
    TemplateBuildFailedError,
    UnavailableError,
)
from caisson.records import Build, BuildLogLine, Template
from caisson_proto.api.v1 import build_pb2
from caisson_proto.api.v1 import template_pb2 as pb
from caisson_proto.api.v1.policy_pb2 import Policy


class Templates(Resource):
    def build(
        self,
        name: str,
        context: arguments.LocalPath | None = None,
        *,
        dockerfile: arguments.LocalPath | None = None,
        build_args: Mapping[str, str] | None = None,
        target: str = "",
        image: str | None = None,
        archive: arguments.LocalPath | None = None,
        template: str | None = None,
        snapshot: str | None = None,
        login: tuple[str, str] | None = None,
        logins: Mapping[str, tuple[str, str]] | None = None,
        start: str | None = None,
        ready: str | None = None,
        tags: Iterable[str] = (),
        cpus: int | None = None,
        memory: Size | None = None,
        disk: Size | None = None,
        allow: arguments.Rules = (),
        deny: arguments.Rules = (),
        policy: Policy | arguments.LocalPath | None = None,
        record: str | None = None,
        replay: str | None = None,
        secrets: Iterable[str] = (),
        scope: str = "",
        shared: bool | None = None,
        no_cache: bool = False,
        wait: bool = True,
        on_log: Callable[[BuildLogLine], object] | None = None,
    ) -> Build:
        """Builds `name` or `name:tag` from the Dockerfile in `context`, or from another source.

        `login` is a user name and password for the first image's registry, and `logins` has them
        by registry. `start` and `ready` are shell commands, and an empty one turns a Dockerfile's
        off. The steps reach only what `allow` and `policy` name. See docs/using/templates.md.
        """
        from caisson._dockerfile.sources import read_sources

        build_args = arguments.strings("build_args", build_args)
        named = {"image": image, "template": template, "snapshot": snapshot}
        recipe, uploads = runtime.blocking(
            partial(read_sources, context, dockerfile, archive, **named)
        )
        if recipe.HasField("dockerfile"):
            recipe.dockerfile.arguments.update(build_args)
            recipe.dockerfile.target = target
            recipe.dockerfile.ignore_command = start is not None
            recipe.dockerfile.ignore_healthcheck = ready is not None or start == ""
        elif build_args or target:
            raise InvalidArgumentError("Build arguments and a target need a Dockerfile.")
        recipe.no_cache = no_cache
        recipe.start_command, recipe.ready_command = start or "", ready or ""
        for registry, (username, password) in (logins or {}).items():
            recipe.logins.add(registry=registry, username=username, password=password)
        if login:
            recipe.login.username, recipe.login.password = login
        starting = build_pb2.StartBuildRequest(
            recipe=recipe,
            policy=arguments.policy(policy, allow, deny, record, replay),
            secrets=arguments.several(secrets),
        )
        creating = build_pb2.CreateBuildRequest(
            template=name,
            tags=arguments.several(tags),
            shape=arguments.shape(cpus, memory, disk),
            scope=scope,
            shared=shared,
        )
        call = self._transport.call
        build = (call(creating, build_pb2.CreateBuildResponse, repeatable=True)).build
        starting.build_id = build.id
        try:
            for upload, content in uploads.items():
                self._upload(build.template_id, upload, content)
            build = (call(starting, build_pb2.StartBuildResponse, repeatable=True)).build
            if not wait:
                return to_record(Build, build)
            return Builds(self._transport).wait(build.id, on_log=on_log or show)
        except (UnavailableError, TemplateBuildFailedError):
            raise
        except BaseException:
            with suppress(CaissonError):
                Builds(self._transport.with_timeout(5)).cancel(build.id)
            raise

    def _upload(self, template: str, name: str, read: Callable[[], Iterable[bytes]]) -> None:
        asking = build_pb2.FindUploadRequest(template=template, name=name)
        if not (self._transport.call(asking, build_pb2.FindUploadResponse)).present:
            self._transport.call(
                build_pb2.WriteUploadRequest(template=template, name=name),
                build_pb2.WriteUploadResponse,
                body=lambda: chunks_of(_unchanged(read(), name)),
                no_timeout=True,
            )

    def get(self, name: str) -> Template:
        reply = self._transport.call(pb.GetTemplateRequest(name=name), pb.GetTemplateResponse)
        return to_record(Template, reply.template)

    def delete(self, name: str) -> None:
        """Deletes a template with all its tags. Its sandboxes and snapshots go on."""
        self._transport.call(pb.DeleteTemplateRequest(name=name), pb.DeleteTemplateResponse)

    def share(self, name: str, shared: bool = True) -> None:
        """Lets the scopes below use a template, or stops them."""
        request = pb.ShareTemplateRequest(name=name, shared=shared)
        self._transport.call(request, pb.ShareTemplateResponse, repeatable=True)

    def tag(self, name: str, tags: Iterable[str]) -> None:
        """Moves tags to the build that `name` or `name:tag` stands for."""
        request = pb.TagTemplateRequest(name=name, tags=arguments.several(tags))
        self._transport.call(request, pb.TagTemplateResponse)

    def untag(self, name: str, tags: Iterable[str]) -> None:
        request = pb.UntagTemplateRequest(name=name, tags=arguments.several(tags))
        self._transport.call(request, pb.UntagTemplateResponse)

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
        request = pb.PrepareTemplateRequest(name=name, shape=arguments.shape(cpus, memory, disk))
        stream = self._transport.stream(request, pb.PrepareTemplateResponse, resumable=True)
        with closing(stream) as replies:
            for reply in replies:
                if reply.progress:
                    runtime.notify(on_progress or show, printable(reply.progress))

    def list(self) -> list[Template]:
        reply = self._transport.call(pb.ListTemplatesRequest(), pb.ListTemplatesResponse)
        return [to_record(Template, template) for template in reply.templates]


def _unchanged(chunks: Iterable[bytes], sha256: str) -> Iterator[bytes]:
    """Stops an upload whose name would stand for other content in every later build."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        yield chunk
    if digest.hexdigest() != sha256:
        raise InvalidArgumentError("A file changed while it was being uploaded. Build again.")
