"""The README's table and chart."""

from collections.abc import Iterator

from race import record
from race.record import OURS, Record, Row

from . import chart
from .markdown import number, table
from .races import provenance, time_text

CHART = "docs/speed.svg"

# The README's rows: a label, and a group or the suite and title of a row.
HEADLINES: tuple[tuple[str, record.Group | tuple[str, str]], ...] = (
    (
        "Attention, fp16, 8 heads x 512 tokens x 64",
        ("attention-small", "1 x 512 tokens, 8 heads, d64, fp16; out of cache"),
    ),
    (
        "Attention, fp16, 16 heads x 1024 tokens x 64",
        ("attention-small", "1 x 1024 tokens, 16 heads, d64, fp16; out of cache"),
    ),
    ("Attention, bf16, 21 shapes of 512 to 16384 tokens", record.SWEEP),
    ("Attention, bf16, 4 decode shapes", record.DECODE),
    ("NVFP4 dual GEMM, 4 shapes of 256 and 512 tokens", record.DUAL_PREPACKED),
    (
        "NVFP4 dual GEMM, 16 tokens, N 4096, K 7168",
        ("nvfp4-small", "M 16, N 4096, K 7168; fp16 A, prepacked"),
    ),
    ("NVFP4 grouped GEMM, 4 shapes", record.GROUPED),
    ("Block-sparse, 8192^3, block 128, 78% sparse", ("bsr", "block 128, 78% sparse, equal rows")),
    (
        "4 Llama-3-8B layers in NVFP4, decode at batch 1",
        ("end-to-end", "4 layers, decode, 1 x 2048 tokens"),
    ),
    ("4 Llama-3-8B layers in NVFP4, prefill", ("end-to-end", "4 layers, prefill, 1 x 2048 tokens")),
)


def _first_gpu(records: list[Record]) -> Record | None:
    return next((results for results in records if results["backend"] == "cuda"), None)


def _headlines(results: Record) -> Iterator[tuple[str, Row, Row]]:
    """Each measured headline's label, goal and row. A geometric mean's row is empty."""
    groups = {group["name"]: group for group in record.summarize(results["rows"])}
    rows = {(row["suite"], record.title(row)): row for row in results["rows"]}
    for label, source in HEADLINES:
        if isinstance(source, record.Group):
            if source.name in groups:
                yield label, groups[source.name], {}
        elif row := rows.get(source):
            yield label, row["goals"][0], row


def speed_chart(records: list[Record]) -> str | None:
    results = _first_gpu(records)
    if results is None:
        return None
    bars = [
        chart.Bar(label, goal["value"], record.value_text(goal))
        for label, goal, _ in _headlines(results)
        if goal["value"] is not None and goal["against"] != [record.THROUGHPUT]
    ]
    return chart.draw(f"Speed over the peer on {results['device']}", bars) if bars else None


def headline(records: list[Record]) -> str:
    results = _first_gpu(records)
    if results is None:
        return "No GPU has been measured."
    lines = (
        [
            label if row else f"{label} (geometric mean)",
            time_text(row, OURS),
            number(row.get("tflops")),
            record.value_text(goal),
            record.target_text(goal),
        ]
        for label, goal, row in _headlines(results)
    )
    picture = [f"![The table's ratios as bars]({CHART})"] if speed_chart(records) else []
    header = ["Work", "us", "TFLOP/s", "Speed", "Targets"]
    return "\n\n".join([table(header, lines), *picture, provenance(results)])
