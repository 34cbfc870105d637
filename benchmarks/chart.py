"""The chart of docs/performance.md. It is drawn from the page's tables, so the two agree."""

import math
import re
from collections.abc import Iterator
from html import escape

_PEER = re.compile(r"Monarch|Ray|DCP|auditwheel")
_LABELS, _SIDE, _WIDTH, _ROW = 430, 90, 960, 20


def _number(text: str) -> float:
    return float(text.replace(",", ""))


def leads(page: str) -> Iterator[tuple[str, str, float]]:
    """Each case that has a peer, its best peer, and how many times better Ferrule is."""
    rows = re.findall(r"^\| (.+?) \| ([\d,.e+-]+) (.+?) \| (.+?) \|", page, re.MULTILINE)
    for case, figure, unit, others in rows:
        ours = _number(figure)
        beside = re.findall(r"(?:^|; )(.+?) ([\d,.e+-]+) \([^()]+x\)", others)
        peers = [(name, _number(value)) for name, value in beside if _PEER.search(name)]
        if peers and ours > 0:
            power = -1 if unit == "a second" else 1
            lead, name = min(((value / ours) ** power, name) for name, value in peers)
            yield case.replace("`", ""), name, lead


def draw(page: str) -> str:
    bars = list(leads(page))
    logs = [0.0, 1.0, *(math.log10(lead) for _, _, lead in bars)]
    scale = (_WIDTH - _LABELS - 2 * _SIDE) / (max(logs) - min(logs))
    level = _LABELS - min(logs) * scale
    height = _ROW * (len(bars) + 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        f'<text x="10" y="{_ROW}" font-weight="bold">How many times better than the best peer '
        "(log scale; left of the line, the peer wins)</text>",
    ]
    for index, (case, peer, lead) in enumerate(bars):
        top, end = _ROW * (index + 2), level + math.log10(lead) * scale
        label = f"{lead:{',.0f' if lead >= 100 else '.3g'}}x {escape(peer)}"
        parts += [
            f'<text x="{_LABELS - 8}" y="{top + 12}" text-anchor="end">{escape(case)}</text>',
            f'<rect x="{min(level, end):.1f}" y="{top}" width="{abs(end - level):.1f}" '
            f'height="{_ROW - 5}" fill="{"#2b6cb0" if lead >= 1 else "#c05621"}"/>',
            f'<text x="{max(level, end) + 5:.1f}" y="{top + 12}">{label}</text>',
        ]
    parts.append(f'<path d="M{level:.1f} {_ROW * 1.7}V{height - _ROW}" stroke="black"/></svg>')
    return "\n".join(parts) + "\n"
