"""A record of bench/generate.py as a table."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .markdown import table

FORMAT = 1
BASELINE = "bf16 with SDPA"
_MODES = {"plain": "Plain", "static": "Static cache, compiled"}


def sections(path: Path) -> Iterator[str]:
    record = json.loads(path.read_text(encoding="utf-8"))
    if record["format"] != FORMAT:
        raise ValueError(f"format is {record['format']!r}; expected {FORMAT}")
    rows = sorted(record["rows"], key=lambda row: row["mode"])
    baselines = {row["mode"]: row for row in rows if row["contender"] == BASELINE}

    def cell(row: dict[str, Any], key: str) -> str:
        if "error" in row:
            return "failed"
        theirs = baselines[row["mode"]]
        gain = "" if row is theirs or "error" in theirs else f" ({theirs[key] / row[key]:.2f}x)"
        return f"{row[key]:.2f}{gain}"

    versions = ", ".join(f"{name} {version}" for name, version in record["versions"].items())
    yield (
        f"{rows[0]['model']} on {record['device']}, at batch {rows[0]['batch']} over "
        f"{rows[0]['prompt']:,} tokens ({versions}):"
    )
    yield table(
        ["`generate()`", "Model", "Prefill, ms", "Step, ms"],
        (
            [_MODES[row["mode"]], row["contender"], cell(row, "prefill_ms"), cell(row, "step_ms")]
            for row in rows
        ),
    )
