"""What a run prints: a line for each row, and at the end the geometric means."""

from collections import defaultdict

from . import ratios
from .record import Result, is_ours


def _cell(row: Result, ours: str) -> str:
    if ours in row.get("failed", ()):
        return f"{ratios.form(ours)} {row['failed'][ours].partition(':')[0]}"
    us, best = row["us"][ours], ratios.best_peer(row, ours)
    speed = f" {ratios.times(best[1] / us)}" if best else ""
    return f"{ratios.form(ours)} {ratios.number(us):>5}{speed}"


class Console:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], list[Result]] = defaultdict(list)
        self._said: set[tuple[str, str]] = set()

    def row(self, suite: str, row: Result, device: str) -> None:
        self._rows[suite, device].append(row)
        forms = filter(is_ours, (*row.get("us", ()), *row.get("failed", ())))
        cells = [f"{row['name']:<44}", *(_cell(row, ours) for ours in sorted(forms))]
        if best := ratios.best_peer(row):
            cells.append(f"| {best[0]} {ratios.number(best[1])}")
        if limit := ratios.limit_us(row, device):
            cells.append(f"| limit {ratios.number(limit)}")
        print(*cells, *list(row.get("variants", {}).values())[:1], flush=True)
        for name, why in row.get("failed", {}).items():
            if (said := (ratios.library(name), why)) not in self._said:  # each reason once
                self._said.add(said)
                print(f"    {name}: {why}", flush=True)

    def means(self) -> None:
        for (suite, device), rows in self._rows.items():
            for title, count, found in ratios.groups(rows, device):
                parts = [f"{ratios.times(found.speed)} (lowest {ratios.times(found.lowest)})"]
                if found.share_of_limit:
                    parts.append(f"{found.share_of_limit:.0%} of the limit")
                parts += [f"{ratios.times(speed)} {name}" for name, speed in found.by_peer.items()]
                print(f"{suite}: {title} [{count}]: {', '.join(parts)}")
            for title, found in ratios.comparisons(suite, rows, device):
                speeds = f"{ratios.times(found.speed)} (lowest {ratios.times(found.lowest)})"
                peers = " or ".join(found.best_peers)
                print(f"{suite}: {title} [{found.measured}], against {peers}: {speeds}")
