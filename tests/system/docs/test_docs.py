"""Every link and path in the Markdown files exists, and the README quotes its figures rightly."""

import re
import subprocess
from collections import Counter
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).resolve().parents[3]
_LISTING = subprocess.run(
    # As root, git would refuse a clone that belongs to someone else.
    ["git", "-c", "safe.directory=*", "ls-files", "-z", "-c", "-o", "--exclude-standard"],
    cwd=ROOT,
    capture_output=True,
    text=True,
    check=True,
).stdout
FILES = sorted({name for name in _LISTING.split("\0") if (ROOT / name).is_file()})
PAGES = [name for name in FILES if name.endswith(".md")]
TOP_FOLDERS = {name.split("/")[0] for name in FILES if "/" in name}

# Each row of the README's figures, and the row of performance.md that it quotes.
QUOTED_ROWS = {
    "Create from the warm pool": "Create from the pool, p50",
    "Suspend and resume a 4 GiB sandbox": "Suspend and resume at 4 GiB",
    "Agents of 512 MiB": "Agents, with no failed command",
    "on 32 connections": "Requests/s, 32 connections",
    "on one connection": "Requests/s, 1 connection",
    "Bulk download": "Bulk download",
}


@cache
def prose(page):
    """A page without its fenced blocks."""
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The ids that GitHub gives to a page's headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE):
        text = re.sub(r"\]\(.*?\)", "", heading)
        anchor = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links(page):
    text = re.sub(r"`[^`]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if not re.match(r"\w+:", link)]


def resolves(link, origin):
    """`origin` is the page that has the link."""
    path, _, anchor = unquote(link).partition("#")
    target = origin.parent / path if path else origin
    if anchor and target.suffix == ".md" and target.is_file():
        return anchor in anchors(target)
    return target.exists()


def named_paths(page):
    """Words in backticks that start at a top folder of the repository, or name a Python file."""
    for span in re.findall(r"`([^`]*)`", prose(page)):
        for word in span.split():
            path = word.partition("::")[0]
            if re.fullmatch(r"[\w.*-]+(/[\w.*-]*)+", path) and (
                path.split("/")[0] in TOP_FOLDERS or path.endswith(".py")
            ):
                yield path


def is_in_the_repository(path):
    """A page about one package names its files from there, so any folder can be the start."""
    pattern = re.escape(path.rstrip("/")).replace(r"\*", "[^/]*")
    return any(re.search(rf"(^|/){pattern}($|/)", name) for name in FILES)


def table_rows(text):
    lines = (line for line in text.splitlines() if line.startswith("| "))
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def leading_numbers(cells):
    return [found[0] for cell in cells if (found := re.match(r"\d[\d,.]*\d|\d", cell))]


@pytest.mark.parametrize("name", PAGES)
def test_links_and_anchors_resolve(name):
    page = ROOT / name
    assert [link for link in links(page) if not resolves(link, page)] == []


# The changelog also names files of earlier releases, and a vendor's page those of other projects.
@pytest.mark.parametrize(
    "name", [name for name in PAGES if name != "CHANGELOG.md" and "/vendor/" not in name]
)
def test_named_paths_exist(name):
    assert [path for path in named_paths(ROOT / name) if not is_in_the_repository(path)] == []


def test_pages_that_the_source_names_exist():
    named = {
        (name, link)
        for name in FILES
        for link in re.findall(
            r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", (ROOT / name).read_text(errors="replace")
        )
    }
    assert named
    assert {(name, link) for name, link in named if not resolves(link, ROOT / "README.md")} == set()


def test_every_page_is_in_the_index():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / link.partition("#")[0]).resolve() for link in links(index)}
    manual = {ROOT / name for name in PAGES if name.startswith("docs/")}
    assert manual - listed == {index}


def test_the_readmes_figures_are_those_of_the_performance_page():
    section = (ROOT / "README.md").read_text().split("\n## Figures\n")[1].split("\n## ")[0]
    _, *rows = table_rows(section)
    measured = table_rows((ROOT / "docs/internals/performance.md").read_text())
    for (measure, *cells), (ours, theirs) in zip(rows, QUOTED_ROWS.items(), strict=True):
        assert ours in measure
        (source,) = (row for row in measured if row[0].startswith(theirs))
        value, baseline, ratio = leading_numbers(cells)
        numbers = leading_numbers(source[1:])
        assert [value, baseline] == numbers[:2] and ratio in numbers[2:], measure
