"""Forks a sandbox to try three fixes for a bug at once, and keeps the one that does best.

    python examples/try_fixes.py

The fixes stand for a model's suggestions. The sandbox is set up once, not three times.
"""

import asyncio
import sys
from contextlib import AsyncExitStack

from caisson import AsyncSandbox, CaissonError

BUG = "return values[len(values) // 2]"
MODULE = f"""
def median(values):
    {BUG}
"""
FIXES = {
    "sort first": "return sorted(values)[len(values) // 2]",
    "average the middle two": "s = sorted(values); n = len(s) // 2; return (s[n] + s[~n]) / 2",
    "take the mean": "return sum(values) / len(values)",
}
TESTS = """
from stats import median

CASES = [([7], 7), ([1, 2, 9], 2), ([9, 1, 2], 2), ([1, 3], 2), ([4, 1, 2, 10], 3)]
print(sum(median(values) == expected for values, expected in CASES))
"""


async def score(box: AsyncSandbox) -> int:
    """How many cases pass. A fix that crashes or hangs passes none."""
    result = await box.run("python3 -B check.py", timeout="2m")
    return int(result.stdout) if result.ok else 0


async def attempt(box: AsyncSandbox, fix: str) -> int:
    source = await box.files.read_text("stats.py")
    await box.files.write("stats.py", source.replace(BUG, fix))
    return await score(box)


async def main() -> None:
    async with await AsyncSandbox.create(lifetime="1h") as box:
        await box.files.write("stats.py", MODULE)
        await box.files.write("check.py", TESTS)
        print(f"before: {await score(box)} pass")

        async with AsyncExitStack() as stack:
            forks = [await stack.enter_async_context(each) for each in await box.fork(len(FIXES))]
            scores = await asyncio.gather(*map(attempt, forks, FIXES.values()))
            for name, passed in zip(FIXES, scores, strict=True):
                print(f"{name}: {passed} pass")

            # The original takes on the winner's whole state, and keeps its own id.
            best = scores.index(max(scores))
            await box.rollback(await forks[best].snapshot(temporary=True))

        print(f"kept {list(FIXES)[best]!r}: {await score(box)} pass")
        print(await box.files.read_text("stats.py"))


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except CaissonError as error:
        sys.exit(str(error))
