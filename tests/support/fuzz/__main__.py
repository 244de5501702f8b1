import importlib
import os
import sys
from pathlib import Path

import atheris

from tests.support.fuzz import TARGETS

_CACHE = Path(__file__).parents[3] / ".cache/fuzz"
# Their branches guide the search too, towards what the two sides read differently.
_INSTRUMENTED = ["caisson_netgw", "caisson_lib", "h11", "dns"]


def main(name, *options):
    with atheris.instrument_imports(include=_INSTRUMENTED):
        target = importlib.import_module(f"{__package__}.{name}")
    folder = Path(os.environ.get("TESTS_FUZZ_FOLDER", _CACHE)) / name
    (corpus := folder / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate([*target.SEEDS, *target.FOUND]):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
    defaults = [f"-dict={folder}/words", f"-artifact_prefix={folder}/", "-max_len=2048"]
    atheris.Setup([name, *defaults, "-print_final_stats=1", *options, str(corpus)], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        raise SystemExit(f"Name a target, and then libFuzzer's options: {', '.join(TARGETS)}.")
    main(*sys.argv[1:])
