"""`client.builds`: builds of templates, under way and past."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from caisson._async import runtime
from caisson._async.transport import AsyncResource
from caisson._model.convert import to_record
from caisson.errors import TemplateBuildFailedError
from caisson.records import Build, BuildLogLine
from caisson_proto.api.v1 import build_pb2 as pb


class AsyncBuilds(AsyncResource):
    async def get(self, build_id: str) -> Build:
        request = pb.GetBuildRequest(build_id=build_id)
        return to_record(Build, (await self._transport.call(request, pb.GetBuildResponse)).build)

    async def log(
        self, build_id: str, *, follow: bool = False
    ) -> AsyncGenerator[BuildLogLine, None]:
        """Yields the log so far and, with `follow`, the rest as it comes."""
        request = pb.ReadBuildLogRequest(build_id=build_id, follow=follow)
        stream = self._transport.stream(request, pb.ReadBuildLogResponse, resumable=True)
        async with aclosing(stream) as replies:
            async for reply in replies:
                request.offset += len(reply.lines)
                for line in reply.lines:
                    yield to_record(BuildLogLine, line)

    async def wait(self, build_id: str, *, on_log: Callable[[BuildLogLine], object]) -> Build:
        """Returns a build once it is ready, and raises `TemplateBuildFailedError` if it fails."""
        async with aclosing(self.log(build_id, follow=True)) as lines:
            async for line in lines:
                await runtime.notify(on_log, line)
        build = await self.get(build_id)
        if build.state != "ready":
            place = f" [{build.failed_step}]" if build.failed_step else ""
            raise TemplateBuildFailedError(
                f"The build of {build.template} failed{place}. {build.error}"
            )
        return build

    async def cancel(self, build_id: str) -> Build:
        request = pb.CancelBuildRequest(build_id=build_id)
        reply = await self._transport.call(request, pb.CancelBuildResponse, repeatable=True)
        return to_record(Build, reply.build)

    async def list(self, template: str = "", *, limit: int | None = None) -> list[Build]:
        """Newest first."""
        request = pb.ListBuildsRequest(template=template)
        found = await self._transport.collect(request, pb.ListBuildsResponse, limit)
        return [to_record(Build, build) for build in found]
