"""The records of `tilefish tune`, `profile`, the ladder and the stress tests, as sections."""

import json
from collections.abc import Iterator
from pathlib import Path

from race.record import Row

from .markdown import number, table

# By how many percent untuned may trail tuned, for each list in bench/tuning.
TUNING_BARS = {"benchmark": 5, "random": 10, "unseen": 10}
TENSOR_BAR = 50
PROFILE_LABELS = {
    "duration_us": "Duration (us)",
    "clock_ghz": "Clock (GHz)",
    "tensor_pct": "Tensor pipe busy (%)",
    "sm_pct": "SM throughput (%)",
    "dram_pct": "DRAM throughput (%)",
    "l2_pct": "L2 throughput (%)",
    "l1_pct": "L1 and shared throughput (%)",
    "l1_hit_pct": "L1 hit rate (%)",
    "l2_hit_pct": "L2 hit rate (%)",
    "occupancy_pct": "Achieved occupancy (%)",
    "max_occupancy_pct": "Theoretical occupancy (%)",
    "waves": "Waves",
    "branch_pct": "Branch efficiency (%)",
    "registers": "Registers per thread",
    "shared_bytes": "Shared memory per block (bytes)",
    "bank_conflicts": "Shared bank conflicts",
    "limit": "Limit",
}


def _origin(rows: list[Row], command: str) -> str:
    versions = ", ".join(dict.fromkeys(row["version"] for row in rows))
    return f"`{command}`, with Tilefish {versions}."


def _met(met: bool) -> str:
    return "met" if met else "missed"


def tuning_sections(rows: list[Row]) -> Iterator[str]:
    yield f"## Tuning on {rows[0]['device_name']}"
    for file in dict.fromkeys(row["file"] for row in rows):
        own = [row for row in rows if row["file"] == file]
        gaps = [100 * (row["default"]["us"] / row["best"]["us"] - 1) for row in own]
        command = f"tilefish tune --file {file}" if file else "tilefish tune CASE"
        yield _origin(own, f"{command} --budget {own[0]['budget_s']:g}")
        if bar := TUNING_BARS.get(Path(file).stem):
            within = sum(gap <= bar for gap in gaps)
            yield (
                f"Untuned is within {bar}% of tuned on {within} of {len(own)} shapes "
                f"(bar {_met(within == len(own))}); the widest gap is {max(gaps):.1f}%."
            )
        yield table(
            ["Case", "Untuned (us)", "Tuned (us)", "Gap", "Winner", "Search"],
            (
                [
                    f"`{row['flags']}`",
                    number(row["default"]["us"]),
                    number(row["best"]["us"]),
                    f"{gap:.1f}%",
                    f"`{row['best']['variant']}`" if gap else "the default",
                    f"{row['search']}, {row['tried']} tried"
                    + (f", {row['wrong']} wrong" if row["wrong"] else ""),
                ]
                for row, gap in zip(own, gaps, strict=True)
            ),
        )


def _profile_verdict(row: Row) -> str:
    tensor = max(row["kernels"], key=lambda kernel: kernel["duration_us"])["tensor_pct"]
    busy = "was not measured" if tensor is None else f"is {tensor:.1f}% busy"
    return (
        f"In the longest kernel the tensor pipe {busy} "
        f"(bar {TENSOR_BAR}% {_met((tensor or 0) > TENSOR_BAR)}). The call takes "
        f"{number(row['bench_us'])} us in `bench` and {number(row['profiler_us'])} us in the "
        f"profiler, which {'agree' if row['agree'] else 'disagree'}."
    )


def profile_sections(rows: list[Row]) -> Iterator[str]:
    def cell(value: str | float | None) -> str:
        if value is None:
            return "n/a"
        return number(value) if isinstance(value, float) else str(value)

    yield f"## Profiles on {rows[0]['device_name']}"
    for row in rows:
        kernels = row["kernels"]
        yield f"### {row['operator']}: `{row['variant']}`"
        yield f"{_origin([row], 'tilefish profile ' + row['flags'])} {_profile_verdict(row)}"
        yield table(
            ["Kernel", *(f"`{kernel['name']}`" for kernel in kernels)],
            ([label, *(cell(k[key]) for k in kernels)] for key, label in PROFILE_LABELS.items()),
        )


def ladder_sections(rows: list[Row]) -> Iterator[str]:
    def shape(row: Row) -> str:
        return f"{row['heads']} x {row['seq']} x {row['dim']}"

    yield f"## The attention ladder on {rows[0]['device_name']}"
    yield _origin(rows, "ladder --json")
    yield table(
        ["Heads x tokens x dim", "Rung", "us", "Intermediate bytes", "Error", "Variant"],
        (
            [
                shape(row),
                row["rung"],
                number(row["us"]),
                f"{row['intermediate_bytes']:,}",
                f"{row['error']:.1e}",
                f"`{row['variant']}`" if row["variant"] else "",
            ]
            for row in rows
        ),
    )


TOOLS = {"ladder": ladder_sections, "profile": profile_sections, "tuning": tuning_sections}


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


def _growth(row: Row) -> list[str]:
    usual, tenfold = row["usual"], row["tenfold"]

    def cell(key: str, unit: float) -> str:
        if usual[key] is None:
            return "not measured"
        sizes = f"{number(usual[key] / unit)} to {number(tenfold[key] / unit)}"
        return f"{sizes} ({tenfold[key] / usual[key]:.1f}x)"

    return [row["name"], cell("flops", 1e9), cell("ms", 1), cell("bytes", 1e6)]


def stress_sections(path: Path) -> Iterator[str]:
    """For `<gpu>-stress.json`, as tests/stress/run.sh writes it."""
    verdict = json.loads(path.read_text(encoding="utf-8"))
    yield f"## Stress tests on {verdict['device']}"
    yield "`tests/stress/run.sh`. [stress.md](stress.md) describes each part."
    yield table(
        ["Part", "Result", "Counts", "Commit", "Date"],
        (
            [
                name,
                "; ".join([part["result"], *(" ".join(note.split()) for note in part["notes"])]),
                ", ".join(f"{count:,} {what}" for what, count in part["counts"].items()),
                f"`{part['commit']}`",
                part["date"],
            ]
            for name, part in verdict["parts"].items()
        ),
    )
    if rows := verdict["parts"].get("scale", {}).get("rows"):
        yield "### From the usual size to ten times the tokens, rows or blocks"
        yield table(["Usual size", "Work (GFLOP)", "Time (ms)", "Memory (MB)"], map(_growth, rows))
