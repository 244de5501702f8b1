"""Uploads a CSV to a sandbox, analyses it there with pandas, and brings back a chart.

    python examples/analyse_csv.py

The figures are made up. The analysis stands for untrusted code: it runs in a VM with no network.
"""

import sys
from pathlib import Path

from caisson import CaissonError, Sandbox

SALES = Path(__file__).with_name("sales.csv")
CHART = Path("chart.png")

ANALYSIS = """
import matplotlib.pyplot as plt
import pandas as pd

sales = pd.read_csv("sales.csv", parse_dates=["month"])
sales["revenue"] = sales["units"] * sales["unit_price"]
print(sales.groupby("region")[["units", "revenue"]].sum().sort_values("revenue", ascending=False))

monthly = sales.pivot_table(index="month", columns="region", values="revenue", aggfunc="sum")
axes = monthly.plot(figsize=(8, 4.5), marker="o", title="Revenue by region", ylim=(0, None))
axes.set(xlabel=None, ylabel="Revenue")
axes.grid(alpha=0.3)
plt.savefig("chart.png", dpi=110, bbox_inches="tight")
"""


def say(line: str) -> None:
    print(line, file=sys.stderr)


def main() -> None:
    # The lifetime removes the sandbox even if this program hangs.
    with Sandbox.create("data", lifetime="1h", on_progress=say) as box:
        say(f"Analysing {SALES.name} in sandbox {box.id}")
        box.files.upload(SALES, "sales.csv")
        box.files.write("analyse.py", ANALYSIS)
        result = box.run("python3 analyse.py", check=True)
        box.files.download("chart.png", CHART)
    print(result.stdout)
    print(f"The chart is in {CHART.resolve()}")


if __name__ == "__main__":
    try:
        main()
    except CaissonError as error:
        sys.exit(str(error))
