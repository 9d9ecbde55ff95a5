"""The records as sections of the performance page."""

import re
from collections import defaultdict
from collections.abc import Iterator

from harness import ratios
from harness.ratios import number, times
from harness.record import ALONE, OURS, TWO_GEMMS, Record, Result, is_ours
from suites import SUITES

from .markdown import percent, table

# The rows whose times the page gives.
SHOWN = {
    "attention": "^(decode (64x2k|lognormal)|mixed 512|prefill varlen 16k paged|dense 1x8192)",
    "linear": "^8b-gateup M=(1|8192)$",
    "experts": "^moe-qwen3-30b M=(16|8192)$",
    "attention-small": "^1x512.*fp16$",
    "bsr": "^block 128, 78% sparse, equal",
    "end-to-end": "",
    "eager": "",
}


def _suites(records: list[Record]) -> Iterator[tuple[str, str, list[Result]]]:
    """Each suite's title, device and rows. The title names the device where that is needed."""
    for record in records:
        for suite in filter(record["suites"].__contains__, SUITES):
            plain = record is records[0] or suite in ("portable", "cpu")
            title = f"`{suite}`" if plain else f"`{suite}` on {record['device']}"
            yield title, record["device"], record["suites"][suite]["rows"]


def summary(records: list[Record]) -> Iterator[str]:
    lines = [
        [
            f"{suite}: {group}",
            count,
            times(found.speed),
            times(found.lowest),
            percent(found.share_of_limit),
            ", ".join(f"{times(speed)} {name}" for name, speed in found.by_peer.items()),
        ]
        for suite, device, rows in _suites(records)
        for group, count, found in ratios.groups(rows, device)
    ]
    yield "## Geometric means"
    yield "The last column has the peers that ran all of the rows."
    yield table(["Rows", "Count", "Speed", "Lowest", "Of the limit", "Against each peer"], lines)


def comparisons(record: Record) -> Iterator[str]:
    lines = [
        [
            f"`{suite}`: {title}",
            str(found.measured),
            " or ".join(found.best_peers).replace(OURS, "Tilefish, exact"),
            times(found.speed),
            times(found.lowest),
        ]
        for suite, run in record["suites"].items()
        for title, found in ratios.comparisons(suite, run["rows"], record["device"])
    ]
    if lines:
        yield "## 4-bit weights, against one kind of peer"
        yield table(["Rows", "Count", "Against", "Speed", "Lowest"], lines)


def shown_rows(record: Record) -> Iterator[str]:
    def cells(row: Result, ours: str) -> list[str]:
        us, limit = row["us"][ours], ratios.limit_us(row, record["device"], ours)
        best = ratios.best_peer(row, ours)
        peer = [f"{number(best[1])} ({best[0]})", times(best[1] / us)] if best else ["", ""]
        return [number(us), *peer, number(limit) if limit else ""]

    lines = [
        [f"`{suite}`: {row['name']}{ratios.form(ours)}", *cells(row, ours)]
        for suite, pattern in SHOWN.items()
        for row in record["suites"].get(suite, {}).get("rows", ())
        if re.search(pattern, row["name"])
        for ours in row.get("us", ())
        if is_ours(ours) and ours == ratios.library(ours)
    ]
    yield "## Some times, in microseconds"
    yield table(["Row", "Tilefish", "Best peer", "Speed", "Limit"], lines)


def sparsity(record: Record) -> Iterator[str]:
    speeds: dict[str, dict[str, str]] = defaultdict(dict)
    for row in record["suites"].get("bsr-sweep", {}).get("rows", ()):
        block, share, _ = row["name"].split(", ", 2)
        for ours in filter(is_ours, row.get("us", ())):
            if best := ratios.best_peer(row):
                speeds[block + ratios.form(ours)][share] = times(best[1] / row["us"][ours])
    if shares := sorted({share for line in speeds.values() for share in line}):
        yield "## Block size and sparsity"
        lines = ([block, *(line.get(s, "") for s in shares)] for block, line in speeds.items())
        yield table(["Against dense cuBLAS, 8192^3 in fp16", *shares], lines)


