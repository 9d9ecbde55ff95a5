"""A race's record as sections of the performance page."""

from collections.abc import Iterator

from race import record
from race.record import OURS, Record, Row

from .markdown import number, table


def provenance(results: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    verdict = results["check"]["verdict"] if results["check"] else "not run"
    return (
        f"Measured on {results['device']} on {results['date']} at commit `{results['commit']}`, "
        f"with {versions}. `tilefish check`: {verdict}."
    )


def time_text(row: Row, name: str) -> str:
    return "failed" if name in row.get("failed", {}) else number(row.get("us", {}).get(name))


def speed_table(rows: list[Row]) -> str:
    names = list(dict.fromkeys([OURS, *(name for row in rows for name in row.get("us", {}))]))
    times = (f"{name.replace(OURS, 'Tilefish')} (us)" for name in names)
    return table(
        ["Case", *times, "TFLOP/s", "Result"],
        (
            [
                record.title(row),
                *(time_text(row, name) for name in names),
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
    def speed(row: Row, peer_us: float) -> str:
        return record.ratio_text(record.rounded(peer_us / row["us"][OURS]))

    lost = [
        [*_case(row), time_text(row, OURS), peer, number(us), speed(row, us)]
        for row in rows
        for peer, us in record.peer_wins(row).items()
    ]
    header = ["Suite", "Case", "Tilefish (us)", "Peer", "Peer (us)", "Tilefish's speed"]
    return table(header, lost) if lost else "No peer is faster in any case that was measured."


def misses(rows: list[Row]) -> str:
    goals = [([group["name"], "Geometric mean"], group) for group in record.summarize(rows)]
    goals += [(_case(row), goal) for row in rows for goal in row.get("goals", [])]
    barred = [(case, goal) for case, goal in goals if "bar" in goal]
    missed = [[*case, record.goal_text(goal)] for case, goal in barred if not goal["bar_met"]]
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
        cells = (
            [g["name"], f"{g['measured']} of {g['size']}", record.goal_text(g)] for g in groups
        )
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
