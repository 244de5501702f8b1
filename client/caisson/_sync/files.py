# Generated from _async/files.py by tools/sync_sdk.py. Do not edit.
"""A sandbox's files."""

import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from caisson import errors
from caisson._inputs import arguments
from caisson._inputs.arguments import LocalPath
from caisson._model.convert import to_record
from caisson._sync import runtime
from caisson._sync.sources import chunks_of
from caisson._sync.transport import SandboxResource
from caisson._transfer import links
from caisson._transfer.extract import FileExtractor, FolderExtractor
from caisson._transfer.pack import pack_folder, read_file
from caisson.records import Download, FileEvent, FileInfo
from caisson_proto.api.v1 import file_pb2 as pb

_DEFAULT_MAX_READ = 1 << 30
_MAX_LISTED = 2_000_000


class Files(SandboxResource):
    """`box.files`. Each call acts as `user`, by default `user`, at whose home paths start."""

    def read(self, path: str, *, user: str = "", max_size: int = _DEFAULT_MAX_READ) -> bytes:
        """A file's bytes. Past `max_size`, raises `LimitExceededError`."""

        def attempt() -> bytes:
            content = bytearray()
            with closing(self.stream(path, user=user)) as chunks:
                for chunk in chunks:
                    content += chunk
                    if len(content) > max_size:
                        raise errors.LimitExceededError(
                            f"{path!r} holds more than {max_size} bytes. "
                            "Use `download` or `stream`, or raise `max_size`."
                        )
            return bytes(content)

        return self._transport.repeat(attempt)

    def read_text(
        self,
        path: str,
        *,
        encoding: str = "utf-8",
        user: str = "",
        max_size: int = _DEFAULT_MAX_READ,
    ) -> str:
        return (self.read(path, user=user, max_size=max_size)).decode(encoding)

    def stream(self, path: str, *, user: str = "") -> Generator[bytes, None]:
        """Yields a file's bytes, in constant memory."""
        request = pb.ReadFileRequest(sandbox_id=self._id, path=path, user=user)
        return self._transport.download(request)

    def write(
        self, path: str, data: runtime.Source, *, mode: int | None = None, user: str = ""
    ) -> FileInfo:
        """Writes text, bytes, a binary file or an iterable of bytes, making the parent folders.

        As `cat > path`, but the old file stays until the last byte has arrived.
        """
        return self._write(path, lambda: data, mode, user, isinstance(data, str | bytes))

    def _write(
        self,
        path: str,
        source: Callable[[], runtime.Source],
        mode: int | None,
        user: str,
        repeatable: bool,
    ) -> FileInfo:
        if mode is not None:
            arguments.whole_number("mode", mode, 0, 0o7777)
        request = pb.WriteFileRequest(sandbox_id=self._id, path=path, user=user, mode=mode)
        reply = self._transport.call(
            request, pb.WriteFileResponse, body=lambda: chunks_of(source()), repeatable=repeatable
        )
        return to_record(FileInfo, reply.info)

    def upload(self, source: LocalPath, destination: str, *, user: str = "") -> FileInfo:
        """Copies a local file to `destination`, or a local folder's contents into it.

        Raises `IncompleteCopyError`, once the rest is copied, if an entry cannot be.
        """
        local = Path(source)
        runtime.blocking(links.refuse_marked, local)
        status = runtime.blocking(local.stat)
        if not local.is_dir():
            regular = local.is_file()
            write = functools.partial(self._write, destination, lambda: read_file(local))
            if regular:
                # A user may write another's file, and yet not change its mode.
                with suppress(errors.PermissionDeniedError):
                    return write(status.st_mode & 0o777, user, True)
            return write(None, user, regular)
        skipped: dict[str, str] = {}
        request = pb.WriteFolderRequest(sandbox_id=self._id, path=destination, user=user)
        reply = self._transport.call(
            request, pb.WriteFolderResponse, body=lambda: chunks_of(pack_folder(local, skipped))
        )
        if skipped:
            raise errors.IncompleteCopyError(skipped)
        return to_record(FileInfo, reply.info)

    def download(
        self,
        source: str,
        destination: LocalPath,
        *,
        user: str = "",
        max_size: int | None = None,
        check: bool = True,
    ) -> Download:
        """Copies a file to the local `destination`, or a folder's contents into it.

        Nothing is written outside `destination`, and nothing there changes until all has arrived.
        With `check`, raises `IncompleteCopyError`, once the rest is copied, if an entry cannot be.
        """
        request = pb.StatFileRequest(sandbox_id=self._id, path=source, user=user)
        info = (self._transport.call(request, pb.StatFileResponse)).info
        end = info.link_end if info.HasField("link_end") else info
        mode = None if end.type == pb.FILE_TYPE_FOLDER else end.mode
        done = self._transport.repeat(
            functools.partial(self._download, source, Path(destination), user, max_size, mode)
        )
        if check and done.skipped:
            raise errors.IncompleteCopyError(done.skipped)
        return done

    def _download(
        self, source: str, destination: Path, user: str, max_size: int | None, mode: int | None
    ) -> Download:
        """Fetches a file that has this `mode`, or with none, a folder."""
        request_type = pb.ReadFolderRequest if mode is None else pb.ReadFileRequest
        request = request_type(sandbox_id=self._id, path=source, user=user)
        extractor = (
            FolderExtractor(destination) if mode is None else FileExtractor(destination, mode)
        )
        try:
            received = 0
            with closing(self._transport.download(request)) as chunks:
                for chunk in chunks:
                    received += len(chunk)
                    if max_size is not None and received > max_size:
                        raise errors.LimitExceededError(
                            f"{source!r} comes to more than `max_size`, {max_size} bytes."
                        )
                    runtime.blocking(extractor.write, chunk)
            return runtime.blocking(extractor.commit)
        finally:
            runtime.blocking(extractor.close)

    def stat(self, path: str, *, user: str = "") -> FileInfo:
        """Describes a path, without following a final symbolic link."""
        request = pb.StatFileRequest(sandbox_id=self._id, path=path, user=user)
        return to_record(FileInfo, (self._transport.call(request, pb.StatFileResponse)).info)

    def exists(self, path: str, *, user: str = "") -> bool:
        try:
            self.stat(path, user=user)
        except errors.PathNotFoundError:
            return False
        return True

    def mkdir(self, path: str, *, user: str = "") -> FileInfo:
        """Makes a folder and its parents. One that exists already is fine."""
        request = pb.MakeFolderRequest(sandbox_id=self._id, path=path, user=user)
        reply = self._transport.call(request, pb.MakeFolderResponse, repeatable=True)
        return to_record(FileInfo, reply.info)

    def move(self, source: str, destination: str, *, user: str = "") -> FileInfo:
        request = pb.MoveFileRequest(
            sandbox_id=self._id, path=source, destination=destination, user=user
        )
        return to_record(FileInfo, (self._transport.call(request, pb.MoveFileResponse)).info)

    def remove(self, path: str, *, user: str = "") -> None:
        """Removes a file, or a folder with all that is in it."""
        request = pb.RemoveFileRequest(sandbox_id=self._id, path=path, user=user)
        self._transport.call(request, pb.RemoveFileResponse)

    @contextmanager
    def watch(
        self, path: str, *, recursive: bool = False, user: str = ""
    ) -> Generator[Iterator[FileEvent], None]:
        """Gives an iterator of the changes in a folder from the start of the block.

        An `overflow` event says that some were missed, as when the server restarted.
        """
        request = pb.WatchFilesRequest(
            sandbox_id=self._id, path=path, user=user, recursive=recursive
        )

        def changes() -> Generator[FileEvent, None]:
            for reply in replies:
                # An empty message means that a watch is in place: a new one, after a gap.
                reply.change = reply.change or pb.FILE_CHANGE_OVERFLOW
                yield to_record(FileEvent, reply)

        stream = self._transport.stream(request, pb.WatchFilesResponse, resumable=True)
        with closing(stream) as replies, closing(changes()) as events:
            next(replies, None)
            yield events

    def list(self, path: str = ".", *, depth: int = 1, user: str = "") -> list[FileInfo]:
        """A folder's entries, `depth` levels down, depth first and by name."""
        depth = arguments.whole_number("depth", depth, 1, 2**32 - 1)
        request = pb.ListFilesRequest(sandbox_id=self._id, path=path, user=user, depth=depth)

        def attempt() -> list[FileInfo]:
            entries: list[FileInfo] = []
            size = 0
            with closing(self._transport.stream(request, pb.ListFilesResponse)) as replies:
                for reply in replies:
                    entries += (to_record(FileInfo, entry) for entry in reply.entries)
                    size += reply.ByteSize()
                    if len(entries) > _MAX_LISTED or size > _DEFAULT_MAX_READ:
                        raise errors.LimitExceededError(
                            f"{path!r} holds over {_MAX_LISTED} entries. List less of it."
                        )
            return entries

        return self._transport.repeat(attempt)
