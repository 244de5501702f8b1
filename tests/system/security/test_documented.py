"""docs/operating/security.md lists exactly what is tried."""

from pathlib import Path

from tests.system.security.evasions import EVASIONS

DOCUMENT = Path(__file__).parents[3] / "docs/operating/security.md"


def rows_under(header):
    table = DOCUMENT.read_text().partition(f"{header}\n")[2].partition("\n\n")[0]
    return table.splitlines()[1:]


def test_the_evasions_are_listed():
    assert rows_under("| Kind | Attempt | Control |") == [evasion.row for evasion in EVASIONS]
    assert len({evasion.row for evasion in EVASIONS}) == len(EVASIONS) >= 40
    assert f"{len(EVASIONS)} evasions" in DOCUMENT.read_text()


def test_the_controls_are_listed():
    controls = {evasion.control.row for evasion in EVASIONS}
    assert rows_under("| Control | What is changed |") == sorted(controls)
