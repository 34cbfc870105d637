"""What one start measures of a case, and the row that several starts make."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.harness import OverStarts, Row


@dataclass(frozen=True)
class Figures:
    case: str
    unit: str
    ferrule: float
    others: dict[str, float] = field(default_factory=dict)
    goal: str = ""
    #: The goal is met up to `limit` times the figure named `of`, or with no name up to `limit`.
    limit: float = 0.0
    of: str = ""
    on_page: bool = True


def row_of(starts: Sequence[Figures]) -> Row:
    """The goal is judged on the medians, and not at all if its peer is not installed."""
    first, ferrule = starts[0], OverStarts(start.ferrule for start in starts)
    others = {name: OverStarts(start.others[name] for start in starts) for name in first.others}
    base = others.get(first.of) if first.of else 1.0
    met = ferrule <= first.limit * base if first.goal and base is not None else None
    return Row(first.case, first.unit, ferrule, others, first.goal, met, first.on_page)
