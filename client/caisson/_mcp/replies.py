"""What the model is told of a command, a cell or a folder. No I/O."""

import base64
from collections.abc import Mapping, Sequence

from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent

from caisson._mcp import images
from caisson._mcp.excerpt import Excerpt, shares
from caisson._text import printable
from caisson.records import FileInfo, Result
from caisson.records.code import Execution

MAX_IMAGES = 8
_IMAGE_TYPES = ("image/png", "image/jpeg")
_TEXT_TYPES = ("text/markdown", "text/latex", "text/plain")


def reply(text: str, *, failed: bool = False) -> CallToolResult:
    return CallToolResult(content=[TextContent(text=text)], is_error=failed)


def image(data: bytes) -> ImageContent:
    return ImageContent(mime_type=images.media_type(data), data=base64.b64encode(data).decode())


def of_command(result: Result, stdout: Excerpt, stderr: Excerpt, limit: int) -> CallToolResult:
    if result.timed_out:
        ending = "Killed at its timeout. Raise timeout_seconds, or run it in the background."
    elif result.out_of_memory:
        ending = f"Exit code {result.exit_code}. A process ran out of memory, and was killed."
    else:
        ending = f"Exit code {result.exit_code}"
    sections = _sections({"": stdout, "stderr": stderr}, limit)
    return reply(
        "\n".join([*sections, f"[{ending}]"]), failed=result.out_of_memory or not result.ok
    )


def so_far(stdout: Excerpt, stderr: Excerpt, limit: int) -> str:
    return "\n".join(_sections({"": stdout, "stderr": stderr}, limit))


def of_cell(cell: Execution, stdout: Excerpt, stderr: Excerpt, limit: int) -> CallToolResult:
    values, trace = Excerpt(limit), Excerpt(limit)
    blocks: list[ContentBlock] = []
    for forms in (result.data for result in cell.results):
        if (encoded := _first_of(forms, _IMAGE_TYPES)) is None:
            values.add(f"{_first_of(forms, _TEXT_TYPES) or ', '.join(forms)}\n")
            continue
        try:
            if len(blocks) == MAX_IMAGES:
                raise ValueError(f"a reply holds {MAX_IMAGES} at most")
            blocks.append(image(base64.b64decode(encoded)))
        except ValueError as error:
            values.add(f"[An image was left out: {error}.]\n")
    if cell.error and cell.error.timed_out:
        trace.add("Interrupted at its timeout. Raise timeout_seconds if it needs longer.\n")
    if cell.error:
        trace.add(cell.error.traceback or f"{cell.error.name}: {cell.error.value}")
    sections = _sections({"": stdout, "stderr": stderr, "result": values, "error": trace}, limit)
    if not sections and not blocks:
        sections = ["[No output]"]
    if cell.truncated and stdout.size + stderr.size <= limit:
        sections.append("[Some results were too large to keep.]")
    text: list[ContentBlock] = [TextContent(text="\n".join(sections))] if sections else []
    return CallToolResult(content=text + blocks, is_error=not cell.ok)


def of_folder(entries: Sequence[FileInfo], limit: int) -> CallToolResult:
    listing = Excerpt(limit)
    for entry in entries:
        ending = {"folder": "/", "symlink": f" -> {entry.symlink_target}"}.get(entry.type)
        listing.add(printable(entry.path + (ending or f"  {entry.size} bytes")) + "\n")
    return reply(listing.text(limit) or "[The folder is empty.]")


def _first_of(forms: Mapping[str, str], types: Sequence[str]) -> str | None:
    return next((forms[each] for each in types if each in forms), None)


def _sections(parts: Mapping[str, Excerpt], limit: int) -> list[str]:
    """The parts share the limit, so that a flood in one cannot push out an error in another."""
    rooms = shares(limit, [part.size for part in parts.values()])
    return [
        f"[{title}]\n" * bool(title) + part.text(room).removesuffix("\n")
        for (title, part), room in zip(parts.items(), rooms, strict=True)
        if part.size
    ]
