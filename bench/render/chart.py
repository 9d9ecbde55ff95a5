"""Draws speed-ups as an SVG of horizontal bars. The same bars give the same bytes.

The picture has its own background, so it reads on any page; it turns dark with the reader's theme.
"""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

WIDTH, TOP, ROW, BOTTOM = 860, 44, 26, 32
LEFT, SPAN = 380, 290  # where the bars start, and the length of the axis

STYLE = """<style>
svg { font: 13px Helvetica, Arial, sans-serif }
.page { fill: #ffffff } text { fill: #1f2328 } line { stroke: #1f2328 }
.faster { fill: #1f77d0 } .slower { fill: #c8651b }
@media (prefers-color-scheme: dark) {
.page { fill: #0d1117 } text { fill: #e6edf3 } line { stroke: #e6edf3 }
}
</style>"""


class Bar(NamedTuple):
    label: str
    ratio: float
    note: str


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(title: str, bars: Sequence[Bar]) -> str:
    """The axis starts at 0, and a dashed line marks the peer's speed."""
    unit = SPAN / max(1, *(bar.ratio for bar in bars))
    end = TOP + ROW * len(bars)
    parity = math.floor(LEFT + unit) + 0.5
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{end + BOTTOM}" '
        f'viewBox="0 0 {WIDTH} {end + BOTTOM}" role="img">',
        f"<title>{escape(title)}</title>",
        STYLE,
        '<rect class="page" width="100%" height="100%" rx="6"/>',
        f'<g font-weight="bold">{_text(WIDTH / 2, 24, title, "middle")}</g>',
    ]
    for index, bar in enumerate(bars):
        y = TOP + ROW * index
        kind = "faster" if bar.ratio >= 1 else "slower"
        parts += [
            _text(LEFT - 10, y + 14, bar.label, "end"),
            f'<rect class="{kind}" x="{LEFT}" y="{y}" width="{bar.ratio * unit:.1f}" height="18"/>',
            _text(LEFT + max(bar.ratio, 1) * unit + 8, y + 14, bar.note),
        ]
    parts += [
        f'<line x1="{parity}" x2="{parity}" y1="{TOP - 6}" y2="{end}" stroke-dasharray="4 3"/>',
        _text(parity, end + 16, "1x: the peer", "middle"),
        "</svg>",
    ]
    return "\n".join(parts) + "\n"
