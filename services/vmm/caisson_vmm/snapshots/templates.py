"""The two kinds of template: built in, by name, and built by a user, by its store object."""

from caisson_lib.base.errors import CaissonError, Reason
from caisson_proto.vmm.v1.storage_pb2 import Manifest
from caisson_vmm.images import TEMPLATES
from caisson_vmm.store.objects import Objects

_BUILT = "@"


def is_built(template: str) -> bool:
    return template.startswith(_BUILT)


def exists(objects: Objects, template: str) -> bool:
    if is_built(template):
        return template[1:].isalnum() and objects.exists(template[1:])
    return template in TEMPLATES


def require(objects: Objects, template: str) -> None:
    if not exists(objects, template):
        raise CaissonError(
            Reason.TEMPLATE_NOT_FOUND,
            "The template has just been rebuilt or deleted. Try again."
            if is_built(template)
            else f"There is no template {template!r}. Use one of: {', '.join(sorted(TEMPLATES))}.",
        )


def stored_template(objects: Objects, template: str) -> Manifest:
    """Blocks. Its one file is the disk, and its spec has what sandboxes get besides."""
    require(objects, template)
    return objects.manifest(template[1:])


def build_key(objects: Objects, template: str) -> str:
    """Blocks. Templates that have the same one, unless it is empty, can share a base."""
    return stored_template(objects, template).build_key if is_built(template) else ""
