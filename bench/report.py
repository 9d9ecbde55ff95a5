"""Renders the tables of docs/performance.md and the README's headline table from the records.

Each goes between the lines `<!-- results:begin -->` and `<!-- results:end -->` of its page. The
README's chart is drawn too.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import chart
from race import record
from race.record import OURS, Record, Row

BEGIN, END = "<!-- results:begin -->", "<!-- results:end -->"
ROOT = Path(__file__).resolve().parent.parent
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

# By how many percent untuned may trail tuned, for each list in bench/tuning.
TUNING_BARS = {"benchmark": 5, "random": 10}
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


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def ratio(value: float, *targets: float) -> str:
    """Two decimals, or more where two would round a loss or a missed target up to it."""
    unmet = [target for target in (1, *targets) if value < target]
    digits = next((n for n in (2, 3) if all(round(value, n) < target for target in unmet)), 4)
    return f"{value:.{digits}f}x"


def value_text(goal: Row) -> str:
    text, value = record.value_text(goal), goal["value"]
    if value is None:
        return text
    targets = (goal[name] for name in ("bar", "aim") if name in goal)
    return text.replace(f"{value:.2f}x", ratio(value, *targets), 1)


def goal_text(goal: Row) -> str:
    return record.goal_text(goal).replace(record.value_text(goal), value_text(goal), 1)


def provenance(results: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    verdict = results["check"]["verdict"] if results["check"] else "not run"
    return (
        f"Measured on {results['device']} on {results['date']} at commit `{results['commit']}`, "
        f"with {versions}. `tilefish check`: {verdict}."
    )


def _time(row: Row, name: str) -> str:
    return "failed" if name in row.get("failed", {}) else number(row.get("us", {}).get(name))


def speed_table(rows: list[Row]) -> str:
    names = list(dict.fromkeys([OURS, *(name for row in rows for name in row.get("us", {}))]))
    times = (f"{name.replace(OURS, 'Tilefish')} (us)" for name in names)
    return table(
        ["Case", *times, "TFLOP/s", "Result"],
        (
            [
                record.title(row),
                *(_time(row, name) for name in names),
                number(row.get("tflops")),
                "; ".join(map(goal_text, row.get("goals", []))),
            ]
            for row in rows
        ),
    )


def accuracy_table(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        if "accurate" not in row:
            return ["", "", "failed"]
        worst = "not finite" if row["worst"] is None else f"{row['worst']:.2e}"
        passed = f"{row['passed']:,} of {row['of']:,} {row['unit']}"
        return [f"{row['condition']} < {row['limit']:g}", worst, passed]

    header = ["Case", "Condition", "Worst", "Passed"]
    return table(header, ([record.title(row), *cells(row)] for row in rows))


def _case(row: Row) -> list[str]:
    return [f"`{row['suite']}`", record.title(row)]


def losses(rows: list[Row]) -> str:
    def speed(row: Row, peer_us: float) -> str:
        return ratio(record.rounded(peer_us / row["us"][OURS]))

    lost = [
        [*_case(row), _time(row, OURS), peer, number(us), speed(row, us)]
        for row in rows
        for peer, us in record.peer_wins(row).items()
    ]
    header = ["Suite", "Case", "Tilefish (us)", "Peer", "Peer (us)", "Tilefish's speed"]
    return table(header, lost) if lost else "No peer is faster in any case that was measured."


def misses(rows: list[Row]) -> str:
    goals = [([group["name"], "Geometric mean"], group) for group in record.summarize(rows)]
    goals += [(_case(row), goal) for row in rows for goal in row.get("goals", [])]
    barred = [(case, goal) for case, goal in goals if "bar" in goal]
    missed = [[*case, goal_text(goal)] for case, goal in barred if not goal["bar_met"]]
    count = f"{len(barred) - len(missed)} of {len(barred)} bars are met."
    if not missed:
        return count
    return f"{count} The others:\n\n{table(['Suite', 'Case', 'Result'], missed)}"


def sections(results: Record) -> Iterator[str]:
    rows = results["rows"]
    yield f"## {results['device']}"
    yield provenance(results)
    if groups := record.summarize(rows):
        yield "### Geometric means"
        cells = ([g["name"], f"{g['measured']} of {g['size']}", goal_text(g)] for g in groups)
        yield table(["Group", "Shapes", "Result"], cells)
    yield "### Bars"
    yield misses(rows)
    for suite, heading in record.SUITES.items():
        if own := [row for row in rows if row["suite"] == suite]:
            yield f"### {heading}"
            arch = "TILEFISH_ARCH=sm80 " if suite == "portable" else ""
            yield f"`{arch}python bench/peers.py --suite {suite}`"
            yield accuracy_table(own) if suite == "accuracy" else speed_table(own)
    yield "### Where a peer wins"
    yield losses(rows)
    if failed := [[*_case(row), *item] for row in rows for item in row.get("failed", {}).items()]:
        yield "### What did not run"
        yield table(["Suite", "Case", "Contender", "Reason"], failed)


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


def performance(records: list[Record]) -> str:
    return "\n\n".join(section for results in records for section in sections(results))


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
        chart.Bar(label, goal["value"], value_text(goal))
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
            _time(row, OURS),
            number(row.get("tflops")),
            value_text(goal),
            record.target_text(goal),
        ]
        for label, goal, row in _headlines(results)
    )
    picture = [f"![The table's ratios as bars]({CHART})"] if speed_chart(records) else []
    header = ["Work", "us", "TFLOP/s", "Speed", "Targets"]
    return "\n\n".join([table(header, lines), *picture, provenance(results)])


PAGES: dict[str, Callable[[list[Record]], str]] = {
    "README.md": headline,
    "docs/performance.md": performance,
}


def splice(page: str, text: str) -> str:
    parts = re.split(f"(?s){BEGIN}.*?{END}", page)
    if len(parts) != 2:
        raise ValueError(f"it has {len(parts) - 1} of {BEGIN} ... {END}; expected 1")
    return f"{parts[0]}{BEGIN}\n{text}\n{END}{parts[1]}"


def renew(path: Path, text: str | None, write: bool) -> bool:
    """Whether the file differed from `text`, where None stands for no file."""
    if text == (path.read_text(encoding="utf-8") if path.exists() else None):
        return False
    if write and text is None:
        path.unlink()
    elif write and text is not None:
        path.write_text(text, encoding="utf-8")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale page")
    arguments = parser.parse_args()
    path = arguments.root / "bench/results"
    stale = []
    try:
        records = []
        stress: list[str] = []
        for path in sorted((arguments.root / "bench/results").glob("*.json")):
            if path.stem.endswith("-stress"):
                stress += stress_sections(path)
            else:
                records.append(record.load(path))
        records.sort(key=lambda results: (results["backend"] == "cpu", results["device"]))
        tools: list[str] = []
        for path in sorted((arguments.root / "bench/results").glob("*.jsonl")):
            tools += tool_sections(path)
        for name, render in PAGES.items():
            path = arguments.root / name
            page = path.read_text(encoding="utf-8")
            parts = [render(records), *(tools + stress if render is performance else [])]
            text = "\n\n".join(filter(None, parts))
            rendered = splice(page, text or "Nothing has been measured.")
            if renew(path, rendered, not arguments.check):
                stale.append(name)
        path = arguments.root / CHART
        if renew(path, speed_chart(records), not arguments.check):
            stale.append(CHART)
    except KeyError as error:
        sys.exit(f"{path}: a result has no {error}")
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    if stale and arguments.check:
        sys.exit(f"{' and '.join(stale)}: not as the records say; run python bench/report.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
