"""The results of `tilefish tune`, `profile`, the ladder and the stress tests, as sections."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from harness.ratios import number
from harness.record import Result

from .markdown import table


def tuning(rows: list[Result]) -> Iterator[str]:
    gains: dict[str, list[float]] = defaultdict(list)
    for row in rows:
        gains[Path(row["file"]).name].append(row["default"]["us"] / row["best"]["us"] - 1)
    yield "## Tuning"
    yield table(
        [f"`tilefish tune` on {rows[0]['device_name']}", "Shapes", "Median gain", "Largest gain"],
        (
            [f"`{file}`", str(len(own)), f"{median(own):.1%}", f"{max(own):.1%}"]
            for file, own in gains.items()
        ),
    )


def profiles(rows: list[Result]) -> Iterator[str]:
    def cells(row: Result) -> list[str]:
        kernel = max(row["kernels"], key=lambda kernel: kernel["duration_us"])
        shares = (kernel[f"{unit}_pct"] for unit in ("tensor", "l2", "dram"))
        texts = ("" if share is None else f"{share:.0f}%" for share in shares)
        return [f"`{row['flags']}`", number(kernel["duration_us"]), *texts]

    yield "## Profiles"
    title = f"The longest kernel in `tilefish profile`, on {rows[0]['device_name']}"
    yield table([title, "us", "Tensor pipe", "L2", "DRAM"], map(cells, rows))


def ladder(rows: list[Result]) -> Iterator[str]:
    steps: dict[str, dict[str, str]] = defaultdict(dict)
    for row in rows:
        steps[f"{row['heads']} x {row['seq']} x {row['dim']}"][row["rung"]] = number(row["us"])
    names = list(dict.fromkeys(row["rung"] for row in rows))
    yield "## The attention ladder"
    yield (
        f"`bench/ladder` shows what each step buys, in microseconds on {rows[0]['device_name']}. "
        "Data is fp16 and in cache, and a time is the median of five replays of a graph of 50 "
        "calls. cuBLASLt takes the fastest algorithm that its heuristic offers. A step whose error "
        "against fp64 passes 2e-3 fails the program."
    )
    lines = ([shape, *(us.get(name, "") for name in names)] for shape, us in steps.items())
    yield table(["Heads x tokens x dim", *names], lines)


TOOLS = {"ladder": ladder, "profile": profiles, "tuning": tuning}


def tool_sections(path: Path) -> Iterator[str]:
    """For `<gpu>-<tool>.jsonl`, as the tool's --json prints it."""
    render = TOOLS.get(path.stem.split("-")[-1])
    if not render:
        endings = " or ".join(f"-{tool}.jsonl" for tool in TOOLS)
        raise ValueError(f"expected a name that ends in {endings}")
    lines = path.read_text(encoding="utf-8").splitlines()
    rows = [json.loads(line) for line in lines if line.strip()]
    if len({row["device_name"] for row in rows}) != 1:
        raise ValueError("expected one or more results, all from one GPU")
    return render(rows)


def stress_sections(path: Path) -> Iterator[str]:
    """For `<gpu>-stress.json`, as tests/stress/run.sh writes it."""
    verdict = json.loads(path.read_text(encoding="utf-8"))
    parts: dict[str, list[str]] = defaultdict(list)
    for name, part in verdict["parts"].items():
        parts[f"{part['result']} at `{part['commit']}` ({part['date']})"].append(f"`{name}`")
    results = "; ".join(f"{', '.join(names)} {result}" for result, names in parts.items())
    yield "## Stress tests"
    yield f"Of the [parts](stress.md#on-the-gpu), on {verdict['device']}: {results}."
