# Generated from _async/builds.py by tools/sync_sdk.py. Do not edit.
"""`client.builds`: builds of templates, under way and past."""

from collections.abc import Callable, Generator
from contextlib import closing

from caisson._model.convert import to_record
from caisson._sync import runtime
from caisson._sync.transport import Resource
from caisson.errors import TemplateBuildFailedError
from caisson.records import Build, BuildLogLine
from caisson_proto.api.v1 import build_pb2 as pb


class Builds(Resource):
    def get(self, build_id: str) -> Build:
        request = pb.GetBuildRequest(build_id=build_id)
        return to_record(Build, (self._transport.call(request, pb.GetBuildResponse)).build)

    def log(self, build_id: str, *, follow: bool = False) -> Generator[BuildLogLine, None]:
        """Yields the log so far and, with `follow`, the rest as it comes."""
        request = pb.ReadBuildLogRequest(build_id=build_id, follow=follow)
        stream = self._transport.stream(request, pb.ReadBuildLogResponse, resumable=True)
        with closing(stream) as replies:
            for reply in replies:
                request.offset += len(reply.lines)
                for line in reply.lines:
                    yield to_record(BuildLogLine, line)

    def wait(self, build_id: str, *, on_log: Callable[[BuildLogLine], object]) -> Build:
        """Returns a build once it is ready, and raises `TemplateBuildFailedError` if it fails."""
        with closing(self.log(build_id, follow=True)) as lines:
            for line in lines:
                runtime.notify(on_log, line)
        build = self.get(build_id)
        if build.state != "ready":
            place = f" [{build.failed_step}]" if build.failed_step else ""
            raise TemplateBuildFailedError(
                f"The build of {build.template} failed{place}. {build.error}"
            )
        return build

    def cancel(self, build_id: str) -> Build:
        request = pb.CancelBuildRequest(build_id=build_id)
        reply = self._transport.call(request, pb.CancelBuildResponse, repeatable=True)
        return to_record(Build, reply.build)

    def list(self, template: str = "", *, limit: int | None = None) -> list[Build]:
        """Newest first."""
        request = pb.ListBuildsRequest(template=template)
        found = self._transport.collect(request, pb.ListBuildsResponse, limit)
        return [to_record(Build, build) for build in found]
