"""Fits the planners' cost models to timings. docs/contributing.md has the steps."""

import argparse
import subprocess
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from . import cases
from .fit import Pick, fit, picks, read
from .model import ROOT, Model, Refused, rewritten

FAR_BEHIND = 3  # times the cheapest: not worth timing


def shortlist(offers: dict[str, float], most: int) -> list[str]:
    """The cheapest half, then each variant's cheapest, then the next: the model may be wrong."""
    near = [name for name, cost in offers.items() if cost <= FAR_BEHIND * min(offers.values())]
    cheapest = {name.partition(",")[0]: name for name in reversed(near)}.values()
    ranked = [*near[: most // 2], *sorted(cheapest, key=near.index), *near]
    return list(dict.fromkeys(ranked))[:most]


def print_cases(arguments: argparse.Namespace) -> None:
    """The operators take turns, so that a run that is cut short has timed them all."""
    drawn = (cases.draw(name, arguments.count, arguments.seed) for name in arguments.operator)
    for turn in zip(*drawn, strict=True):
        print(*turn, sep="\n")


def print_list(arguments: argparse.Namespace) -> None:
    model = Model(arguments.build)
    for case in filter(None, (line.partition("#")[0].strip() for line in sys.stdin)):
        names = shortlist(model.offers(model.search(case)), arguments.most)
        if len(names) > 1:
            print(case, *names, sep=";")


def summary(found: Iterable[Pick]) -> str:
    regrets = [pick.regret for pick in found]
    return f"mean {fmean(regrets):.3f}, worst {max(regrets):.3f}" if regrets else "no picks"


def print_fit(arguments: argparse.Namespace) -> None:
    model = Model(arguments.build)
    timed, refused = read(model, arguments.timings)
    held = [case for case in timed if zlib.crc32(case.flags.encode()) % 4 == 0]
    rest = [case for case in timed if case not in held]
    if not held or not rest:
        raise Refused(f"{len(timed)} cases with two timed candidates are too few to hold some out")
    total = sum(len(case.us) for case in timed)
    print(f"{len(timed)} cases, {total} timings; {refused} more that the planner refuses\n")

    old, trial, new = model.values, fit(model, rest), fit(model, timed)
    for constant, before, after in zip(model.constants, old, new, strict=True):
        if before != after:
            print(f"{constant.file!s:32} {constant.name:32} {before:8g} -> {after:g}")

    print("\nRegret: the pick's time over the best that was timed")
    for title, part, values in ((f"{len(held)} held out", held, trial), ("all", timed, new)):
        found = picks(model, part, values)
        print(f"{title}: now {summary(picks(model, part, old))}; fitted {summary(found)}")
        if untimed := sum(not pick.timed for pick in found):
            print(f"  {untimed} new picks were not timed, and count as the next that was")
        for pick in sorted(found, key=lambda pick: -pick.regret)[: arguments.worst]:
            print(f"  {pick.regret:.3f} {pick.case.flags}\n        {pick.variant} for {pick.best}")

    if arguments.write:
        for file, text in rewritten(model.constants, old, new).items():
            (ROOT / file).write_text(text)
            if file.suffix != ".def":
                subprocess.run(["clang-format", "-i", ROOT / file], check=True)
            print("Wrote", file)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.costs", description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build/costs", help="for the model")
    commands = parser.add_subparsers(required=True, dest="command")

    command = commands.add_parser("draw", help="print random cases")
    command.set_defaults(run=print_cases)
    command.add_argument("operator", nargs="+", choices=cases.KINDS)
    command.add_argument("--count", type=int, default=200, help="for each operator")
    command.add_argument("--seed", type=int, default=1)

    command = commands.add_parser("list", help="add the candidates to time to the cases on stdin")
    command.set_defaults(run=print_list)
    command.add_argument("--most", type=int, default=16, help="candidates for each case")

    command = commands.add_parser("fit", help="fit the costs, and report the regret")
    command.set_defaults(run=print_fit)
    command.add_argument("timings", type=Path, nargs="+", help="what time_candidates printed")
    command.add_argument("--worst", type=int, default=5, help="how many bad picks to show")
    command.add_argument("--write", action="store_true", help="put the fit into the sources")

    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except (Refused, OSError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
