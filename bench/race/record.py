"""The record of a race: one JSON file per device, with a line for each row.

A row is one way of running Tilefish (its `form`) on one `shape` of a `suite`. Groups are derived
from the rows each time the record is saved. Nothing here needs PyTorch.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any, TypeAlias

Row: TypeAlias = dict[str, Any]
Record: TypeAlias = dict[str, Any]

OURS = "tilefish"
THROUGHPUT = "TFLOP/s"

SUITES = {
    "attention-small": "Attention: small shapes",
    "attention-sweep": "Attention: the sweep",
    "attention-decode": "Attention: decode",
    "attention-varlen": "Attention: packed batches and sliding windows",
    "nvfp4-dual": "NVFP4: dual GEMM",
    "nvfp4-small": "NVFP4: dual GEMM with few or many rows",
    "nvfp4-grouped": "NVFP4: grouped GEMM",
    "nvfp4-sweep": "NVFP4: dual GEMM from 1 to 4096 rows",
    "nvfp4-plain": "NVFP4: plain GEMM and GEMV",
    "bsr": "Block-sparse, M = K = N = 8192: against dense",
    "bsr-sweep": "Block-sparse, M = K = N = 8192: by block size and sparsity",
    "bsr-peers": "Block-sparse, M = K = N = 8192: against sparse peers",
    "end-to-end": "End to end: Llama-3-8B's layers, with NVFP4 weights",
    "eager": "One eager attention call, by the host's clock",
    "portable": "The portable (mma.sync) kernels",
    "accuracy": "Accuracy against fp64",
    "cpu": "The CPU back end",
}


@dataclass(frozen=True)
class Goal:
    """A speed-up over the fastest of `against`, or a throughput if that is `(THROUGHPUT,)`."""

    against: tuple[str, ...]
    bar: float | None = None
    aim: float | None = None
    work: float = 1.0  # the row's operations over those of `against`, where they differ


@dataclass(frozen=True)
class Group:
    """A geometric mean of the first goals of `size` rows."""

    name: str
    size: int
    bar: float
    aim: float


SWEEP = Group("Attention sweep", 21, 1.0, 1.15)
DECODE = Group("Attention decode", 4, 1.0, 1.15)
DUAL_PREPACKED = Group("Dual GEMM, fp16 A, prepacked", 4, 1.05, 1.25)
DUAL_RAW = Group("Dual GEMM, NVFP4 A, raw weights", 4, 0.95, 1.15)
GROUPED = Group("Grouped GEMM", 4, 1.6, 2.2)
PORTABLE_SWEEP = Group("Portable attention sweep", 21, 0.85, 1.05)
PORTABLE_DUAL = Group("Portable dual GEMM, fp16 A, prepacked", 4, 0.45, 0.6)
GROUPS = (SWEEP, DECODE, DUAL_PREPACKED, DUAL_RAW, GROUPED, PORTABLE_SWEEP, PORTABLE_DUAL)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def _verdict(value: float | None, bar: float | None, aim: float | None) -> Row:
    verdict: Row = {"value": None if value is None else rounded(value)}
    for name, met, target in (("bar", "bar_met", bar), ("aim", "aim_met", aim)):
        if target is not None:
            verdict |= {name: target, met: None if value is None else value >= target}
    return verdict


def judge(goal: Goal, us: Mapping[str, float], flops: float) -> Row:
    """The goal's value and whether it is met; both are None if a time that it needs is missing."""
    value = None
    if OURS in us and goal.against == (THROUGHPUT,):
        value = flops / us[OURS] / 1e6
    elif OURS in us and all(name in us for name in goal.against):
        value = min(us[name] for name in goal.against) * goal.work / us[OURS]
    return {"against": list(goal.against), **_verdict(value, goal.bar, goal.aim)}


def summarize(rows: list[Row]) -> list[Row]:
    """The groups that have rows. One that lacks any of its measurements has no value."""
    summaries = []
    for group in GROUPS:
        goals = [row["goals"][0] for row in rows if row.get("group") == group.name]
        if not goals:
            continue
        values = [goal["value"] for goal in goals if goal["value"] is not None]
        mean = geometric_mean(values) if len(values) == group.size else None
        summaries.append(
            {"name": group.name, "against": goals[0]["against"], "measured": len(values)}
            | {"size": group.size, **_verdict(mean, group.bar, group.aim)}
        )
    return summaries


