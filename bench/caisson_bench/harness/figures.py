"""What a benchmark reports: a measure beside its baseline from the same run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    baseline_name: str = ""
    baseline: float | None = None
    # Targets bound the ratio to the baseline, or the value itself where there is none.
    at_most: float | None = None
    at_least: float | None = None
    emulated: bool = False
    # Whether its workers were.
    simulated: bool = False

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline if self.baseline else None

    @property
    def met(self) -> bool | None:
        judged = self.value if self.ratio is None else self.ratio
        if self.at_most is not None:
            return judged <= self.at_most
        return None if self.at_least is None else judged >= self.at_least
