"""A record of bench/perplexity.py as a table."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from statistics import mean, stdev

from .markdown import table

FORMAT = 2  # the first had no number, and no windows' losses


def change(before: list[float], after: list[float]) -> str:
    """In perplexity, with the standard error over windows, which both forms share."""
    steps = [new - old for old, new in zip(before, after, strict=True)]
    error = f" ± {stdev(steps) / math.sqrt(len(steps)):.1%}" if steps[1:] else ""
    return f"{math.expm1(mean(steps)):+.1%}{error}"


def sections(path: Path) -> Iterator[str]:
    record = json.loads(path.read_text(encoding="utf-8"))
    if record.get("format", 1) not in (1, FORMAT):
        raise ValueError(f"format is {record['format']!r}; expected {FORMAT}")
    losses = record.get("losses", {})

    def cells(form: str) -> list[str]:
        exact = form.replace("emulated FP8", "exact")
        cost = change(losses[exact], losses[form]) if exact != form else ""
        return [form, f"{record['perplexity'][form]:.2f}", cost]

    yield (
        f"`{record['model']}`, on {record['windows']} windows of {record['length']} tokens from "
        f"{record['text']}:"
    )
    header = ["Form", "Perplexity", "Over exact, with its standard error"]
    yield table(header, map(cells, record["perplexity"]))