def is_wrong(row: Row) -> bool:
    """Whether Tilefish failed, or gave a wrong result, in this row."""
    return OURS in row.get("failed", {}) or row.get("accurate") is False


def peer_wins(row: Row) -> dict[str, float]:
    """The peers that beat Tilefish in this row, with their times, but not its own baselines."""
    us = row.get("us", {})
    if OURS not in us:
        return {}
    return {name: t for name, t in us.items() if not name.startswith(OURS) and t < us[OURS]}


def add_rows(record: Record, rows: Iterable[Row]) -> None:
    """Adds rows. They take the place of all earlier rows of the same suite and shape."""
    shapes: dict[tuple[str, str], list[Row]] = {}
    for source in (record["rows"], rows):
        fresh: dict[tuple[str, str], list[Row]] = {}
        for row in source:
            fresh.setdefault((row["suite"], row["shape"]), []).append(row)
        shapes |= fresh
    record["rows"] = [row for forms in shapes.values() for row in forms]


def disagreement(a: Record, b: Record) -> str | None:
    """Why two records cannot be merged, if they cannot."""
    for key in ("device", "commit", "versions"):
        if a[key] != b[key]:
            return f"{key} is {b[key]!r}; expected {a[key]!r}"
    return None


def merge(older: Record, newer: Record) -> Record:
    if reason := disagreement(older, newer):
        raise ValueError(reason)
    merged = newer | {"rows": older["rows"], "check": newer["check"] or older["check"]}
    add_rows(merged, newer["rows"])
    return merged


def path_of(record: Record, folder: Path) -> Path:
    name = "cpu" if record["backend"] == "cpu" else record["device"]
    return folder / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"


def load(path: Path) -> Record:
    record: Record = json.loads(path.read_text(encoding="utf-8"))
    return record


def continued(record: Record, folder: Path, replace: bool) -> Record:
    """`record` added to the folder's own of that device. One that differs needs `replace`."""
    path = path_of(record, folder)
    try:
        return merge(load(path), record) if path.exists() else record
    except (ValueError, KeyError, TypeError) as error:
        if replace:
            return record
        raise SystemExit(
            f"cannot add to {path}: {error}. Give --replace to lose it, or another --output"
        ) from None


def save(record: Record, folder: Path) -> Path:
    """Writes the record atomically, so that a run that is cut short leaves a readable one."""
    lists = {"groups": summarize(record["rows"]), "rows": record["rows"]}
    fields = [f' "{key}": {json.dumps(record[key])}' for key in record if key not in lists]
    for key, items in lists.items():
        lines = ",".join(f"\n  {json.dumps(item, allow_nan=False)}" for item in items)
        fields.append(f' "{key}": [{lines}\n ]')
    path = path_of(record, folder)
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text("{\n" + ",\n".join(fields) + "\n}\n", encoding="utf-8")
    return draft.replace(path)


def title(row: Row) -> str:
    return f"{row['shape']}; {row['form']}" if row.get("form") else str(row["shape"])


def ratio_text(value: float, *targets: float) -> str:
    """Two decimals, or more where two would round a loss or a missed target up to it."""
    unmet = [target for target in (1, *targets) if value < target]
    digits = next((n for n in (2, 3) if all(round(value, n) < target for target in unmet)), 4)
    return f"{value:.{digits}f}x"


def value_text(goal: Row) -> str:
    """As in "1.25x cuDNN" or "640 TFLOP/s"."""
    against = goal["against"]
    rivals = against[0] if len(against) == 1 else f"best of {', '.join(against)}"
    if goal["value"] is None:
        return f"{rivals}: not measured"
    if against == [THROUGHPUT]:
        return f"{goal['value']:.0f} {THROUGHPUT}"
    targets = (goal[name] for name in ("bar", "aim") if name in goal)
    return f"{ratio_text(goal['value'], *targets)} {rivals}"


def target_text(goal: Row) -> str:
    """As in "bar 1.1 met, aim 1.5 missed"; empty for a figure that is only recorded."""
    outcomes = {True: " met", False: " missed", None: ""}
    return ", ".join(
        f"{name} {goal[name]:.3g}{outcomes[goal[f'{name}_met']]}"
        for name in ("bar", "aim")
        if name in goal
    )


def goal_text(goal: Row) -> str:
    targets = target_text(goal)
    return f"{value_text(goal)} ({targets})" if targets else value_text(goal)
