"""What a benchmark reports, and how it times things."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field


class OverStarts(float):
    """The median of one figure from each start of a program, with the least and the greatest."""

    low: float
    high: float
    starts: int

    def __new__(cls, figures: Iterable[float]) -> "OverStarts":
        each = sorted(figures)
        median = super().__new__(cls, statistics.median(each))
        median.low, median.high, median.starts = each[0], each[-1], len(each)
        return median


@dataclass(frozen=True)
class Row:
    """One case. `others` holds the peers and floors, measured in the same run and unit."""

    case: str
    unit: str
    ferrule: float
    others: Mapping[str, float] = field(default_factory=dict)
    goal: str = ""
    met: bool | None = None


def median_seconds(work: Callable[[], object], *, repeat: int, warmup: int = 1) -> float:
    return interleaved({"": work}, repeat=repeat, warmup=warmup)[""]


def interleaved(
    works: Mapping[str, Callable[[], object]], *, repeat: int, warmup: int = 1
) -> dict[str, float]:
    """The median seconds of each, taking turns so that all see the same machine."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(warmup + repeat):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seen[warmup:]) for name, seen in times.items()}
