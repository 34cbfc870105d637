"""The chart of docs/performance.md: Ferrule's lead over the best peer, for each case."""

import math
from collections.abc import Iterable
from html import escape

from benchmarks.figures import Section, best_peer, number

_LABELS, _SIDE, _WIDTH, _ROW = 440, 200, 1000, 20


def draw(sections: Iterable[Section]) -> str:
    leads = {s.title: [(r.case, *p) for r in s.rows if (p := best_peer(r))] for s in sections}
    groups = {title: bars for title, bars in leads.items() if bars}
    logs = [
        0.0,
        1.0,
        *(
            math.log10(lead)
            for bars in groups.values()
            for _, _, lead in bars
            if 0 < lead < math.inf
        ),
    ]
    least, most = min(logs), max(logs)
    scale = (_WIDTH - _LABELS - _SIDE) / (most - least)
    level = _LABELS - least * scale
    height = _ROW * (sum(len(bars) + 1 for bars in groups.values()) + 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
        f'<text x="10" y="{_ROW}" font-weight="bold">How many times better than the best peer '
        "(log scale; left of the line, the peer wins)</text>",
    ]
    top = _ROW
    for title, bars in groups.items():
        top += _ROW
        parts.append(f'<text x="10" y="{top + 12}" font-weight="bold">{escape(title)}</text>')
        for case, peer, lead in bars:
            top += _ROW
            if 0 < lead < math.inf:
                log, label = math.log10(lead), f"{number(lead)}x {peer}"
            else:
                log, label = (most, f"zero, unlike {peer}") if lead else (least, f"{peer} is zero")
            end = level + log * scale
            parts += [
                f'<text x="{_LABELS - 8}" y="{top + 12}" text-anchor="end">{_plain(case)}</text>',
                f'<rect x="{min(level, end):.1f}" y="{top}" width="{abs(end - level):.1f}" '
                f'height="{_ROW - 5}" fill="{"#2b6cb0" if lead >= 1 else "#c05621"}"/>',
                f'<text x="{max(level, end) + 5:.1f}" y="{top + 12}">{_plain(label)}</text>',
            ]
    parts.append(f'<path d="M{level:.1f} {_ROW * 1.7}V{height - _ROW}" stroke="black"/></svg>')
    return "\n".join(parts) + "\n"


def _plain(markdown: str) -> str:
    return escape(markdown.replace("`", ""))
