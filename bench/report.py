"""Renders the tables of docs/performance.md and the README's headline table from the records.

Each goes between the lines `<!-- results:begin -->` and `<!-- results:end -->` of its page.
"""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from race import record
from race.record import OURS, Record, Row

BEGIN, END = "<!-- results:begin -->", "<!-- results:end -->"
ROOT = Path(__file__).resolve().parent.parent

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
    ("Attention, bf16, 21 large shapes", record.SWEEP),
    ("Attention, bf16, 4 decode shapes", record.DECODE),
    ("NVFP4 dual GEMM, 4 shapes of 256 and 512 tokens", record.DUAL_PREPACKED),
    (
        "NVFP4 dual GEMM, 16 tokens, N 4096, K 7168",
        ("nvfp4-small", "M 16, N 4096, K 7168; fp16 A, prepacked"),
    ),
    ("NVFP4 grouped GEMM, 4 shapes", record.GROUPED),
    ("Block-sparse, 8192^3, block 128, 78% sparse", ("bsr", "block 128, 78% sparse, equal rows")),
)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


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
                "; ".join(map(record.goal_text, row.get("goals", []))),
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
    lost = [
        [*_case(row), _time(row, OURS), peer, number(us), f"{us / row['us'][OURS]:.2f}x"]
        for row in rows
        for peer, us in record.peer_wins(row).items()
    ]
    header = ["Suite", "Case", "Tilefish (us)", "Peer", "Peer (us)", "Tilefish's speed"]
    return table(header, lost) if lost else "No peer is faster in any case that was measured."


def sections(results: Record) -> Iterator[str]:
    rows = results["rows"]
    yield f"## {results['device']}"
    yield provenance(results)
    if groups := record.summarize(rows):
        yield "### Geometric means"
        cells = (
            [g["name"], f"{g['measured']} of {g['size']}", record.goal_text(g)] for g in groups
        )
        yield table(["Group", "Shapes", "Result"], cells)
    for suite, heading in record.SUITES.items():
        if own := [row for row in rows if row["suite"] == suite]:
            yield f"### {heading}"
            yield f"`python bench/peers.py --suite {suite}`"
            yield accuracy_table(own) if suite == "accuracy" else speed_table(own)
    yield "### Where a peer wins"
    yield losses(rows)
    if failed := [[*_case(row), *item] for row in rows for item in row.get("failed", {}).items()]:
        yield "### What did not run"
        yield table(["Suite", "Case", "Contender", "Reason"], failed)


def performance(records: list[Record]) -> str:
    return "\n\n".join(section for results in records for section in sections(results))


def headline(records: list[Record]) -> str:
    results = next((results for results in records if results["backend"] == "cuda"), None)
    if results is None:
        return "No GPU has been measured."
    groups = {group["name"]: group for group in record.summarize(results["rows"])}
    rows = {(row["suite"], record.title(row)): row for row in results["rows"]}
    lines = []
    for label, source in HEADLINES:
        if isinstance(source, record.Group):
            if source.name in groups:
                speed = record.value_text(groups[source.name])
                lines.append([f"{label} (geometric mean)", "", "", speed])
        elif row := rows.get(source):
            speed = record.value_text(row["goals"][0])
            lines.append([label, _time(row, OURS), number(row.get("tflops")), speed])
    return f"{table(['Work', 'us', 'TFLOP/s', 'Speed'], lines)}\n\n{provenance(results)}"


PAGES: dict[str, Callable[[list[Record]], str]] = {
    "README.md": headline,
    "docs/performance.md": performance,
}


def splice(page: str, text: str) -> str:
    parts = re.split(f"(?s){BEGIN}.*?{END}", page)
    if len(parts) != 2:
        raise ValueError(f"it has {len(parts) - 1} of {BEGIN} ... {END}; expected 1")
    return f"{parts[0]}{BEGIN}\n{text}\n{END}{parts[1]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout (default: this one)")
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale page")
    arguments = parser.parse_args()
    path = arguments.root / "bench/results"
    stale = []
    try:
        records = []
        for path in sorted((arguments.root / "bench/results").glob("*.json")):
            records.append(record.load(path))
        records.sort(key=lambda results: results["backend"] == "cpu")
        for name, render in PAGES.items():
            path = arguments.root / name
            page = path.read_text(encoding="utf-8")
            rendered = splice(page, render(records) or "Nothing has been measured.")
            if rendered != page and arguments.check:
                stale.append(name)
            elif rendered != page:
                path.write_text(rendered, encoding="utf-8")
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")
    if stale:
        sys.exit(f"{' and '.join(stale)}: not as the records say; run python bench/report.py")
    return 0


if __name__ == "__main__":
    sys.exit(main())
