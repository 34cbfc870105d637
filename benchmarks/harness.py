"""What a benchmark reports, and how it times things."""

import json
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any


class OverStarts(float):
    """The median of one figure from each start of a program, with the least and the greatest.

    Arithmetic on it gives a plain float, so change the unit with `times`.
    """

    each: list[float]
    low: float
    high: float
    starts: int

    def __new__(cls, figures: Iterable[float]) -> "OverStarts":
        each = sorted(figures)
        median = super().__new__(cls, statistics.median(each))
        median.each = each
        median.low, median.high, median.starts = each[0], each[-1], len(each)
        return median

    def __reduce__(self) -> tuple[type, tuple[list[float]]]:
        return OverStarts, (self.each,)

    def times(self, factor: float) -> "OverStarts":
        return OverStarts(figure * factor for figure in self.each)


@dataclass(frozen=True)
class Row:
    """One case. `others` holds the peers and floors, measured in the same run and unit.

    Less is better, unless the unit is "a second" or ends in "/s". A row that only checks a goal,
    or repeats another's case, has `on_page=False`, and stays in the benchmark's own output.
    """

    case: str
    unit: str
    ferrule: float
    others: Mapping[str, float] = field(default_factory=dict)
    goal: str = ""
    met: bool | None = None
    on_page: bool = True

    def to_json(self) -> str:
        """One line, in which an `OverStarts` is the list of its figures."""
        others = {name: _encode(figure) for name, figure in self.others.items()}
        return json.dumps({**vars(self), "ferrule": _encode(self.ferrule), "others": others})

    @staticmethod
    def from_json(line: str | bytes) -> "Row":
        fields = json.loads(line)
        others = {name: _decode(figure) for name, figure in fields["others"].items()}
        return Row(**{**fields, "ferrule": _decode(fields["ferrule"]), "others": others})


def _encode(figure: float) -> float | list[float]:
    return figure.each if isinstance(figure, OverStarts) else figure


def _decode(figure: Any) -> float:
    return OverStarts(figure) if isinstance(figure, list) else float(figure)


def median_seconds(work: Callable[[], object], *, repeat: int, warmup: int = 1) -> float:
    return interleaved({"": work}, repeat=repeat, warmup=warmup)[""]


def interleaved(
    works: Mapping[str, Callable[[], object]], *, repeat: int, warmup: int = 1
) -> dict[str, float]:
    """The median seconds of each, taking turns so that all see the same machine."""
    times = commands_in_turns(works, repeat=repeat, warmup=warmup)
    return {name: float(seconds) for name, seconds in times.items()}


def commands_in_turns(
    works: Mapping[str, Callable[[], object]], *, repeat: int, warmup: int = 1
) -> dict[str, OverStarts]:
    """`interleaved` with the spread, for works that each start a program."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(warmup + repeat):
        for name, work in works.items():
            start = time.perf_counter()
            work()
            times[name].append(time.perf_counter() - start)
    return {name: OverStarts(seen[warmup:]) for name, seen in times.items()}
