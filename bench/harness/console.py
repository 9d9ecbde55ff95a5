"""What a run prints: a line for each row, and at the end the geometric means."""

from collections import defaultdict

from . import ratios
from .record import Result, is_ours


class Console:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], list[Result]] = defaultdict(list)
        self._said: set[tuple[str, str]] = set()

    def row(self, suite: str, row: Result, device: str) -> None:
        self._rows[suite, device].append(row)
        cells = [f"{row['name']:<44}"]
        for ours in filter(is_ours, (*row.get("us", ()), *row.get("failed", ()))):
            if us := row.get("us", {}).get(ours):
                best = ratios.best_peer(row, ours)
                cell = f"{ratios.number(us):>6}" + (
                    f" {ratios.times(best[1] / us)}" if best else ""
                )
            else:
                cell = row["failed"][ours].partition(":")[0]
            cells.append(f"{ratios.form(ours)} {cell}".lstrip(" ") if cells[1:] else cell)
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
                parts += (
                    [f"{found.share_of_limit:.0%} of the limit"] if found.share_of_limit else []
                )
                parts += [f"{ratios.times(speed)} {name}" for name, speed in found.by_peer.items()]
                print(f"{suite}: {title} [{count}]: {', '.join(parts)}")
