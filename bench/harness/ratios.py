"""Speeds from a record's times. A speed is the peer's time over ours."""

import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from suites import COMPARISONS

from .record import OURS, Result, is_ours

# Bytes and 16-bit FLOP in a microsecond: a long read from memory, and a wgmma loop with no loads.
# FP8 runs at twice the rate.
LIMITS = {"NVIDIA H100 80GB HBM3": (3.1e6, 940e6)}


class Summary(NamedTuple):
    """Geometric means over the rows in which a form of Tilefish and some peer both have a time."""

    measured: int
    speed: float  # against each row's best peer
    lowest: float
    best_peers: list[str]
    by_peer: dict[str, float]  # for the libraries that ran all of those rows
    share_of_limit: float | None


def library(contender: str) -> str:
    return contender.partition("/")[0]


def peer_times(row: Result) -> dict[str, float]:
    """Each library's time in its best setting, the fastest first."""
    times: dict[str, float] = {}
    for name, us in sorted(row.get("us", {}).items(), key=lambda item: item[1]):
        if not is_ours(name):
            times.setdefault(library(name), us)
    return times


def best_peer(row: Result, ours: str = OURS, among: str = "") -> tuple[str, float] | None:
    """The fastest of the peers that match `among`, or else of those as precise as `ours`.

    `among` may also name a form of Tilefish.
    """
    if is_ours(among):
        return (among, row["us"][among]) if among in row.get("us", ()) else None
    for name, us in peer_times(row).items():
        if re.search(among, name) if among else "FP8" in ours or "FP8" not in name:
            return name, us
    return None


def limit_us(row: Result, device: str, ours: str = OURS) -> float | None:
    if device not in LIMITS or "flop" not in row:
        return None
    byte_rate, flop_rate = LIMITS[device]
    flop_rate *= 2 if row.get("fp8") or "FP8" in ours else 1
    return float(max(row["bytes"] / byte_rate, row["flop"] / flop_rate))


def summary(
    rows: Sequence[Result], device: str, ours: str = OURS, among: str = ""
) -> Summary | None:
    timed = [
        (row, row["us"][ours], best)
        for row in rows
        if ours in row.get("us", {}) and (best := best_peer(row, ours, among))
    ]
    if not timed:
        return None
    speeds = [best[1] / us for _, us, best in timed]
    shares = [limit / us for row, us, _ in timed if (limit := limit_us(row, device, ours))]
    by_peer = {
        name: geometric_mean(peer_times(row)[name] / us for row, us, _ in timed)
        for name in peer_times(timed[0][0])
        if all(name in peer_times(row) for row, _, _ in timed)
    }
    best_peers = sorted({best[0] for _, _, best in timed})
    share = geometric_mean(shares) if len(shares) == len(timed) else None
    return Summary(len(timed), geometric_mean(speeds), min(speeds), best_peers, by_peer, share)


def groups(rows: Sequence[Result], device: str) -> Iterator[tuple[str, str, Summary]]:
    """For each group and form of Tilefish: a title, how many rows it ran, and their summary."""
    for group in dict.fromkeys(group for row in rows for group in row.get("groups", ())):
        own = [row for row in rows if group in row.get("groups", ())]
        tried = [name for row in own for name in (*row.get("us", ()), *row.get("failed", ()))]
        for ours in filter(is_ours, dict.fromkeys(tried)):
            if found := summary(own, device, ours):
                total = tried.count(ours)
                count = f"{found.measured} of {total}" if found.measured < total else str(total)
                yield group + form(ours), count, found


def comparisons(suite: str, rows: Sequence[Result], device: str) -> Iterator[tuple[str, Summary]]:
    for group, ours, among in COMPARISONS.get(suite, ()):
        own = [row for row in rows if group in row.get("groups", ())]
        if found := summary(own, device, ours, among):
            yield group + form(ours), found


def form(ours: str) -> str:
    """What sets a form of Tilefish apart, to follow a row's name."""
    return "" if ours == OURS else f" ({ours.removeprefix(OURS).lstrip('/ ')})"


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def times(speed: float) -> str:
    """Two decimals, or more where two would round a loss up to 1."""
    digits = next((n for n in (2, 3) if speed >= 1 or round(speed, n) < 1), 4)
    return f"{speed:.{digits}f}x"