def _listed(items: list[tuple[str, str]]) -> str:
    """Names with their notes. Token counts of one layer follow its name, which is given once."""
    layers: dict[str, list[str]] = defaultdict(list)
    for name, note in items:
        layer, marker, tokens = name.partition(" M=")
        layers[layer + marker].append(f"{tokens}{note}")
    return "; ".join(layer + ", ".join(notes) for layer, notes in layers.items())


def losses(records: list[Record]) -> Iterator[str]:
    lost: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for suite, _, rows in _suites(records):
        for row in rows:
            for ours in filter(is_ours, row.get("us", ())):
                peers = (ratios.best_peer(row, ours), ratios.best_peer(row, ours, among="."))
                for peer, us in filter(None, dict.fromkeys(peers)):
                    if us < row["us"][ours] and peer not in (ALONE, TWO_GEMMS):
                        note = f" ({times(us / row['us'][ours])})"
                        lost[suite + ratios.form(ours), peer].append((row["name"], note))
    yield "## Where a peer wins"
    yield "Each row stands under its best peer, and again under an FP8 one if that is faster still."
    lines = [f"- {suite}, to **{peer}**: {_listed(rows)}." for (suite, peer), rows in lost.items()]
    yield "\n".join(lines) or "No peer is faster in any row that was measured."


def gaps(records: list[Record]) -> Iterator[str]:
    """Tilefish's refusals and failures, and the rows in which no setting of a peer gave a time."""
    missing: dict[str, dict[str, None]] = defaultdict(dict)
    for suite, _, rows in _suites(records):
        for row in rows:
            for name, why in row.get("failed", {}).items():
                if is_ours(name) or ratios.library(name) not in ratios.peer_times(row):
                    who = f"Tilefish{ratios.form(name)}" if is_ours(name) else ratios.library(name)
                    missing[f"{suite}, {who}, {why.partition(':')[0]}"][row["name"]] = None
    if missing:
        yield "## What did not run"
        yield "\n".join(
            f"- {what}: {len(names)} rows."
            if what.endswith("skipped")
            else f"- {what}: {_listed([(name, '') for name in names])}."
            for what, names in missing.items()
        )


def accuracy(record: Record) -> Iterator[str]:
    measures = {
        "attention": "absolute error of fp16 attention on standard normal inputs",
        "dual GEMM": "error of the fp16 gated GEMM, over 1 plus the value's size,",
    }
    rows = record["suites"].get("accuracy", {}).get("rows", ())
    sentences = []
    for group, measure in measures.items():
        own = [row.get("errors", {}).get(OURS) for row in rows if group in row.get("groups", ())]
        if own and None not in own:
            sentences.append(f"The largest {measure} is {max(own):.1e}.")
    if sentences:
        yield "## Accuracy"
        yield " ".join(["The `accuracy` suite holds every element against fp64.", *sentences])


def origins(records: list[Record]) -> Iterator[str]:
    suites: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for record in records:
        for suite, run in record["suites"].items():
            versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
            when = f"`{run['commit']}`, {run['date']}"
            suites[record["device"], when, run["check"] or "not run", versions].append(f"`{suite}`")
    yield "## What was measured"
    lines = ([", ".join(names), *origin] for origin, names in suites.items())
    yield table(["Suites", "Device", "Commit", "`tilefish check`", "Versions"], lines)


def sections(records: list[Record]) -> Iterator[str]:
    """Single rows are shown for the first record only."""
    if records:
        yield from summary(records)
        yield from comparisons(records[0])
        yield from shown_rows(records[0])
        yield from sparsity(records[0])
        yield from losses(records)
        yield from gaps(records)
        yield from accuracy(records[0])
        yield from origins(records)
