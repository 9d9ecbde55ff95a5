"""The README's table and chart, from the engines' records and the first GPU's."""

from collections.abc import Iterator
from typing import NamedTuple

from harness import ratios
from harness.record import OURS, Record

from . import chart
from .engine import Race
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
    Headline("Such steps, drawn at random", "attention-random", "serving"),
    Headline("Attention: dense", "attention", "dense"),
    Headline("NVFP4 linears, 1 to 32 tokens", "linear", "1 to 32 tokens"),
    Headline("NVFP4 linears, 512 tokens and up", "linear", "512 tokens and up"),
    Headline("The same, in FP8 precision", "linear", "512 tokens and up", "FP8", f"{OURS} x FP8"),
    Headline("NVFP4 linears, drawn at random", "gemm-random", "linears"),
    Headline("NVFP4 layers of experts", "experts", "uniform routing"),
    Headline("Block-sparse fp16, 8192^3, 78% empty", "bsr", "block 128, 78% sparse, equal rows"),
)

_CHAT, _ALL = ("chat",), ("1x128", "16x512", "64x256", "chat")
# A label, and then a record's name, an engine of it, a measure and its cases.
SERVED = (
    ("vLLM, Llama-3-8B: decode", "llama", "nvfp4-tilefish", "decode_tokens_per_s", _ALL),
    ("vLLM, Llama-3-8B: a whole chat", "llama", "nvfp4-tilefish", "whole_s", _CHAT),
    ("The chat in FP8 precision", "llama", "nvfp4-tilefish8", "whole_s", _CHAT),
    ("That, against an FP8 model", "llama-against-fp8", "nvfp4-tilefish8", "whole_s", _CHAT),
    ("vLLM, Qwen3-30B-A3B: the chat in FP8 precision", "qwen", "nvfp4-tilefish8", "whole_s", _CHAT),
)


def _measured(
    records: list[Record], races: dict[str, Race]
) -> Iterator[tuple[str, str, ratios.Summary]]:
    """Each line's label, commit and speed."""
    for record in [record for record in records if record["backend"] == "cuda"][:1]:
        for label, name, engine, measure, cases in SERVED:
            if (race := races.get(name)) and race.first["device"] == record["device"]:
                yield label, race.record["commit"], race.summary(engine, measure, cases)
        for line in HEADLINES:
            run = record["suites"].get(line.suite, {"rows": []})
            own = [row for row in run["rows"] if line.rows in (row["name"], *row.get("groups", ()))]
            if found := ratios.summary(own, record["device"], line.ours, line.among):
                yield line.label, run["commit"], found


def speed_chart(records: list[Record], races: dict[str, Race]) -> str | None:
    bars = []
    for label, _, found in _measured(records, races):
        peer = "the best peer" if found.best_peers[1:] else found.best_peers[0]
        bars.append(chart.Bar(label, found.speed, f"{ratios.times(found.speed)} {peer}"))
    return chart.draw(f"Speed over the peer on {records[0]['device']}", bars) if bars else None


def headlines(records: list[Record], races: dict[str, Race]) -> str:
    measured = list(_measured(records, races))
    if not measured:
        return "No GPU has been measured."
    lines = (
        [
            label,
            str(found.measured),
            ratios.times(found.speed),
            ratios.times(found.lowest) if found.measured > 1 else "",
            ", ".join(found.best_peers),
            percent(found.share_of_limit),
        ]
        for label, _, found in measured
    )
    origins = " and ".join(dict.fromkeys(f"`{commit}`" for _, commit, _ in measured))
    return "\n\n".join(
        [
            table(["Work", "Shapes", "Speed", "Lowest", "Best peer", "Of the limit"], lines),
            f"![The table's speeds as a chart]({CHART})",
            f"Measured on {records[0]['device']}, at {origins}.",
        ]
    )
