"""A file's description in E2B's form. No I/O."""

import stat
from typing import Any

from caisson_api.frontends.e2b.files import naming
from caisson_proto.api.v1 import file_pb2 as pb

# E2B keeps a file's metadata in the extended attributes `user.e2b.KEY`.
METADATA_PREFIX = "e2b."
_TYPES = {
    pb.FILE_TYPE_FILE: ("FILE_TYPE_FILE", stat.S_IFREG),
    pb.FILE_TYPE_FOLDER: ("FILE_TYPE_DIRECTORY", stat.S_IFDIR),
    pb.FILE_TYPE_SYMLINK: ("FILE_TYPE_SYMLINK", stat.S_IFLNK),
}
_OTHER = ("FILE_TYPE_UNSPECIFIED", 0)


def metadata(info: pb.FileInfo) -> dict[str, Any]:
    """Empty rather than a key with no value, which the oldest SDK cannot take."""
    pairs = {
        name.removeprefix(METADATA_PREFIX): value
        for name, value in info.attributes.items()
        if name.startswith(METADATA_PREFIX)
    }
    return {"metadata": pairs} if pairs else {}


def entry(info: pb.FileInfo) -> dict[str, Any]:
    """A link has the type and the mode of what it leads to."""
    end = info.link_end if info.HasField("link_end") else info
    described = {
        **naming(info),
        **metadata(info),
        "type": _TYPES.get(end.type, _OTHER)[0],
        "size": str(min(info.size, 2**63 - 1)),
        "mode": end.mode & 0o777,
        "permissions": stat.filemode(_TYPES.get(info.type, _OTHER)[1] | info.mode & 0o7777),
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": info.modify_time.ToJsonString(),
    }
    if info.type == pb.FILE_TYPE_SYMLINK:
        described |= {"isSymlink": True, "symlinkTarget": info.link_end.path or info.symlink_target}
    return described
