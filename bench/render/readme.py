"""The README's table and chart, from the first GPU's record."""

from collections.abc import Iterator
from typing import NamedTuple

from harness import ratios
from harness.record import OURS, Record

from . import chart
from .markdown import percent, table

CHART = "docs/speed.svg"


class Headline(NamedTuple):
    label: str
    suite: str
    rows: str  # a group, or one row's name
    among: str = ""  # matches the peers; by default those as precise as Tilefish
    ours: str = OURS


HEADLINES = (
    Headline("Attention: paged and ragged serving steps", "attention", "serving"),
    Headline("Attention: dense", "attention", "dense"),
    Headline("NVFP4 linears, 1 to 32 tokens", "linear", "1 to 32 tokens"),
    Headline("NVFP4 linears, 512 tokens and up", "linear", "512 tokens and up"),
    Headline("The same, in FP8 precision", "linear", "512 tokens and up", "FP8", f"{OURS} x FP8"),
    Headline("NVFP4 layers of experts", "experts", "uniform routing"),
    Headline("Block-sparse fp16, 8192^3, 78% empty", "bsr", "block 128, 78% sparse, equal rows"),
    Headline("4 Llama-3-8B layers, decode", "end-to-end", "4 layers, decode, 1 x 2048 tokens"),
    Headline("4 Llama-3-8B layers, prefill", "end-to-end", "prefill"),
)


def _measured(records: list[Record]) -> Iterator[tuple[Headline, ratios.Summary]]:
    for record in [record for record in records if record["backend"] == "cuda"][:1]:
        for line in HEADLINES:
            rows = record["suites"].get(line.suite, {}).get("rows", [])
            own = [row for row in rows if line.rows in (row["name"], *row.get("groups", ()))]
            if found := ratios.summary(own, record["device"], line.ours, line.among):
                yield line, found


def speed_chart(records: list[Record]) -> str | None:
    bars = []
    for line, found in _measured(records):
        peer = "the best peer" if found.best_peers[1:] else found.best_peers[0]
        bars.append(chart.Bar(line.label, found.speed, f"{ratios.times(found.speed)} {peer}"))
    return chart.draw(f"Speed over the peer on {records[0]['device']}", bars) if bars else None


def headlines(records: list[Record]) -> str:
    measured = list(_measured(records))
    if not measured:
        return "No GPU has been measured."
    lines = (
        [
            line.label,
            str(found.measured),
            ratios.times(found.speed),
            ratios.times(found.lowest) if found.measured > 1 else "",
            ", ".join(found.best_peers),
            percent(found.share_of_limit),
        ]
        for line, found in measured
    )
    runs = (records[0]["suites"][line.suite] for line, _ in measured)
    origins = " and ".join(dict.fromkeys(f"`{run['commit']}` ({run['date']})" for run in runs))
    return "\n\n".join(
        [
            table(["Work", "Shapes", "Speed", "Lowest", "Best peer", "Of the limit"], lines),
            f"![The table's speeds as a chart]({CHART})",
            f"Measured on {records[0]['device']}, at {origins}.",
        ]
    )
