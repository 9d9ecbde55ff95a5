"""Fits the planners' cost models to timings. docs/contributing.md has the steps."""

import argparse
import re
import subprocess
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from . import cases
from .fit import Case, Pick, fit, picks, read
from .model import ROOT, Model, Refused, rewritten

FAR_BEHIND = 3  # times the cheapest: not worth timing
REGRET = "Regret: the pick's time over the best that was timed"


def shortlist(offers: dict[str, float], most: int) -> list[str]:
    """The cheapest few, then the cheapest with each variant and choice: the model may be wrong."""
    limit = FAR_BEHIND * min(offers.values())
    near = [name for name, cost in offers.items() if cost <= limit]
    variants = {name.partition(",")[0]: name for name in reversed(near)}.values()
    choices = {word: name for name in reversed(near) for word in name.split(",")[1:]}.values()
    ranked = [*near[: most // 3], *sorted(variants, key=near.index)]
    return list(dict.fromkeys([*ranked, *sorted(choices, key=near.index), *near]))[:most]


def print_cases(arguments: argparse.Namespace) -> None:
    for name in arguments.operator:
        print(*cases.draw(name, arguments.count, arguments.seed), sep="\n")


def listed(model: Model, lines: Iterable[str], most: int) -> list[str]:
    """Short cases come first, since long ones lower the clock. Given candidates are kept."""
    costs = {}
    for line in filter(None, (line.partition("#")[0].strip() for line in lines)):
        case, *given = line.split(";")
        offers = model.offers(model.search(case))
        if len(names := given or shortlist(offers, most)) > 1 or given:
            costs[";".join([case, *names])] = min(offers.values())
    return sorted(costs, key=costs.__getitem__)


def print_list(arguments: argparse.Namespace) -> None:
    for line in listed(Model(arguments.build), sys.stdin, arguments.most):
        print(line)


def summary(found: Iterable[Pick]) -> str:
    regrets = [pick.regret for pick in found]
    return f"mean {fmean(regrets):.3f}, worst {max(regrets):.3f}" if regrets else "no picks"


def print_worst(found: list[Pick], count: int) -> None:
    if untimed := sum(not pick.timed for pick in found):
        print(f"  {untimed} picks were not timed, and count as the next that was")
    for pick in sorted(found, key=lambda pick: -pick.regret)[:count]:
        case = re.sub(r"(\S{40})\S+", r"\1...", pick.case.flags)
        print(f"  {pick.regret:.3f} {case}\n        {pick.variant} for {pick.best}")


def read_aloud(model: Model, paths: list[Path]) -> list[Case]:
    timed, refused = read(model, paths)
    total = sum(len(case.us) for case in timed)
    print(f"{len(timed)} cases, {total} timings; {refused} more that the planner refuses\n")
    return timed


def print_judgement(arguments: argparse.Namespace) -> None:
    model = Model(arguments.build)
    found = picks(model, read_aloud(model, arguments.timings), model.values)
    print(f"{REGRET}\n{summary(found)}")
    print_worst(found, arguments.worst)


def print_fit(arguments: argparse.Namespace) -> None:
    model = Model(arguments.build)
    timed = read_aloud(model, arguments.timings)
    held = [case for case in timed if zlib.crc32(case.flags.encode()) % 4 == 0]
    rest = [case for case in timed if case not in held]
    if not held or not rest:
        raise Refused(f"{len(timed)} cases with two timed candidates are too few to hold some out")

    old, trial, new = model.values, fit(model, rest), fit(model, timed)
    for constant, before, after in zip(model.constants, old, new, strict=True):
        if before != after:
            print(f"{constant.file!s:32} {constant.name:32} {before:8g} -> {after:g}")

    print(f"\n{REGRET}")
    for title, part, values in ((f"{len(held)} held out", held, trial), ("all", timed, new)):
        found = picks(model, part, values)
        print(f"{title}: now {summary(picks(model, part, old))}; fitted {summary(found)}")
        print_worst(found, arguments.worst)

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
    command.add_argument("--most", type=int, default=20, help="candidates for each case")

    for name, run, purpose in (
        ("judge", print_judgement, "report the regret of the costs as they are"),
        ("fit", print_fit, "fit the costs, and report the regret"),
    ):
        command = commands.add_parser(name, help=purpose)
        command.set_defaults(run=run)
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
