"""docs/operating/security.md counts exactly what is tried."""

import re
from collections import Counter
from pathlib import Path

from tests.system.security.evasions import EVASIONS

DOCUMENT = Path(__file__).parents[3] / "docs/operating/security.md"


def test_the_evasions_are_counted():
    text = DOCUMENT.read_text()
    listed = {kind: int(count) for kind, count in re.findall(r"^\| (.+?) \| (\d+) \|", text, re.M)}
    assert listed == Counter(evasion.kind for evasion in EVASIONS)
    assert len({(evasion.kind, evasion.id) for evasion in EVASIONS}) == len(EVASIONS)
    assert f"{len(EVASIONS)} evasions" in text
