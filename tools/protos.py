"""Generates the stubs in lib/caisson_proto, or checks the contracts.

    python tools/protos.py          format the protos and rewrite the stubs
    python tools/protos.py check    buf format, buf lint, buf breaking, and stale stubs
    python tools/protos.py release  hold all later protos to these; then empty RENAMED

`buf/validate/validate.proto` comes from the installed protovalidate, so that neither needs a
schema registry.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, duration_pb2, field_mask_pb2, timestamp_pb2
from protovalidate._gen.buf.validate import validate_pb

ROOT = Path(__file__).resolve().parent.parent
STUBS = ROOT / "lib/caisson_proto"
# An image, so that the check needs no history. Each release passes it, so the last one is enough.
RELEASED = ROOT / "protos/released.binpb"
VALIDATE = "buf/validate/validate.proto"
# Messages and fields that have a new name since the release, which `buf breaking` would refuse.
# Only internal packages may: they are sent and stored in binary, which holds numbers, not names.
RENAMED = {
    "caisson.scheduler.v1": {"life": "incarnation", "next_life": "next_incarnation"},
    "caisson.vmm.v1": {
        "Blueprint": "MachineSpec",
        "Layer": "StoredFile",
        "Window": "Segment",
        "blueprint": "spec",
        "hold": "leave_paused",
        "life": "incarnation",
        "windows": "segments",
    },
}


def run(*argv: str | Path) -> None:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if subprocess.run(argv, cwd=ROOT, env={**os.environ, "PATH": path}).returncode:
        sys.exit(f"failed: {' '.join(map(str, argv[:3]))}")


def protoc(protos: Path, scratch: Path, *arguments: str) -> None:
    imports = descriptor_pb2.FileDescriptorSet()
    for module in (descriptor_pb2, duration_pb2, field_mask_pb2, timestamp_pb2):
        imports.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
    imports.file.add().ParseFromString(validate_pb.desc().proto.to_binary())
    (scratch / "imports.binpb").write_bytes(imports.SerializeToString())
    sources = sorted(str(path.relative_to(protos)) for path in protos.rglob("*.proto"))
    options = [f"-I{protos}", f"--descriptor_set_in={scratch}/imports.binpb", *arguments]
    run(sys.executable, "-m", "grpc_tools.protoc", *options, *sources)


def build_image(protos: Path, image: Path) -> Path:
    options = ["--include_imports", "--include_source_info", f"--descriptor_set_out={image}"]
    protoc(protos, image.parent, *options)
    return image


def public_comments(scratch: Path) -> str:
    """Comments by full name, as JSON. The OpenAPI description needs them, and stubs lack them."""
    image = build_image(ROOT / "protos", scratch / "comments.binpb").read_bytes()
    comments = {}
    for file in descriptor_pb2.FileDescriptorSet.FromString(image).file:
        for location in file.source_code_info.location:
            if file.package == "caisson.api.v1" and location.leading_comments:
                element: Any = file
                names = [file.package]
                for number, index in zip(location.path[::2], location.path[1::2], strict=False):
                    field = element.DESCRIPTOR.fields_by_number[number]
                    if not field.is_repeated or not field.message_type:
                        break
                    element = getattr(element, field.name)[index]
                    names.append(getattr(element, "name", ""))
                else:
                    comments[".".join(names)] = " ".join(location.leading_comments.split())
    return json.dumps(comments, indent=0, sort_keys=True) + "\n"


def generate(scratch: Path) -> dict[Path, str]:
    """The stubs' contents by path, moved from the SDK's `caisson` package to `caisson_proto`."""
    out = scratch / "out"
    out.mkdir()
    plugins = ("python", "mypy", "grpc_python", "mypy_grpc")
    options = [f"--{plugin}_out={'quiet:' * ('mypy' in plugin)}{out}" for plugin in plugins]
    protoc(ROOT / "protos", scratch, *options, VALIDATE)
    stubs = {STUBS / "py.typed": "", STUBS / "__init__.py": ""}
    stubs[STUBS / "api/v1/comments.json"] = public_comments(scratch)
    for path in out.rglob("*.py*"):
        text = path.read_text()
        if "_grpc" in path.name and "Stub" not in text:
            continue
        text = re.sub(r"^(from|import) caisson\.", r"\1 caisson_proto.", text, flags=re.M)
        text = re.sub(r"^(from|import) buf\.", r"\1 caisson_proto.buf.", text, flags=re.M)
        text = re.sub(r"'caisson\.([\w.]+_pb2)'", r"'caisson_proto.\1'", text)
        relative = Path(str(path.relative_to(out)).removeprefix("caisson/"))
        stubs[STUBS / relative] = text
        stubs.update({STUBS / parent / "__init__.py": "" for parent in relative.parents})
    return stubs


def stale(stubs: dict[Path, str]) -> list[Path]:
    present = {
        path: path.read_text()
        for path in STUBS.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    return sorted(path for path in {*stubs, *present} if stubs.get(path) != present.get(path))


def write(scratch: Path) -> None:
    run("buf", "format", "--write")
    stubs = generate(scratch)
    for path in stale(stubs):
        if path in stubs:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(stubs[path])
        else:
            path.unlink()


def released_under_new_names(scratch: Path) -> Path:
    def rename(message: descriptor_pb2.DescriptorProto, names: dict[str, str]) -> None:
        message.name = names.get(message.name, message.name)
        for field in message.field:
            if field.name in names:
                field.name = names[field.name]
                field.json_name = re.sub(r"_(.)", lambda m: m[1].upper(), field.name)
            if typed := re.fullmatch(r"\.(.+\.v1)\.(\w+)(.*)", field.type_name):
                package, name, inner = typed.groups()
                field.type_name = f".{package}.{RENAMED.get(package, {}).get(name, name)}{inner}"
        for nested in message.nested_type:
            rename(nested, names)

    image = descriptor_pb2.FileDescriptorSet.FromString(RELEASED.read_bytes())
    for file in image.file:
        for message in file.message_type:
            rename(message, RENAMED.get(file.package, {}))
    path = scratch / "released.binpb"
    path.write_bytes(image.SerializeToString())
    return path


def check(scratch: Path) -> None:
    run("buf", "format", "--diff", "--exit-code")
    image = build_image(ROOT / "protos", scratch / "image.binpb")
    run("buf", "lint", image, "--path", "caisson")
    run("buf", "breaking", image, "--against", released_under_new_names(scratch))
    if paths := stale(generate(scratch)):
        names = ", ".join(str(path.relative_to(ROOT)) for path in paths)
        sys.exit(f"Stale stubs: {names}. Run `python tools/protos.py`.")


def release(scratch: Path) -> None:
    if RELEASED.exists():
        check(scratch)
    image = build_image(ROOT / "protos", scratch / "image.binpb")
    run("buf", "build", image, "--exclude-source-info", "--output", RELEASED)


if __name__ == "__main__":
    action = {"": write, "check": check, "release": release}.get(" ".join(sys.argv[1:]))
    if not action:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        action(Path(folder))
