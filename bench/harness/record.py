"""The record: one JSON file for each device, with a line for each row. It needs no PyTorch.

    {"format": 2, "backend", "device", "suites": {NAME: {
        "commit", "date", "versions", "check", "kernels": {KERNEL: HASH},
        "rows": [{"name", "groups", "flop", "bytes", "fp8",
                  "us", "errors", "variants", "failed"}]}}}

The last four map contenders to values. A reason in "failed" begins with skipped, refused, failed,
wrong or crashed. What is empty is left out.
"""

import json
import re
from pathlib import Path
from typing import Any, TypeAlias

Result: TypeAlias = dict[str, Any]  # a row
Run: TypeAlias = dict[str, Any]  # a suite's rows, and what they were measured with
Record: TypeAlias = dict[str, Any]

FORMAT = 2
OURS = "tilefish"
ALONE, TWO_GEMMS = "itself alone", "its two GEMMs"  # our own times, which stand as a row's peer
EVENT = "event: "  # begins the worker's lines


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def is_ours(contender: str) -> bool:
    return contender.startswith(OURS)


def is_wrong(row: Result) -> bool:
    """Whether Tilefish failed here in any way but a clean refusal."""
    failed = row.get("failed", {})
    return any(is_ours(name) and not why.startswith("refused") for name, why in failed.items())


def new(backend: str, device: str) -> Record:
    return {"format": FORMAT, "backend": backend, "device": device, "suites": {}}


def path_of(record: Record, folder: Path) -> Path:
    name = "cpu" if record["backend"] == "cpu" else record["device"]
    return folder / f"{re.sub('[^a-z0-9]+', '-', name.lower()).strip('-')}.json"


def _from_format_1(old: Record) -> Record:
    """It had one commit for all suites, and named a row by its shape and form."""
    record = new(old["backend"], old["device"])
    origin = {key: old[key] for key in ("commit", "date", "versions")}
    origin |= {"check": old["check"] and old["check"]["verdict"], "kernels": {}}
    for row in old["rows"]:
        name = "; ".join(filter(None, (row.pop("shape"), row.pop("form", ""))))
        run = record["suites"].setdefault(row.pop("suite"), origin | {"rows": []})
        run["rows"].append({"name": name} | row)
    return record


def load(path: Path) -> Record:
    record: Record = json.loads(path.read_text(encoding="utf-8"))
    if "format" not in record:
        return _from_format_1(record)
    if record["format"] != FORMAT:
        raise ValueError(f"format is {record['format']!r}; expected {FORMAT}")
    return record


def _differs(old: Run, fresh: Run, *keys: str) -> str | None:
    for key in keys:
        if old[key] != fresh[key]:
            values = f"is {fresh[key]!r}; expected {old[key]!r}"
            return "the kernels differ" if key == "kernels" else f"{key} {values}"
    return None


def add(record: Record, fresh: Record, replace: bool) -> None:
    """Rows of one suite and build add up, and the later wins. Only `replace` discards others."""
    if why := _differs(record, fresh, "device"):
        if not replace:
            raise ValueError(why)
        record.update(fresh, suites={})
    for suite, run in fresh["suites"].items():
        old = record["suites"].get(suite)
        why = _differs(old, run, "commit", "versions", "kernels") if old else None
        if why and not replace:
            raise ValueError(f"in the suite {suite}, {why}")
        if old and not why:
            rows = {row["name"]: row for row in old["rows"] + run["rows"]}
            run = run | {"check": run["check"] or old["check"], "rows": [*rows.values()]}
        record["suites"][suite] = run


def joined(fresh: Record, folder: Path, replace: bool) -> Record:
    """The folder's record of this device, with `fresh` added. Nothing is written."""
    path = path_of(fresh, folder)
    try:
        record = load(path) if path.exists() else fresh | {"suites": {}}
        add(record, fresh, replace)
    except (ValueError, KeyError, TypeError) as error:
        if replace:
            return fresh
        raise SystemExit(
            f"cannot add to {path}: {error}. Give --replace to lose it, or another --output"
        ) from None
    return record


def _text(value: Any, depth: int = 0) -> str:
    """JSON, with a line for each field of the record and its suites, and for each row."""
    if isinstance(value, dict) and depth < 3:
        items = [f"{json.dumps(key)}: {_text(item, depth + 1)}" for key, item in value.items()]
    elif isinstance(value, list):
        items = [json.dumps(item, allow_nan=False) for item in value]
    else:
        return json.dumps(value)
    opening, closing = "[]" if isinstance(value, list) else "{}"
    indent = "\n" + " " * depth
    return opening + ",".join(f"{indent} {item}" for item in items) + indent + closing


def save(record: Record, folder: Path) -> Path:
    """Writes atomically, so that a run that is cut short leaves a readable record."""
    path = path_of(record, folder)
    folder.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".tmp")
    draft.write_text(_text(record) + "\n", encoding="utf-8")
    return draft.replace(path)
